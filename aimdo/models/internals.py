"""The private parts of torch's tensors, operators and modules that aimdo needs, under plain names."""

# ruff: noqa: SLF001  (each name below says why no public call serves)

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._C import (  # type: ignore[attr-defined]
    DispatchKey,
    _current_graph_task_id,
    _DisableTorchDispatch,
    _has_storage,
    _set_conj,
    _set_neg,
    _set_throw_on_mutable_data_ptr,
    _storage_address,
    _swap_tensor_impl,
)

# These have no public form. They are not wrapped, because dispatch calls some of them for every operation.
make_wrapper_subclass: Callable[..., Any] = Tensor._make_wrapper_subclass  # type: ignore[attr-defined]
without_torch_dispatch = _DisableTorchDispatch
backward_pass_id = _current_graph_task_id  # it is negative outside a backward pass
has_storage = _has_storage
storage_id = _storage_address  # unlike `data_ptr()`, this tells storages apart even if they have no memory
swap_tensor_impl = _swap_tensor_impl  # `torch.utils.swap_tensors` refuses a tensor that anything refers to
to_copy, grouped_mm = torch.ops.aten._to_copy, torch.ops.aten._grouped_mm
can_assign_data = torch.ops.aten._has_compatible_shallow_copy_type.default


def set_flags(tensor: Tensor, is_conj: bool, is_neg: bool) -> Tensor:
    """Set a tensor's conjugate and negative bits in place, and return it. `conj()` would make a view."""
    _set_conj(tensor, is_conj)
    _set_neg(tensor, is_neg)
    return tensor


def forbid_data_pointer(tensor: Tensor, name: str) -> None:
    """Make C++ raise if it asks for a tensor's memory, as an extension may. It would get a null pointer."""
    _set_throw_on_mutable_data_ptr(tensor)
    if set_message := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        set_message(  # only GPU builds have this, which covers read-only pointers too
            storage_id(tensor),
            f"{name!r} is offloaded, and code that bypasses torch's dispatcher cannot read it. Pass a clone of "
            "it, or register that code with torch.library.",
        )


def version_of(tensor: Tensor) -> int:
    """Return a tensor's count of edits in place. The public API can only increment it."""
    return tensor._version


def as_parameter(tensor: Tensor) -> Tensor:
    """Make a parameter of a tensor. A subclass is only marked, because `nn.Parameter` would dispatch a detach."""
    if type(tensor) is Tensor:
        return nn.Parameter(tensor, requires_grad=False)
    tensor._is_param = True  # type: ignore[attr-defined]
    return tensor


def schema_of(func: Any) -> torch.FunctionSchema:
    """Return an operator's schema, which has no public accessor."""
    return cast(torch.FunctionSchema, func._schema)


def run_composite(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call an operator's composite kernel in C++. `func.decompose` prefers one in Python, with other bits."""
    return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Convert every parameter and buffer of a module. `to()` does that too, but takes no function."""
    module._apply(convert)
