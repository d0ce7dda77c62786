"""The simulated device. It only advances clocks: one for the host, one for the compute, and one for the link."""

import itertools
import math
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

from aimdo.backends.base import Backend, Memory
from aimdo.core.budget import TorchUsage
from aimdo.device import Device
from aimdo.lab.records import Hardware
from aimdo.streaming.source import Packer
from aimdo.util.sizes import MiB

COMPUTE, COPY = 0, 1
_BOUNDLESS = 1 << 60
_COPY_US = 3.0  # the fixed cost of a copy, whatever its size
_LOCKED_IN_A_MICROSECOND = 25e3  # bytes
_WRITE = 0.3  # the host's time to bring an address table up to date, over that of a miss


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
        self.spent: defaultdict[str, float] = defaultdict(float)  # by the fields of `Stalls`, until it is cleared
        self.streams = [0.0]  # when each will have done all that is queued. The first that is created is `COPY`
        self.latest_copy = self.latest_kernel = 0.0, 0.0  # the start and the duration
        self.recent: set[int] = set()  # the events that have been recorded in this step
        self._events: dict[int, float] = {}
        self._numbers, self._latest = itertools.count(1), 0  # the event that was recorded last

    def spend(self, cause: str, host_us: float) -> None:
        if host_us > 0:
            self.host += host_us
            self.spent[cause] += host_us

    def _wait_until(self, at_us: float, cause: str = "waiting") -> None:
        if at_us > self.host:
            self.spent[cause] += at_us - self.host
            self.host = at_us

    def memory(self) -> Memory:
        return Memory(_BOUNDLESS, _BOUNDLESS)

    def reserve(self, nbytes: int) -> int:
        return 0

    def map(self, address: int, nbytes: int) -> None:
        self.spend("mapping", self.hardware.map_us)

    def unmap(self, address: int, nbytes: int) -> None:
        self.spend("mapping", self.hardware.unmap_us)

    def upload(self, address: int, source: int, nbytes: int, stream: int) -> None:
        streams, lasts = self.streams, _COPY_US + nbytes / self.hardware.link * 1e6
        start = max(self.host, streams[stream], streams[COPY])
        streams[stream] = streams[COPY] = start + lasts
        self.latest_copy = start, lasts
        if not self.hardware.overlaps:
            self._wait_until(max(streams), "link")

    def synchronize(self) -> None:
        self._wait_until(max(self.streams))

    def current_stream(self) -> int:
        return COMPUTE

    def is_capturing(self, stream: int) -> bool:
        return False

    def create_stream(self) -> int:
        self.streams.append(0.0)
        return len(self.streams) - 1

    def create_event(self, *, timed: bool = False) -> int:
        return next(self._numbers)

    def record(self, event: int, stream: int) -> None:
        self._events[event], self._latest = max(self.streams[stream], self.host), event
        self.recent.add(event)

    def record_device(self, event: int) -> None:
        self._events[event] = max(self.streams)

    def wait(self, stream: int, event: int) -> None:
        if (done := self._events.get(event, 0.0)) > self.streams[stream]:
            self.streams[stream] = done

    def finish(self, event: int) -> None:
        self._wait_until(self._events.get(event, 0.0))

    def is_done(self, event: int) -> bool:
        """Those of earlier steps are, for a real host cannot queue as far ahead as this one."""
        return not (event == self._latest or event in self.recent) or self._events[event] <= self.host

    def is_idle(self, stream: int) -> bool:
        """An eviction asks this once it has chosen its victim, but the host pays for that only at the unmap."""
        return self.streams[stream] <= self.host + self.hardware.evict_us

    def seconds_between(self, first: int, second: int) -> float:
        return (self._events[second] - self._events[first]) / 1e6

    def compute(self, host_us: float, device_us: float) -> None:
        """Launch a kernel of aimdo's own."""
        self.spend("paging", host_us)
        self.spent["packing"] += device_us
        self.latest_kernel = start, _ = max(self.host, self.streams[COMPUTE]), device_us
        self.streams[COMPUTE] = start + device_us

    def download(self, target: int, address: int, nbytes: int, stream: int, *, waits: bool = True) -> None:
        self.streams[stream] = max(self.host, self.streams[stream]) + nbytes / self.hardware.link * 1e6
        self._wait_until(self.streams[stream] * waits)

    def _nothing(self, *arguments: Any, **keywords: Any) -> Any:
        """Stand in for the calls that take no time, and for those that a replay never makes."""

    def allocate(self, nbytes: int) -> int:
        return 0

    def device_address(self, address: int) -> int:
        return address

    def write(self, address: int, data: bytes, stream: int) -> None:
        self.spend("paging", _WRITE * self.hardware.miss_us)

    free = release = destroy_stream = destroy_event = lock_host = unlock_host = _nothing


class VirtualStore:
    """A stand-in for a `Store` in which every weight is in page-locked RAM."""

    read_seconds, uploaded_bytes = 0.0, 0
    is_warming_up = False  # then packed copies come at once, since a few steps stand for many

    def __init__(self, device: Device, packer: Packer) -> None:
        self._backend: Any = device.backend
        self._counters, self.packer = device.counters, packer

    def upload(self, copy: object, start: int, nbytes: int, address: int, stream: int, streamed: bool) -> None:
        self._backend.upload(address, 0, nbytes, stream)
        self._counters.uploaded_bytes += nbytes
        self.uploaded_bytes += nbytes

    def remove(self, copy: Any) -> bool:
        if copy:
            copy.is_filled, copy.locked, copy.memory = False, False, None
        return False

    def locked_address(self, copy: object) -> int:
        return 0

    def has_room_to_pack(self, plain: object, nbytes: int) -> bool:
        return True

    def new_packed(self, plain: object, nbytes: int) -> Any:
        return SimpleNamespace(nbytes=nbytes, address=0, memory=True, is_ready=True, is_filled=False, locked=False)

    @property
    def locking_rate(self) -> float:
        return _LOCKED_IN_A_MICROSECOND * 1e6

    def lock_packed(self, copy: Any) -> bool:
        self._backend.host += 0 if self.is_warming_up else copy.nbytes / _LOCKED_IN_A_MICROSECOND
        copy.locked = True
        return True

    def note_packed(self, copy: Any, plain: object) -> None:
        copy.is_filled = True

    def _nothing(self, *arguments: Any, **keywords: Any) -> Any:
        """Stand in for the calls that take no time."""

    new_cache = add = expect = first_difference = make_locked = can_lock = _nothing
    warm_packed = begin_call = end_call = release = apply_host_budget = close = _nothing


class VirtualTorch:
    """A stand-in for torch's allocator, which holds as much as the trace says."""

    asks_first = True
    reserve = segment = held = 0

    def usage(self) -> TorchUsage:
        return TorchUsage(self.held)

    def trim(self) -> None:
        pass
