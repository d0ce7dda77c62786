"""Cache weights as their file's own pages: map them, and hash them on threads while the driver locks them.

A weight stays cached this way only if all of it has a checksum.
"""

from typing import NamedTuple

from aimdo.backends.mappings import Mapping, can_map_more_files
from aimdo.backends.platforms.interrupts import is_from_handler
from aimdo.device import Device
from aimdo.errors import DriverError
from aimdo.storage.copies import HostCopy
from aimdo.storage.host_cache import HostCache
from aimdo.storage.lookahead import Lookahead
from aimdo.storage.reader import THREADS, Threads
from aimdo.storage.stored import Extent
from aimdo.util.sizes import MiB, round_up

_SMALLEST_PART, _LARGEST_PART = 4 * MiB, 16 * MiB  # of what one task hashes


class _Mapped(NamedTuple):
    copy: HostCopy
    extent: Extent
    memory: Mapping


class FilePages:
    def __init__(self, device: Device, host_cache: HostCache, threads: Threads, lookahead: Lookahead) -> None:
        self._device, self._host_cache, self._threads, self._lookahead = device, host_cache, threads, lookahead

    def cache(self, copy: HostCopy) -> None:
        """Cache a weight that has room, and perhaps those after it, if its file and the driver allow that."""
        backend = self._device.backend
        if not (backend.locks_files and not backend.shares_ram and (first := _map(copy))):
            return
        is_warm = first.memory.ends_in_ram()  # a wrong guess costs little: locking reads what is missing
        batch = [first, *self._ahead_of(first)] if is_warm and not copy.was_read else [first]
        parts = _unhashed_parts([each.extent for each in batch])

        def hash_part(index: int, _: int) -> None:
            file, key, offset, nbytes = parts[index]
            try:
                file.note_use(key, offset, nbytes)
            except OSError as error:
                if key == first.extent.key or is_from_handler(error):  # a guess's error counts only at its use
                    raise

        def lock() -> None:
            if not is_warm:
                self._threads.spread(first.memory.populate, copy.nbytes)
            self._lock(batch)

        try:
            if parts:
                self._threads.spread(hash_part, len(parts), chunk=1, meanwhile=lock)
            else:
                lock()
        finally:
            with self._device.lock.changing():
                for each, extent, _ in batch:
                    if not _is_hashed(extent):
                        self._host_cache.put(each, None)
                    elif each is not copy and each.memory:
                        self._device.counters.read_bytes += each.nbytes

    def _ahead_of(self, first: _Mapped) -> list[_Mapped]:
        """Map the weights that will probably be used next, if the system has them in RAM."""

        def can_join(later: HostCopy) -> bool:
            is_absent = later.memory is None and later in self._host_cache.copies
            return is_absent and (extent := _extent_of(later)) is not None and extent.file is first.extent.file

        guesses = self._lookahead.after(first.copy, can_join, self._host_cache.room - first.copy.nbytes)
        return [each for each in map(_map, guesses) if each and each.memory.ends_in_ram()]

    def _lock(self, batch: list[_Mapped]) -> None:
        file, key, offset, _ = batch[0].extent
        file.check(key, offset)
        with self._device.lock.changing():
            for copy, _, memory in batch:
                self._host_cache.put(copy, memory)
                self._host_cache.lock(copy)
                if not copy.locked:
                    self._host_cache.put(copy, None)
                    file.can_be_locked = False
                    break


def _extent_of(copy: HostCopy) -> Extent | None:
    return copy.stored.verbatim if copy.stored else None


def _map(copy: HostCopy) -> _Mapped | None:
    extent = _extent_of(copy)
    if not (extent and extent.file.can_be_locked and can_map_more_files()):
        return None
    file, key, offset, nbytes = extent
    try:
        return _Mapped(copy, extent, file.map(key, offset, nbytes, writable=False))
    except DriverError:  # FUSE with direct_io, as in a mounted bucket, has no shared mappings
        file.can_be_locked = False
        return None


def _is_hashed(extent: Extent) -> bool:
    return extent.file.was_used(extent.key, extent.offset, extent.nbytes)


def _unhashed_parts(extents: list[Extent]) -> list[Extent]:
    """Cut those that lack a checksum into enough parts for all threads."""
    extents = [each for each in extents if not _is_hashed(each)]
    size = min(_LARGEST_PART, round_up(sum(each.nbytes for each in extents) // THREADS + 1, _SMALLEST_PART))
    return [
        Extent(file, key, offset + at, min(size, nbytes - at))
        for file, key, offset, nbytes in extents
        for at in range(0, nbytes, size)
    ]
