"""Belady's rule with bypass: a bound on the hit ratio, for simulations only.

The region whose next use is furthest away goes (Belady, "A study of replacement algorithms for a
virtual-storage computer", 1966). If that is the miss itself, it is streamed instead. No policy has more hits
when all weights are the same whole number of pages. With mixed sizes the best choice is NP-hard, and this is
only a good one. It is no bound on *time*: a policy with fewer hits can hide more of its copies.
"""

from itertools import takewhile

from aimdo.policy.base import Policy
from aimdo.policy.indexed import add_up, next_use_at, queue, sorted_by
from aimdo.policy.view import RegionView, View


def _furthest_first(region: RegionView) -> float:
    return -next_use_at(region)


class Belady(Policy):
    name = "belady"
    needs_future = True
    victims = sorted_by(_furthest_first)

    def admit(self, view: View, region: RegionView) -> bool:
        lacking, needed_in = region.absent_bytes - view.room, region.next_use
        if lacking <= 0:
            return True
        later = takewhile(lambda other: other.next_use > needed_in, queue(view, _furthest_first))
        return lacking <= add_up((other.nbytes for other in later), enough=lacking)
