"""Experts that a kernel gathers, on the simulated device. Or the host waits for the routing, and faults each."""

import ctypes
from collections.abc import Sequence

from aimdo.lab.records import Event
from aimdo.lab.trace import Trace
from aimdo.lab.virtual import COMPUTE, COPY, VirtualBackend
from aimdo.lab.virtual_packer import LAUNCH_US
from aimdo.streaming.weight import Use, Weight

_EXPERT_US = 30.0  # the host's time to copy one expert without the kernel
_KERNEL_US, _COPIED_IN_A_MICROSECOND = 2.0, 1.2e6  # on the device


def _copy_us(nbytes: int) -> float:
    return _KERNEL_US + nbytes / _COPIED_IN_A_MICROSECOND


def share_a_launch(first: Event | None, second: Event | None) -> bool:
    """Return whether one kernel gathers two uses in a row. Only the last use of a launch has times."""
    if not (first and second and first.gathered and second.gathered):
        return False
    return first.subject == second.subject and not (first.host_us or first.device_us or first.waits)


def without_kernel(trace: Trace, warm_up: Sequence[Event], events: Sequence[Event]) -> list[list[Event]]:
    """Return both lists as they are if the host waits for the routing, and torch holds any whole stack."""
    stack = max((trace.weights[event.subject].nbytes for event in trace.events if event.grouped), default=0)
    first = [Event("memory")] * bool(stack)
    lists = ([*first, *warm_up], events) if warm_up else ([], [*first, *events])
    return [_waiting(each, stack) for each in lists]


def _waiting(events: Sequence[Event], stack_bytes: int) -> list[Event]:
    changed: list[Event] = []
    for before, event in zip([None, *events], events, strict=False):
        if event.gathered:
            if before and not share_a_launch(before, event):
                changed[-1] = changed[-1]._replace(waits=True)
            host_us, device_us = event.host_us + _EXPERT_US, round(event.device_us + _copy_us(event.nbytes), 1)
            event = event._replace(host_us=host_us, device_us=device_us, gathered=False, grouped=False)
        elif event.kind == "memory":
            event = event._replace(nbytes=event.nbytes + stack_bytes)
        changed.append(event)
    return changed


def launch(backend: VirtualBackend, uses: Sequence[Use], speed: float) -> list[tuple[Use, float, float]]:
    """Gather some slices of a weight. Return those that cross the link, each with its start and its duration."""
    weight: Weight = uses[0].weight
    routing, missed = weight.model.routing, []
    table = routing.table(weight, len(weight.slices))

    def kernel() -> None:
        counts, streams = (ctypes.c_int64 * 2 * table.parts).from_address(table.counts_address), backend.streams
        backend.spend("paging", LAUNCH_US)
        backend.spent["packing"] += (lasts := _copy_us(sum(use.stop - use.start for use in uses)) / speed)
        streams[COMPUTE] = max(backend.host, streams[COMPUTE]) + lasts
        for use in uses:
            (place,), count = use.places(), counts[use.start // (use.stop - use.start)]
            count[0] += 1
            if not place.is_filled:
                count[1] += (nbytes := use.sent_span()[1])
                start, lasts = max(streams[COMPUTE], streams[COPY]), nbytes / backend.hardware.link * 1e6
                streams[COMPUTE] = streams[COPY] = start + lasts
                missed.append((use, start, lasts))

    weight.model.arranger.note_routing()
    weight.model.check_encoding(weight)
    weight.model.arranger.place(weight)
    routing.launch(weight, table, kernel)
    return missed
