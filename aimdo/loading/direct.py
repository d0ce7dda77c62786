"""Load an ordinary checkpoint without the library's loader, which changes the whole process while it runs.

That loader sets the default dtype, and replaces functions of `torch.nn`. Here the model is built under modes that
belong to one thread, and its weights are matched with the files. Anything unusual raises `NeedsLibrary`.
"""

# ruff: noqa: SLF001  (the libraries keep private which weights stay in fp32 or may be missing, and renamed classes)

import importlib
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from aimdo.backends.platforms.interrupts import raise_if_from_handler
from aimdo.loading import hub, skeleton
from aimdo.loading.huggingface import NeedsLibrary, is_from, translate
from aimdo.loading.install import install
from aimdo.loading.modes import OwnGenerators
from aimdo.storage.checkpoint import Checkpoint, leaves_folder
from aimdo.storage.formats.base import Unreadable
from aimdo.storage.stored import Stored

_KEYWORDS = {"dtype", "torch_dtype", "subfolder", "variant", *hub.KEYWORDS}
_DTYPES = (None, "auto", torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LIBRARIES = ("transformers", "diffusers")
_OLDEST_TRANSFORMERS = (5, 17)  # older ones take other steps as they load
_SHARING_SETTINGS = ("csm", "kyutai_speech_to_text")  # they hand a part of `generation_config` to a submodel


def model(kind: Any, name: Any, keywords: dict[str, Any], device: str) -> Any:
    """Return the offloaded model."""
    dtype, variant = _dtype(kind, keywords), keywords.get("variant")
    _check_class(kind)
    with _else_the_library():
        folder = hub.model_folder(name, is_from(kind, "diffusers"), keywords)
    loaded = _model(kind, folder, dtype, variant, device)
    if is_from(kind, "diffusers"):
        loaded.register_to_config(_name_or_path=str(name))
    else:
        loaded.name_or_path = loaded.config.name_or_path = str(name)
    return loaded


def components(kind: Any, name: Any, keywords: dict[str, Any], device: str) -> dict[str, nn.Module]:
    """Return those models of a pipeline that need no library, offloaded."""
    import diffusers.pipelines

    dtype, variant = _dtype(kind, keywords), keywords.get("variant")
    with _else_the_library():
        folder = hub.pipeline_folder(kind, name, keywords)
        entries = diffusers.DiffusionPipeline.load_config(folder)
    if variant and not any(folder.glob(f"*/*.{variant}*")):
        raise FileNotFoundError(f"no model in {str(folder)!r} has the variant {variant!r}.")
    models = {}
    for key, entry in entries.items():
        if key.startswith("_") or not isinstance(entry, list) or list(map(type, entry)) != [str, str]:
            continue
        library, class_name = entry
        if library in _LIBRARIES:
            part = getattr(importlib.import_module(library), class_name, None)
        else:  # a file must not choose what is imported
            part = getattr(getattr(diffusers.pipelines, library, None), class_name, None)
        if isinstance(part, type) and issubclass(part, nn.Module) and (folder / key).is_dir():
            own_variant = variant if variant and any((folder / key).glob(f"*.{variant}*")) else None
            with suppress(NeedsLibrary):
                _check_class(part)
                models[key] = _model(part, folder / key, dtype, own_variant, device)
    return models


@contextmanager
def _else_the_library() -> Iterator[None]:
    """Leave a step that fails to the library, which either knows better or has its own error for it."""
    try:
        yield
    except Exception as error:
        raise_if_from_handler(error)
        raise NeedsLibrary(str(error)) from error


def _dtype(kind: type, keywords: dict[str, Any]) -> torch.dtype | None:
    """Return the dtype that is asked for, if the keywords ask for nothing else that changes the model."""
    dtype: Any = keywords.get("dtype") or keywords.get("torch_dtype")
    if keywords.keys() - _KEYWORDS or dtype not in _DTYPES:
        raise NeedsLibrary("the keywords are the library's")
    if dtype == "auto":
        return torch.float32 if is_from(kind, "diffusers") else None  # which is what diffusers takes it for
    return dtype  # type: ignore[no-any-return]


def _check_class(kind: type) -> None:
    owner = next((base for base in kind.__mro__ if "from_pretrained" in vars(base)), kind)
    if owner.__module__.partition(".")[0] not in _LIBRARIES:
        raise NeedsLibrary("the class has a loader of its own")
    if not is_from(kind, "diffusers"):
        import transformers

        if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST_TRANSFORMERS:
            raise NeedsLibrary("transformers is old")


def _model(kind: Any, folder: Path, dtype: torch.dtype | None, variant: str | None, device: str) -> Any:
    if not (folder / "config.json").is_file():
        if any(any(folder.glob(each)) for each in ("adapter_config.json", "*.safetensors", "*.bin")):
            raise NeedsLibrary("there is no config")
        raise FileNotFoundError(
            f"{str(folder)!r} has no config.json. For a model of a pipeline, give `subfolder`."
        )
    tag = f".{variant}" if variant else ""
    usual = [f"{stem}{tag}.safetensors" for stem in hub.STEMS] + [f"*.safetensors.index{tag}.json"]
    has_other_files = any(folder.glob("*.bin")) or not any(folder.glob("*.safetensors"))
    if has_other_files and not any(any(folder.glob(each)) for each in usual):
        raise NeedsLibrary("the weights are in another format")
    if (folder / "adapter_config.json").exists() and not (folder / "adapter_model.safetensors").is_file():
        raise NeedsLibrary("the adapter is in another format")
    build = _diffusers_model if is_from(kind, "diffusers") else _transformers_model
    return build(kind, folder, dtype, variant, device)


def _load_adapter(model: Any, folder: Path, device: str) -> None:
    """Apply the adapter that lies beside the weights, as transformers does."""
    with OwnGenerators():  # peft gives its layers random values before it loads theirs
        model.load_adapter(str(folder))
    install(model.eval(), None, None, {"device": device})


def _check_complete(model: nn.Module, table: dict[str, Stored], computed: Collection[str] = ()) -> None:
    """Leave the model to the library if that would draw values for a parameter, as for a new head."""
    if any(isinstance(table.get(name), Unreadable) for name in model.state_dict(keep_vars=True)):
        raise NeedsLibrary("a tensor has a dtype that aimdo does not know")
    named = list(model.named_parameters(remove_duplicate=False))
    filled = {id(parameter) for name, parameter in named if name in table or name in computed}
    if any(id(parameter) not in filled for _, parameter in named):
        raise NeedsLibrary("a parameter is in no file")


def _transformers_model(
    kind: Any, folder: Path, dtype: torch.dtype | None, variant: str | None, device: str
) -> Any:
    config = _config(kind, folder)
    checkpoint = Checkpoint(folder / (getattr(config, "transformers_weights", None) or ""), variant)
    floats = (each.dtype for each in checkpoint.tensors.values() if each.dtype.is_floating_point)
    dtype = dtype or config.dtype or next((each for each in floats if each.itemsize > 1), torch.float32)
    with _else_the_library():
        model = skeleton.of_transformers(kind, config, dtype)
        patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    _check_class(type(model))
    table = translate(model, dict(checkpoint.tensors))
    _check_complete(model, table, _left_out(model, table))
    _untie(model, table)
    kept = {name for name in model.state_dict() if any(re.search(each, name) for each in patterns)}
    _set_dtypes(model, table, lambda name, tensor: torch.float32 if name in kept else tensor.dtype)
    for parameter in model.parameters():  # as transformers does, even with one that the model froze
        parameter.requires_grad_(parameter.is_floating_point())
    with _else_the_library():
        edits = skeleton.initialize(model, _left_out(model, table), dtype)
        _read_settings(model, folder)

    install(model.eval(), checkpoint, None, {"device": device})
    edits.apply()
    for tensor in model.state_dict(keep_vars=True).values():
        skeleton.mark_as_loaded(tensor)
    if (folder / "adapter_config.json").exists():
        _load_adapter(model, folder, device)
    return model


def _config(kind: Any, folder: Path) -> Any:
    import transformers

    with _else_the_library():
        reader = getattr(kind, "config_class", None) or transformers.AutoConfig
        config = reader.from_pretrained(folder, trust_remote_code=False)
        parts = config, config.get_text_config(decoder=True)
    for setting in "quantization_config", "fusion_config", "extra_files":
        if any(getattr(part, setting, None) for part in parts):
            raise NeedsLibrary(f"the config has a {setting}")
    file = Path(getattr(config, "transformers_weights", None) or "")
    if leaves_folder(file):
        raise ValueError(f"the config of {str(folder)!r} puts its weights in {str(file)!r}, outside that folder.")
    return config


def _read_settings(model: Any, folder: Path) -> None:
    """Read the generation settings, and what a few classes add to them in a `from_pretrained` of their own."""
    import transformers

    if model.can_generate():
        in_config = {"config_file_name": "config.json", "_from_model_config": True}  # as in older checkpoints
        where = {} if (folder / "generation_config.json").exists() else in_config
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder, **where)
    if model.config.model_type in _SHARING_SETTINGS and model.can_generate():
        base = type("Loaded", (transformers.PreTrainedModel,), {"from_pretrained": lambda *_: model})
        type("Finishing", (type(model), base), {}).from_pretrained(folder)  # type: ignore[attr-defined]
    if hasattr(model, "speaker_map") and (folder / hub.SPEAKERS).is_file():
        model.speaker_map.update(torch.load(folder / hub.SPEAKERS, weights_only=True, mmap=True))


def _diffusers_model(kind: Any, folder: Path, dtype: torch.dtype | None, variant: str | None, device: str) -> Any:
    import diffusers

    with _else_the_library():
        config = kind.load_config(folder)
        if config.get("quantization_config") or config.get("auto_map"):
            raise NeedsLibrary("the model is quantized, or has code of its own")
        if not issubclass(kind, nn.Module):  # `AutoModel`
            kind = getattr(diffusers, config["_class_name"])
        if issubclass(kind, diffusers.models.modeling_utils.LegacyModelMixin):
            kind = diffusers.models.model_loading_utils._fetch_remapped_cls_from_config(config, kind)
        model = skeleton.of_diffusers(kind, config, dtype or torch.get_default_dtype())
    checkpoint = Checkpoint(folder, variant)
    kept = set(model._keep_in_fp32_modules or ())
    table = translate(model, dict(checkpoint.tensors))
    _check_complete(model, table)

    def dtype_of(name: str, tensor: Tensor) -> torch.dtype:
        if not (dtype and tensor.is_floating_point()):
            return tensor.dtype
        return torch.float32 if kept & set(name.split(".")) else dtype

    _set_dtypes(model, table, dtype_of)
    install(model.eval(), checkpoint, None, {"device": device})
    return model


def _set_dtypes(model: nn.Module, table: Collection[str], dtype_of: Callable[[str, Tensor], torch.dtype]) -> None:
    """Give the tensors that the checkpoint fills the dtype and the strides that the library loads them with."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and (name in table or isinstance(tensor, nn.Parameter)):
            tensor.data = tensor.data.to(dtype_of(name, tensor)).contiguous()


def _untie(model: Any, table: dict[str, Stored]) -> None:
    """Untie the weights that are stored with two different values, as transformers does."""
    for name, source in list(model.all_tied_weights_keys.items()):
        if name in table and source in table and not table[name].to(table[source].dtype).equals(table[source]):
            path, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(path), own_name, nn.Parameter(model.get_parameter(name).detach()))
            del model.all_tied_weights_keys[name]


def _left_out(model: Any, table: Collection[str]) -> set[str]:
    """Return the buffers that the checkpoint does not fill, and the parameters that it leaves out on purpose."""
    saved, optional = model.state_dict(keep_vars=True), model._keys_to_ignore_on_load_missing or ()
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    absent = {name for name, _ in model.named_parameters() if name not in table}
    on_purpose = {name for name in absent if any(re.search(each, name) for each in optional)}
    return on_purpose | {name for name in buffers if name not in table or name not in saved}
