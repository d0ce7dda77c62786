"""The modes under which a model is built. Each affects the calling thread only.

The usual ways change the whole process: a registration hook, `fork_rng`, patches of `torch.nn.init`, and even
`with torch.device(...)`, which keeps its device in a global too. A mode belongs to its thread.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _pop_torch_dispatch_stack, _push_on_torch_dispatch_stack
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors  # no public name lists what a default device applies to
from torch.utils._python_dispatch import TorchDispatchMode

from aimdo.models.internals import schema_of, without_function_modes, without_torch_dispatch
from aimdo.models.tensor import become

_FILLS: dict[object, Any] = {torch.ops.aten.rand_like: Tensor.uniform_, torch.ops.aten.randn_like: Tensor.normal_}
_GET_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]


class LocalDispatchMode(TorchDispatchMode):
    """A mode without torch's global flags, which stop `torch.compile` in every thread and stay set in a race."""

    def __enter__(self) -> None:
        _push_on_torch_dispatch_stack(self)

    def __exit__(self, *error: object) -> None:
        _pop_torch_dispatch_stack(None)


class OwnGenerators(LocalDispatchMode):
    """Draws random numbers from copies of the default generators, which gives the same ones but uses up none."""

    def __init__(self) -> None:
        super().__init__()
        self._generators = {torch.device("cpu"): torch.default_generator.clone_state()}

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if not is_random or any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
            return func(*args, **kwargs)
        device = kwargs.get("device") or next((x.device for x in args if isinstance(x, Tensor)), "cpu")
        generator = self._generator(torch.device(device))
        if generator is None:
            return func(*args, **kwargs)
        if overload := _with_generator(func):
            return overload(*args, **kwargs | {"generator": generator})
        if func.overloadpacket in _FILLS:  # they take no generator in older versions of torch
            return _FILLS[func.overloadpacket](torch.empty_like(*args, **kwargs), generator=generator)
        return func(*args, **kwargs)  # such as attention, which is tagged for the sake of its dropout

    def _generator(self, device: torch.device) -> torch.Generator | None:
        if device.type == "cuda" and device not in self._generators:
            torch.cuda.init()
            index = torch.cuda.current_device() if device.index is None else device.index
            device = torch.device("cuda", index)
            self._generators.setdefault(device, torch.cuda.default_generators[index].clone_state())
        return self._generators.get(device)


def _with_generator(func: Any) -> Any:
    """Return the overload that has the arguments of `func` and a generator."""

    def signature(overload: Any) -> dict[str, str]:
        return {each.name: str(each.type) for each in schema_of(overload).arguments}

    wanted = signature(func) | {"generator": "Optional[Generator]"}
    overloads = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    return next((overload for overload in overloads if signature(overload) == wanted), None)


class DefaultDevice(TorchFunctionMode):
    """Puts new tensors on `device`. `linspace` stays on the CPU, as in transformers: models read its values."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _device_constructors() and kwargs.get("device") is None:
            kwargs = kwargs | {"device": "cpu" if func is torch.linspace else self._device}
        return func(*args, **kwargs)


class MetaParameters(TorchFunctionMode):
    """Moves a parameter to the meta device as a module registers it, which is when torch reads its `grad_fn`."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == _GET_GRAD_FN and type(args[0]) is nn.Parameter and not args[0].is_meta:
            with without_function_modes(), without_torch_dispatch():  # they would make a build a third slower
                become(args[0], nn.Parameter(torch.empty_like(args[0], device="meta"), requires_grad=False))
        elif getattr(func, "__module__", None) == "torch.nn.init" and kwargs and kwargs["tensor"].is_meta:
            return kwargs["tensor"]  # it would write nothing, and take a third of the time of a build
        return func(*args, **kwargs)
