"""Device memory that grows in place."""

from __future__ import annotations

import functools

from aimdo.compat import state
from aimdo.util.sizes import MiB
from aimdo.vrambuf import Buffer

__getattr__ = functools.partial(state.lib_attribute, __name__)

_STEP = 16 * MiB


class _Buffer(Buffer):
    def grow(self, nbytes: int) -> None:
        """Like `get`, without the cost of a tensor."""
        self._grow(nbytes)


class VRAMBuffer:
    def __init__(self, max_size: int, device: int) -> None:
        self.max_size, self.device = state.to_bytes(max_size), device
        self._buffer = _Buffer(state.device_of(device), self.max_size or 1, _STEP)

    @property
    def base_addr(self) -> int:
        return self._buffer.address

    def size(self) -> int:
        return self._buffer.size

    def get(self, size: int, offset: int = 0) -> tuple[VRAMBuffer, int, int]:
        size, offset = state.to_bytes(size), state.to_bytes(offset, "an offset")
        try:
            self._buffer.grow(offset + size)
        except ValueError as error:
            raise RuntimeError(str(error)) from None
        return self, self.base_addr + offset, size
