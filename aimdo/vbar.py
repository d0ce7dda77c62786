"""`VBAR`, which is a user's handle of a page table.

A VBAR is a range of device addresses for one model. It costs no memory until a region in it is faulted,
and then only the pages under that region.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from contextlib import contextmanager

from aimdo import report
from aimdo.core.page_table import PageTable
from aimdo.device import Device
from aimdo.region import Fault, Region
from aimdo.util.display import Shown, Table, name_or
from aimdo.util.sizes import Size, format_size, parse_size


class Residency(enum.IntFlag):
    """The state of a page."""

    RESIDENT = 1
    PINNED = 2


class VBAR(Shown):
    """A reserved range of device addresses, which may be far larger than the card. Made by `Pager.vbar`."""

    def __init__(self, device: Device, table: PageTable, fault: Fault) -> None:
        self.name, self.size, self.page_size = table.name, table.size, table.page_size
        self._device, self._pages, self._fault = device, table, fault

    def alloc(self, nbytes: Size, name: str | None = None) -> Region:
        """Take the next `nbytes` of addresses, aligned to 512. A region lasts as long as its VBAR."""
        nbytes = parse_size(nbytes, "a region's size")
        with self._changing():
            state = self._pages.alloc(nbytes, name_or(name, f"region {len(self._pages.regions)}"))
            return Region(self._device, state, self._fault, owner=self)

    @property
    def watermark(self) -> int:
        """The offset, in bytes, past which faults are refused."""
        return self._pages.watermark * self.page_size

    @property
    def resident_bytes(self) -> int:
        return self._pages.addresses.mapped_bytes

    def residency(self) -> list[Residency]:
        """Return the state of each page."""
        with self._device.mutex:
            self._pages.check_open()
            states = [Residency(mapped) for mapped in self._pages.addresses.mapped]
            for page in self._pages.pinned_pages():
                states[page] |= Residency.PINNED
            return states

    def prioritize(self) -> None:
        """Go above every other VBAR, with the watermark at the end."""
        with self._changing():
            self._device.prioritize(self._pages)
            self._pages.announce("prioritize")

    def deprioritize(self) -> None:
        """Go below every other VBAR."""
        with self._changing():
            self._pages.announce("deprioritize")
            self._device.ranking.move(self._pages, to_top=False)

    def set_watermark(self, nbytes: Size) -> None:
        """Move the watermark, and unmap what is above it. It grows no higher until `prioritize`."""
        page = self._to_pages(nbytes, "the watermark")
        with self._changing():
            self._pages.announce("set_watermark", page * self.page_size)
            self._pages.fix_watermark(page, cause="set_watermark() was called")

    def set_watermark_limit(self, nbytes: Size) -> None:
        """Protect the first `nbytes` from eviction."""
        page = self._to_pages(nbytes, "the watermark limit")
        with self._changing():
            self._pages.announce("set_watermark_limit", page * self.page_size)
            self._pages.set_limit(page)

    def evict(self, nbytes: Size) -> int:
        """Lower the watermark until `nbytes` are freed or the limit is reached. Return the bytes freed."""
        nbytes, pages = parse_size(nbytes, "the size to evict", allow_zero=True), self._pages
        with self._changing():
            pages.announce("evict", nbytes)
            before = self.resident_bytes
            while before - self.resident_bytes < nbytes and pages.watermark > pages.limit:
                below = max(min(pages.watermark, pages.extent) - 1, pages.limit)
                pages.lower_watermark(below, cause="evict() was called")
            return before - self.resident_bytes

    def close(self) -> None:
        """Give back the pages and the addresses. A pinned page stays until its last unpin."""
        self._device.close_table(self._pages)

    def __enter__(self) -> VBAR:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<VBAR {self.name!r}: {format_size(self.resident_bytes)} of {format_size(self.size)} resident>"

    def _table(self) -> Table:
        return report.of_table(self._device, self._pages)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._device.lock.changing():
            self._pages.check_open()
            yield

    def _to_pages(self, nbytes: Size, what: str) -> int:
        return self._pages.pages_for(parse_size(nbytes, what, allow_zero=True))
