"""Where a model's weights lie in its VBAR."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from aimdo.errors import DriverError
from aimdo.streaming.slices import cut
from aimdo.util.sizes import round_up
from aimdo.vbar import ALIGNMENT, VBAR

if TYPE_CHECKING:
    from aimdo.pager import Pager
    from aimdo.streaming.weight import Weight

_FEWEST_PAGES = 16
_ROOMY = 4  # times the size of the weights


class Layout:
    """It keeps no weight alive. A weight that comes later goes at the end, and one that goes leaves a hole."""

    def __init__(self, pager: Pager, name: str, order: Sequence[Weight], *, roomy: bool) -> None:
        """Reserve a VBAR for `order`, and for weights to come if it is `roomy`. They must be added."""
        self.is_tidy = True  # it has the policy's order, and no holes
        self._pager = pager
        self._spans: dict[object, range] = {}  # offsets, by the identity of a weight
        try:
            self.vbar = self._reserve(name, order, roomy)
        except DriverError as error:  # a driver may reserve a page for the self-test, and yet not a model
            pager._do_without_virtual_memory(str(error.__cause__ or error))
            self.vbar = self._reserve(name, order, roomy)

    @property
    def count(self) -> int:
        """Of its weights."""
        return len(self._spans)

    def is_in(self, order: Sequence[Weight]) -> bool:
        """Whether a new layout of `order` would be the same."""
        spans = [span for weight in order if (span := self._spans.get(weight.identity))]
        is_whole = self.is_tidy and len(spans) == len(order) == self.count and not self.vbar._closed
        return is_whole and all(first.start < second.start for first, second in pairwise(spans))

    def has_room_for(self, weight: Weight) -> bool:
        end = round_up(self.vbar._allocated, ALIGNMENT) + self._footprint(weight)
        return end <= self.vbar.size and not self.vbar._closed

    def add(self, weight: Weight) -> None:
        region = self.vbar.alloc(self._footprint(weight), weight.name)
        self._spans[weight.identity] = range(region._view.offset, region._view.offset + region.nbytes)
        weight.settle_in(weight, region)
        if weight.slices:
            cut(weight, weight.slices[0].stop)

    def hand_over(self, old: Weight, new: Weight) -> None:
        """They are the same size, and `old` has a region."""
        assert old.region is not None
        new.settle_in(new, old.region)
        old.region = None
        self._spans[new.identity] = self._spans.pop(old.identity)

    def vacate(self, identity: object) -> None:
        """A weight is gone. Unmap the pages that no other holds. The books are changing."""
        if span := self._spans.get(identity):
            self.is_tidy = False
            self.vbar._discard(span, "its neighbour was replaced or deleted")
            self._spans.pop(identity, None)

    def _reserve(self, name: str, order: Sequence[Weight], roomy: bool) -> VBAR:
        size = sum(round_up(self._footprint(weight), ALIGNMENT) for weight in order) or ALIGNMENT
        return self._pager.vbar(size * _ROOMY if roomy else size, name, self._page_size(size))

    def _footprint(self, weight: Weight) -> int:
        """A driver rounds an ordinary allocation up, unless it is small."""
        granularity = self._pager._backend.granularity
        is_exact = self._pager._has_virtual_memory or 2 * weight.nbytes <= granularity
        return weight.nbytes if is_exact else round_up(weight.nbytes, granularity)

    def _page_size(self, nbytes: int) -> int:
        """A small model gets smaller pages, so that it can be partly resident."""
        page_size, granularity = self._pager._settings.page_size, self._pager._backend.granularity
        while page_size * _FEWEST_PAGES > nbytes and page_size % (2 * granularity) == 0:
            page_size //= 2
        return page_size
