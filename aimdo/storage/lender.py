"""Lend stored weights to a state dict, and take them back when it is dropped.

`torch.save` truncates its target before it touches a tensor. If the state dict is a mapping of that very file,
the process dies and the file is lost. So a model is lent in the first of these ways that can take all of it,
because one mapped weight would be enough to break the save:

1. From RAM, if it fits the limit.
2. From scratch files, if it is small. Libraries ask for a state dict just to see its keys.
3. From private mappings of its own files. A weight that is converted or joined cannot be, and takes way 2.
"""

import shutil
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms.interrupts import is_from_handler, raise_if_from_handler
from aimdo.backends.tensors import tensor_at
from aimdo.device import Device
from aimdo.storage import scratch
from aimdo.storage.copies import HostCopy, Loan, ModelCache
from aimdo.storage.files import File
from aimdo.storage.host_cache import HostCache
from aimdo.storage.reader import Threads
from aimdo.storage.stored import Extent, Stored
from aimdo.util.sizes import GiB, MiB

_MOST_IN_SCRATCH = 2 * GiB
_WINDOW = 256 * MiB  # the weights in one window share a mapping, since a process has a limit on mappings


@dataclass
class _Window:
    """A private mapping of a part of a file."""

    memory: Mapping
    start: int  # in the file
    lent: set[int] = field(default_factory=set)  # the offsets of the weights that the user may have edited


class _Way:
    """How one model is lent. It lasts until the next call of a model."""

    def __init__(self, cache: ModelCache, room: int) -> None:
        """`room` is the RAM that there would be with an empty cache."""
        nbytes = sum(copy.nbytes for copy in cache.copies if copy.stored and not copy.loan)
        self.fits_ram = nbytes <= room
        self._fits_scratch = not self.fits_ram and nbytes <= _scratch_room()
        self._windows: weakref.WeakValueDictionary[tuple[File, int], _Window] = weakref.WeakValueDictionary()

    def outside_ram(self, stored: Stored) -> Loan:
        """Return a loan that maps the checkpoint, or one in a scratch file that has yet to be filled."""
        extent = stored.verbatim
        if extent and not (self.fits_ram or self._fits_scratch):
            return self._mapped(stored, extent)
        try:
            block = scratch.allocate(stored.nbytes)
        except OSError as error:
            if not extent or is_from_handler(error):
                raise
            self.fits_ram = self._fits_scratch = False  # the disk is full
            return self._mapped(stored, extent)
        return Loan(stored, block, block.address)

    def _mapped(self, stored: Stored, extent: Extent) -> Loan:
        file, key, offset, nbytes = extent
        start = offset - offset % _WINDOW
        if offset + nbytes > start + _WINDOW:
            window = _Window(file.map(key, offset, nbytes, writable=True), offset)
        else:
            found = self._windows.get((file, start))
            if found is None or offset in found.lent:
                found = _Window(file.map(key, start, min(_WINDOW, file.size - start), writable=True), start)
            self._windows[file, start] = window = found
        window.lent.add(offset)
        address = window.memory.address + offset - window.start
        return Loan(stored, window.memory, address, maps_checkpoint=True, owner=window)


def _scratch_room() -> int:
    try:
        return min(_MOST_IN_SCRATCH, shutil.disk_usage(scratch.folder()).free // 2)
    except OSError as error:
        raise_if_from_handler(error)
        return 0


class Loans:
    """The loans of one device. `own` makes a weight independent of its files."""

    def __init__(
        self, device: Device, host_cache: HostCache, threads: Threads, own: Callable[[HostCopy], None]
    ) -> None:
        self._counters, self._changing = device.counters, device.lock.changing
        self._host_cache, self._threads, self._own = host_cache, threads, own
        self._lent: weakref.WeakSet[HostCopy] = weakref.WeakSet()
        self._ways: weakref.WeakKeyDictionary[ModelCache, _Way] = weakref.WeakKeyDictionary()

    def lend(self, copy: HostCopy) -> torch.UntypedStorage:
        loan = copy.loan or self._new_loan(copy)
        loan.check()
        storage = loan.borrower()
        if storage is None:
            storage = _bytes_of(loan, copy.nbytes, owner=loan).untyped_storage()
            with self._changing():
                loan.borrower = weakref.ref(storage)
                self._host_cache.put(copy, loan.memory, loan)
                self._lent.add(copy)
        return storage

    def _new_loan(self, copy: HostCopy) -> Loan:
        stored, memory, cache = copy.stored, copy.memory, self._host_cache
        assert stored is not None
        if copy.cache not in self._ways:
            self._ways[copy.cache] = _Way(copy.cache, cache.room_without_cache)
        way = self._ways[copy.cache]
        if not way.fits_ram or copy.nbytes > cache.room_without_cache:  # other weights may have taken it since
            loan = way.outside_ram(stored)
        elif isinstance(memory, Mapping) and not memory.is_file:
            return Loan(stored, memory, memory.address)  # the cache itself is lent
        else:
            with self._changing():
                cache.put(copy, None)
                cache.make_room(copy.nbytes)
            memory = Mapping(copy.nbytes)
            loan = Loan(stored, memory, memory.address)
        if not loan.maps_checkpoint:
            self._threads.spread(loan.fill, copy.nbytes)
            self._counters.read_bytes += stored.file_bytes
        return loan

    def prepare_edit(self, loan: Loan, nbytes: int) -> None:
        """Put a scratch file under a loan that maps the checkpoint. Each page that is written would take RAM."""
        if loan.maps_checkpoint:
            loan.check()
            if not loan.overlay or loan.overlay.file.is_frozen:
                loan.overlay = scratch.put_under(loan.address, nbytes, loan.memory, loan.read) or loan.overlay

    def take_back(self, copy: HostCopy) -> torch.Tensor | None:
        """Return the memory of a loan that the user has dropped, if it can go on as the weight's own."""
        loan = copy.loan
        if not loan or loan.maps_checkpoint or loan.borrower() is not None:
            return None
        if loan.is_in_file and copy.nbytes <= self._host_cache.room_for_fixed:  # RAM is quicker
            return None
        return _bytes_of(loan, copy.nbytes, owner=loan.memory)

    def end_dropped(self) -> None:
        """End each loan whose storage the user has dropped. An edited weight then forgets its files."""
        if self._ways:
            self._ways.clear()
        for copy in list(self._lent):
            if (loan := copy.loan) and loan.borrower() is not None:
                continue
            try:
                if loan:
                    self._end(copy, loan)
            except OSError as error:  # the loan stays. This may be another model's call, which must not fail
                raise_if_from_handler(error)
            self._lent.discard(copy)

    def _end(self, copy: HostCopy, loan: Loan) -> None:
        try:
            is_in_file = all(self._threads.spread(loan.is_unchanged, copy.nbytes))
        except OSError as error:  # it may have been saved over its file, and is then the only copy
            if loan.maps_checkpoint or is_from_handler(error):
                raise
            is_in_file = False
        if not is_in_file:
            return self._own(copy)
        cache = self._host_cache
        stays_cached = not loan.is_in_file and copy in cache.copies and cache.is_enabled and cache.room >= 0
        with self._changing():
            cache.put(copy, loan.memory if stays_cached else None)


def _bytes_of(loan: Loan, nbytes: int, owner: object) -> torch.Tensor:
    return tensor_at("cpu", loan.address, nbytes, torch.uint8, [nbytes], owner=owner)
