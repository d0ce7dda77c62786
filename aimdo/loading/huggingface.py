"""Rename the keys, fuse the experts and compute the buffers of a model, as transformers and diffusers do.

Neither library is imported here unless the model is one of theirs.
"""

# ruff: noqa: SLF001  (diffusers renames old keys in a private method)

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from aimdo.loading import skeleton
from aimdo.storage.stored import Stored

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class NeedsLibrary(ValueError):
    """Only the library's own loader gives this checkpoint its meaning."""


def is_from(kind: type, *libraries: str) -> bool:
    return any(base.__module__.partition(".")[0] in libraries for base in kind.__mro__)


def fresh_buffers(module: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
    """Return the initial values of the named buffers, wherever their model can be built again from its config."""
    values: dict[str, Tensor] = {}
    for path, part in _configured_models(module):
        lead = path and path + "."
        wanted = {name.removeprefix(lead) for name in names if name.startswith(lead) and name not in values}
        for name, buffer in _rebuild(part, wanted).named_buffers(remove_duplicate=False) if wanted else ():
            if name in wanted and not buffer.is_meta and buffer.shape == part.get_buffer(name).shape:
                values[lead + name] = buffer
    return values


def fill_attributes(module: nn.Module) -> None:
    """Give values to plain tensor attributes on the meta device, where their model can be built again."""
    for _, part in _configured_models(module):
        unset = {
            (path, name): each
            for path, each in part.named_modules()
            for name, value in vars(each).items()
            if name not in _MODULE_ATTRIBUTES and _holds_meta(value)
        }
        rebuilt = dict(_rebuild(part, ()).named_modules()) if unset else {}
        for (path, name), each in unset.items():
            value = vars(rebuilt[path]).get(name) if path in rebuilt else None
            if value is not None and not _holds_meta(value):
                vars(each)[name] = value


def _holds_meta(value: object) -> bool:
    return any(type(each) is Tensor and each.is_meta for each in tree_leaves(value))


def _configured_models(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the models within a module that can be built again from their config, with their paths."""
    for path, part in module.named_modules():
        is_model = is_from(type(part), "transformers", "diffusers") and hasattr(part, "from_pretrained")
        if is_model and getattr(part, "config", None) is not None:
            yield path, part


def _rebuild(part: Any, buffers: Collection[str]) -> Any:
    """Build `part` as its library would load it in its main dtype, with values in the named buffers."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in part.parameters():
        if parameter.is_floating_point() and parameter.itemsize > 1:
            sizes[parameter.dtype] += parameter.numel()
    dtype = sizes.most_common(1)[0][0] if sizes else torch.get_default_dtype()
    if is_from(type(part), "diffusers"):
        return skeleton.of_diffusers(type(part), part.config, dtype)
    if not _has_conversions(part):  # it keeps what the constructor made, as diffusers does
        return skeleton.of_transformers(type(part), part.config, dtype, "cpu")
    model = skeleton.of_transformers(type(part), part.config, dtype)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if name in buffers:  # so that its values are rounded once
            buffer.data = buffer.data.to(part.get_buffer(name).dtype)
    skeleton.initialize(model, buffers, dtype)
    return model


def _has_conversions(model: object) -> bool:
    """Return whether a model is from transformers 5 or later."""
    return hasattr(model, "all_tied_weights_keys")


def translate(module: Any, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Return the stored tensors under the names that the module has today."""
    if is_from(type(module), "diffusers") and hasattr(module, "_fix_state_dict_keys_on_load"):
        module._fix_state_dict_keys_on_load(tensors)
    elif is_from(type(module), "transformers") and _has_conversions(module):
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
        for name, tied in (one, other), (other, one):
            if tied in table:
                table.setdefault(name, table[tied])
    return table


def _fused(name: str, converter: Any, columns: list[list[Stored]]) -> Stored:
    """Stack experts, or join matrices by rows. Those only put whole tensors one after another, so need no read."""
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
    first = next(column[0] for column in columns if column)
    stacks = steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
    if not (stacks or steps == [("Concatenate", 0)]):
        raise NeedsLibrary(f"{first} must be rearranged to give {name!r}. Load it with aimdo.from_pretrained().")
    if len({len(column) for column in columns}) > 1:
        raise ValueError(f"some of the keys that make {name!r} are missing. {first} is one that is there.")
    shape = (sum(column[0].shape[0] for column in columns), *first.shape[1:])
    parts = [part for row in zip(*columns, strict=True) for part in row]
    joined = Stored.join(parts, (len(columns[0]), *shape) if stacks else shape)
    if joined.nbytes != sum(part.nbytes for part in parts):
        raise ValueError(f"the tensors that make {name!r} differ in shape. {first} is one of them.")
    return joined
