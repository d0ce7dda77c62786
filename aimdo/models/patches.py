"""What is put on the modules of an offloaded model, and taken off again."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch import nn

from aimdo.backends.dynamo import never_compiled, passed_through
from aimdo.models.conversion import GuardedApply
from aimdo.models.fast_path import is_fast, speed_up
from aimdo.models.subclasses import offloaded_weights, rebuilt, weights_in
from aimdo.models.tensor import WeightTensor
from aimdo.streaming.model import PagedModel


def _compilable(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo begins no graph in one of torch's own functions, such as `Sequential.forward`. It does here."""
    return forward(*args, **kwargs)


never_compiled(PagedModel.begin)
never_compiled(PagedModel.end)


@passed_through
def run_step(model: PagedModel, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    thread = threading.get_ident()
    if thread in model.callers:
        return forward(*args, **kwargs)
    try:
        with model.streamer.lock:
            if not model.closed or model.device.closed:  # else it was restored, and someone kept its `forward`
                model.begin(thread)
        result = forward(*args, **kwargs)
        model.end(thread, completed=True)
        return result
    except BaseException:  # not `finally`, which would be cut short by a Ctrl-C in `end` itself
        model.end(thread, completed=False)
        raise


class StepForward:
    """The `forward` of the offloaded module itself: each call is a step."""

    def __init__(self, module: nn.Module, model: PagedModel) -> None:
        self.model = model
        self.replaced = vars(module).get("forward")
        self._is_torchs = type(module).forward.__module__.startswith("torch.nn.")
        functools.update_wrapper(self, module.forward, updated=())  # transformers reads the signature

    @property
    def __code__(self) -> Any:
        """Some callers read the names of the arguments here."""
        return self.__wrapped__.__code__  # type: ignore[attr-defined]

    @passed_through
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self.__wrapped__  # type: ignore[attr-defined]
        if torch.compiler._is_exporting_flag:  # `is_exporting()` is true in any graph, in some versions
            raise RuntimeError("an offloaded model cannot be exported. Call aimdo.restore() on it first.")
        if torch.compiler.is_dynamo_compiling():  # within a larger graph, steps are found by their laps
            return forward(*args, **kwargs)
        forward = functools.partial(_compilable, forward) if self._is_torchs else forward
        return run_step(self.model, forward, args, kwargs)


def step_forward(module: nn.Module) -> StepForward | None:
    """Another library may have wrapped it since."""
    forward = vars(module).get("forward")
    while forward is not None and not isinstance(forward, StepForward):
        forward = getattr(forward, "__wrapped__", None)
    return forward


def _export_weights(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """A state dict holds the host copies: ordinary tensors, which can be saved, and take no more memory."""
    keys = list(takewhile(lambda key: key.startswith(prefix), reversed(state)))
    for key in keys:
        value = state[key]
        # With `keep_vars` it is the parameter itself, and stays so.
        if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter) and weights_in(value):
            state[key] = rebuilt(value, lambda x: x._exported() if isinstance(x, WeightTensor) else x.cpu())
    _undo_flattening(module, state, keys)


def _undo_flattening(module: nn.Module, state: dict[str, Any], keys: list[str]) -> None:
    """quanto saves the parts of a wrapper, and takes a `WeightTensor` for one."""
    for key in [key for key in keys if key.endswith("._key")]:
        for weight in offloaded_weights(module, recurse=False):
            if key in state and weight._key.is_set_to(state[key]):
                del state[key]
                state[key.removesuffix("._key")] = weight._exported()
                packed = key.rsplit(".", 2)[0] + "."
                state.update(
                    {part: state[part].cpu() for part in keys if part.startswith(packed) and part in state}
                )


def patch_root(module: nn.Module, model: PagedModel) -> None:
    module.forward = StepForward(module, model)


def patch(module: nn.Module) -> None:
    if offloaded_weights(module, recurse=False):
        if _export_weights not in module._state_dict_hooks.values():
            module.register_state_dict_post_hook(_export_weights)
        if isinstance(module._parameters.get("weight"), WeightTensor):
            speed_up(module)
    if "_apply" not in vars(module) and any(map(weights_in, module.parameters())):
        module._apply = GuardedApply(module)  # type: ignore[method-assign,assignment]


def unpatch(module: nn.Module) -> None:
    attributes = vars(module)
    forward = attributes.get("forward")
    if isinstance(forward, StepForward):
        attributes["forward"] = forward = forward.replaced
    if forward is None or is_fast(forward):
        attributes.pop("forward", None)
    if isinstance(attributes.get("_apply"), GuardedApply):
        del attributes["_apply"]
    for key, hook in list(module._state_dict_hooks.items()):
        if hook is _export_weights:
            del module._state_dict_hooks[key]
