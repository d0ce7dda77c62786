"""The way from a host copy to the device. For weights in files, RAM is a cache on that way.

A weight that is cached is the file's own mapping, page-locked, where the driver allows that: it is then in
RAM once, and is never copied there. Otherwise it is read into new memory. A weight that finds no room in
the cache passes through the read ring.

The streamer's lock guards all of this. Files are read without the pager's lock, so Ctrl-C gets through.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterable

import torch

from aimdo.backends.mappings import MappedFiles, Mapping, can_map_more_files
from aimdo.backends.platforms.interrupts import is_from_handler, raise_if_from_handler
from aimdo.backends.tensors import outside_inference_mode, tensor_at
from aimdo.device import Device
from aimdo.storage import verifier
from aimdo.storage.copies import HostCopy, InMemory, Loan
from aimdo.storage.lender import Lender
from aimdo.storage.ram import Ram
from aimdo.storage.reader import CHUNK, THREADS, Piece, ReadRing, Threads
from aimdo.storage.shelves import Shelf, Shelves
from aimdo.storage.stored import Extent, Stored
from aimdo.util.sizes import KiB, MiB, round_up

_SMALLEST_RING, _LARGEST_RING = 64 * KiB, 256 * MiB


class Store:
    def __init__(self, device: Device) -> None:
        self._device, self._backend, self._counters = device, device.backend, device.counters
        self._changing = device.lock.changing
        self.ram = Ram(device)
        self.threads = Threads()
        self._shelves = Shelves()
        self._lent: weakref.WeakSet[HostCopy] = weakref.WeakSet()
        self._lenders: weakref.WeakKeyDictionary[Shelf, Lender] = weakref.WeakKeyDictionary()
        self._mapped_files: MappedFiles | None = None  # listed since the latest copy got memory of its own
        self._ring: ReadRing | None = None
        self._ring_copy: HostCopy | None = None  # the ring's memory, as the books know it
        self._has_files = False

    def new_cache(self, name: str, callers: set[int]) -> Shelf:
        return Shelf(name, callers)

    def add(self, copy: HostCopy) -> None:
        with self._changing():
            self.ram.add(copy)
            copy.shelf.copies.add(copy)
            self._mapped_files = None
        if copy.stored:
            self._has_files = True
            self._shelves.add(copy.shelf)
            copy.shelf.progress.total += copy.nbytes

    def remove(self, copy: HostCopy) -> bool:
        """Forget a copy, within a change. Return whether it may have gone through the read ring."""
        self.ram.remove(copy)
        return bool(copy.stored or copy.is_staged)

    def end_call(self, shelf: Shelf) -> None:
        shelf.progress.stop()

    def begin_call(self, shelf: Shelf) -> None:
        if self._has_files:
            self._shelves.begin_call(shelf)
            self._end_loans()
            if self.ram.room < 0:
                self._shrink()
            if shelf.unchecked:
                self._check_after_copies(shelf)

    def _check_after_copies(self, shelf: Shelf) -> None:
        """The device copies after the check of a file, and would keep what was written to its pages meanwhile."""
        for copy in list(shelf.unchecked):
            if copy.stored and not copy.loan:
                copy.stored.check()
        shelf.unchecked.clear()

    def apply_host_budget(self) -> None:
        """Shrink the cache and the read ring to fit a new `host_budget`."""
        self._end_loans()
        if self._ring and not self._ring_size() // 2 <= self._ring.memory.nbytes <= self._ring_size():
            self._close_ring()
        self._shrink()
        with self._changing():
            self.ram.unlock_excess()

    def release(self, shelf: Shelf) -> None:
        """Give back all the RAM of a model that can be given back, and unlock the rest."""
        self._end_loans()
        self._close_ring()
        with self._changing():
            shelf.unchecked.clear()
            for copy in list(shelf.copies):
                if copy.is_cached:
                    self.ram.put(copy, None)
                else:
                    self.ram.unlock(copy)

    def close(self) -> None:
        self._close_ring()
        self.threads.close()
        with self._changing():
            for copy in list(self.ram.copies):
                self.ram.remove(copy)

    # To the device

    def upload(self, copy: HostCopy, start: int, nbytes: int, address: int, stream: int, streamed: bool) -> None:
        """`streamed` says that the bytes are for one use, and will soon be wanted again."""
        if copy.stored and nbytes:
            self._upload_stored(copy, Piece(copy.stored, start, nbytes), address, stream, streamed)
        elif nbytes:
            self._upload_from_ram(copy, start, nbytes, address, stream)
        self._counters.uploaded_bytes += nbytes

    def expect(self, uploads: Iterable[tuple[HostCopy, int, int]]) -> None:
        """These bytes will be streamed next. Those that are in no cache can be read already."""
        if self._ring:
            self._ring.expect(
                Piece(copy.stored, start, nbytes)
                for copy, start, nbytes in uploads
                if copy.stored and copy.memory is None and copy.streamed_in is not None and nbytes
            )

    def _upload_from_ram(self, copy: HostCopy, start: int, nbytes: int, address: int, stream: int) -> None:
        if copy.locked is None:  # only now, while the weights before it are on their way
            copy.is_staged = self._must_stage(copy)
            with self._changing():
                if copy.is_staged or self._backend.shares_ram:
                    copy.locked = False
                else:
                    self.ram.lock(copy)
        if copy.is_staged:
            piece = Piece(InMemory(copy.address, copy), start, nbytes)
            (self._ring or self._open_ring()).upload(piece, address, stream)
        else:
            self._backend.upload(address, copy.address + start, nbytes, stream)

    def _must_stage(self, copy: HostCopy) -> bool:
        if self._backend.copies_files or isinstance(copy.memory, Mapping):
            return not self._backend.copies_files and copy.is_mapped_file
        self._mapped_files = self._mapped_files or MappedFiles()
        return copy.address in self._mapped_files

    def _upload_stored(self, copy: HostCopy, piece: Piece, address: int, stream: int, streamed: bool) -> None:
        stored, shelf = copy.stored, copy.shelf
        assert stored is not None
        if not (shelf.callers or self._shelves.has_turn(shelf)):  # a method other than `forward`
            self.begin_call(shelf)
        if copy.memory is None and self._find_room(copy, streamed):
            self._cache(copy, stored)
        copy.streamed_in = shelf.steps if streamed else None

        if copy.is_cached:
            shelf.requeue(copy, is_cached=True)
            if copy.is_mapped_file:
                stored.check()
                if not streamed:
                    shelf.unchecked.add(copy)
            self._upload_from_ram(copy, piece.start, piece.nbytes, address, stream)
        else:
            if copy.loan:
                piece = piece._replace(source=copy.loan)
            if self._backend.is_ram:
                self.threads.read(piece, address)
            else:
                (self._ring or self._open_ring()).upload(piece, address, stream)
            if not copy.loan:
                self._counters.read_bytes += piece.nbytes * stored.file_bytes // copy.nbytes
        if not copy.was_read:
            copy.was_read = True
            shelf.progress.advance(copy.nbytes)

    def _has_cache(self) -> bool:
        """Not where it would only take memory from the pages, which are a cache themselves."""
        settings = self._device.settings
        competes = self._backend.shares_ram or (self._backend.is_ram and settings.budget is None)
        return not competes or settings.host_budget is not None

    def _find_room(self, copy: HostCopy, streamed: bool) -> bool:
        shelf = copy.shelf
        if not self._has_cache():
            return False
        if shelf.full_in == shelf.steps and shelf.callers:
            return self.ram.room >= copy.nbytes
        with self._changing():
            found = self.ram.make_room(copy.nbytes, self._shelves.victims(shelf, streamed=streamed))
        if streamed and not found:
            self.ram.warn_full()
            if copy.nbytes <= self.ram.limit // 8:  # a large one says nothing about the others
                shelf.full_in = shelf.steps
        return found

    def _cache(self, copy: HostCopy, stored: Stored) -> None:
        extent, locks_files = stored.verbatim, self._backend.locks_files and not self._backend.shares_ram
        if extent and extent.file.can_be_locked and locks_files and can_map_more_files():
            self._cache_mapped(copy, extent)
        if copy.memory is None:
            memory = self._read_whole(stored)
            with self._changing():
                self.ram.put(copy, memory)
        self._counters.read_bytes += stored.file_bytes

    def _cache_mapped(self, copy: HostCopy, extent: Extent) -> None:
        """The threads hash the weight while the driver locks it, which takes longer."""
        file, key, offset, nbytes = extent
        memory = file.map(key, offset, nbytes, writable=False)

        def lock() -> None:
            if memory.ends_in_ram():  # then there is no disk to wait for, and threads would only cost time
                memory.populate(0, nbytes)
            else:
                self.threads.spread(memory.populate, nbytes)
            file.check(key, offset)
            with self._changing():
                self.ram.put(copy, memory)
                self.ram.lock(copy)
                if not copy.locked:
                    self.ram.put(copy, None)
                    file.can_be_locked = False

        if file.was_used(key, offset, nbytes):
            return lock()
        chunk = min(CHUNK, round_up(nbytes // THREADS + 1, 4 * MiB))
        try:
            self.threads.spread(lambda at, count: file.note_use(key, offset + at, count), nbytes, chunk, lock)
        except BaseException:
            with self._changing():
                self.ram.put(copy, None)
            raise

    def _read_whole(self, stored: Stored) -> Mapping:
        memory = Mapping(stored.nbytes)
        self.threads.read(Piece(stored, 0, stored.nbytes), memory.address)
        return memory

    def _shrink(self) -> None:
        with self._changing():
            self.ram.make_room(0, self._shelves.everything(), or_all=True)

    def _ring_size(self) -> int:
        """An eighth of the limit, or all that the threads can use if that is no more than a quarter."""
        limit = self.ram.limit
        return _LARGEST_RING if limit >= 4 * _LARGEST_RING else max(limit // 8, _SMALLEST_RING)

    def _open_ring(self) -> ReadRing:
        with self._changing():
            self._ring = ring = ReadRing(self._backend, self.threads, self._ring_size())
            memory = ring.memory
            self.ram.make_room(memory.nbytes, self._shelves.everything(), or_all=True)
            self._ring_copy = HostCopy(Shelf("ring", set()), memory.nbytes, memory=memory, address=memory.address)
            self.ram.add(self._ring_copy)
            self.ram.lock(self._ring_copy)
        return ring

    def _close_ring(self) -> None:
        if self._ring and self._ring_copy:
            self._ring.reset()  # which waits for threads, so not under the pager's lock
            with self._changing():
                self._ring.close()
                self.ram.remove(self._ring_copy)
                self._ring = self._ring_copy = None

    # From the device

    def download(self, copy: HostCopy, start: int, nbytes: int, address: int) -> None:
        """After the work on the current stream."""
        backend, target = self._backend, copy.address + start
        between = Mapping(nbytes) if nbytes and self._must_stage(copy) else None
        backend.download(between.address if between else target, address, nbytes, backend.current_stream())
        if between:
            ctypes.memmove(target, between.address, nbytes)

    def first_difference(self, copy: HostCopy, start: int, nbytes: int, address: int) -> int | None:
        return verifier.first_difference(self._backend, copy, start, nbytes, address)

    # To the user

    def read(self, copy: HostCopy, start: int, nbytes: int) -> torch.UntypedStorage:
        """Some bytes of a stored weight, in new memory."""
        assert copy.stored is not None
        with outside_inference_mode():
            storage = torch.empty(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
        self.threads.read(Piece(copy.loan or copy.stored, start, nbytes), storage.data_ptr())
        if not copy.loan:
            self._counters.read_bytes += nbytes * copy.stored.file_bytes // copy.nbytes
        return storage

    def own(self, copy: HostCopy) -> None:
        """Part a weight from its files, so that it can be edited."""
        if copy.stored:
            booked = copy in self.ram.copies
            if booked:
                with self._changing():
                    if copy.is_cached:
                        self.ram.put(copy, None)
                    if not self.ram.make_room(copy.nbytes, self._shelves.everything(), or_all=True):
                        self.ram.warn_full()
            storage = self.read(copy, 0, copy.nbytes)
            with self._changing():
                self.ram.put_own(copy, storage, storage.data_ptr())
                self._lent.discard(copy)
                self._mapped_files = None

    def lend(self, copy: HostCopy) -> torch.UntypedStorage:
        """A storage for a stored weight, whose edits count."""
        loan = copy.loan or self._new_loan(copy)
        loan.check()
        storage = loan.borrower()
        if storage is None:
            whole = tensor_at("cpu", loan.address, copy.nbytes, torch.uint8, [copy.nbytes], owner=loan)
            storage = whole.untyped_storage()
            with self._changing():
                loan.borrower = weakref.ref(storage)
                self.ram.put(copy, loan.memory, loan)
                self._lent.add(copy)
        return storage

    def _new_loan(self, copy: HostCopy) -> Loan:
        stored, shelf, memory = copy.stored, copy.shelf, copy.memory
        assert stored is not None
        if shelf not in self._lenders:
            self._lenders[shelf] = Lender(shelf, self.ram.room_without_cache)
        if loan := self._lenders[shelf].mapped(stored):
            return loan
        if not isinstance(memory, Mapping) or memory.is_file:  # otherwise the cache itself is lent
            with self._changing():
                self.ram.put(copy, None)
                self.ram.make_room(copy.nbytes, self._shelves.everything(), or_all=True)
            memory = self._read_whole(stored)
            self._counters.read_bytes += stored.file_bytes
        return Loan(stored, memory, memory.address)

    def _end_loans(self) -> None:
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
        is_cache = not loan.memory.is_file and copy in self.ram.copies and self._has_cache() and self.ram.room >= 0
        with self._changing():
            self.ram.put(copy, loan.memory if is_cache else None)
