"""The fast path: a `forward` for the layers that hold nearly all weights.

Dispatch through a `WeightTensor` costs tens of microseconds, which launch-bound models feel. For a layer of
exactly known type, this faults the weight, calls the layer's function on the real tensor, and unpins.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch._C import _get_tracing_state, _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import linear

from aimdo.backends.dynamo import never_compiled
from aimdo.models.autocast import without_cast_cache
from aimdo.models.tensor import WeightTensor


def _linear(layer: nn.Linear, input: Tensor, weight: Tensor) -> Tensor:
    parameters = layer._parameters  # `layer.bias` takes the slow way, through `Module.__getattr__`
    return linear(input, weight, parameters["bias"] if "bias" in parameters else layer.bias)  # noqa: SIM401


def _convolution(layer: nn.Conv2d, input: Tensor, weight: Tensor) -> Tensor:
    output: Tensor = layer._conv_forward(input, weight, layer.bias)
    return output


def _embedding(layer: nn.Embedding, input: Tensor, weight: Tensor) -> Tensor:
    return torch.embedding(weight, input)  # the other arguments are for gradients


# Each layer's function and, if it is a product, the dimension of the output that has the channels.
_KNOWN: dict[type, tuple[Callable[[Any, Tensor, Tensor], Tensor], int | None]] = {
    nn.Linear: (_linear, -1),
    nn.Conv1d: (_convolution, -2),
    nn.Conv2d: (_convolution, -3),
    nn.Conv3d: (_convolution, -4),
    nn.Embedding: (_embedding, None),
}


class FastForward:
    """An object, not a closure, so that `deepcopy` gives each copy of a layer its own."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._kind = type(layer)
        self._function, self._channels = _KNOWN[self._kind]

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        return type(layer) in _KNOWN and "forward" not in vars(layer)

    @never_compiled
    def __call__(self, input: Tensor) -> Any:
        if is_dynamo_compiling():
            return type(self._layer).forward(self._layer, input)
        if _is_any_autocast_enabled() and torch.is_autocast_cache_enabled():
            return without_cast_cache(self, input)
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
                if region := streamer.pin(use, True):
                    output = self._function(layer, input, tensor._at(region.address + weight.skew + use.start))
                    region.unpin()
                else:
                    output = self._streamed(input, tensor)
            except BaseException:
                streamer.recover([use])
                raise
        if weight.model.is_learning and self._channels is not None:
            weight.note_product(output, self._channels)
        return output

    def _streamed(self, input: Tensor, tensor: WeightTensor) -> Tensor:
        streamer = tensor._use.weight.model.streamer
        return streamer.stream([tensor._use], lambda at: self._function(self._layer, input, tensor._at(at[0])))
