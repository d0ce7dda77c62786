"""Have a library load a model with its own code, and offload the result with its weights still in their files.

For as long as that takes, the library's functions that read files and make quantizers are replaced. Other threads
get the originals.
"""

import gc
import importlib
import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from aimdo.backends.tensors import outside_inference_mode
from aimdo.loading import quantized, quantizers
from aimdo.loading.deferred import Deferred
from aimdo.loading.dequantized import Dequantized
from aimdo.loading.huggingface import is_from
from aimdo.loading.install import install
from aimdo.loading.readers import Readers
from aimdo.models import pageable
from aimdo.models.subclasses import leaves, tensors_of, weights_in
from aimdo.registry import OpenDevice
from aimdo.storage.store import Store
from aimdo.storage.stored import Stored
from aimdo.util.sizes import format_size

log = logging.getLogger("aimdo")

_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"  # transformers' threads would cast outside the loading thread's modes
_READERS = {
    "transformers.modeling_utils": {"safe_open": "safe_open", "load_state_dict": "state_dict"},
    "diffusers.models.modeling_utils": {"load_state_dict": "state_dict"},
    "diffusers.models.model_loading_utils": {"load_state_dict": "state_dict"},
    "diffusers.loaders.single_file_utils": {"load_state_dict": "single_file"},
}
_DEQUANTIZERS = {"transformers.modeling_gguf_pytorch_utils": "load_gguf_checkpoint"}
_QUANTIZERS = {
    "transformers.quantizers.auto": "AutoHfQuantizer",
    "diffusers.quantizers.auto": "DiffusersAutoQuantizer",
}


def load(kind: type, call: Callable[[], Any], keywords: Mapping[str, Any], opened: OpenDevice) -> Any:
    """Return what `call` does, with the model in it offloaded. It passes `keywords` to the library."""
    cache = cast(Store, opened.models(Store).streamer.source).host_cache
    deferred = Deferred(allowance=cache.room_without_cache // 2)
    readers, device = Readers(deferred, keywords.get("quantization_config")), opened.device.name
    with _replaced(kind, readers, device), outside_inference_mode(), deferred.tracking():
        result = call()
    target = result[0] if isinstance(result, tuple) else result  # with `output_loading_info`
    parts = [target] if isinstance(target, nn.Module) else getattr(target, "components", {}).values()
    modules = [part for part in parts if isinstance(part, nn.Module)]
    _check_indexes(modules, readers, deferred)
    for module in modules:
        if not any(module is given for given in keywords.values()):
            _check(module, readers, deferred)
    _fill_what_is_not_paged(modules, deferred)
    computed, dequantized = _not_in_files(modules, deferred), Dequantized(readers.checkpoints.values(), modules)

    def locate(tensor: Tensor) -> Stored | None:
        if stored := deferred.locate(tensor) or dequantized.locate(tensor):
            stored.sample()
        return stored and stored.to(stored.dtype)  # which settles the dtype that a quantized one computes in

    install(target, None, None, {"device": device}, locate)
    with outside_inference_mode():
        for tensor in (tensor for module in modules for tensor in tensors_of(module)):
            deferred.unmap(tensor)  # those that are not paged, and stay on the CPU
    if keywords.get("use_kernels") and hasattr(target, "set_use_kernels"):  # they were chosen for the CPU
        target.set_use_kernels(True, keywords.get("kernel_config"))
    sizes = {name: nbytes for name, (parameter, nbytes) in computed.items() if not _is_in_files(parameter)}
    if sizes:
        log.warning(
            "%s: %s of weights, such as %r, cannot stay on disk as they are. They were loaded the library's way.",
            *(type(target).__name__, format_size(sum(sizes.values())), next(iter(sizes))),
        )
    return result


@contextmanager
def _replaced(kind: type, readers: Readers, device: str) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(readers.close)

        def replace(owner: Any, name: str, value: Any) -> None:
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, value)

        def in_this_thread(owner: Any, name: str, ours: Any) -> None:
            theirs = getattr(owner, name)
            replace(owner, name, lambda *a, **k: (ours if readers.is_loading_thread() else theirs)(*a, **k))

        def adapting(make: Any) -> Any:
            return lambda *args, **kwargs: quantizers.adapt(make(*args, **kwargs), device, replace)

        for module, names in list(_modules(kind, _READERS)):  # all at once: they import from each other
            for name, method in names.items():
                in_this_thread(module, name, getattr(readers, method))
        for module, name in _modules(kind, _DEQUANTIZERS):
            in_this_thread(module, name, partial(readers.from_llama_cpp, getattr(module, name)))
        in_this_thread(torch, "load", partial(readers.torch_load, torch.load))
        for module, name in _modules(kind, _QUANTIZERS):
            maker = getattr(module, name)
            in_this_thread(maker, "from_config", adapting(maker.from_config))
        if (before := os.environ.get(_NO_THREADS)) is None:
            undo.callback(os.environ.pop, _NO_THREADS, None)
        else:
            undo.callback(os.environ.update, {_NO_THREADS: before})
        os.environ[_NO_THREADS] = "1"
        if torch.get_default_device().type != "cpu":
            undo.enter_context(torch.device("cpu"))
        yield


def _modules(kind: type, table: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield those modules of a table, with their entries, that may take part. An import takes seconds."""
    is_model = issubclass(kind, nn.Module)
    for name, entry in table.items():
        library = name.partition(".")[0]
        is_other = is_model and is_from(kind, "transformers", "diffusers") and not is_from(kind, library)
        in_pipeline = (
            library == "transformers" and is_from(kind, "diffusers") and importlib.util.find_spec(library)
        )
        if not is_other and (library in sys.modules or in_pipeline):
            yield importlib.import_module(name), entry


def _check_indexes(modules: list[nn.Module], readers: Readers, deferred: Deferred) -> None:
    """Raise if a key of an index is in no shard, unless its parameter is tied to one that is."""
    for key, error in (each for checkpoint in readers.checkpoints.values() for each in checkpoint.lacking.items()):
        named = [dict(module.named_parameters(remove_duplicate=False)) for module in modules]
        if not any(key in each and deferred.locate(each[key]) for each in named):
            raise error


def _check(module: nn.Module, readers: Readers, deferred: Deferred) -> None:
    """Raise if the library has left a parameter without values, or has dropped the scales of a weight."""
    named = dict(module.named_parameters(remove_duplicate=False)) | dict(
        module.named_buffers(remove_duplicate=False)
    )
    if unset := next((name for name, tensor in named.items() if tensor.is_meta), None):
        files = ", ".join(checkpoint.name for checkpoint in readers.checkpoints.values()) or "the checkpoint"
        raise ValueError(
            f"{files} gives {type(module).__name__} no values for {unset!r}: the key is missing, or has another "
            "shape. diffusers initializes such a parameter if you pass low_cpu_mem_usage=False."
        )
    if any(getattr(getattr(part, "hf_quantizer", None), "pre_quantized", False) for part in module.modules()):
        return
    table = {name: stored for name, tensor in named.items() if (stored := deferred.locate(tensor))}
    for checkpoint in readers.checkpoints.values():
        files_ = {each.extents[0].file for each in checkpoint.tensors.values()}
        if own := {name: stored for name, stored in table.items() if stored.extents[0].file in files_}:
            quantized.refuse_unread(checkpoint, own, {name: named[name] for name in own})


def _fill_what_is_not_paged(modules: list[nn.Module], deferred: Deferred) -> None:
    """Read every blank tensor, except the parameters that are about to become weights in files.

    Those get new addresses first, so that any other tensor on their old ones is filled too.
    """
    staying = []
    for group in (group for module in modules for group in pageable.plain_groups(module)):
        parameter, *others = group.values()
        is_blank = not others and parameter.is_contiguous() and deferred.is_blank(parameter)
        if is_blank and (stored := deferred.locate(parameter)):
            with outside_inference_mode():
                parameter.data = deferred.tensor(stored)
            staying.append(parameter)
    if deferred.blanks(besides=staying):
        gc.collect()  # the library's state dicts may linger in cycles
    for storage in deferred.blanks(besides=staying):
        deferred.fill(storage)


def _not_in_files(modules: list[nn.Module], deferred: Deferred) -> dict[str, tuple[Tensor, int]]:
    """Return the large parameters that the library has computed, with their sizes, by name."""
    sizes: dict[str, tuple[Tensor, int]] = {}
    for name, parameter in (each for module in modules for each in module.named_parameters()):
        parts = [] if weights_in(parameter) else [part.data for part in leaves(parameter)]
        large = [part for part in parts if pageable.worth_paging(part.as_subclass(Tensor))]
        if nbytes := sum(part.nbytes for part in large if not (part.is_contiguous() and deferred.locate(part))):
            sizes[name] = parameter, nbytes
    return sizes


def _is_in_files(parameter: Tensor) -> bool:
    parts = weights_in(parameter)
    return bool(parts) and all(part.aimdo_use.weight.copy.stored for part in parts)
