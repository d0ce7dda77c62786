"""Compression on the simulated device. A weight's `dtype` is its compressed size in the trace."""

from collections.abc import Iterable
from typing import Any

from aimdo.core.prices import KERNEL_RATE, TWIN_RATE
from aimdo.lab.virtual import VirtualBackend
from aimdo.streaming.weight import Weight

LAUNCH_US, _KERNEL_US = 50.0, 3.0  # the fixed costs of a kernel, for the host and for the device
_COUNT, _PACK, _MOVE = 2.0, 0.5, 1.25  # the speed of each, over that of unpacking


class VirtualPacker:
    """A stand-in for a `Packer`, which only advances the clocks."""

    OutOfMemory, is_building = (), False

    def __init__(self, backend: VirtualBackend, speed: float) -> None:
        self._backend, self.is_quick = backend, backend.hardware.unpack > 0
        self.rate = speed * (backend.hardware.unpack or TWIN_RATE)

    def run(self, nbytes: int, speed: float = 1.0) -> None:
        self._backend.compute(LAUNCH_US, _KERNEL_US + nbytes / (speed * self.rate) * 1e6)

    def can_work(self) -> bool:
        return True

    def estimate(self, weight: Weight, parts: int) -> int:
        return int(weight.dtype or weight.stop)

    def prepare(self, weights: Iterable[Weight], *, waits: bool) -> bool:
        return True

    def count(self, weight: Weight, size: int, address: int, counts: Any, rows: range) -> None:
        self.run(size * len(rows), _COUNT)

    def codec(self, weight: Weight, parts: int, counts: Any, row: int) -> "VirtualCodec":
        return VirtualCodec(self, weight.stop // parts, weight.dtype // parts)

    def temporary(self, nbytes: int, lead: int = 0, within: int = 0) -> int:
        return 0

    def move(self, target: int, source: int, nbytes: int) -> None:
        self.run(nbytes, _MOVE if self.is_quick else _MOVE * KERNEL_RATE / TWIN_RATE)

    def _nothing(self, *arguments: Any, **keywords: Any) -> Any:
        """Stand in for the calls that take no time."""

    new_counts = read_counts = _nothing


class VirtualCodec:
    def __init__(self, packer: VirtualPacker, size: int, packed_size: int) -> None:
        self._packer, self._size, self.packed_size = packer, size, max(packed_size, 1)

    def fits(self, counts: Any) -> bool:
        return True

    def pack(self, plain: int, packed: int, parts: int) -> None:
        self._packer.run(parts * self._size, _PACK)

    def unpack(self, packed: int, plain: int, parts: int) -> None:
        self._packer.run(parts * self._size)
