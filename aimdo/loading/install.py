"""Offload a module or a pipeline, release its memory, and restore it."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from aimdo.core.lock import setting_up
from aimdo.loading.paging import models_in, page, unpage, weight_sizes
from aimdo.loading.weights import prepare
from aimdo.models import patches
from aimdo.models.subclasses import offloaded_weights
from aimdo.models.weight import Locate
from aimdo.registry import on_trial
from aimdo.storage.checkpoint import Checkpoint


def _modules(target: object, verb: str) -> dict[str, nn.Module]:
    """Return a module, or those of a pipeline, by name."""
    if isinstance(target, nn.Module):
        return {type(target).__name__: target}
    components = getattr(target, "components", None)
    named = components.items() if isinstance(components, Mapping) else ()
    modules = {name: each for name, each in named if isinstance(each, nn.Module)}
    if not modules:
        raise TypeError(
            f"aimdo.{verb}() takes a torch.nn.Module or a diffusers pipeline, not {type(target).__name__}."
        )
    return modules


def _check_tensors(module: nn.Module, has_checkpoint: bool) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("a TorchScript module cannot be offloaded. Offload the module that it was made from.")
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name!r} is not initialized. Call the model once before offloading it.")
        if tensor.is_meta and not has_checkpoint:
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
    """Offload a module or a pipeline. If that fails, the modules that were ordinary before are restored."""
    with setting_up:  # two threads may offload or restore one model
        modules = _modules(target, "offload")
        if checkpoint and not isinstance(target, nn.Module):
            raise TypeError("`weights` is for one module. For a pipeline, use aimdo.from_pretrained().")
        if prefix is not None and not (checkpoint and isinstance(prefix, str)):
            raise TypeError(f"`prefix` is text that goes with `weights`, and this is {prefix!r}.")
        if checkpoint and prefix:
            prefix = checkpoint.prefix_for(prefix)
        for module in modules.values():
            _check_tensors(module, bool(checkpoint))
            if (step := patches.step_forward(module)) and not step.model.device.closed:
                keywords = {"device": step.model.device.name} | keywords
        load = prepare(target, checkpoint, prefix) if checkpoint and isinstance(target, nn.Module) else None

        sizes = [size for module in modules.values() for size in weight_sizes(module)]
        sizes += load.sizes() if load else []
        new = [module for module in modules.values() if not offloaded_weights(module)]
        with on_trial(keywords, weight_bytes=max(sizes, default=0)) as opened:
            try:
                for name, module in modules.items():
                    page(module, name, opened, load, locate)
            except BaseException:
                if load:
                    load.undo()
                for module in new:
                    unpage(module)
                raise


def release(target: object) -> None:
    models = {model for module in _modules(target, "release").values() for model in models_in(module)}
    if not models:
        raise ValueError(f"this {type(target).__name__} is not offloaded. Call aimdo.offload() on it first.")
    for model in models:
        model.release()


def uninstall(target: object) -> None:
    for module in _modules(target, "restore").values():
        unpage(module)
