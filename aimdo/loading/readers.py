"""Stand-ins for the functions through which transformers and diffusers read a checkpoint's files.

The library decides which files it needs, and downloads them. aimdo then checks each, and hands over tensors that
are not read yet.
"""

import json
import os
import threading
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aimdo.backends.platforms.interrupts import raise_if_from_handler
from aimdo.loading import llama_cpp, scales
from aimdo.loading.deferred import Deferred, read
from aimdo.storage.checkpoint import Checkpoint, Location
from aimdo.storage.formats.base import Unreadable
from aimdo.storage.stored import Extent, Stored

_OF_COMFYUI = "scale_weight", "comfy_quant"
_DROPPING = "gguf", "bitsandbytes", "torchao", "quanto"  # the quantizers that have no use for such scales


class Readers:
    def __init__(self, deferred: Deferred, quantization_config: Any) -> None:
        self._quantization = quantization_config
        self._deferred = deferred
        self._thread: int | None = threading.get_ident()
        self.checkpoints: dict[Path, Checkpoint] = {}  # by the file, or by the index of its shards

    def close(self) -> None:
        """End the load. A module that was imported during it may have kept a stand-in, which now does nothing."""
        self._thread = None

    def is_loading_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def tensor(self, stored: Stored, *, as_mapped: bool = False) -> Tensor:
        return self._deferred.tensor(stored, as_mapped=as_mapped) if self.is_loading_thread() else read(stored)

    def safe_open(self, path: Location, *_: object, **__: object) -> "_Safetensors":
        return _Safetensors(path, self._stored(Path(path)), self)

    def state_dict(self, path: Location | dict[str, Any], *_: object, **__: object) -> dict[str, Any]:
        if isinstance(path, dict):
            return path
        path = Path(path)
        if path.suffix == ".safetensors":
            file = self.safe_open(path)
            return _StateDict(file.get_tensors(), file.metadata() or {})
        if path.suffix == ".gguf":
            return _StateDict(self._gguf(path), dict(list(self._checkpoint(path).metadata)))
        return _StateDict(self._pickle(path), {})

    def single_file(self, path: Location, *_: object, **__: object) -> dict[str, Any]:
        """Return a single file for diffusers, with the scales applied that it would drop."""
        state = self.state_dict(path)
        stored = {key: each for key, each in self._stored(Path(path)).items() if key in state}
        metadata = self._checkpoint(Path(path)).metadata
        listed = scales.comfy_descriptions(metadata, "")
        is_comfyuis = listed or any(key.endswith(_OF_COMFYUI) for key in stored)
        if self._quantization and not (is_comfyuis and self._quantization.quant_method in _DROPPING):
            return state  # the scales are the quantizer's
        layers = {key.rpartition(".")[0] for key in stored}
        descriptions = {layer: listed[x] for layer in layers for x in _endings(layer) if x in listed}
        scaled = scales.apply(stored, (), descriptions)
        for key in stored:
            if key not in scaled:
                del state[key]
            elif scaled[key] is not stored[key]:
                state[key] = self.tensor(scaled[key])
        return state

    def from_llama_cpp(self, theirs: Any, path: Location, *args: Any, **options: Any) -> Any:
        """Stand in for `theirs`, which dequantizes a whole GGUF file for transformers."""
        if (model := options.get("model_to_load")) is None:
            return theirs(path, *args, **options)
        stored, metadata = self._stored(Path(path)), self.checkpoints[Path(path)].metadata
        kinds = llama_cpp.ARCHITECTURES.get(dict(list(metadata)).get("general.architecture", ""), ())
        if model.config.model_type not in kinds or any(isinstance(each, Unreadable) for each in stored.values()):
            readable = (each for each in stored.values() if not isinstance(each, Unreadable))
            try:
                self._deferred.candidates = [each.to(torch.float32) for each in readable]
                return theirs(path, *args, **options)
            finally:
                self._deferred.candidates = None
        named, dtype = llama_cpp.translate(model, stored, metadata), options.get("torch_dtype") or torch.float32
        wanted = [name for name in model.state_dict() if name in named]
        return {"tensors": {name: self.tensor(named[name].to(torch.float32).to(dtype)) for name in wanted}}

    def torch_load(self, theirs: Any, f: Any, *args: Any, **options: Any) -> Any:
        """Stand in for `torch.load`, for a class that reads its files itself. A mapped file takes no RAM."""
        if "mmap" not in options and isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
            return theirs(os.fspath(f), *args, **options, mmap=True)
        return theirs(f, *args, **options)

    def _checkpoint(self, path: Path) -> Checkpoint:
        """A shard is opened with all the others, which must be complete too."""
        source = _index_of(path) or path
        if source not in self.checkpoints:
            self.checkpoints[source] = Checkpoint(source, may_lack_keys=True)
        return self.checkpoints[source]

    def _stored(self, path: Path) -> dict[str, Stored]:
        """Return the tensors of one file."""
        checkpoint, resolved = self._checkpoint(path), path.resolve()
        if checkpoint is self.checkpoints.get(path):
            return checkpoint.tensors
        everything = (*checkpoint.tensors.values(), *checkpoint.unlisted)
        return {each.extents[0].key: each for each in everything if each.extents[0].file.path == resolved}

    def _pickle(self, path: Path) -> dict[str, Any]:
        """Return what torch finds in a file, with its ordinary tensors exchanged for ones that can be located."""
        stored = self._stored(path)
        try:
            state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except RuntimeError as error:  # the file has been checked, so it is larger than a private mapping may be
            raise_if_from_handler(error)
            return {key: self.tensor(each) if type(each) is Stored else read(each) for key, each in stored.items()}
        inner = state
        while isinstance(inner.get("state_dict"), dict):
            inner = inner["state_dict"]
        for key, value in inner.items():
            place = stored.get(key)
            is_plain = type(value) is Tensor and value.layout is torch.strided and value.is_contiguous()
            if is_plain and type(place) is Stored and (place.shape, place.dtypes) == (value.shape, (value.dtype,)):
                inner[key] = self.tensor(place)
        return state

    def _gguf(self, path: Path) -> dict[str, Any]:
        """Return a GGUF file as diffusers holds it: F16 and F32 as tensors, and all else as marked bytes."""
        stored = self._stored(path)

        import gguf
        from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES, GGUFParameter

        state = {}
        for entry in gguf.GGUFReader(path).tensors:
            kind, key = entry.tensor_type, entry.name
            dtype = {"F16": torch.float16, "F32": torch.float32}.get(kind.name)
            if not dtype and kind not in SUPPORTED_GGUF_QUANT_TYPES:
                raise ValueError(f"{key!r} in {str(path)!r} has the type {kind.name}, which diffusers cannot run.")
            place = Extent(stored[key].extents[0].file, key, int(entry.data_offset), int(entry.n_bytes))
            tensor = self.tensor(Stored((place,), tuple(map(int, entry.data.shape)), (dtype or torch.uint8,)))
            state[key] = tensor if dtype else GGUFParameter(tensor, quant_type=kind)
        return state


def _endings(layer: str) -> list[str]:
    """Return what a layer may be called without a prefix, the whole name last."""
    names = layer.split(".")
    return [".".join(names[first:]) for first in reversed(range(len(names)))]


def _index_of(shard: Path) -> Path | None:
    """Return the index beside a file that names it as a shard."""
    for index in sorted(shard.parent.glob("*.index*.json")):
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            if shard.name in json.loads(index.read_bytes())["weight_map"].values():
                return index
    return None


class _StateDict(dict[str, Any]):
    """diffusers finds a file's metadata on its state dict, from version 0.44 on."""

    def __init__(self, tensors: dict[str, Any], metadata: dict[str, Any]) -> None:
        super().__init__(tensors)
        vars(self).update(getattr(tensors, "__dict__", {}), metadata=metadata)  # a pickled one has torch's own


class _Safetensors:
    """What `safetensors.safe_open` returns. Questions about the header go to that library."""

    def __init__(self, path: Location, stored: dict[str, Stored], readers: Readers) -> None:
        import safetensors

        self._path, self._stored, self._readers = path, stored, readers
        try:  # for torch it would map the whole file privately, which fails if that is larger than RAM
            self._header: Any = safetensors.safe_open(path, framework="np")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{str(path)!r} is malformed: {error}.") from None

    def __enter__(self) -> "_Safetensors":
        return self

    def __exit__(self, *error: object) -> None:
        """Leave it open, since transformers may still hold its slices."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._header, name)

    def get_tensor(self, key: str) -> Any:
        import safetensors

        if type(stored := self._stored.get(key)) is Stored:
            return self._readers.tensor(stored, as_mapped=True)
        with safetensors.safe_open(self._path, framework="pt") as file:  # a dtype that aimdo does not know
            return file.get_tensor(key)

    def get_tensors(self) -> dict[str, Any]:
        return {key: self.get_tensor(key) for key in self._header.offset_keys()}

    def get_slice(self, key: str) -> "_Slice":
        return _Slice(self, key, self._header.get_slice(key))


class _Slice:
    def __init__(self, file: _Safetensors, key: str, entry: Any) -> None:
        self._file, self._key = file, key
        self.get_shape, self.get_dtype = entry.get_shape, entry.get_dtype

    def __getitem__(self, index: Any) -> Any:
        whole = self._file.get_tensor(self._key)
        return whole if index is ... else whole[index]
