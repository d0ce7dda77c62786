"""Hash the weights that a call will probably use next, while it page-locks and runs the present one.

A weight is used through its file's pages only once it has a checksum. Hashing takes longer than page-locking,
so the first call would wait for each weight. This is only a head start: whoever uses a weight still hashes what
is missing, and so meets any error that a thread here has met.
"""

import os
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, wait
from itertools import islice

from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.storage.copies import HostCopy, ModelCache
from aimdo.storage.reader import Threads
from aimdo.util.sizes import MiB

_BYTES_AHEAD, _WEIGHTS_AHEAD = 512 * MiB, 32  # a block of a large model, within which the order may differ
_SMALLEST, _CHUNK = MiB, 32 * MiB  # each task makes the model's thread wait for the GIL a few times


class Hasher:
    """It takes the order in which weights were added for that of their use. Its work ends with the call."""

    def __init__(self, threads: Threads) -> None:
        self._threads, self._process = threads, os.getpid()
        self._last: weakref.WeakKeyDictionary[ModelCache, weakref.ref[HostCopy]] = weakref.WeakKeyDictionary()
        self._next: weakref.WeakKeyDictionary[HostCopy, weakref.ref[HostCopy]] = weakref.WeakKeyDictionary()
        self._tasks: dict[HostCopy, list[Future[object]]] = {}

    def add(self, copy: HostCopy) -> None:
        if copy.cache in self._last and (last := self._last[copy.cache]()):
            self._next[last] = weakref.ref(copy)
        self._last[copy.cache] = weakref.ref(copy)

    def start_after(self, copy: HostCopy, room: int) -> None:
        """Start on the weights that follow `copy`, as far as the cache has `room` for them."""
        room = min(room, _BYTES_AHEAD)
        for later in islice(self._following(copy), _WEIGHTS_AHEAD):
            if (room := room - later.nbytes) < 0:
                return
            extent = later.stored.verbatim if later.stored else None
            if extent and extent.nbytes >= _SMALLEST and not later.was_read and later not in self._own_tasks():
                file, key, offset, nbytes = extent
                with Uninterrupted():
                    self._tasks[later] = [
                        self._threads.submit(file.note_use, key, offset + at, min(_CHUNK, nbytes - at))
                        for at in range(0, nbytes, _CHUNK)
                    ]

    def wait_for(self, copy: HostCopy) -> None:
        for task in self._own_tasks().get(copy, ()):
            with Uninterrupted():
                wait([task])

    def stop(self) -> None:
        """Afterwards no thread reads a file for this, or keeps one open."""
        if self._tasks:
            with Uninterrupted():
                wait([task for tasks in self._own_tasks().values() for task in tasks if not task.cancel()])
                self._tasks = {}

    def _following(self, copy: HostCopy) -> Iterator[HostCopy]:
        while copy in self._next and (later := self._next[copy]()):
            yield (copy := later)

    def _own_tasks(self) -> dict[HostCopy, list[Future[object]]]:
        if self._process != os.getpid():  # a forked child has no threads
            self._tasks, self._process = {}, os.getpid()
        return self._tasks
