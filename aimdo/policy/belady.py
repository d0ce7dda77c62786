"""Belady's rule with bypass: a bound on the hit ratio, for simulations only.

The region whose next use is furthest away goes (Belady, "A study of replacement algorithms for a
virtual-storage computer", 1966). If that is the miss itself, it is streamed instead. No policy has more hits
when all weights are the same whole number of pages. With mixed sizes the best choice is NP-hard, and this is
only a good one. It is no bound on *time*: a policy with fewer hits can hide more of its copies.
"""

from __future__ import annotations

from aimdo.policy.base import Policy
from aimdo.policy.view import RegionView, View


class Belady(Policy):
    name = "belady"
    needs_future = True

    def victims(self, view: View, nbytes: int) -> list[RegionView]:
        return sorted(view.evictable(), key=lambda region: -region.next_use)

    def admit(self, view: View, region: RegionView) -> bool:
        lacking, needed_in = region.absent_bytes - view.room, region.next_use
        for other in view.evictable() if lacking > 0 else ():
            if other.next_use > needed_in:
                lacking -= other.nbytes
                if lacking <= 0:
                    break
        return lacking <= 0
