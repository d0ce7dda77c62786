"""The page table of one VBAR: its regions, its mapped pages and its watermark.

Pins are counted on regions, so a hit takes the same time whatever the size. A page is pinned while any region
on it is. A region or page is *stale* when the indexes of `occupancy.py` have yet to see its latest change.
"""

from __future__ import annotations

import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import partial
from itertools import pairwise
from operator import attrgetter
from time import perf_counter
from typing import Any, Protocol

from aimdo.core.addresses import Allocations
from aimdo.core.last_users import Readers
from aimdo.core.services import Services
from aimdo.util.sizes import format_size, round_up

ALIGNMENT = 512

_START, _STOP, _OFFSET = attrgetter("pages.start"), attrgetter("pages.stop"), attrgetter("offset")


class RegionState:
    """The range of one weight in a page table."""

    __slots__ = (  # these make a hit quicker
        *("table", "offset", "nbytes", "name", "address", "pages", "resident", "is_fast_hit", "signature"),
        *("pins", "uses", "last_used", "streams", "refused_in", "evicted_because", "is_request", "is_split"),
        *("is_compressed", "was_refused", "put_off", "part"),
        *("unpinned_at", "readers", "owner", "view", "_mutex", "_users", "__weakref__"),
    )

    def __init__(self, table: PageTable, offset: int, nbytes: int, name: str, *, is_request: bool = False) -> None:
        self.table, self.offset, self.nbytes, self.name = table, offset, nbytes, name
        self.address = table.addresses.address + offset
        self.pages = table.addresses.pages(offset, offset + nbytes)
        self.resident = False  # granted, and not evicted since: the next fault is a hit
        self.is_fast_hit = False  # resident and stale already, so a hit has nothing to mark
        self.signature: int | None = None  # `None` once any of its pages has been unmapped
        self.pins = self.uses = self.last_used = 0
        self.streams: set[int] | None = None  # those with work that may use it. `None` means any
        self.unpinned_at = 0  # the count of the marks of `last_users.py` then
        self.readers: tuple[Readers, ...] = ()
        self.refused_in = -1, 0  # the step of its latest refusal, and its table's `promotions` then
        self.evicted_because = ""
        self.is_request = is_request  # it is not in the table, and only spans several regions for `fault_all`
        self.is_split = False  # its parts, or other regions, have taken its place
        self.part = 0  # its number among the parts of a region that was split
        self.is_compressed = False
        self.was_refused = False  # at its latest miss
        self.put_off = range(0)  # at these counts of `uses`, "auto" has no need to weigh a miss
        self.owner: Callable[[], Any] = lambda: None  # a weak reference to whatever it was allocated for
        self.view: Any = None  # what policies see of it
        self._mutex, self._users = table.services.mutex, table.services.users

    def absent_bytes(self) -> int:
        return self.table.addresses.absent_bytes(self.pages)

    def is_above_watermark(self) -> bool:
        return self.pages.stop > self.table.watermark

    def mark_stale(self) -> None:
        """Note that its residency, its pins or its uses have changed, or are about to."""
        if not self.is_request:
            table = self.table
            if not table.stale_regions:
                table.index.note(table)
            table.stale_regions.add(self)
            table.changed_regions.add(self)
            self.is_fast_hit = self.resident

    def set_resident(self, resident: bool) -> None:
        if resident != self.resident and not self.is_request and (hear := self.table.services.on_residency):
            hear(self, resident)
        self.resident = resident
        self.mark_stale()

    def unpin(self) -> None:
        """End one granted fault, whose work has been queued."""
        with self._mutex:
            if not self.pins:
                self.table.check_open()
                raise RuntimeError(
                    f"region {self.name!r} is not pinned. Call unpin() once for each fault() that did not "
                    "return None."
                )
            self.unpinned_at = self._users.marks
            if self._users.is_recording and self.streams:
                self._users.record(self)
            if self.is_fast_hit:
                self.pins -= 1
                return
            self.mark_stale()
            self.pins -= 1
            if not (self.resident or self.pins):
                lock = self.table.services.lock
                with lock.changing():
                    lock.now_or_later(partial(self.table.unmap_above_watermark, self.pages), reraise=True)


class Index(Protocol):
    """What keeps track of all the tables of a device."""

    def note(self, table: PageTable) -> None: ...
    def note_closed(self, table: PageTable) -> None: ...
    def remove(self, table: PageTable) -> None: ...


class PageTable:
    """The regions, mapped pages and watermark of one VBAR. It is changed only within `PagerLock.changing`."""

    def __init__(self, services: Services, index: Index, nbytes: int, name: str, page_size: int) -> None:
        self.services, self.index, self.size, self.name, self.page_size = services, index, nbytes, name, page_size
        self.addresses = services.reserve(nbytes, page_size, Allocations, services.budget.weights)
        self.regions: list[RegionState] = []  # by address
        self.allocated = 0  # in bytes. The next five count pages
        self.extent = 0  # the pages that have a region on them
        self.needed = 0  # those up to the last region that a step needs whole
        self.watermark = self.max_watermark = len(self.addresses.mapped)  # it regrows up to the latter
        self.limit = 0  # nothing below this is evicted
        self.promotions = 0  # calls of `prioritize`. A refusal from before one no longer counts
        self.closed = False
        self.is_managed = False  # by aimdo, not by hand: its owner reports uses, and its regions may move
        self.is_routed = False  # a router chooses which of its regions a step uses
        self.is_gathered = False  # kernels read its absent regions from RAM, at no cost to the host
        self.has_evicted = False
        self.has_compressed = False  # some of its regions are
        self.owner: Callable[[], Any] = lambda: None
        self.step_key: object = self  # the key under which the budget records its steps
        self.view: Any = None  # what policies see of it
        self.experts: dict[object, list[Any]] | None = None  # their regions' views, once a policy has asked
        self.stale_regions: set[RegionState] = set()
        self.stale_pages: set[int] = set()
        self.changed_regions: set[RegionState] = set()  # since the last `take_changes`

    def belong_to(self, owner: object) -> None:
        """Give the addresses back when `owner` is collected, if that has not been done by then."""
        self.owner = weakref.ref(owner)
        self._release_now = self.services.lock.on_collect(owner, self._release)

    def announce(self, command: str, nbytes: int = 0) -> None:
        """Tell the recording that the user has called the VBAR's method of that name."""
        if self.services.listener:
            self.services.listener.commanded(self, command, nbytes)

    # Regions

    def alloc(self, nbytes: int, name: str, alignment: int = ALIGNMENT, *, is_needed: bool = True) -> RegionState:
        offset = round_up(self.allocated, alignment)
        if offset + nbytes > self.size:
            raise ValueError(
                f"cannot allocate {format_size(nbytes)} past the end of VBAR {self.name!r}: "
                f"{format_size(max(0, self.size - offset))} of its {format_size(self.size)} is left. "
                "Make the VBAR larger; addresses cost no memory."
            )
        self.regions.append(region := RegionState(self, offset, nbytes, name))
        region.mark_stale()
        self.allocated, self.extent, self.experts = offset + nbytes, region.pages.stop, None
        self.needed = self.extent if is_needed else self.needed
        return region

    def split(self, region: RegionState, cuts: Sequence[int]) -> list[RegionState]:
        """Replace an unpinned region by its parts between the offsets `cuts`. They keep its contents."""
        parts = [
            RegionState(self, region.offset + start, stop - start, f"{region.name}[{number}]")
            for number, (start, stop) in enumerate(pairwise([0, *cuts, region.nbytes]))
        ]
        for number, part in enumerate(parts):
            part.part, part.signature, part.streams = number, region.signature, copy(region.streams)
            part.unpinned_at, part.readers = region.unpinned_at, region.readers
            part.is_compressed = region.is_compressed
            part.set_resident(region.resident)
        index = bisect_left(self.regions, region.offset, key=_OFFSET)
        self.regions[index : index + 1] = parts
        region.is_split, self.experts = True, None
        self.services.users.forget(region)
        region.set_resident(False)
        return parts

    def truncate(self, offset: int) -> None:
        """Remove the regions from `offset` on, which no work uses. Their pages stay, for those that come next."""
        first = bisect_left(self.regions, offset, key=_OFFSET)
        for region in self.regions[first:]:
            region.is_split, region.signature = True, None
            self.services.users.forget(region)
            region.set_resident(False)
        del self.regions[first:]
        self.allocated, self.experts = offset, None

    def regions_over(self, pages: range) -> list[RegionState]:
        first = bisect_right(self.regions, pages.start, key=_STOP)
        return self.regions[first : bisect_left(self.regions, pages.stop, first, key=_START)] if pages else []

    def regions_on(self, page: int) -> list[RegionState]:
        return self.regions_over(range(page, page + 1))

    def take_changes(self) -> set[RegionState]:
        """Return the regions that have been marked stale, or passed by the watermark, since the last call."""
        with self.services.mutex:
            changed, self.changed_regions = self.changed_regions, set()
            return changed

    # Pages

    def pages_for(self, nbytes: int) -> int:
        return min(self.addresses.pages(0, nbytes).stop, len(self.addresses.mapped))

    def absent_bytes(self) -> int:
        return self.addresses.absent_bytes(range(self.extent))

    def is_pinned(self, page: int) -> bool:
        return any(region.pins for region in self.regions_on(page))

    def pinned_pages(self) -> set[int]:
        return {page for region in self.regions if region.pins for page in region.pages}

    def map(self, region: RegionState) -> None:
        """Map all the pages that a region lacks, or none."""
        self._mark_stale(region.pages)
        start, pages = perf_counter(), self.addresses.map(region.pages)
        if pages:
            self.services.prices.note_maps(len(pages), perf_counter() - start)
        self.services.budget.note_taken()
        if self.services.listener:
            self.services.listener.mapped(region, pages)

    def make_resident(self, region: RegionState) -> int:
        """Return the signature of a region whose pages are mapped. It is new if the contents have been lost."""
        if not region.signature:
            region.address = self.addresses.provide(region.offset, region.nbytes)
            region.signature = next(self.services.signatures)
        region.set_resident(True)
        return region.signature

    def unmap(self, page: int, cause: str) -> None:
        """Unmap an unpinned page. The driver does not wait for the kernels that use it, so this does."""
        if self.addresses.mapped[page]:
            evicted = [region for region in self.regions_on(page) if region.signature]
            for region in evicted:
                self.services.users.wait(region, *region.readers)
                for readers in region.readers:
                    readers.evictions += 1
                self.addresses.withdraw(region.offset)
                region.signature, region.evicted_because, self.has_evicted = None, cause, True
                region.set_resident(False)
                self.services.users.forget(region)
            self._mark_stale([page])
            self.addresses.unmap(page)
            self.services.prices.note_unmap(len(evicted))
            if self.services.listener:
                self.services.listener.unmapped(self, page, evicted, cause)

    def discard(self, span: range, cause: str) -> None:
        """Give up the regions at these offsets, and unmap the pages that no other region holds."""
        first = bisect_left(self.regions, span.start, key=_OFFSET)
        for region in self.regions[first : bisect_left(self.regions, span.stop, first, key=_OFFSET)]:
            region.set_resident(False)
        for page in self.addresses.pages(span.start, span.stop):
            if not any(region.resident or region.pins for region in reversed(self.regions_on(page))):
                self.unmap(page, cause)

    def _mark_stale(self, pages: Iterable[int]) -> None:
        self.index.note(self)
        self.stale_pages.update(pages)

    # The watermark

    def lower_watermark(self, to: int, cause: str) -> None:
        """Unmap the pages that the watermark passes. Those that are pinned go at their last unpin."""
        passed = range(to, min(self.watermark, self.extent))
        for page in reversed(passed):
            if self.addresses.mapped[page]:
                for region in self.regions_on(page):
                    region.set_resident(False)
                if not self.is_pinned(page):
                    self.unmap(page, cause)
        self.watermark = min(self.watermark, to)
        self.changed_regions.update(self.regions_over(passed))

    def raise_watermark(self, to: int) -> None:
        self.watermark, self.max_watermark = max(self.watermark, to), max(self.max_watermark, to)
        self.index.note(self)

    def fix_watermark(self, to: int, cause: str) -> None:
        """Move the watermark up or down, and keep it from regrowing past there."""
        self.lower_watermark(to, cause)
        self.max_watermark = to
        self.raise_watermark(to)

    def set_limit(self, to: int) -> None:
        passed = range(min(self.limit, to), min(max(self.limit, to), self.extent))
        self.limit = to
        self.services.users.distrust_marks()
        self._mark_stale(passed)
        for region in self.regions_over(passed):
            region.mark_stale()

    def unmap_above_watermark(self, pages: range) -> None:
        """Unmap those of `pages` that only a pin has kept above the watermark."""
        for page in pages:
            if page >= self.watermark and not self.is_pinned(page):
                self.unmap(page, cause="the watermark had passed it while it was pinned")
        self._release_if_empty()

    # Closing

    def close(self, cause: str) -> None:
        if not self.closed:
            self.lower_watermark(0, cause)
            self.closed = True
            self.index.note_closed(self)
            self.services.lock.now_or_later(self._release_if_empty)

    def _release_if_empty(self) -> None:
        if self.closed and not self.addresses.mapped_bytes:
            self._release_now()

    def _release(self) -> None:
        self.closed = True
        self.index.note_closed(self)
        self.services.unreserve(self.addresses)
        for region in self.regions:
            if region.resident and self.services.on_residency:
                self.services.on_residency(region, False)
            region.resident = region.is_fast_hit = False
            self.services.users.forget(region)
        self.index.remove(self)
        self.services.budget.forget_steps_of(self)

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError(f"VBAR {self.name!r} is closed. Make a new one with pager.vbar().")
