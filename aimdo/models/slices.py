"""Weights that are used a slice at a time, such as all of a layer's experts in one parameter.

When a model first uses one of the equal slices of a weight, the weight's region is cut into one for each.
Nothing moves, so the whole can still be used: that faults them all. Operations that pick slices by the
values of a tensor are carried out on those slices alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import torch

from aimdo.interrupts import Uninterrupted
from aimdo.models.plan import Use
from aimdo.models.weight import Place, Weight
from aimdo.vbar import Region

if TYPE_CHECKING:
    from aimdo.models.tensor import WeightTensor

aten = torch.ops.aten

MOST_SLICES = 1024
_SMALLEST_SLICE = 1024


class Pins:
    """The pinned regions of some slices. To a user of the weight it looks like the one region of the whole."""

    def __init__(self, address: int, regions: list[Region]) -> None:
        self.address, self.regions = address, regions

    def unpin(self) -> None:
        while self.regions:
            self.regions.pop().unpin()


def slices_under(use: Use) -> Sequence[Place]:
    slices = use.weight.slices
    size = slices[0].stop
    return slices[use.start // size : -(-use.stop // size)]


def cut_if_sliced(use: Use) -> None:
    weight, start, stop = use
    size = stop - start
    if weight.slices or size < _SMALLEST_SLICE or start % size or weight.stop % size:
        return
    if 1 < weight.stop // size <= MOST_SLICES:
        with weight.model.streamer.lock:
            weight.model.place(weight)
            if weight.region and not weight.region._pins:
                cut(weight, size)


def cut(weight: Weight, size: int) -> None:
    assert weight.region is not None
    with Uninterrupted():
        slices = [Place(start, start + size) for start in range(0, weight.stop, size)]
        regions = weight.region._vbar._split(weight.region, [weight.skew + each.start for each in slices[1:]])
        for each, region in zip(slices, regions, strict=True):
            each.region, each.signature, each.version = region, weight.signature, weight.version
        weight.slices, weight.region, weight.signature = slices, None, None


def _is_partly_absent(stack: WeightTensor) -> bool:
    """Whether `stack` is a whole weight of equal slices, and picking from it would upload more than is picked."""
    weight, start, stop = stack._use
    if stack.ndim != 3 or stop - start != weight.stop or stack.stride(0) * len(stack) != stack.numel():
        return False
    if all(each.region and each.region._resident and each.signature for each in weight.places):
        return False
    cut_if_sliced(Use(weight, 0, weight.stop // len(stack)))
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
