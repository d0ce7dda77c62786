"""Weights that are used a slice at a time, such as all of a layer's experts in one parameter.

When a model first uses one of the equal slices of a weight, the weight's region is cut into one for each.
Nothing moves, so the whole can still be used: that faults them all.
"""

from __future__ import annotations

from collections.abc import Sequence

from aimdo.region import Region
from aimdo.streaming.plan import Use
from aimdo.streaming.weight import Place, Weight
from aimdo.util.interrupts import Uninterrupted
from aimdo.util.sizes import touched

MOST_SLICES = 1024
_SMALLEST_SLICE = 1024


class Pins:
    """The pinned regions of some slices. To a user of the weight it looks like the one region of the whole."""

    def __init__(self, address: int, regions: list[Region]) -> None:
        self.address, self.regions = address, regions

    def unpin(self) -> None:
        while self.regions:
            self.regions.pop().unpin()


def slices_under(use: Use) -> Sequence[Place]:
    slices = use.weight.slices
    under = touched(use.start, use.stop, slices[0].stop)
    return slices[under.start : under.stop]


def cut_if_sliced(use: Use) -> None:
    weight, start, stop = use
    size = stop - start
    if weight.slices or size < _SMALLEST_SLICE or start % size or weight.stop % size:
        return
    if 1 < weight.stop // size <= MOST_SLICES:
        with weight.model.streamer.lock:
            weight.model.place(weight)
            if weight.region and not weight.region._pins:
                cut(weight, size)


def cut(weight: Weight, size: int) -> None:
    assert weight.region is not None
    if not weight.region._vbar._addresses.is_virtual:  # the slices would not lie side by side
        weight.slices = []
        return
    with Uninterrupted():
        slices = [Place(start, start + size) for start in range(0, weight.stop, size)]
        regions = weight.region._vbar._split(weight.region, [weight.skew + each.start for each in slices[1:]])
        for each, region in zip(slices, regions, strict=True):
            weight.settle_in(each, region)
            each.signature, each.version = weight.signature, weight.version
        weight.slices, weight.region, weight.signature = slices, None, None
