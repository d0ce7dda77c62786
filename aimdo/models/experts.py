"""Run the operations that pick experts from a stack of them, so that only the picked ones cross the link.

Where it can, a kernel gathers them, and the policy hears of them when the model's call ends. Otherwise the host
waits for the picks, and faults each. Either way the bits are torch's own, because the same values go into the same
matmul.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from aimdo.backends.tensors import tensor_at
from aimdo.errors import NoRoom
from aimdo.kernels.gather import Gather, How, has_kernel
from aimdo.models import access, capture, gathering, lookups
from aimdo.models.parts import is_gatherable
from aimdo.models.view import WeightView
from aimdo.models.weight import TensorUse, TensorWeight
from aimdo.streaming.model import PagedModel
from aimdo.streaming.slices import is_new_slice
from aimdo.streaming.weight import Use

_stack_at = functools.lru_cache(16)(tensor_at)  # all layers get the same few, which own no memory


def _is_stack(stack: Any) -> bool:
    """Return whether a tensor is a whole weight of equal slices, each of which can have a region."""
    if not isinstance(stack, WeightView) or stack.ndim != 3 or stack.is_conj() or stack.is_neg():
        return False
    (weight, start, stop), count = stack.aimdo_use, stack.size(0)
    if stop - start != weight.stop or stop - start != stack.nbytes or stack.stride(0) * count != stack.numel():
        return False
    return len(weight.slices) == count or is_new_slice(Use(weight, 0, weight.stop // count))


def _is_resident(weight: TensorWeight) -> bool:
    return all((region := each.region) and region.resident and each.signature for each in weight.places)


def _stays_whole(model: PagedModel) -> bool:
    """Return whether stacks are better kept whole. One region is quicker than many, if a GPU has room for all."""
    device = model.device
    is_gpu = device.name != "cpu" or has_kernel(device.backend)
    policy_wants_slices = device.is_observed or device.policy.prefetches
    return is_gpu and not (policy_wants_slices or model.arranger.is_fine) and model.arranger.fits()


def cut_unless_all_fits(use: TensorUse) -> None:
    """Give each slice of a weight a region, if `use` is one of them."""
    model = use.weight.model
    if is_new_slice(use) and not (_stays_whole(model) or (capture.active and capture.current(model))):
        model.cut_if_sliced(use)


def _gathered(stack: WeightView, gather: Gather, use: Callable[[Tensor], Tensor] | None = None) -> Tensor | None:
    """Return a tensor with the picked experts in it, or else what `use` makes of that without keeping it.

    Return `None` if the whole stack serves better.
    """
    weight, size = stack.aimdo_use.weight, gather.size
    model, device = weight.model, weight.model.device
    model.arranger.note_routing()
    if graph := capture.active and capture.current(model):
        is_needed = gather.how is How.PICKS or weight.encoding.is_compressed or not model.arranger.fits()
        if not (is_needed and is_gatherable(weight) and graph.can_gather(weight)):
            return None
        graph.gather(weight, gather, (out := _empty(stack, gather)).data_ptr())
        return use(out) if use else out

    is_watched = device.policy.prefetches or (device.listener and model.captures.has_graph)
    is_late = gathering.can_launch(weight) and not is_watched
    is_quicker = is_late and weight.slices and gather.how is How.PICKS  # than a pin on each slice
    if not (is_quicker or weight.encoding.is_compressed or device.is_observed) and (
        _is_resident(weight) or _stays_whole(model)
    ):
        return None
    model.cut_if_sliced(Use(weight, 0, size))
    if len(weight.slices) != gather.parts:
        return None
    has_ring = is_late and use and not model.streamer.ring.is_busy and model.can_lock([weight])
    if has_ring and use and (result := _in_ring(stack, gather, use)) is not None:
        return result
    out = _empty(stack, gather)
    if not (is_late and gathering.launch(weight, gather, out)):
        rows = out.as_strided([gather.slots, size // out.itemsize], [size // out.itemsize, 1]).view(torch.uint8)
        gather.in_torch(functools.partial(_read, weight, size), rows)
    elif gather.wraps:
        stack.aimdo_stack = gathering.Stack(stack)
    return use(out) if use else out


def _empty(stack: WeightView, gather: Gather) -> Tensor:
    if gather.how is How.PICKS and gather.indices is not None:
        return torch.empty([*gather.indices.shape, *stack.shape[1:]], dtype=stack.dtype, device=stack.device)
    return torch.empty_strided(stack.shape, stack.stride(), dtype=stack.dtype, device=stack.device)


def _in_ring(stack: WeightView, gather: Gather, use: Callable[[Tensor], Tensor]) -> Tensor | None:
    """Gather into the ring's memory. In torch's, each size of stack would take its own, and evict as much."""
    weight = stack.aimdo_use.weight
    streamer, stream = weight.model.streamer, weight.model.device.backend.current_stream()
    try:
        address = streamer.ring.lend(weight.identity, weight.stop, stream)
        out = _stack_at(stack.device, address, weight.stop, stack.dtype, stack.shape, stack.stride())
        result = use(out) if gathering.launch(weight, gather, out) else None
        streamer.ring.take_back(stream)
        return result
    except BaseException as error:
        streamer.recover([])
        if isinstance(error, NoRoom):
            raise error.for_user() from None
        raise


def _read(weight: TensorWeight, size: int, number: int, target: Tensor) -> None:
    use = Use(weight, number * size, (number + 1) * size)
    access.run([use], lambda at: target.copy_(tensor_at(target.device, at[0], size, torch.uint8, [size])))


def _pick(stack: Any, picks: Any, *, wraps: bool) -> Tensor | None:
    if not (isinstance(stack, WeightView) and stack.is_contiguous() and gathering.are_indices(picks, stack)):
        return None
    if stack.ndim == 2:
        return lookups.look_up(stack, picks, wraps=wraps)
    if not (picks.numel() and picks.is_contiguous() and _is_stack(stack)):
        return None
    return _gathered(stack, Gather(How.PICKS, picks, len(stack), stack.nbytes // len(stack), wraps))


def _index(func: Any, stack: Any, indices: Sequence[Any]) -> Tensor | None:
    if len(indices) != 1 or type(picks := indices[0]) is not Tensor or not picks.is_contiguous():
        return None
    return _pick(stack, picks.to(stack.device) if picks.is_cpu else picks, wraps=True)


def _index_select(func: Any, stack: Any, dim: int, picks: Tensor) -> Tensor | None:
    return _pick(stack, picks, wraps=False) if dim == 0 and picks.ndim == 1 else None


def _embedding(func: Any, table: Any, ids: Tensor, *for_gradients: object) -> Tensor | None:
    return _pick(table, ids, wraps=False) if table.ndim == 2 else None


def _grouped_matmul(func: Any, rows: Tensor, stack: Any, offs: Any = None, *more: Any, **named: Any) -> Any:
    """Multiply by a stack in which only the busy experts are set. Its usual shape gives the usual bits."""
    if not (_is_stack(stack) and rows.ndim == 2 and gathering.are_indices(offs, stack)):
        return None
    if offs.shape != stack.shape[:1] or not offs.is_contiguous() or offs.device != stack.device:
        return None
    gather = Gather(How.ENDS, offs, len(offs), stack.nbytes // len(offs))
    return _gathered(stack, gather, lambda sparse: func(rows, sparse, offs, *more, **named))


# By the name of an operator. Each takes it and its arguments, and returns its result, or `None` to have it run on
# the whole weight.
PICKERS: dict[str, Callable[..., Tensor | None]] = {
    "aten::index.Tensor": _index,
    "aten::index_select": _index_select,
    "aten::embedding": _embedding,
    "aten::_grouped_mm": _grouped_matmul,
    "transformers::grouped_mm_fallback": _grouped_matmul,
}
