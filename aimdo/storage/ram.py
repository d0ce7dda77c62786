"""Host copies of weights, page-locked where they already are."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from aimdo.errors import DriverError
from aimdo.sizes import format_size

if TYPE_CHECKING:
    from aimdo.pager import Pager

log = logging.getLogger("aimdo")


@dataclass(eq=False)
class HostCopy:
    address: int
    nbytes: int
    memory: object
    """Whatever keeps the bytes alive."""
    locked: bool | None = None
    """`None` until its first upload."""


class Ram:
    """The host copies of one pager. Each is locked at its first upload, while earlier ones are on their way."""

    def __init__(self, pager: Pager) -> None:
        self._pager = pager
        self._copies: set[HostCopy] = set()
        self._warned = False

    def add(self, copy: HostCopy) -> None:
        with self._pager._guard.changing():
            self._copies.add(copy)
            self._pager._counters.host_bytes += copy.nbytes

    def remove(self, copy: HostCopy) -> None:
        """The caller is changing the pager's books."""
        if copy in self._copies:
            backend, counters = self._pager._backend, self._pager._counters
            if copy.locked is not None:
                backend.synchronize()
            if copy.locked:
                backend.unlock_host(copy.address)
                counters.locked_bytes -= copy.nbytes
            counters.host_bytes -= copy.nbytes
            self._copies.remove(copy)

    def upload(self, copy: HostCopy, start: int, nbytes: int, address: int, stream: int) -> None:
        if copy.locked is None:
            self._lock(copy)
        self._pager._backend.upload(address, copy.address + start, nbytes, stream)
        self._pager._counters.uploaded_bytes += nbytes

    def _lock(self, copy: HostCopy) -> None:
        pager, counters = self._pager, self._pager._counters
        with pager._guard.changing():
            copy.locked = False
            host_budget = pager._settings.host_budget
            if host_budget is not None and counters.locked_bytes + copy.nbytes > host_budget:
                return
            try:
                pager._backend.lock_host(copy.address, copy.nbytes)
            except DriverError as error:
                if not self._warned:
                    self._warned = True
                    log.warning(
                        "page-locking failed with %s locked (%s). Weights that are not locked upload more "
                        "slowly; only speed is affected.",
                        format_size(counters.locked_bytes),
                        error,
                    )
            else:
                copy.locked = True
                counters.locked_bytes += copy.nbytes

    def close(self) -> None:
        with self._pager._guard.changing():
            for copy in list(self._copies):
                self.remove(copy)
