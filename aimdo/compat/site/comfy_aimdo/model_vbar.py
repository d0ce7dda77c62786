"""VBARs in which any range can be faulted, and pins are counted on pages. So here each page is a region."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from aimdo.compat import state
from aimdo.compat.pages import SavedPages
from aimdo.core.page_table import ALIGNMENT, RegionState
from aimdo.errors import DriverError
from aimdo.pager import fault, fault_all
from aimdo.util.sizes import MiB, format_size, round_up, touched
from aimdo.vbar import VBAR

log = logging.getLogger("aimdo")
__getattr__ = functools.partial(state.lib_attribute, __name__)

PAGE = 32 * MiB
_MOST_SPANS = 1 << 16

Signature = tuple[int, ...]
Allocation = tuple["ModelVBAR", int, int]


class _Span(NamedTuple):
    whole: RegionState  # in no VBAR's list: it is what the policy is shown at a miss
    pages: list[RegionState]


class ModelVBAR:
    def __init__(self, size: int, device: int, pageout_callback: Callable[[int, int], object] | None = None):
        """`pageout_callback(offset, length)` can save a page that is about to be evicted."""
        self.max_size, self.device, self.offset = state.to_bytes(size), device, 0
        self._device = target = state.device_of(device)
        nbytes = max(min(round_up(self.max_size, PAGE), target.budget.total // PAGE * PAGE), PAGE)
        try:
            with target.lock.changing():
                self._table = table = cast(SavedPages, target.open_table(nbytes, None, PAGE, SavedPages))
                table.belong_to(self)
        except DriverError as error:
            raise MemoryError(str(error)) from error
        self.base_addr = table.addresses.address
        self._vbar = VBAR(target, table, fault)
        self._spans: dict[tuple[int, int], _Span] = {}
        self.pageout_callback = pageout_callback  # it may keep this object alive, so the table must not keep it
        table.save = functools.partial(_page_out, table.owner) if pageout_callback else None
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
        with self._device.mutex:
            span = self._spans.get((alloc, size)) or self._new_span(alloc, size)
            if span is None or (signatures := fault_all(self._device, span.pages, span.whole)) is None:
                return None
        return (*signatures, 0, 0)[: span.whole.nbytes // PAGE + 2]

    def unpin(self, alloc: int, size: int) -> None:
        """It is no error if nothing is pinned."""
        with self._device.mutex:
            span = self._spans.get((alloc, size))
            failure = None
            for page in span.pages if span else self._pages_under(alloc, size):
                try:
                    if page.pins:
                        page.unpin()
                except DriverError as error:
                    failure = error
            if failure:
                raise failure

    def _pages_under(self, alloc: int, size: int) -> list[RegionState]:
        start = int(alloc) - self.base_addr
        if start < 0:
            raise RuntimeError(f"the address {int(alloc):#x} is not in this VBAR.")
        pages = touched(start, start + state.to_bytes(size), PAGE)
        return self._table.regions[pages.start : pages.stop]

    def _new_span(self, alloc: int, size: int) -> _Span | None:
        table, start, nbytes = self._table, int(alloc) - self.base_addr, state.to_bytes(size)
        table.check_open()
        if start + nbytes > table.size:
            return None
        while table.extent * PAGE < start + nbytes:
            self._vbar.alloc(PAGE, f"page {table.extent}")
        if len(self._spans) >= _MOST_SPANS:
            self._spans.clear()
        pages = self._pages_under(alloc, size)
        whole = RegionState(table, start, nbytes, f"offset {start}", is_request=True)
        self._spans[alloc, size] = span = _Span(whole, pages)
        return span

    def prioritize(self, malloc_async_clamp: object = None) -> None:
        """Another model's turn has come, so what torch needed for the last one says nothing."""
        with self._device.mutex:
            self._vbar.prioritize()
            self._spans.clear()
            self._device.budget.forget_steps()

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
        with self._device.lock.changing():
            self._spans.clear()
            self._table.abandon()


def _page_out(owner: Callable[[], ModelVBAR | None], page: int) -> None:
    if (model := owner()) and model.pageout_callback:
        try:
            model.pageout_callback(page * PAGE, min(PAGE, model.max_size - page * PAGE))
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
    for device in state.devices():
        device.reset_watermark_limits()


def vbars_analyze(device: int | None = None) -> int:
    """The mapped bytes of all VBARs on a device. This takes no lock, so any thread can poll it."""
    return state.device_of(device).budget.weights.nbytes if state.cards else 0
