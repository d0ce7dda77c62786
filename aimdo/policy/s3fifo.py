"""S3-FIFO, which resists scans (Yang et al., "FIFO queues are all you need for cache eviction", 2023).

A new region enters a *small* queue, which holds a tenth of the bytes. If it is used again before it reaches
the end, it moves to the *main* queue. If not it is evicted, and only its name is kept, as a *ghost*. A miss
on a ghost goes straight to the main queue. There, a region goes round again for each use, up to three.

So a model that is called once passes through the small queue, and leaves the others in place. The algorithm
knows nothing of pins: here a pinned region keeps its place, and is passed over.
"""

from collections import OrderedDict
from collections.abc import Iterator

from aimdo.policy.base import Policy
from aimdo.policy.indexed import membership, note_new_key, queue
from aimdo.policy.view import ModelView, RegionView, View

_SMALL_SHARE = 0.1
_MOST_CREDIT = 3


class _Fifo:
    """Regions, oldest first, each with its credit. As a key for sorting, it gives a region's place in the line."""

    def __init__(self) -> None:
        self.credits: OrderedDict[RegionView, int] = OrderedDict()
        self.nbytes = 0
        self._places: dict[RegionView, int] = {}
        self._pushes = 0

    def __call__(self, region: RegionView) -> int | None:
        return self._places.get(region)

    def push(self, region: RegionView, credit: int = 0) -> None:
        note_new_key(region)
        self.credits[region] = credit
        self.nbytes += region.nbytes
        self._places[region] = self._pushes = self._pushes + 1

    def take(self, region: RegionView) -> int:
        note_new_key(region)
        self.nbytes -= region.nbytes
        self._places.pop(region, None)
        return self.credits.pop(region)


class S3FIFO(Policy):
    name = "s3fifo"

    def __init__(self) -> None:
        self._small, self._main, self._ghosts = _Fifo(), _Fifo(), _Fifo()
        self._models: list[ModelView] = []
        self._membership: object = None

    def on_step(self, view: View, model: ModelView) -> None:
        if self._membership is membership(view):
            return
        if not all(each.is_open for each in self._models):
            for fifo in self._small, self._main, self._ghosts:
                for region in [region for region in fifo.credits if not region.is_open]:
                    fifo.take(region)
        self._models, self._membership = view.models, membership(view)

    def on_use(self, view: View, region: RegionView) -> None:
        for fifo in self._small, self._main:
            if region in fifo.credits:
                fifo.credits[region] = min(fifo.credits[region] + 1, _MOST_CREDIT)
                return
        if region in self._ghosts.credits:
            self._ghosts.take(region)
            self._main.push(region)
        else:
            self._small.push(region)

    def victims(self, view: View, nbytes: int) -> Iterator[RegionView]:
        small, main = self._small, self._main
        while True:
            is_over = small.nbytes > _SMALL_SHARE * (small.nbytes + main.nbytes)
            fifos = (small, main) if is_over else (main, small)
            region = next((each for fifo in fifos for each in queue(view, fifo) if each.is_open), None)
            if region is None:
                break
            fifo = small if region in small.credits else main
            if credit := fifo.take(region):
                main.push(region, credit - 1 if fifo is main else 0)
                continue
            if fifo is small:
                self._ghosts.push(region)
                while self._ghosts.nbytes > small.nbytes + main.nbytes:
                    self._ghosts.take(next(iter(self._ghosts.credits)))
            yield region
        yield from view.evictable()  # those from before this policy, and those that it let go which share a page
