"""Models that the program has dropped, and that the pager has not heard the last of.

An offloaded module sits in reference cycles, so `del` does not free it, and Python's own collection may be long
in coming. And its finalisers, which can run on any thread, must leave some work for later.
"""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from aimdo.errors import DriverError
from aimdo.util.interrupts import Uninterrupted

if TYPE_CHECKING:
    from aimdo.pager import Pager

# Collections that no refusal calls for take this share of the time at most, after a burst of this many seconds.
_SHARE, _BURST = 0.05, 2.0


class Leftovers:
    def __init__(self, pager: Pager) -> None:
        self.deferred: deque[Callable[[], object]] = deque()  # work that needs the streamer's lock
        self._pager = pager
        self._paid_off_at = 0.0  # when the collections so far will be within their share

    def collect(self) -> None:
        """Free the dropped models. It takes as long as a full garbage collection."""
        with Uninterrupted():  # what a handler raises within a finaliser is lost
            gc.collect()
        with self._pager._guard.changing():  # which does what their finalisers have queued
            pass

    def collect_for_new_model(self) -> None:
        """Only if there are others, and they may have run."""
        start = monotonic()
        if self._pager._faults and len(self._pager._ranking) and self._paid_off_at < start + _BURST / _SHARE:
            self.collect()
            self._paid_off_at = max(self._paid_off_at, start) + (monotonic() - start) / _SHARE
        self.do_deferred()

    def do_deferred(self) -> None:
        """The caller does not hold the pager's lock. What the driver refuses is left for the next time."""
        if self.deferred and (streamer := self._pager._streamer):
            with streamer.lock, suppress(DriverError):
                while self.deferred and not self._pager._closed and self._pager._backend.can_wait():
                    self.deferred[0]()
                    self.deferred.popleft()
