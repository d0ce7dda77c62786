"""An index of a page table's pinned and evictable regions and pages, so that a miss need not look at them all.

A change only marks a region or a page as stale, and the index catches up when someone asks. A resident region
that is stale already has nothing more to mark, so hits and their unpins do no bookkeeping until then.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.core.page_table import PageTable, RegionState

T = TypeVar("T")


def _put(members: set[T], item: T, belongs: bool) -> bool:
    """Add or remove `item`. Return whether that changed anything."""
    if (item in members) == belongs:
        return False
    members.add(item) if belongs else members.remove(item)
    return True


class _Cover:
    """Some regions, and how many of them lie on each page."""

    def __init__(self) -> None:
        self.pages: dict[int, int] = {}
        self._regions: set[RegionState] = set()

    def put(self, region: RegionState, belongs: bool) -> Iterable[int]:
        """Add or remove a region. Return the pages whose count has changed."""
        if not _put(self._regions, region, belongs):
            return ()
        for page in region.pages:
            if count := self.pages.pop(page, 0) + (1 if belongs else -1):
                self.pages[page] = count
        return region.pages


class Occupancy:
    def __init__(self, table: PageTable, on_recount: Callable[[PageTable, set[RegionState]], None]) -> None:
        self.table, self._on_recount = table, on_recount
        self._held, self._pinned = _Cover(), _Cover()  # a region is held while it is resident or pinned
        self._regions: set[RegionState] = set()  # the evictable ones
        self._pages: set[int] = set()  # the same
        self._orphans: set[int] = set()  # the evictable pages that are under no held region

    def evictable_regions(self) -> set[RegionState]:
        self.refresh()
        return self._regions

    def is_evictable(self, region: RegionState) -> bool:
        if region.pins or region.pages.stop <= self.table.limit:
            return False
        return region.resident or region in self.evictable_regions()

    def evictable_bytes(self) -> int:
        self.refresh()
        return len(self._pages) * self.table.page_size

    def evictable_pages(self) -> Iterator[int]:
        """Yield them from the highest down, as they are at each step."""
        page = self.table.extent
        while (page := self.table.addresses.mapped.rfind(1, self.table.limit, page)) >= 0:
            self.refresh()
            if page in self._pages:
                yield page

    def count_pinned_pages(self) -> int:
        self.refresh()
        return len(self._pinned.pages)

    def evict(self, region: RegionState, cause: str) -> None:
        """Give up a region, and unmap those of its pages that no other region holds."""
        region.set_resident(False)
        self.refresh()
        for page in [page for page in region.pages if page in self._orphans]:
            self.table.unmap(page, cause)

    def refresh(self) -> None:
        table = self.table
        if table.stale_regions or table.stale_pages:
            with table.services.mutex, Uninterrupted():
                self._recount(table.stale_regions, table.stale_pages)
                table.stale_regions, table.stale_pages = set(), set()

    def _recount(self, regions: set[RegionState], pages: set[int]) -> None:
        table, orphans = self.table, self._orphans
        for region in regions:
            region.is_fast_hit = False
            pages.update(self._pinned.put(region, region.pins > 0))
            pages.update(self._held.put(region, region.resident or region.pins > 0))
        for page in pages:
            is_free = table.addresses.mapped[page] == 1 and page >= table.limit and page not in self._pinned.pages
            _put(self._pages, page, is_free)
            if _put(orphans, page, is_free and page not in self._held.pages):
                regions.update(table.regions_on(page))
        for region in regions:
            is_free = not (region.pins or region.is_split) and region.pages.stop > table.limit
            has_pages = region.resident or bool(orphans and not orphans.isdisjoint(region.pages))
            _put(self._regions, region, is_free and has_pages)
        if not table.closed:
            self._on_recount(table, regions)

    def check(self) -> None:
        """Check the table's invariants, and count everything again from nothing."""
        table, pinned = self.table, self.table.pinned_pages()
        table.addresses.check()
        assert table.watermark <= table.max_watermark, "the watermark is above its maximum"
        above = set(table.addresses.mapped_pages(table.watermark))
        assert above <= pinned, "an unpinned page is mapped above the watermark"
        for region in table.regions:
            assert region.pins >= 0, f"{region.name} has a negative count of pins"
            assert region.signature or not (region.pins or region.resident), f"{region.name} has no signature"
            assert not (region.signature and region.absent_bytes()), f"{region.name} has lost a page"
            assert not (region.resident and region.is_above_watermark()), f"{region.name} is above the watermark"

        self.refresh()
        pages = set(table.addresses.mapped_pages(table.limit)) - pinned
        orphans = pages - {page for region in table.regions if region.resident for page in region.pages}
        unpinned = [region for region in table.regions if not region.pins and region.pages.stop > table.limit]
        regions = {region for region in unpinned if region.resident or not orphans.isdisjoint(region.pages)}
        assert self._pinned.pages.keys() == pinned, "the count of pinned pages is wrong"
        assert (self._pages, self._orphans) == (pages, orphans), "the count of evictable pages is wrong"
        assert self._regions == regions, "the count of evictable regions is wrong"
        assert not any(region.is_fast_hit for region in table.regions), "a hit would go uncounted"
