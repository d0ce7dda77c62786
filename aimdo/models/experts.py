"""Run the operations that pick experts from a stack of them, so that only the picked ones are uploaded."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import torch

from aimdo.models.internals import grouped_mm
from aimdo.models.view import WeightView
from aimdo.streaming.weight import Use

aten = torch.ops.aten


def _is_partly_absent(stack: WeightView) -> bool:
    """Return whether `stack` is a whole weight of equal slices, not all resident. If so, each gets a region."""
    weight, start, stop = stack.aimdo_use
    if stack.ndim != 3 or stop - start != weight.stop or stack.stride(0) * len(stack) != stack.numel():
        return False
    if all(each.region and each.region.resident and each.signature for each in weight.places):
        return False
    weight.model.cut_if_sliced(Use(weight, 0, weight.stop // len(stack)))
    return len(weight.slices) == len(stack)


def _consecutive(numbers: Sequence[int]) -> Iterator[slice]:
    for _, run in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        members = [number for _, number in run]
        yield slice(members[0], members[-1] + 1)


def _gather(stack: WeightView, picks: Any) -> torch.Tensor | None:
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


def _index(stack: WeightView, indices: Sequence[Any]) -> torch.Tensor | None:
    return _gather(stack, indices[0]) if len(indices) == 1 else None


def _index_select(stack: WeightView, dim: int, picks: torch.Tensor) -> torch.Tensor | None:
    return _gather(stack, picks) if dim == 0 and picks.ndim == 1 else None


def _grouped_matmul(rows: torch.Tensor, stack: Any, offs: Any = None, *more: Any, **named: Any) -> Any:
    """Multiply by a stack in which only the busy experts are set. Its usual shape gives the usual bits."""
    is_routed = isinstance(stack, WeightView) and rows.ndim == 2 and type(offs) is torch.Tensor
    if not (is_routed and _is_partly_absent(stack)):
        return None
    ends = offs.tolist()
    busy = [number for number, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)) if stop > start]
    if len(ends) != len(stack) or len(busy) == len(stack):
        return None
    sparse = torch.empty_strided(stack.shape, stack.stride(), dtype=stack.dtype, device=stack.device)
    for run in _consecutive(busy):
        sparse[run].copy_(stack[run])
    return grouped_mm(rows, sparse, offs, *more, **named)


# Each takes the operation's arguments and returns its result, or `None` to have it run on the whole weight.
PICKERS: dict[Any, Callable[..., torch.Tensor | None]] = {
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    grouped_mm.default: _grouped_matmul,
}
