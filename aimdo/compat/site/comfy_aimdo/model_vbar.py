"""VBARs in which any range can be faulted, and pins are counted on pages. So here each page is a region."""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from aimdo.compat import state
from aimdo.errors import DriverError
from aimdo.region import Region
from aimdo.util.sizes import MiB, format_size, round_up, touched
from aimdo.vbar import ALIGNMENT

log = logging.getLogger("aimdo")
__getattr__ = functools.partial(state.lib_attribute, __name__)

PAGE = 32 * MiB
_MOST_SPANS = 1 << 16

Signature = tuple[int, ...]
Allocation = tuple["ModelVBAR", int, int]


class _Span(NamedTuple):
    whole: Region  # in no VBAR's list: it is what the policy is shown at a miss
    pages: list[Region]


class ModelVBAR:
    def __init__(self, size: int, device: int, pageout_callback: Callable[[int, int], object] | None = None):
        """`pageout_callback(offset, length)` can save a page that is about to be evicted."""
        self.max_size, self.device, self.offset = state.to_bytes(size), device, 0
        self._pager = pager = state.pager_of(device)
        nbytes = max(min(round_up(self.max_size, PAGE), pager._ledger.total // PAGE * PAGE), PAGE)
        try:
            self._vbar = vbar = pager.vbar(nbytes, page_size=PAGE)
        except DriverError as error:
            raise MemoryError(str(error)) from error
        self.base_addr = vbar._addresses.address
        self._spans: dict[tuple[int, int], _Span] = {}
        self._callback = pageout_callback
        if pageout_callback:
            vbar._before_unmap = functools.partial(_page_out, weakref.ref(self))
        self._close = pager._guard.after_death(self, vbar._abandon)
        self.prioritize()

    def alloc(self, num_bytes: int) -> Allocation:
        nbytes, start = state.to_bytes(num_bytes), round_up(self.offset, ALIGNMENT)
        if start + nbytes > self.max_size:
            raise MemoryError(
                f"cannot allocate {format_size(nbytes)} past the end of a VBAR of {format_size(self.max_size)}."
            )
        self.offset = start + nbytes
        return self, self.base_addr + start, nbytes

    def fault(self, alloc: int, size: int) -> Signature | None:
        """Map and pin the pages under `size` bytes at the address `alloc`. `None` means that there is no room."""
        pager, signatures = self._pager, []
        with pager._lock:
            span = self._spans.get((alloc, size)) or self._new_span(alloc, size)
            if span is None:
                return None
            whole, pages = span
            is_hit = all([page._resident for page in pages])  # noqa: C419  (a list is quicker)
            if not is_hit:
                for page in pages:
                    page._count()
                whole._signature = None
                if not pager._fault(whole, pager._is_calm()):
                    return None
            try:
                for page in pages:
                    if not (signature := page.fault() if is_hit else page._pin()):
                        return None
                    signatures.append(signature)
            finally:
                if len(signatures) < len(pages):
                    for page in pages[: len(signatures)]:
                        page.unpin()
        return (*signatures, 0, 0)[: whole.nbytes // PAGE + 2]

    def unpin(self, alloc: int, size: int) -> None:
        """It is no error if nothing is pinned."""
        with self._pager._lock:
            span = self._spans.get((alloc, size))
            failure = None
            for page in span.pages if span else self._pages_under(alloc, size):
                try:
                    if page._pins:
                        page.unpin()
                except DriverError as error:
                    failure = error
            if failure:
                raise failure

    def _pages_under(self, alloc: int, size: int) -> list[Region]:
        start = int(alloc) - self.base_addr
        if start < 0:
            raise RuntimeError(f"the address {int(alloc):#x} is not in this VBAR.")
        pages = touched(start, start + state.to_bytes(size), PAGE)
        return self._vbar._regions[pages.start : pages.stop]

    def _new_span(self, alloc: int, size: int) -> _Span | None:
        vbar, start, nbytes = self._vbar, int(alloc) - self.base_addr, state.to_bytes(size)
        vbar._check_open()
        if start + nbytes > vbar.size:
            return None
        while vbar._extent * PAGE < start + nbytes:
            vbar.alloc(PAGE, f"page {vbar._extent}")
        if len(self._spans) >= _MOST_SPANS:
            self._spans.clear()
        pages = self._pages_under(alloc, size)
        self._spans[alloc, size] = span = _Span(Region(vbar, start, nbytes, f"offset {start}"), pages)
        return span

    def prioritize(self, malloc_async_clamp: object = None) -> None:
        """Another model's turn has come, so what torch needed for the last one says nothing."""
        with self._pager._lock:
            self._vbar.prioritize()
            self._spans.clear()
            self._pager._ledger.forget_steps()

    def deprioritize(self) -> None:
        self._vbar.deprioritize()

    def loaded_size(self) -> int:
        return self._vbar.resident_bytes

    def free_memory(self, size_bytes: float) -> int:
        return self._vbar.evict(state.to_bytes(max(size_bytes, 0)))

    def set_watermark(self, size_bytes: float) -> None:
        self._vbar.set_watermark(state.to_bytes(size_bytes))

    def set_watermark_limit(self, size_bytes: float) -> None:
        self._vbar.set_watermark_limit(state.to_bytes(size_bytes))

    def get_nr_pages(self) -> int:
        return self._vbar.size // PAGE

    def get_watermark(self) -> int:
        return self._vbar.watermark // PAGE

    def get_residency(self) -> list[int]:
        return [int(page) for page in self._vbar.residency()]

    def close(self) -> None:
        """Free every page, pinned or not, with no callback."""
        with self._pager._guard.changing():
            self._spans.clear()
            self._close()


def _page_out(owner: Callable[[], ModelVBAR | None], page: int) -> None:
    model = owner()
    if model and model._callback:
        try:
            model._callback(page * PAGE, min(PAGE, model.max_size - page * PAGE))
        except Exception as error:
            log.exception("a page-out callback failed, so its page is kept")
            raise DriverError(f"the page-out callback failed at offset {page * PAGE}: {error!r}") from error


def vbar_fault(alloc: Allocation) -> Signature | None:
    return alloc[0].fault(alloc[1], alloc[2])


def vbar_unpin(alloc: Allocation | None) -> None:
    if alloc is not None:
        alloc[0].unpin(alloc[1], alloc[2])


def vbar_signature_compare(a: Sequence[int] | None, b: Sequence[int] | None) -> bool:
    if a is None or b is None:
        return False
    if len(a) != len(b):
        raise ValueError(f"signatures of {len(a)} and {len(b)} entries are not of the same range.")
    return tuple(a) == tuple(b)


def vbars_reset_watermark_limits() -> None:
    for pager in state.pagers():
        pager.reset_watermark_limits()


def vbars_analyze(device: int | None = None) -> int:
    """The mapped bytes of all VBARs on a device. This takes no lock, so any thread can poll it."""
    return state.pager_of(device)._resident_bytes() if state.devices else 0
