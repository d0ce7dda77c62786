"""Where a tensor's bytes are in files, and how to read them in the dtype that the model wants."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import numpy
import torch

from aimdo.storage.files import File

_ELEMENTS_AT_ONCE = 1 << 18  # a conversion's scratch memory stays small, and in the processor's cache
_BYTES_COMPARED = 1 << 20


class Extent(NamedTuple):
    file: File
    key: str
    offset: int
    nbytes: int


def is_lossless(narrow: torch.dtype, wide: torch.dtype) -> bool:
    grows = narrow.is_floating_point and wide.is_floating_point and narrow.itemsize < wide.itemsize
    return grows and torch.finfo(narrow).max <= torch.finfo(wide).max


@dataclass(frozen=True)
class Stored:
    """A contiguous tensor whose bytes are those of `extents`, one after another."""

    extents: tuple[Extent, ...]
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]
    """The dtype in the file, and then each that it is converted to."""
    _starts: list[int] = field(init=False, repr=False, compare=False)
    """The offset at which each extent begins, and then the total size."""

    def __post_init__(self) -> None:
        # Not `cached_property`: before Python 3.12 it has a lock, which a fork could catch a reader holding.
        object.__setattr__(self, "_starts", [0, *accumulate(extent.nbytes for extent in self.extents)])

    def __str__(self) -> str:
        return f"{self.extents[0].key!r} in {self.extents[0].file.name}"

    @property
    def dtype(self) -> torch.dtype:
        return self.dtypes[-1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def file_bytes(self) -> int:
        return self._starts[-1]

    @property
    def verbatim(self) -> Extent | None:
        """The tensor's only extent, if a mapping of it can be used as it is: aligned, and not converted."""
        extent = self.extents[0]
        plain = len(self.extents) == len(self.dtypes) == 1 and extent.offset % self.dtype.itemsize == 0
        return extent if plain else None

    def to(self, dtype: torch.dtype) -> Stored:
        dtypes = self.dtypes
        if len(dtypes) > 1 and is_lossless(dtypes[-2], dtypes[-1]):
            dtypes = dtypes[:-1]
        return replace(self, dtypes=dtypes if dtype == dtypes[-1] else (*dtypes, dtype))

    def part(self, start: int, shape: Sequence[int]) -> Stored:
        """Return the elements from number `start` on, as a tensor of `shape`, which must not be empty."""
        size = self.dtypes[0].itemsize
        at, stop, extents = start * size, (start + math.prod(shape)) * size, []
        while at < stop:
            index = bisect_right(self._starts, at) - 1
            whole, count = self.extents[index], min(stop, self._starts[index + 1]) - at
            extents.append(Extent(whole.file, whole.key, whole.offset + at - self._starts[index], count))
            at += count
        return Stored(tuple(extents), tuple(shape), self.dtypes)

    @staticmethod
    def join(parts: Sequence[Stored], shape: Sequence[int]) -> Stored:
        """Return the tensor whose values are those of `parts`, one after another."""
        for part in parts:
            if part.join is not Stored.join:  # its bytes are not its values
                return part.join(parts, shape)
            if part.dtypes != parts[0].dtypes or part.shape[1:] != parts[0].shape[1:]:
                raise ValueError(f"{part} and {parts[0]} make one tensor, but differ in dtype or shape.")
        return Stored(tuple(extent for part in parts for extent in part.extents), tuple(shape), parts[0].dtypes)

    def equals(self, other: Stored) -> bool:
        if self == other or (self.shape, self.dtype) != (other.shape, other.dtype):
            return self == other
        for start in range(0, self.nbytes, _BYTES_COMPARED):
            ours, theirs = (bytearray(min(_BYTES_COMPARED, self.nbytes - start)) for _ in range(2))
            self.read(start, memoryview(ours))
            other.read(start, memoryview(theirs))
            if ours != theirs:
                return False
        return True

    def read(self, start: int, target: memoryview) -> None:
        """Fill `target` with the tensor's bytes from `start` on. Any thread may do this."""
        if len(self.dtypes) == 1:
            return self._read_raw(start, target)
        size, raw_size, stop = self.dtype.itemsize, self.dtypes[0].itemsize, start + len(target)
        last = -(-stop // size)
        for first in range(start // size, last, _ELEMENTS_AT_ONCE):
            raw = numpy.empty(min(_ELEMENTS_AT_ONCE, last - first) * raw_size, numpy.uint8)
            self._read_raw(first * raw_size, raw.data)
            values = torch.from_numpy(raw).view(self.dtypes[0])
            for dtype in self.dtypes[1:]:
                values = values.to(dtype)
            skip = max(0, start - first * size)
            converted = values.view(torch.uint8).numpy()[skip : stop - first * size]
            at = first * size + skip - start
            numpy.frombuffer(target, numpy.uint8)[at : at + len(converted)] = converted

    def sample(self) -> None:
        """Checksum both ends of each extent, so that a change is noticed even before the first read."""
        for file, key, offset, nbytes in self.extents:
            file.sample(key, offset, nbytes)

    def check(self) -> None:
        """Raise if a file no longer has the bytes that were used."""
        for file, key, offset, _ in self.extents:
            file.check(key, offset)

    def _read_raw(self, start: int, target: memoryview) -> None:
        while target:
            index = bisect_right(self._starts, start) - 1
            extent, count = self.extents[index], min(len(target), self._starts[index + 1] - start)
            extent.file.read(extent.key, extent.offset + start - self._starts[index], target[:count])
            start, target = start + count, target[count:]
