"""VBARs.

A VBAR is a range of device addresses for one model. It costs no memory until a region in it is faulted,
and then only the pages under that region.
"""

from __future__ import annotations

import enum
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import TYPE_CHECKING

from aimdo import report
from aimdo.core.addresses import Allocations
from aimdo.core.occupancy import Occupancy
from aimdo.errors import DriverError
from aimdo.policy import ModelView
from aimdo.region import Region
from aimdo.util.display import Shown, Table, name_or
from aimdo.util.sizes import Size, format_size, parse_size, round_up

if TYPE_CHECKING:
    from aimdo.pager import Pager
    from aimdo.streaming.model import PagedModel

ALIGNMENT = 512

_START, _STOP, _OFFSET = attrgetter("_pages.start"), attrgetter("_pages.stop"), attrgetter("_view.offset")


class Residency(enum.IntFlag):
    """The state of a page."""

    RESIDENT = 1
    PINNED = 2


class VBAR(Shown):
    """A reserved range of device addresses, which may be far larger than the card. Made by `Pager.vbar`."""

    def __init__(self, pager: Pager, nbytes: int, name: str, page_size: int) -> None:
        self.name = name
        self.size = nbytes
        self.page_size = page_size
        self._pager = pager
        self._addresses = pager._reserve(nbytes, page_size, Allocations, pager._ledger.weights)
        self._view = ModelView(self)
        self._release = pager._guard.after_death(self, partial(pager._remove, self._view, self._addresses))
        self._occupancy = Occupancy(self)
        self._regions: list[Region] = []
        self._allocated = 0
        self._promotions = 0  # each makes it forget its refusals
        self._closed = False
        self._model: Callable[[], PagedModel | None] = lambda: None  # a weak reference
        self._before_unmap: Callable[[int], None] | None = None  # it can save a page, or raise and so keep it
        self._owner: object = self._view  # whose steps its own are, in the ledger
        # These count pages.
        self._extent = 0  # the pages that have a region on them
        self._watermark = self._ceiling = len(self._addresses.mapped)  # regrowth stops at the ceiling
        self._limit = 0

    def __repr__(self) -> str:
        return f"<VBAR {self.name!r}: {format_size(self.resident_bytes)} of {format_size(self.size)} resident>"

    def alloc(self, nbytes: Size, name: str | None = None) -> Region:
        """The next `nbytes` of addresses, aligned to 512. A region lasts as long as its VBAR."""
        nbytes = parse_size(nbytes, "a region's size")
        with self._changing():
            offset = round_up(self._allocated, ALIGNMENT)
            if offset + nbytes > self.size:
                raise ValueError(
                    f"cannot allocate {format_size(nbytes)} past the end of VBAR {self.name!r}: "
                    f"{format_size(max(0, self.size - offset))} of its {format_size(self.size)} is left. "
                    "Make the VBAR larger; addresses cost no memory."
                )
            region = Region(self, offset, nbytes, name_or(name, f"region {len(self._regions)}"))
            self._regions.append(region)
            self._list(region)
            self._allocated, self._extent = offset + nbytes, region._pages.stop
            return region

    @property
    def watermark(self) -> int:
        """The offset, in bytes, past which faults are refused."""
        return self._watermark * self.page_size

    @property
    def resident_bytes(self) -> int:
        return self._addresses.mapped_bytes

    def residency(self) -> list[Residency]:
        """The state of each page."""
        with self._pager._lock:
            self._check_open()
            states = [Residency(mapped) for mapped in self._addresses.mapped]
            for page in self._occupancy.pinned_pages():
                states[page] |= Residency.PINNED
            return states

    def prioritize(self) -> None:
        """Go above every other VBAR, with the watermark at the end."""
        with self._pager._lock:
            self._prioritize()
            self._tell("prioritize")

    def deprioritize(self) -> None:
        """Go below every other VBAR."""
        with self._changing():
            self._tell("deprioritize")
            self._pager._rank(self, top=False)

    def set_watermark(self, nbytes: Size) -> None:
        """Move the watermark, and unmap what is above it. It grows no higher until `prioritize`."""
        page = self._to_pages(nbytes, "the watermark")
        with self._changing():
            self._tell("set_watermark", page * self.page_size)
            self._pager._why = "set_watermark() was called"
            self._lower_watermark(page)
            self._ceiling = page
            self._raise_watermark(page)

    def set_watermark_limit(self, nbytes: Size) -> None:
        """Protect the first `nbytes` from eviction."""
        page = self._to_pages(nbytes, "the watermark limit")
        with self._changing():
            self._tell("set_watermark_limit", page * self.page_size)
            self._set_limit(page)

    def evict(self, nbytes: Size) -> int:
        """Lower the watermark until `nbytes` are freed or the limit is reached. Return the bytes freed."""
        nbytes = parse_size(nbytes, "the size to evict", allow_zero=True)
        with self._changing():
            self._tell("evict", nbytes)
            self._pager._why = "evict() was called"
            before = self.resident_bytes
            while before - self.resident_bytes < nbytes and self._watermark > self._limit:
                self._lower_watermark(max(min(self._watermark, self._extent) - 1, self._limit))
            return before - self.resident_bytes

    def close(self) -> None:
        """Give back the pages and the addresses. A pinned page stays until its last unpin."""
        with self._pager._lock:
            if not (self._closed or self._model()):
                self._tell("close")
            with self._pager._guard.changing():
                self._shut("its VBAR was closed")

    def __enter__(self) -> VBAR:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _table(self) -> Table:
        return report.of_vbar(self)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError(f"VBAR {self.name!r} is closed. Make a new one with pager.vbar().")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._pager._guard.changing():
            self._check_open()
            yield

    def _tell(self, command: str, nbytes: int = 0) -> None:
        if listener := self._pager._listener:
            listener.commanded(self._model() or self, command, nbytes)

    def _prioritize(self) -> None:
        with self._changing():
            self._pager._rank(self, top=True)
            self._raise_watermark(len(self._addresses.mapped))
            self._promotions += 1

    def _raise_watermark(self, to: int) -> None:
        self._watermark, self._ceiling = max(self._watermark, to), max(self._ceiling, to)
        self._pager._ranking.note(self)

    def _set_limit(self, to: int) -> None:
        passed = range(min(self._limit, to), min(max(self._limit, to), self._extent))
        self._limit = to
        self._occupancy.note_pages(passed)
        for region in self._regions_over(passed):
            region._note()

    def _list(self, region: Region) -> None:
        region._is_listed = True
        region._note()

    def _shut(self, why: str) -> None:
        if not self._closed:
            self._pager._why = why
            self._lower_watermark(0)
            self._closed = True
            self._pager._note_closed(self._view)
            self._pager._guard.now_or_later(self._release_if_empty)

    def _abandon(self) -> None:
        """Close it, whatever is pinned or unsaved. The books are changing."""
        self._before_unmap = None
        for region in self._regions:
            region._pins = 0
            region._note()
        self._raise_watermark(len(self._addresses.mapped))
        self._shut("its VBAR was closed")

    def _succeed(self, old: VBAR) -> None:
        """Take over the limit and the ceiling of the VBAR that this one replaces."""
        with self._changing():
            self._set_limit(self._to_pages(old._limit * old.page_size, "the limit"))
            if old._ceiling < len(old._addresses.mapped):
                self._watermark = self._ceiling = self._to_pages(old._ceiling * old.page_size, "the watermark")

    def _inherit_reasons(self, old: VBAR) -> None:
        reasons = {region.name: region._evicted_because for region in old._regions}
        for region in self._regions:
            region._evicted_because = reasons.get(region.name, "")

    def _split(self, region: Region, cuts: Sequence[int]) -> list[Region]:
        """Replace an unpinned region by its parts between the offsets `cuts`. They keep its contents."""
        with self._changing():
            start = region._view.offset
            index = bisect_left(self._regions, start, key=_OFFSET)
            parts = [
                Region(self, start + first, stop - first, f"{region.name}[{number}]")
                for number, (first, stop) in enumerate(pairwise([0, *cuts, region.nbytes]))
            ]
            for part in parts:
                part._resident, part._signature = region._resident, region._signature
                self._list(part)
            self._regions[index : index + 1] = parts
            region._is_cut = True
            region._set_resident(False)
            return parts

    def _to_pages(self, nbytes: Size, what: str) -> int:
        pages = self._addresses.pages(0, parse_size(nbytes, what, allow_zero=True)).stop
        return min(pages, len(self._addresses.mapped))

    def _absent_bytes(self) -> int:
        return self._addresses.absent_bytes(range(self._extent))

    def _regions_on(self, page: int) -> list[Region]:
        return self._regions_over(range(page, page + 1))

    def _regions_over(self, pages: range) -> list[Region]:
        first = bisect_right(self._regions, pages.start, key=_STOP)
        stop = bisect_left(self._regions, pages.stop, first, key=_START)
        return self._regions[first:stop] if pages else []

    def _is_pinned(self, page: int) -> bool:
        return any(region._pins for region in self._regions_on(page))

    def _evictable_pages(self) -> Iterator[int]:
        """Highest first."""
        page = self._extent
        while (page := self._addresses.mapped.rfind(1, self._limit, page)) >= 0:
            if page in self._occupancy.pages():
                yield page

    def _evictable_bytes(self) -> int:
        return len(self._occupancy.pages()) * self.page_size

    def _evictable_regions(self) -> list[Region]:
        evictable = self._occupancy.regions()
        return [region for region in self._regions if region in evictable]

    def _lower_watermark(self, to: int) -> None:
        """Unmap the pages that the watermark passes. Those that are pinned go at their last unpin."""
        passed = range(to, min(self._watermark, self._extent))
        for page in reversed(passed):
            if self._addresses.mapped[page]:
                for region in self._regions_on(page):
                    region._set_resident(False)
                if not self._is_pinned(page):
                    self._unmap(page)
        self._watermark = min(self._watermark, to)
        self._occupancy.note_passed(self._regions_over(passed))

    def _discard(self, span: range, why: str) -> None:
        """The regions at these offsets have no more use. A finaliser calls this, so it asks no `Occupancy`."""
        self._pager._why, pages = why, self._addresses.pages(span.start, span.stop)
        first = bisect_left(self._regions, span.start, key=_OFFSET)
        for region in self._regions[first : bisect_left(self._regions, span.stop, first, key=_OFFSET)]:
            region._set_resident(False)
        for page in pages:
            if not any(region._resident or region._pins for region in reversed(self._regions_on(page))):
                self._unmap(page)

    def _after_last_unpin(self, region: Region) -> None:
        with self._pager._guard.changing():
            try:
                self._unmap_passed(region._pages)
            except DriverError:  # the pin is gone, so the caller cannot ask again
                self._pager._guard.chores.append(lambda: self._unmap_passed(region._pages))
                raise

    def _unmap_passed(self, pages: range) -> None:
        self._pager._why = "the watermark had passed it while it was pinned"
        for page in pages:
            if page >= self._watermark and not self._is_pinned(page):
                self._unmap(page)
        self._release_if_empty()

    def _release_if_empty(self) -> None:
        if self._closed and not self.resident_bytes:
            self._release()

    def _unmap(self, page: int) -> None:
        if self._addresses.mapped[page]:
            pager = self._pager
            if self._before_unmap:
                self._let_client_save(page, self._before_unmap)
            pager._guard.wait_for_device()
            losers = [region for region in self._regions_on(page) if region._signature]  # as any resident one has
            for region in losers:
                self._addresses.withdraw(region._view.offset)
                region._signature, region._evicted_because = None, pager._why
                region._set_resident(False)
            self._occupancy.note_pages([page])
            self._addresses.unmap(page)
            if pager._listener:
                pager._listener.unmapped(self, page, losers, pager._why)

    def _let_client_save(self, page: int, save: Callable[[int], None]) -> None:
        try:
            self._pager._guard.call_client(lambda: save(page))
        except BaseException:
            self._raise_watermark(page + 1)
            raise

    def _check(self) -> None:
        self._addresses.check()
        self._occupancy.check()
        assert self._watermark <= self._ceiling, "the watermark is above its ceiling"
        above = set(self._addresses.mapped_pages(self._watermark))
        assert above <= self._occupancy.pinned_pages().keys(), "an unpinned page is mapped above the watermark"
        for region in self._regions:
            assert region._pins >= 0, f"{region.name} has a negative count of pins"
            if region._pins or region._resident:
                assert region._signature is not None, f"{region.name} was granted and has no signature"
            if region._signature is not None:
                assert not self._addresses.absent_bytes(region._pages), f"{region.name} has lost a page"
            assert not (region._resident and region._above_watermark()), f"{region.name} is above the watermark"
