"""Wait for the work that uses a region, and for no other, before its pages are unmapped.

An event after each use would slow every hit. So the first eviction waits for the streams that have used its
victim, and switches events on. From then on each use ends with one, until some steps pass without an eviction.

Where the streams are not known, as in a VBAR that a program manages by hand, it waits for the whole device.
"""

from contextlib import suppress
from typing import Protocol

from aimdo.backends.base import Backend
from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.core.lock import PagerLock
from aimdo.errors import DriverError

ANY_STREAM = -1
_DEFAULT_STREAM = 0
_QUIET_STEPS = 3


class Used(Protocol):
    streams: set[int] | None


class LastUsers:
    """Its callers hold the pager's lock."""

    def __init__(self, backend: Backend, lock: PagerLock) -> None:
        self.is_recording = False
        self._backend, self._lock = backend, lock
        self._events: dict[tuple[Used, int], int] = {}  # each follows the last use of a region on a stream
        self._all_events: list[int] = []
        self._spare_events: list[int] = []
        self._quiet_steps = 0
        self._closed = False
        self._drained: dict[int, int] = {}  # for each stream, the change in which it was last waited for

    def add(self, region: Used, stream: int) -> None:
        """Note that work on `stream` is about to use a region."""
        self._drop_event(region, stream)
        if region.streams is not None:
            region.streams.add(stream)

    def remove(self, region: Used, stream: int) -> None:
        """Note that the work on `stream` is done, or that another stream of the region waits for it."""
        self._drop_event(region, stream)
        if region.streams:
            region.streams.discard(stream)

    def forget(self, region: Used) -> None:
        for stream in list(region.streams or ()):
            self.remove(region, stream)

    def record(self, region: Used, stream: int | None = None) -> None:
        """Mark the end of a region's use on `stream`, by default the current one. Failure only costs a wait."""
        stream = self._backend.current_stream() if stream is None else stream
        self._drop_event(region, stream)
        with suppress(DriverError):
            if stream == _DEFAULT_STREAM or not self._backend.is_capturing(stream):
                self._events[region, stream] = self._new_event_on(stream)

    def wait(self, region: Used) -> None:
        """Wait for all queued work that uses an unpinned region."""
        if region.streams and not self._closed:
            self.is_recording, self._quiet_steps = True, 0
        for stream in [ANY_STREAM] if region.streams is None else list(region.streams):
            if not self._is_drained(stream):
                self._wait_on(stream, self._events.get((region, stream)))

    def wait_for_device(self, *, again: bool = False) -> None:
        """Wait for the whole device. Once in each change is enough, because no use can end during one."""
        if not self._backend.pauses and (again or not self._is_drained(ANY_STREAM)):
            self._backend.synchronize()
            self._drained = {ANY_STREAM: self._lock.changes}

    def next_step(self) -> None:
        self._quiet_steps += 1
        if self.is_recording and self._quiet_steps > _QUIET_STEPS:
            self._events, self._spare_events, self.is_recording = {}, list(self._all_events), False

    def close(self) -> None:
        self._events, self._spare_events, self.is_recording = {}, [], False
        self._closed = True
        while self._all_events:
            self._backend.destroy_event(self._all_events.pop())

    def _wait_on(self, stream: int, event: int | None) -> None:
        if event is not None:
            self._backend.finish(event)
        elif self.is_recording and stream in (_DEFAULT_STREAM, self._backend.current_stream()):
            self._backend.finish(event := self._new_event_on(stream))  # another stream may have been destroyed
            self._spare_events.append(event)
            self._drained[stream] = self._lock.changes
        else:
            self.wait_for_device()

    def _is_drained(self, stream: int) -> bool:
        drained_in = self._drained.get(stream), self._drained.get(ANY_STREAM)
        return self._lock.changes in drained_in or bool(self._backend.pauses)

    def _new_event_on(self, stream: int) -> int:
        if not self._spare_events:
            with Uninterrupted():
                self._all_events.append(self._backend.create_event())
                self._spare_events.append(self._all_events[-1])
        self._backend.record(event := self._spare_events.pop(), stream)
        return event

    def _drop_event(self, region: Used, stream: int) -> None:
        if (event := self._events.pop((region, stream), None)) is not None:
            self._spare_events.append(event)
