"""Kernels for the few operators that must see a weight before autocast and autograd do.

`__torch_dispatch__` comes too late for two things. torch takes another algorithm for some operations if an
argument is any tensor subclass, and it switches autocast off before it calls a subclass. A `__torch_function__`
would be early enough, but torch's modules leave their fused paths when they see one. So a `WeightTensor` carries
a dispatch key above all others. These operators have a kernel for that key, and the rest fall through.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch._C import (  # type: ignore[attr-defined]
    _are_functorch_transforms_active,
    _DisableFuncTorch,
    _dispatch_get_all_op_names,
    _dispatch_get_registrations_for_dispatch_key,
    _dispatch_tls_local_include_set,
    _get_tracing_state,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
)

from aimdo.backends.dynamo import never_compiled
from aimdo.models.dispatch import MATMULS, Operation, map_arguments
from aimdo.models.internals import can_assign_data, has_dual_level, run_composite
from aimdo.models.kernel_state import AUTOCAST_KEYS, WEIGHT_KEY_NAME, WEIGHT_KEYS, under_autocast
from aimdo.models.kinds import PLAIN_TYPES
from aimdo.models.spans import copy_flags, extent
from aimdo.models.view import WeightView

_USUAL_KEYS = torch.DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView)

# These ask `isTensorSubclassLike`, themselves or in their derivative, and may then round differently.
# `tensor_split` reads its indices through a pointer.
_SUBCLASS_AWARE = {
    *("linalg_eigvals", "linalg_eigvalsh", "linalg_svdvals", "linalg_matrix_rank", "linalg_matrix_exp"),
    *("linalg_householder_product", "_linalg_det", "prod", "cumprod", "atan2", "masked_fill", "tensor_split"),
    *("aminmax", "max", "min", "median", "nanmedian", "quantile", "nanquantile", "max_pool1d"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy_loss", "ctc_loss"),
    *("hinge_embedding_loss", "margin_ranking_loss"),
}

_fall_through, _library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")


def register() -> None:
    """Send the operators that need it to `_enter` when an argument is a weight, and guard `.data =`."""
    _fall_through.fallback(torch.library.fallthrough_kernel, WEIGHT_KEY_NAME)
    packets = {*_SUBCLASS_AWARE, *(name + "_" for name in _SUBCLASS_AWARE), *(each.__name__ for each in MATMULS)}
    cast = {name for key in AUTOCAST_KEYS for name in _dispatch_get_registrations_for_dispatch_key(key.name)}
    for name in _dispatch_get_all_op_names():
        namespace, _, overload = name.partition("::")
        if namespace == "aten" and (name in cast or overload.partition(".")[0] in packets):
            _library.impl(name, functools.partial(_enter, overload), WEIGHT_KEY_NAME, with_keyset=True)
    _library.impl(can_assign_data, _check_data_assignment, "PythonTLSSnapshot")


@never_compiled
def _check_data_assignment(target: Tensor, value: Tensor) -> Any:
    """Refuse `ordinary.data = weight`, which would copy a null pointer and crash the next read.

    torch tells the weight nothing of this. But it first asks the dispatcher whether the two are compatible,
    and only tensors with a `__torch_dispatch__` have the key for which this is registered.
    """
    if isinstance(value, WeightView) and not isinstance(target, WeightView):
        raise RuntimeError(
            "an offloaded weight cannot become the `.data` of an ordinary tensor. Assign its `.clone()`, or "
            "assign the parameter itself to the layer."
        )
    return run_composite(can_assign_data, target, value)


@functools.cache
def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


@never_compiled
def _enter(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    func = _operator(name)
    if _is_any_autocast_enabled():
        return under_autocast(func, keys, lambda: _route(func, keys, args, kwargs))
    return _route(func, keys, args, kwargs)


def _route(func: Any, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator on device tensors if nothing could keep them, or else on copies, or pass it on as it is."""
    name = (packet := func.overloadpacket).__name__.removesuffix("_")
    if name in _SUBCLASS_AWARE or packet in MATMULS:
        operation = Operation(func, args, kwargs)
        written = operation.written()
        if name != "tensor_split" and not _is_observed(operation.tensors):  # that one returns views
            result = operation.run()  # torch sees plain tensors from here on
            if written:
                torch.autograd.graph.increment_version(written)
            return result
        # Under a mode, torch takes every tensor for a subclass. A trace would record the copy.
        if not (_len_torch_dispatch_stack() or _get_tracing_state()):
            read = [each for each in _needing_plain(name, args, operation) if all(each is not w for w in written)]
            copies = {id(tensor): _plain_copy(tensor) for tensor in read if isinstance(tensor, WeightView)}
            if copies and not any(isinstance(copy, WeightView) for copy in copies.values()):
                args, kwargs = map_arguments(lambda value: copies.get(id(value), value), args, kwargs)
                return func(*args, **kwargs)
    return func.redispatch(keys - WEIGHT_KEYS, *args, **kwargs)


def _is_observed(tensors: list[Tensor]) -> bool:
    """Return whether autograd, a mode, a transform or another subclass could keep a device tensor."""
    with_grad = torch.is_grad_enabled()
    for tensor in tensors:
        is_known = isinstance(tensor, WeightView) or type(tensor) in PLAIN_TYPES
        if not is_known or (with_grad and tensor.requires_grad):
            return True
    included = _dispatch_tls_local_include_set()
    return has_dual_level() or included | _USUAL_KEYS != _USUAL_KEYS


def _needing_plain(name: str, args: Any, operation: Operation) -> Sequence[Any]:
    """Return the arguments that would change the result by being a subclass. A matmul's weight rarely does."""
    if name in ("masked_fill", "tensor_split"):
        return operation.tensors[1:]
    if name in _SUBCLASS_AWARE:
        return operation.tensors
    if name == "linear":  # a bias of another dtype is added in place to a plain tensor only
        return [bias for bias in args[2:] if bias is not None and bias.dtype != args[0].dtype]
    if name == "matmul" and args[0].ndim == args[1].ndim == 3 and args[0].size(0) != args[1].size(0):
        return [each for each in args if each.size(0) == 1 and not each.requires_grad]  # it would be folded
    return []


def _plain_copy(tensor: Tensor) -> Tensor:
    """Return a copy that autograd may keep."""
    if not ((tensor.requires_grad and torch.is_grad_enabled()) or has_dual_level()):
        return _Copy.forward(tensor)
    return tensor if _are_functorch_transforms_active() else _Copy.apply(tensor)  # type: ignore


class _Copy(torch.autograd.Function):
    """A copy which, unlike `clone`, keeps all that kernels are chosen by: strides, alignment and flags."""

    @staticmethod
    def forward(tensor: Any) -> Tensor:
        lead, count = tensor.aimdo_use.lead() // tensor.itemsize, extent(tensor) // tensor.itemsize
        with _DisableFuncTorch():
            memory = copy_flags(tensor, torch.empty(lead + count, dtype=tensor.dtype, device=tensor.device))
            memory[lead:].copy_(tensor.detach().as_strided([count], [1]))
            return memory.as_strided(tensor.shape, tensor.stride(), lead).detach()

    @staticmethod
    def setup_context(context: Any, inputs: object, output: object) -> None:
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: object, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient

    jvp: Callable[..., Tensor] = backward
