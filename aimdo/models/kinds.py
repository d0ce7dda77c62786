"""Tensors of a subclass that holds its own data, as quantized parameters often are, keep their class while paged.

That class is the tensor's *kind*. A paged one has a class of the same name, which derives from both the kind and
`WeightTensor`. So its methods, its attributes and `isinstance` work as before.
"""

import functools
import inspect
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from aimdo.backends.dynamo import never_compiled
from aimdo.models.internals import no_torch_function, without_torch_function

PLAIN_TYPES = Tensor, nn.Parameter
CAN_REWRAP = torch.__version__ >= "2.10"  # before that, `Tensor._make_subclass` refuses any paged tensor


def kind_of(tensor: Tensor) -> type[Tensor] | None:
    """Return a tensor's kind, whether or not it is paged. Plain tensors and wrapper subclasses have none."""
    kind = getattr(type(tensor), "aimdo_kind", type(tensor))
    return kind if _is_kind(kind) else None


@functools.cache
def _is_kind(kind: type[Tensor]) -> bool:
    return (
        kind not in PLAIN_TYPES
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
        and kind.__basicsize__ == nn.Parameter.__basicsize__  # with `__slots__` it could not change its class
        and not issubclass(kind, nn.UninitializedParameter | nn.UninitializedBuffer)
        and (CAN_REWRAP or not _rewraps_itself(kind))
    )


def _rewraps_itself(kind: type[Tensor]) -> bool:
    methods = [each for base in kind.__mro__ if base not in PLAIN_TYPES for each in vars(base).values()]
    return any("_make_subclass" in each.__code__.co_names for each in methods if inspect.isfunction(each))


def _kinds(types: tuple[type, ...]) -> tuple[type, ...]:
    return tuple(getattr(each, "aimdo_kind", each) for each in types)


def derive(kind: type[Tensor], bases: tuple[type, ...], members: dict[str, Any]) -> type[Tensor]:
    """Make a class that passes for `kind`. The kind's own code, asked for a new tensor, makes one of the kind."""

    def torch_function(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kind.__torch_function__(func, (kind,) if len(types) == 1 else _kinds(types), args, kwargs)

    is_quiet = kind is Tensor or kind.__torch_function__ is no_torch_function
    common = {
        "aimdo_kind": kind,
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__new__": lambda cls, *args, **kwargs: kind(*args, **kwargs),
        "__torch_function__": no_torch_function if is_quiet else classmethod(torch_function),
    }
    metaclass: Any = type(kind)
    derived: type[Tensor] = metaclass(kind.__name__, bases, common | members)
    return derived


@functools.cache
def paged_class(kind: type[Tensor], base: Any) -> type[Tensor]:
    """Return the class of a paged tensor of that kind. `base` is `WeightTensor`."""

    @never_compiled
    def torch_dispatch(cls: type, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            return base.__torch_dispatch__(func, types, args, kwargs)

    @never_compiled
    def flatten(tensor: Any) -> tuple[list[str], object]:
        """Tell the compiler of the attributes that are constants too, for the kind's own code reads them."""
        names, geometry = base.__tensor_flatten__(tensor)
        constants = [item for item in vars(tensor).items() if isinstance(item[1], int | float | str | Enum)]
        return names, (geometry, tuple(sorted(item for item in constants if item[0] != "_is_param")))

    def unflatten(inner: Any, context: Any, *outer: object) -> Any:
        tensor = base.__tensor_unflatten__(inner, context[0])
        tensor.__class__ = paged_class(kind, base)
        vars(tensor).update(context[1])
        return tensor

    def shallow_copy(tensor: Any) -> Any:
        twin = tensor.view_of_weight(tensor.aimdo_meta).requires_grad_(tensor.requires_grad)
        twin.__class__, twin.__dict__ = type(tensor), vars(tensor) | vars(twin)
        return twin

    members = {name: getattr(base, name) for name in ("__deepcopy__", "__reduce_ex__")} | {
        "__copy__": shallow_copy
    }
    members |= {"__tensor_flatten__": flatten, "__tensor_unflatten__": staticmethod(unflatten)}
    return derive(kind, (kind, base), members | {"__torch_dispatch__": classmethod(torch_dispatch)})


def kind_under_construction() -> type[Tensor] | None:
    """Return the kind whose constructor has caused the `detach` that is being dispatched, if one has.

    `Tensor._make_subclass(cls, weight)` detaches the weight, and fails unless the result is a `cls` already.
    torch does not pass `cls` on, so only the caller's frame can tell.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("aimdo.models."):
        frame = frame.f_back
    if frame is None or frame.f_code is nn.Parameter.__new__.__code__:
        return None
    code = frame.f_code
    if "_make_subclass" not in code.co_names or not code.co_argcount:
        return None
    first = frame.f_locals.get(code.co_varnames[0])
    return first if isinstance(first, type) and issubclass(first, Tensor) and _is_kind(first) else None
