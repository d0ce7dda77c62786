"""`aimdo.from_pretrained`: sort the keywords, and choose who loads the model.

An ordinary checkpoint is loaded by `direct`, which disturbs no other thread. All else goes to `library`.
"""

import difflib
import inspect
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from aimdo.core.lock import setting_up
from aimdo.loading import direct, library
from aimdo.loading.huggingface import NeedsLibrary, is_from
from aimdo.registry import init, on_trial
from aimdo.storage.checkpoint import KeyNotInShards

_SETTINGS = tuple(inspect.signature(init).parameters)
# These say where the weights go and how they get there, which is aimdo's job.
_PLACING = ("device_map", "max_memory", "offload_folder", "offload_state_dict", "offload_buffers", "disable_mmap")
_SIMILAR = 0.75  # how like one of aimdo's keywords another must be to count as a slip


def load(kind: Any, name: Any, arguments: tuple[Any, ...], given: dict[str, Any]) -> Any:
    _check_class(kind)
    settings = {key: value for key, value in given.items() if key in _SETTINGS}
    keywords = _for_the_library(kind, given)
    name = _expanded(name)
    if _is_pipeline(kind) and "subfolder" in keywords and Path(name, keywords["subfolder"]).is_dir():
        name = str(Path(name, keywords.pop("subfolder")))  # diffusers would ignore it
    if is_from(kind, "transformers") and str(name).endswith(".gguf") and Path(name).is_file():
        keywords.setdefault("gguf_file", Path(name).name)
        name = str(Path(name).parent)
    loader = _single_file_loader(kind, name, keywords)
    with setting_up, on_trial(settings) as opened:
        if not (loader or arguments) and isinstance(name, str):
            with suppress(NeedsLibrary, KeyNotInShards):
                if not _is_pipeline(kind):
                    return direct.model(kind, name, keywords, opened.device.name)
                keywords |= direct.components(kind, name, keywords, opened.device.name)
        if is_from(kind, "transformers") and not issubclass(kind, nn.Module):
            keywords.setdefault("trust_remote_code", False)  # or it would ask on the terminal
        call = partial(_call, loader or kind.from_pretrained, name, arguments, keywords)
        return library.load(kind, call, keywords, opened)


def _is_pipeline(kind: type) -> bool:
    return getattr(kind, "config_name", None) == "model_index.json"


def _check_class(kind: Any) -> None:
    if isinstance(kind, type) and hasattr(kind, "from_pretrained"):
        is_auto = kind.__name__.startswith(("AutoModel", "AutoBackbone"))
        is_model = is_auto or issubclass(kind, nn.Module) or _is_pipeline(kind)
        if is_model or not is_from(kind, "transformers", "diffusers"):  # which rules out tokenizers and the like
            return
    raise TypeError(f"aimdo.from_pretrained() takes a model or pipeline class that has that method, not {kind!r}.")


def _for_the_library(kind: type, given: dict[str, Any]) -> dict[str, Any]:
    keywords = {key: value for key, value in given.items() if key not in _SETTINGS and key not in _PLACING}
    if not keywords.pop("weights_only", True):
        raise ValueError(
            "`weights_only=False` lets a checkpoint run code, and aimdo does not unpickle that way. Leave it out."
        )
    for key in "dtype", "torch_dtype", "subfolder", "variant":
        if keywords.get(key) is None:
            keywords.pop(key, None)
    for key in keywords.keys() & {"dtype", "torch_dtype"}:
        if keywords[key] != "auto" and not isinstance(keywords[key], dict):
            keywords[key] = _floating(keywords[key])
    if is_from(kind, "diffusers") and "dtype" in keywords and not _diffusers_knows_dtype():
        keywords["torch_dtype"] = keywords.pop("dtype")
    return keywords


def _diffusers_knows_dtype() -> bool:
    """Return whether diffusers reads the keyword `dtype`. Older versions ignore it, and newer ones prefer it."""
    import diffusers

    return "dtype" in inspect.unwrap(diffusers.ModelMixin.from_pretrained).__code__.co_consts


def _floating(dtype: object) -> torch.dtype:
    named = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not (isinstance(named, torch.dtype) and named.is_floating_point):
        raise TypeError(f"`dtype` is a floating-point dtype such as torch.bfloat16, not {dtype!r}.")
    return named


def _expanded(name: Any) -> Any:
    """Return a path as text. Raise if it is absent, and cannot be a name on the hub."""
    if not isinstance(name, str | os.PathLike):
        return name  # such as the base model that peft takes
    path = os.path.expanduser(name)
    is_remote = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?|(https?://|h\w+\.co/).*", name)
    if not (is_remote or os.path.exists(path)):
        raise FileNotFoundError(f"there is no folder {path!r}, and no such file.")
    return path


def _single_file_loader(kind: Any, name: Any, keywords: dict[str, Any]) -> Any:
    """Return `from_single_file`, if `name` is a file or a link to one."""
    if not isinstance(name, str) or Path(name).is_dir():
        return None
    is_file = Path(name).is_file()
    if hasattr(kind, "from_single_file") and (is_file or re.search(r"\.(safetensors|gguf|ckpt|pth?|bin)$", name)):
        if is_file or name.count("/") > 1:
            return kind.from_single_file
        if "/" not in name:  # a repository's name may end that way too
            raise FileNotFoundError(f"there is no file {name!r}.")
    if is_file and "config" not in keywords and "gguf_file" not in keywords:
        raise NotADirectoryError(f"{name!r} is a file, and {kind.__name__} loads folders. Name its folder.")
    return None


def _call(loader: Any, name: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call the library's loader. Raise for a misspelt keyword of aimdo's, which diffusers would ignore."""
    try:
        result = loader(name, *arguments, **keywords)
    except TypeError as error:
        for key in keywords:
            if f"unexpected keyword argument {key!r}" in str(error):
                raise _unknown(key) from error
        raise
    loaded = result[0] if isinstance(result, tuple) else result
    for key in keywords:
        is_known = hasattr(getattr(loaded, "config", None), key) or key in vars(loaded)
        if not is_known and difflib.get_close_matches(key, _SETTINGS, cutoff=_SIMILAR):
            raise _unknown(key)
    return result


def _unknown(key: str) -> TypeError:
    return TypeError(
        f"unknown keyword {key!r}. The model has no such setting, and aimdo's are {', '.join(_SETTINGS)}."
    )
