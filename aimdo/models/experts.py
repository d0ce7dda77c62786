"""Operations that pick slices of a weight by the values of a tensor, carried out on those slices alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch

from aimdo.streaming.weight import Use

if TYPE_CHECKING:
    from aimdo.models.tensor import WeightTensor

aten = torch.ops.aten


def _is_partly_absent(stack: WeightTensor) -> bool:
    """Whether `stack` is a whole weight of equal slices, and picking from it would upload more than is picked."""
    weight, start, stop = stack._use
    if stack.ndim != 3 or stop - start != weight.stop or stack.stride(0) * len(stack) != stack.numel():
        return False
    if all(each.region and each.region.resident and each.signature for each in weight.places):
        return False
    weight.model.cut_if_sliced(Use(weight, 0, weight.stop // len(stack)))
    return len(weight.slices) == len(stack)


def _runs(numbers: Sequence[int]) -> Iterator[slice]:
    for _, run in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        members = [number for _, number in run]
        yield slice(members[0], members[-1] + 1)


def _gather(stack: WeightTensor, picks: Any) -> torch.Tensor | None:
    if type(picks) is not torch.Tensor or picks.dtype not in (torch.int32, torch.int64):
        return None
    if not (stack.is_contiguous() and picks.is_contiguous() and _is_partly_absent(stack)):
        return None
    rows: dict[int, list[int]] = {}
    for row, pick in enumerate(picks.flatten().tolist()):
        rows.setdefault(pick, []).append(row)
    output = torch.empty((picks.numel(), *stack.shape[1:]), dtype=stack.dtype, device=stack.device)
    for pick, (first, *others) in rows.items():
        output[first].copy_(stack[pick])
        if others:
            output[others] = output[first].clone()
    return output.view(*picks.shape, *stack.shape[1:])


def _index(stack: WeightTensor, indices: Sequence[Any]) -> torch.Tensor | None:
    return _gather(stack, indices[0]) if len(indices) == 1 else None


def _index_select(stack: WeightTensor, dim: int, picks: torch.Tensor) -> torch.Tensor | None:
    return _gather(stack, picks) if dim == 0 and picks.ndim == 1 else None


def _grouped_product(rows: torch.Tensor, stack: Any, offs: Any = None, *more: Any, **named: Any) -> Any:
    """The product gets a stack of the usual shape, so that it gives the usual bits, with the idle slices unset."""
    if not hasattr(stack, "_use") or rows.ndim != 2 or type(offs) is not torch.Tensor:
        return None
    if not _is_partly_absent(stack):
        return None
    ends = offs.tolist()
    busy = [number for number, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)) if stop > start]
    if len(ends) != len(stack) or len(busy) == len(stack):
        return None
    sparse = torch.empty_strided(stack.shape, stack.stride(), dtype=stack.dtype, device=stack.device)
    for run in _runs(busy):
        sparse[run].copy_(stack[run])
    return aten._grouped_mm(rows, sparse, offs, *more, **named)


PICKERS: dict[Any, Callable[..., torch.Tensor | None]] = {
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten._grouped_mm.default: _grouped_product,
}
"""Each takes the operation's arguments, and returns its result, or `None` to leave it to the usual way."""
