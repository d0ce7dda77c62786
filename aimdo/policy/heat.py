"""For a model whose steps use different weights, as a mixture of experts does: keep the regions that are hottest.

A use gives a region one unit of *heat*, which fades with each step. So heat counts both recency and frequency, as
in LRFU (Lee et al., IEEE Transactions on Computers, 2001). The coldest region goes first. An exchange of pages
costs the host far more than streaming a weight does, so a miss is admitted only if it is hotter than its victims
by a head start. On real routing that misses about as often as LRU, with far fewer exchanges.

Weighing a miss costs the host time too. A use adds one unit at most, so a region that lacks five is *put off*: the
pager refuses its next five misses without asking.
"""

import math
from collections.abc import Iterable
from itertools import islice, takewhile

from aimdo.policy.indexed import count_regions, faults_so_far, is_gathered, put_off, queue, was_put_off, would_free
from aimdo.policy.view import ModelView, RegionView, View
from aimdo.util.sizes import MiB

_FADE = 0.03  # heat falls by a factor of exp(-_FADE) in each step
# The head start of a resident region, in uses. It grows with its heat, from the first of these to the second.
_HEAD_START = 0.25, 1.5
_GATHERED_START = 4.0, 8.0  # if kernels gather the misses, an exchange takes as long as about seven of those
# To weigh a miss takes the host as long as the link needs for these bytes. Smaller regions are weighed less often.
_WEIGHING_BYTES, _MOST_PATIENCE = 6 * MiB, 4
_MOST_VICTIMS = 256  # for one miss

_WINDOW = 8  # steps
_SPARSEST = 8  # regions for each fault in a window. It lasts longer if it must, for it costs a look at each
_IRREGULAR = 0.1  # the share of the bytes that some steps of a window use, and others do not


class Heat:
    """The heat of one model's regions. It knows them by their offsets, so that it keeps no view alive."""

    def __init__(self, model: ModelView) -> None:
        self._steps = 0
        self._coldest = 0.0  # the least heat that was seen in this step. Most misses are refused by that alone
        # The logarithm of each one's heat at step 0, which fading leaves as it is. Then its uses, at that step.
        self._known: dict[int, tuple[float, int, int]] = {}
        self._model = id(model)
        self._key = self._level  # the pager keeps its queue for as long as this object lives
        for region in model.regions:
            self._level(region)

    def next_step(self) -> None:
        self._steps, self._coldest = self._steps + 1, 0.0

    def _level(self, region: RegionView) -> float | None:
        """Bring a region's entry up to date. Uses since the last look are taken to be spread over that time."""
        if id(region.model) != self._model:
            return None
        level, counted, at = self._known.get(region.offset) or (-math.inf, 0, self._steps)
        if (new := region.uses - counted) > 0:
            is_late = region.resident or was_put_off(region, counted + 1)  # other misses are seen at once
            span = max(self._steps - at, 1) if is_late and new > 1 else 1
            mean = math.expm1(-_FADE * span) / math.expm1(-_FADE) / span
            level = math.log(new * mean + math.exp(level - _FADE * self._steps)) + _FADE * self._steps
            self._known[region.offset] = level, region.uses, self._steps
        return level

    def _heat(self, region: RegionView) -> float:
        return math.exp((self._level(region) or 0.0) - _FADE * self._steps)

    def victims(self, view: View) -> Iterable[RegionView]:
        """Yield the coldest region, again and again."""
        while regions := queue(view, self._key):
            yield regions[0]

    def displaces(self, view: View, region: RegionView, nbytes: int) -> bool:
        """Count a miss. Return whether evicting only regions colder by the head start would free `nbytes`."""
        heat, (least, most) = self._heat(region), _GATHERED_START if is_gathered(region.model) else _HEAD_START
        if nbytes <= 0:
            return True
        limit = max(heat - most, (heat - least) / 2)
        if limit > self._coldest and (regions := queue(view, self._key)):
            self._coldest = self._heat(regions[0])
        if limit <= self._coldest:
            if not is_gathered(region.model):  # gathered misses are weighed seldom as it is
                patience = min(max(_WEIGHING_BYTES / region.nbytes, 1), _MOST_PATIENCE)
                put_off(region, int(patience * (min(self._coldest + most, 2 * self._coldest + least) - heat)))
            return False
        colder = takewhile(lambda other: self._heat(other) < limit, queue(view, self._key))
        return would_free(islice(colder, _MOST_VICTIMS + nbytes // region.model.page_size), nbytes)


class Irregularity:
    """Finds out from the counts of uses whether a model's steps differ, where no router has been seen."""

    def __init__(self) -> None:
        self._steps = 0
        self._window_from = self._faults_before = 0  # the counts of steps and faults when the window began
        self._uses: dict[int, int] = {}

    def step(self, view: View, model: ModelView) -> bool:
        """Count a step. Return whether the window that ends with it shows the model to be irregular."""
        self._steps += 1
        steps, faults = self._steps - self._window_from, faults_so_far(view) - self._faults_before
        if self._steps > 1 and (steps < _WINDOW or faults < count_regions(model) // _SPARSEST):
            return False
        self._window_from, self._faults_before = self._steps, faults_so_far(view)
        regions, before = model.regions, self._uses
        self._uses = {region.offset: region.uses for region in regions}
        recent = [(region.nbytes, max(region.uses - before.get(region.offset, 0), 0)) for region in regions]
        sometimes = sum(nbytes for nbytes, uses in recent if 0 < uses < steps - 1)
        always = sum(nbytes for nbytes, uses in recent if uses >= steps - 1)
        counts_vary = len({uses for _, uses in recent if uses}) > 2  # or steps were only skipped or cut short
        return self._steps > 1 and sometimes > _IRREGULAR * (sometimes + always) and counts_vary
