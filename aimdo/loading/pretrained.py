"""`aimdo.from_pretrained`: a model or pipeline of transformers or diffusers, with its weights left on disk."""

# ruff: noqa: SLF001  (the libraries keep private which weights stay in fp32 or may be missing, and renamed classes)

import importlib
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from aimdo.core.lock import setting_up
from aimdo.loading import skeleton
from aimdo.loading.huggingface import is_from, translate
from aimdo.loading.install import install
from aimdo.loading.modes import OwnGenerators
from aimdo.registry import on_trial
from aimdo.storage.checkpoint import Checkpoint, Location, leaves_folder
from aimdo.storage.stored import Stored

_SPEAKERS = "spk_dict.pt"
_SHARING_SETTINGS = ("csm", "kyutai_speech_to_text")  # they hand a part of `generation_config` to a submodel


def load(
    kind: Any,
    name: Location,
    dtype: torch.dtype | str | None,
    subfolder: str,
    variant: str | None,
    keywords: dict[str, Any],
) -> Any:
    is_pipeline = getattr(kind, "config_name", None) == "model_index.json"
    if not isinstance(kind, type) or not (is_pipeline or _is_model_class(kind)):
        raise TypeError(
            f"aimdo.from_pretrained() takes a model or pipeline class of transformers or diffusers, not {kind!r}."
        )
    if dtype == "auto" and is_from(kind, "diffusers"):
        dtype = torch.float32  # which is what diffusers takes it for
    dtype, folder = _floating(dtype), Path(name).expanduser()
    if folder.is_file():
        raise NotADirectoryError(f"{str(name)!r} is a file. Name its folder, or use aimdo.offload(weights=...).")
    if not folder.is_dir():
        folder = _download(kind, name, is_pipeline, subfolder, variant)
    with setting_up, on_trial(keywords) as opened:
        if is_pipeline:
            return _pipeline(kind, folder / subfolder, dtype, variant, opened.device.name)
        model = _model(kind, folder / subfolder, dtype, variant, opened.device.name)
    if is_from(kind, "diffusers"):
        model.register_to_config(_name_or_path=str(name))
    else:
        model.name_or_path = model.config.name_or_path = str(name)
    return model


def _is_model_class(kind: type) -> bool:
    is_auto = kind.__name__.startswith(("AutoModel", "AutoBackbone"))
    return is_from(kind, "transformers", "diffusers") and (is_auto or issubclass(kind, nn.Module))


def _floating(dtype: object) -> torch.dtype | None:
    if dtype is None or dtype == "auto":
        return None
    named = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if named not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise TypeError(f"`dtype` is torch.float16, bfloat16, float32 or float64, not {dtype!r}.")
    return named  # type: ignore[return-value]


def _download(kind: Any, name: Location, is_pipeline: bool, subfolder: str, variant: str | None) -> Path:
    """Download only the configuration and the safetensors files that are needed, into the hub's own cache."""
    from huggingface_hub import snapshot_download

    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise FileNotFoundError(f"there is no folder {str(name)!r}.")
    if is_pipeline:
        return Path(kind.download(name, variant=variant, use_safetensors=True))
    stem = "diffusion_pytorch_model" if is_from(kind, "diffusers") else "model"
    tag = f".{variant}" if variant else ""
    files = [
        "config.json",
        "generation_config.json",
        "adapter_config.json",
        "adapter_model.safetensors",
        _SPEAKERS,
        f"{stem}{tag}.safetensors",
        f"{stem}.safetensors.index{tag}.json",
    ]
    files += [f"{stem}{tag}-*-of-*.safetensors", f"{stem}-*-of-*[0-9]{tag}.safetensors"]
    return Path(snapshot_download(name, allow_patterns=[(Path(subfolder) / file).as_posix() for file in files]))


def _pipeline(kind: Any, folder: Path, dtype: torch.dtype | None, variant: str | None, device: str) -> Any:
    import diffusers.pipelines

    if variant and not any(folder.glob(f"*/*.{variant}*")):
        raise FileNotFoundError(f"no model in {str(folder)!r} has the variant {variant!r}.")
    models = {}
    for name, entry in diffusers.DiffusionPipeline.load_config(folder).items():
        if name.startswith("_") or not isinstance(entry, list) or None in entry:
            continue
        library, class_name = entry
        if library in ("diffusers", "transformers"):
            part = getattr(importlib.import_module(library), class_name, None)
        else:  # a file must not choose what is imported
            part = getattr(getattr(diffusers.pipelines, library, None), class_name, None)
        if isinstance(part, type) and issubclass(part, nn.Module):
            own_variant = variant if variant and any((folder / name).glob(f"*.{variant}*")) else None
            models[name] = _model(part, folder / name, dtype, own_variant, device)
    pipeline = kind.from_pretrained(folder, use_safetensors=True, **models)
    install(pipeline, None, None, {"device": device})
    return pipeline


def _model(kind: Any, folder: Path, dtype: torch.dtype | None, variant: str | None, device: str) -> Any:
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(
            f"{str(folder)!r} has no config.json. For a model of a pipeline, give `subfolder`. For an adapter, "
            "load its base model, and then call load_adapter()."
        )
    build = _diffusers_model if is_from(kind, "diffusers") else _transformers_model
    return build(kind, folder, dtype, variant, device)


def _load_adapter(model: Any, folder: Path, device: str) -> None:
    """Apply the adapter that lies beside the weights, as transformers does."""
    if not (folder / "adapter_model.safetensors").is_file():
        raise FileNotFoundError(f"{str(folder)!r} has an adapter_config.json, but no adapter_model.safetensors.")
    with OwnGenerators():  # peft gives its layers random values before it loads theirs
        model.load_adapter(str(folder))
    install(model.eval(), None, None, {"device": device})


def _refuse_quantized(settings: object, folder: Path) -> None:
    if settings:
        raise ValueError(
            f"{str(folder / 'config.json')!r} has a 'quantization_config', so the model is quantized. Load it "
            "with its own library, then call aimdo.offload()."
        )


def _transformers_model(
    kind: Any, folder: Path, dtype: torch.dtype | None, variant: str | None, device: str
) -> Any:
    config = _config(kind, folder)
    checkpoint = Checkpoint(folder / (getattr(config, "transformers_weights", None) or ""), variant)
    floats = (each.dtype for each in checkpoint.tensors.values() if each.dtype.is_floating_point)
    dtype = dtype or config.dtype or next((each for each in floats if each.itemsize > 1), torch.float32)
    model = skeleton.of_transformers(kind, config, dtype)
    patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    table = translate(model, dict(checkpoint.tensors))
    _untie(model, table)
    kept = {name for name in model.state_dict() if any(re.search(each, name) for each in patterns)}
    _set_dtypes(model, table, lambda name, tensor: torch.float32 if name in kept else tensor.dtype)
    for parameter in model.parameters():  # as transformers does, even with one that the model froze
        parameter.requires_grad_(parameter.is_floating_point())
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

    config = (getattr(kind, "config_class", None) or transformers.AutoConfig).from_pretrained(
        folder, trust_remote_code=False
    )
    _refuse_quantized(getattr(config, "quantization_config", None), folder)
    if getattr(config, "fusion_config", None):
        raise ValueError(
            f"{str(folder)!r} has a `fusion_config`. Load it with transformers, then call aimdo.offload()."
        )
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
    if hasattr(model, "speaker_map") and (folder / _SPEAKERS).is_file():
        model.speaker_map.update(torch.load(folder / _SPEAKERS, weights_only=True, mmap=True))


def _diffusers_model(kind: Any, folder: Path, dtype: torch.dtype | None, variant: str | None, device: str) -> Any:
    import diffusers

    config = kind.load_config(folder)
    _refuse_quantized(config.get("quantization_config"), folder)
    if not issubclass(kind, nn.Module):  # `AutoModel`
        kind = getattr(diffusers, config["_class_name"])
    checkpoint = Checkpoint(folder, variant)
    if issubclass(kind, diffusers.models.modeling_utils.LegacyModelMixin):
        kind = diffusers.models.model_loading_utils._fetch_remapped_cls_from_config(config, kind)
    model = skeleton.of_diffusers(kind, config, dtype or torch.get_default_dtype())
    kept = set(model._keep_in_fp32_modules or ())
    table = translate(model, dict(checkpoint.tensors))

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
