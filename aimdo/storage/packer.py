"""The work on the device that compression needs, for the engine, which knows no torch."""

from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import numpy
import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _len_torch_dispatch_stack

from aimdo.backends.tensors import outside_inference_mode, temporary, tensor_at
from aimdo.core.prices import KERNEL_RATE, TWIN_RATE
from aimdo.device import Device
from aimdo.kernels import build, packing
from aimdo.kernels.packed_format import KINDS, TILE, Format
from aimdo.kernels.packing import Packing
from aimdo.storage.reader import Threads

_ALIGNMENT = 16


class Packer:
    """One for each device. `streaming/source.py` describes its methods. Its callers hold the streamer's lock."""

    OutOfMemory = torch.OutOfMemoryError

    def __init__(self, device: Device, threads: Threads) -> None:
        self._backend, self._threads = device.backend, threads
        self._device = torch.device(device.name)
        self.is_quick = build.can_build(device.backend)
        self._building: dict[str, Future[object]] = {}  # by source
        self._counters: dict[tuple[torch.dtype, int], Packing] = {}  # by the size of a part

    @property
    def rate(self) -> float:
        return KERNEL_RATE if self.is_quick else TWIN_RATE

    def can_work(self) -> bool:
        is_watched = _get_tracing_state() or _len_torch_dispatch_stack() or _are_functorch_transforms_active()
        return not is_watched and self._backend.can_wait()

    def estimate(self, weight: Any, parts: int) -> int:
        kind, size = KINDS.get(weight.dtype), weight.stop // parts
        is_aligned = weight.encoding.skew % _ALIGNMENT == 0 and (parts == 1 or size % _ALIGNMENT == 0)
        return int(weight.stop * (kind.usual_ratio if kind and is_aligned and size >= TILE * kind.itemsize else 1))

    def prepare(self, weights: Iterable[Any], *, waits: bool) -> bool:
        backend, building = self._backend, self._building
        wanted = {(KINDS[x.dtype], bool(x.slices or x.is_looked_up)) for x in weights if x.dtype in KINDS}
        if not waits and build.can_build(backend):
            for source in (sources := [source for each in wanted for source in packing.sources(*each)]):
                if source not in building:
                    building[source] = self._threads.submit(
                        build.compile_source, source, backend.card.architecture
                    )
            if self.is_building:
                return False
            if any(building[each].exception() for each in sources):  # nobody has asked, so nobody is warned
                self.is_quick = False
                return False
        if wanted:
            self.is_quick = all(packing.kernels(backend, *each) for each in wanted)
        return True

    @property
    def is_building(self) -> bool:
        return not all(future.done() for future in self._building.values())

    def new_counts(self, rows: int) -> Tensor:
        with outside_inference_mode():
            return torch.zeros(rows, 256, dtype=torch.int32, device=self._device)

    def count(self, weight: Any, size: int, address: int, counts: Tensor, rows: range) -> None:
        if (key := (weight.dtype, size)) not in self._counters:
            self._counters[key] = Packing(self._backend, Format(KINDS[weight.dtype], size))
        self._counters[key].count(address, counts[rows.start : rows.stop])

    def read_counts(self, counts: Tensor, stream: int) -> numpy.ndarray:
        array = numpy.empty(counts.shape, numpy.uint32)
        self._backend.download(array.ctypes.data, counts.data_ptr(), array.nbytes, stream)
        return array

    def codec(self, weight: Any, parts: int, counts: numpy.ndarray, row: int) -> Packing:
        format = Format(KINDS[weight.dtype], weight.stop // parts)
        return Packing(self._backend, format.fitted_to(counts[row : row + parts]))

    def temporary(self, nbytes: int, lead: int = 0, within: int = 0) -> int:
        return temporary(self._device, nbytes, lead, within)

    def move(self, target: int, source: int, nbytes: int) -> None:
        to, of = (tensor_at(self._device, address, nbytes, torch.uint8, [nbytes]) for address in (target, source))
        to.copy_(of)
