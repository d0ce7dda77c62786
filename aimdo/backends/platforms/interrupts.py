"""Keep signal handlers and the garbage collector out of code that changes the accounting.

Both run arbitrary code between two bytecodes: after a driver call, say, and before the line that records it.
A handler may raise, as those of Ctrl-C and of a time limit do. Python runs handlers on the main thread only,
and cannot hold them back. So each is replaced, temporarily, by one that only records the signal.
"""

# ruff: noqa: SLF001  (`inspect.currentframe` wraps `sys._getframe` in a call that a signal could interrupt)

import _signal  # `signal.signal` turns each handler into an enum, which costs more than the work it guards
import ctypes
import gc
import sys
import threading
import traceback
from collections.abc import Callable
from itertools import compress, pairwise
from types import FrameType

from aimdo.backends.platforms.base import at_fork

_Handler = Callable[[int, FrameType | None], object]

_SIGNALS = sorted(map(int, _signal.valid_signals()))
# Setting a handler also resets the signal's SA_RESTART flag, and any handler in C. `sigaction` saves both.
_sigaction = (lambda *_: 0) if sys.platform == "win32" else ctypes.PyDLL(None).sigaction
_Action = ctypes.c_uint64 * 32  # room for any system's `struct sigaction`

_replaced: dict[int, tuple[_Handler, object]] = {}  # by signal: its own handler, and its action
_postponed: dict[int, _Handler] = {}
_postponing: int | None = None  # the thread that has replaced the handlers
_collector_stopped_by: int | None = None  # the thread that has disabled the garbage collector


class Uninterrupted:
    """A context in which no garbage collection starts, and signal handlers are postponed until its end."""

    __slots__ = ("_postpones", "_was_collecting")

    def __enter__(self) -> None:
        global _postponing, _collector_stopped_by
        thread = threading.get_ident()
        self._postpones = _postponing is None and thread == threading.main_thread().ident
        if self._postpones:
            try:
                _postponing = thread
                _replace_handlers()
            except BaseException:  # from a handler that was not yet replaced
                _postponing = None
                _resume()
                raise
        self._was_collecting = gc.isenabled()
        if self._was_collecting:  # if not, it may be another thread's doing, and that thread will undo it
            _collector_stopped_by = thread
            gc.disable()

    def __exit__(self, *error: object) -> None:
        global _postponing, _collector_stopped_by
        if self._was_collecting:
            _collector_stopped_by = None
            gc.enable()
        if self._postpones:
            try:
                _restore_handlers()
            finally:
                _postponing = None
                if _replaced or _postponed:
                    _resume()


def _replace_handlers() -> None:
    for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
        if (handler := _signal.getsignal(number)) is not _postpone:
            action = None if handler is _signal.default_int_handler else _Action()
            if action:
                _sigaction(number, None, action)
            _replaced[number] = handler, action
            _signal.signal(number, _postpone)


def _restore_handlers() -> None:
    for number, (handler, action) in list(_replaced.items()):
        if _signal.getsignal(number) in (_postpone, handler):  # else the program has set another since
            _signal.signal(number, handler)
            if action:
                _sigaction(number, action, None)
        _replaced.pop(number, None)


def _postpone(number: int, frame: FrameType | None) -> None:
    _postponed[number] = _replaced[number][0]
    if _postponing is None:  # signals have come so fast that they cut `_resume` short
        _resume()


def _resume() -> None:
    """Finish putting the handlers back, and call those that have waited. Any of them may raise at any point."""
    if _replaced or _postponed:
        try:
            _restore_handlers()
            for number in list(_postponed)[:1]:
                _postponed.pop(number)(number, sys._getframe())
        finally:
            _resume()


def is_from_handler(error: BaseException) -> bool:
    """Return whether a signal handler raised `error`, such as a `TimeoutError` that looks like a failed read.

    A handler shows in the traceback as a function that was passed the frame from which it was called.
    """
    for (caller, _), (callee, _) in pairwise(traceback.walk_tb(error.__traceback__)):
        for value in callee.f_locals.values():
            if value is caller or (type(value) is tuple and value and value[-1] is caller):
                return True
    return False


def raise_if_from_handler(error: BaseException) -> None:
    if is_from_handler(error):
        raise error


def _after_fork() -> None:
    """In a forked child, restore the handlers and the collector for the threads that no longer exist."""
    global _postponing
    if _collector_stopped_by not in (None, threading.get_ident()):
        gc.enable()
    _postponed.clear()
    if _postponing != threading.get_ident():
        _postponing = None
        _restore_handlers()


at_fork(after_in_child=_after_fork)
