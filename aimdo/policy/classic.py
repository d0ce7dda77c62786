"""The textbook cache policies. Each admits every miss, and differs only in who goes.

They are yardsticks. An eviction waits for the device, and a miss is copied only when it is needed, so with
these policies nothing overlaps.
"""

from __future__ import annotations

import random

from aimdo.policy.base import Policy
from aimdo.policy.view import RegionView, View


class LRU(Policy):
    """The least recently used goes. In a loop that does not fit, that is always the next one needed."""

    name = "lru"

    def victims(self, view: View, nbytes: int) -> list[RegionView]:
        return sorted(view.evictable(), key=lambda region: region.last_used)


class MRU(Policy):
    """The most recently used goes. In a loop it is the last one needed, so the hit ratio is near the best."""

    name = "mru"

    def victims(self, view: View, nbytes: int) -> list[RegionView]:
        return sorted(view.evictable(), key=lambda region: -region.last_used)


class LFU(Policy):
    """The least often used goes; among equals, the least recently. Counts outlast eviction, and never age."""

    name = "lfu"

    def victims(self, view: View, nbytes: int) -> list[RegionView]:
        return sorted(view.evictable(), key=lambda region: (region.uses, region.last_used))


class Random(Policy):
    """Any may go. It has no worst case, and a seed makes it repeatable."""

    name = "random"

    def __init__(self, seed: int = 0) -> None:
        self._random = random.Random(seed)

    def victims(self, view: View, nbytes: int) -> list[RegionView]:
        return sorted(view.evictable(), key=lambda region: self._random.random())
