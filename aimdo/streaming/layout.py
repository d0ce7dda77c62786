"""Where a model's weights lie in its page table."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median_low

from aimdo.core.page_table import ALIGNMENT, PageTable
from aimdo.device import Device
from aimdo.errors import DriverError
from aimdo.streaming.slices import cut
from aimdo.streaming.weight import Weight
from aimdo.util.sizes import round_up

_FEWEST_PAGES = 16
_SPARE_ROOM = 4  # times the size of the weights


class Layout:
    """It keeps no weight alive. A weight that comes later goes at the end, and one that goes leaves a hole."""

    def __init__(
        self,
        device: Device,
        owner: object,
        name: str,
        order: Sequence[Weight],
        *,
        with_spare_room: bool,
        is_fine: bool,
    ) -> None:
        """Reserve addresses for `order`, whose weights must then be added. Spare room is for later ones.

        A layout that `is_fine` has pages of at most half its median region, so that experts come and go singly.
        Its stacks begin on a page, or each resident expert would hold one more.
        """
        self.is_fine = is_fine
        self.is_tidy = True  # it has the policy's order, and no holes
        self._device = device
        self._spans: dict[object, range] = {}  # offsets, by the identity of a weight
        with device.lock.changing():
            try:
                self.table = self._open_table(name, order, with_spare_room)
            except DriverError as error:  # a driver may reserve a page for the self-test, and yet not a model
                device.do_without_virtual_memory(str(error.__cause__ or error))
                self.table = self._open_table(name, order, with_spare_room)
            self.table.is_managed = True
            self.table.belong_to(owner)

    @property
    def needed(self) -> int:
        """The end of the last page with a weight on it that is no table."""
        return self.table.needed * self.table.page_size

    def count_weights(self) -> int:
        return len(self._spans)

    def is_in(self, order: Sequence[Weight]) -> bool:
        """Whether a new layout of `order` would be the same."""
        spans = [span for weight in order if (span := self._spans.get(weight.identity))]
        is_whole = self.is_tidy and len(spans) == len(order) == len(self._spans) and not self.table.closed
        return is_whole and all(first.start < second.start for first, second in pairwise(spans))

    def has_room_for(self, weight: Weight) -> bool:
        end = round_up(self.table.allocated, ALIGNMENT) + self._footprint(weight)
        return end <= self.table.size and not self.table.closed

    def add(self, weight: Weight) -> None:
        nbytes = self._footprint(weight)
        with self._device.lock.changing():
            self.table.check_open()
            alignment = self.table.page_size if self.is_fine and weight.slices else ALIGNMENT
            region = self.table.alloc(nbytes, weight.name, alignment, is_needed=not weight.is_table)
            region.streams = set()  # the streamer reports them
            region.is_compressed = weight.encoding.is_compressed
            self.table.has_compressed |= region.is_compressed
        self._spans[weight.identity] = range(region.offset, region.offset + region.nbytes)
        weight.assign(weight, region)
        if weight.slices:
            cut(weight, weight.slices[0].stop)

    def cut_off(self, weights: Sequence[Weight]) -> None:
        """Take the regions of the last weights away, so that these can be added again. The pages stay mapped."""
        start = self._spans[weights[0].identity].start
        with self._device.lock.changing():
            self.table.truncate(start)
            self._spans = {identity: span for identity, span in self._spans.items() if span.start < start}
        for weight in weights:
            weight.leave_regions()

    def inherit_bounds(self, old: PageTable) -> None:
        """Take over the limit and the highest watermark of the table that this one replaces."""
        table = self.table
        with self._device.lock.changing():
            table.set_limit(table.pages_for(old.limit * old.page_size))
            if old.max_watermark < len(old.addresses.mapped):
                table.fix_watermark(table.pages_for(old.max_watermark * old.page_size), cause="")

    def inherit_causes(self, old: PageTable) -> None:
        """Take over the reasons for which weights were evicted, so that `Pager.why` can give them."""
        causes = {region.name: region.evicted_because for region in old.regions}
        for region in self.table.regions:
            region.evicted_because = causes.get(region.name, "")

    def hand_over(self, old: Weight, new: Weight) -> None:
        """Give the region of `old` to `new`, which has the same size."""
        assert old.region is not None
        new.assign(new, old.region)
        old.region = None
        self._spans[new.identity] = self._spans.pop(old.identity)

    def vacate(self, identity: object) -> None:
        """Unmap the pages that only a weight that is gone has held. The caller is within a change."""
        if span := self._spans.get(identity):
            self.is_tidy = False
            self.table.discard(span, cause="its neighbour was replaced or deleted")
            self._spans.pop(identity, None)

    def _open_table(self, name: str, order: Sequence[Weight], with_spare_room: bool) -> PageTable:
        size = sum(round_up(self._footprint(weight, plain=True), ALIGNMENT) for weight in order) or ALIGNMENT
        page_size = self._page_size(min(size // _FEWEST_PAGES, _usual_size(order) if self.is_fine else size))
        size += page_size * sum(self.is_fine and bool(weight.slices) for weight in order)
        return self._device.open_table(size * (_SPARE_ROOM if with_spare_room else 1), name, page_size)

    def _footprint(self, weight: Weight, *, plain: bool = False) -> int:
        """Return the size of a weight's region. A driver rounds an ordinary allocation up, unless it is small."""
        encoding = weight.encoding.uncompressed if plain else weight.encoding
        nbytes, granularity = encoding.region_bytes, self._device.backend.granularity
        is_exact = self._device.has_virtual_memory or 2 * nbytes <= granularity
        return nbytes if is_exact else round_up(nbytes, granularity)

    def _page_size(self, most: int) -> int:
        """Choose smaller pages for a small model, so that it can be partly resident, and for small experts."""
        page_size, granularity = self._device.settings.page_size, self._device.backend.granularity
        while page_size > most and page_size % (2 * granularity) == 0:
            page_size //= 2
        return page_size


def _usual_size(weights: Sequence[Weight]) -> int:
    """Return half the median size of their regions. Two neighbours can then share only a small part."""
    sizes = [weight.encoding.region_bytes // len(weight.places) for weight in weights for _ in weight.places]
    return median_low(sizes or [0]) // 2
