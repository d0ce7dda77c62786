"""Keep the weights that the user's files cannot replace within the limit on RAM, by *spilling* the rest.

A spilled weight lies in a scratch file, where it is edited in place. On its way to the device it is treated like
a weight in the user's files: it is cached if there is room, and otherwise passes through the read ring. A weight
that a library has mapped from a file takes no RAM either, and so counts as spilled where it lies.

The weight that has been in RAM for longest is spilled first. One that has an alias outside aimdo waits until the
alias is gone: its RAM would not be freed, and edits through the alias would be missed.
"""

# ruff: noqa: SLF001  (torch has no public way to ask how many tensors share a storage)

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch._C import _storage_Use_Count  # type: ignore[attr-defined]

from aimdo.backends import platforms
from aimdo.backends.mappings import MappedFiles, Mapping
from aimdo.backends.platforms.interrupts import raise_if_from_handler
from aimdo.device import Device
from aimdo.storage import scratch
from aimdo.storage.copies import HostCopy, InMemory, ModelCache, bytes_in
from aimdo.storage.host_cache import HostCache
from aimdo.storage.reader import Piece, Threads
from aimdo.util.sizes import MiB

_ALIGNMENT = 64  # a weight that moves keeps its offset from a multiple of this, which suits views of every dtype
_PATIENCE = 8  # how many weights with aliases are passed over for one new weight, of which there may be thousands
_FEWEST_TRIMMED, _MOST_UNTRIMMED = MiB // 2, 64 * MiB  # a trim takes time for every free part of the heap


class Spiller:
    """Decides where the only copy of each weight lies. `add` and `remove` need `lock.changing()` held."""

    def __init__(self, device: Device, host_cache: HostCache, threads: Threads) -> None:
        self._changing, self._host_cache, self._threads = device.lock.changing, host_cache, threads
        self._in_ram: OrderedDict[HostCopy, None] = OrderedDict()  # the next to be spilled comes first
        self._sharers: dict[int, set[HostCopy]] = {}  # the copies in each storage
        self._untrimmed = 0  # the bytes that were spilled, and that `malloc` may still hold
        self._backend = device.backend
        self._mapped_files: MappedFiles | None = None  # listed on demand, and again once a copy has new memory

    def add(self, copy: HostCopy) -> None:
        self._mapped_files = None
        if not copy.stored and copy in self._host_cache.copies:
            self._sharers.setdefault(_storage_id(copy), set()).add(copy)
            if not copy.spilled:
                self._in_ram[copy] = None

    def remove(self, copy: HostCopy) -> None:
        self._in_ram.pop(copy, None)
        sharers = self._sharers.get(_storage_id(copy), set())
        sharers.discard(copy)
        if not sharers:
            self._sharers.pop(_storage_id(copy), None)

    def move(self, copy: HostCopy, host: torch.Tensor, *, is_in_file: bool = False) -> None:
        """Make the bytes of `host` a weight's only copy."""
        is_spilled = is_in_file or scratch.block_under(host.untyped_storage()) is not None
        with self._changing():
            try:
                self.remove(copy)
                self._host_cache.move(copy, host, is_spilled=is_spilled)
            finally:
                self.add(copy)

    def must_stage(self, copy: HostCopy) -> bool:
        """Return whether a copy lies in a mapped file that the back end may not copy from or to."""
        if self._backend.copies_files:
            return False
        if copy.backing:
            return copy.memory is None or copy.is_mapped_file
        self._mapped_files = self._mapped_files or MappedFiles()
        return copy.address in self._mapped_files

    # New weights

    def fit_offloaded(self, copy: HostCopy, parameters: int, *, is_later: bool) -> None:
        """Keep to the limit with a weight that was in RAM already. That many `parameters` are about to let go.

        One that `is_later` than its model's offload, as after a merge, counts as new under the default limit.
        """
        cache = self._host_cache
        self._leave_in_file(copy)
        if not (cache.has_budget or is_later):
            return cache.note_offload()
        self._spill_excess(0, _PATIENCE)
        if cache.room_for_fixed < 0 and copy in self._in_ram:
            self._spill(copy, parameters)
        self._evict(0)

    def fit_new(self, copy: HostCopy, replaces: HostCopy | None) -> None:
        """Keep to the limit with a weight that was just made. The one that it `replaces` is about to go."""
        self._leave_in_file(copy)
        leaving = replaces.nbytes if replaces and replaces in self._in_ram else 0
        self._spill_excess(-leaving, _PATIENCE, spared=replaces)
        self._evict(-leaving)

    def _leave_in_file(self, copy: HostCopy) -> None:
        """Count a new weight as spilled if it lies in a file. By default one that fits is locked where it is."""
        cache, storage = self._host_cache, copy.host.untyped_storage()
        if scratch.block_under(storage) or (
            not storage.resizable() and (cache.has_budget or not cache.can_lock_all) and _takes_no_ram(copy)
        ):
            self.move(copy, copy.host, is_in_file=True)

    # Edits

    def new_memory(self, copy: HostCopy) -> torch.Tensor:
        """Return room for the bytes of a weight that has none of its own: in RAM if that fits the limit."""
        cache = self._host_cache
        if copy in cache.copies:
            if copy.nbytes > cache.room_for_fixed:
                return self._in_scratch(copy)
            with self._changing():
                if copy.is_cached:
                    cache.put(copy, None)
                cache.make_room(copy.nbytes)
        lead = _lead(copy)
        return bytes_in(torch.UntypedStorage(lead + copy.nbytes, device="cpu"), lead, copy.nbytes)

    def prepare_edit(self, copy: HostCopy) -> None:
        """Move a spilled weight out of a private mapping, where each page that is written would take RAM."""
        if copy.spilled and not copy.is_writable and self._can_move(copy):
            host = self.new_memory(copy)
            self._threads.read(Piece(copy.spilled, 0, copy.nbytes), host.data_ptr())
            self.move(copy, host)

    def forget_reads(self, copy: HostCopy) -> None:
        """Drop what was cached or read ahead of a weight that is spilled, because it may be edited."""
        if copy.spilled:
            with self._changing():
                self._host_cache.refresh(copy)

    def note_edit(self, copy: HostCopy) -> None:
        """Take back the RAM that an edit has taken, if an alias kept a weight in a private mapping."""
        if self._host_cache.has_budget and not (copy.is_writable or _takes_no_ram(copy)):
            with self._unless_disk_is_full():
                self._write_out(copy)

    # Making room

    def has_room_for(self, nbytes: int) -> bool:
        """Return whether `nbytes` of other data fit the limit. If they do, evict cached weights for them."""
        fits = nbytes <= self._host_cache.room_for_fixed
        if fits:
            self._evict(nbytes)
        return fits

    def make_room(self, nbytes: int) -> None:
        """Spill weights if a `host_budget` needs that, and evict cached ones, until `nbytes` more fit."""
        if self._host_cache.has_budget and self._host_cache.room_for_fixed < nbytes:
            self._spill_excess(nbytes, len(self._in_ram))
        self._evict(nbytes)

    def make_room_in_call(self, nbytes: int, beginning: ModelCache | None = None) -> None:
        """Do as `make_room`, but go on if the disk is full. `beginning` is the model whose call begins now."""
        if self._host_cache.room < nbytes or (beginning and beginning.missed_bytes):
            with self._unless_disk_is_full():
                self.make_room(nbytes)
                if beginning and beginning.missed_bytes:
                    self._spill_for_streamed(beginning)
            self._evict(nbytes)

    @contextmanager
    def _unless_disk_is_full(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise_if_from_handler(error)
            self._host_cache.warn_once("weights stay in RAM, and may exceed `host_budget`: %s", error.strerror)

    def _spill_for_streamed(self, model: ModelCache) -> None:
        """Spill weights that are on the device or idle, so that those which each step reads can be cached."""
        wanted, model.missed_bytes = model.missed_bytes, 0
        for copy in list(self._in_ram) if self._host_cache.has_budget else ():
            is_idle = copy.was_read or (copy.cache is not model and not copy.cache.callers)
            if wanted > 0 and is_idle and copy.streamed_at_step is None and self._spill(copy):
                wanted -= copy.nbytes

    def _evict(self, nbytes: int) -> None:
        if self._host_cache.room < nbytes:
            with self._changing():
                self._host_cache.make_room(nbytes)

    def _spill_excess(self, nbytes: int, patience: int, spared: HostCopy | None = None) -> None:
        """Spill weights until `nbytes` more fit, or `patience` of them have had to stay."""
        while patience and self._host_cache.room_for_fixed < nbytes:
            with self._changing():
                if (copy := next(iter(self._in_ram), None)) is None:
                    return
                self._in_ram.move_to_end(copy)
                patience = min(patience, len(self._in_ram))
            if copy is spared or not self._spill(copy):
                patience -= 1

    def _spill(self, copy: HostCopy, parameters: int = 0) -> bool:
        """Spill a weight, and the others in its storage, without which no RAM is freed. Return whether it went."""
        if copy not in self._in_ram or copy.was_moved:
            return False
        if not copy.host.untyped_storage().resizable() and (_takes_no_ram(copy) or self._write_out(copy)):
            self.move(copy, copy.host, is_in_file=True)
            return True
        if not self._can_move(copy, parameters):
            return False
        for each in [each for each in self._sharers_of(copy) if not each.spilled]:
            host = self._in_scratch(each)
            self._threads.read(Piece(InMemory(each.address, each), 0, each.nbytes), host.data_ptr())
            self.move(each, host)
            self._untrimmed += each.nbytes
        if self._untrimmed > max(_FEWEST_TRIMMED, min(self._host_cache.limit // 16, _MOST_UNTRIMMED)):
            self._untrimmed = 0
            platforms.current().trim_heap()
        return True

    def _write_out(self, copy: HostCopy) -> bool:
        """Spill a weight in place if it lies in a private mapping. Moving it would not free its written pages."""
        address = copy.host.data_ptr()
        if not platforms.current().can_replace(address, copy.nbytes):
            return False
        with self._changing():
            self._host_cache.unlock(copy)
        scratch.write_out(address, copy.nbytes)
        return True

    def _in_scratch(self, copy: HostCopy) -> torch.Tensor:
        lead = _lead(copy)
        storage = scratch.empty([lead + copy.nbytes], torch.uint8).untyped_storage()
        self._host_cache.warn_full()
        return bytes_in(storage, lead, copy.nbytes)

    def _sharers_of(self, copy: HostCopy) -> list[HostCopy]:
        return list(self._sharers.get(_storage_id(copy), [copy]))

    def _can_move(self, copy: HostCopy, parameters: int = 0) -> bool:
        """Return whether nothing else has a weight's bytes: no alias, no other weight and no other process."""
        storage = copy.host.untyped_storage()
        is_borrowed = not isinstance(getattr(storage, "aimdo_owner", None), scratch.Block | Mapping | None)
        tensors = _storage_Use_Count(_storage_id(copy)) - 1  # `storage` itself is counted too
        ours = len(self._sharers_of(copy))
        if is_borrowed or storage.is_shared() or tensors > ours + parameters:
            return False
        spans = sorted((each.host.data_ptr(), each.nbytes) for each in self._sharers_of(copy))
        return all(start + nbytes <= following for (start, nbytes), (following, _) in pairwise(spans))


def _storage_id(copy: HostCopy) -> int:
    return int(copy.host.untyped_storage()._cdata)


def _lead(copy: HostCopy) -> int:
    return int(copy.host.storage_offset()) % _ALIGNMENT


def _takes_no_ram(copy: HostCopy) -> bool:
    """Return whether a weight lies in a file's pages. It shares the first and the last with its neighbours."""
    return 2 * platforms.current().private_bytes(copy.host.data_ptr(), copy.nbytes) < copy.nbytes
