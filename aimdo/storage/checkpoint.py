"""Find the stored tensors that `weights=` names: a file, an index of shards, a folder, or a list of those."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from aimdo.storage.files import File, FileSet
from aimdo.storage.formats import FORMATS, read_header
from aimdo.storage.formats.base import read_json
from aimdo.storage.stored import Stored

Location = str | os.PathLike[str]

_USUAL_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model")  # what transformers and diffusers write
_ADAPTER = re.compile(r"(adapter_model|pytorch_lora_weights)\..*")
_TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state)(_\d+)?\.(bin|pth?)")
_SHARD = re.compile(r"(.*-)(\d{1,5})(-of-)(\d{1,5})(\..*)")


class KeyNotInShards(ValueError):
    """An index names a key that none of its shards has."""


class Checkpoint:
    def __init__(
        self, weights: Location | Sequence[Location], variant: str | None = None, *, may_lack_keys: bool = False
    ) -> None:
        """In a folder, `variant` chooses files such as "model.fp16.safetensors"."""
        locations = [weights] if isinstance(weights, str | os.PathLike) else weights
        if not isinstance(locations, Sequence) or not all(isinstance(x, str | os.PathLike) for x in locations):
            raise TypeError(f"`weights` is a path or a list of paths, not {type(weights).__name__}.")
        if not locations or "" in locations:
            raise ValueError("`weights` is empty. Give a file, an index or a folder.")
        self.name = ", ".join(repr(os.fspath(location)) for location in locations)
        self._files = FileSet()
        self.tensors: dict[str, Stored] = {}
        self.unlisted: list[Stored] = []  # in a shard, but not in its index
        self.lacking: dict[str, KeyNotInShards] = {}  # in an index, but in none of its shards
        self.metadata: dict[tuple[str, str], str] = {}  # each key and value, with the name of a file that has it
        self._roots: set[str] = set()
        paths = (Path(location).expanduser() for location in locations)
        for path in dict.fromkeys(shard for named in paths for shard in _with_its_series(named)):
            if not path.exists():
                raise FileNotFoundError(f"there is no file or folder {str(path)!r}.")
            for each in _choose(path, variant) if path.is_dir() else [path]:
                self._add(self._read_index(each) if each.suffix.lower() == ".json" else self._read_file(each))
        if self.lacking and not may_lack_keys:
            raise next(iter(self.lacking.values()))

    def prefix_for(self, prefix: str) -> str:
        """Return a prefix as `tensors` has it. A user may begin one with "state_dict.", as the file does."""
        if not any(key.startswith(f"{prefix.removesuffix('.')}.") for key in self.tensors):
            for root in self._roots:
                if root and f"{prefix}.".startswith(root):
                    return prefix[len(root) :]
        return prefix

    def _read_file(self, path: Path) -> dict[str, Stored]:
        file = File(path, self._files)
        tensors, metadata, root = read_header(file)
        self._roots.add(root)
        self.metadata.update(dict.fromkeys(metadata.items(), file.name))
        return tensors

    def _read_index(self, path: Path) -> dict[str, Stored]:
        index = File(path)
        places = read_json(index, 0, index.size, "index").get("weight_map")
        if not isinstance(places, dict):
            raise ValueError(f"{index.name} is not an index of shards: it has no 'weight_map'.")
        shards: dict[str, dict[str, Stored]] = {}
        tensors = {}
        for key, name in places.items():
            if not isinstance(name, str) or leaves_folder(name):
                raise ValueError(f"{index.name} puts {key!r} in {name!r}, which is not a file in its folder.")
            if name not in shards:
                if not os.path.exists(path.parent / name):
                    raise FileNotFoundError(
                        f"the shard {name!r} is missing. {index.name} says that it has {key!r}."
                    )
                shards[name] = self._read_file(path.parent / name)
        for key, name in places.items():  # as for transformers, any shard may have it
            if (
                shard := shards[name]
                if key in shards[name]
                else next((x for x in shards.values() if key in x), None)
            ):
                tensors[key] = shard.pop(key)
            else:
                message = f"{key!r} is missing from the shard {name!r}, where {index.name} puts it."
                self.lacking[key] = KeyNotInShards(message)
        self.unlisted += [stored for shard in shards.values() for stored in shard.values()]
        return tensors

    def _add(self, tensors: dict[str, Stored]) -> None:
        for key, stored in tensors.items():
            if self.tensors.setdefault(key, stored) is not stored:
                raise ValueError(
                    f"{self.tensors[key]} is also in {stored.extents[0].file.name}. Name only the files of one "
                    "checkpoint."
                )


def _with_its_series(path: Path) -> list[Path]:
    """Return a path, or all shards if it is one of a GGUF model. That has no index, and goes by its first."""
    shard = _SHARD.fullmatch(path.name)
    if not (shard and shard[5].lower() == ".gguf" and path.is_file()):
        return [path]
    stem, number, of, count, ending = shard.groups()
    others = (path.with_name(f"{stem}{n:0{len(number)}}{of}{count}{ending}") for n in range(1, int(count) + 1))
    return [path, *others]


def _choose(folder: Path, variant: str | None) -> list[Path]:
    """Return the files of the checkpoint in a folder, which may hold adapters and other variants too."""
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    tag = f".{variant.lower()}" if variant else ""
    paths = [path for path in paths if not _TRAINING_STATE.fullmatch(path.name)]
    for candidates in [path for path in paths if not _ADAPTER.fullmatch(path.name)], paths:
        for extension in FORMATS:
            if files := _files_of_format(candidates, f".{extension}", tag):
                return files
    usual, *others = (f"{tag}.{extension}" for extension in FORMATS)
    raise FileNotFoundError(
        f"{str(folder)!r} has no {usual} file, nor {', '.join(others)}. For a pipeline, name the folder of one of "
        "its models."
    )


def _files_of_format(paths: list[Path], suffix: str, tag: str) -> list[Path]:
    """Return the file with a usual name, or else every index, or else every file with that suffix and tag."""
    for stem in _USUAL_STEMS:
        endings = [f"{suffix}.index{tag}.json", f"{tag}{suffix}.index.json"]
        endings.insert(2 if "diffusion" in stem else 0, tag + suffix)  # transformers prefers a file to an index
        for ending in endings:
            if usual := [path for path in paths if path.name.lower() == stem + ending]:
                return usual[:1]
    if indexes := [path for path in paths if path.name.lower().endswith(f"{suffix}.index{tag}.json")]:
        return indexes
    files = [path for path in paths if path.suffix.lower() == suffix and tag in path.name.lower()]
    _check_series(files)
    return files


def _check_series(files: list[Path]) -> None:
    """Raise if names such as "model-00001-of-00003" show that a shard is missing."""
    names = {path.name for path in files}
    shards = [(shard, path) for path in files if (shard := _SHARD.fullmatch(path.name))]
    series = {(shard[1], len(shard[2]), shard[3], shard[4], shard[5]): path for shard, path in shards}
    for (stem, digits, of, count, ending), path in series.items():
        from_zero = f"{stem}{0:0{digits}}{of}{count}{ending}" in names  # such a series ends one short
        for number in range(1, int(count) + (not from_zero)):
            name = f"{stem}{number:0{digits}}{of}{count}{ending}"
            if name not in names:
                raise FileNotFoundError(f"the shard {str(path.with_name(name))!r} is missing.")


def leaves_folder(name: Location) -> bool:
    """Return whether a file that a checkpoint names may lie outside its folder."""
    path = PurePath(name)
    return bool(path.anchor) or ".." in path.parts
