"""Keep Ctrl-C and the garbage collector out of code that changes the books.

Both run arbitrary code between two bytecodes: after a driver call, say, and before the line that records it.
"""

from __future__ import annotations

import _signal  # `signal.signal` turns each handler into an enum, which costs more than the work it guards
import gc
import threading
from types import FrameType


class Uninterrupted:
    """A context in which no collection starts, and Ctrl-C waits for the end."""

    __slots__ = ("_collecting", "_handler", "_interrupted")

    def __enter__(self) -> None:
        self._handler = None
        self._interrupted = False
        if threading.current_thread() is threading.main_thread():
            handler = _signal.getsignal(_signal.SIGINT)
            if callable(handler):
                self._handler = handler
                _signal.signal(_signal.SIGINT, self._postpone)
        self._collecting = gc.isenabled()
        if self._collecting:  # if not, it may be another thread's doing, and that thread will undo it
            gc.disable()

    def __exit__(self, *error: object) -> None:
        if self._collecting:
            gc.enable()
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._interrupted:
                self._handler(_signal.SIGINT, None)

    def _postpone(self, signum: int, frame: FrameType | None) -> None:
        self._interrupted = True
