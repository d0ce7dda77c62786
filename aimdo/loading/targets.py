"""What the public verbs accept: a module, or a pipeline of diffusers or of transformers."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn


def _is_transformers_pipeline(target: object) -> bool:
    return isinstance(target, getattr(sys.modules.get("transformers.pipelines.base"), "Pipeline", ()))


def modules_of(target: object) -> dict[str, nn.Module]:
    """Return a module, or those of a pipeline, by name."""
    if isinstance(target, nn.Module):
        return {type(target).__name__: target}
    components = vars(target) if _is_transformers_pipeline(target) else getattr(target, "components", None)
    named = components.items() if isinstance(components, Mapping) else ()
    return {name: each for name, each in named if isinstance(each, nn.Module)}


def note_device(target: Any, device: str) -> None:
    """Tell a transformers pipeline where to put its inputs. One of diffusers asks its models."""
    if _is_transformers_pipeline(target):
        target.device = torch.device(device)
