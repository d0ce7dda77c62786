"""The bytes under tensors, and tensors over bytes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from aimdo.backends.tensors import copy_flags, outside_inference_mode
from aimdo.core.page_table import ALIGNMENT

_CPU_ALIGNMENT = 64


def extent(tensor: torch.Tensor) -> int:
    """Return the number of bytes from a tensor's first to its last."""
    if not tensor.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def span(tensor: torch.Tensor) -> range:
    """The addresses of those bytes."""
    return range(tensor.data_ptr(), tensor.data_ptr() + extent(tensor))


def joint_span(tensors: Iterable[torch.Tensor]) -> range:
    spans = [span(tensor) for tensor in tensors]
    return range(min(each.start for each in spans), max(each.stop for each in spans))


def skew_of(tensors: Sequence[torch.Tensor]) -> int:
    """How far they begin past the boundary that torch allocates on. Kernels are chosen by that."""
    return joint_span(tensors).start % (_CPU_ALIGNMENT if tensors[0].is_cpu else ALIGNMENT)


def on_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """CPU tensors that overlap as `tensors` do, with the same strides. CPU memory is shared, not copied."""
    first = tensors[0]
    with outside_inference_mode():
        if first.is_cpu and not any(tensor.is_inference() for tensor in tensors):
            return [tensor.detach() for tensor in tensors]
        storage, whole = first.untyped_storage(), joint_span(tensors)
        start = storage.data_ptr()
        if not first.is_cpu:
            offset = (whole.start - start) // 16 * 16  # aligned for every dtype
            storage, start = storage[offset : whole.stop - start].cpu(), start + offset  # type: ignore
        return [
            copy_flags(tensor, torch.empty(0, dtype=tensor.dtype, device="cpu")).set_(
                storage, (tensor.data_ptr() - start) // tensor.itemsize, tensor.shape, tensor.stride()
            )
            for tensor in tensors
        ]


def outline(tensor: torch.Tensor) -> torch.Tensor:
    """A meta tensor that lies in its storage as `tensor` does."""
    with outside_inference_mode():
        size = int(tensor.storage_offset()) + extent(tensor) // tensor.itemsize
        whole = torch.empty(size, dtype=tensor.dtype, device="meta")
        return copy_flags(tensor, whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))
