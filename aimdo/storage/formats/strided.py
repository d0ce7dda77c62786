"""A tensor that is stored with strides, such as a transposed one, and is read as if it were contiguous."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from aimdo.storage.files import File
from aimdo.storage.stored import Extent, Stored
from aimdo.util.sizes import KiB, MiB

_LARGEST_READ = 4 * MiB
_WORTH_SKIPPING = 64 * KiB  # a smaller gap is quicker to read than to go around


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return the distance from the first element to just past the last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@dataclass(frozen=True)
class _InOrder:
    """Stands in for a file that has one tensor's elements in order, so that joining extents stays right."""

    source: Extent
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # both have a last dimension for the bytes of an element

    @property
    def name(self) -> str:
        return self.source.file.name

    def sample(self, key: str, offset: int, nbytes: int) -> None:
        self.source.file.sample(key, self.source.offset, self.source.nbytes)

    def check(self, key: str, offset: int) -> None:
        self.source.file.check(key, self.source.offset)

    def read(self, key: str, offset: int, target: memoryview) -> None:
        self._fill(numpy.frombuffer(target, numpy.uint8), offset, self.source.offset, 0)

    def _fill(self, target: NDArray[numpy.uint8], start: int, origin: int, dim: int) -> None:
        """Fill `target` from `start` on within the slice at `origin`, whose first dimension is `dim`."""
        inner = self.shape[dim + 1 :]
        row_bytes = math.prod(inner)
        while len(target):
            row, skip = divmod(start, row_bytes)
            at, rows = origin + row * self.strides[dim], 0 if skip else len(target) // row_bytes
            count = rows * row_bytes or min(len(target), row_bytes - skip)
            if rows:
                self._gather(target[:count].reshape(rows, *inner), at, self.strides[dim:])
            else:
                self._fill(target[:count], skip, at, dim + 1)
            start, target = start + count, target[count:]

    def _gather(self, target: NDArray[numpy.uint8], origin: int, strides: tuple[int, ...]) -> None:
        """Fill a block with one read, or else in halves along its widest stride."""
        span = span_of(target.shape, strides)
        stride, dim = max((stride * (target.shape[dim] > 1), dim) for dim, stride in enumerate(strides))
        if span > _LARGEST_READ or stride - target.size // target.shape[dim] > _WORTH_SKIPPING:
            half = target.shape[dim] // 2
            first, second = numpy.split(target, [half], dim)
            self._gather(first, origin, strides)
            self._gather(second, origin + half * stride, strides)
            return
        raw = numpy.empty(span, numpy.uint8)
        self.source.file.read(self.source.key, origin, raw.data)
        elements = f"V{target.shape[-1]}"  # copying them whole is several times quicker than copying bytes
        target.view(elements)[...] = as_strided(raw, target.shape, strides).view(elements)


class Strided(Stored):
    """It cannot be mapped. Each read gathers its elements, in a few MiB of scratch memory."""

    @staticmethod
    def of(source: Extent, tensor: torch.Tensor) -> Stored:
        """`source` runs from the first element of `tensor` to the last."""
        size = tensor.itemsize
        in_order = _InOrder(source, (*tensor.shape, size), (*(stride * size for stride in tensor.stride()), 1))
        extent = Extent(cast(File, in_order), source.key, 0, tensor.nbytes)
        return Strided((extent,), tuple(tensor.shape), (tensor.dtype,))

    @property
    def verbatim(self) -> None:
        return None

    def read(self, start: int, target: memoryview) -> None:
        """Convert in large parts, because gathering a small one may take as long."""
        if len(self.dtypes) == 1:
            return super().read(start, target)
        size, raw_size, step = self.dtype.itemsize, self.dtypes[0].itemsize, 2 * _LARGEST_READ
        for at in range(0, len(target), step):
            part = numpy.frombuffer(target[at : at + step], numpy.uint8)
            first, skip = divmod(start + at, size)
            raw = numpy.empty(-(-(skip + len(part)) // size) * raw_size, numpy.uint8)
            self._read_raw(first * raw_size, raw.data)
            values = torch.from_numpy(raw).view(self.dtypes[0])
            for dtype in self.dtypes[1:]:
                values = values.to(dtype)
            part[:] = values.view(torch.uint8).numpy()[skip : skip + len(part)]
