"""Keep `torch.compile` from compiling aimdo's own functions, when compiled code calls them between two graphs.

The public `torch.compiler.disable` imports the whole compiler, and wraps each call. This marks the code object
instead, which costs nothing. Dynamo can still inline a marked function, where it meets a call of it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def _mark(function: Any, callees_too: bool) -> None:
    import torch

    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if callees_too else default)
    frames.set_code_exec_strategy(function.__code__, strategy)


def never_compiled(function: F) -> F:
    """Neither it, nor anything that it calls."""
    _mark(function, callees_too=True)
    return function


def passed_through(function: F) -> F:
    """Not it, but what it calls."""
    _mark(function, callees_too=False)
    return function
