"""How tensors lie in memory: the bytes under them, and other tensors that lie the same way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from aimdo.backends.tensors import outside_inference_mode
from aimdo.core.page_table import ALIGNMENT
from aimdo.models.internals import set_flags

CPU_ALIGNMENT = 64  # of torch's own memory


class Geometry(NamedTuple):
    """How a view lies in its storage, in values that `repr` and `ast.literal_eval` keep."""

    device: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, view: torch.Tensor, device: object) -> Geometry:
        dtype, offset = str(view.dtype).removeprefix("torch."), int(view.storage_offset())
        shape, strides = tuple(map(int, view.shape)), tuple(map(int, view.stride()))
        return cls(str(device), dtype, shape, strides, offset, view.is_conj(), view.is_neg())

    def meta(self) -> torch.Tensor:
        whole = torch.empty(1 << 56, dtype=getattr(torch, self.dtype), device="meta")
        return set_flags(whole, self.is_conj, self.is_neg).as_strided(self.shape, self.strides, self.offset)


def extent(tensor: torch.Tensor) -> int:
    """Return the number of bytes from a tensor's first to its last."""
    if not (count := tensor.numel()) or tensor.is_contiguous():
        return count * tensor.itemsize
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def span(tensors: Iterable[torch.Tensor]) -> range:
    """Return the addresses from the first byte of any of the tensors to the last."""
    starts, stops = zip(*((each.data_ptr(), each.data_ptr() + extent(each)) for each in tensors), strict=True)
    return range(min(starts), max(stops))


def skew_of(tensors: Sequence[torch.Tensor]) -> int:
    """Return how far tensors begin past the boundary that torch allocates on. Kernels are chosen by that."""
    return span(tensors).start % (CPU_ALIGNMENT if tensors[0].is_cpu else ALIGNMENT)


def copy_flags(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Have `target` read its bytes conjugated or negated, just as `source` does, and return it."""
    flags = source.is_conj(), source.is_neg()
    return target if flags == (target.is_conj(), target.is_neg()) else set_flags(target, *flags)


def tensor_in(storage: torch.UntypedStorage, offset: int, like: torch.Tensor) -> torch.Tensor:
    """Return a tensor with the dtype, shape and strides of `like`, which begins at that byte of `storage`."""
    with outside_inference_mode():
        empty = torch.empty(0, dtype=like.dtype, device=storage.device)
        return empty.set_(storage, offset // like.itemsize, like.shape, like.stride())  # type: ignore


def on_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return CPU tensors that overlap as `tensors` do, with the same strides. CPU memory is shared, not copied."""
    first = tensors[0]
    with outside_inference_mode():
        if first.is_cpu and not any(tensor.is_inference() for tensor in tensors):
            return [tensor.detach() for tensor in tensors]
        storage, whole = first.untyped_storage(), span(tensors)
        start = storage.data_ptr()
        if not first.is_cpu:
            offset = (whole.start - start) // 16 * 16  # aligned for every dtype
            storage, start = storage[offset : whole.stop - start].cpu(), start + offset  # type: ignore
        return [copy_flags(tensor, tensor_in(storage, tensor.data_ptr() - start, tensor)) for tensor in tensors]


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return a meta tensor that lies in its storage as `tensor` does."""
    with outside_inference_mode():
        size = int(tensor.storage_offset()) + extent(tensor) // tensor.itemsize
        whole = torch.empty(size, dtype=tensor.dtype, device="meta")
        return copy_flags(tensor, whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))
