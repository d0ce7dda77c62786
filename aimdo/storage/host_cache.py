"""The accounting of host memory, and the choice of which cached weights to evict when RAM is short.

Models take turns in a loop (`call_history.py`), where evicting the least recently used would miss every time.
So victims are ordered by how long each is likely to wait for its next use:

1. Models that have not run since this model's previous turn. They have left the loop.
2. The other idle models, the one that ran last first: its next turn is the furthest away. They are spared if
   this turn is expected to end with this call, because then they run again before this model does.
3. For a weight that is being streamed, this model's own weights that are not.

Nothing else is evicted. So a loop that is larger than the cache keeps what it has, and reads the rest.
"""

import logging
import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from time import monotonic

import torch

from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms.ram import SystemMemory
from aimdo.device import Device
from aimdo.errors import DriverError, NoRoom
from aimdo.storage.copies import HostCopy, Loan, ModelCache, Spilled
from aimdo.storage.scratch import Block
from aimdo.util.call_history import CallHistory
from aimdo.util.sizes import MiB, format_size

log = logging.getLogger("aimdo")

DEFAULT_SHARE = 0.75
"""Without a `host_budget`, the cache takes this much of the memory that it could have."""

_POLL_SECONDS = 0.5
_LEFT_TO_THE_PROGRAM = 512 * MiB


class HostCache:
    """The host copies of one device. Except for `admit`, what changes a copy needs `lock.changing()` held."""

    def __init__(self, device: Device) -> None:
        self._device, self._backend, self._counters = device, device.backend, device.counters
        self.copies: set[HostCopy] = set()
        self.calls = CallHistory()
        self._models: weakref.WeakSet[ModelCache] = (
            weakref.WeakSet()
        )  # those with weights in files, or packed copies
        self._fixed_bytes = 0  # the bytes that cannot be evicted, because no file can replace them
        self._anonymous_bytes = 0  # the cached bytes that are not a file's own pages
        self._brought_bytes = 0  # of the fixed bytes, as many as there were after the latest offload from RAM
        self._system = SystemMemory()
        self._default_limit, self._default_fixed_limit, self._next_poll = 0, 0, 0.0
        self._quota = self._backend.lock_quota
        self._ring: Callable[[], HostCopy | None] = lambda: None
        self._warnings: set[str] = set()

    @property
    def limit(self) -> int:
        """The most that `host_bytes` should be."""
        settings = self._device.settings
        if settings.host_budget is not None:
            return settings.host_budget
        self._poll()
        return self._default_limit

    def _poll(self) -> None:
        if monotonic() > self._next_poll:
            # The system counts a file's pages as available even while they are locked.
            available = self._system.read().free + self._anonymous_bytes
            self._default_limit = self._fixed_bytes + int(DEFAULT_SHARE * available)
            self._default_fixed_limit = int(DEFAULT_SHARE * (self._fixed_bytes + available))
            self._next_poll = monotonic() + _POLL_SECONDS

    @property
    def has_budget(self) -> bool:
        return self._device.settings.host_budget is not None

    @property
    def room(self) -> int:
        return self.limit - self._counters.host_bytes

    @property
    def room_without_cache(self) -> int:
        return self.limit - self._fixed_bytes

    @property
    def room_for_fixed(self) -> int:
        """The room for more bytes that cannot be evicted. By default, weights keep the RAM that they came with."""
        if self.has_budget:
            return self.room_without_cache
        self._poll()
        return max(self._default_fixed_limit, self._brought_bytes) - self._fixed_bytes

    @property
    def can_lock_all(self) -> bool:
        """Whether the limit has room for a second copy of the fixed bytes, which locking a mapped file makes."""
        return self._fixed_bytes <= self.room_without_cache

    def note_offload(self) -> None:
        """Note that the fixed bytes are in RAM by the user's own choice."""
        self._brought_bytes, self._next_poll = self._fixed_bytes, 0.0

    @property
    def has_backed_weights(self) -> bool:
        return bool(self._models)

    @property
    def is_enabled(self) -> bool:
        """Whether to cache at all. By default, not if that takes RAM from the device's pages, a cache too."""
        settings = self._device.settings
        competes = self._backend.shares_ram or (self._backend.is_ram and settings.budget is None)
        return not competes or settings.host_budget is not None

    def add(self, copy: HostCopy) -> None:
        self.copies.add(copy)
        copy.cache.copies.add(copy)
        if copy.stored or copy.is_packed:
            self._models.add(copy.cache)
        if copy.stored:
            self._next_poll = 0.0
        self._count(copy, 1)

    def remove(self, copy: HostCopy) -> None:
        """Stop accounting for a copy. It keeps its memory only if the files cannot replace that."""
        if copy in self.copies:
            self.release(copy)
            self._count(copy, -1)
            self.copies.remove(copy)
            self._brought_bytes = min(self._brought_bytes, self._fixed_bytes)
            copy.cache.to_recheck.discard(copy)

    def release(self, copy: HostCopy) -> None:
        """Evict a copy if it is cached, and otherwise only unlock it."""
        if copy.is_cached:
            self.put(copy, None)
        else:
            self.unlock(copy)

    def put(self, copy: HostCopy, memory: Mapping | Block | None, loan: Loan | None = None) -> None:
        """Replace the memory of a stored or spilled weight. `None` leaves it in its files only."""
        self.unlock(copy)
        self._count(copy, -1)
        copy.memory, copy.loan, copy.is_filled = memory, loan, False
        copy.address = loan.address if loan else memory.address if memory else 0
        self._count(copy, 1)

    def move(self, copy: HostCopy, host: torch.Tensor, *, is_spilled: bool) -> None:
        """Make the bytes of `host` a weight's only copy, and forget the files or the memory that it had."""
        self.put(copy, None)
        copy.point_at(host)
        copy.stored, copy.spilled = None, Spilled(copy.host) if is_spilled else None
        if is_spilled:
            self._models.add(copy.cache)
        else:
            copy.memory, copy.address = host.untyped_storage(), host.data_ptr()
        self._count(copy, 1)

    def refresh(self, copy: HostCopy) -> None:
        """Forget what was read of a spilled weight, because it may be edited."""
        self.put(copy, None)
        copy.spilled = Spilled(copy.host)

    def _count(self, copy: HostCopy, sign: int) -> None:
        """Add a copy's memory to the totals if `sign` is 1, or subtract it if `sign` is -1."""
        if copy in self.copies:
            nbytes = sign * copy.ram_bytes
            self._counters.host_bytes += nbytes
            self._counters.compressed_host_bytes += nbytes * copy.is_packed
            if not copy.is_cached:
                self._fixed_bytes += nbytes
            elif not copy.is_mapped_file:
                self._anonymous_bytes += nbytes
            copy.cache.requeue(copy, sign > 0 and copy.is_cached)

    def admit(self, copy: HostCopy, streamed: bool) -> bool:
        """Return whether a weight may enter the cache, having evicted others for it if necessary."""
        model = copy.cache
        if not self.is_enabled or (copy.spilled and self._backend.is_ram):  # that reads its pages as quickly
            return False
        if model.full_at_step == model.steps and model.callers:
            return self.room >= copy.nbytes
        with self._device.lock.changing():
            found = self._evict(copy.nbytes, self._victims(model, streamed), even_if_too_few=False)
        if streamed and not found:
            self.warn_full()
            if copy.nbytes <= self.limit // 8:  # if a large weight does not fit, smaller ones still may
                model.full_at_step = model.steps
        return found

    def admit_packed(self, plain: HostCopy, nbytes: int) -> bool:
        """Return whether a packed copy of a streamed weight fits. Only its own model's copies make way for it."""
        if not self.is_enabled or self._backend.shares_ram:
            return False
        victims = (
            dict.fromkeys(chain([plain] * plain.is_cached, plain.cache.not_streamed()))
            if self.room < nbytes
            else ()
        )
        with self._device.lock.changing():
            return self._evict(nbytes, iter(victims), even_if_too_few=False)

    def make_room(self, nbytes: int) -> bool:
        """Evict from any model, the least recently called first, until `nbytes` fit. Return whether they do."""
        models = sorted(self._models, key=lambda model: model.turn)
        return self._evict(nbytes, (copy for m in models for copy in m.eviction_order()), even_if_too_few=True)

    def _victims(self, model: ModelCache, streamed: bool) -> Iterator[HostCopy]:
        """Yield the copies that may be evicted for a weight of `model`, in the order given at the top."""
        others = [other for other in self._models if other is not model]
        for other in sorted(others, key=lambda o: (1, -o.turn) if o.turn > model.previous_turn else (0, o.turn)):
            in_loop = other.turn > model.previous_turn
            if not other.callers and not (in_loop and model.calls == model.previous_calls):
                yield from other.eviction_order()
        if streamed:
            yield from model.not_streamed()

    def _evict(self, nbytes: int, victims: Iterator[HostCopy], *, even_if_too_few: bool) -> bool:
        """Evict as many victims as it takes for `nbytes` to fit. Return whether there were enough."""
        lacking, chosen = nbytes - self.room, []
        while lacking > 0 and (victim := next(victims, None)):
            chosen.append(victim)
            lacking -= victim.nbytes
        if lacking <= 0 or even_if_too_few:
            for victim in chosen:
                self.put(victim, None)
        return lacking <= 0

    def lock(self, copy: HostCopy, *, is_ring: bool = False) -> None:
        """Page-lock a copy in place, if the budget and the driver allow it.

        Every weight that is not cached goes through the read ring, so weights give up their locks for that.
        """
        copy.locked = False
        host_budget = self._device.settings.host_budget
        if host_budget is not None and self._counters.locked_bytes + copy.nbytes > host_budget:
            return self.warn_full()
        if not (is_ring or self._is_within_quota(copy.nbytes)):
            return None
        try:
            self._backend.lock_host(copy.address, copy.nbytes, read_only=copy.is_mapped_file)
        except DriverError as error:
            if isinstance(error, NoRoom) and self._backend.can_wait():
                locked = self._counters.locked_bytes
                if is_ring and self._unlock_down_to(locked - copy.nbytes):
                    return self.lock(copy, is_ring=True)
                if self._quota is not None:  # it is lower than expected, and the program needs a part of it
                    self._quota = locked - min(locked // 4, _LEFT_TO_THE_PROGRAM)
                    self._unlock_down_to(self._quota)
            if not copy.is_mapped_file:
                self.warn_once(
                    "page-locking failed with %s locked (%s). Weights that are not locked upload more slowly; "
                    "only speed is affected.",
                    format_size(self._counters.locked_bytes),
                    error,
                )
        else:
            copy.locked, self._ring = True, weakref.ref(copy) if is_ring else self._ring
            self._counters.locked_bytes += copy.nbytes

    def _is_within_quota(self, nbytes: int) -> bool:
        if self._quota is None or self._counters.locked_bytes + nbytes <= self._quota:
            return True
        self.warn_once(
            "%s is page-locked, and the rest of this system's quota is left to the program. Other weights upload "
            "more slowly; only speed is affected.",
            format_size(self._counters.locked_bytes),
        )
        return False

    def _unlock_down_to(self, nbytes: int) -> bool:
        """Unlock weights, and leave them so. Return whether there was any."""
        before = self._counters.locked_bytes
        for copy in list(self.copies):
            if copy.locked and copy is not self._ring() and self._counters.locked_bytes > nbytes:
                self.release(copy)
                copy.locked = None if copy.memory is None else False
        return self._counters.locked_bytes < before

    def unlock(self, copy: HostCopy) -> None:
        """Wait for the uploads from a copy, and undo `lock`."""
        if copy.locked is not None:
            self._backend.synchronize()
        if copy.locked:
            self._backend.unlock_host(copy.address)
            self._counters.locked_bytes -= copy.nbytes
        copy.locked, copy.device_address, copy.unlocks = None, 0, copy.unlocks + 1

    def unlock_excess(self) -> None:
        host_budget = self._device.settings.host_budget
        for copy in list(self.copies):
            if host_budget is not None and self._counters.locked_bytes > host_budget and not copy.is_cached:
                self.unlock(copy)

    def warn_full(self) -> None:
        self.warn_once(
            "the %s of RAM that weights may take (`host_budget`) is used up. The rest upload more slowly; only "
            "speed is affected.",
            format_size(self.limit),
        )

    def warn_once(self, message: str, *args: object) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning(message, *args)
