"""Make the other libraries' offload calls skip a model that aimdo has offloaded.

They would put its weights on the meta device or on the CPU, and they ask the model nothing first. So for as long
as any model is offloaded, those functions are detoured. For any other model they do what they always do.
"""

import inspect
import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from aimdo.loading.others import inputs
from aimdo.loading.paging import models_in
from aimdo.loading.targets import modules_of
from aimdo.models.patches import step_forward
from aimdo.util.detours import Detours

log = logging.getLogger("aimdo")

_Function = Callable[..., Any]
_OF_PIPELINES = ("enable_model_cpu_offload", "enable_sequential_cpu_offload", "enable_group_offload")


class Guards:
    def __init__(self, offload: Callable[[object, str], None]) -> None:
        """`offload(target, device)` is for the rest of a pipeline or module of which only a part is offloaded."""
        self._offload = offload
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._detours = Detours(
            {
                "accelerate.big_modeling": self._guard_accelerate,
                "diffusers.hooks.group_offloading": self._guard_groups,
                "diffusers.pipelines.pipeline_utils": self._guard_pipelines,
                "transformers.pipelines.base": _guard_pipeline_device,
            }
        )

    def protect(self, modules: Iterable[nn.Module]) -> None:
        self._modules.update({id(module): module for module in modules})
        self._detours.start()

    def stop_if_unneeded(self) -> None:
        if not any(map(models_in, list(self._modules.values()))):
            self._detours.stop()

    def _guard_accelerate(self, detours: Detours, library: ModuleType) -> None:
        for name in "cpu_offload", "disk_offload", "dispatch_model":
            detours.add(library, name, partial(self._skip, lambda model: model, True))
        detours.add(library, "cpu_offload_with_hook", partial(self._skip, _with_idle_hook, False))

    def _guard_groups(self, detours: Detours, library: ModuleType) -> None:
        detours.add(library, "apply_group_offloading", partial(self._skip, lambda model: None, False))

    def _guard_pipelines(self, detours: Detours, library: ModuleType) -> None:
        for kind in _with_subclasses(library.DiffusionPipeline) if hasattr(library, "DiffusionPipeline") else ():
            for name in _OF_PIPELINES:
                detours.add(kind, name, partial(self._skip, forget_offloading, "sequential" in name))

    def _skip(self, result: _Function, returns: bool, original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        """Call `original`, unless its first argument is offloaded. `returns` is as in `move_inputs`."""
        target = args[0] if args else kwargs.get(next(iter(inspect.signature(original).parameters)))
        modules = modules_of(target).values()
        devices = [model.device.name for module in modules for model in models_in(module)]
        if not devices:
            return original(*args, **kwargs)
        has_rest = not all(map(_is_covered, modules))
        if has_rest:
            self._offload(target, devices[0])
        for module in modules:
            inputs.move_inputs(module, devices[0], returns)
        what = "a part of this %s, and now takes the rest" if has_rest else "this %s"
        log.warning(f"%s() is skipped: aimdo offloads {what}.", original.__name__, type(target).__name__)
        return result(target)


def _is_covered(module: nn.Module) -> bool:
    """Return whether a module was offloaded as a whole, or is a part of one that was."""
    steps = [step_forward(each) for each in module.modules()]
    return bool(steps[0] or (not any(steps) and models_in(module)))


def forget_offloading(pipeline: object) -> None:
    """Stop a diffusers pipeline from offloading again after each call, and from refusing `.to()`."""
    attributes = getattr(pipeline, "__dict__", {})
    attributes.pop("hf_device_map", None)
    attributes.pop("_all_hooks", None)


def _with_idle_hook(model: nn.Module) -> tuple[nn.Module, object]:
    from accelerate.hooks import ModelHook, UserCpuOffloadHook

    return model, UserCpuOffloadHook(model, ModelHook())


def _with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


def _guard_pipeline_device(detours: Detours, library: ModuleType) -> None:
    """Without a `device`, a transformers pipeline moves its model to the first GPU. Give it the model's own."""

    def initialize(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        model = call.arguments.get("model")
        if isinstance(model, nn.Module) and call.arguments.get("device") is None and (models := models_in(model)):
            call.arguments["device"] = models.pop().device.name
        return original(*call.args, **call.kwargs)

    if hasattr(library, "Pipeline"):
        detours.add(library.Pipeline, "__init__", initialize)
