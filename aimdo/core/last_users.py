"""Wait for the work that uses a region, and for no other, before its pages are unmapped.

An event after each use would slow every hit. So the first eviction waits for the streams that have used its
victim. If one is busy, it switches events on. From then on each use ends with one, until some steps pass in which
no eviction finds a stream busy. They are idle if the host bounds the step, and then events would only slow it.

Where the streams are not known, as in a VBAR that a program manages by hand, an eviction sets a *mark*: an event
for all streams. It waits for the first mark since its victim was unpinned, which is usually an old one.
"""

from collections import deque
from contextlib import suppress
from typing import Any, Protocol

from aimdo.backends.base import Backend
from aimdo.core.event_pool import EventPool
from aimdo.core.lock import PagerLock
from aimdo.errors import DriverError

ANY_STREAM = -1
_DEFAULT_STREAM = 0
_QUIET_STEPS = 3
_MOST_MARKS = 256


class Used(Protocol):
    streams: set[int] | None
    unpinned_at: int


class Readers:
    """The kernels that may read any of several regions without a pin on each. It is used as a region is."""

    def __init__(self) -> None:
        self.streams: set[int] | None = set()
        self.unpinned_at = 0
        self.evictions = 0  # of those regions

    def join(self, region: Any) -> None:
        """Have each eviction of a region wait for these kernels, and count it."""
        if self not in region.readers:
            region.readers += (self,)


class LastUsers:
    """Its callers hold the pager's lock."""

    def __init__(self, backend: Backend, lock: PagerLock) -> None:
        self.is_recording = False
        self._backend, self._lock = backend, lock
        self._events: dict[tuple[Used, int], int] = {}  # each follows the last use of a region on a stream
        self._pool = EventPool(backend)
        self._quiet_steps = 0
        self._closed = False
        self._drained: dict[int, int] = {}  # for each stream, the change in which it was last waited for
        self.marks = 0  # how many have been set
        self._marks: deque[tuple[int, int]] = deque()  # the number and event of those not yet waited for
        self._passed = self._useless = 0  # up to these numbers, marks are done, and say nothing of a victim
        self._marked_in = -1  # a change

    def add(self, region: Used, stream: int) -> None:
        """Note that work on `stream` is about to use a region."""
        self._drop_event(region, stream)
        if region.streams is not None:
            region.streams.add(stream)
        region.unpinned_at = self.marks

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

    def wait(self, *regions: Used) -> None:
        """Wait for all queued work that uses unpinned regions."""
        for region in regions:
            self._drain(region)

    def _drain(self, region: Used) -> None:
        for stream in [ANY_STREAM] if region.streams is None else list(region.streams):
            if self._is_drained(stream):
                continue
            if stream == ANY_STREAM:
                self._wait_for_mark(after=max(region.unpinned_at, self._useless))
            else:
                self._wait_on(stream, self._events.get((region, stream)))

    def distrust_marks(self) -> None:
        """Note that regions may have been used without pins, as those below a watermark limit can be."""
        self._useless = self.marks

    def wait_for_device(self, *, again: bool = False) -> None:
        """Wait for the whole device. Once in each change is enough, because no use can end during one."""
        if not self._backend.pauses and (again or not self._is_drained(ANY_STREAM)):
            self._backend.synchronize()
            self._drained = {ANY_STREAM: self._lock.changes}
            self._passed = self.marks = self.marks + 1

    def next_step(self) -> None:
        self._quiet_steps += 1
        if self.is_recording and self._quiet_steps > _QUIET_STEPS:
            self._events, self.is_recording = {}, False
            self._marks.clear()
            self._pool.give_back_all()

    def close(self) -> None:
        self._events, self.is_recording = {}, False
        self._closed = True
        self._marks.clear()
        self._pool.close()

    def _wait_on(self, stream: int, event: int | None) -> None:
        backend = self._backend
        is_alive = not self._closed and stream in (_DEFAULT_STREAM, backend.current_stream())  # others may be gone
        if not (is_alive and backend.can_wait() and backend.is_idle(stream)):
            self.is_recording, self._quiet_steps = not self._closed, 0
        if event is not None:
            backend.finish(event)
        elif is_alive:
            backend.finish(event := self._new_event_on(stream))
            self._pool.give_back(event)
            self._drained[stream] = self._lock.changes
        else:
            self.wait_for_device()

    def _wait_for_mark(self, after: int) -> None:
        marks = self._marks
        while marks and (marks[0][0] <= self._passed or len(marks) > _MOST_MARKS):
            self._pool.give_back(marks.popleft()[1])
        if self._backend.records_device and self._marked_in != self._lock.changes and not self._closed:
            self._backend.record_device(event := self._pool.take())
            self.marks, self._marked_in = self.marks + 1, self._lock.changes
            marks.append((self.marks, event))
        if self._passed <= after:
            if first := next((mark for mark in marks if mark[0] > after), None):
                self._backend.finish(first[1])
                self._passed = first[0]
            else:
                self.wait_for_device()

    def _is_drained(self, stream: int) -> bool:
        drained_in = self._drained.get(stream), self._drained.get(ANY_STREAM)
        return self._lock.changes in drained_in or bool(self._backend.pauses)

    def _new_event_on(self, stream: int) -> int:
        self._backend.record(event := self._pool.take(), stream)
        return event

    def _drop_event(self, region: Used, stream: int) -> None:
        if (event := self._events.pop((region, stream), None)) is not None:
            self._pool.give_back(event)
