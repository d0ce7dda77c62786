"""Try HIP's virtual memory in a child process with a time limit, and remember the answer.

An answer is a small file in the user's cache. It holds for one card, library and kernel.
"""

import contextlib
import hashlib
import os
import platform
import signal
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from aimdo.backends.card import Card
from aimdo.backends.child import Child
from aimdo.errors import DriverError, NoRoom

SECONDS_TO_START = 60.0
SECONDS_TO_MAP = 6.0

_RETURNS, _HANGS, _CRASHES = "returns", "never returns", "crashes"

Trial = Callable[[str, str], None]
"""Runs in the child, given the library and the device's index. It reports its start, and then its result."""


def check_mapping_returns(trial: Trial, card: Card, library: str, index: int, afresh: bool) -> None:
    """Raise `DriverError` unless it is safe to run the self-test in this process."""
    file, answer = _cache_file(card, library), None
    with contextlib.suppress(OSError, ValueError):
        answer = None if afresh else file.read_text("utf-8-sig").strip().lower()
    if answer not in (_RETURNS, _HANGS, _CRASHES):
        answer = _run_child(trial, library, index)
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(answer, "utf-8")
    if answer != _RETURNS:
        raise DriverError(f"mapping a page {answer} (a child process tried it; `aimdo doctor` tries again)")


def _cache_file(card: Card, library: str) -> Path:
    setting = card, library, platform.release()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return cache / "aimdo" / f"probe-{hashlib.sha256(repr(setting).encode()).hexdigest()[:16]}"


def _run_child(trial: Trial, library: str, index: int) -> str:
    """Return what mapping a page does. Any other failure is raised, so that it is not cached."""
    lifetime, has_started = SECONDS_TO_START + SECONDS_TO_MAP + 1, False
    try:
        with Child(trial.__module__, trial.__name__, library, str(index), lifetime=lifetime) as child:
            has_started = child.next(monotonic() + SECONDS_TO_START)
            refusal, is_full = child.next(monotonic() + SECONDS_TO_MAP)
    except OSError as error:
        if has_started and isinstance(error, TimeoutError):
            return _HANGS
        if has_started and child.status in (-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGILL):
            return _CRASHES
        raise DriverError(f"the child process that tries it failed: {str(error) or 'it is too slow'}") from error
    if refusal:
        raise (NoRoom if is_full else DriverError)(refusal)
    return _RETURNS
