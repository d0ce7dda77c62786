"""From `__torch_dispatch__`, back to the state in which torch would run a plain tensor's kernel.

torch switches off every layer above a subclass before it calls one. But a kernel calls other operators, and
counts on autocast, on conjugate views, and sometimes on the tracking of views and edits.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch

from aimdo.models import autocast

_Key = torch._C.DispatchKey
_LAZY_FLAGS = torch._C.DispatchKeySet(_Key.Conjugate).add(_Key.Negative).add(_Key.ZeroTensor)


def is_nested() -> bool:
    """Whether another `__torch_dispatch__` made this call. There the layers are off for plain tensors too."""
    frame: FrameType | None = sys._getframe()
    depth = 0
    while frame and frame.f_code is not decompose.__code__:
        depth, frame = depth + (frame.f_code.co_name == "__torch_dispatch__"), frame.f_back
    return depth > 1


def for_kernel(func: Any, weight: torch.Tensor, *, tracks_views: bool) -> AbstractContextManager[object]:
    excluded = torch._C._dispatch_tls_local_exclude_set() - _LAZY_FLAGS
    if autocast.reaches_inside(func, weight) and not is_nested():
        excluded = excluded.remove(autocast.key_for(weight))
    if tracks_views:
        excluded = excluded.remove(_Key.ADInplaceOrView)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)  # type: ignore


def decompose(func: Any, weight: torch.Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a composite operator as its parts. Outside inference mode, autograd has done that already."""
    is_off = not autocast.reaches_inside(func, weight)
    with (
        torch._C._RestorePythonTLSSnapshot(),  # type: ignore[attr-defined]
        torch._C._SetExcludeDispatchKeyGuard(autocast.key_for(weight), is_off),
    ):
        return func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
