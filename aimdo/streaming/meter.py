"""Time a model's calls, their traffic and their waits, for a policy that decides what to compress."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from statistics import median_low
from typing import NamedTuple

from aimdo.errors import DriverError
from aimdo.streaming.streamer import Streamer

SHARE_OF_TIME = 0.02
"""Work for compression may hold up the calls for this share of their time."""

_RECENT = 8  # calls
_MOST_PENDING = 4
_MOST_TIMERS = 4096  # in a call


class _Traffic(NamedTuple):
    uploaded: float
    read_seconds: float  # for which the host waited for files


class _Call(NamedTuple):
    timers: list[int]  # at its start, in pairs around its waits, and at its end
    read_seconds: float | None  # None if its waits were not timed


class Meter:
    """For one model. It never waits for the device. Its callers hold the streamer's lock."""

    def __init__(self, streamer: Streamer) -> None:
        self.total_seconds = 0.0  # of all the calls that have been timed
        self.wait_seconds: float | None = None  # for streamed weights, in the latest call that timed them
        self.mark: Callable[[int], None] | None = None  # for `Ring.claim`, while waits are timed
        self._streamer, self._backend = streamer, streamer.device.backend
        self._seconds: deque[float] = deque(maxlen=_RECENT)
        self._without_waits: deque[float] = deque(maxlen=_RECENT)  # as far as those were timed
        self._traffic: deque[_Traffic] = deque(maxlen=_RECENT)  # for each byte that did not fit
        self._pending: deque[_Call] = deque()
        self._timers: list[int] = []  # of the current call
        self._before = _Traffic(0, 0.0)
        self._is_first = True  # the first call uploads everything, so its time says nothing of the next

    def read_timers(self) -> None:
        between = self._backend.seconds_between
        with suppress(DriverError):  # then the time stays unknown
            while self._pending and all(map(self._backend.is_done, reversed(self._pending[0].timers))):
                timers, read_seconds = self._pending.popleft()
                self._give_back(timers)
                self.total_seconds += (seconds := between(timers[0], timers[-1]))
                waits = 0.0
                if read_seconds is not None:
                    waits = self.wait_seconds = read_seconds + sum(map(between, timers[1:-1:2], timers[2:-1:2]))
                if not self._is_first:
                    self._seconds.append(seconds)
                    self._without_waits.append(seconds - waits)
                self._is_first = False

    def begin(self, resident_bytes: int, *, times_waits: bool = False) -> None:
        timers, self._timers = self._timers, []
        self._give_back(timers)
        if len(self._pending) < _MOST_PENDING:
            self._mark(self._backend.current_stream())
        self.mark = self._mark if times_waits and self._timers else None
        self._before = self._totals(resident_bytes)

    def end(self, resident_bytes: int, absent_bytes: int) -> None:
        """End a call that has completed. `absent_bytes` did not fit, or 0 if its traffic tells nothing."""
        pairs = zip(self._totals(resident_bytes), self._before, strict=True)
        traffic = _Traffic(*(max(now - before, 0) for now, before in pairs))
        if count := len(self._timers):
            self._mark(self._backend.current_stream(), is_last=True)
            if len(self._timers) > count:
                timers, self._timers = self._timers, []
                self._pending.append(_Call(timers, traffic.read_seconds if self.mark else None))
        self.mark = None
        if absent_bytes > 0:
            self._traffic.append(_Traffic(*(each / absent_bytes for each in traffic)))

    @property
    def step_seconds(self) -> float:
        """The time of the quickest recent call, or 0. The others may have been prompts, or had to upload more."""
        return min(self._seconds, default=0.0)

    @property
    def latest_seconds(self) -> float:
        return self._seconds[-1] if self._seconds else 0.0

    @property
    def compute_seconds(self) -> float:
        """The least that a recent call would have taken without its waits."""
        return min(self._without_waits, default=0.0)

    def link_seconds(self, absent_bytes: int, link: float) -> float:
        """Return how long a call would keep the link busy, if that many plain bytes did not fit."""
        each_byte = [each.uploaded / link + each.read_seconds for each in self._traffic]
        return max(absent_bytes, 0) * median_low(each_byte or [1 / link])

    def _mark(self, stream: int, *, is_last: bool = False) -> None:
        if is_last or len(self._timers) <= _MOST_TIMERS:
            with suppress(DriverError):
                self._backend.record(timer := self._streamer.timers.take(), stream)
                self._timers.append(timer)

    def _give_back(self, timers: list[int]) -> None:
        for timer in timers:
            self._streamer.timers.give_back(timer)

    def _totals(self, resident_bytes: int) -> _Traffic:
        """Uploads that add to what is resident are not counted, because they do not come with every call."""
        streamer = self._streamer
        return _Traffic(streamer.device.counters.uploaded_bytes - resident_bytes, streamer.source.read_seconds)
