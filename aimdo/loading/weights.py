"""Match a model with a checkpoint. Everything is checked, and the small tensors are read, before any change."""

# ruff: noqa: SLF001  (no public call says which buffers are persistent)

import logging
import re
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.backends.tensors import outside_inference_mode
from aimdo.loading import huggingface, llama_cpp, quantized, scales
from aimdo.models.internals import as_parameter, buffers_of
from aimdo.models.pageable import LARGEST_TABLE, embedding_tables, is_pageable, recurrent_parameters
from aimdo.models.subclasses import offloaded_weights
from aimdo.models.tensor import WeightTensor, become
from aimdo.models.weight import adopt
from aimdo.storage.checkpoint import Checkpoint
from aimdo.storage.encoded import Encoded
from aimdo.storage.progress import Progress
from aimdo.storage.reader import Piece, Threads
from aimdo.storage.stored import Stored
from aimdo.streaming.model import PagedModel

log = logging.getLogger("aimdo")

_MOST_PREFIXES = 8


class _Wanted(NamedTuple):
    """A parameter or buffer that a checkpoint may fill."""

    tensor: Tensor
    names: list[str]  # several, if it is tied
    is_required: bool
    is_persistent: bool


class Load:
    """The values that a model is about to get."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.stored: dict[str, tuple[Tensor, Stored]] = {}  # what will stay in its files
        self.values: dict[int, Tensor] = {}  # by the id of the parameter or buffer that gets each
        self.bytes_read = 0
        self._old_parameters: list[tuple[Tensor, Tensor]] = []
        self._old_buffers: list[tuple[dict[str, Any], str, Tensor]] = []

    def sizes(self) -> list[int]:
        """Return how many bytes each weight that stays in files takes on the device. Tables need not fit."""
        tables = embedding_tables(self._module)
        needed = [each for tensor, each in self.stored.values() if id(tensor) not in tables]
        return [each.file_bytes if isinstance(each, Encoded) else each.nbytes for each in needed]

    def apply(self, model: PagedModel) -> None:
        def swap(parameter: Tensor, other: Tensor) -> None:
            become(parameter, other)
            self._old_parameters.append((parameter, other))

        with Uninterrupted():
            for name, (tensor, stored) in self.stored.items():
                paged = WeightTensor(*adopt(model, name, stored))
                if isinstance(tensor, nn.Parameter):
                    swap(tensor, as_parameter(paged))
                else:
                    paged.aimdo_use.weight.is_inner, self.values[id(tensor)] = True, paged
            for parameter in self._module.parameters():
                if id(parameter) in self.values:
                    swap(parameter, as_parameter(self.values[id(parameter)]))
            for buffers in map(buffers_of, self._module.modules()):
                for name, buffer in buffers.items():
                    if buffer is not None and id(buffer) in self.values:
                        self._old_buffers.append((buffers, name, buffer))
                        buffers[name] = self.values[id(buffer)]
            model.device.counters.read_bytes += self.bytes_read

    def undo(self) -> None:
        with Uninterrupted():
            for parameter, old in self._old_parameters:
                become(parameter, old)
            for buffers, name, buffer in self._old_buffers:
                buffers[name] = buffer


def prepare(module: nn.Module, checkpoint: Checkpoint, prefix: str | None) -> Load:
    if offloaded_weights(module):
        raise ValueError(
            "the model is offloaded already. Use load_state_dict(), or build a new one for `weights`."
        )
    wanted = _wanted(module)
    table = _table(module, wanted, checkpoint, prefix)
    saved = {name: each.tensor for each in wanted if each.is_persistent for name in each.names}
    quantized.refuse_unread(checkpoint, table, saved)
    if missing := _missing(wanted, table):
        raise ValueError(
            f"{checkpoint.name} is missing the key {(prefix or '') + missing[0]!r}{_and_more(missing)} of "
            f"{type(module).__name__}. Its keys look like {next(iter(checkpoint.tensors), 'nothing')!r}. "
            "Check that it is this model's checkpoint, with all its shards."
        )

    load, recurrent = Load(module), recurrent_parameters(module)
    small, unset = [], {}
    for tensor, names, _, is_persistent in wanted:
        found = [_fitted(table[name], name, tensor) for name in names if name in table and is_persistent]
        for other in found[1:]:
            if not other.equals(found[0]):
                raise ValueError(f"{found[0]} and {other} differ, but the model ties them. Untie them first.")
        if not found:
            if tensor.is_meta:
                unset[names[0]] = tensor
        elif tensor.is_contiguous() and (is_pageable(tensor, recurrent) or _is_large_buffer(tensor, found[0])):
            load.stored[names[0]] = tensor, found[0]
        else:
            small.append((tensor, found[0]))
    for _, stored in load.stored.values():
        stored.sample()
    load.values = _rebuilt_buffers(module, unset, checkpoint)
    load.values |= {id(tensor): value for (tensor, _), value in zip(small, _read(module, small), strict=True)}
    load.bytes_read = sum(stored.file_bytes for _, stored in small)

    known = {name for each in wanted for name in each.names}
    if unused := [key for key in table if key not in known]:
        log.warning(
            "%s has no use for %r%s in %s.", type(module).__name__, unused[0], _and_more(unused), checkpoint.name
        )
    optional = [each._replace(is_required=True) for each in wanted if isinstance(each.tensor, nn.Parameter)]
    if kept := _missing(optional, table):
        log.warning("%s lacks %r%s. The model's own values stay.", checkpoint.name, kept[0], _and_more(kept))
    huggingface.fill_attributes(module)
    return load


def _is_large_buffer(tensor: Tensor, stored: Stored) -> bool:
    """Return whether a buffer is sure to be paged. One that begins with zeros may be a cache."""
    if type(tensor) is not Tensor or tensor.requires_grad or stored.nbytes < LARGEST_TABLE:
        return False
    stored.read(0, memoryview(start := bytearray(256)))
    return any(start)


def _and_more(names: Collection[str]) -> str:
    return f" and {len(names) - 1} more" if len(names) > 1 else ""


def _wanted(module: nn.Module) -> list[_Wanted]:
    """List a module's tensors. If some are on the meta device, one with values is optional, as an adapter's is."""
    is_partly_meta = any(parameter.is_meta for parameter in module.parameters())
    wanted: dict[int, _Wanted] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        is_required = parameter.is_meta or not is_partly_meta
        wanted.setdefault(id(parameter), _Wanted(parameter, [], is_required, True)).names.append(name)
    for name, buffer in module.named_buffers(remove_duplicate=False):
        path, _, own_name = name.rpartition(".")
        is_persistent = own_name not in module.get_submodule(path)._non_persistent_buffers_set
        wanted.setdefault(id(buffer), _Wanted(buffer, [], False, is_persistent)).names.append(name)
    return list(wanted.values())


def _missing(wanted: list[_Wanted], table: Collection[str]) -> list[str]:
    return [each.names[0] for each in wanted if each.is_required and not any(n in table for n in each.names)]


def _table(
    module: nn.Module, wanted: list[_Wanted], checkpoint: Checkpoint, prefix: str | None
) -> dict[str, Stored]:
    """Return the stored tensors by the model's names. A prefix that is not given is found, if only one fits."""

    def under(prefix: str) -> dict[str, Stored]:
        tensors = {key[len(prefix) :]: x for key, x in checkpoint.tensors.items() if key.startswith(prefix)}
        tensors = scales.apply(tensors, names, scales.comfy_descriptions(checkpoint.metadata, prefix))
        tensors = llama_cpp.translate(module, tensors, checkpoint.metadata)
        for key in [key for key in tensors if key not in names and _with_new_norm(key) in names]:
            tensors[_with_new_norm(key)] = tensors.pop(key)
        return huggingface.translate(module, tensors)

    names = {name for each in wanted for name in each.names}
    if prefix is not None:
        is_bare = prefix and not any(
            key.startswith(prefix) and key[len(prefix) :][:1] != "." for key in checkpoint.tensors
        )
        return under(prefix + "." if is_bare else prefix)
    tables = {"": under("")}
    if not _missing(wanted, tables[""]):
        return tables[""]
    splits = ((key, dot.end()) for key in checkpoint.tensors for dot in re.finditer(r"\.", key[:1000]))
    votes = Counter(key[:at] for key, at in splits if key[at:] in names)
    tables |= {prefix: under(prefix) for prefix, _ in votes.most_common(_MOST_PREFIXES)}
    complete = [prefix for prefix, table in tables.items() if not _missing(wanted, table)]
    if len(complete) > 1:
        raise ValueError(
            f"{checkpoint.name} has this model under both {complete[0]!r} and {complete[1]!r}. "
            "Choose with `prefix`."
        )
    return min(tables.values(), key=lambda table: len(_missing(wanted, table)))


def _with_new_norm(key: str) -> str:
    """Rename a key of torch's old `weight_norm` for the new one, which loads both."""
    path, dot, name = key.rpartition(".")
    number = {"_g": 0, "_v": 1}.get(name[-2:])
    return key if number is None else f"{path}{dot}parametrizations.{name[:-2]}.original{number}"


def _fitted(stored: Stored, name: str, tensor: Tensor) -> Stored:
    """Return `stored` in the dtype of the tensor that it fills. Raise if it does not fit."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        raise TypeError(
            f"{name!r} is a {type(tensor).__name__} with layout {tensor.layout}, which `weights` cannot fill from "
            f"{stored}. Load the model in RAM, and offload it without `weights`."
        )
    if isinstance(stored, Encoded) and (not tensor.is_floating_point() or tensor.itemsize == 1):
        raise ValueError(
            f"{stored} is quantized, and the model's {name!r} has {tensor.dtype}, which cannot hold its values. "
            "Build the model in a wider dtype: the weight stays small all the same."
        )
    fitted = stored.to(tensor.dtype)  # which raises first, if it is in an unknown form
    if stored.shape != tuple(tensor.shape):
        raise ValueError(
            f"{stored} has the shape {list(stored.shape)}, and the model's {name!r} has {list(tensor.shape)}."
        )
    kinds = [(dtype.is_floating_point, dtype.is_complex) for dtype in (stored.dtype, tensor.dtype)]
    if isinstance(tensor, nn.Parameter) and kinds[0] != kinds[1]:
        raise ValueError(
            f"{stored} has the dtype {stored.dtype}, and the model's {name!r} has {tensor.dtype}. If the "
            "checkpoint is quantized, load it with aimdo.from_pretrained(), or offload its library's model."
        )
    return fitted


def _rebuilt_buffers(module: nn.Module, unset: dict[str, Tensor], checkpoint: Checkpoint) -> dict[int, Tensor]:
    """Compute the buffers that have values neither in the files nor in the model, such as rotary frequencies."""
    values = huggingface.fresh_buffers(module, unset)
    for name, buffer in unset.items():
        if name.endswith("num_batches_tracked"):  # torch's own loader supplies this one too
            values[name] = torch.zeros_like(buffer, device="cpu")
        if name not in values:
            raise ValueError(
                f"the buffer {name!r} is on the meta device, and {checkpoint.name} has no value for it. Assign it "
                "one, or build the model under accelerate.init_empty_weights(), which keeps buffers real."
            )
    return {id(buffer): values[name].to(buffer.dtype) for name, buffer in unset.items()}


def _read(module: nn.Module, tensors: list[tuple[Tensor, Stored]]) -> list[Tensor]:
    progress, threads = Progress(type(module).__name__, sum(stored.nbytes for _, stored in tensors)), Threads()
    values = []
    try:
        for tensor, stored in tensors:
            with outside_inference_mode():
                value = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
                if stored.nbytes:
                    threads.read(Piece(stored, 0, stored.nbytes), value.data_ptr())
                if not tensor.is_contiguous():
                    value = torch.empty_like(tensor, device="cpu").copy_(value)
            values.append(value)
            progress.advance(stored.nbytes)
        return values
    finally:
        progress.stop()
        threads.close()
