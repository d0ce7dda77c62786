"""The watermark rule, the design of comfy-aimdo.

A model calls its layers in a loop, which is the worst case for LRU: each weight is evicted just before it
is needed. So keep a fixed part of the model and refuse the rest. The watermark is the border. Lack of room
pushes it down, lowest priority first, and only `prioritize` or `set_watermark` brings it back up.
"""

from collections.abc import Iterator

from aimdo.policy.base import Policy
from aimdo.policy.indexed import unswept_models
from aimdo.policy.view import ModelView, RegionView, View, Watermark
from aimdo.util.sizes import round_up


class WatermarkPolicy(Policy):
    name = "watermark"

    def victims(self, view: View, nbytes: int) -> Iterator[Watermark]:
        """Sweep: from the lowest model up, lower each watermark a page at a time, down to its limit."""
        for model in unswept_models(view):
            yield from sweep(model)

    def admit(self, view: View, region: RegionView) -> bool:
        """Admit every region. It is the sweep that refuses one, by taking the watermark below its end."""
        model, page_size = region.model, region.model.page_size
        start, end = region.offset - region.offset % page_size, region.offset + region.nbytes
        while not model.absent_bytes(start, start + page_size):
            start += page_size
        self._request = round_up(end, page_size) - start
        return True

    def room_wanted(self, view: View, region: RegionView) -> int:
        """Ask for the region from the first page that it lacked, and for all the holes below its end."""
        return self._request + holes_below(region)

    def regrow(self, view: View, model: ModelView) -> int:
        return model.watermark


def sweep(model: ModelView) -> Iterator[Watermark]:
    while model.watermark > model.limit:
        top = min(model.watermark, model.extent)
        yield Watermark(model, max(top - model.page_size, model.limit))


def holes_below(region: RegionView) -> int:
    """Return the absent bytes below both the region's end and the watermark. They have first claim on room."""
    return region.model.absent_bytes(0, min(region.offset + region.nbytes, region.model.watermark))
