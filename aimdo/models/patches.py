"""The methods and hooks that are put on the modules of an offloaded model, and taken off again."""

# ruff: noqa: SLF001  (`nn.Module` has no public way to list its hooks, or to intercept `.to()`)

import functools
import threading
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch import nn

from aimdo.backends.dynamo import compile_callees_only, never_compiled
from aimdo.models import addresses, adoption, caches, capture, fast_path, layers, pageable, saving
from aimdo.models.conversion import GuardedApply
from aimdo.models.exchange import with_kind
from aimdo.models.internals import without_torch_function
from aimdo.models.kinds import kind_of
from aimdo.models.slots import slots_of
from aimdo.models.subclasses import map_leaves, offloaded_weights, weights_in, while_idle
from aimdo.models.tensor import WeightTensor
from aimdo.models.view import users_attributes
from aimdo.models.weight import Locate
from aimdo.streaming.model import PagedModel

# In some of the versions that have this flag, `is_exporting()` is true in any graph.
_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def _compilable(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Give dynamo a frame to begin a graph in. It begins none in torch's own, such as `Sequential.forward`."""
    return forward(*args, **kwargs)


never_compiled(PagedModel.begin)
never_compiled(PagedModel.end)
never_compiled(capture.current)


@compile_callees_only
def run_step(model: PagedModel, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `forward` as one step of `model`, unless this thread is within one already."""
    thread = threading.get_ident()
    if thread in model.callers or (capture.active and capture.current(model)):  # then each replay is a step
        return forward(*args, **kwargs)
    try:
        with model.streamer.lock:
            if not model.closed or model.device.closed:  # else it was restored, and someone kept its `forward`
                model.begin(thread)
        result = forward(*args, **kwargs)
        if addresses.claims:
            addresses.end_call(model)
        model.end(thread, completed=True)
        if caches.pending:
            caches.stop_paging()
        return result
    except BaseException:  # not `finally`, which would be cut short by a Ctrl-C in `end` itself
        try:
            addresses.end_call(model)
        finally:
            model.end(thread, completed=False)
        raise


class StepForward:
    """The `forward` of the module that was offloaded, which makes each call a step."""

    def __init__(self, module: nn.Module, model: PagedModel) -> None:
        self.model = model
        self.has_warned = False  # of tensors that are not paged
        self.replaced = vars(module).get("forward")
        self._is_builtin = type(module).forward.__module__.startswith("torch.nn.")
        functools.update_wrapper(self, module.forward, updated=())  # transformers reads the signature

    @property
    def __code__(self) -> Any:
        """Return the wrapped code, in which some callers read the names of the arguments."""
        return self.__wrapped__.__code__  # type: ignore[attr-defined]

    @compile_callees_only
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__  # type: ignore[attr-defined]
        if torch.compiler._is_exporting_flag if _HAS_EXPORTING_FLAG else torch.compiler.is_exporting():
            raise RuntimeError("an offloaded model cannot be exported. Call aimdo.restore() on it first.")
        if torch.compiler.is_dynamo_compiling():  # within a larger graph, the pager finds the steps by itself
            return forward(*args, **kwargs)
        forward = functools.partial(_compilable, forward) if self._is_builtin else forward
        return run_step(self.model, forward, args, kwargs)


def step_forward(module: nn.Module) -> StepForward | None:
    """Return a module's `StepForward`, even if another library has wrapped it since."""
    forward = vars(module).get("forward")
    while forward is not None and not isinstance(forward, StepForward):
        forward = getattr(forward, "__wrapped__", None)
    return forward


def _exported(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, WeightTensor):
        return tensor.cpu()
    weight = tensor.aimdo_use.weight
    weight.model.invalidate(weight)  # an edit through `.data` or numpy moves no version counter
    with without_torch_function():
        alias = with_kind(tensor.host_alias(), kind_of(tensor))
    vars(alias).update(users_attributes(tensor))
    return alias


def _export_weights(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """Put the host copies in a state dict. They are ordinary tensors that can be saved, and cost no memory."""
    keys = list(takewhile(lambda key: key.startswith(prefix), reversed(state)))
    while_idle(module, lambda: _export(module, state, keys), recurse=False)


def _export(module: nn.Module, state: dict[str, Any], keys: list[str]) -> None:
    own = set(map(id, [*module.parameters(), *module.buffers()]))
    for key in keys:
        value = state[key]
        # With `keep_vars` it is the parameter itself, and stays so.
        if isinstance(value, torch.Tensor) and id(value) not in own and weights_in(value):
            state[key] = map_leaves(value, _exported)
    _undo_flattening(module, state, keys)


def _undo_flattening(module: nn.Module, state: dict[str, Any], keys: list[str]) -> None:
    """Put weights back where quanto saved their keys. It flattens wrappers, and takes a `WeightTensor` for one."""
    for key in [key for key in keys if key.endswith(".aimdo_key")]:
        for weight in offloaded_weights(module, recurse=False):
            if key in state and weight.aimdo_key.is_set_to(state[key]):
                del state[key]
                state[key.removesuffix(".aimdo_key")] = _exported(weight)
                wrapper = key.rsplit(".", 2)[0] + "."
                state.update({key: state[key].cpu() for key in keys if key.startswith(wrapper) and key in state})


class Repaging:
    """A quantized layer's `register_parameter`, which pages the new parameter too.

    Libraries replace such parameters to merge a LoRA or to decompress the model, and a whole model may not fit.
    """

    def __init__(self, layer: nn.Module, model: PagedModel, prefix: str, locate: Locate | None) -> None:
        self._layer, self._model, self._prefix, self._locate = layer, model, prefix, locate
        self._set_in_calls: set[str] = set()

    def __call__(self, name: str, param: nn.Parameter | None) -> None:
        layer, model = self._layer, self._model
        type(layer).register_parameter(layer, name, param)
        with model.streamer.lock:
            if param is None or model.closed:
                return
            with without_torch_function():
                if str(param.device) != model.device.name or pageable.may_change_on_arrival(param):
                    return
            if threading.get_ident() in model.callers:
                if name in self._set_in_calls:  # paging it again for each call would be slow
                    return
                self._set_in_calls.add(name)
            model.forget_plan()
            adoption.page_tensors(model, lambda: slots_of(layer, recurse=False, prefix=self._prefix), self._locate)


def _state_dict_hooks(module: nn.Module) -> dict[int, Any]:
    return module._state_dict_hooks


def patch(module: nn.Module, locate: Locate | None = None, prefix: str = "") -> bool:
    """Patch a module and those within it. Return whether it has offloaded weights."""
    within = [patch(child, locate, f"{prefix}{name}.") for name, child in module.named_children()]
    own = offloaded_weights(module, recurse=False)
    is_packed = bool(own) and layers.has_packed_weights(module)
    if own:
        if _export_weights not in _state_dict_hooks(module).values():
            module.register_state_dict_post_hook(_export_weights)
        weight: object = module._parameters.get("weight")
        if type(weight) is WeightTensor:
            fast_path.speed_up(module)
        if is_packed and "register_parameter" not in vars(module):
            vars(module)["register_parameter"] = Repaging(module, own[0].aimdo_use.weight.model, prefix, locate)
    if not (own or any(within)):
        return False
    if layers.STATE not in vars(module) and (is_packed or layers.reaches_weights(module)):
        _wrap_forward(module)
    if "_apply" not in vars(module):
        module._apply = GuardedApply(module)  # type: ignore[method-assign,assignment]
        saving.attach(module)
    return True


def _wrap_forward(module: nn.Module) -> None:
    forward = vars(module).get("forward")
    if step := step_forward(module):
        step.replaced = step.__wrapped__ = layers.wrap(module, step.replaced)  # type: ignore[attr-defined]
    elif getattr(forward, "__func__", None) is not fast_path.forward:
        module.forward = layers.wrap(module, forward)


def unpatch(module: nn.Module) -> None:
    saving.detach(module)
    attributes = vars(module)
    forward = attributes.get("forward")
    if isinstance(forward, StepForward):
        forward = forward.replaced
    attributes["forward"] = forward = layers.unwrap(module, forward)
    if forward is None or getattr(forward, "__func__", None) is fast_path.forward:
        attributes.pop("forward", None)
    for name in "_apply", "register_parameter":
        if isinstance(attributes.get(name), GuardedApply | Repaging):
            del attributes[name]
    hooks = _state_dict_hooks(module)
    for key in [key for key, hook in hooks.items() if hook is _export_weights]:
        del hooks[key]
