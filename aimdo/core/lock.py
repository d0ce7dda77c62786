"""A pager's lock, and the rules for changing its books."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from aimdo.backends.base import Backend
from aimdo.errors import DriverError
from aimdo.util.interrupts import Uninterrupted

A = TypeVar("A")
T = TypeVar("T")
_CALLED_BACK = "the pager is waiting for its policy. A policy may only read its view."

setting_up = threading.RLock()
"""Held while any pager is opened, is given a model, or is closed. It is taken before all other locks."""


class Guard:
    def __init__(self, backend: Backend) -> None:
        self.lock = threading.RLock()
        self.is_changing = False
        self.changes = 0
        self.chores: deque[Callable[[], object]] = deque()
        self._backend = backend
        self._device_is_idle = False
        self._process = os.getpid()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """The context of every change. It does not nest, which is what stops a policy that calls back."""
        with self.lock, Uninterrupted():
            if self.is_changing:
                raise RuntimeError(_CALLED_BACK)
            try:
                self.is_changing, self._device_is_idle = True, False
                self.changes += 1
                if self.chores:
                    with suppress(DriverError):  # it is no fault of this change, and the next tries again
                        self.do_chores()
                yield
            finally:
                self.is_changing = False

    def do_chores(self) -> None:
        """The books are changing. A chore that the driver refuses goes last, so that it holds up no other."""
        while self.chores and self._backend.can_wait():
            chore = self.chores.popleft()
            try:
                chore()
            except DriverError:
                self.chores.append(chore)
                raise

    def now_or_later(self, chore: Callable[[], object]) -> None:
        """The books are changing. For cleaning up that nobody will ask for again, if the driver refuses it."""
        try:
            chore()
        except DriverError:
            self.chores.append(chore)

    def while_reading(self, ask: Callable[[A], T], about: A) -> T:
        """Ask the policy something that changes nothing. The caller holds the lock."""
        if self.is_changing:
            raise RuntimeError(_CALLED_BACK)
        try:
            self.is_changing = True
            return ask(about)
        finally:
            self.is_changing = False

    def wait_for_device(self) -> None:
        """Unmapping does not wait for queued kernels. Once a change is enough: nothing can be pinned meanwhile."""
        if not (self._device_is_idle or self._backend.pauses):
            self._backend.synchronize()
            self._device_is_idle = True

    def call_client(self, callback: Callable[[], object]) -> None:
        """With the device idle before, and again afterwards."""
        self.wait_for_device()
        self._device_is_idle = False
        callback()

    def after_death(self, owner: object, chore: Callable[[], object]) -> Callable[[], None]:
        """Do `chore` when `owner` is collected, or earlier when the function returned here is called."""
        finalizer = weakref.finalize(owner, self._enqueue, chore)
        finalizer.atexit = False

        def now() -> None:
            if finalizer.alive:
                chore()
                finalizer.detach()

        return now

    def _enqueue(self, chore: Callable[[], object]) -> None:
        """A finaliser can run anywhere, so it never waits for the lock: the next change does what it leaves."""
        self.chores.append(chore)
        if self._process == os.getpid() and self.lock.acquire(blocking=False):
            try:
                if not self.is_changing:
                    with self.changing():
                        pass
            finally:
                self.lock.release()
