"""Which regions and pages of a VBAR are held, pinned and evictable, so that a miss need not look at them all.

A change only marks a region or a page as *stale*. The counts catch up when someone asks. A resident region that
is stale already has nothing more to report, so hits and their unpins do no bookkeeping until the next question.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from aimdo.core.queues import Queue
from aimdo.util.interrupts import Uninterrupted

if TYPE_CHECKING:
    from aimdo.region import Region
    from aimdo.vbar import VBAR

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
        self._regions: set[Region] = set()

    def put(self, region: Region, belongs: bool) -> Iterable[int]:
        """Return the pages whose count has changed."""
        if not _put(self._regions, region, belongs):
            return ()
        for page in region._pages:
            if count := self.pages.pop(page, 0) + (1 if belongs else -1):
                self.pages[page] = count
        return region._pages


class Occupancy:
    """The caller of a `note` method holds the pager's lock."""

    def __init__(self, vbar: VBAR) -> None:
        self._vbar: VBAR = weakref.proxy(vbar)  # so that an empty one needs no collection
        self._stale_regions: set[Region] = set()
        self._stale_pages: set[int] = set()
        self._news: set[Region] = set()
        self._held, self._pinned = _Cover(), _Cover()  # a region is held while it is resident or pinned
        self._regions: set[Region] = set()  # the evictable ones
        self._pages: set[int] = set()  # the same
        self._orphans: set[int] = set()  # the evictable pages that are under no held region
        self._queue: Queue[int] = Queue()
        self._queue_key: Callable[[int], Any] | None = None

    def note(self, region: Region) -> None:
        """Its residency, its pins or its uses have changed, or are about to."""
        if region._is_listed:
            if not self._stale_regions:
                self._vbar._pager._ranking.note(self._vbar)
            self._stale_regions.add(region)
            self._news.add(region)
            region._is_quick = region._resident

    def note_pages(self, pages: Iterable[int]) -> None:
        """They have been mapped or unmapped, or the limit has passed them."""
        self._vbar._pager._ranking.note(self._vbar)
        self._stale_pages.update(pages)

    def note_passed(self, regions: Iterable[Region]) -> None:
        """The watermark has fallen past them."""
        self._news.update(regions)

    def take_news(self) -> set[Region]:
        """The regions that have been noted since the last call. The plan of the model asks."""
        with self._vbar._pager._lock:
            news, self._news = self._news, set()
            return news

    def regions(self) -> set[Region]:
        """The evictable ones."""
        return self.refresh()._regions

    def pages(self) -> set[int]:
        """The evictable ones."""
        return self.refresh()._pages

    def pinned_pages(self) -> dict[int, int]:
        return self.refresh()._pinned.pages

    def orphans_under(self, region: Region) -> list[int]:
        orphans = self.refresh()._orphans
        return [page for page in region._pages if page in orphans]

    def pages_by(self, key: Callable[[int], Any]) -> Queue[int]:
        """The evictable pages, sorted. A `key` must always give a page the same value."""
        pages = self.pages()
        if key is not self._queue_key:
            self._queue, self._queue_key = Queue(pages), key
        return self._queue.refresh(lambda page: (key(page), -page) if page in pages else None)

    def refresh(self) -> Occupancy:
        if self._stale_regions or self._stale_pages:
            with self._vbar._pager._lock, Uninterrupted():
                self._recount(self._stale_regions, self._stale_pages)
                self._stale_regions, self._stale_pages = set(), set()
        return self

    def _recount(self, regions: set[Region], pages: set[int]) -> None:
        vbar, orphans = self._vbar, self._orphans
        for region in regions:
            region._is_quick = False
            pages.update(self._pinned.put(region, region._pins > 0))
            pages.update(self._held.put(region, region._resident or region._pins > 0))
        for page in pages:
            is_free = vbar._addresses.mapped[page] == 1 and page >= vbar._limit and page not in self._pinned.pages
            if _put(self._pages, page, is_free) and self._queue_key:
                self._queue.note([page])
            if _put(orphans, page, is_free and page not in self._held.pages):
                regions.update(vbar._regions_on(page))
        for region in regions:
            is_free = not (region._pins or region._is_cut) and region._pages.stop > vbar._limit
            has_pages = region._resident or bool(orphans and not orphans.isdisjoint(region._pages))
            _put(self._regions, region, is_free and has_pages)
        if not vbar._closed:
            vbar._pager._queues.note(vbar._view, [region._view for region in regions])

    def check(self) -> None:
        """Count again, from nothing."""
        vbar, limit = self._vbar, self._vbar._limit
        pinned = {page for region in vbar._regions if region._pins for page in region._pages}
        resident = {page for region in vbar._regions if region._resident for page in region._pages}
        pages = set(vbar._addresses.mapped_pages(limit)) - pinned
        orphans = pages - resident
        unpinned = [region for region in vbar._regions if not region._pins and region._pages.stop > limit]
        regions = {region for region in unpinned if region._resident or not orphans.isdisjoint(region._pages)}
        assert self.pinned_pages().keys() == pinned, "the count of pinned pages is wrong"
        assert (self._pages, self._orphans) == (pages, orphans), "the count of evictable pages is wrong"
        assert self._regions == regions, "the count of evictable regions is wrong"
        assert not any(region._is_quick for region in vbar._regions), "a hit would go uncounted"
