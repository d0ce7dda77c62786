"""GGUF's block types. The `gguf` package's `dequantize` is the reference for the arithmetic.

Each type is one formula for value `k` of group `g` of a block, where a group is 16 values. Given tensors it
computes the values in plain torch. Given `_Code` it writes the kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from aimdo.kernels.codec import PER_THREAD, Codec, frame, table

_GROUP = 16
_TABLES: dict[str, Sequence[float]] = {
    "nonlinear": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "twice_fp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
    "half_e8m0": [2.0 ** (exponent - 128) for exponent in range(256)],
}


def _bits(byte: Any, width: int, number: Any) -> Any:
    """Return the field `number` of a byte that is made of fields of `width` bits."""
    return (byte >> (number * width)) & (2**width - 1)


def _five_bits(b: Any, g: Any, k: Any, at: int) -> Any:
    return _bits(b.byte(at + 4 + k), 4, g) | (_bits(b.byte(at + 2 * g + k // 8), 1, k % 8) << 4)


def _two_bits(b: Any, g: Any, k: Any, at: int) -> Any:
    return _bits(b.byte(at + g // 8 * 32 + g % 2 * 16 + k), 2, g // 2 % 4)


def _four_bits(b: Any, g: Any, k: Any, at: int) -> Any:
    return _bits(b.byte(at + g // 4 * 32 + g % 2 * 16 + k), 4, g // 2 % 2)


def _one_bit(b: Any, g: Any, k: Any, at: int) -> Any:
    return _bits(b.byte(at + g % 2 * 16 + k), 1, g // 2)


def _q2_k(b: Any, g: Any, k: Any) -> Any:
    return b.half(80) * (b.byte(g) & 15) * _two_bits(b, g, k, 16) - b.half(82) * (b.byte(g) >> 4)


def _q3_k(b: Any, g: Any, k: Any) -> Any:
    scale = _bits(b.byte(96 + g % 8), 4, g // 8) | (_bits(b.byte(104 + g % 4), 2, g // 4) << 4)
    return b.half(108) * (scale - 32) * (_two_bits(b, g, k, 32) + 4 * _one_bit(b, g, k, 0) - 4)


def _with_scale_and_minimum(b: Any, g: Any, quant: Any) -> Any:
    """Q4_K and Q5_K pack a scale and a minimum of six bits for each 32 values, differently in the two halves."""
    column, is_late = g // 2 % 4, g // 8

    def six_bits(which: int) -> Any:
        shared = b.byte(4 + 4 * which + column)
        late = _bits(b.byte(12 + column), 4, which) | ((shared >> 6) << 4)
        return (1 - is_late) * (shared & 63) + is_late * late

    return b.half(0) * six_bits(0) * quant - b.half(2) * six_bits(1)


def _q6_k(b: Any, g: Any, k: Any) -> Any:
    low = _bits(b.byte(g // 8 * 64 + g % 4 * 16 + k), 4, g // 4 % 2)
    return b.half(208) * b.signed(192 + g) * ((low | (_two_bits(b, g, k, 128) << 4)) - 32)


def _iq4_xs(b: Any, g: Any, k: Any) -> Any:
    scale = _bits(b.byte(4 + g // 4), 4, g // 2 % 2) | (_bits(b.byte(2 + g // 8), 2, g // 2 % 4) << 4)
    return b.half(0) * (scale - 32) * b.look_up("nonlinear", _bits(b.byte(8 + g // 2 * 16 + k), 4, g % 2))


def _mxfp4(b: Any, g: Any, k: Any) -> Any:
    return b.look_up("half_e8m0", b.byte(0 * g)) * b.look_up("twice_fp4", _bits(b.byte(1 + k), 4, g))


FORMULAS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "Q4_0": lambda b, g, k: b.half(0) * (_bits(b.byte(2 + k), 4, g) - 8),
    "Q4_1": lambda b, g, k: b.half(0) * _bits(b.byte(4 + k), 4, g) + b.half(2),
    "Q5_0": lambda b, g, k: b.half(0) * (_five_bits(b, g, k, 2) - 16),
    "Q5_1": lambda b, g, k: b.half(0) * _five_bits(b, g, k, 4) + b.half(2),
    "Q8_0": lambda b, g, k: b.half(0) * b.signed(2 + 16 * g + k),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda b, g, k: _with_scale_and_minimum(b, g, _four_bits(b, g, k, 16)),
    "Q5_K": lambda b, g, k: _with_scale_and_minimum(b, g, _four_bits(b, g, k, 48) | (_one_bit(b, g, k, 16) << 4)),
    "Q6_K": _q6_k,
    "IQ4_NL": lambda b, g, k: b.half(0) * b.look_up("nonlinear", _bits(b.byte(2 + k), 4, g)),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}


@dataclass(frozen=True)
class Blocks(Codec):
    name: str
    values: int
    nbytes: int

    def decode(self, stored: Tensor, first: int, dtype: torch.dtype) -> Tensor:
        index = torch.arange(self.values, dtype=torch.int32, device=stored.device)
        groups, places = index[: self.values // _GROUP, None], index[None, :_GROUP]
        values: Tensor = FORMULAS[self.name](_InTorch(stored.view(-1, self.nbytes)), groups, places)
        return values.flatten()

    def source(self, dtypes: Sequence[torch.dtype], place: str = "thread") -> str:
        """`place` is the expression for which eight of the stored values a thread reads."""
        threads = self.values // PER_THREAD
        setup = f"""u32 place = {place};
  const u8* block = stored + (u64)(place / {threads}) * {self.nbytes};
  int g = place % {threads} / 2, k = place % 2 * 8;"""
        value = FORMULAS[self.name](_InKernel(), _Code("g"), _Code("(k + i)")).text
        tables = "".join(table(name, values) for name, values in _TABLES.items() if name in value)
        return frame(setup, value, dtypes, tables=tables)


@dataclass(frozen=True)
class Unpaired(Codec):
    """Queries or keys whose rows llama.cpp interleaves. A granule is a head, which gets its even rows first."""

    blocks: Blocks | None  # without it, the values are stored as they are
    rows: int
    values: int
    nbytes: int

    def decode(self, stored: Tensor, first: int, dtype: torch.dtype) -> Tensor:
        values = self.blocks.decode(stored, 0, dtype) if self.blocks else stored.view(dtype)
        return values.view(-1, self.rows // 2, 2, self.values // self.rows).transpose(1, 2).flatten()

    def source(self, dtypes: Sequence[torch.dtype]) -> str | None:
        width, half = self.values // self.rows // PER_THREAD, self.rows // 2
        row = f"(thread / {width})"
        stored_row = f"{row} / {self.rows} * {self.rows} + {row} % {half} * 2 + {row} / {half} % 2"
        return self.blocks.source(dtypes, f"({stored_row}) * {width} + thread % {width}") if self.blocks else None


class _InTorch:
    """Reads all blocks at once. Results have the dimensions block, group and value."""

    def __init__(self, blocks: Tensor) -> None:
        self._blocks = blocks

    def byte(self, at: Tensor) -> Tensor:
        return self._blocks.index_select(1, at.flatten()).view(-1, *at.shape).int()

    def signed(self, at: Tensor) -> Tensor:
        return self._blocks.index_select(1, at.flatten()).view(torch.int8).view(-1, *at.shape)

    def half(self, at: int) -> Tensor:
        return self._blocks[:, at : at + 2].flatten().clone().view(torch.float16).float().view(-1, 1, 1)

    def look_up(self, name: str, index: Tensor) -> Tensor:
        return torch.tensor(_TABLES[name], dtype=torch.float32, device=index.device)[index]


class _Code:
    """An expression in CUDA C, on which Python's operators build larger ones."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


for _name, _symbol in {
    **{"add": "+", "sub": "-", "mul": "*", "floordiv": "/", "mod": "%"},
    **{"rshift": ">>", "lshift": "<<", "and": "&", "or": "|"},
}.items():
    setattr(_Code, f"__{_name}__", lambda left, right, symbol=_symbol: _Code(f"({left} {symbol} {right})"))
    setattr(_Code, f"__r{_name}__", lambda right, left, symbol=_symbol: _Code(f"({left} {symbol} {right})"))


class _InKernel:
    """Reads the thread's block."""

    def byte(self, at: _Code) -> _Code:
        return _Code(f"(int)block[{at}]")

    def signed(self, at: _Code) -> _Code:
        return _Code(f"(int)(signed char)block[{at}]")

    def half(self, at: int) -> _Code:
        return _Code(f"from_half(*(const u16*)(block + {at}))")  # blocks that have one are of even size

    def look_up(self, name: str, index: _Code) -> _Code:
        return _Code(f"{name}[{index}]")
