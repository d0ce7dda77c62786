"""A pager's locks, and the clean-up that has to wait for them.

The order is `setting_up`, then `PagerLock.operations`, then `PagerLock.mutex`, then torch's allocator mutex.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from aimdo.backends.base import Backend
from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.errors import DriverError

A = TypeVar("A")
T = TypeVar("T")
_CALLED_BACK = "the pager is waiting for its policy. A policy may only read its view."

setting_up = threading.RLock()
"""Held while any pager is opened, is given a model, or is closed."""


class PagerLock:
    def __init__(self, backend: Backend) -> None:
        self.operations = threading.RLock()  # held while one operation is queued. An allocation never takes it
        self.mutex = threading.RLock()  # guards the page tables and the budget
        self.is_changing = False
        self.changes = 0
        self.deferred: deque[Callable[[], object]] = deque()  # clean-up for the next change
        self._backend = backend
        self._process = os.getpid()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the mutex and postpone signals, for a change. It does not nest, so no policy can call back."""
        with self.mutex, Uninterrupted():
            if self.is_changing:
                raise RuntimeError(_CALLED_BACK)
            try:
                self.is_changing = True
                self.changes += 1
                if self.deferred:
                    with suppress(DriverError):  # it is no fault of this change, and the next tries again
                        self.run_deferred()
                yield
            finally:
                self.is_changing = False

    def run_deferred(self) -> None:
        """Clean up, within a change. Work that the driver refuses goes last, so that it holds up no other."""
        while self.deferred and self._backend.can_wait():
            self.now_or_later(self.deferred.popleft(), reraise=True)

    def now_or_later(self, work: Callable[[], object], *, reraise: bool = False) -> None:
        """Clean up now, within a change. If the driver refuses, defer it, because nobody will ask again."""
        try:
            work()
        except DriverError:
            self.deferred.append(work)
            if reraise:
                raise

    def while_reading(self, ask: Callable[[A], T], about: A) -> T:
        """Ask the policy something that changes nothing. The caller holds the mutex."""
        if self.is_changing:
            raise RuntimeError(_CALLED_BACK)
        try:
            self.is_changing = True
            return ask(about)
        finally:
            self.is_changing = False

    def on_collect(self, owner: object, work: Callable[[], object]) -> Callable[[], None]:
        """Do `work` when `owner` is collected, or earlier when the function returned here is called."""
        finalizer = weakref.finalize(owner, self._defer, work)
        finalizer.atexit = False

        def now() -> None:
            if _owner := finalizer.peek():  # which keeps it from being collected meanwhile
                work()
                finalizer.detach()

        return now

    def _defer(self, work: Callable[[], object]) -> None:
        """A finaliser can run anywhere, so it never waits for the mutex: the next change does what it leaves."""
        self.deferred.append(work)
        if self._process == os.getpid() and self.mutex.acquire(blocking=False):
            try:
                if not self.is_changing:
                    with self.changing():
                        pass
            finally:
                self.mutex.release()
