"""The few operations that must see a weight before autocast and autograd do.

`__torch_dispatch__` comes too late for two things. torch takes another algorithm for some operations if an
argument is any tensor subclass, and it switches autocast off before it calls a subclass. A `__torch_function__`
would be early enough, but torch's modules leave their fused paths when they see one. So a `WeightTensor` carries
a dispatch key above all others. These operations have a kernel for that key, and the rest fall through.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from aimdo.backends.dynamo import never_compiled
from aimdo.backends.tensors import copy_flags
from aimdo.models import autocast
from aimdo.models.dispatch import PRODUCTS, Operation, map_arguments
from aimdo.models.spans import extent

_KEY_NAME = "TESTING_ONLY_GenericWrapper"  # torch has no key for libraries. It registers nothing for this one
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)  # type: ignore[attr-defined]
KEYS = torch._C.DispatchKeySet(_KEY)

_Key = torch._C.DispatchKey
_USUAL_KEYS = torch._C.DispatchKeySet(_Key.BackendSelect).add(_Key.ADInplaceOrView)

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


def register(kind: type[Any]) -> None:
    """Have these operations come to `_enter` when an argument is of the class `kind`, which carries `KEYS`."""
    _fall_through.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    packets = {*_SUBCLASS_AWARE, *(name + "_" for name in _SUBCLASS_AWARE), *(each.__name__ for each in PRODUCTS)}
    cast = autocast.operators()
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, overload = name.partition("::")
        if namespace == "aten" and (name in cast or overload.partition(".")[0] in packets):
            _library.impl(name, functools.partial(_enter, kind, overload), _KEY_NAME, with_keyset=True)


@functools.cache
def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


@never_compiled
def _enter(kind: type[Any], name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    func = _operator(name)
    if torch._C._is_any_autocast_enabled():
        return autocast.around(func, keys, lambda: _route(kind, func, keys, args, kwargs))
    return _route(kind, func, keys, args, kwargs)


def _route(kind: type[Any], func: Any, keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = func.overloadpacket.__name__.removesuffix("_")
    if name in _SUBCLASS_AWARE or func.overloadpacket in PRODUCTS:
        operation = Operation(kind, func, args, kwargs)
        written = operation.written()
        if name != "tensor_split" and not _is_observed(kind, operation.tensors):  # that one returns views
            result = operation.run()  # torch sees real tensors from here on
            if written:
                torch.autograd.graph.increment_version(written)
            return result
        # Under a mode, torch takes every tensor for a subclass. A trace would record the copy.
        if not (torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state()):
            noticed = [each for each in _noticed(name, args, operation) if all(each is not w for w in written)]
            copies = {id(tensor): _plain_copy(tensor) for tensor in noticed if type(tensor) is kind}
            if copies and not any(type(copy) is kind for copy in copies.values()):
                args, kwargs = map_arguments(lambda value: copies.get(id(value), value), args, kwargs)
                return func(*args, **kwargs)
    return func.redispatch(keys.remove(_KEY), *args, **kwargs)


def _is_observed(kind: type[Any], tensors: list[Tensor]) -> bool:
    """Whether autograd, a mode, a transform or another subclass could keep a real tensor after the call."""
    with_grad = torch.is_grad_enabled()
    for tensor in tensors:
        if type(tensor) not in (kind, Tensor, torch.nn.Parameter) or (with_grad and tensor.requires_grad):
            return True
    included = torch._C._dispatch_tls_local_include_set()
    return forward_ad._current_level >= 0 or included | _USUAL_KEYS != _USUAL_KEYS


def _noticed(name: str, args: Any, operation: Operation) -> Sequence[Any]:
    """The arguments that would change the result by being a subclass. A product's weight rarely does."""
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
    """A copy that autograd may keep."""
    if not ((tensor.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0):
        return _Copy.forward(tensor)
    return tensor if torch._C._are_functorch_transforms_active() else _Copy.apply(tensor)  # type: ignore


class _Copy(torch.autograd.Function):
    """Unlike `clone`, this keeps all that kernels are chosen by: strides, alignment and flags."""

    @staticmethod
    def forward(tensor: Any) -> Tensor:
        lead, count = tensor._use.lead() // tensor.itemsize, extent(tensor) // tensor.itemsize
        with torch._C._DisableFuncTorch():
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
