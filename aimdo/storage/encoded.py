"""A stored tensor that is quantized, and is decoded as it is read."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy
import torch
from torch import Tensor

from aimdo.kernels.codec import Codec
from aimdo.storage.stored import Stored

VALUES_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 24}
"""How many values plain torch decodes in one go. Its temporary tensors are wide."""


@dataclass(frozen=True)
class Encoded(Stored):
    """`shape` and `dtypes` are those of its values. The first of `dtypes` is the one that `codec` computes in."""

    codec: Codec
    computes_as_wanted: bool = False  # the format computes in whichever dtype the model has
    side_keys: tuple[str, ...] = ()  # the other keys that went into it, such as those of its scales

    @property
    def packed(self) -> Stored:
        """Its bytes as they are in the files."""
        rows = self.shape[:-1] if self.shape[-1] % self.codec.values == 0 else ()
        size = self.file_bytes // max(math.prod(rows), 1)
        return Stored(self.extents, (*rows, size), (torch.uint8,))

    @property
    def verbatim(self) -> None:
        return None

    def to(self, dtype: torch.dtype) -> Encoded:
        dtypes = (dtype,) if self.computes_as_wanted else super().to(dtype).dtypes
        return replace(self, dtypes=dtypes, computes_as_wanted=False)

    def part(self, start: int, shape: Sequence[int]) -> Stored:
        """Return the values from number `start` on, which must be whole granules, as a tensor of `shape`."""
        codec = self.codec
        (first, before), (count, after) = divmod(start, codec.values), divmod(math.prod(shape), codec.values)
        if before or after:
            raise ValueError(f"{self} is quantized {codec.values} values at a time, and cannot be cut finer.")
        extents = self.packed.part(first * codec.nbytes, [count * codec.nbytes]).extents
        return replace(self, extents=extents, shape=tuple(shape), codec=codec.part(first, count))

    @staticmethod
    def join(parts: Sequence[Stored], shape: Sequence[int]) -> Stored:
        encoded = [part for part in parts if isinstance(part, Encoded)]
        granules = [(part.codec, part.file_bytes // part.codec.nbytes) for part in encoded]
        codec = encoded[0].codec.joined(granules) if len(encoded) == len(parts) else None
        if codec is None or len({(part.dtypes, part.computes_as_wanted) for part in encoded}) > 1:
            raise ValueError(f"{parts[0]} and the keys that are joined to it are quantized in different ways.")
        extents = tuple(extent for part in parts for extent in part.extents)
        side_keys = tuple(key for part in encoded for key in part.side_keys)
        return replace(encoded[0], extents=extents, shape=tuple(shape), codec=codec, side_keys=side_keys)

    def has_values(self, flat: Tensor) -> bool:
        """Return whether a tensor has its bits. They are decoded on that tensor's device."""
        codec, count = self.codec.on(str(flat.device)), len(flat) // self.codec.values
        for first, stored in self._granules(0, count, VALUES_AT_ONCE[flat.device.type]):
            values = codec.decode(stored.to(flat.device), first, self.dtypes[0])
            for dtype in self.dtypes[1:]:
                values = values.to(dtype)
            theirs = flat[first * codec.values :][: len(values)]
            if not torch.equal(values.view(torch.uint8), theirs.view(torch.uint8)):
                return False
        return True

    def _granules(self, first: int, last: int, values_at_once: int) -> Iterator[tuple[int, Tensor]]:
        """Yield the stored bytes of a range of granules in pieces, each with the number of its first."""
        nbytes, step = self.codec.nbytes, max(values_at_once // self.codec.values, 1)
        for at in range(first, last, step):
            stored = numpy.empty(min(step, last - at) * nbytes, numpy.uint8)
            super()._read_raw(at * nbytes, stored.data)
            yield at, torch.from_numpy(stored)

    def _read_raw(self, start: int, target: memoryview) -> None:
        """Fill `target` with values in the first of `dtypes`, which `read` converts further."""
        size, stop = self.codec.values * self.dtypes[0].itemsize, start + len(target)
        for first, stored in self._granules(start // size, -(-stop // size), VALUES_AT_ONCE["cpu"]):
            values = self.codec.decode(stored, first, self.dtypes[0])
            skip = max(0, start - first * size)
            wanted = values.view(torch.uint8).numpy()[skip : stop - first * size]
            at = first * size + skip - start
            numpy.frombuffer(target, numpy.uint8)[at : at + len(wanted)] = wanted
