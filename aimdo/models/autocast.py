"""autocast applies to a weight where it would to a plain tensor, and caches no more than it must."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from aimdo.backends.dynamo import passed_through

T = TypeVar("T")

_KEYS = _ON_CPU, _ON_GPU = torch._C.DispatchKey.AutocastCPU, torch._C.DispatchKey.AutocastCUDA


class _State(threading.local):
    is_cast = False  # within an operation whose arguments autocast has dealt with, and so off for what it calls


_state = _State()


def key_for(tensor: torch.Tensor) -> torch._C.DispatchKey:
    return _ON_CPU if tensor.is_cpu else _ON_GPU


def operators() -> set[str]:
    """The names of the operators whose arguments autocast converts, on any device."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    return {name for key in _KEYS for name in registered(key.name)}


@functools.cache
def _casts(func: Any, key: torch._C.DispatchKey) -> bool:
    return bool(func.has_kernel_for_dispatch_key(key))


def around(func: Any, keys: torch._C.DispatchKeySet, call: Callable[[], T]) -> T:
    """Make the `call` of `func`, which has just entered the dispatcher with `keys`."""
    was_cast = _state.is_cast
    try:
        _state.is_cast = was_cast or any(keys.has(key) and _casts(func, key) for key in _KEYS)
        return call() if torch.is_grad_enabled() else without_cast_cache(call)
    finally:
        _state.is_cast = was_cast


def reaches_inside(func: Any, weight: torch.Tensor) -> bool:
    """Called within `__torch_dispatch__`: whether autocast would be on in a plain tensor's kernel for `func`.

    torch has switched it off by now, but remembers its state at the program's call.
    """
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        is_on = torch.is_autocast_enabled("cpu" if weight.is_cpu else "cuda")
    return is_on and not (_state.is_cast or _casts(func, key_for(weight)))


@passed_through
def without_cast_cache(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """autocast keeps a cast copy of each trainable weight until its block ends: a whole model, beside the budget.

    Use this only with grad off. With it on, the uses of one copy sum their gradients before the cast back.
    """
    was_enabled = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        return function(*args, **kwargs)
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
