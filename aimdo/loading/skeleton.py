"""Build a model of transformers or diffusers as its own `from_pretrained` does, but without the weights.

They get the values that are in no file differently. diffusers keeps what the constructor made. transformers
runs the constructor on the meta device, and later has `_init_weights` compute them, in the usual default dtype.
The two round differently, so each is followed. Their own code for this changes the whole process, and is avoided.
"""

# ruff: noqa: SLF001  (these are the private steps of transformers' `from_pretrained`, which has no public ones)

import copy
import inspect
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from aimdo.backends.tensors import outside_inference_mode, version_of
from aimdo.loading.default_dtype import default_dtype
from aimdo.loading.late_edits import LateEdits
from aimdo.loading.modes import DefaultDevice, MetaParameters, OwnGenerators
from aimdo.models.internals import as_parameter, buffers_of
from aimdo.models.tensor import become


@contextmanager
def _building(dtype: Callable[[], torch.dtype], device: str) -> Iterator[None]:
    with outside_inference_mode(), OwnGenerators(), DefaultDevice(device), MetaParameters(), default_dtype(dtype):
        yield


def of_diffusers(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    with _building(lambda: dtype, "cpu"):
        return kind.from_config(config)


def of_transformers(kind: Any, config: Any, dtype: torch.dtype, device: str = "meta") -> Any:
    """Build a model with its buffers on `device`. `initialize` gives them their values."""
    config = copy.deepcopy(config)
    config.dtype = dtype
    dtypes = _ConfigDtypes(config)
    with _building(dtypes.default, device), _SeemsMeta():
        if issubclass(kind, nn.Module):
            model = kind._from_config(config)
        else:
            model = kind.from_config(config, trust_remote_code=False)
    dtypes.put_back(model)
    return model


class _ConfigDtypes:
    """The dtypes of a config and of those within it, which are taken out of them while the model is built.

    `_from_config` would make a config's dtype the default of the process, and pass it to the configs right below.
    A part that is built by its constructor passes nothing down, so a config further down may keep the one it has.
    """

    def __init__(self, config: Any) -> None:
        self._outermost: torch.dtype = config.dtype
        self._configs = list(_configs(config))
        self._dtypes = {id(each): each.dtype for each in self._configs}
        self._pass_down(config, config.dtype)
        for each in self._configs:
            each.dtype = None

    def _pass_down(self, config: Any, dtype: torch.dtype | None) -> None:
        self._dtypes |= {id(getattr(config, name)): dtype for name in config.sub_configs}

    def default(self) -> torch.dtype:
        """Return the default that transformers would have set by now. Only the stack says which part is built."""
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        configs = [frame.f_locals["config"] for frame in frames if frame.f_code.co_name == "_from_config"]
        default = self._outermost
        for config in reversed(configs):
            own = self._dtypes.get(id(config), default)
            self._pass_down(config, own)
            default = own or default
        return default

    def put_back(self, model: nn.Module) -> None:
        copies = [each for part in filter(_is_model, model.modules()) for each in _configs(part.config)]
        for each in self._configs + copies:
            each.dtype = self._dtypes.get(id(each), self._outermost)


def _configs(config: Any) -> Iterator[Any]:
    from transformers import PretrainedConfig

    yield config
    for value in list(vars(config).values()):
        if isinstance(value, PretrainedConfig):
            yield from _configs(value)


def _is_model(module: Any) -> bool:
    from transformers import PreTrainedModel

    return isinstance(module, PreTrainedModel)


def initialize(model: Any, names: Collection[str], dtype: torch.dtype) -> LateEdits:
    """Give values to the named parameters and buffers of a model from `of_transformers`."""
    blank: dict[str, Tensor] = {}
    with outside_inference_mode(), torch.no_grad():
        for name, parameter in model.named_parameters():
            if name in names:
                become(parameter, as_parameter(torch.zeros(parameter.shape, dtype=parameter.dtype, device="cpu")))
            else:
                mark_as_loaded(parameter)
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            if name in names:
                blank[name] = torch.zeros_like(buffer, device="cpu").clone()  # a clone has had no write
                _set_buffer(model, name, blank[name])
            else:
                mark_as_loaded(buffer)
        edits = LateEdits(model)
        options = [model.is_custom_code()] if hasattr(model, "is_custom_code") else []
        with OwnGenerators(), DefaultDevice("cpu"), edits:
            _run_initializers(model, model, options)
    forgotten = [name for name, x in blank.items() if x is model.get_buffer(name) and _is_unwritten(x)]
    if forgotten:  # transformers leaves such a buffer holding whatever its memory held
        on_cpu = of_transformers(type(model), model.config, dtype, "cpu")
        for name in forgotten:
            _set_buffer(model, name, on_cpu.get_buffer(name).to(blank[name].dtype))
    return edits


def mark_as_loaded(tensor: Any) -> None:
    """Keep `_init_weights` from taking a tensor for a new one."""
    tensor._is_hf_initialized = True


def _run_initializers(module: Any, owner: Any, options: list[bool]) -> None:
    """Initialize each module, children first, with the `_init_weights` of the nearest model around it."""
    owner = module if _is_model(module) else owner
    for child in module.children():
        _run_initializers(child, owner, options)
    owner._initialize_weights(module, *options)


def _set_buffer(model: nn.Module, name: str, value: Tensor) -> None:
    path, _, own_name = name.rpartition(".")
    buffers_of(model.get_submodule(path))[own_name] = value


def _is_unwritten(buffer: Tensor) -> bool:
    return buffer.numel() > 0 and version_of(buffer) == 0 and not buffer.any()  # `.data` moves no version


class _SeemsMeta(TorchFunctionMode):
    """Puts `torch.tensor([])` on the meta device. Otherwise transformers' constructors patch `torch.nn.init`."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and not kwargs and isinstance(args[0], list) and not args[0]:
            return torch.empty(0, device="meta")
        return func(*args, **kwargs or {})
