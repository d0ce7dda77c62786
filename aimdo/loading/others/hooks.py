"""Find and remove the hooks with which accelerate and diffusers offload, and leave all others working.

Both libraries hook a module by wrapping its `forward`, and unhook it by assigning the one that they wrapped. That
drops any wrapper that came later, so their own functions for removal do not serve as they are.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import nn

from aimdo.models.patches import StepForward, step_forward

_PLACING = {"AlignDevicesHook", "CpuOffload", "CustomOffloadHook"}  # the last is of diffusers' modular pipelines
_GROUP = "group_offloading"
_OF_GROUPS = ("layer_execution_tracker", "lazy_prefetch_group_offloading", _GROUP)


class Snapshot:
    """Objects' attributes, and what the lists and dicts among those hold."""

    def __init__(self) -> None:
        self._contents: dict[int, tuple[Any, Any]] = {}

    def add(self, thing: object) -> None:
        for container in vars(thing), *vars(thing).values():
            if type(container) in (dict, OrderedDict, list):  # a subclass may be frozen, as a config is
                copy = list(container.items() if isinstance(container, dict) else container)
                self._contents.setdefault(id(container), (container, copy))

    def restore(self) -> None:
        for container, contents in self._contents.values():
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)


def _flattened(hook: Any) -> list[Any]:
    if type(hook).__name__ == "SequentialHook":
        return [each for part in hook.hooks for each in _flattened(part)]
    return [] if hook is None else [hook]


def placing_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks of accelerate's kind that move a module's tensors or inputs."""
    found = _flattened(vars(module).get("_hf_hook"))
    return [hook for hook in found if _PLACING & {kind.__name__ for kind in type(hook).__mro__}]


def _registered(module: nn.Module) -> dict[str, Any]:
    """Return diffusers' hooks by name, from the innermost to the outermost."""
    return dict(getattr(vars(module).get("_diffusers_hook"), "hooks", {}))


def group_of(module: nn.Module) -> Any:
    return getattr(_registered(module).get(_GROUP), "group", None)


def _inner_slot(hook: Any) -> tuple[dict[str, Any], str]:
    """Return where a hook of diffusers keeps the `forward` that it wraps."""
    return vars(hook.fn_ref), "forward" if hook.fn_ref.original_forward is None else "original_forward"


def _made_in(forward: Any, library_module: str) -> bool:
    function = getattr(forward, "func", forward)
    return bool(getattr(function, "__globals__", {}).get("__name__") == library_module)


def remove_offloading(module: nn.Module, before: Snapshot) -> None:
    """Remove one module's offloading. What else is changed is first added to `before`."""
    attributes = vars(module)
    for name in _OF_GROUPS:
        if name in _registered(module):
            _remove_registered(module, name, before)
    if placing := placing_hooks(module):
        _remove_placing(module, placing, before)
    attributes.pop("hf_device_map", None)
    for name in [name for name, value in attributes.items() if _made_in(value, "accelerate.big_modeling")]:
        del attributes[name]  # `to` and `cuda`, which refuse to move a dispatched model
    forward = attributes.get("forward")
    if getattr(forward, "__self__", None) is module and getattr(forward, "__func__", None) is type(module).forward:
        del attributes["forward"]  # or the layer would not get the fast path


def _remove_registered(module: nn.Module, name: str, before: Snapshot) -> None:
    from diffusers.hooks import HookRegistry, ModelHook

    registry, hooks = HookRegistry.check_if_exists_or_initialize(module), _registered(module)
    for thing in registry, *(hook.fn_ref for hook in hooks.values()):
        before.add(thing)
    outer = list(hooks.values())[list(hooks).index(name) + 1 :]
    holder, slot = _inner_slot(outer[0]) if outer else (vars(module), "forward")
    kept = {key: holder[key] for key in ("forward", slot)}
    registry.remove_hook(name, recurse=False)
    holder.update(kept)
    reference, idle = hooks[name].fn_ref, ModelHook()
    reference.pre_forward, reference.post_forward = idle.pre_forward, idle.post_forward
    if _made_in(holder[slot], HookRegistry.__module__):  # else someone's wrapper goes on calling it, now idle
        holder[slot] = reference.forward


def _remove_placing(module: nn.Module, placing: list[Any], before: Snapshot) -> None:
    from accelerate.hooks import ModelHook, SequentialHook

    attributes = vars(module)
    for hook in placing:
        before.add(hook)
        hook.init_hook = ModelHook().init_hook  # the next model of a pipeline calls it to move this one to the CPU
    others = [hook for hook in _flattened(attributes["_hf_hook"]) if hook not in placing]
    attributes["_hf_hook"] = others[0] if len(others) == 1 else SequentialHook(*others) if others else ModelHook()
    for holder, slot in (
        () if others else [(attributes, "forward"), *map(_inner_slot, _registered(module).values())]
    ):
        if _made_in(holder.get(slot), ModelHook.__module__):
            holder[slot] = attributes.pop("_old_forward")
            del attributes["_hf_hook"]
            break


def _wrapped_slots(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each place from which a library will take the `forward` when it removes its last hook."""
    if "_old_forward" in vars(module):
        yield vars(module), "_old_forward"
    yield from map(_inner_slot, list(_registered(module).values())[:1])


def keep_steps(module: nn.Module) -> None:
    """Mark the steps under a module's remaining hooks too, so that removing those leaves it offloaded."""
    drop_steps(module)
    attributes, step = vars(module), step_forward(module)
    for holder, slot in _wrapped_slots(module) if step else ():
        outermost, attributes["forward"] = attributes["forward"], holder[slot]
        try:
            if step and not step_forward(module):
                holder[slot] = StepForward(module, step.model)
        finally:
            attributes["forward"] = outermost


def drop_steps(module: nn.Module) -> None:
    """Take the steps of a model that was restored or moved from under a module's hooks."""
    for holder, slot in _wrapped_slots(module):
        step = holder[slot]
        if isinstance(step, StepForward) and (step.model.closed or step.model.device.closed):
            holder[slot] = step.__wrapped__  # type: ignore[attr-defined]
            outermost = vars(module).get("forward")
            if getattr(outermost, "__wrapped__", None) is step:
                vars(outermost)["__wrapped__"] = holder[slot]
