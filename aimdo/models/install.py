"""Take a module over, and give it back."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from aimdo.backends.tensors import outside_inference_mode
from aimdo.devices import open_pager
from aimdo.interrupts import Uninterrupted
from aimdo.models.layers import FastForward
from aimdo.models.model import PagedModel
from aimdo.models.streamer import Streamer
from aimdo.models.tensor import WeightTensor, become, worth_paging
from aimdo.models.weight import joint_span, skew_of, span

_Group = dict[str, nn.Parameter]


class StepForward:
    """The `forward` of the offloaded module itself: each call is a step."""

    def __init__(self, module: nn.Module, model: PagedModel) -> None:
        self.model = model
        self.replaced = vars(module).get("forward")
        functools.update_wrapper(self, module.forward, updated=())  # transformers reads the signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__  # type: ignore[attr-defined]
        if self.model.closed and not self.model.pager._closed:  # restored, but someone kept this object
            return forward(*args, **kwargs)
        return self.model.call(forward, args, kwargs)


class GuardedApply:
    """A module's `_apply`, under `.to()` and `.half()`: it refuses before anything has been converted."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        module = self._module
        for dtype, device in {(weight.dtype, weight.device) for weight in _offloaded(module)}:
            converted = fn(torch.empty(1, dtype=dtype, device=device))
            if converted.is_cpu and converted.is_shared():
                raise RuntimeError("an offloaded model cannot be put in shared memory. aimdo.restore() it.")
            if (converted.dtype, converted.device) != (dtype, device):
                raise RuntimeError(
                    f"cannot convert the offloaded {type(module).__name__} to {converted.dtype} on "
                    f"{converted.device}. Call aimdo.restore(), convert it, and aimdo.offload() it again."
                )
        return type(module)._apply(module, fn, *args, **kwargs)


def _export_weights(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """A state dict holds the host copies: ordinary tensors, which can be saved, and take no more memory."""
    for name, parameter in module._parameters.items():
        value = state.get(prefix + name)
        if isinstance(value, WeightTensor) and id(value) != id(parameter):  # which it is with `keep_vars`
            state[prefix + name] = value._exported()


def _offloaded(module: nn.Module, recurse: bool = True) -> list[WeightTensor]:
    return [each for each in module.parameters(recurse) if isinstance(each, WeightTensor)]


def _check_module(module: object, verb: str) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"aimdo.{verb}() takes a torch.nn.Module, not {type(module).__name__}.")


def _check_tensors(module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("a TorchScript module cannot be offloaded. Offload the module that it was made from.")
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name!r} is not initialized. Call the model once before offloading it.")
        if tensor.is_meta:
            raise ValueError(f"{name!r} is on the meta device, and has no values. Load the weights first.")


def _groups_to_page(module: nn.Module) -> list[_Group]:
    """The parameters to offload, in declaration order, with those that share bytes grouped."""
    # cuDNN wants a recurrent layer's weights in one buffer that it lays out itself.
    recurrent = {id(p) for each in module.modules() if isinstance(each, nn.RNNBase) for p in each.parameters()}
    plain = {
        name: parameter
        for name, parameter in module.named_parameters()
        if type(parameter) is nn.Parameter
        and parameter.layout is torch.strided
        and parameter.numel()
        and id(parameter) not in recurrent
    }
    group_of: dict[str, _Group] = {}
    group: _Group = {}
    storage, stop = None, 0
    for name, parameter in sorted(plain.items(), key=lambda item: (_storage(item[1]), item[1].data_ptr())):
        if _storage(parameter) != storage or parameter.data_ptr() >= stop:
            group, storage, stop = {}, _storage(parameter), 0
        group[name], group_of[name], stop = parameter, group, max(stop, span(parameter).stop)
    groups = {id(group_of[name]): group_of[name] for name in plain}
    return [group for group in groups.values() if any(map(worth_paging, group.values()))]


def _storage(tensor: torch.Tensor) -> tuple[str, int]:
    return str(tensor.device), tensor.untyped_storage().data_ptr()


def _step_forward(module: nn.Module) -> StepForward | None:
    """Another library may have wrapped it since."""
    forward = vars(module).get("forward")
    while forward is not None and not isinstance(forward, StepForward):
        forward = getattr(forward, "__wrapped__", None)
    return forward


def install(module: nn.Module, keywords: dict[str, Any]) -> None:
    _check_module(module, "offload")
    _check_tensors(module)
    pagers = {weight._use.weight.model.pager for weight in _offloaded(module)}
    step = _step_forward(module)
    if step and not step.model.pager._closed:
        keywords = {"device": step.model.pager.device} | keywords

    needs = [weight._use.weight.nbytes for weight in _offloaded(module)]
    for group in _groups_to_page(module):
        needs.append(skew_of(list(group.values())) + len(joint_span(group.values())))
    pager = open_pager(keywords, weight_bytes=max(needs, default=0))
    if pagers - {pager} or (step and step.model.pager is not pager):  # a closed pager, or another device
        uninstall(module)
        step = None

    streamer = Streamer.of(pager)
    had_weights = bool(_offloaded(module))
    model = step.model if step and not step.model.closed else PagedModel(streamer, type(module).__name__)
    try:
        with streamer.lock:
            for group in _groups_to_page(module):
                weight, hosts = model.adopt(next(iter(group)), list(group.values()))
                with Uninterrupted():
                    for parameter, host in zip(group.values(), hosts, strict=True):
                        become(parameter, WeightTensor._parameter(weight, host))
            model.lay_out()
        with outside_inference_mode():
            module.to(pager.device)  # the small parameters, and the buffers
        for each in module.modules():
            _patch(each)
        if not step or step.model is not model:
            module.forward = StepForward(module, model)
    except BaseException:
        if not had_weights:
            uninstall(module)
            model.close()
        raise


def _patch(module: nn.Module) -> None:
    if _offloaded(module, recurse=False):
        if _export_weights not in module._state_dict_hooks.values():
            module.register_state_dict_post_hook(_export_weights)
        if FastForward.suits(module):
            module.forward = FastForward(module)
    if "_apply" not in vars(module) and any(isinstance(p, WeightTensor) for p in module.parameters()):
        module._apply = GuardedApply(module)  # type: ignore[method-assign,assignment]


def uninstall(module: nn.Module) -> None:
    _check_module(module, "restore")
    models = [step.model for each in module.modules() if (step := _step_forward(each))]
    weights = _offloaded(module)
    if not (models or weights):
        return
    with Uninterrupted(), outside_inference_mode():
        for model in models:
            model.close()
        for weight in weights:
            weight._use.weight.model.streamer.forget(weight._use.weight)
            become(weight, nn.Parameter(weight._host, requires_grad=False))
        for each in module.modules():
            _unpatch(each)
        module.cpu()


def _unpatch(module: nn.Module) -> None:
    attributes = vars(module)
    forward = attributes.get("forward")
    if isinstance(forward, StepForward):
        attributes["forward"] = forward = forward.replaced
    if forward is None or isinstance(forward, FastForward):
        attributes.pop("forward", None)
    if isinstance(attributes.get("_apply"), GuardedApply):
        del attributes["_apply"]
    for key, hook in list(module._state_dict_hooks.items()):
        if hook is _export_weights:
            del module._state_dict_hooks[key]
