"""The kernels that count a weight's exponents, pack it and unpack it, in the format of packed_format.py.

A warp has one tile. A fourth kernel is the gather kernel with another way to copy a part, so it unpacks the
experts that it picks, from wherever they lie.
"""

import functools

import numpy
import torch
from torch import Tensor

from aimdo.backends.base import Backend, Launch
from aimdo.backends.tensors import tensor_at
from aimdo.kernels import gather
from aimdo.kernels.build import kernel
from aimdo.kernels.gather import Gather
from aimdo.kernels.packed_format import CHANGED, TILE, Format, Kind

_BLOCK_THREADS, _BLOCK_TILES, _COUNTED_TILES = 256, 8, 64

_COMMON = r"""
typedef unsigned char u8; typedef unsigned u32; typedef unsigned long long u64;
const u32 WARPS = 8, TILE_BYTES = 2048 * ITEMSIZE, WORDS = 16 * ITEMSIZE, FIXED_BYTES = 128 * (RAW + 4);
const u32 EVERY = 0x01010101, NIBBLES = 0x11111111;
#define LANE (threadIdx.x % 32)
#define FOR(i, count) _Pragma("unroll") for (u32 i = 0; i < (count); i++)

struct Format { u64 packed_size, index_at, rest_at, tails_at, first_levels, last_level; };
#define FORMAT u64 packed_size, u64 index_at, u64 rest_at, u64 tails_at, u64 first_levels, u64 last_level
#define GIVEN Format{packed_size, index_at, rest_at, tails_at, first_levels, last_level}

// A tail's codes take 1 KiB at most. The second level's exponents share the room after that with its bytes.
struct __align__(16) Scratch { u32 tail[256], second[516], third[516]; };

// Return the sum over the lanes before this one, plus `total`. Add the sum over all lanes to `total`.
__device__ u32 before(u32 count, u32& total) {
  u32 sum = count;
  FOR(step, 5) { u32 other = __shfl_up_sync(~0u, sum, 1 << step); if (LANE >= 1 << step) sum += other; }
  u32 start = total + sum - count;
  total += __shfl_sync(~0u, sum, 31);
  return start;
}
__device__ u32 escapes(u32 codes) { return __popc(codes & codes >> 1 & 0x55555555); }
"""

_COUNT = r"""
// A block counts 64 tiles. Each lane has counters of its own, since most exponents are the same few.
extern "C" __global__ void kernel(const u8* plain, u32* counts, u64 size) {
  __shared__ u32 seen[256][32];
  FOR(i, 32) seen[i * 8 + threadIdx.x / 32][LANE] = 0;
  __syncthreads();
  u32 tiles = size / TILE_BYTES, blocks = (tiles + 63) / 64, part = blockIdx.x / blocks;
  u32 first = blockIdx.x % blocks * 64, chunks = min(64u, tiles - first) * (TILE_BYTES / 16);
  const uint4* from = (const uint4*)(plain + part * size + (u64)first * TILE_BYTES);
  #pragma unroll 4
  for (u32 at = threadIdx.x; at < chunks; at += 256) {
    uint4 chunk = from[at];
    u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
    FOR(i, 4) FOR(half, 4 / ITEMSIZE) atomicAdd(&seen[words[i] << (16 * half + 1) >> (32 - BITS)][LANE], 1);
  }
  __syncthreads();
  u32 sum = 0;
  FOR(i, 32) sum += seen[threadIdx.x][(i + LANE) % 32];
  if (sum) atomicAdd(counts + part * 256 + threadIdx.x, sum);
}
"""

_PACK = r"""
// Return the codes of the first `count` of 16 exponents.
__device__ u32 encode(const u32* exponents, u32 level, u32 count) {
  u32 codes = 0;
  FOR(group, 4) {
    u32 differs[3];  // in the top bit of each byte
    FOR(i, 3) {
      u32 x = exponents[group] ^ __byte_perm(level, 0, 0x1111 * i);
      differs[i] = ((x & 127 * EVERY) + 127 * EVERY | x) & 128 * EVERY;
    }
    u32 bytes = (differs[0] & differs[2]) >> 7 | (differs[0] & differs[1]) >> 6;
    codes |= __byte_perm(bytes | bytes >> 4, 0, 0x4420) << (group / 2 * 2 + group % 2 * 16);
  }
  u32 early = (1ull << 4 * min(count, 8u)) - 1, late = (1ull << 4 * (min(max(count, 8u), 16u) - 8)) - 1;
  return codes & (early & 3 * NIBBLES | late & 12 * NIBBLES);
}
__device__ void keep_escapes(const u32* exponents, u32 codes, u32* kept, u32& at) {
  u32 escaped = codes & codes >> 1;
  FOR(i, 16) if (escaped & 1 << (i % 8 * 4 + i / 8 * 2)) ((u8*)kept)[at++] = exponents[i / 4] >> i % 4 * 8;
}
// Code `count` exponents by a later level. Return how many of them escape.
__device__ u32 narrow(const u32* from, u32 count, u32 level, u32* words, u32* kept) {
  u32 total = 0;
  __syncwarp();
  #pragma unroll 1
  for (u32 word = LANE; word - LANE < (count + 15) / 16; word += 32) {
    uint4 chunk = ((const uint4*)from)[word];
    u32 exponents[4] = {chunk.x, chunk.y, chunk.z, chunk.w}, left = count - min(count, 16 * word);
    u32 codes = encode(exponents, level, left), at = before(escapes(codes), total);
    keep_escapes(exponents, codes, kept, at);
    if (left) words[word] = codes;
  }
  __syncwarp();
  return total;
}

// `ends` has a zero for each part, and counts the words of its tails.
extern "C" __global__ void kernel(const u8* plain, u8* packed, u32* ends, u64 size, FORMAT) {
  __shared__ Scratch scratches[WARPS];
  Scratch& scratch = scratches[threadIdx.x / 32];
  u32 tiles = size / TILE_BYTES, blocks = (size + WARPS * TILE_BYTES - 1) / (WARPS * TILE_BYTES);
  u32 part = blockIdx.x / blocks, tile = blockIdx.x % blocks * WARPS + threadIdx.x / 32;
  plain += part * size + (u64)tile * TILE_BYTES, packed += part * packed_size;
  #pragma unroll 1
  for (u32 i = LANE; tile == tiles && i < size % TILE_BYTES; i += 32) packed[rest_at + i] = plain[i];
  if (tile >= tiles) return;

  u32 values[WORDS], exponents[16], raw[RAW] = {}, codes[4];
  FOR(i, WORDS / 4) {
    uint4 chunk = ((const uint4*)plain)[i * 32 + LANE];
    values[4 * i] = chunk.x, values[4 * i + 1] = chunk.y, values[4 * i + 2] = chunk.z, values[4 * i + 3] = chunk.w;
  }
  FOR(group, 16) {
    u32 pairs[2];
    FOR(i, 2) {
      const u32* from = values + (2 * group + i) * (ITEMSIZE / 2);
#if ITEMSIZE == 4
      raw[16 + 2 * group + i] = __byte_perm(from[0], from[1], 0x5410);
      u32 pair = __byte_perm(from[0], from[1], 0x7632);
#else
      u32 pair = from[0];
#endif
      pairs[i] = __funnelshift_l(pair, pair, 1);
    }
    raw[group] = __byte_perm(pairs[0], pairs[1], 0x6420);
    exponents[group] = __byte_perm(pairs[0], pairs[1], 0x7531);
#if BITS == 5
    FOR(bit, 3) raw[16 + group / 8 * 3 + bit] |= (exponents[group] >> bit & EVERY) << group % 8;
    exponents[group] = exponents[group] >> 3 & 31 * EVERY;
#endif
  }
  u32 count = 0, second = 0;
  FOR(i, 4) count += escapes(codes[i] = encode(exponents + 4 * i, first_levels, 16));
  u32 at = before(count, second);
  FOR(i, 4) keep_escapes(exponents + 4 * i, codes[i], scratch.second, at);
  u8* fixed = packed + (u64)tile * FIXED_BYTES;
  FOR(i, RAW / 2) ((uint2*)fixed)[i * 32 + LANE] = make_uint2(raw[2 * i], raw[2 * i + 1]);
  ((uint4*)(fixed + 128 * RAW))[LANE] = make_uint4(codes[0], codes[1], codes[2], codes[3]);

  u32* words = (u32*)&scratch;
  u32 third = narrow(scratch.second, second, first_levels >> 32, words, scratch.third);
  u32 second_words = (second + 15) / 16, both = second_words + (third + 15) / 16;
  u32 total = both + (narrow(scratch.third, third, last_level, words + second_words, words + both) + 3) / 4;
  u32 start = __shfl_sync(~0u, LANE ? 0 : atomicAdd(ends + part, total), 0);
  if (tails_at + 4ull * (start + total) > packed_size) { assert(!CHANGED); return; }
  for (u32 i = LANE; i < total; i += 32) ((u32*)(packed + tails_at))[start + i] = words[i];
  uint2 entry = make_uint2(start, second_words | (both - second_words) << 8 | total << 16);
  if (LANE == 0) ((uint2*)(packed + index_at))[tile] = entry;
}
"""

_UNPACK = r"""
// Turn 16 codes into four words of exponents. Escapes take the bytes of `next`, from `at` on.
__device__ void decode(u32 codes, u32 level, const u32* next, u32& at, u32* exponents) {
  FOR(group, 4) {
    // `__byte_perm` picks four bytes by nibbles. An escape's is 3 plus its rank, which picks among the next bytes.
    u32 picks = codes >> (group / 2 * 2 + group % 2 * 16) & 0x3333, escaped = picks & picks >> 1 & NIBBLES;
    u32 ranks = escaped * 0x1111, bytes = __funnelshift_r(next[at / 4], next[at / 4 + 1], 8 * at);
    exponents[group] = __byte_perm(level, bytes, picks + (ranks & escaped * 7));
    at += ranks >> 12 & 7;
  }
}
// Decode `count` words of a later level.
__device__ void widen(const u32* words, u32 count, u32 level, const u32* next, u32* to) {
  u32 total = 0, x[4];
  __syncwarp();
  #pragma unroll 1
  for (u32 word = LANE; word - LANE < count; word += 32) {
    u32 codes = word < count ? words[word] : 0, at = before(escapes(codes), total);
    decode(codes, level, next, at, x);
    ((uint4*)to)[word] = make_uint4(x[0], x[1], x[2], x[3]);
  }
  __syncwarp();
}

// Unpack a warp's tile of one part into `count` slots of `out`.
__device__ void unpack(
    const u8* packed, u8* out, u64 offset, u64 size, const u32* slots, u32 count, Format format) {
  __shared__ Scratch scratches[WARPS];
  Scratch& scratch = scratches[threadIdx.x / 32];
  u32 tiles = size / TILE_BYTES, tile = offset / TILE_BYTES + threadIdx.x / 32;
  out += (u64)tile * TILE_BYTES;
  #pragma unroll 1
  for (u32 i = LANE; tile == tiles && i < size % TILE_BYTES; i += 32)
    #pragma unroll 1
    for (u32 k = 0; k < count; k++) out[slots[k] * size + i] = packed[format.rest_at + i];
  if (tile >= tiles) return;

  uint2 entry = ((const uint2*)(packed + format.index_at))[tile];
  const u8* fixed = packed + (u64)tile * FIXED_BYTES;
  uint4 first = ((const uint4*)(fixed + 128 * RAW))[LANE];
  u32 raw[RAW], codes[4] = {first.x, first.y, first.z, first.w}, exponents[16];
  FOR(i, RAW / 2) { uint2 two = ((const uint2*)fixed)[i * 32 + LANE]; raw[2 * i] = two.x, raw[2 * i + 1] = two.y; }
  u32* words = (u32*)&scratch;
  #pragma unroll 2
  for (u32 i = LANE; i < entry.y >> 16; i += 32) words[i] = ((const u32*)(packed + format.tails_at))[entry.x + i];
  u32 second = entry.y & 255, third = entry.y >> 8 & 255, total = 0;
  widen(words + second, third, format.last_level, words + second + third, scratch.third);
  widen(words, second, format.first_levels >> 32, scratch.third, scratch.second);
  u32 at = before(escapes(codes[0]) + escapes(codes[1]) + escapes(codes[2]) + escapes(codes[3]), total);
  FOR(i, 4) decode(codes[i], format.first_levels, scratch.second, at, exponents + 4 * i);

  u32 values[WORDS];
  FOR(group, 16) {
#if BITS == 5
    exponents[group] <<= 3;
    FOR(bit, 3) exponents[group] |= (raw[16 + group / 8 * 3 + bit] >> group % 8 & EVERY) << bit;
#endif
    FOR(i, 2) {
      u32 rotated = __byte_perm(raw[group], exponents[group], i ? 0x7362 : 0x5140);
      u32 pair = __funnelshift_r(rotated, rotated, 1), *to = values + (2 * group + i) * (ITEMSIZE / 2);
#if ITEMSIZE == 4
      to[0] = __byte_perm(raw[16 + 2 * group + i], pair, 0x5410);
      to[1] = __byte_perm(raw[16 + 2 * group + i], pair, 0x7632);
#else
      to[0] = pair;
#endif
    }
  }
  #pragma unroll 1
  for (u32 k = 0; k < count; k++) {
    uint4* to = (uint4*)(out + slots[k] * size) + LANE;
    FOR(i, WORDS / 4)
      to[i * 32] = make_uint4(values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]);
  }
}
const u32 BLOCK_BYTES = WARPS * TILE_BYTES;
"""

_SIDE_BY_SIDE = r"""
// More blocks on a multiprocessor hide more of the memory's latency. Only bfloat16 has the registers for five.
extern "C" __global__ void __launch_bounds__(256, RAW == 16 ? 5 : 3) kernel(
    const u8* packed, u8* plain, u64 size, FORMAT) {
  u32 blocks = (size + BLOCK_BYTES - 1) / BLOCK_BYTES, part = blockIdx.x / blocks;
  unpack(packed + part * packed_size, plain, (u64)(blockIdx.x % blocks) * BLOCK_BYTES, size, &part, 1, GIVEN);
}
"""

_FOR_GATHER = r"""
#define UNPACKS , FORMAT
#define UNPACK(from, to) unpack(from, to, offset, size, targets, count, GIVEN)
#define PACKED_SIZE packed_size
"""


@functools.cache
def sources(kind: Kind, gathers: bool) -> dict[str, int]:
    """Return the kernels that count, pack, unpack and perhaps gather, each with its number of arguments."""
    macros = {"ITEMSIZE": kind.itemsize, "BITS": kind.exponent_bits, "RAW": kind.raw_words}
    common = "".join(f"#define {name} {value}\n" for name, value in macros.items()) + _COMMON
    pack = _PACK.replace("CHANGED", f'"{CHANGED}"')
    counts = {_COUNT: 3, pack: 10, _UNPACK + _SIDE_BY_SIDE: 9}
    if gathers:
        counts[_UNPACK + _FOR_GATHER + gather.SOURCE] = 16
    return {common + source: count for source, count in counts.items()}


def kernels(backend: Backend, kind: Kind, gathers: bool) -> list[Launch]:
    """Return those, or none if the twins must serve."""
    built = [kernel(backend, *each) for each in sources(kind, gathers).items()]
    return [each for each in built if each] if all(built) else []


class Packing:
    """Runs one format on one device. Addresses are multiples of 16, and the work goes on the current stream."""

    def __init__(self, backend: Backend, format: Format) -> None:
        self.format, self._backend = format, backend
        self._kernels, self.packed_size = kernels(backend, format.kind, False), format.packed_size
        self._block_bytes = _BLOCK_TILES * TILE * format.kind.itemsize
        levels = [int.from_bytes(bytes(format.exponents[at : at + 3]), "little") for at in (0, 3, 6)]
        sections = format.packed_size, format.index_at, format.rest_at, format.tails_at
        self._arguments = *sections, levels[0] | levels[1] << 32, levels[2]
        self._threads = -(-format.size // self._block_bytes) * _BLOCK_THREADS

    @functools.cached_property
    def _with_gather(self) -> list[Launch]:
        """The gather kernel takes a third of the time to build, and a dense model has no need of it."""
        return kernels(self._backend, self.format.kind, True)

    @property
    def can_gather(self) -> bool:
        return bool(self._with_gather)

    def count(self, plain: int, counts: Tensor) -> None:
        """Add the exponents of some parts to `counts`, which has a row of 256 int32 for each."""
        format = self.format
        if self._kernels:
            threads = len(counts) * -(-format.tiles // _COUNTED_TILES) * _BLOCK_THREADS
            return self._kernels[0](threads, plain, counts.data_ptr(), format.size)
        for row, part in zip(counts, self._parts(plain, len(counts), format.size), strict=True):
            row += format.count(part)

    def fits(self, counts: numpy.ndarray) -> bool:
        return self.format.fits(counts)

    def pack(self, plain: int, packed: int, parts: int) -> None:
        format = self.format
        if self._kernels:
            ends = torch.zeros(parts, dtype=torch.int32, device=self._backend.name)
            arguments = plain, packed, ends.data_ptr(), format.size, *self._arguments
            return self._kernels[1](parts * self._threads, *arguments)
        for part, target in zip(*self._both(plain, packed, parts), strict=True):
            format.pack(part, target)

    def unpack(self, packed: int, plain: int, parts: int) -> None:
        if self._kernels:
            return self._kernels[2](parts * self._threads, packed, plain, self.format.size, *self._arguments)
        for target, part in zip(*self._both(plain, packed, parts), strict=True):
            self.format.unpack(part, target)

    def gather(self, picks: Gather, table: int, counts: int, out: int) -> None:
        """Do as `Gather.launch`, with a table that has packed parts among its addresses."""
        self._with_gather[3](*picks.arguments(table, counts, out, self._block_bytes), *self._arguments)

    def _both(self, plain: int, packed: int, parts: int) -> tuple[Tensor, Tensor]:
        return self._parts(plain, parts, self.format.size), self._parts(packed, parts, self.format.packed_size)

    def _parts(self, address: int, parts: int, size: int) -> Tensor:
        return tensor_at(self._backend.name, address, parts * size, torch.uint8, [parts, size])
