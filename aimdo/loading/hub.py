"""Find the folder of an ordinary checkpoint, and download from the Hugging Face hub only the files it needs."""

import glob
import json
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

KEYWORDS = ("revision", "token", "cache_dir", "local_files_only")
STEMS = ("model", "diffusion_pytorch_model")  # what transformers and diffusers call their weights
SPEAKERS = "spk_dict.pt"
_SETTINGS = ("config.json", "generation_config.json", "adapter_config.json", "adapter_model.safetensors", SPEAKERS)


def model_folder(name: Any, is_diffusers: bool, keywords: dict[str, Any]) -> Path:
    """Return the folder of a model. From the hub it gets one safetensors file, or the shards of an index."""
    subfolder = keywords.get("subfolder") or ""
    if Path(name).is_dir():
        return Path(name, subfolder)

    def fetch(files: Iterable[str]) -> Path:
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(str(PurePosixPath(subfolder, file))) for file in files]
        return Path(snapshot_download(name, allow_patterns=patterns, **_options(keywords)), subfolder)

    stem, tag = STEMS[is_diffusers], f".{keywords['variant']}" if keywords.get("variant") else ""
    single, index = f"{stem}{tag}.safetensors", f"{stem}.safetensors.index{tag}.json"
    folder = fetch([*_SETTINGS, index] if is_diffusers else [*_SETTINGS, index, single])  # as each prefers
    if named := json.loads((folder / "config.json").read_bytes()).get("transformers_weights"):
        fetch([single := named])
        index = named if named.endswith(".json") else ""
    if (folder / index).is_file() and (is_diffusers or single == index or not (folder / single).is_file()):
        return fetch(set(json.loads((folder / index).read_bytes())["weight_map"].values()))
    if is_diffusers:
        fetch([single])
    (folder / single).stat()  # the cache may hold other files of the model, which must not be taken for this one
    return folder


def pipeline_folder(kind: Any, name: Any, keywords: dict[str, Any]) -> Path:
    if Path(name).is_dir():
        return Path(name)
    return Path(kind.download(name, variant=keywords.get("variant"), **_options(keywords)))


def _options(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: keywords[name] for name in KEYWORDS if name in keywords}
