"""Give a weight's kernel the dispatcher's state, autocast above all, that a plain tensor's kernel would have.

torch switches off every dispatch key above a subclass before it calls `__torch_dispatch__`. But a kernel calls
other operators, and counts on autocast, on conjugate views, and sometimes on the tracking of views and edits.
None of the dispatcher's state is public, so this module imports from `torch._C`.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch._C import (  # type: ignore[attr-defined]
    DispatchKey,
    DispatchKeySet,
    _dispatch_key_parse,
    _dispatch_tls_local_exclude_set,
    _dispatch_tls_local_include_set,
    _ForceDispatchKeyGuard,
    _RestorePythonTLSSnapshot,
    _SetExcludeDispatchKeyGuard,
)

from aimdo.backends.dynamo import compile_callees_only
from aimdo.models.internals import run_composite

T = TypeVar("T")

# The key of dispatch_key.py. torch has none for libraries, but registers nothing for this one.
WEIGHT_KEY_NAME = "TESTING_ONLY_GenericWrapper"
WEIGHT_KEYS = DispatchKeySet(_dispatch_key_parse(WEIGHT_KEY_NAME))
AUTOCAST_KEYS = DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA
_LAZY_FLAGS = DispatchKeySet(DispatchKey.Conjugate).add(DispatchKey.Negative).add(DispatchKey.ZeroTensor)
# Whether autocast has cast the arguments of an enclosing operation, and so is off for what that calls.
_has_cast = ContextVar("has_cast", default=False)


def for_kernel(func: Any, weight: torch.Tensor, *, tracks_views: bool) -> AbstractContextManager[object]:
    """Return a context in which `__torch_dispatch__` can call `func` as the kernel of a plain tensor."""
    excluded = _dispatch_tls_local_exclude_set() - _LAZY_FLAGS
    if _is_autocast_on_in_kernel(func, weight) and not is_nested():
        excluded = excluded.remove(_autocast_key(weight))
    if tracks_views:
        excluded = excluded.remove(DispatchKey.ADInplaceOrView)
    return _ForceDispatchKeyGuard(_dispatch_tls_local_include_set(), excluded)  # type: ignore


def decompose(func: Any, weight: torch.Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a composite operator as its parts. Outside inference mode, autograd has done that already."""
    is_off = not _is_autocast_on_in_kernel(func, weight)
    with _RestorePythonTLSSnapshot(), _SetExcludeDispatchKeyGuard(_autocast_key(weight), is_off):
        return run_composite(func, *args, **kwargs)


def is_nested() -> bool:
    """Return whether another `__torch_dispatch__` made this call. There the keys are off for plain tensors too."""
    frame, depth = inspect.currentframe(), 0
    while frame and frame.f_code is not decompose.__code__:
        depth, frame = depth + (frame.f_code.co_name == "__torch_dispatch__"), frame.f_back
    return depth > 1


def under_autocast(func: Any, keys: DispatchKeySet, call: Callable[[], T]) -> T:
    """Make the `call` of `func`, which has just entered the dispatcher with `keys`. Note if autocast casts it."""
    had_cast = _has_cast.get()
    try:
        _has_cast.set(had_cast or any(keys.has(key) and _casts(func, key) for key in AUTOCAST_KEYS))
        return call() if torch.is_grad_enabled() else without_cast_cache(call)
    finally:
        _has_cast.set(had_cast)


@compile_callees_only
def without_cast_cache(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `function` without autocast's cache, which would keep a cast copy of the model beside the budget.

    Use this only with grad off. With it on, the uses of one copy sum their gradients before the cast back.
    """
    was_enabled = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        return function(*args, **kwargs)
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _is_autocast_on_in_kernel(func: Any, weight: torch.Tensor) -> bool:
    with _RestorePythonTLSSnapshot():  # torch has switched it off, but remembers its state at the program's call
        is_on = torch.is_autocast_enabled("cpu" if weight.is_cpu else "cuda")
    return is_on and not (_has_cast.get() or _casts(func, _autocast_key(weight)))


def _autocast_key(tensor: torch.Tensor) -> DispatchKey:
    return DispatchKey.AutocastCPU if tensor.is_cpu else DispatchKey.AutocastCUDA


@functools.cache
def _casts(func: Any, key: DispatchKey) -> bool:
    return bool(func.has_kernel_for_dispatch_key(key))
