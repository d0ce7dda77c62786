"""The textbook cache policies. Each admits every miss, and differs only in who goes.

They are yardsticks. A miss is copied only when it is asked for, so its copy overlaps the compute only as
far as the host runs ahead of the device.

`victims = sorted_by(key)` is `sorted(view.evictable(), key=key)`, which the pager keeps sorted between misses.
"""

import random
from collections.abc import Iterator

from aimdo.policy.base import Policy
from aimdo.policy.indexed import queue, shortcut, sorted_by
from aimdo.policy.view import RegionView, View

_FEW = 64  # to find this many one by one is quicker than to sort them all


class LRU(Policy):
    """The least recently used goes. In a loop that does not fit, that is always the next one needed."""

    name = "lru"
    victims = sorted_by(lambda region: region.last_used)


class MRU(Policy):
    """The most recently used goes. In a loop it is the last one needed, so the hit ratio is near the best."""

    name = "mru"
    victims = sorted_by(lambda region: -region.last_used)


class LFU(Policy):
    """The least often used goes; among equals, the least recently. Counts outlast eviction, and never age."""

    name = "lfu"
    victims = sorted_by(lambda region: (region.uses, region.last_used))


def _as_listed(region: RegionView) -> int:
    return 0


class Random(Policy):
    """A random region goes. It has no worst case, and a seed makes it repeatable."""

    name = "random"

    def __init__(self, seed: int = 0) -> None:
        import numpy

        *key, position = random.Random(seed).getstate()[1]
        self._random = numpy.random.RandomState(0)  # it gives the same numbers, and many at a time
        self._random.set_state({"bit_generator": "MT19937", "state": {"key": key, "pos": position}})

    def _draw_at_once(self, view: View) -> Iterator[RegionView]:
        """Yield what `victims` would return, without a draw in Python for each region."""
        if isinstance(self._random, random.Random):  # a subclass has made its own
            yield from self.victims(view, 0)
        elif regions := queue(view, _as_listed):
            draws = self._random.random(len(regions))
            for _ in range(min(len(regions), _FEW)):
                index = int(draws.argmin())
                draws[index] = 1.0  # more than any draw
                yield regions[index]
            yield from (regions[index] for index in draws.argsort(kind="stable")[:-_FEW])

    @shortcut(_draw_at_once)
    def victims(self, view: View, nbytes: int) -> list[RegionView]:
        return sorted(view.evictable(), key=lambda region: self._random.random())
