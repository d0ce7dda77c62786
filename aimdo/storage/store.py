"""`Store` moves weights from the host to the device. RAM caches the weights that are in files.

A weight that is cached is the file's own mapping, page-locked, where the driver allows that: it is then in
RAM once, and is never copied there. Otherwise it is read into new memory. A weight that finds no room in
the cache passes through the read ring. A weight that is spilled (`spill.py`) goes the same ways.

The streamer's lock guards all of this. Files are read without the pager's lock, so Ctrl-C gets through.
"""

from collections.abc import Iterable, Sequence
from time import perf_counter

import numpy

from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.device import Device
from aimdo.storage.copies import HostCopy, InMemory, ModelCache
from aimdo.storage.file_pages import FilePages
from aimdo.storage.host_access import HostAccess
from aimdo.storage.host_cache import HostCache
from aimdo.storage.lookahead import Lookahead
from aimdo.storage.packer import Packer
from aimdo.storage.reader import Piece, Readable, ReadRing, Threads
from aimdo.storage.spill import Spiller
from aimdo.util.sizes import KiB, MiB

_SMALLEST_RING, _LARGEST_RING = 64 * KiB, 256 * MiB
_COMPARED_AT_ONCE = 16 * MiB
_WARMING_THREADS = 4  # they keep up with page-locking. More would slow the model's own thread


class Store:
    def __init__(self, device: Device) -> None:
        self._device, self._backend, self._counters = device, device.backend, device.counters
        self._changing = device.lock.changing
        self.host_cache = HostCache(device)
        self.threads, self._warmers = Threads(), Threads(_WARMING_THREADS)
        self._lookahead = Lookahead()
        self._file_pages = FilePages(device, self.host_cache, self.threads, self._lookahead)
        self.packer = Packer(device, self.threads)
        self.spiller = Spiller(device, self.host_cache, self.threads)
        self.access = HostAccess(device, self.host_cache, self.threads, self.spiller)
        self._ring: ReadRing | None = None
        self._ring_copy: HostCopy | None = None  # the ring's memory, for the accounting
        self._packed_bytes, self._locking_seconds = 64e6, 4e-3  # so far, beginning with a usual rate

    @property
    def read_seconds(self) -> float:
        return self._ring.waited if self._ring else 0.0

    def new_cache(self, name: str, callers: set[int]) -> ModelCache:
        return ModelCache(name, callers)

    def add(self, copy: HostCopy) -> None:
        with self._changing():
            self.host_cache.add(copy)
            self.spiller.add(copy)
        self._lookahead.add(copy)
        if copy.stored:
            copy.cache.progress.total += copy.nbytes

    def remove(self, copy: HostCopy) -> bool:
        """Forget a copy, under `lock.changing()`. Return whether it may have gone through the read ring."""
        self.host_cache.remove(copy)
        self.spiller.remove(copy)
        return bool(copy.backing or copy.is_staged)

    def end_call(self, cache: ModelCache) -> None:
        cache.progress.stop()

    def begin_call(self, cache: ModelCache) -> None:
        if not (self.host_cache.has_budget or self.host_cache.has_backed_weights):
            return
        self.host_cache.calls.count_call(cache)
        cache.steps += 1
        self.access.loans.end_dropped()
        self.spiller.make_room_in_call(0, cache)
        # The device copies from a file's pages after the file was checked, so a write in between shows only now.
        for copy in list(cache.to_recheck):
            if copy.stored and not copy.loan:
                copy.stored.check()
        cache.to_recheck.clear()

    def apply_host_budget(self) -> None:
        """Shrink the cache and the read ring, and spill weights, to fit a new `host_budget`."""
        self.access.loans.end_dropped()
        if self._ring and not self._ring_size() // 2 <= self._ring.memory.nbytes <= self._ring_size():
            self._close_ring()
        self.spiller.make_room(0)
        with self._changing():
            self.host_cache.unlock_excess()

    def release(self, cache: ModelCache) -> None:
        """Evict all of a model's cached weights from RAM, and unlock its other weights."""
        self.access.loans.end_dropped()
        self._close_ring()
        with self._changing():
            cache.to_recheck.clear()
            for copy in list(cache.copies):
                self.host_cache.release(copy)

    def close(self) -> None:
        self._close_ring()
        self.threads.close()
        self._warmers.close()
        with self._changing():
            for copy in list(self.host_cache.copies):
                self.remove(copy)

    def upload(self, copy: HostCopy, start: int, nbytes: int, address: int, stream: int, streamed: bool) -> None:
        """Queue a copy to `address`. If `streamed`, the bytes are for one use, and will soon be needed again."""
        if copy.backing and nbytes:
            self._upload_backed(copy, start, nbytes, address, stream, streamed)
        elif nbytes:
            copy.was_read, copy.streamed_at_step = True, copy.cache.steps if streamed else None
            if copy.is_packed:
                copy.cache.requeue(copy, is_cached=True)
            self._upload_from_ram(copy, start, nbytes, address, stream)
        self._counters.uploaded_bytes += nbytes

    def expect(self, uploads: Iterable[tuple[HostCopy, int, int]]) -> None:
        """Start to read those of the next streamed uploads that are not in RAM."""
        if self._ring:
            self._ring.expect(
                Piece(backing, start, nbytes)
                for copy, start, nbytes in uploads
                if copy.memory is None
                and (backing := copy.backing)
                and copy.streamed_at_step is not None
                and nbytes
            )

    def make_locked(self, copy: HostCopy) -> bool:
        """Bring a copy into page-locked RAM for kernels to read, if allowed. Return whether it is there."""
        if copy.backing:
            self._cache(copy, streamed=True)
        if copy.memory is None or (copy.loan and copy.loan.is_in_file):
            return False
        copy.streamed_at_step = copy.cache.steps
        self._lock(copy)
        self._note_read(copy)
        return bool(copy.locked)

    def locked_address(self, copy: HostCopy) -> int | None:
        if not copy.locked or copy.is_outdated:
            return None
        copy.device_address = copy.device_address or self._backend.device_address(copy.address)
        return copy.device_address

    def can_lock(self, copies: Sequence[HostCopy]) -> bool:
        cache = self.host_cache
        backed = sum(copy.nbytes for copy in copies if copy.backing)
        if any(copy.locked is False for copy in copies) or (copies and self._backend.shares_ram):
            return False
        is_allowed = not cache.has_budget or sum(copy.nbytes for copy in copies) <= cache.limit
        return is_allowed and (not backed or (cache.is_enabled and backed <= cache.room_without_cache))

    def _lock(self, copy: HostCopy) -> None:
        if copy.locked is None:  # locking this late overlaps with the uploads of the weights before it
            copy.is_staged = self.spiller.must_stage(copy)
            with self._changing():
                if copy.is_staged or self._backend.shares_ram:
                    copy.locked = False
                else:
                    self.host_cache.lock(copy)
                    self._lock_ahead(copy)

    def _lock_ahead(self, copy: HostCopy) -> None:
        """Lock the weights in RAM that will probably be used next, unless locks have to be spared."""

        def can_join(later: HostCopy) -> bool:
            is_unlocked = later.locked is None and not later.backing and later in self.host_cache.copies
            return is_unlocked and not (later.was_moved or self.spiller.must_stage(later))

        if copy.locked and not (copy.backing or self.host_cache.has_budget or self._backend.lock_quota):
            for later in self._lookahead.after(copy, can_join):
                self.host_cache.lock(later)

    def _upload_from_ram(self, copy: HostCopy, start: int, nbytes: int, address: int, stream: int) -> None:
        self._lock(copy)
        if copy.is_staged:
            ring = self._ring or self._open_ring()  # which may spill this very weight
            ring.upload(Piece(copy.spilled or InMemory(copy.address, copy), start, nbytes), address, stream)
        else:
            (self._device.prices if copy.locked else self._backend).upload(
                address, copy.address + start, nbytes, stream
            )

    def _upload_backed(
        self, copy: HostCopy, start: int, nbytes: int, address: int, stream: int, streamed: bool
    ) -> None:
        self._cache(copy, streamed)
        if copy.is_cached or not (backing := copy.backing):  # its loan may just have ended, and been edited
            self._upload_from_ram(copy, start, nbytes, address, stream)
        else:
            piece = Piece(copy.loan or backing, start, nbytes)
            if self._backend.is_ram:
                self.threads.read(piece, address)
            else:
                (self._ring or self._open_ring()).upload(piece, address, stream)
                copy.cache.missed_bytes += nbytes if streamed and copy.spilled else 0
            self._counters.read_bytes += copy.file_bytes(nbytes)
        self._note_read(copy)

    def _cache(self, copy: HostCopy, streamed: bool) -> None:
        """Bring a weight that is about to be uploaded into the cache, if there is room, and check its file."""
        cache = copy.cache
        if not (cache.callers or self.host_cache.calls.has_turn(cache)):  # used outside `forward`
            self.begin_call(cache)
        if copy.is_outdated:
            self.spiller.forget_reads(copy)
            self.spiller.note_edit(copy)
        if (backing := copy.backing) is None:
            return
        if copy.memory is None and self.host_cache.admit(copy, streamed):
            self._load_into_cache(copy, backing)
        copy.streamed_at_step = cache.steps if streamed else None
        if copy.is_cached:
            cache.requeue(copy, is_cached=True)
            if copy.stored and copy.is_mapped_file:
                copy.stored.check()
                if not streamed:
                    cache.to_recheck.add(copy)

    def _note_read(self, copy: HostCopy) -> None:
        if not copy.was_read:
            copy.was_read = True
            if copy.stored:
                copy.cache.progress.advance(copy.nbytes)

    def _load_into_cache(self, copy: HostCopy, backing: Readable) -> None:
        self._file_pages.cache(copy)
        if copy.memory is None:
            memory = Mapping(copy.nbytes)
            self.threads.read(Piece(backing, 0, copy.nbytes), memory.address)
            with self._changing():
                self.host_cache.put(copy, memory)
        self._counters.read_bytes += copy.file_bytes(copy.nbytes)

    def _ring_size(self) -> int:
        """Return the largest useful size if that is at most a quarter of the limit, and otherwise an eighth."""
        limit = self.host_cache.limit
        return _LARGEST_RING if limit >= 4 * _LARGEST_RING else max(limit // 8, _SMALLEST_RING)

    def _open_ring(self) -> ReadRing:
        self.spiller.make_room_in_call(self._ring_size())
        with self._changing():
            self._ring = ring = ReadRing(self._backend, self.threads, self._ring_size())
            memory = ring.memory
            self._ring_copy = HostCopy(ModelCache("ring", set()), memory.nbytes, None, memory, memory.address)
            self.host_cache.add(self._ring_copy)
            self.host_cache.lock(self._ring_copy, is_ring=True)
        return ring

    def _close_ring(self) -> None:
        if self._ring and self._ring_copy:
            self._ring.reset()  # which waits for threads, so not under the pager's lock
            with self._changing():
                self._ring.close()
                self.host_cache.remove(self._ring_copy)
                self._ring = self._ring_copy = None

    # Packed copies

    def has_room_to_pack(self, plain: HostCopy, nbytes: int) -> bool:
        return self.host_cache.admit_packed(plain, nbytes)

    def new_packed(self, plain: HostCopy, nbytes: int) -> HostCopy:
        copy, memory = (
            HostCopy(plain.cache, nbytes, is_packed=True, streamed_at_step=plain.cache.steps),
            Mapping(nbytes),
        )
        self.host_cache.add(copy)
        self.host_cache.put(copy, memory)
        return copy

    def warm_packed(self, copy: HostCopy) -> None:
        if isinstance(copy.memory, Mapping):
            copy.warming = self._warmers.submit(copy.memory.touch)

    def lock_packed(self, copy: HostCopy) -> bool:
        if copy.warming:
            with Uninterrupted():
                copy.warming.result()
        start = perf_counter()
        with self._changing():
            self.host_cache.lock(copy)
        self._packed_bytes += copy.nbytes
        self._locking_seconds += perf_counter() - start
        return bool(copy.locked)

    @property
    def locking_rate(self) -> float:
        return self._packed_bytes / self._locking_seconds

    def note_packed(self, copy: HostCopy, plain: HostCopy) -> None:
        copy.is_filled = bool(copy.locked)
        if copy.is_filled and plain.is_cached:
            with self._changing():
                self.host_cache.put(plain, None)

    # Checking

    def first_difference(self, copy: HostCopy, start: int, nbytes: int, address: int) -> int | None:
        """Read an upload back, and return the offset in `copy` of the first byte that differs, if any does.

        AIMDO_VERIFY=1 uses this to catch a driver that loses writes or corrupts memory. It waits for the device.
        """
        source = copy.loan or copy.backing or InMemory(copy.address, copy)
        for at in range(0, nbytes, _COMPARED_AT_ONCE):
            expected, found = numpy.empty((2, min(_COMPARED_AT_ONCE, nbytes - at)), numpy.uint8)
            source.read(start + at, expected.data)
            self._backend.download(found.ctypes.data, address + at, len(found), self._backend.current_stream())
            if not numpy.array_equal(expected, found):
                return start + at + int((expected != found).argmax())
        return None
