"""A matrix of small numbers with a grid of scales: one for the tensor, for each row, or for each block.

A value is `(number - zero) * scale`, rounded after each step to the dtype that the format computes in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from aimdo.backends.tensors import outside_inference_mode
from aimdo.kernels.codec import PER_THREAD, ROUNDINGS, Codec, frame, table

_NUMBERS = {  # how the kernel reads a `byte` of each dtype
    torch.int8: "(float)(signed char){0}",
    torch.uint8: "(float){0}",
    torch.float8_e5m2: "from_half({0} << 8)",
    torch.float8_e4m3fn: "from_half(({0} & 127) == 127 ? 0x7FFF : ({0} & 128) << 8 | ({0} & 127) << 7) * 256.f",
}
_SETUP = """u32 row = thread / (u32)row_threads, column = thread - row * (u32)row_threads;
  u64 cell = (u64)(((u32)first + row) / (u32)block_rows) * grid_columns + column / (u32)block_threads;
  float scale = {round}(scales[cell]), zero = zeros ? {round}(zeros[cell]) : 0.f;
  u64 eight = ((const {word}*)stored)[thread];"""
_PARAMETERS = (
    ", const float* scales, const float* zeros, u64 row_threads, u64 block_rows, u64 block_threads, "
    "u64 grid_columns"
)


@dataclass(frozen=True, eq=False)
class Scaled(Codec):
    """A granule is a row. The scales are small, so they stay on the device."""

    kind: torch.dtype | tuple[float, ...]
    """The dtype of the numbers, or the 16 that four bits stand for."""
    values: int
    block: tuple[int, int]  # the rows and columns that share a scale. The last blocks may be smaller
    scales: Tensor  # in float32, as are the zeros
    zeros: Tensor | None = None
    factor: float = 1.0  # multiplies the result
    high_first: bool = True  # which of two numbers of four bits is in the high bits of their byte
    rotation: int = 0  # the result is multiplied, in groups of this many columns, by a Hadamard matrix

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.values // 2 if isinstance(self.kind, tuple) else self.values

    def decode(self, stored: Tensor, first: int, dtype: torch.dtype) -> Tensor:
        if isinstance(self.kind, tuple):
            codes = torch.stack([stored >> 4, stored & 15][:: 1 if self.high_first else -1], dim=1).int()
            numbers = torch.tensor(self.kind, dtype=dtype, device=stored.device)[codes]
        else:
            numbers = stored.view(self.kind).to(dtype)
        numbers = numbers.view(-1, self.values)
        rows = torch.arange(first, first + len(numbers), device=stored.device) // self.block[0]

        def spread(grid: Tensor) -> Tensor:
            grid = grid[rows].to(dtype)
            return grid if grid.shape[1] == 1 else grid.repeat_interleave(self.block[1], 1)[:, : self.values]

        if self.zeros is not None:
            numbers -= spread(self.zeros)
        numbers *= spread(self.scales)
        if self.rotation:
            with torch.autocast(stored.device.type, enabled=False):
                numbers = numbers.view(-1, self.rotation) @ _hadamard(self.rotation, stored.device).T
        return (numbers if self.factor == 1 else numbers * self.factor).flatten()

    def source(self, dtypes: Sequence[torch.dtype]) -> str | None:
        if self.values % PER_THREAD or self.block[1] % PER_THREAD or self.rotation:
            return None
        if isinstance(self.kind, tuple):
            number, word = f"numbers[eight >> 4 * (i ^ {int(self.high_first)}) & 15]", "u32"
            tables = table("numbers", self.kind)
        elif self.kind in _NUMBERS:
            number, word, tables = _NUMBERS[self.kind].format("(u32)(eight >> 8 * i & 255)"), "u64", ""
        else:
            return None
        rounded = ROUNDINGS[dtypes[0]]
        value = f"{number if self.zeros is None else f'{rounded}({number} - zero)'} * scale"
        value = value if self.factor == 1 else f"{rounded}({value}) * {self.factor!r}f"
        return frame(_SETUP.format(round=rounded, word=word), value, dtypes, tables=tables, more=_PARAMETERS)

    def arguments(self) -> tuple[int, ...]:
        zeros = 0 if self.zeros is None else self.zeros.data_ptr()
        sizes = self.values // PER_THREAD, self.block[0], self.block[1] // PER_THREAD, self.scales.shape[1]
        return self.scales.data_ptr(), zeros, *sizes

    def on(self, device: str) -> Scaled:
        return self._with_grids(lambda grid: grid.to(device).contiguous())

    def part(self, first: int, count: int) -> Scaled:
        return self.in_blocks_of(math.gcd(self.block[0], first), first, count)

    def joined(self, parts: Sequence[tuple[Any, int]]) -> Scaled | None:
        if any(not isinstance(codec, Scaled) or codec.scheme != self.scheme for codec, _ in parts):
            return None
        rows = math.gcd(*(size for codec, count in parts for size in (codec.block[0], count)))
        even: list[Scaled] = [codec.in_blocks_of(rows, 0, count) for codec, count in parts]
        zeros = None if self.zeros is None else torch.cat([each.zeros for each in even])  # type: ignore[misc]
        return replace(even[0], scales=torch.cat([each.scales for each in even]), zeros=zeros)

    @property
    def scheme(self) -> object:
        """All that two matrices must agree in, for one to follow the other."""
        return (
            self.kind,
            self.values,
            self.block[1],
            self.zeros is None,
            self.factor,
            self.high_first,
            self.rotation,
        )

    def in_blocks_of(self, rows: int, first: int, count: int) -> Scaled:
        cells = torch.arange(first, first + count, rows, device="cpu") // self.block[0]
        return replace(self._with_grids(lambda grid: grid[cells]), block=(rows, self.block[1]))

    def _with_grids(self, change: Any) -> Scaled:
        return replace(self, scales=change(self.scales), zeros=None if self.zeros is None else change(self.zeros))


@functools.cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    """Return ConvRot's rotation: a Kronecker power of the regular Hadamard matrix of order 4, normalized."""
    with outside_inference_mode():
        four = 1 - 2 * torch.eye(4, dtype=torch.float32, device="cpu").flip(0)
        return (functools.reduce(torch.kron, [four] * (size.bit_length() // 2)) / math.isqrt(size)).to(device)
