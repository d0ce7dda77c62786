"""A default dtype for the calling thread. `torch.set_default_dtype` would change it under all the others.

The default dtype reaches a tensor in four ways:

1. An operation makes floats out of none: `torch.ones(3)`, `torch.arange(3) / 2`.
2. Python's floats become a tensor: `torch.tensor([0.5])`, `torch.where(mask, 0.5, 0)`.
3. The old constructor makes one: `torch.Tensor(3)`.
4. The code asks for it, and passes it on: `x.to(torch.get_default_dtype())`.

To a mode, the last two look just like `torch.FloatTensor(3)` and `x.to(torch.float32)`. So for those it reads in
the caller's bytecode which name came last before the call.
"""

import dis
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only  # torch has no public walk over nested arguments

from aimdo.loading.modes import LocalDispatchMode
from aimdo.models.internals import schema_of, without_torch_dispatch

_CONSTRUCTORS = {"Tensor", "FloatTensor", "DoubleTensor", "HalfTensor", "BFloat16Tensor", "from_numpy"}
_DTYPES = {"get_default_dtype", "dtype", "float", "float32", "float64", "double", "float16", "half", "bfloat16"}


@contextmanager
def default_dtype(dtype: Callable[[], torch.dtype]) -> Iterator[None]:
    """Make `dtype()` this thread's default. It is asked each time, so it may differ between a model's parts."""
    calls = _Calls(dtype)
    with calls, _Operations(dtype, calls):
        yield


class _Calls(TorchFunctionMode):
    """Applies the dtype to Python's floats, and where the code passes on `get_default_dtype()`."""

    def __init__(self, dtype: Callable[[], torch.dtype]) -> None:
        super().__init__()
        self._dtype = dtype
        self.is_in_call = False

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, default = kwargs or {}, torch.get_default_dtype()
        if func is torch.empty and kwargs.get("dtype") is None and kwargs.get("out") is None:
            with without_torch_dispatch():  # a short cut for the call that makes nearly every parameter
                return func(*args, **kwargs | {"dtype": self._dtype()})
        if func in (torch.tensor, torch.as_tensor, torch.asarray) and kwargs.get("dtype") is None:
            if _is_python_floats(args[0] if args else kwargs.get("data")):
                kwargs = kwargs | {"dtype": self._dtype()}
        elif func is torch.where and not any(map(_has_floats, args)):
            args = tree_map_only(float, lambda number: torch.tensor(number, dtype=self._dtype()), args)
        elif any(each is default for each in (*args, *kwargs.values())) and _caller_asked_for_the_default():
            args, kwargs = tree_map_only(torch.dtype, lambda _: self._dtype(), (args, kwargs))
        try:
            self.is_in_call = True
            return func(*args, **kwargs)
        finally:
            self.is_in_call = False


class _Operations(LocalDispatchMode):
    """Applies the dtype where an operation makes floats out of none, and to `torch.Tensor(3)`."""

    def __init__(self, dtype: Callable[[], torch.dtype], calls: _Calls) -> None:
        super().__init__()
        self._dtype, self._calls = dtype, calls

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._calls.is_in_call and _caller_named_the_old_constructor():  # it is no torch function
            if func is torch.ops.aten.lift_fresh.default:
                return args[0].to(self._dtype())
            if func is torch.ops.aten.empty.memory_format:
                return func(*args, **kwargs | {"dtype": self._dtype()})
        leaves = [*args, *kwargs.values()]  # an operation's arguments are nested in one list at most
        leaves += [each for part in leaves if isinstance(part, list | tuple) for each in part]
        if any(isinstance(each, torch.dtype) or _has_floats(each) for each in leaves):
            return func(*args, **kwargs)
        if any(isinstance(each, Tensor) for each in leaves):
            if not _has_floats(result := func(*args, **kwargs)):
                return result
            return func(*tree_map_only(Tensor, lambda tensor: tensor.to(self._dtype()), args), **kwargs)
        is_factory = any(each.name == "device" for each in schema_of(func).arguments)
        if is_factory and func(*args, **kwargs | {"device": torch.device("meta")}).is_floating_point():
            kwargs = kwargs | {"dtype": self._dtype()}
        return func(*args, **kwargs)


def _has_floats(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _is_python_floats(data: object) -> bool:
    kinds = set(map(type, tree_leaves(data)))
    return kinds <= {float, int, bool} and (float in kinds or not kinds)


def _callers() -> Iterator[FrameType]:
    """Yield the frames of the code under the mode, from the innermost, without torch's own dispatching."""
    frame, has_begun = inspect.currentframe(), False
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("aimdo.") and has_begun:
            return
        if not module.startswith(("aimdo.", "torch._", "torch.overrides", "torch.utils._")):
            has_begun = True
            yield frame
        frame = frame.f_back


def _latest(frame: FrameType, names: Collection[str]) -> str | None:
    """Return which of `names` comes last before the frame's present instruction."""
    earlier = (each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti)
    found = [each.argval for each in earlier if each.opcode in dis.hasname and each.argval in names]
    return found[-1] if found else None


def _caller_asked_for_the_default() -> bool:
    frames = list(_callers())
    if not any("get_default_dtype" in frame.f_code.co_names for frame in frames):
        return False
    return next(filter(None, (_latest(frame, _DTYPES) for frame in frames)), None) == "get_default_dtype"


def _caller_named_the_old_constructor() -> bool:
    caller = next(_callers(), None)
    return bool(caller and "Tensor" in caller.f_code.co_names and _latest(caller, _CONSTRUCTORS) == "Tensor")
