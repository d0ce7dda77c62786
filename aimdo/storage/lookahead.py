"""Guess which weights a call will use next for the first time, so that they are page-locked in one batch.

Python runs more slowly right after page-locking, and beside threads that hash. With batches, it runs
undisturbed between them. The guess is that weights are used in about the order in which they were added.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from math import inf

from aimdo.storage.copies import HostCopy, ModelCache
from aimdo.util.sizes import MiB

_BYTES_AHEAD = 512 * MiB  # the most that a model has guessed and not used. It must use as much before it guesses
_WEIGHTS_AHEAD, _SMALLEST = 64, MiB


@dataclass
class _Model:
    last: Callable[[], HostCopy | None] = lambda: None  # a weak reference to the latest that was added
    used_bytes: int = 0  # of the weights that were not guessed
    guessed: weakref.WeakSet[HostCopy] = field(default_factory=weakref.WeakSet)


class Lookahead:
    def __init__(self) -> None:
        self._models: weakref.WeakKeyDictionary[ModelCache, _Model] = weakref.WeakKeyDictionary()
        self._next: weakref.WeakKeyDictionary[HostCopy, weakref.ref[HostCopy]] = weakref.WeakKeyDictionary()

    def add(self, copy: HostCopy) -> None:
        model = self._models.get(copy.cache) or self._models.setdefault(copy.cache, _Model())
        if last := model.last():
            self._next[last] = weakref.ref(copy)
        model.last = weakref.ref(copy)

    def after(self, copy: HostCopy, can_join: Callable[[HostCopy], bool], room: float = inf) -> list[HostCopy]:
        """Return the weights to prepare with one that is about to be used, of at most `room` bytes."""
        if not (copy.cache.callers and (model := self._models.get(copy.cache))):
            return []
        model.used_bytes += copy.nbytes
        if model.used_bytes < _BYTES_AHEAD:
            return []
        model.guessed -= [each for each in model.guessed if each.was_read]
        room, batch = min(room, _BYTES_AHEAD - sum(each.nbytes for each in model.guessed)), []
        for later in islice(self._following(copy), _WEIGHTS_AHEAD):
            if later.nbytes >= _SMALLEST and not (later.was_read or later in model.guessed) and can_join(later):
                if (room := room - later.nbytes) < 0:
                    break
                batch.append(later)
        model.guessed |= batch
        return batch

    def _following(self, copy: HostCopy) -> Iterator[HostCopy]:
        while copy in self._next and (later := self._next[copy]()):
            yield (copy := later)
