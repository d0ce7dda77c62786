"""Whose cached weights give way when RAM is short.

Models take turns in a loop (`turns.py`), where evicting the least recently used would miss every time. So the
order of victims is by how long each is likely to wait for its next use:

1. Models that have not run since this model's previous turn. They have left the loop.
2. The other idle models, the one that ran last first: its next turn is the furthest away. They are spared if
   this turn is expected to end with this call, for then they run again before this model does.
3. For a weight that is being streamed, this model's own weights that are not.

Nothing else gives way. So a loop that is larger than the cache keeps what it has, and reads the rest.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from aimdo.storage.progress import Progress
from aimdo.turns import Player, Turns

if TYPE_CHECKING:
    from aimdo.storage.copies import HostCopy

_STALE_STEPS = 8


class Shelf(Player):
    """One model's place in RAM."""

    def __init__(self, name: str, callers: set[int]) -> None:
        self.callers = callers
        self.cached: dict[HostCopy, None] = {}
        self.progress = Progress(name)
        self.steps = 0
        self.full_in = -1  # the step in which a streamed weight last found no victims


class Shelves(Turns):
    def __init__(self) -> None:
        super().__init__()
        self._shelves: weakref.WeakSet[Shelf] = weakref.WeakSet()

    def begin_call(self, shelf: Shelf) -> None:
        if not self.has_turn(shelf):
            self._shelves.add(shelf)
        self.count_call(shelf)
        shelf.steps += 1

    def victims(self, shelf: Shelf, *, streamed: bool) -> Iterator[HostCopy]:
        """What may give way to a weight on `shelf`, in order."""
        for other in self._by_next_turn(shelf):
            in_loop = other.turn > shelf.previous_turn
            if not other.callers and not (in_loop and shelf.calls == shelf.previous_calls):
                yield from _least_needed(other)
        if streamed:
            for copy in _least_needed(shelf):
                if copy.streamed_in is None or copy.streamed_in < shelf.steps - _STALE_STEPS:
                    yield copy

    def everything(self) -> Iterator[HostCopy]:
        """All that is cached, in the order in which it goes when the cache has to shrink."""
        for shelf in sorted(self._shelves, key=lambda shelf: shelf.turn):
            yield from _least_needed(shelf)

    def _by_next_turn(self, shelf: Shelf) -> list[Shelf]:
        others = [other for other in self._shelves if other is not shelf]
        return sorted(others, key=lambda o: (1, -o.turn) if o.turn > shelf.previous_turn else (0, o.turn))


def _least_needed(shelf: Shelf) -> list[HostCopy]:
    return sorted(shelf.cached, key=lambda copy: -1 if copy.streamed_in is None else copy.streamed_in)
