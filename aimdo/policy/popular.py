"""For a model whose steps use different weights, as a mixture of experts does: keep the pages that are used most.

Every few steps the regions' uses are added to scores that fade. The best pages that fit are *wanted*. A miss
on those is admitted, and any other is streamed, which costs far less than an exchange of pages. For the same
reason a resident region has a head start.
"""

from __future__ import annotations

from collections import defaultdict

from aimdo.policy.view import ModelView, Page, RegionView
from aimdo.sizes import touched

_WINDOW = 8  # steps
_FADE = 0.93  # in each window
_HEAD_START, _HEAD_START_SHARE = 2.0, 0.25  # in uses, and of the score
_IRREGULAR = 0.1  # the share of the bytes that some steps of a window use, and others do not


def _pages(region: RegionView, page_size: int) -> range:
    return touched(region.offset, region.offset + region.nbytes, page_size)


class Popularity:
    """It knows regions by their offsets, so that it keeps no view alive."""

    def __init__(self) -> None:
        self.is_irregular = False
        self._steps = 0
        self._uses: dict[int, int] = {}
        self._scores: dict[int, float] = {}
        self._worth: dict[int, float] = {}  # by page
        self._wanted: set[int] = set()
        self._has_room = False

    def step(self, model: ModelView) -> bool:
        """Count a step. Return whether it is time to `choose`."""
        self._steps += 1
        if self._steps % _WINDOW != 1:
            return False
        regions, before = model.regions, self._uses
        self._uses = {region.offset: region.uses for region in regions}
        recent = [(region, max(region.uses - before.get(region.offset, 0), 0)) for region in regions]
        if self._steps > 1 and not self.is_irregular:
            sometimes = sum(region.nbytes for region, uses in recent if 0 < uses < _WINDOW - 1)
            always = sum(region.nbytes for region, uses in recent if uses >= _WINDOW - 1)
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
        self._worth, self._wanted, self._has_room = dict(worth), set(), True
        for pages in sorted(spans, key=lambda pages: -sum(map(worth.__getitem__, pages)) / len(pages)):
            if (len(self._wanted) + sum(page not in self._wanted for page in pages)) * size <= capacity:
                self._wanted.update(pages)
            else:
                self._has_room = False

    def wants(self, region: RegionView) -> bool:
        return self._has_room or self._wanted.issuperset(_pages(region, region.model.page_size))

    def unwanted_bytes(self, model: ModelView) -> int:
        return sum(page.index not in self._wanted for page in model.evictable_pages()) * model.page_size

    def victims(self, model: ModelView) -> list[Page]:
        wanted, worth = self._wanted, self._worth
        return sorted(model.evictable_pages(), key=lambda page: (page.index in wanted, worth.get(page.index, 0.0)))


def _differ(recent: list[tuple[RegionView, int]]) -> bool:
    """If all that are used have the same count, steps were skipped or cut short, and nothing more."""
    return len({uses for _, uses in recent if uses}) > 2
