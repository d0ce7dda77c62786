"""What the checkpoints of transformers and diffusers leave unsaid: older names, fused experts, and buffers.

Neither library is imported here unless the model is one of theirs.
"""

from __future__ import annotations

import copy
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from aimdo.storage.stored import Stored


def is_from(library: str, kind: type) -> bool:
    return any(base.__module__.startswith(library + ".") for base in kind.__mro__)


class _WithoutInitialization(TorchFunctionMode):
    """Random numbers for a meta tensor go nowhere, and drawing them takes a third of the time of a build."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init" and kwargs and kwargs["tensor"].is_meta:
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


@contextmanager
def meta_parameters() -> Iterator[None]:
    """Modules that this thread builds get their parameters on the meta device, and real buffers."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    hook = register_module_parameter_registration_hook(to_meta)
    with hook, torch.device("cpu"), torch.random.fork_rng([]), _WithoutInitialization():
        yield


def fresh_buffers(module: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
    """The values that those of the named buffers start with, whose model can be built again from its config."""
    values: dict[str, Tensor] = {}
    for path, part in module.named_modules():
        lead, kind, config = path and path + ".", type(part), getattr(part, "config", None)
        if config is None or not any(name.startswith(lead) and name not in values for name in names):
            continue
        with meta_parameters():
            if is_from("transformers", kind) and hasattr(kind, "from_pretrained"):
                twin = kind(copy.deepcopy(config))
            elif is_from("diffusers", kind) and hasattr(kind, "from_config"):
                twin = part.from_config(config)  # type: ignore[operator]
            else:
                continue
        for name, buffer in twin.named_buffers(path, remove_duplicate=False):
            if name in names and not buffer.is_meta and buffer.shape == module.get_buffer(name).shape:
                values[name] = buffer
    return values


def translate(module: Any, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Stored tensors under the names that the module has today."""
    if is_from("diffusers", type(module)) and hasattr(module, "_fix_state_dict_keys_on_load"):
        module._fix_state_dict_keys_on_load(tensors)
    elif is_from("transformers", type(module)) and hasattr(module, "_get_dtype_plan"):  # version 5 and later
        return _for_transformers(module, tensors)
    return tensors


def _for_transformers(model: Any, tensors: dict[str, Stored]) -> dict[str, Stored]:
    from transformers import core_model_loading as rules
    from transformers.conversion_mapping import get_model_conversion_mapping

    mapping = get_model_conversion_mapping(model)
    renamings = [rule for rule in mapping if isinstance(rule, rules.WeightRenaming)]
    converters = [rule for rule in mapping if isinstance(rule, rules.WeightConverter)]
    own = dict(model.named_buffers(remove_duplicate=False)) | dict(model.named_parameters(remove_duplicate=False))
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()

    table: dict[str, Stored] = {}
    parts: dict[str, dict[str, list[Stored]]] = {}
    for key in sorted(tensors, key=rules.dot_natural_key):
        name, pattern = rules.rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if name in own and pattern is not None:
            parts.setdefault(name, {}).setdefault(pattern, []).append(tensors[key])
        elif name in own or not any(re.search(each, name) for each in ignored):
            table[name] = tensors[key]
    for name, by_pattern in parts.items():
        converter = next(rule for rule in converters if next(iter(by_pattern)) in rule.source_patterns)
        columns = [by_pattern.get(each, []) for each in converter.source_patterns]
        only_if_needed = all(getattr(step, "check_dims", False) for step in converter.operations)
        if only_if_needed and columns[0][0].shape == tuple(own[name].shape):
            table[name] = columns[0][0]
        else:
            table[name] = _fused(name, converter, columns)
    for one, other in getattr(model, "all_tied_weights_keys", {}).items():
        for name, twin in (one, other), (other, one):
            if twin in table:
                table.setdefault(name, table[twin])
    return table


def _fused(name: str, converter: Any, columns: list[list[Stored]]) -> Stored:
    """Stacking experts, and joining their matrices by rows, only puts whole tensors one after another."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    first = next(column[0] for column in columns if column)
    stacks = steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
    if not (stacks or steps == [("Concatenate", 0)]):
        raise ValueError(
            f"{first} must be rearranged to give {name!r}, which cannot be done as it is read. Load the "
            "model with transformers once, and call save_pretrained(folder, save_original_format=False)."
        )
    if len({len(column) for column in columns}) > 1:
        raise ValueError(f"some of the keys that make {name!r} are missing. {first} is one that is there.")
    shape = (sum(column[0].shape[0] for column in columns), *first.shape[1:])
    joined = Stored.join(
        [part for row in zip(*columns, strict=True) for part in row],
        (len(columns[0]), *shape) if stacks else shape,
    )
    if joined.nbytes != joined.file_bytes:
        raise ValueError(f"the tensors that make {name!r} differ in shape. {first} is one of them.")
    return joined
