"""Memory that is not paged: buffers, and the memory of the ring that refused weights go through."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from aimdo.backends.tensors import tensor_at
from aimdo.core.addresses import AddressRange, OneAllocation
from aimdo.core.eviction import make_room
from aimdo.errors import NoRoom
from aimdo.util.sizes import Size, format_size, parse_size, round_up

if TYPE_CHECKING:
    import torch

    from aimdo.pager import Pager


class Buffer:
    """A range that grows in place, evicts weights to do so, and is never evicted. Made by `Pager.buffer`."""

    def __init__(self, pager: Pager, max_size: int, page_size: int) -> None:
        self.max_size = max_size
        self._pager = pager
        self._addresses = pager._reserve(max_size, page_size, OneAllocation, pager._ledger.buffers)
        self._release = pager._guard.after_death(self, partial(pager._unreserve, self._addresses))
        self._closed = False

    @property
    def address(self) -> int:
        return self._addresses.address

    @property
    def size(self) -> int:
        """The bytes that are mapped."""
        return self._addresses.mapped_bytes

    def get(self, nbytes: Size) -> torch.Tensor:
        """Grow to at least `nbytes`, and return them as a uint8 tensor. What was there stays in place."""
        import torch

        nbytes = parse_size(nbytes, "a buffer's size")
        self._grow(nbytes)
        return tensor_at(self._pager.device, self.address, nbytes, torch.uint8, [nbytes], owner=self)

    def _grow(self, nbytes: int) -> None:
        addresses = self._addresses
        with self._pager._lock:
            if self._closed:
                raise RuntimeError("the buffer is closed. Make a new one with pager.buffer().")
            if nbytes > self.max_size:
                raise ValueError(
                    f"cannot grow a buffer to {format_size(nbytes)}, past its max_size of "
                    f"{format_size(self.max_size)}. Make it larger; addresses cost no memory."
                )
            if nbytes > self.size:
                pages = addresses.pages(self.size, nbytes)
                try:
                    self._map(pages)
                except NoRoom as error:
                    whole = "" if addresses.is_virtual else " Without virtual memory it takes its whole max_size."
                    raise NoRoom(f"{error}{whole}").for_user() from None

    def _map(self, pages: range) -> None:
        addresses = self._addresses
        grow = partial(
            make_room, self._pager, addresses.absent_bytes(pages), lambda: addresses.map(pages), "a buffer"
        )
        try:
            grow()
        except NoRoom:
            if not any(vbar._limit for vbar in self._pager.vbars):
                raise
            self._pager._leftovers.collect()  # a dropped model may still protect its pages
            grow()

    def close(self) -> None:
        """Give back the memory. Tensors from `get` must not be used afterwards."""
        with self._pager._guard.changing():
            self._closed = True
            self._release()

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Staging:
    """The ring's memory: one mapping, which the pager takes back as a last resort unless it is pinned."""

    def __init__(self, pager: Pager) -> None:
        self._pager = pager
        self.addresses: AddressRange | None = None  # a new object whenever the contents are lost
        self.pinned = False

    @property
    def size(self) -> int:
        return self.addresses.mapped_bytes if self.addresses else 0

    def resize(self, nbytes: int) -> None:
        """Replace the memory, pinned or not, with at least `nbytes`."""
        pager = self._pager
        nbytes = round_up(nbytes, pager._backend.granularity)

        def take() -> None:
            self._release()
            self.addresses = pager._reserve(nbytes, nbytes, OneAllocation, pager._ledger.staging)
            try:
                self.addresses.map(range(1))
            except BaseException:
                self._release()
                raise

        with pager._guard.changing():
            self._release()
        make_room(pager, nbytes, take, "the ring")

    def drop(self) -> None:
        if not self.pinned:
            self._release()

    def _release(self) -> None:
        if self.addresses:
            self._pager._unreserve(self.addresses)
            self.addresses = None
