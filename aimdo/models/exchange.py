"""Turn one tensor into another in place, as paging a parameter and restoring it do."""

from functools import partial

import torch

from aimdo.models.internals import swap_tensor_impl, without_torch_function
from aimdo.models.kinds import PLAIN_TYPES, kind_of, paged_class
from aimdo.models.view import WeightView, note_view, users_attributes


def with_kind(tensor: torch.Tensor, kind: type[torch.Tensor] | None) -> torch.Tensor:
    """Give a new tensor, plain or paged, that kind, and return it."""
    if kind and isinstance(tensor, WeightView):
        tensor.__class__ = paged_class(kind, tensor.aimdo_class)  # type: ignore[assignment]
    elif kind and type(tensor) in PLAIN_TYPES:
        tensor.__class__ = kind
    return tensor


def become(parameter: torch.Tensor, other: torch.Tensor) -> None:
    """Turn `parameter` into `other`, in place, so that ties and references to it survive. It keeps its kind.

    `torch.utils.swap_tensors` does this too, but refuses while any view, graph or weak reference to the
    parameter exists. Those are common, and go on using the old tensor.
    """
    with without_torch_function():
        _exchange(parameter, with_kind(other, kind_of(parameter)))
    for tensor in parameter, other:
        if isinstance(tensor, WeightView):
            note_view(tensor)
    if isinstance(other, WeightView):
        other.drop_device_tensors()


def _exchange(parameter: torch.Tensor, other: torch.Tensor) -> None:
    grad, grad_dtype = parameter.grad, getattr(parameter, "grad_dtype", parameter.dtype)  # from torch 2.10 on
    has_own_grad_dtype = grad_dtype != parameter.dtype
    hooks = {name: getattr(parameter, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    if other.is_floating_point() or other.is_complex():
        other.requires_grad_(parameter.requires_grad)
    steps = [
        partial(swap_tensor_impl, parameter, other),
        partial(setattr, parameter, "__class__", type(other)),
        partial(setattr, other, "__class__", type(parameter)),
        partial(setattr, parameter, "__dict__", users_attributes(parameter) | vars(other)),
        partial(setattr, other, "__dict__", vars(parameter)),
    ]
    list(map(partial.__call__, steps))  # with no bytecode between them, no thread or signal sees half of it
    if has_own_grad_dtype:
        parameter.grad_dtype = grad_dtype
    if (
        grad is not None
        and grad.shape == parameter.shape
        and (has_own_grad_dtype or grad.dtype == parameter.dtype)
    ):
        parameter.grad = grad.to(parameter.device)
    for name, registered in hooks.items():
        if registered:
            setattr(parameter, name, registered)  # which registers them with the new tensor
