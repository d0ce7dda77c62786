"""Files of weights take at most half of the descriptors that the process may have.

An open file survives being renamed, replaced or deleted, so none is closed without need. The one to close is
the latest that was opened for the checkpoint with the most: a loop over shards then reopens the fewest, and a
small checkpoint is not harmed by a large one.
"""

import errno
import os
import sys
import threading
import weakref
from contextlib import nullcontext, suppress
from pathlib import Path

from aimdo.backends import platforms
from aimdo.backends.platforms.interrupts import Uninterrupted

_FEWEST = 8  # a checkpoint keeps this many open, even if the program leaves few


class ProcessLock:
    """Returns this process's lock when called. A forked child gets a new one, as the holder may be gone."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())


class Descriptor:
    """An open file. It is closed when the last reference goes, so never while a thread reads through it."""

    def __init__(self, path: Path) -> None:
        with Uninterrupted() if threading.current_thread() is threading.main_thread() else nullcontext():
            self.number = platforms.current().open(path)
            weakref.finalize(self, os.close, self.number).atexit = False
            _open.add(self)


class Descriptors:
    """The open files of one checkpoint. Each is held no longer than its owner lives."""

    def __init__(self) -> None:
        self.held: weakref.WeakKeyDictionary[object, Descriptor] = weakref.WeakKeyDictionary()
        self._most = sys.maxsize
        with _lock():
            _checkpoints.add(self)

    def open(self, path: Path) -> Descriptor:
        while True:
            try:
                return Descriptor(path)
            except OSError as error:
                if error.errno != errno.EMFILE:
                    raise
                if not _close(len(_open) // 2 + 1):
                    raise OSError(errno.EMFILE, f"{error.strerror}. Raise `ulimit -n`", str(path)) from None

    def hold(self, owner: object, descriptor: Descriptor) -> None:
        """Keep `descriptor` open for `owner`, and close others if there are too many."""
        with _lock():
            if is_near_limit(descriptor.number):  # the program has many itself
                self._most = max(_FEWEST, len(self.held) - 1)
            while len(self.held) >= self._most:
                self.held.popitem()
            _close(len(_open) - platforms.current().most_descriptors() // 2)
            self.held[owner] = descriptor


def is_near_limit(number: int) -> bool:
    """Return whether a new descriptor, the lowest that was free, is in the eighth left to the program."""
    return 8 * number >= 7 * platforms.current().most_descriptors()


def _close(count: int) -> bool:
    """Close up to `count` descriptors, and return whether there was any to close."""
    closed = False
    with _lock(), suppress(KeyError):
        for _ in range(count):
            max(_checkpoints, key=lambda checkpoint: len(checkpoint.held)).held.popitem()
            closed = True
    return closed


_lock = ProcessLock()
_open: weakref.WeakSet[Descriptor] = weakref.WeakSet()
_checkpoints: weakref.WeakSet[Descriptors] = weakref.WeakSet()
