"""The simulated device. It only advances clocks: one for the host, one for the compute, and one for the link."""

import itertools
import math
from typing import Any

from aimdo.backends.base import Backend, Memory
from aimdo.core.budget import TorchUsage
from aimdo.device import Device
from aimdo.lab.records import Hardware
from aimdo.util.sizes import MiB

COMPUTE, COPY = 0, 1
_BOUNDLESS = 1 << 60
_COPY_US = 3.0  # the fixed cost of a copy, whatever its size


def granularity(*page_sizes: int) -> int:
    """Return a GPU's mapping granularity, or a finer one if the pages need it."""
    return math.gcd(2 * MiB, *page_sizes)


class VirtualBackend(Backend):
    """Times are in microseconds. It never runs out of memory, so only the budget limits the pager."""

    name = "the simulated device"
    poll_seconds = math.inf
    records_device = True

    def __init__(self, hardware: Hardware, page_sizes: list[int]) -> None:
        self.hardware, self.granularity = hardware, granularity(*page_sizes)
        self.host = 0.0
        self.streams = [0.0, 0.0]  # when each will have done all that is queued
        self.latest_copy = 0.0, 0.0  # its start and its duration
        self._events: dict[int, float] = {}
        self._numbers = itertools.count(1)

    def memory(self) -> Memory:
        return Memory(_BOUNDLESS, _BOUNDLESS)

    def reserve(self, nbytes: int) -> int:
        return 0

    def map(self, address: int, nbytes: int) -> None:
        self.host += self.hardware.map_us

    def unmap(self, address: int, nbytes: int) -> None:
        self.host += self.hardware.unmap_us

    def upload(self, address: int, source: int, nbytes: int, stream: int) -> None:
        streams, lasts = self.streams, _COPY_US + nbytes / self.hardware.link * 1e6
        start = max(self.host, streams[stream], streams[COPY])
        streams[stream] = streams[COPY] = start + lasts
        self.latest_copy = start, lasts
        if not self.hardware.overlaps:
            self.synchronize()

    def synchronize(self) -> None:
        self.host = max(self.host, *self.streams)

    def current_stream(self) -> int:
        return COMPUTE

    def is_capturing(self, stream: int) -> bool:
        return False

    def create_stream(self) -> int:
        return COPY

    def create_event(self, *, timed: bool = False) -> int:
        return next(self._numbers)

    def record(self, event: int, stream: int) -> None:
        self._events[event] = self.streams[stream]

    def record_device(self, event: int) -> None:
        self._events[event] = max(self.streams)

    def wait(self, stream: int, event: int) -> None:
        if (done := self._events.get(event, 0.0)) > self.streams[stream]:
            self.streams[stream] = done

    def finish(self, event: int) -> None:
        self.host = max(self.host, self._events.get(event, 0.0))

    def _nothing(self, *arguments: Any, **keywords: Any) -> Any:
        """Stand in for the calls that take no time, and for those that a replay never makes."""

    release = destroy_stream = destroy_event = lock_host = unlock_host = _nothing
    download = is_done = seconds_between = _nothing


class VirtualStore:
    """A stand-in for a `Store` in which every weight is in page-locked RAM."""

    def __init__(self, device: Device) -> None:
        self._backend, self._counters = device.backend, device.counters

    def upload(self, copy: object, start: int, nbytes: int, address: int, stream: int, streamed: bool) -> None:
        self._backend.upload(address, 0, nbytes, stream)
        self._counters.uploaded_bytes += nbytes

    def remove(self, copy: object) -> bool:
        return False

    def _nothing(self, *arguments: Any, **keywords: Any) -> Any:
        """Stand in for the calls that take no time."""

    new_cache = add = expect = first_difference = make_locked = locked_address = can_lock = _nothing
    begin_call = end_call = release = apply_host_budget = close = _nothing


class VirtualTorch:
    """A stand-in for torch's allocator, which holds as much as the trace says."""

    asks_first = True
    reserve = held = 0

    def usage(self) -> TorchUsage:
        return TorchUsage(self.held)

    def trim(self) -> None:
        pass
