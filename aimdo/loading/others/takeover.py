"""Take a module over from accelerate's or diffusers' offloading, in a way that can be undone.

Their hooks go, and every other hook stays. Each tensor gets its values back, except a large one that they left on
disk, which is paged from there. Neither library is imported unless the module has its hooks.
"""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from aimdo.backends.tensors import outside_inference_mode
from aimdo.loading.others import hooks
from aimdo.loading.weights import Load
from aimdo.models.internals import as_parameter
from aimdo.models.pageable import is_pageable, recurrent_parameters
from aimdo.models.subclasses import weights_in
from aimdo.storage.files import File, FileSet
from aimdo.storage.formats import read_header
from aimdo.storage.stored import Extent, Stored

log = logging.getLogger("aimdo")


class _Values:
    """A hook's `weights_map`. With accelerate's loader for that, `in` would read the tensor."""

    def __init__(self, weights: Any) -> None:
        self._weights = weights
        self._in_ram, self._index = getattr(weights, "state_dict", weights), getattr(weights, "index", {})
        self.folder = Path(getattr(weights, "save_folder", None) or "")

    def __contains__(self, key: str) -> bool:
        return key in self._index or key in self._in_ram

    def __getitem__(self, key: str) -> Tensor:
        value: Tensor = self._weights[key]
        return value.to("cpu", copy=True) if self.entry_on_disk(key) else value  # it may be a file's mapping

    def keys_under(self, key: str) -> list[str]:
        return [each for each in self._weights if each.startswith(f"{key}.")]

    def entry_on_disk(self, key: str) -> dict[str, Any] | None:
        return None if key in self._in_ram else self._index.get(key)


class Takeover:
    def __init__(self, module: nn.Module) -> None:
        self.load = Load(module)  # the weights that stay on disk
        self.moved_inputs = self.moved_outputs = False  # what the hooks did for the caller
        self._module = module
        self._before = hooks.Snapshot()
        self._devices: list[tuple[Tensor, torch.device]] = []
        self._files = FileSet()
        self._headers: dict[str, dict[str, Stored]] = {}
        self._recurrent: set[int] = set()

    def begin(self) -> None:
        """Make the module an ordinary one, but for `load`. Call `undo` if this raises."""
        modules = dict(self._module.named_modules())
        placing = {path: found for path, each in modules.items() if (found := hooks.placing_hooks(each))}
        groups = list(dict.fromkeys(group for each in modules.values() if (group := hooks.group_of(each))))
        if not (placing or groups or any("hf_device_map" in vars(each) for each in modules.values())):
            return
        for each in modules.values():
            self._before.add(each)
        self._devices = [(p, p.device) for p in self._module.parameters() if not (p.is_meta or weights_in(p))]
        self._recurrent = recurrent_parameters(self._module)
        with outside_inference_mode(), torch.no_grad():
            self._fill_meta_tensors(placing)
            self._fill_groups(groups)
        for each in modules.values():
            hooks.remove_offloading(each, self._before)
        self.moved_inputs = bool(placing or groups)
        self.moved_outputs = any(getattr(hook, "io_same_device", False) for hook in placing.get("", ()))
        if self.moved_inputs:
            library = "diffusers" if groups else "accelerate"
            log.info("aimdo takes %s over from the offloading of %s.", type(self._module).__name__, library)

    def undo(self) -> None:
        """Give the module back to the hooks. It is not paged at this point."""
        self._before.restore()
        for parameter, device in self._devices:
            if parameter.device != device:
                parameter.data = parameter.data.to(device)

    def _fill_meta_tensors(self, placing: dict[str, list[Any]]) -> None:
        """Replace the meta tensors that accelerate's hooks fill for each call, and tie them again."""
        made: dict[object, Tensor] = {
            _place(p, p): p for p, _ in self._devices if type(p) is nn.Parameter and not p.is_sparse
        }
        unlisted = []
        for name, tensor, weights, key in list(self._meta_tensors(placing)):
            if key not in weights:
                unlisted.append((name, tensor))  # it may be tied to one that is listed
                continue
            stored = self._on_disk(weights, key, tensor) if is_pageable(tensor, self._recurrent) else None
            if stored:
                value = self._same_on_disk(name, stored)
                if value is None:
                    value = nn.Parameter(tensor.detach(), tensor.requires_grad)
                    self.load.stored[name] = value, stored
            elif type(tensor) in (Tensor, nn.Parameter):
                value = _plain(weights[key], tensor, made)
            else:
                value = self._rebuilt(name, tensor, weights, key)
            self._assign(name, made.setdefault(id(tensor), value))
        for name, tensor in unlisted:
            self._assign(name, made.get(id(tensor), tensor))

    def _meta_tensors(self, placing: dict[str, list[Any]]) -> Iterator[tuple[str, Tensor, _Values, str]]:
        """Yield each one's name, itself, the mapping that has its values, and its key in that."""
        for path, hook in ((path, hook) for path, found in placing.items() for hook in found):
            if getattr(hook, "offload", False):
                weights, prefix, owner = hook.weights_map, "", self._module.get_submodule(path)
                while type(weights).__name__ == "PrefixedDataset":
                    weights, prefix = weights.dataset, weights.prefix + prefix
                for named in owner.named_parameters, owner.named_buffers:
                    for name, tensor in named(recurse=hook.place_submodules, remove_duplicate=False):
                        if tensor.is_meta:
                            yield f"{path}.{name}".lstrip("."), tensor, _Values(weights), prefix + name

    def _owner(self, name: str) -> nn.Module:
        return self._module.get_submodule(name.rpartition(".")[0])

    def _assign(self, name: str, value: Tensor) -> None:
        """Set a parameter or buffer. accelerate may have left a tensor among the parameters that is not one."""
        owner, own_name = self._owner(name), name.rpartition(".")[2]
        is_parameter = own_name in dict(owner.named_parameters(recurse=False, remove_duplicate=False))
        needs_mark = is_parameter and not isinstance(value, nn.Parameter)
        setattr(owner, own_name, as_parameter(value) if needs_mark else value)

    def _rebuilt(self, name: str, like: Any, weights: _Values, key: str) -> Tensor:
        """Build a parameter of another class again. bitsandbytes' scales went to the meta device with it."""
        from accelerate.utils import set_module_tensor_to_device

        kind, value, owner = type(like), weights[key], self._owner(name)
        scales = key.removesuffix("weight") + "SCB"
        if kind.__name__ == "Params4bit" and f"{key}.absmax" in weights:
            statistics = {each[len(key) + 1 :]: weights[each] for each in weights.keys_under(key)}
            return cast(Tensor, kind.from_prequantized(value, statistics, device="cpu", module=owner))
        if kind.__name__ == "Int8Params" and scales in weights:
            return cast(Tensor, kind(value, False, has_fp16_weights=False, CB=value, SCB=weights[scales]))
        set_module_tensor_to_device(self._module, name, "cpu", value=value)
        return cast(Tensor, getattr(owner, name.rpartition(".")[2]))

    def _on_disk(self, weights: _Values, key: str, like: Tensor) -> Stored | None:
        """Return where accelerate keeps a tensor on disk, if it does."""
        if not (entry := weights.entry_on_disk(key)):
            return None
        if path := entry.get("safetensors_file"):
            stored = self._in_safetensors(path, entry.get("weight_name", key))
            stored = stored.to(getattr(torch, entry["dtype"])) if "dtype" in entry else stored
        else:
            file = File(weights.folder / f"{key}.dat", self._files)
            stored = Stored(
                (Extent(file, key, 0, file.size),), tuple(entry["shape"]), (getattr(torch, entry["dtype"]),)
            )
            if stored.nbytes != file.size:
                raise ValueError(f"{stored} has {file.size} bytes, and {json.dumps(entry)} takes {stored.nbytes}.")
        return _fitted(stored, like)

    def _in_safetensors(self, path: str, key: str) -> Stored:
        if path not in self._headers:
            self._headers[path] = read_header(File(Path(path), self._files)).tensors
        if key not in self._headers[path]:
            raise ValueError(f"{key!r} is missing from {str(path)!r}, where the model's offloading had put it.")
        return self._headers[path][key]

    def _same_on_disk(self, name: str, stored: Stored) -> Tensor | None:
        """Return the parameter that `name` was tied to, if that is known. On disk each may have a file."""
        ties = getattr(self._module, "all_tied_weights_keys", None) or {}
        for other in {ties.get(name), *(one for one, source in ties.items() if source == name)}:
            if other in self.load.stored and self.load.stored[other][1].equals(stored):
                return self.load.stored[other][0]
        return None

    def _fill_groups(self, groups: list[Any]) -> None:
        """Wait for diffusers' copies, and find the tensors that it has emptied after writing them to disk."""
        names = {id(parameter): name for name, parameter in self._module.named_parameters()}
        filled = set()
        # A tied tensor is in several files, and only the first that was written has its values.
        for group in sorted(groups, key=lambda group: group.offload_leader is self._module):
            if group.stream is not None:
                group.stream.synchronize()
            for key, tensor in group.key_to_tensor.items() if group.offload_to_disk_path else ():
                if id(tensor) in filled:
                    continue
                filled.add(id(tensor))
                stored = _fitted(self._in_safetensors(group.safetensors_file_path, key), tensor)
                if id(tensor) in names and is_pageable(tensor, self._recurrent):
                    self.load.stored[names[id(tensor)]] = tensor, stored
                else:
                    value = torch.empty(stored.nbytes, dtype=torch.uint8, device="cpu")
                    stored.read(0, value.numpy().data)
                    tensor.data = value.view(stored.dtype).view(stored.shape)


def _place(value: Tensor, like: Tensor) -> object:
    return value.device, value.data_ptr(), value.shape, value.stride(), value.dtype, like.dtype, type(like)


def _plain(value: Tensor, like: Tensor, made: dict[object, Tensor]) -> Tensor:
    """Return a parameter or buffer such as `like`. The same values in the same memory give the same one."""
    place = _place(value, like)
    if place not in made or not value.numel():
        result = value.detach().to(like.dtype)
        made[place] = nn.Parameter(result, like.requires_grad) if isinstance(like, nn.Parameter) else result
        made[id(value), "kept"] = value  # so that no other tensor gets its address
    return made[place]


def _fitted(stored: Stored, like: Tensor) -> Stored:
    if stored.shape != tuple(like.shape):
        raise ValueError(f"{stored} has the shape {list(stored.shape)}, and the model has {list(like.shape)}.")
    stored.sample()
    return stored.to(like.dtype)
