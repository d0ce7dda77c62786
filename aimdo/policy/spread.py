"""The watermark rule with two changes.

Weights are laid out so that every prefix of the VBAR is spread evenly over the step. Whatever the watermark
cuts off is then spread evenly too, and is copied while the layers in between compute. Ranking weight `i` by
the fractional part of `i` times the golden ratio does this for all prefixes at once.

Residency grows back when room returns: before each step, the watermark rises as far as room allows.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

from aimdo.policy.indexed import add_up, evictable_models
from aimdo.policy.view import ModelView, RegionView, View, WeightInfo
from aimdo.policy.watermark import WatermarkPolicy, holes_below

_GOLDEN = (5**0.5 - 1) / 2


class SpreadPolicy(WatermarkPolicy):
    name = "spread"

    def layout(self, weights: Sequence[WeightInfo]) -> list[WeightInfo]:
        return [weights[i] for i in sorted(range(len(weights)), key=lambda i: i * _GOLDEN % 1)]

    def regrow(self, view: View, model: ModelView) -> int:
        absent = model.absent_bytes(0, model.extent)
        room = self._room_for(view, model, enough=absent)
        if absent <= room + view.staging_bytes:
            return model.size  # with nothing left to stream, the ring's memory can hold weights
        stops = range(model.page_size, model.extent + 1, model.page_size)
        stop = bisect_right(stops, room, key=lambda stop: model.absent_bytes(0, stop)) * model.page_size
        fits_without_tables = model.absent_bytes(0, model.needed) <= room + view.staging_bytes
        return max(stop, model.needed) if fits_without_tables else stop

    def room_wanted(self, view: View, region: RegionView) -> int:
        """Count the request once. The plain rule counts it twice, which would undo each regrowth."""
        return holes_below(region)

    def _below(self, view: View, model: ModelView) -> Iterator[ModelView]:
        """Yield the models that give way to `model`."""
        return evictable_models(view, below=model)

    def _room_for(self, view: View, model: ModelView, enough: int) -> int:
        """Return the room that `model` can have. The count stops when it is `enough`."""
        room = view.room
        return room + add_up((lower.evictable_bytes for lower in self._below(view, model)), enough - room)
