"""For a model whose steps use different weights, as a mixture of experts does: keep the pages that are used most.

Every few steps the regions' uses are added to scores that fade. The best pages that fit are *wanted*. A miss
on those is admitted, and any other is streamed, which costs far less than an exchange of pages. For the same
reason a resident region has a head start.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import takewhile

from aimdo.policy.indexed import add_up, count_regions, faults_so_far, pages_by
from aimdo.policy.view import ModelView, Page, RegionView, View
from aimdo.util.sizes import touched

_WINDOW = 8  # steps
_SPARSEST = 8  # regions for each fault in a window. It lasts longer if it must, for it costs a look at each
_FADE = 0.93  # in each window
_HEAD_START, _HEAD_START_SHARE = 2.0, 0.25  # in uses, and of the score
_IRREGULAR = 0.1  # the share of the bytes that some steps of a window use, and others do not


def _pages(region: RegionView, page_size: int) -> range:
    return touched(region.offset, region.offset + region.nbytes, page_size)


class HotPages:
    """It knows regions by their offsets, so that it keeps no view alive."""

    def __init__(self) -> None:
        self.is_irregular = False
        self._steps = 0
        self._window_from = self._faults_before = 0  # the counts of steps and faults when the window began
        self._uses: dict[int, int] = {}
        self._scores: dict[int, float] = {}
        self._worth: Callable[[int], tuple[bool, float]] = lambda page: (False, 0.0)
        self._wanted: set[int] = set()
        self._has_room = False

    def step(self, view: View, model: ModelView) -> bool:
        """Count a step. Return whether it is time to `choose`."""
        self._steps += 1
        steps, faults = self._steps - self._window_from, faults_so_far(view) - self._faults_before
        if self._steps > 1 and (steps < _WINDOW or faults < count_regions(model) // _SPARSEST):
            return False
        self._window_from, self._faults_before = self._steps, faults_so_far(view)
        regions, before = model.regions, self._uses
        self._uses = {region.offset: region.uses for region in regions}
        recent = [(region, max(region.uses - before.get(region.offset, 0), 0)) for region in regions]
        if self._steps > 1 and not self.is_irregular:
            sometimes = sum(region.nbytes for region, uses in recent if 0 < uses < steps - 1)
            always = sum(region.nbytes for region, uses in recent if uses >= steps - 1)
            self.is_irregular = sometimes > _IRREGULAR * (sometimes + always) and _differ(recent)
        if self.is_irregular:
            self._scores = {r.offset: _FADE * self._scores.get(r.offset, 0.0) + uses for r, uses in recent}
        return self.is_irregular

    def choose(self, model: ModelView, capacity: int) -> None:
        size, worth = model.page_size, defaultdict[int, float](float)
        spans = []
        for region in model.regions:
            score, start, stop = self._scores[region.offset], region.offset, region.offset + region.nbytes
            if score:
                score += (_HEAD_START + _HEAD_START_SHARE * score) * region.resident
                spans.append(_pages(region, size))
                for page in spans[-1]:
                    worth[page] += score * (min(stop, (page + 1) * size) - max(start, page * size))
        wanted = self._wanted = set()
        self._worth, self._has_room = lambda page: (page in wanted, worth.get(page, 0.0)), True
        for pages in sorted(spans, key=lambda pages: -sum(map(worth.__getitem__, pages)) / len(pages)):
            if (len(self._wanted) + sum(page not in self._wanted for page in pages)) * size <= capacity:
                self._wanted.update(pages)
            else:
                self._has_room = False

    def wants(self, region: RegionView) -> bool:
        return self._has_room or self._wanted.issuperset(_pages(region, region.model.page_size))

    def unwanted_bytes(self, model: ModelView, enough: int) -> int:
        if enough <= 0:
            return 0
        unwanted = takewhile(lambda page: page.index not in self._wanted, self.victims(model))
        return add_up((model.page_size for _ in unwanted), enough)

    def victims(self, model: ModelView) -> Iterator[Page]:
        return pages_by(model, self._worth)


def _differ(recent: list[tuple[RegionView, int]]) -> bool:
    """Whether the counts vary. If they do not, steps were only skipped or cut short."""
    return len({uses for _, uses in recent if uses}) > 2
