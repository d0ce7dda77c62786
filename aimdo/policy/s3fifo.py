"""S3-FIFO, which resists scans (Yang et al., "FIFO queues are all you need for cache eviction", 2023).

A new region enters a *small* queue, which holds a tenth of the bytes. If it is used again before it reaches
the end, it moves to the *main* queue. If not it is evicted, and only its name is kept, as a *ghost*. A miss
on a ghost goes straight to the main queue. There, a region goes round again for each use, up to three.

So a model that is called once passes through the small queue, and leaves the others in place. The algorithm
knows nothing of pins: here a pinned region keeps its place, and is passed over.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator

from aimdo.policy.base import Policy
from aimdo.policy.view import ModelView, RegionView, View

_SMALL_SHARE = 0.1
_MOST_CREDIT = 3


class _Queue(OrderedDict[RegionView, int]):
    """Regions, oldest first, each with its credit."""

    nbytes = 0

    def push(self, region: RegionView, credit: int = 0) -> None:
        self[region] = credit
        self.nbytes += region.nbytes

    def take(self, region: RegionView) -> int:
        self.nbytes -= region.nbytes
        return self.pop(region)


class S3FIFO(Policy):
    name = "s3fifo"

    def __init__(self) -> None:
        self._small, self._main, self._ghosts = _Queue(), _Queue(), _Queue()
        self._models: list[ModelView] = []

    def on_step(self, view: View, model: ModelView) -> None:
        if not all(each.is_open for each in self._models):
            for queue in self._small, self._main, self._ghosts:
                for region in [region for region in queue if not region.is_open]:
                    queue.take(region)
        self._models = view.models

    def on_use(self, view: View, region: RegionView) -> None:
        for queue in self._small, self._main:
            if region in queue:
                queue[region] = min(queue[region] + 1, _MOST_CREDIT)
                return
        if region in self._ghosts:
            self._ghosts.take(region)
            self._main.push(region)
        else:
            self._small.push(region)

    def victims(self, view: View, nbytes: int) -> Iterator[RegionView]:
        small, main = self._small, self._main
        while True:
            is_over = small.nbytes > _SMALL_SHARE * (small.nbytes + main.nbytes)
            queues = (small, main) if is_over else (main, small)
            region = next((each for queue in queues for each in queue if each.evictable), None)
            if region is None:
                break
            queue = small if region in small else main
            if credit := queue.take(region):
                main.push(region, credit - 1 if queue is main else 0)
                continue
            if queue is small:
                self._ghosts.push(region)
                while self._ghosts.nbytes > small.nbytes + main.nbytes:
                    self._ghosts.take(next(iter(self._ghosts)))
            yield region
        yield from view.evictable()  # those from before this policy, and those that it let go which share a page
