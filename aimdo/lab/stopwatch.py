"""Measure the program's own time between two demands, on the host and on the device, without the paging.

Each demand is a `Mark` with two moments: it *arrives*, and when the paging is done the program *resumes*. A
moment is read from the host's clock, and from a timer queued on the program's stream. Whatever lies between
the two is paging or a stall. From one mark's resumption to the next one's arrival is the program's own.

The device reaches a timer some time after the host has queued it. That *lag* tells who waited for whom:

- Little lag at the end of an interval: the device has been idle, so its time is no more than the host's.
- A long lag that vanishes within one interval: the host waited for the device. Where that is the rule for a kind
  of demand, it is taken to hold even when there was no lag to show it. A short lag vanishes anyway while the host
  does its own work, so then only a wait that is *expected* counts.
- A lag of many demands: the host may have been held up by the full queue, so its time is capped.
"""

import statistics
from bisect import bisect_right
from collections import Counter
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple

from aimdo.backends.base import Backend

BEFORE_A_WAIT = 1 / 2
"""The share of an interval that is taken to precede an expected wait."""

_MOST_TIMERS = 1 << 14
_BATCH = 64  # making timers one at a time would disturb the program more
_NO_LAG, _CLEAR_LAG = 25e-6, 100e-6
_LONG_LAG = 5  # times the host's usual interval
_DRIFT = 1e-4  # the most that the two clocks drift apart, in seconds a second
_FULL_QUEUE = 48  # with this many demands queued, the host may have been held up


@dataclass(slots=True)
class Moment:
    host: float
    device: float = 0.0


@dataclass(slots=True)
class Mark:
    arrives: Moment
    resumes: Moment
    overhead: float = 0.0
    """The host's time after `resumes` that went to paging or recording, and not to the program."""


class Interval(NamedTuple):
    host: float
    device: float
    waits: bool
    is_idle: bool = False
    """The device kept up with the host, so `device` is only an upper bound."""


class Stopwatch:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._spare: list[int] = []
        self._unread: list[tuple[Moment, int]] = []  # the first has been read, and the others count from it
        self._start = perf_counter()

    def now(self) -> float:
        return perf_counter() - self._start

    def moment(self) -> Moment:
        backend, moment = self._backend, Moment(self.now())
        if backend.is_ram or backend.is_capturing(stream := backend.current_stream()):
            moment.device = moment.host
        else:
            if not self._spare:
                for _ in range(_BATCH):
                    self._spare.append(backend.create_event(timed=True))
            self._unread.append((moment, timer := self._spare.pop()))
            backend.record(timer, stream)
            if len(self._unread) > _MOST_TIMERS:
                self._read(_MOST_TIMERS // 2)
        return moment

    def close(self) -> None:
        """Wait for the device, and read every timer."""
        try:
            self._read(len(self._unread) - 1)
        finally:
            for timer in self._spare + [timer for _, timer in self._unread]:
                self._backend.destroy_event(timer)
            self._spare, self._unread = [], []

    def _read(self, count: int) -> None:
        for (before, old), (moment, timer) in pairwise(self._unread[: count + 1]):
            moment.device = before.device + self._backend.seconds_between(old, timer)
        self._spare += [timer for _, timer in self._unread[: max(count, 0)]]
        del self._unread[: max(count, 0)]


def intervals(
    marks: Sequence[Mark], kinds: Sequence[Hashable], expected: Container[int] = ()
) -> Iterator[Interval]:
    """Yield the program's own time from each mark to the next.

    `kinds` has the kind of each mark's demand, and `expected` the marks after which programs tend to wait.
    """
    lags = list(_lags(marks))
    hosts = [max(b.arrives.host - a.resumes.host - a.overhead, 0.0) for a, b in pairwise(marks)]
    reached = [mark.arrives.device for mark in marks]
    queued = [
        index - bisect_right(reached, reached[index] - lag, 0, index) for index, (lag, _) in enumerate(lags[:-1])
    ]
    usual = statistics.median([host for host, n in zip(hosts, queued, strict=True) if n < _FULL_QUEUE] or [0.0])

    long_lag, votes = max(_CLEAR_LAG, _LONG_LAG * usual), Counter[Hashable]()
    for kind, ((_, before), (after, _)) in zip(kinds, pairwise(lags), strict=False):
        if before > long_lag:
            votes[kind] += 1 if after < _NO_LAG else -1

    for index, (mark, following) in enumerate(pairwise(marks)):
        host, device = hosts[index], max(following.arrives.device - mark.resumes.device, 0.0)
        before, after = lags[index][1], lags[index + 1][0]
        if after < _NO_LAG and (before > long_lag or votes[kinds[index]] > 0):
            yield Interval(min(host, device), device, waits=True)
        elif after < (_CLEAR_LAG if before < host else _NO_LAG):
            waits = index in expected and votes[kinds[index]] >= 0
            host -= waits * max(before - BEFORE_A_WAIT * host, 0.0)
            yield Interval(host, min(device, host), waits, is_idle=True)
        elif queued[index] >= _FULL_QUEUE:
            yield Interval(min(host, max(device, 2 * usual)), device, waits=False)
        else:
            yield Interval(host, device, waits=False)


def _lags(marks: Sequence[Mark]) -> Iterator[tuple[float, float]]:
    """Yield each mark's lag on arrival and on resuming. The least gap between the clocks so far is no lag."""
    least, when = float("inf"), 0.0
    for mark in marks:
        arrives, resumes = mark.arrives, mark.resumes
        least = min(least + (arrives.host - when) * _DRIFT, arrives.device - arrives.host)
        when = arrives.host
        yield arrives.device - arrives.host - least, resumes.device - resumes.host - least
