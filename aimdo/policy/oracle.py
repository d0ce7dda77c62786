"""A policy that knows the future, and minds the time: for simulations only.

Belady's rule has few misses, but it exchanges pages at most of them, and each exchange costs the host as much as
several streamed uses. So this one admits a region only if it will be used that much more often than its victim.
Other misses are copied ahead into the ring. At the start of a step it fills idle memory with experts, so a
warm-up leaves it as full as the floor assumes. It shows what prediction can gain, and is no bound.
"""

import math
from collections.abc import Iterator, Sequence

from aimdo.policy.base import Policy
from aimdo.policy.indexed import next_uses_at, queue, sorted_by
from aimdo.policy.spread import SpreadPolicy
from aimdo.policy.view import ModelView, RegionView, View, WeightInfo

_USES = 12  # a region is judged by how soon it will have had this many


def _rarest_first(region: RegionView) -> tuple[int, float]:
    coming = next_uses_at(region, _USES)
    return len(coming), -coming[-1] if coming else 0


class Oracle(Policy):
    name = "oracle"
    needs_future = small_pages = True
    victims = sorted_by(_rarest_first)

    def __init__(self, depth: int = 8) -> None:
        self.depth, self._is_new_step = depth, False

    def on_step(self, view: View, model: ModelView) -> None:
        self._is_new_step = True

    def layout(self, weights: Sequence[WeightInfo]) -> list[WeightInfo]:
        return SpreadPolicy().layout(weights)

    def prefetch(self, view: View, region: RegionView) -> Iterator[RegionView]:
        yield from view.upcoming(self.depth)
        is_first, self._is_new_step = self._is_new_step, False
        if is_first and (room := view.room) > 0:
            absent = [each for each in region.model.regions if each.expert is not None and not each.resident]
            wanted = [each for each in absent if next_uses_at(each, 1)]
            for each in sorted(wanted, key=_rarest_first, reverse=True):
                if (room := room - each.nbytes) < 0:
                    break
                yield each

    def admit(self, view: View, region: RegionView) -> bool:
        if region.absent_bytes <= view.room:
            return True
        if not (regions := queue(view, _rarest_first)):
            return False
        lead = math.ceil(region.admit_seconds / max(region.stream_seconds, 1e-9)) + 1
        count = len(rival := next_uses_at(regions[0], _USES))
        wanted = math.ceil(count * max(region.nbytes / regions[0].nbytes, 1)) + lead
        own = next_uses_at(region, wanted)
        return len(own) == wanted and (count < _USES or own[-1] < rival[-1]) and super().admit(view, region)
