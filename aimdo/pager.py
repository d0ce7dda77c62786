"""The path of a fault, from top to bottom, and `Pager`, which is a user's handle of a device.

A fault asks for a region. If the region is resident, that is a hit. Otherwise it is a miss: the policy admits
the region and names victims, and the page table unmaps those and maps the region. A granted region is pinned.
It has a new signature if its contents were lost. If the policy finds no room, the fault is refused.

A hit only holds the device's mutex. Mapping and unmapping happen within `lock.changing()`, which also postpones
signals. A step is one call of a model, or one iteration of a loop that faults regions by hand.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING

from aimdo import hints, report
from aimdo.core.page_table import PageTable, RegionState
from aimdo.device import Device
from aimdo.errors import DriverError, NoRoom
from aimdo.policy import Policy
from aimdo.policy.naming import Named
from aimdo.stats import Stats
from aimdo.util.display import Shown, Table
from aimdo.util.sizes import Size, format_size, parse_size
from aimdo.vbar import VBAR
from aimdo.vrambuf import Buffer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger("aimdo")


def fault(device: Device, region: RegionState) -> int | None:
    """Make a region resident, pin it, and return its signature. Return `None` if it is refused."""
    is_pinned = False
    try:
        with device.mutex:
            region.last_used = device.faults = device.faults + 1
            region.uses += 1
            if device.is_observed:
                _announce(device, region)
            fits = monotonic() < device.budget.trusted_until or poll_memory(device)
            if fits and region.is_fast_hit:
                region.pins += 1
                is_pinned = True
                return region.signature

            region.mark_stale()
            signature = region.signature if fits and region.resident else _miss(device, region, fits)
            if signature is not None:
                region.pins += 1
                is_pinned = True
                if not region.is_fast_hit:
                    region.mark_stale()
            return signature
    except BaseException:  # after a Ctrl-C on the way out, the caller would never know of the pin
        if is_pinned:
            region.unpin()
        with device.mutex:
            region.mark_stale()
        raise


def _announce(device: Device, region: RegionState) -> None:
    """Tell the recording and the policy of a fault, before it is granted or refused."""
    if not region.table.closed:
        if device.listener and not region.table.is_managed:
            device.listener.faulted(region)
        if device.policy.observes:
            region.mark_stale()
            device.lock.while_reading(device.policy.on_use, region)


def poll_memory(device: Device) -> bool:
    """Read free memory if that is due. Return true if it is not short and no clean-up is queued."""
    return device.budget.poll(has_deferred_work=bool(device.lock.deferred))


def _miss(device: Device, region: RegionState, fits: bool) -> int | None:
    """Grant or refuse a region. This is for a miss, and for a hit when not all that is resident `fits`."""
    budget, table = device.budget, region.table
    table.check_open()
    # Outside any model's call, a second refusal of a region shows that a new iteration has begun.
    is_new_lap = region.refused_in == (budget.step, table.promotions) and not budget.callers

    admitted = signature = None
    if fits and not is_new_lap:  # a refusal changes nothing, so try to find it before the cost of a change
        if region.is_above_watermark() or device.policy.has_put_off(region):
            admitted = False
        elif budget.is_current and region.absent_bytes():
            admitted = device.lock.while_reading(device.policy.admit, region)
    if admitted is not False:
        with device.lock.changing():
            if is_new_lap:
                device.next_step(table, is_lap=True)
            signature = _grant(device, region, bool(admitted))
    region.was_refused = signature is None
    if signature is None:
        region.refused_in = budget.step, table.promotions
        if device.listener:
            device.listener.refused(region)
    return signature


def _grant(device: Device, region: RegionState, admitted: bool) -> int | None:
    """Make a region resident and return its signature, if there is room."""
    device.evictor.shrink_to_fit()
    if region.is_above_watermark() or not _map(device, region, admitted):
        return None
    try:
        signature = region.table.make_resident(region)
    except NoRoom:
        device.budget.note_refusal(region.nbytes)
        return None
    device.policy.tell()
    return signature


def _map(device: Device, region: RegionState, admitted: bool) -> bool:
    """Map the pages that a region lacks, if the policy admits it and finds room for them."""
    budget, policy, table = device.budget, device.policy, region.table
    if not region.absent_bytes():
        return True
    if not (table.addresses.is_virtual or table.is_managed):  # the region would move, and its user cannot follow
        return False
    if budget.room_for_weights < region.absent_bytes() + table.addresses.absent_bytes(range(region.pages.stop)):
        budget.trim_for_weights(sparingly=policy.trims_sparingly)
    if not (admitted or policy.admit(region)):
        return False

    cause = f"{policy.name} made room for {region.name} of {table.name}"
    for is_last_try in False, True:  # the driver may have less memory than it has reported
        policy.evict(lambda: policy.room_wanted(region) - budget.room_for_weights, cause)
        missing = region.absent_bytes()
        if region.is_above_watermark() or budget.room_for_weights < missing:
            return False
        try:
            table.map(region)
            return True
        except NoRoom:
            budget.note_refusal(missing)
        except DriverError as error:
            if is_last_try:
                log.warning("%r is refused, because its pages cannot be mapped: %s", region.name, error)
    return False


def fault_all(
    device: Device, regions: Sequence[RegionState], request: RegionState | None = None
) -> list[int] | None:
    """Fault several regions and return their signatures. If one is refused, pin none and return `None`.

    The policy sees a miss for each absent region, or one miss for `request`, which spans them all.
    """
    with device.mutex:
        pins, signatures = [region.pins for region in regions], list[int]()
        try:
            if request is None or all([region.resident for region in regions]):  # noqa: C419  (a list is quicker)
                pin = fault
            else:
                for region in regions:
                    count_use(device, region)
                if not _miss(device, request, poll_memory(device)):
                    return None
                pin = _pin
            for region in regions:
                if not (signature := pin(device, region)):
                    return None
                signatures.append(signature)
            return signatures
        finally:
            if len(signatures) < len(regions):
                for region, before in zip(regions, pins, strict=True):
                    if region.pins > before:
                        region.unpin()


def count_use(device: Device, region: RegionState) -> None:
    """Count a use and announce it. `fault` has this inline, because a call would slow a hit."""
    region.last_used = device.faults = device.faults + 1
    region.uses += 1
    region.mark_stale()
    _announce(device, region)


def _pin(device: Device, region: RegionState) -> int | None:
    """Grant and pin a region whose use has been counted."""
    signature = _miss(device, region, poll_memory(device))
    region.pins += signature is not None
    region.mark_stale()
    return signature


def prefetch(device: Device, region: RegionState, *, admitted: bool = False) -> int | None:
    """Make a region resident ahead of its use, and pin it for its upload. This does not count as a use."""
    with device.lock.changing():
        region.last_used = device.faults
        region.mark_stale()
        signature = _grant(device, region, admitted)
        region.pins += signature is not None
        region.mark_stale()
        return signature


def guess(device: Device, region: RegionState) -> int | None:
    """Do as `prefetch`, for a region that the policy has named. As with a miss, a refusal is found cheaply."""
    with device.mutex:
        try:
            device.is_prefetching, admitted = True, False
            if region.is_above_watermark():
                return None
            if device.budget.is_current and region.absent_bytes():
                admitted = device.lock.while_reading(device.policy.admit, region)
                if not admitted:
                    return None
            return prefetch(device, region, admitted=admitted)
        finally:
            device.is_prefetching = False


def _set_by_init(name: str) -> property:
    """Return a property that refuses any use. Without it, an assignment would seem to work and do nothing."""

    def refuse(pager: Pager, value: object = None) -> None:
        raise AttributeError(f"a pager has no `{name}`. Set it with aimdo.init({pager.device!r}, {name}=...).")

    return property(refuse, refuse)


class Pager(Shown):
    """The memory of one device. Made by `aimdo.init`."""

    headroom, allocator, page_size, host_budget, compress = map(
        _set_by_init, ["headroom", "allocator", "page_size", "host_budget", "compress"]
    )

    def __init__(self, device: Device) -> None:
        self.device = device.name
        self._device = device
        self._vbars: weakref.WeakValueDictionary[PageTable, VBAR] = weakref.WeakValueDictionary()

    @property
    def budget(self) -> int | None:
        """The most that this process holds on the device. `None` follows free memory."""
        return self._device.settings.budget

    @budget.setter
    def budget(self, budget: Size | None) -> None:
        self._device.change_settings(budget=budget)

    @property
    def policy(self) -> Policy:
        return self._device.settings.policy

    @policy.setter
    def policy(self, policy: Named) -> None:
        self._device.change_settings(policy=policy)

    @property
    def vbars(self) -> list[VBAR]:
        """The open VBARs, from the highest priority to the lowest."""
        return [self._vbar_of(table) for table in self._device.ranking.open() if table.owner() is not None]

    def vbar(self, size: Size, name: str | None = None, page_size: Size | None = None) -> VBAR:
        """Reserve addresses for a model, with the highest priority."""
        nbytes = parse_size(size, "a VBAR's size")
        with self._device.lock.changing():
            table = self._device.open_table(nbytes, name, page_size)
            table.belong_to(vbar := self._vbar_of(table))
            return vbar

    def buffer(self, max_size: Size, page_size: Size | None = None) -> Buffer:
        """Reserve addresses for memory that grows, a page at a time, up to `max_size`."""
        return Buffer(self._device, parse_size(max_size, "a buffer's max_size"), page_size)

    def hint(self, **values: object) -> None:
        """Tell the policy what the program knows, such as the next router's scores. A recording keeps it.

        Each value is what JSON can hold, or a tensor or an array, which becomes a list.
        """
        hints.give(self._device, hints.encode(values))

    def plot(self, kind: str = "pages") -> Figure:
        """Return a matplotlib figure of what is resident now: the "pages" of each model, or its "experts"."""
        figure: Figure = report.plot(self._device, kind)
        return figure

    def reset_watermark_limits(self) -> None:
        self._device.reset_watermark_limits()

    def stats(self) -> Stats:
        return self._device.stats()

    def why(self, name: str) -> str:
        """Say why a weight is resident or not. `name` is as in its model, or "model/name"."""
        return report.why(self._device, name)

    def check(self) -> None:
        """Raise `AssertionError` if the accounting contradicts itself."""
        self._device.check()

    def close(self) -> None:
        """Close every VBAR and buffer. Offloaded models keep their weights, and can be restored.

        If this raises, the pager is closed all the same, and another call gives back what is left.
        """
        self._device.close()

    def __enter__(self) -> Pager:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Pager of {self.device}: {format_size(self._device.budget.used)} used>"

    def _table(self) -> Table:
        return report.of_device(self._device)

    def _vbar_of(self, table: PageTable) -> VBAR:
        return self._vbars.get(table) or self._vbars.setdefault(table, VBAR(self._device, table, fault))
