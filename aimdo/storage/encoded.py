"""A stored tensor that is quantized, and is decoded as it is read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy
import torch
from torch import Tensor

from aimdo.backends.tensors import outside_inference_mode
from aimdo.kernels.codec import Codec
from aimdo.storage.stored import Stored

_VALUES_AT_ONCE = 1 << 18  # so that the temporary tensors stay small, and in the processor's cache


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

    def to(self, dtype: torch.dtype) -> Stored:
        if self.computes_as_wanted:
            return replace(self, dtypes=(dtype,), computes_as_wanted=False)
        return super().to(dtype)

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

    def _read_raw(self, start: int, target: memoryview) -> None:
        """Fill `target` with values in the first of `dtypes`, which `read` converts further."""
        codec, stop = self.codec, start + len(target)
        size, step = codec.values * self.dtypes[0].itemsize, max(_VALUES_AT_ONCE // codec.values, 1)
        last = -(-stop // size)
        for first in range(start // size, last, step):
            stored = numpy.empty(min(step, last - first) * codec.nbytes, numpy.uint8)
            super()._read_raw(first * codec.nbytes, stored.data)
            with outside_inference_mode():
                values: Tensor = codec.decode(torch.from_numpy(stored), first, self.dtypes[0])
            skip = max(0, start - first * size)
            wanted = values.view(torch.uint8).numpy()[skip : stop - first * size]
            at = first * size + skip - start
            numpy.frombuffer(target, numpy.uint8)[at : at + len(wanted)] = wanted
