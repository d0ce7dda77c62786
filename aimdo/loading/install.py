"""Offload a module or a pipeline, release its memory, and restore it."""

import itertools
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from aimdo.core.lock import setting_up
from aimdo.loading.others import hooks, inputs
from aimdo.loading.others.guards import Guards, forget_offloading
from aimdo.loading.others.takeover import Takeover
from aimdo.loading.paging import models_in, page, unpage, weight_sizes
from aimdo.loading.targets import modules_of, note_device
from aimdo.loading.weights import Load, prepare
from aimdo.models import patches
from aimdo.models.subclasses import offloaded_weights
from aimdo.models.weight import Locate
from aimdo.registry import on_trial
from aimdo.storage.checkpoint import Checkpoint

_guards = Guards(lambda target, device: install(target, None, None, {"device": device}))


def _modules(target: object, verb: str) -> dict[str, nn.Module]:
    if not (modules := modules_of(target)):
        raise TypeError(
            f"aimdo.{verb}() takes a torch.nn.Module or a diffusers pipeline, not {type(target).__name__}. "
            "A transformers pipeline works too."
        )
    return modules


def _check_tensors(module: nn.Module, has_checkpoint: bool, on_disk: Collection[int]) -> None:
    if isinstance(module, getattr(torch.jit, "ScriptModule", ())):  # torch is taking TorchScript out
        raise TypeError("a TorchScript module cannot be offloaded. Offload the module that it was made from.")
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name!r} is not initialized. Call the model once before offloading it.")
        if tensor.is_meta and not has_checkpoint and id(tensor) not in on_disk:
            raise ValueError(
                f"{name!r} is on the meta device, and has no values. Give `weights`, or load it first."
            )


def install(
    target: object,
    checkpoint: Checkpoint | None,
    prefix: str | None,
    keywords: dict[str, Any],
    locate: Locate | None = None,
) -> None:
    """Offload a module or a pipeline. If that fails, each module that was not offloaded is as it was."""
    with setting_up, ExitStack() as undo:  # two threads may offload or restore one model
        modules = _modules(target, "offload")
        if checkpoint and not isinstance(target, nn.Module):
            raise TypeError("`weights` is for one module. For a pipeline, use aimdo.from_pretrained().")
        if prefix is not None and not (checkpoint and isinstance(prefix, str)):
            raise TypeError(f"`prefix` is text that goes with `weights`, and this is {prefix!r}.")
        takeovers = {name: Takeover(module) for name, module in modules.items()}
        loads: dict[str, Load] = {}
        for name, module in modules.items():
            undo.callback(takeovers[name].undo)
            takeovers[name].begin()
            load = takeovers[name].load
            _check_tensors(module, bool(checkpoint), {id(tensor) for tensor, _ in load.stored.values()})
            if (step := patches.step_forward(module)) and not step.model.device.closed:
                keywords = {"device": step.model.device.name} | keywords
            if checkpoint:
                loads[name] = prepare(module, checkpoint, prefix and checkpoint.prefix_for(prefix))
            elif load.stored:
                loads[name] = load
        device = _page_all(modules, loads, keywords, locate)
        undo.pop_all()

        for name, module in modules.items():
            hooks.keep_steps(module)
            inputs.follow(module, device)
            if takeovers[name].moved_inputs:
                inputs.move_inputs(module, device, returns=takeovers[name].moved_outputs)
        forget_offloading(target)
        note_device(target, device)
        _guards.protect(modules.values())


def _page_all(
    modules: dict[str, nn.Module], loads: dict[str, Load], keywords: dict[str, Any], locate: Locate | None
) -> str:
    """Page all of the modules or none, and return the device's name."""
    sizes = itertools.chain(
        (size for module in modules.values() for size in weight_sizes(module)),
        (size for load in loads.values() for size in load.sizes()),
    )
    new = [module for module in modules.values() if not offloaded_weights(module)]
    with on_trial(keywords, sizes) as opened:
        try:
            for name, module in modules.items():
                page(module, name, opened, loads.get(name), locate)
        except BaseException:
            for load in loads.values():
                load.undo()
            for module in new:
                unpage(module)
            raise
        return opened.device.name


def release(target: object) -> None:
    models = {model for module in _modules(target, "release").values() for model in models_in(module)}
    if not models:
        raise ValueError(f"this {type(target).__name__} is not offloaded. Call aimdo.offload() on it first.")
    for model in models:
        model.release()


def uninstall(target: object) -> None:
    with setting_up:
        for module in _modules(target, "restore").values():
            if models_in(module):
                unpage(module)
                hooks.drop_steps(module)
                inputs.stop_moving(module)
                note_device(target, "cpu")
        _guards.stop_if_unneeded()
