"""Have a library's quantizer act as it would for aimdo's device, while the model is loaded on the CPU.

A quantizer checks the device, chooses layers and kernels by it, and moves the whole model there. Here it is told
the device, but moves nothing. One that quantizes as it loads gets each weight on the device, because a GPU's
kernels may round differently. The result comes back before the next weight goes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

Replace = Callable[[Any, str, Any], None]
"""Sets an attribute of an object until the load ends."""


def adapt(quantizer: Any, device: str, replace: Replace) -> Any:
    """Change a new quantizer for the length of the load, and return it."""
    place = torch.device(device)

    def told_the_device(method: Any) -> Any:
        return lambda *args, **kwargs: method(*args, **kwargs | {"device_map": {"": place}})

    for name in "validate_environment", "preprocess_model":
        replace(quantizer, name, told_the_device(getattr(quantizer, name)))
    replace(quantizer, "update_device_map", lambda device_map: None)
    if quantizer.pre_quantized:
        return quantizer
    if create := getattr(quantizer, "create_quantized_param", None):  # diffusers, and transformers 4
        replace(quantizer, "create_quantized_param", _creating_on(place, create))
    if operation := getattr(quantizer, "get_quantize_ops", None):
        replace(quantizer, "get_quantize_ops", lambda: _converting_on(place, operation(), replace))
    return quantizer


def _creating_on(place: torch.device, create: Any) -> Any:
    def create_there(model: nn.Module, value: Tensor, name: str, _: object, *args: Any, **kwargs: Any) -> None:
        create(model, value, name, place, *args, **kwargs)
        _bring_back(model, name)

    return create_there


def _converting_on(place: torch.device, operation: Any, replace: Replace) -> Any:
    convert = operation.convert

    def convert_there(tensors: dict[str, Any], **kwargs: Any) -> Any:
        results = convert(tree_map_only(Tensor, lambda tensor: tensor.to(place), tensors), **kwargs)
        _bring_back(kwargs["model"], kwargs["full_layer_name"])
        return tree_map_only(Tensor, _on_cpu, results)

    replace(operation, "convert", convert_there)
    return operation


def _bring_back(model: nn.Module, name: str) -> None:
    """Move what a quantizer has put in the layer of the named weight to the CPU."""
    layer = model.get_submodule(name.rpartition(".")[0])
    for key, tensor in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
        if tensor.is_cuda:
            setattr(layer, key, _on_cpu(tensor))


def _on_cpu(tensor: Tensor) -> Tensor:
    """Move a tensor by its own `to`, which moves the scales of a quantized one too, and keep its marks."""
    if not tensor.is_cuda:
        return tensor
    with torch.no_grad():
        moved = tensor.to("cpu")
    if isinstance(tensor, nn.Parameter) and not isinstance(moved, nn.Parameter):
        moved = nn.Parameter(moved, requires_grad=tensor.requires_grad)
    for key, value in vars(tensor).items():
        if vars(moved).get(key) is None and not isinstance(value, Tensor):
            vars(moved)[key] = value
    return moved
