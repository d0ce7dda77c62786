"""Keep `save_pretrained` and `load_state_dict` of an offloaded model within the limit on RAM.

transformers undoes the conversions of its loader before it writes the first shard. That copies every weight that
was fused or transposed, which in a mixture of experts is nearly all. The copies that do not fit go to scratch.
"""

# ruff: noqa: SLF001  (`nn.Module` has no public way to list its hooks)

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from aimdo.models.spans import extent
from aimdo.models.subclasses import offloaded_weights
from aimdo.models.view import WeightView
from aimdo.models.weight import TensorWeight
from aimdo.storage import scratch
from aimdo.util.sizes import KiB

_SMALLEST_MOVED = 16 * KiB


class _CopiesToScratch(TorchFunctionMode):
    """Moves this thread's copies of a state dict's weights to scratch files, once they no longer fit the limit.

    The storages of a state dict have the attribute `aimdo_owner`, and so has every copy that is made of them here.
    """

    def __init__(self, weight: TensorWeight) -> None:
        super().__init__()
        self._lock, self._spiller = weight.model.streamer.lock, weight.store.spiller
        self._in_ram = 0

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not (_is_plain(result) and result.nbytes >= _SMALLEST_MOVED) or _is_marked(result):
            return result
        inputs = [x for each in args for x in (each if isinstance(each, list | tuple) else [each]) if _is_plain(x)]
        storage = result.untyped_storage()
        is_new = all(x.untyped_storage() is not storage for x in inputs) and "out" not in (kwargs or ())
        return self._placed(result) if is_new and any(map(_is_marked, inputs)) else result

    def _placed(self, copy: Tensor) -> Tensor:
        with self._lock:
            fits = self._spiller.has_room_for(self._in_ram + copy.nbytes)
        if fits or extent(copy) != copy.nbytes:
            self._in_ram += copy.nbytes
            copy.untyped_storage().aimdo_owner = None  # type: ignore[attr-defined]
            return copy
        return scratch.empty([copy.numel()], copy.dtype).as_strided(copy.shape, copy.stride()).copy_(copy)


def _is_plain(value: Any) -> bool:
    if type(value) is not Tensor or not value.is_cpu or value.layout is not torch.strided:
        return False
    return not (value.requires_grad or value.is_nested or value.is_quantized)


def _is_marked(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "aimdo_owner")


def _within_limit(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)  # a pipeline reads the signature
    def save_pretrained(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        weights = offloaded_weights(module)
        with _CopiesToScratch(weights[0].aimdo_use.weight) if weights else nullcontext():
            return type(module).save_pretrained(module, *args, **kwargs)

    save_pretrained.is_aimdos = True  # type: ignore[attr-defined]
    return save_pretrained


def _prepare_to_load(
    module: nn.Module, state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any], *rest: object
) -> None:
    """Find room for all the weights before the first is overwritten, so that a full disk changes none."""
    if metadata.get("assign_to_params_buffers"):
        return
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if isinstance(parameter, WeightView) and prefix + name in state:
            weight = parameter.aimdo_use.weight
            with weight.model.streamer.lock:
                if not (weight.model.closed or weight.copy.is_writable):
                    weight.before_edit()


def _remove_load_hook(module: nn.Module) -> None:
    hooks = module._load_state_dict_pre_hooks
    for key in [key for key, hook in hooks.items() if getattr(hook, "hook", None) is _prepare_to_load]:
        del hooks[key]


def attach(module: nn.Module) -> None:
    """Put the hooks on a module that has offloaded weights within it."""
    _remove_load_hook(module)
    module.register_load_state_dict_pre_hook(_prepare_to_load)
    save = getattr(type(module), "save_pretrained", None)
    if callable(save) and "save_pretrained" not in vars(module):
        vars(module)["save_pretrained"] = MethodType(_within_limit(save), module)  # which a deep copy binds anew


def detach(module: nn.Module) -> None:
    _remove_load_hook(module)
    if hasattr(vars(module).get("save_pretrained"), "is_aimdos"):
        del vars(module)["save_pretrained"]
