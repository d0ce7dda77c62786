"""The fast path: a `forward` for the layers that hold nearly all weights.

Dispatch through a `WeightTensor` costs tens of microseconds, which launch-bound models feel. For a layer of
exactly known type, this faults the weight, calls the layer's function on the real tensor, and unpins.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch._C import _get_tracing_state
from torch.nn import functional

from aimdo.models.tensor import WeightTensor


def _linear(layer: nn.Linear, input: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(input, weight, layer.bias)


def _convolution(layer: nn.Conv2d, input: Tensor, weight: Tensor) -> Tensor:
    output: Tensor = layer._conv_forward(input, weight, layer.bias)
    return output


def _embedding(layer: nn.Embedding, input: Tensor, weight: Tensor) -> Tensor:
    return torch.embedding(weight, input)  # the other arguments are for gradients


_FUNCTIONS: dict[type, Callable[[Any, Tensor, Tensor], Tensor]] = {
    nn.Linear: _linear,
    nn.Conv1d: _convolution,
    nn.Conv2d: _convolution,
    nn.Conv3d: _convolution,
    nn.Embedding: _embedding,
}


class FastForward:
    """An object, not a closure, so that `deepcopy` gives each copy of a layer its own."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._kind = type(layer)
        self._function = _FUNCTIONS[self._kind]

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        return type(layer) in _FUNCTIONS and "forward" not in vars(layer)

    def __call__(self, input: Tensor) -> Any:
        layer = self._layer
        tensor: object = layer._parameters.get("weight")
        if (
            type(tensor) is not WeightTensor
            or type(layer) is not self._kind
            # Each of these could keep the real tensor after the call.
            or is_grad_enabled()
            or type(input) is not Tensor
            or _get_tracing_state()
            # This one edits the weight.
            or (self._kind is nn.Embedding and layer.max_norm is not None)
        ):
            return type(layer).forward(layer, input)

        use = tensor._use
        weight = use.weight
        streamer = weight.model.streamer
        with streamer.lock:
            try:
                if streamer.pin(use) or (weight.model.take_priority() and streamer.pin(use)):
                    output = self._function(layer, input, tensor._at(weight.address + use.start))
                    weight.region.unpin()  # type: ignore[union-attr]
                    return output
                return streamer.stream([use], lambda at: self._function(layer, input, tensor._at(at[0])))
            except BaseException:
                streamer.recover([use])
                raise
