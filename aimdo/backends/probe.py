"""Try HIP's virtual memory in a child process with a time limit, and remember the answer.

An answer is a small file in the user's cache. It holds for one card, library and kernel.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import platform
from pathlib import Path
from time import monotonic

from aimdo.backends.card import Card
from aimdo.backends.child import Child, report
from aimdo.errors import DriverError

SECONDS_TO_START = 60.0
SECONDS_TO_MAP = 6.0

_RETURNS, _HANGS, _CRASHES = "returns", "never returns", "crashes"


def require_return(card: Card, library: str, index: int, afresh: bool) -> None:
    """Raise `DriverError` unless it is safe to run the self-test in this process."""
    file, answer = _file(card, library), None
    with contextlib.suppress(OSError, ValueError):
        answer = None if afresh else file.read_text("utf-8-sig").strip().lower()
    if answer not in (_RETURNS, _HANGS, _CRASHES):
        answer = _ask(library, index)
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(answer, "utf-8")
    if answer != _RETURNS:
        raise DriverError(f"mapping a page {answer} (a child process tried it; `aimdo doctor` tries again)")


def _file(card: Card, library: str) -> Path:
    setting = card, library, platform.release()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return cache / "aimdo" / f"probe-{hashlib.sha256(repr(setting).encode()).hexdigest()[:16]}"


def _ask(library: str, index: int) -> str:
    try:
        with Child(__name__, "in_child", library, str(index)) as child:
            child.next(monotonic() + SECONDS_TO_START)
            try:
                child.next(monotonic() + SECONDS_TO_MAP)
            except TimeoutError:
                return _HANGS
            except ChildProcessError:
                return _CRASHES
            return _RETURNS
    except OSError as error:  # this says nothing about the driver, so it is not remembered
        raise DriverError(f"the child process that tries it did not start ({str(error) or 'in time'})") from error


def in_child(library: str, index: str) -> None:
    from aimdo.backends.hip import HipBackend
    from aimdo.backends.hip_binding import Binding

    try:
        ctypes.CDLL(library)
    except OSError:
        import torch  # noqa: F401  (slow, but it knows where the library's own needs are)
    backend = HipBackend(int(index), Binding(library))
    backend.synchronize()
    report("started")
    with contextlib.suppress(DriverError):  # the parent can meet a refusal by itself
        backend.test_here()
    report("returned")
