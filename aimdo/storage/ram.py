"""The books of host memory: what is in RAM, what is page-locked, and how much more there may be."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from time import monotonic

from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms.ram import SystemMemory
from aimdo.device import Device
from aimdo.errors import DriverError
from aimdo.storage.copies import HostCopy, Loan
from aimdo.util.sizes import format_size

log = logging.getLogger("aimdo")

DEFAULT_SHARE = 0.75
"""Without a `host_budget`, the cache takes this much of the memory that it could have."""

_POLL_SECONDS = 0.5


class Ram:
    """One for each pager. Methods that change a copy are called while the pager's books are changing."""

    def __init__(self, device: Device) -> None:
        self._device, self._backend, self._counters = device, device.backend, device.counters
        self.copies: set[HostCopy] = set()
        self._own_bytes = 0  # those that are no cache, and so cannot be given back
        self._anonymous_bytes = 0  # of the cache, those that are not a file's pages
        self._system = SystemMemory()
        self._default_limit, self._next_poll = 0, 0.0
        self._warnings: set[str] = set()

    @property
    def limit(self) -> int:
        """The most that `host_bytes` should be."""
        settings = self._device.settings
        if settings.host_budget is not None:
            return settings.host_budget
        if monotonic() > self._next_poll:
            # The system counts a file's pages as available even while they are locked.
            available = self._system.read().free + self._anonymous_bytes
            self._default_limit = self._own_bytes + int(DEFAULT_SHARE * available)
            self._next_poll = monotonic() + _POLL_SECONDS
        return self._default_limit

    @property
    def room(self) -> int:
        return self.limit - self._counters.host_bytes

    @property
    def room_without_cache(self) -> int:
        return self.limit - self._own_bytes

    def add(self, copy: HostCopy) -> None:
        self.copies.add(copy)
        self._count(copy, 1)
        self._next_poll = 0.0

    def remove(self, copy: HostCopy) -> None:
        """Strike a copy off the books. It keeps the memory that the files cannot replace."""
        if copy in self.copies:
            if copy.is_cached:
                self.put(copy, None)
            self.unlock(copy)
            self._count(copy, -1)
            self.copies.remove(copy)
            copy.shelf.unchecked.discard(copy)

    def put(self, copy: HostCopy, memory: Mapping | None, loan: Loan | None = None) -> None:
        """Give a stored weight other memory, or none."""
        self.unlock(copy)
        self._count(copy, -1)
        copy.memory, copy.loan = memory, loan
        copy.address = loan.address if loan else memory.address if memory else 0
        self._count(copy, 1)

    def put_own(self, copy: HostCopy, memory: object, address: int) -> None:
        """From now on `memory` is the only copy."""
        self.put(copy, None)
        copy.memory, copy.address, copy.stored = memory, address, None
        self._count(copy, 1)
        self._next_poll = 0.0

    def _count(self, copy: HostCopy, sign: int) -> None:
        """Add a copy's memory to the sums, or take it off."""
        if copy in self.copies:
            nbytes = sign * copy.ram_bytes
            self._counters.host_bytes += nbytes
            if not copy.is_cached:
                self._own_bytes += nbytes
            elif not copy.is_mapped_file:
                self._anonymous_bytes += nbytes
            copy.shelf.requeue(copy, sign > 0 and copy.is_cached)

    def make_room(self, nbytes: int, victims: Iterable[HostCopy], *, or_all: bool = False) -> bool:
        """Drop as many victims as it takes. If all of them are too few, drop none, unless `or_all`."""
        lacking, chosen = nbytes - self.room, []
        if lacking > 0:
            for victim in victims:
                chosen.append(victim)
                lacking -= victim.nbytes
                if lacking <= 0:
                    break
        if lacking <= 0 or or_all:
            for victim in chosen:
                self.put(victim, None)
        return lacking <= 0

    def lock(self, copy: HostCopy) -> None:
        """Page-lock a copy where it is, if that can be done."""
        copy.locked = False
        host_budget = self._device.settings.host_budget
        if host_budget is not None and self._counters.locked_bytes + copy.nbytes > host_budget:
            return self.warn_full()
        try:
            self._backend.lock_host(copy.address, copy.nbytes, read_only=copy.is_mapped_file)
        except DriverError as error:
            if not copy.is_mapped_file:
                self._warn(
                    "page-locking failed with %s locked (%s). Weights that are not locked upload more slowly; "
                    "only speed is affected.",
                    format_size(self._counters.locked_bytes),
                    error,
                )
        else:
            copy.locked = True
            self._counters.locked_bytes += copy.nbytes

    def unlock(self, copy: HostCopy) -> None:
        """Wait for the uploads from a copy, and undo `lock`."""
        if copy.locked is not None:
            self._backend.synchronize()
        if copy.locked:
            self._backend.unlock_host(copy.address)
            self._counters.locked_bytes -= copy.nbytes
        copy.locked = None

    def unlock_excess(self) -> None:
        host_budget = self._device.settings.host_budget
        for copy in list(self.copies):
            if host_budget is not None and self._counters.locked_bytes > host_budget and not copy.is_cached:
                self.unlock(copy)

    def warn_full(self) -> None:
        self._warn(
            "the %s of RAM that weights may take (`host_budget`) is used up. The rest upload more slowly; only "
            "speed is affected.",
            format_size(self.limit),
        )

    def _warn(self, message: str, *args: object) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message, *args)
