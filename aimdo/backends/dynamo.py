"""Keep `torch.compile` from compiling aimdo's own functions, when compiled code calls them between two graphs.

The public `torch.compiler.disable` imports the whole compiler, and wraps each call. This marks the code object
instead, which costs nothing. Dynamo can still inline a marked function, where it meets a call of it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def _mark(function: F, callees_too: bool) -> F:
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

    for_callees = _FrameAction.SKIP if callees_too else _FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, for_callees))
    return function


def never_compiled(function: F) -> F:
    """Have dynamo compile neither `function` nor anything that it calls."""
    return _mark(function, callees_too=True)


def compile_callees_only(function: F) -> F:
    """Have dynamo skip `function`, but compile what it calls."""
    return _mark(function, callees_too=False)
