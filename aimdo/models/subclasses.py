"""Parameters that are wrappers around other tensors, as quantized ones are around their integers and scales.

The wrapper stays what it is. It is built again around `WeightTensor`s, so its own operations page its parts,
and it costs what they weigh.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from aimdo.models.tensor import WeightTensor
from aimdo.streaming.streamer import Streamer

T = TypeVar("T")


def _parts(tensor: Any) -> dict[str, Tensor]:
    if isinstance(tensor, WeightTensor) or type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return {}
    if hasattr(tensor, "__tensor_flatten__"):
        return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name: value for name, value in vars(tensor).items() if isinstance(value, Tensor)}


def is_packed(tensor: Tensor) -> bool:
    return bool(_parts(tensor))


def leaves(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors that hold its data. For most, that is the tensor itself."""
    parts = _parts(tensor)
    if not parts:
        yield tensor
    for part in parts.values():
        yield from leaves(part)


def rebuilt(tensor: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`tensor` with each of its leaves changed, on the device of the first."""
    parts = {name: rebuilt(part, change) for name, part in _parts(tensor).items()}
    if not parts:
        return change(tensor)
    kind = type(tensor)
    if hasattr(tensor, "__tensor_unflatten__"):
        result = kind.__tensor_unflatten__(parts, tensor.__tensor_flatten__()[1], tensor.size(), tensor.stride())
    else:
        device = next(iter(parts.values())).device
        result = Tensor._make_wrapper_subclass(  # type: ignore
            kind, tensor.shape, strides=tensor.stride(), dtype=tensor.dtype, device=device
        )
        result.__dict__ = {name: value for name, value in vars(tensor).items() if name != "_is_param"} | parts
    return cast(Tensor, result)


def weights_in(tensor: Tensor) -> list[WeightTensor]:
    return [leaf for leaf in leaves(tensor) if isinstance(leaf, WeightTensor)]


def offloaded_weights(module: nn.Module, recurse: bool = True) -> list[WeightTensor]:
    return [weight for parameter in module.parameters(recurse) for weight in weights_in(parameter)]


def while_locked(weights: Iterable[WeightTensor], action: Callable[[], T]) -> T:
    """No other thread works on `weights` during `action`, so they can be exchanged."""

    def take(streamers: list[Streamer]) -> T:
        if not streamers:
            return action()
        with streamers[0].lock:  # a signal can get between a lock and an `ExitStack`, but not a `with`
            return take(streamers[1:])

    uses = [vars(weight).get("_use") for weight in weights]  # none, if another thread has just restored it
    return take(sorted({use.weight.model.streamer for use in uses if use}, key=id))


def as_parameter(tensor: Tensor) -> Tensor:
    if type(tensor) is torch.Tensor:
        return nn.Parameter(tensor, requires_grad=False)
    tensor._is_param = True  # type: ignore[attr-defined]
    return tensor
