"""Free the memory of objects that the program has dropped.

An offloaded module sits in reference cycles, so `del` does not free it, and Python's own collection may be long
in coming. And its finalisers, which can run on any thread, must leave some work for later.
"""

import gc
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.core.services import Services
from aimdo.errors import DriverError

# Optional collections take this share of the time at most, after a burst of this many seconds.
_SHARE, _BURST = 0.05, 2.0


class Garbage:
    def __init__(self, services: Services) -> None:
        self.deferred: deque[Callable[[], object]] = deque()  # work that needs the lock of operations
        self._services = services
        self._paid_off_at = 0.0  # when the collections so far will be within their share

    def collect(self) -> None:
        """Run a full garbage collection, and then the clean-up that its finalisers have queued."""
        with Uninterrupted():  # what a signal handler raises within a finaliser is lost
            gc.collect()
        with self._services.lock.changing():
            pass

    def collect_if_affordable(self) -> None:
        start = monotonic()
        if self._paid_off_at < start + _BURST / _SHARE:
            self.collect()
            self._paid_off_at = max(self._paid_off_at, start) + (monotonic() - start) / _SHARE

    def run_deferred(self) -> None:
        """Do the deferred work, without the mutex held. What the driver refuses is left for the next time."""
        if self.deferred:
            with self._services.lock.operations, suppress(DriverError):
                while self.deferred and not self._services.closed and self._services.backend.can_wait():
                    self.deferred[0]()
                    self.deferred.popleft()
