"""`Store` moves weights from the host to the device, and to the user. RAM caches the weights that are in files.

A weight that is cached is the file's own mapping, page-locked, where the driver allows that: it is then in
RAM once, and is never copied there. Otherwise it is read into new memory. A weight that finds no room in
the cache passes through the read ring.

The streamer's lock guards all of this. Files are read without the pager's lock, so Ctrl-C gets through.
"""

import ctypes
import weakref
from collections.abc import Iterable

import numpy
import torch

from aimdo.backends.mappings import MappedFiles, Mapping, can_map_more_files
from aimdo.backends.platforms.interrupts import is_from_handler, raise_if_from_handler
from aimdo.backends.tensors import outside_inference_mode, tensor_at
from aimdo.device import Device
from aimdo.storage.copies import HostCopy, InMemory, Loan, ModelCache
from aimdo.storage.host_cache import HostCache
from aimdo.storage.lender import Lender
from aimdo.storage.reader import CHUNK, THREADS, Piece, ReadRing, Threads
from aimdo.storage.stored import Extent, Stored
from aimdo.util.sizes import KiB, MiB, round_up

_SMALLEST_RING, _LARGEST_RING = 64 * KiB, 256 * MiB
_COMPARED_AT_ONCE = 16 * MiB


class Store:
    def __init__(self, device: Device) -> None:
        self._device, self._backend, self._counters = device, device.backend, device.counters
        self._changing = device.lock.changing
        self.host_cache = HostCache(device)
        self.threads = Threads()
        self._lent: weakref.WeakSet[HostCopy] = weakref.WeakSet()
        self._lenders: weakref.WeakKeyDictionary[ModelCache, Lender] = weakref.WeakKeyDictionary()
        self._mapped_files: MappedFiles | None = None  # listed on demand, and again once a copy has new memory
        self._ring: ReadRing | None = None
        self._ring_copy: HostCopy | None = None  # the ring's memory, for the accounting
        self._has_files = False

    def new_cache(self, name: str, callers: set[int]) -> ModelCache:
        return ModelCache(name, callers)

    def add(self, copy: HostCopy) -> None:
        with self._changing():
            self.host_cache.add(copy)
            self._mapped_files = None
        if copy.stored:
            self._has_files = True
            copy.cache.progress.total += copy.nbytes

    def remove(self, copy: HostCopy) -> bool:
        """Forget a copy, under `lock.changing()`. Return whether it may have gone through the read ring."""
        self.host_cache.remove(copy)
        return bool(copy.stored or copy.is_staged)

    def end_call(self, cache: ModelCache) -> None:
        cache.progress.stop()

    def begin_call(self, cache: ModelCache) -> None:
        if not self._has_files:
            return
        self.host_cache.calls.count_call(cache)
        cache.steps += 1
        self._end_loans()
        if self.host_cache.room < 0:
            with self._changing():
                self.host_cache.make_room(0)
        # The device copies from a file's pages after the file was checked, so a write in between shows only now.
        for copy in list(cache.to_recheck):
            if copy.stored and not copy.loan:
                copy.stored.check()
        cache.to_recheck.clear()

    def apply_host_budget(self) -> None:
        """Shrink the cache and the read ring to fit a new `host_budget`."""
        self._end_loans()
        if self._ring and not self._ring_size() // 2 <= self._ring.memory.nbytes <= self._ring_size():
            self._close_ring()
        with self._changing():
            self.host_cache.make_room(0)
            self.host_cache.unlock_excess()

    def release(self, cache: ModelCache) -> None:
        """Evict all of a model's cached weights from RAM, and unlock its other weights."""
        self._end_loans()
        self._close_ring()
        with self._changing():
            cache.to_recheck.clear()
            for copy in list(cache.copies):
                self.host_cache.release(copy)

    def close(self) -> None:
        self._close_ring()
        self.threads.close()
        with self._changing():
            for copy in list(self.host_cache.copies):
                self.host_cache.remove(copy)

    # To the device

    def upload(self, copy: HostCopy, start: int, nbytes: int, address: int, stream: int, streamed: bool) -> None:
        """Queue a copy to `address`. If `streamed`, the bytes are for one use, and will soon be needed again."""
        if copy.stored and nbytes:
            self._upload_stored(copy, Piece(copy.stored, start, nbytes), address, stream, streamed)
        elif nbytes:
            self._upload_from_ram(copy, start, nbytes, address, stream)
        self._counters.uploaded_bytes += nbytes

    def expect(self, uploads: Iterable[tuple[HostCopy, int, int]]) -> None:
        """Start to read those of the next streamed uploads that are not in RAM."""
        if self._ring:
            self._ring.expect(
                Piece(copy.stored, start, nbytes)
                for copy, start, nbytes in uploads
                if copy.stored and copy.memory is None and copy.streamed_at_step is not None and nbytes
            )

    def _upload_from_ram(self, copy: HostCopy, start: int, nbytes: int, address: int, stream: int) -> None:
        if copy.locked is None:  # locking this late overlaps with the uploads of the weights before it
            copy.is_staged = self._must_stage(copy)
            with self._changing():
                if copy.is_staged or self._backend.shares_ram:
                    copy.locked = False
                else:
                    self.host_cache.lock(copy)
        if copy.is_staged:
            piece = Piece(InMemory(copy.address, copy), start, nbytes)
            (self._ring or self._open_ring()).upload(piece, address, stream)
        else:
            self._backend.upload(address, copy.address + start, nbytes, stream)

    def _must_stage(self, copy: HostCopy) -> bool:
        """Return whether a copy lies in a mapped file that the back end may not copy from or to."""
        if self._backend.copies_files or isinstance(copy.memory, Mapping):
            return not self._backend.copies_files and copy.is_mapped_file
        self._mapped_files = self._mapped_files or MappedFiles()
        return copy.address in self._mapped_files

    def _upload_stored(self, copy: HostCopy, piece: Piece, address: int, stream: int, streamed: bool) -> None:
        stored, cache = copy.stored, copy.cache
        assert stored is not None
        if not (cache.callers or self.host_cache.calls.has_turn(cache)):  # used outside `forward`
            self.begin_call(cache)
        if copy.memory is None and self.host_cache.admit(copy, streamed):
            self._load_into_cache(copy, stored)
        copy.streamed_at_step = cache.steps if streamed else None

        if copy.is_cached:
            cache.requeue(copy, is_cached=True)
            if copy.is_mapped_file:
                stored.check()
                if not streamed:
                    cache.to_recheck.add(copy)
            self._upload_from_ram(copy, piece.start, piece.nbytes, address, stream)
        else:
            piece = piece._replace(source=copy.loan or stored)
            if self._backend.is_ram:
                self.threads.read(piece, address)
            else:
                (self._ring or self._open_ring()).upload(piece, address, stream)
            if not copy.loan:
                self._counters.read_bytes += piece.nbytes * stored.file_bytes // copy.nbytes
        if not copy.was_read:
            copy.was_read = True
            cache.progress.advance(copy.nbytes)

    def _load_into_cache(self, copy: HostCopy, stored: Stored) -> None:
        extent, locks_files = stored.verbatim, self._backend.locks_files and not self._backend.shares_ram
        if extent and extent.file.can_be_locked and locks_files and can_map_more_files():
            self._cache_mapped(copy, extent)
        if copy.memory is None:
            memory = self._read_whole(stored)
            with self._changing():
                self.host_cache.put(copy, memory)
        self._counters.read_bytes += stored.file_bytes

    def _cache_mapped(self, copy: HostCopy, extent: Extent) -> None:
        """Cache the file's own pages. The threads hash them while the driver locks them, which takes longer."""
        file, key, offset, nbytes = extent
        memory = file.map(key, offset, nbytes, writable=False)

        def lock() -> None:
            if memory.ends_in_ram():  # then there is no disk to wait for, and threads would only cost time
                memory.populate(0, nbytes)
            else:
                self.threads.spread(memory.populate, nbytes)
            file.check(key, offset)
            with self._changing():
                self.host_cache.put(copy, memory)
                self.host_cache.lock(copy)
                if not copy.locked:
                    self.host_cache.put(copy, None)
                    file.can_be_locked = False

        if file.was_used(key, offset, nbytes):
            return lock()
        chunk = min(CHUNK, round_up(nbytes // THREADS + 1, 4 * MiB))
        try:
            self.threads.spread(lambda at, count: file.note_use(key, offset + at, count), nbytes, chunk, lock)
        except BaseException:
            with self._changing():
                self.host_cache.put(copy, None)
            raise

    def _read_whole(self, stored: Stored) -> Mapping:
        memory = Mapping(stored.nbytes)
        self.threads.read(Piece(stored, 0, stored.nbytes), memory.address)
        return memory

    def _ring_size(self) -> int:
        """Return the largest useful size if that is at most a quarter of the limit, and otherwise an eighth."""
        limit = self.host_cache.limit
        return _LARGEST_RING if limit >= 4 * _LARGEST_RING else max(limit // 8, _SMALLEST_RING)

    def _open_ring(self) -> ReadRing:
        with self._changing():
            self._ring = ring = ReadRing(self._backend, self.threads, self._ring_size())
            memory = ring.memory
            self.host_cache.make_room(memory.nbytes)
            self._ring_copy = HostCopy(ModelCache("ring", set()), memory.nbytes, None, memory, memory.address)
            self.host_cache.add(self._ring_copy)
            self.host_cache.lock(self._ring_copy)
        return ring

    def _close_ring(self) -> None:
        if self._ring and self._ring_copy:
            self._ring.reset()  # which waits for threads, so not under the pager's lock
            with self._changing():
                self._ring.close()
                self.host_cache.remove(self._ring_copy)
                self._ring = self._ring_copy = None

    # From the device

    def download(self, copy: HostCopy, start: int, nbytes: int, address: int) -> None:
        """Copy bytes from `address` into the host copy, after the work on the current stream."""
        backend, target = self._backend, copy.address + start
        staging = Mapping(nbytes) if nbytes and self._must_stage(copy) else None
        backend.download(staging.address if staging else target, address, nbytes, backend.current_stream())
        if staging:
            ctypes.memmove(target, staging.address, nbytes)

    def first_difference(self, copy: HostCopy, start: int, nbytes: int, address: int) -> int | None:
        """Read an upload back, and return the offset in `copy` of the first byte that differs, if any does.

        AIMDO_VERIFY=1 uses this to catch a driver that loses writes or corrupts memory. It waits for the device.
        """
        source = copy.loan or copy.stored or InMemory(copy.address, copy)
        for at in range(0, nbytes, _COMPARED_AT_ONCE):
            expected, found = numpy.empty((2, min(_COMPARED_AT_ONCE, nbytes - at)), numpy.uint8)
            source.read(start + at, expected.data)
            self._backend.download(found.ctypes.data, address + at, len(found), self._backend.current_stream())
            if not numpy.array_equal(expected, found):
                return start + at + int((expected != found).argmax())
        return None

    # To the user

    def read(self, copy: HostCopy, start: int, nbytes: int) -> torch.UntypedStorage:
        """Return some bytes of a stored weight, in new memory."""
        assert copy.stored is not None
        with outside_inference_mode():
            storage = torch.empty(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
        self.threads.read(Piece(copy.loan or copy.stored, start, nbytes), storage.data_ptr())
        if not copy.loan:
            self._counters.read_bytes += nbytes * copy.stored.file_bytes // copy.nbytes
        return storage

    def own(self, copy: HostCopy) -> None:
        """Read a stored weight into memory of its own and forget its files, so that it can be edited."""
        if copy.stored:
            if copy in self.host_cache.copies:
                with self._changing():
                    if copy.is_cached:
                        self.host_cache.put(copy, None)
                    if not self.host_cache.make_room(copy.nbytes):
                        self.host_cache.warn_full()
            storage = self.read(copy, 0, copy.nbytes)
            with self._changing():
                self.host_cache.detach(copy, storage, storage.data_ptr())
                self._lent.discard(copy)
                self._mapped_files = None

    def lend(self, copy: HostCopy) -> torch.UntypedStorage:
        """Return a storage with the bytes of a stored weight. Editing the storage edits the weight."""
        loan = copy.loan or self._new_loan(copy)
        loan.check()
        storage = loan.borrower()
        if storage is None:
            whole = tensor_at("cpu", loan.address, copy.nbytes, torch.uint8, [copy.nbytes], owner=loan)
            storage = whole.untyped_storage()
            with self._changing():
                loan.borrower = weakref.ref(storage)
                self.host_cache.put(copy, loan.memory, loan)
                self._lent.add(copy)
        return storage

    def _new_loan(self, copy: HostCopy) -> Loan:
        stored, cache, memory = copy.stored, copy.cache, copy.memory
        assert stored is not None
        if cache not in self._lenders:
            self._lenders[cache] = Lender(cache, self.host_cache.room_without_cache)
        if loan := self._lenders[cache].mapped(stored):
            return loan
        if not isinstance(memory, Mapping) or memory.is_file:  # otherwise the cache itself is lent
            with self._changing():
                self.host_cache.put(copy, None)
                self.host_cache.make_room(copy.nbytes)
            memory = self._read_whole(stored)
            self._counters.read_bytes += stored.file_bytes
        return Loan(stored, memory, memory.address)

    def _end_loans(self) -> None:
        """End each loan whose storage the user has dropped. An edited weight then stays in RAM."""
        if self._lenders:
            self._lenders.clear()
        for copy in list(self._lent):
            if (loan := copy.loan) and loan.borrower() is None:
                try:
                    self._end_loan(copy, loan)
                except OSError as error:  # the loan stays. This may be another model's call, which must not fail
                    raise_if_from_handler(error)
                self._lent.discard(copy)

    def _end_loan(self, copy: HostCopy, loan: Loan) -> None:
        try:
            is_in_file = all(self.threads.spread(loan.is_unchanged, copy.nbytes))
        except OSError as error:  # it may have been saved over its file, and is then the only copy
            if loan.memory.is_file or is_from_handler(error):
                raise
            is_in_file = False
        if not is_in_file:
            return self.own(copy)
        cache = self.host_cache
        stays_cached = not loan.memory.is_file and copy in cache.copies and cache.is_enabled and cache.room >= 0
        with self._changing():
            cache.put(copy, loan.memory if stays_cached else None)
