"""A forked child, such as a DataLoader's worker, has only the thread that forked.

A lock that another thread held would stay held, over books that are half changed. So a fork waits for the
operations under way. The child then ends the calls that the other threads were in.
"""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

from aimdo.core.lock import setting_up
from aimdo.util.interrupts import Uninterrupted

if TYPE_CHECKING:
    from aimdo.pager import Pager


def keep_usable(pagers: Mapping[str, Pager]) -> None:
    held: dict[int, ExitStack] = {}  # by the thread that forks

    def take_locks() -> None:
        locks = held[threading.get_ident()] = ExitStack()
        locks.enter_context(Uninterrupted())  # after an exception here, Python would fork all the same
        locks.enter_context(setting_up)
        for pager in pagers.values():
            if pager._streamer:
                locks.enter_context(pager._streamer.lock)
        for pager in pagers.values():
            locks.enter_context(pager._lock)

    def release_locks() -> None:
        held.pop(threading.get_ident()).close()

    def in_child() -> None:
        release_locks()
        if (host := pagers.get("cpu")) and host._streamer:  # torch refuses to use a GPU in a forked child
            host._streamer.end_other_threads_calls()

    if hasattr(os, "register_at_fork"):
        # An operation needs the locks that these take at a fork. Hooks that are registered later run first.
        for name in "logging", "concurrent.futures.thread":
            importlib.import_module(name)
        os.register_at_fork(before=take_locks, after_in_parent=release_locks, after_in_child=in_child)
