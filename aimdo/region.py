"""`Region`, which is a user's handle of one weight's place in a VBAR."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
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
        self._device, self._state, self._fault = device, state, fault
        self._owner = owner  # the pages go when the VBAR is collected
        # The next two methods only pass a call on, which would make a hit 10% slower. So each region has them
        # bound directly. For `fault` that takes a copy of the function, with its arguments as defaults.
        bound = FunctionType(fault.__code__, fault.__globals__, "fault", (device, state))
        bound.owner = owner  # type: ignore[attr-defined]
        self.fault, self.unpin = bound, state.unpin  # type: ignore[method-assign]

    def fault(self) -> int | None:
        """Ask for the region. If granted, it is mapped and pinned, and its signature comes back.

        A signature equal to an earlier one means that the contents are still there. `None` means refused:
        nothing is pinned, and the weight must be streamed.
        """
        return self._fault(self._device, self._state)

    def unpin(self) -> None:
        """End one granted fault. Work that is already queued on the device may still read the region."""
        self._state.unpin()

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
