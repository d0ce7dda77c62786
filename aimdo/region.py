"""`Region`, which is a user's handle of one weight's place in a VBAR."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING

from aimdo.backends.tensors import tensor_at
from aimdo.core.page_table import RegionState
from aimdo.device import Device

if TYPE_CHECKING:
    import torch

Fault = Callable[[Device, RegionState], int | None]
"""`pager.fault`. It is handed down, because that module imports this one."""


class Region:
    """A range in a VBAR that holds one weight. Made by `VBAR.alloc`."""

    def __init__(self, device: Device, state: RegionState, fault: Fault, owner: object) -> None:
        self.name, self.nbytes, self.address = state.name, state.nbytes, state.address
        self._device, self._users, self._state, self._fault = device, device.users, state, fault
        self._owner = owner  # the pages go when the VBAR is collected

    def fault(self) -> int | None:
        """Ask for the region. If granted, it is mapped and pinned, and its signature comes back.

        A signature equal to an earlier one means that the contents are still there. `None` means refused:
        nothing is pinned, and the weight must be streamed.
        """
        device, state, is_pinned = self._device, self._state, False
        try:
            with device.mutex:  # this is the hit of `pager.fault`, which a second call would make 10% slower
                if state.is_fast_hit and monotonic() < device.budget.trusted_until and not device.is_observed:
                    state.last_used = device.faults = device.faults + 1
                    state.uses += 1
                    state.pins += 1
                    is_pinned = True
                    return state.signature
        except BaseException:
            if is_pinned:
                state.unpin()
            raise
        return self._fault(device, state)

    def unpin(self) -> None:
        """End one granted fault. Work that is already queued on the device may still read the region."""
        state = self._state
        with self._device.mutex:
            if state.is_fast_hit and state.pins:
                state.unpinned_at = self._users.marks
                state.pins -= 1
            else:
                state.unpin()

    @contextmanager
    def pinned(self) -> Iterator[int | None]:
        """Call `fault` on entry, and `unpin` on exit if it was granted."""
        signature, state = None, self._state
        try:
            with self._device.mutex:
                pins = state.pins
                try:
                    signature = self.fault()
                except BaseException:  # a Ctrl-C between its return and the assignment
                    if state.pins > pins:
                        self.unpin()
                    raise
            yield signature
        finally:
            if signature is not None:
                with self._device.mutex:
                    pins = state.pins
                    try:
                        self.unpin()
                    except BaseException:  # a Ctrl-C on the way in
                        if state.pins == pins:
                            self.unpin()
                        raise

    def tensor(self, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        """Return a view of the region. It can be kept, but may be read or written only while that is pinned."""
        import torch

        self._state.table.check_open()
        is_shape = isinstance(shape, Sequence) and all(hasattr(size, "__index__") for size in shape)
        if not (isinstance(dtype, torch.dtype) and is_shape):
            raise TypeError(f"tensor() takes a torch.dtype and a list of integers, not {dtype!r} and {shape!r}.")
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > self.nbytes or min(shape, default=0) < 0:
            raise ValueError(
                f"a {dtype} tensor of shape {tuple(shape)} does not fit the {self.nbytes} bytes of region "
                f"{self.name!r}. Give a smaller shape, or allocate a larger region."
            )
        return tensor_at(self._device.name, self.address, nbytes, dtype, shape, owner=self)
