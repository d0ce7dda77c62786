"""Regions: faults, pins and signatures.

Pins are counted on regions, so a hit takes the same time whatever the size. A page is pinned while any region
on it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING

from aimdo.backends.tensors import tensor_at
from aimdo.policy import RegionView

if TYPE_CHECKING:
    import torch

    from aimdo.streaming.weight import Weight
    from aimdo.vbar import VBAR


def _is_whole(number: object) -> bool:
    return hasattr(number, "__index__")


class Region:
    """A range in a VBAR that holds one weight. Made by `VBAR.alloc`."""

    def __init__(self, vbar: VBAR, offset: int, nbytes: int, name: str) -> None:
        self.name = name
        self.nbytes = nbytes
        self.address = vbar._addresses.address + offset
        self._vbar: VBAR = vbar
        self._pager = vbar._pager
        self._pages = vbar._addresses.pages(offset, offset + nbytes)
        self._view = RegionView(self, offset)
        self._resident = False  # granted, and not evicted since: the next fault is a hit
        self._is_quick = False  # resident, and stale in its VBAR's `Occupancy`: a hit has nothing to note
        self._signature: int | None = None  # None once any of its pages has been unmapped
        self._pins = 0
        self._is_listed = False  # in its VBAR. One that is not only stands for a span of those that are
        self._is_cut = False  # its parts have taken its place
        self._last_used = self._uses = 0
        self._weight: Callable[[], Weight | None] = lambda: None  # a weak reference, in the VBAR of a model
        self._evicted_because = ""
        self._refused_in = -1, 0  # the step of its latest refusal, and its VBAR's count of promotions then

    def fault(self) -> int | None:
        """Ask for the region. If granted, it is mapped and pinned, and its signature comes back.

        A signature equal to an earlier one means that the contents are still there. `None` means refused:
        nothing is pinned, and the weight must be streamed.
        """
        pager, pinned = self._pager, False
        try:
            with pager._lock:
                self._last_used = pager._faults = pager._faults + 1  # `_count`, but this is the hot path
                self._uses += 1
                if pager._is_heard:
                    pager._announce(self)
                now = monotonic()
                calm = (now < pager._next_look and now - pager._faulted_at < pager._pause) or pager._look()
                pager._faulted_at = now
                if calm and self._is_quick:
                    self._pins += 1
                    pinned = True
                    return self._signature
                self._note()
                signature = self._signature if calm and self._resident else pager._fault(self, calm)
                if signature is not None:
                    self._pins += 1
                    pinned = True
                    if not self._is_quick:
                        self._note()
                return signature
        except BaseException:  # Ctrl-C on the way out: the caller will never know of the pin
            if pinned:
                self.unpin()
            with pager._lock:
                self._note()
            raise

    def unpin(self) -> None:
        """End one granted fault. Work that is already queued on the device may still read the region."""
        with self._pager._lock:
            if not self._pins:
                self._vbar._check_open()
                raise RuntimeError(
                    f"region {self.name!r} is not pinned. Call unpin() once for each fault() that did not "
                    "return None."
                )
            if self._is_quick:
                self._pins -= 1
                return
            self._note()
            self._pins -= 1
            if not (self._resident or self._pins):
                self._vbar._after_last_unpin(self)

    @contextmanager
    def pinned(self) -> Iterator[int | None]:
        """`fault` on entry, and `unpin` on exit if it was granted."""
        signature = None
        try:
            with self._pager._lock:
                pins = self._pins
                try:
                    signature = self.fault()
                except BaseException:  # Ctrl-C between its return and the assignment
                    if self._pins > pins:
                        self.unpin()
                    raise
            yield signature
        finally:
            if signature is not None:
                with self._pager._lock:
                    pins = self._pins
                    try:
                        self.unpin()
                    except BaseException:  # Ctrl-C on the way in
                        if self._pins == pins:
                            self.unpin()
                        raise

    def tensor(self, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        """A view of the region. It can be kept, but may be read or written only while the region is pinned."""
        import torch

        self._vbar._check_open()
        if not (isinstance(dtype, torch.dtype) and isinstance(shape, Sequence) and all(map(_is_whole, shape))):
            raise TypeError(f"tensor() takes a torch.dtype and a list of integers, not {dtype!r} and {shape!r}.")
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > self.nbytes or min(shape, default=0) < 0:
            raise ValueError(
                f"a {dtype} tensor of shape {tuple(shape)} does not fit the {self.nbytes} bytes of region "
                f"{self.name!r}. Give a smaller shape, or allocate a larger region."
            )
        return tensor_at(self._pager.device, self.address, nbytes, dtype, shape, owner=self)

    # The two halves of a fault, for several regions that are granted or refused as one. The caller holds the lock.

    def _count(self) -> None:
        self._last_used = self._pager._faults = self._pager._faults + 1
        self._uses += 1
        self._note()
        self._pager._announce(self)

    def _pin(self) -> int | None:
        signature = self._pager._fault(self, self._pager._is_calm())
        self._pins += signature is not None
        self._note()
        return signature

    # Eviction

    def _above_watermark(self) -> bool:
        return self._pages.stop > self._vbar._watermark

    def _note(self) -> None:
        """Its residency, its pins or its uses have changed, or are about to. The caller holds the lock."""
        self._vbar._occupancy.note(self)

    def _set_resident(self, resident: bool) -> None:
        self._resident = resident
        self._note()

    def _evictable(self) -> bool:
        if self._pins or self._pages.stop <= self._vbar._limit:
            return False
        return self._resident or self in self._vbar._occupancy.regions()

    def _let_go(self) -> None:
        self._set_resident(False)
        for page in self._vbar._occupancy.orphans_under(self):
            self._vbar._unmap(page)
