"""Find the weights in parameters, which may be wrapper subclasses: a quantized one wraps integers and scales.

A wrapper keeps its class, and is built again around `WeightTensor`s. So its own operations page its inner
tensors, and it takes only as much memory as they do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from aimdo.models.internals import make_wrapper_subclass
from aimdo.models.slots import slots_of
from aimdo.models.view import WeightView
from aimdo.streaming.model import PagedModel
from aimdo.streaming.streamer import Streamer

T = TypeVar("T")


def inner_tensors(tensor: Any) -> dict[str, Tensor]:
    """Return the tensors within a wrapper subclass, by attribute. Any other tensor has none."""
    if isinstance(tensor, WeightView) or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return {}
    if hasattr(tensor, "__tensor_flatten__"):
        return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name: value for name, value in vars(tensor).items() if isinstance(value, Tensor)}


def leaves(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the tensors that hold its data. For most, that is the tensor itself."""
    parts = inner_tensors(tensor)
    if not parts:
        yield tensor
    for part in parts.values():
        yield from leaves(part)


def map_leaves(tensor: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `tensor` with each of its leaves changed, on the device of the first."""
    parts = {name: map_leaves(part, change) for name, part in inner_tensors(tensor).items()}
    if not parts:
        return change(tensor)
    kind = type(tensor)
    if hasattr(tensor, "__tensor_unflatten__"):
        result = kind.__tensor_unflatten__(parts, tensor.__tensor_flatten__()[1], tensor.size(), tensor.stride())
    else:
        device = next(iter(parts.values())).device
        result = make_wrapper_subclass(kind, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        result.__dict__ = {name: value for name, value in vars(tensor).items() if name != "_is_param"} | parts
    return cast(Tensor, result)


def weights_in(tensor: Tensor) -> list[WeightView]:
    return [leaf for leaf in leaves(tensor) if isinstance(leaf, WeightView)]


def tensors_of(module: nn.Module, recurse: bool = True) -> list[Tensor]:
    """Return each tensor that a module keeps, once."""
    return list({id(slot.tensor): slot.tensor for slot in slots_of(module, recurse)}.values())


def offloaded_weights(module: nn.Module, recurse: bool = True) -> list[WeightView]:
    return [weight for tensor in tensors_of(module, recurse) for weight in weights_in(tensor)]


def while_idle(module: nn.Module, action: Callable[[], T], recurse: bool = True) -> T:
    """Call `action` while no other thread works on a module's weights, or has stand-ins in their places."""
    return while_locked([leaf for tensor in tensors_of(module, recurse) for leaf in leaves(tensor)], action)


def models_of(weights: Iterable[Tensor]) -> set[PagedModel]:
    """Return the models of the weights, but for any that another thread has just restored."""
    return {use.weight.model for weight in weights if (use := getattr(weight, "aimdo_use", None))}


def while_locked(weights: Iterable[Tensor], action: Callable[[], T]) -> T:
    """Call `action` while no other thread can work on `weights`, so that it can exchange them."""
    return _with_locks(sorted({model.streamer for model in models_of(weights)}, key=id), action)


def _with_locks(streamers: list[Streamer], action: Callable[[], T]) -> T:
    if not streamers:
        return action()
    with streamers[0].lock:  # a signal can get between a lock and an `ExitStack`, but not a `with`
        return _with_locks(streamers[1:], action)
