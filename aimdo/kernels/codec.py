"""What all quantized formats share: the `Codec` interface, and the frame of a kernel that decodes one.

A thread of the kernel computes eight values as floats, rounds them as torch would, and writes them at once.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

PER_THREAD = 8
ROUNDINGS = {torch.float32: "", torch.float16: "round_half", torch.bfloat16: "round_bfloat"}
"""The dtypes that a kernel can round to, each with the function that does it."""

_PRELUDE = r"""
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;

__device__ float from_half(u32 bits) {
  float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)bits)); return x;
}
__device__ u32 to_half(float x) {
  u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits;
}
__device__ u32 to_bfloat(float x) {
#if __CUDA_ARCH__ >= 800
  u16 bits; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits;
#else
  u32 bits = __float_as_uint(x); return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}
__device__ float round_half(float x) { return from_half(to_half(x)); }
__device__ float round_bfloat(float x) { return __uint_as_float(to_bfloat(x) << 16); }
"""
_FRAME = """
extern "C" __global__ void kernel(
    const u8* __restrict__ stored, uint4* __restrict__ out, u64 first, u64 threads{more}) {{
  u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread >= threads) return;
  {setup}
  u32 bits[8];
  #pragma unroll
  for (int i = 0; i < 8; i++) bits[i] = {bits};
  {store}
}}
"""
_STORE_HALVES = """out[thread] = make_uint4(
    bits[0] | bits[1] << 16, bits[2] | bits[3] << 16, bits[4] | bits[5] << 16, bits[6] | bits[7] << 16);"""
_STORE_FLOATS = """out[2ull * thread] = make_uint4(bits[0], bits[1], bits[2], bits[3]);
  out[2ull * thread + 1] = make_uint4(bits[4], bits[5], bits[6], bits[7]);"""
_TO_BITS = {torch.float32: "__float_as_uint", torch.float16: "to_half", torch.bfloat16: "to_bfloat"}


class Codec(ABC):
    """Decodes a tensor in whole *granules*, each of `values` values that are stored in `nbytes` bytes."""

    values: int
    nbytes: int

    @abstractmethod
    def decode(self, stored: Tensor, first: int, dtype: torch.dtype) -> Tensor:
        """Return the flat values of the granules in `stored`, which begin with number `first`, in plain torch.

        `stored` is flat uint8, and `dtype` is the one that the format computes in.
        """

    @abstractmethod
    def source(self, dtypes: Sequence[torch.dtype]) -> str | None:
        """Return a kernel that computes in the first of `dtypes` and rounds to the others, if there can be one."""

    def arguments(self) -> tuple[int, ...]:
        """Return the kernel's arguments after the four that all have."""
        return ()

    def on(self, device: str) -> Codec:
        """Return the same codec for bytes that are on `device`."""
        return self

    def part(self, first: int, count: int) -> Codec:
        """Return the codec for some of the granules."""
        return self

    def joined(self, parts: Sequence[tuple[Codec, int]]) -> Codec | None:
        """Return one codec for `parts`, each with its count of granules, if one can serve. The first is this."""
        return self if all(codec == self for codec, _ in parts) else None


def frame(setup: str, value: str, dtypes: Sequence[torch.dtype], *, tables: str = "", more: str = "") -> str:
    """Return a kernel's source. `value` is the expression for a thread's value `i`, after the lines `setup`."""
    for dtype in dtypes[:-1]:
        value = f"{ROUNDINGS[dtype]}({value})"
    store = _STORE_FLOATS if dtypes[-1].itemsize == 4 else _STORE_HALVES
    body = _FRAME.format(more=more, setup=setup, bits=f"{_TO_BITS[dtypes[-1]]}({value})", store=store)
    return _PRELUDE + tables + body


def table(name: str, values: Sequence[float]) -> str:
    """Return the declaration of an array of floats."""
    return f"__device__ const float {name}[] = {{{', '.join(f'{float(each)!r}f' for each in values)}}};\n"
