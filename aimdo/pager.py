"""The pager: the books of one device.

It owns the pages, the pins and the budget. Three things ask it for memory:

- a fault, which is refused if the policy finds no room (`_fault`);
- torch, a buffer or the ring, which get room at the cost of any weight (`pressure.make_room`);
- another program, which just takes it, and is noticed at the next fault (`pressure.settle`).

One lock guards everything. It is taken before torch's allocator mutex, never after.
"""

from __future__ import annotations

import itertools
import logging
import weakref
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from aimdo import report
from aimdo.backends.base import Backend
from aimdo.core.addresses import AddressRange, Allocations, Tally
from aimdo.core.budget import Ledger
from aimdo.core.events import Listener
from aimdo.core.eviction import settle
from aimdo.core.garbage import Leftovers
from aimdo.core.lock import Guard, setting_up
from aimdo.core.queues import RegionQueues
from aimdo.core.ranking import Ranking
from aimdo.errors import DriverError, NoRoom
from aimdo.policy import ModelView, Policy
from aimdo.policy.checked import Referee
from aimdo.policy.indexed import add_up
from aimdo.policy.naming import Named
from aimdo.region import Region
from aimdo.settings import Settings, check_page_size, validate
from aimdo.stats import Counters, Stats
from aimdo.util.display import Shown, Table, name_or
from aimdo.util.largest import Largest
from aimdo.util.sizes import Size, format_size, parse_size
from aimdo.vbar import VBAR
from aimdo.vrambuf import Buffer, Staging

if TYPE_CHECKING:
    from aimdo.streaming.streamer import Streamer

log = logging.getLogger("aimdo")


def _set_by_init(name: str) -> property:
    """Without this, assigning to it would seem to work, and change nothing."""

    def refuse(pager: Pager, value: object = None) -> None:
        raise AttributeError(f"a pager has no `{name}`. Set it with aimdo.init({pager.device!r}, {name}=...).")

    return property(refuse, refuse)


class Pager(Shown):
    """The books of one device. Made by `aimdo.init`."""

    headroom, allocator, page_size, host_budget = map(
        _set_by_init, ["headroom", "allocator", "page_size", "host_budget"]
    )

    def __init__(self, backend: Backend, settings: Settings, next_use: Callable[[Region], float] | None = None):
        """Only the simulator has a `next_use`, and counts the uses."""
        self._next_use, self._uses_so_far = next_use, 0
        self.device = backend.name
        self._backend = backend
        self._ledger = Ledger(backend)
        self._counters = Counters()
        self._staging = Staging(self)
        self._streamer: Streamer | None = None  # put here by the first model, and closed with the pager
        self._ranking = Ranking()
        self._queues = RegionQueues(self._ranking)
        self._weight_sizes = Largest()  # the budget must let each be streamed
        self._leftovers = Leftovers(self)
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._numbers, self._signatures = itertools.count(), itertools.count(1)
        self._faults = 0
        # A fault looks at free memory when it is time to, or when the program has paused since the last one.
        self._next_look = self._faulted_at = 0.0
        self._pause = backend.poll_seconds / 20
        self._guard = Guard(backend)
        self._lock = self._guard.lock
        self._closed = False
        self._has_virtual_memory = True
        self._listener: Listener | None = None
        self._is_heard = False  # by the listener or the policy, at every fault
        self._why = ""  # the cause of any eviction that happens now
        self._referee = Referee(self, settings.policy)
        self._configure(settings)

    # What users call

    @property
    def budget(self) -> int | None:
        """The most that this process holds on the device. `None` follows free memory."""
        return self._settings.budget

    @budget.setter
    def budget(self, budget: Size | None) -> None:
        self._change(budget=budget)

    @property
    def policy(self) -> Policy:
        return self._settings.policy

    @policy.setter
    def policy(self, policy: Named) -> None:
        self._change(policy=policy)

    @property
    def vbars(self) -> list[VBAR]:
        """The open VBARs, from the highest priority to the lowest."""
        return [vbar for vbar in self._all_vbars() if not vbar._closed]

    def vbar(self, size: Size, name: str | None = None, page_size: Size | None = None) -> VBAR:
        """Reserve addresses for a model, with the highest priority."""
        nbytes = parse_size(size, "a VBAR's size")
        page_size = self._page_size(page_size)
        with self._guard.changing():
            self._check_open()
            vbar = VBAR(self, nbytes, name_or(name, f"vbar {next(self._numbers)}"), page_size)
            self._rank(vbar, top=True)
            return vbar

    def buffer(self, max_size: Size, page_size: Size | None = None) -> Buffer:
        """Reserve addresses for memory that grows, a page at a time, up to `max_size`."""
        nbytes = parse_size(max_size, "a buffer's max_size")
        page_size = self._page_size(page_size)
        with self._guard.changing():
            self._check_open()
            buffer = Buffer(self, nbytes, page_size)
            self._buffers.add(buffer)
            return buffer

    def reset_watermark_limits(self) -> None:
        with self._guard.changing():
            self._check_open()
            for vbar in self.vbars:
                vbar._tell("set_watermark_limit")
                vbar._set_limit(0)

    def stats(self) -> Stats:
        self._leftovers.do_deferred()
        with self._guard.changing():
            self._ledger.measure()
            return Stats._of(self)

    def why(self, name: str) -> str:
        """Why a weight is resident or not. `name` is as in its model, or "model/name"."""
        return report.why(self, name)

    def check(self) -> None:
        """Raise `AssertionError` if the books contradict themselves."""
        with self._guard.changing():
            for vbar in self._all_vbars():
                vbar._check()
            owners: list[VBAR | Buffer] = [*self._all_vbars(), *self._buffers]
            for owner in owners:
                counted = owner._addresses in self._ledger.ranges
                assert counted or (owner._closed and not owner._addresses.mapped_bytes), "memory is not counted"
            mapped = sum(addresses.mapped_bytes for addresses in self._ledger.ranges)
            assert self._ledger.used == self._ledger.torch.held + mapped, "the count of used bytes is wrong"
            self._ranking.check()
            self._queues.check({region._view for vbar in self.vbars for region in vbar._evictable_regions()})

    def close(self) -> None:
        """Close every VBAR and buffer. Offloaded models keep their weights, and can be restored.

        If this raises, the pager is closed all the same, and another call gives back what is left.
        """
        with setting_up:
            self._close()

    def _close(self) -> None:
        try:
            if self._streamer:
                self._streamer.close()
        finally:
            with self._lock:
                with self._guard.changing():
                    self._closed = True
                owners: list[VBAR | Buffer] = [*self.vbars, *self._buffers]
                for owner in owners:
                    owner.close()
                with self._guard.changing():
                    self._staging.drop()
                    self._guard.do_chores()
                    self._backend.tidy_up()

    def __enter__(self) -> Pager:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Pager of {self.device}: {format_size(self._ledger.used)} used>"

    def _table(self) -> Table:
        return report.of_pager(self)

    # Faults

    def _look(self) -> bool:
        """Is all calm, so that a hit can go ahead with no more ado?"""
        calm = not (self._guard.chores or self._ledger.may_be_short())
        self._next_look = monotonic() + self._backend.poll_seconds if calm else 0.0
        return calm

    def _is_calm(self) -> bool:
        return monotonic() < self._next_look or self._look()

    def _announce(self, region: Region) -> None:
        if self._listener and not region._vbar._model() and not region._vbar._closed:
            self._listener.faulted(region)
        if self._referee.observes and not region._vbar._closed:
            region._note()
            self._guard.while_reading(self._referee.on_use, region)

    def _fault(self, region: Region, calm: bool) -> int | None:
        """Every fault but a plain hit. The caller holds the lock, and takes the pin."""
        ledger = self._ledger
        region._vbar._check_open()
        lapped = region._refused_in == (ledger.step, region._vbar._promotions) and not ledger.callers
        admitted = None
        if calm and not lapped:  # a refusal changes nothing, so it can be quick
            if region._above_watermark():
                admitted = False
            elif ledger.is_current and region._view.absent_bytes:
                admitted = self._guard.while_reading(self._referee.admit, region)
            if admitted is False:
                region._refused_in = ledger.step, region._vbar._promotions
                return None

        with self._guard.changing():
            if lapped:  # nobody announces steps, but the loop has come round
                self._next_step(region._vbar)
                ledger.is_lapping = True
            signature = self._grant(region, bool(admitted))
            if signature is None:
                region._refused_in = ledger.step, region._vbar._promotions
            return signature

    def _regions_to_prefetch(self, after: Region) -> list[Region]:
        with self._lock:
            return self._guard.while_reading(self._referee.prefetch, after)

    def _prefetch(self, region: Region) -> int | None:
        """A fault that is no use, and takes no pin."""
        with self._guard.changing():
            region._last_used = self._faults
            region._note()
            return self._grant(region, admitted=False)

    def _grant(self, region: Region, admitted: bool) -> int | None:
        settle(self)
        if region._above_watermark() or not self._map(region, admitted):
            return None
        if not region._signature:
            try:
                region.address = region._vbar._addresses.provide(region._view.offset, region.nbytes)
            except NoRoom:
                self._ledger.note_refusal(region.nbytes)
                return None
            region._signature = next(self._signatures)
        region._set_resident(True)
        return region._signature

    def _map(self, region: Region, admitted: bool) -> bool:
        """Map the pages that the region lacks, if the policy finds room for them."""
        ledger, referee, addresses = self._ledger, self._referee, region._vbar._addresses
        missing = addresses.absent_bytes(region._pages)
        if not missing:
            return True
        if not (addresses.is_virtual or region._vbar._model()):  # its user counts on an address that stays
            return False
        if ledger.room_for_weights < missing + addresses.absent_bytes(range(region._pages.stop)):
            ledger.trim_for_weights()
        if not (admitted or referee.admit(region)):
            return False
        self._why = f"{referee.name} made room for {region.name} of {region._vbar.name}"
        for last_try in False, True:
            referee.evict(lambda: referee.room_wanted(region) - ledger.room_for_weights)
            missing = addresses.absent_bytes(region._pages)
            if region._above_watermark() or ledger.room_for_weights < missing:
                return False
            region._vbar._occupancy.note_pages(region._pages)
            try:
                pages = addresses.map(region._pages)
            except NoRoom:
                ledger.note_refusal(missing)
            except DriverError as error:
                if last_try:
                    log.warning("%r is refused, because its pages cannot be mapped: %s", region.name, error)
            else:
                ledger.note_taken()
                if self._listener:
                    self._listener.mapped(region, pages)
                return True
        return False

    # Steps

    def _begin_step(self, vbar: VBAR, thread: int) -> None:
        """A thread calls the model in `vbar`. It leaves `_ledger.callers` when the call ends."""
        if not self._is_on_top(vbar):
            vbar._prioritize()
        with self._guard.changing():
            self._next_step(vbar)
            self._ledger.begin_call(thread)

    def _next_step(self, vbar: VBAR) -> None:
        self._ledger.next_step(vbar._owner, weights_want_room=vbar._absent_bytes() > 0)
        self._regrow(vbar)

    def _regrow(self, vbar: VBAR) -> None:
        """Between two steps of a model, its residency may grow back."""
        self._referee.on_step(vbar)
        absent = vbar._absent_bytes()
        if vbar._watermark < vbar._ceiling:
            wanted = self._referee.regrow(vbar) // vbar.page_size
            vbar._raise_watermark(min(wanted, vbar._ceiling))
        if absent and self._staging.size and vbar._watermark >= vbar._extent:
            lacking = absent - self._ledger.room_for_weights
            others = (other._evictable_bytes() for other in self._ranking.evictable() if other is not vbar)
            if 0 < lacking - add_up(others, enough=lacking) <= self._staging.size:
                self._staging.drop()  # the ring is all that keeps the model from fitting

    # Housekeeping

    def _do_without_virtual_memory(self, reason: str) -> None:
        if self._has_virtual_memory:
            self._has_virtual_memory = False
            log.warning(
                "virtual memory is not used on %s: %s. aimdo.offload() makes ordinary allocations instead, with "
                "the same results. `aimdo doctor` tells more.",
                self.device,
                reason,
            )

    def _range_type(self, otherwise: type[Allocations]) -> type[AddressRange]:
        return AddressRange if self._has_virtual_memory else otherwise

    def _reserve(self, nbytes: int, page_size: int, otherwise: type[Allocations], tally: Tally) -> AddressRange:
        addresses = self._range_type(otherwise)(self._backend, nbytes, page_size)
        addresses.tally = tally
        self._ledger.ranges.add(addresses)
        return addresses

    def _unreserve(self, addresses: AddressRange) -> None:
        addresses.release()
        self._ledger.ranges.remove(addresses)

    def _rank(self, vbar: VBAR, *, top: bool) -> None:
        self._ranking.put(vbar, top=top)
        self._queues.note_new_rank(vbar._view)

    def _is_on_top(self, vbar: VBAR) -> bool:
        with self._lock:
            return self._ranking.top() is vbar

    def _note_closed(self, model: ModelView) -> None:
        self._ranking.note_closed()
        self._queues.forget(model)

    def _remove(self, model: ModelView, addresses: AddressRange) -> None:
        """A VBAR has been collected, or is closed and empty."""
        self._note_closed(model)
        self._unreserve(addresses)
        self._ranking.remove(model)
        self._ledger.forget_model(model)

    def _all_vbars(self) -> list[VBAR]:
        return self._ranking.all()

    def _resident_bytes(self) -> int:
        return self._ledger.weights.nbytes

    def _buffer_bytes(self) -> int:
        return self._ledger.buffers.nbytes

    def _listen(self, listener: Listener | None) -> None:
        self._listener, self._is_heard = listener, bool(listener) or self._referee.observes

    def _page_size(self, page_size: Size | None) -> int:
        return check_page_size(self._settings.page_size if page_size is None else page_size, self._backend)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError(f"the pager of {self.device} is closed. Make a new one with aimdo.init().")

    def _change(self, **given: object) -> None:
        with self._lock:
            before, settings = self._settings, self._settings.updated(**given)
            try:
                self._configure(settings)
            except BaseException:
                self._take_back(settings, before)
                raise

    def _configure(self, settings: Settings) -> None:
        with self._lock:
            validate(self, settings)
            with self._guard.changing():
                self._adopt(settings)
                settle(self)
                if not self._ledger.within_budget(0):
                    self._ledger.trim()
                    self._staging.drop()

    def _adopt(self, settings: Settings) -> None:
        """This cannot fail, and the next fault acts on it. The caller holds the lock."""
        if settings.policy is not self._referee.policy:
            self._referee = Referee(self, settings.policy)
            self._queues.clear()
        self._settings = settings
        self._listen(self._listener)
        self._ledger.budget, self._ledger.headroom = settings.budget, settings.headroom
        self._next_look = 0.0

    def _take_back(self, settings: Settings, before: Settings) -> None:
        with self._guard.changing():
            if self._settings == settings:  # and not another thread's since
                self._adopt(before)
