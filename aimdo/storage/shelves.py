"""Whose cached weights give way when RAM is short.

Models take turns in a loop (`call_history.py`), where evicting the least recently used would miss every time.
So the order of victims is by how long each is likely to wait for its next use:

1. Models that have not run since this model's previous turn. They have left the loop.
2. The other idle models, the one that ran last first: its next turn is the furthest away. They are spared if
   this turn is expected to end with this call, for then they run again before this model does.
3. For a weight that is being streamed, this model's own weights that are not.

Nothing else gives way. So a loop that is larger than the cache keeps what it has, and reads the rest.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain, takewhile
from typing import TYPE_CHECKING

from aimdo.storage.progress import Progress
from aimdo.util.call_history import CallHistory, ModelCalls

if TYPE_CHECKING:
    from aimdo.storage.copies import HostCopy

_STALE_STEPS = 8


class Shelf(ModelCalls):
    """One model's place in RAM."""

    def __init__(self, name: str, callers: set[int]) -> None:
        self.callers = callers
        self.copies: weakref.WeakSet[HostCopy] = weakref.WeakSet()
        # What is cached, by how it was last uploaded, and the longest ago first.
        self._kept: OrderedDict[HostCopy, None] = OrderedDict()
        self._streamed: OrderedDict[HostCopy, None] = OrderedDict()
        self.unchecked: set[HostCopy] = set()  # copied to stay on the device, from the file's own pages
        self.progress = Progress(name)
        self.steps = 0
        self.full_in = -1  # the step in which a streamed weight last found no victims

    def requeue(self, copy: HostCopy, is_cached: bool) -> None:
        """It has entered or left the cache, or has been uploaded."""
        wanted = (self._kept if copy.streamed_in is None else self._streamed) if is_cached else None
        for queue in self._kept, self._streamed:
            if queue is wanted:
                queue[copy] = None
                queue.move_to_end(copy)
            else:
                queue.pop(copy, None)

    def least_needed(self) -> Iterator[HostCopy]:
        return chain(self._kept, self._streamed)

    def not_streamed(self) -> Iterator[HostCopy]:
        since = self.steps - _STALE_STEPS
        return takewhile(lambda copy: copy.streamed_in is None or copy.streamed_in < since, self.least_needed())


class Shelves(CallHistory):
    def __init__(self) -> None:
        super().__init__()
        self._shelves: weakref.WeakSet[Shelf] = weakref.WeakSet()

    def add(self, shelf: Shelf) -> None:
        self._shelves.add(shelf)

    def begin_call(self, shelf: Shelf) -> None:
        self.count_call(shelf)
        shelf.steps += 1

    def victims(self, shelf: Shelf, *, streamed: bool) -> Iterator[HostCopy]:
        """What may give way to a weight on `shelf`, in order."""
        for other in self._by_next_turn(shelf):
            in_loop = other.turn > shelf.previous_turn
            if not other.callers and not (in_loop and shelf.calls == shelf.previous_calls):
                yield from other.least_needed()
        if streamed:
            yield from shelf.not_streamed()

    def everything(self) -> Iterator[HostCopy]:
        """All that is cached, in the order in which it goes when the cache has to shrink."""
        for shelf in sorted(self._shelves, key=lambda shelf: shelf.turn):
            yield from shelf.least_needed()

    def _by_next_turn(self, shelf: Shelf) -> list[Shelf]:
        others = [other for other in self._shelves if other is not shelf]
        return sorted(others, key=lambda o: (1, -o.turn) if o.turn > shelf.previous_turn else (0, o.turn))
