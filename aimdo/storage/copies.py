"""The host copy of each weight, and the `ModelCache` that lists the copies of one model."""

from __future__ import annotations

import ctypes
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import NamedTuple

import numpy
import torch

from aimdo.backends import platforms
from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms.base import address_of, bytes_at
from aimdo.backends.tensors import outside_inference_mode, outside_transforms, version_of
from aimdo.storage import scratch
from aimdo.storage.checksums import checksum
from aimdo.storage.progress import Progress
from aimdo.storage.stored import Stored
from aimdo.util.call_history import ModelCalls
from aimdo.util.sizes import KiB

_COMPARED_AT_ONCE = 256 * KiB  # by each of many threads, in memory that no budget counts
_STALE_STEPS = 8  # a weight that has not been streamed for this many steps no longer counts as streamed


@dataclass(eq=False)
class Loan:
    """Writable memory with a stored tensor's bytes, for a user who asked for a state dict.

    The user may edit it without aimdo being told. So it is the authoritative copy for as long as the user has
    it, and is then compared with the file.
    """

    stored: Stored
    memory: Mapping | scratch.Block
    address: int  # within `memory`
    maps_checkpoint: bool = False  # whether `memory` is a mapping of the weight's own file
    owner: object = None  # only kept alive
    borrower: Callable[[], torch.UntypedStorage | None] = lambda: None  # a weak reference to the user's storage
    checksums: dict[int, int] = field(default_factory=dict)  # of each chunk as it was lent, if reading is slow
    overlay: scratch.Block | None = None  # has taken the place of the checkpoint's pages, for the sake of edits

    @property
    def is_in_file(self) -> bool:
        return isinstance(self.memory, scratch.Block) or self.memory.is_file

    def check(self) -> None:
        """Raise if the mapped file has changed. Touching the mapping of a shortened file kills the process."""
        if self.maps_checkpoint:
            self.stored.check()

    def read(self, start: int, target: memoryview) -> None:
        if self.maps_checkpoint:
            file, key, offset, _ = self.stored.extents[0]
            file.note_use(key, offset + start, len(target))
        self.check()
        InMemory(self.address, self).read(start, target)
        self.check()

    def fill(self, start: int, nbytes: int) -> None:
        """Read a chunk in. If that takes a conversion, keep its checksum, so that `is_unchanged` takes none."""
        chunk = bytes_at(self.address + start, nbytes)
        self.stored.read(start, chunk)
        if not self.stored.verbatim:
            self.checksums[start] = checksum([chunk])

    def is_unchanged(self, start: int, nbytes: int) -> bool:
        """Return whether the files have the bytes of a chunk. Raise if they have changed."""
        chunk = bytes_at(self.address + start, nbytes)
        if self.checksums:
            self.stored.check()
            return checksum([chunk]) == self.checksums[start]
        for at in range(0, nbytes, _COMPARED_AT_ONCE):
            original = numpy.empty(min(_COMPARED_AT_ONCE, nbytes - at), numpy.uint8)
            self.stored.read(start + at, original.data)
            if not numpy.array_equal(original, numpy.frombuffer(chunk[at : at + len(original)], numpy.uint8)):
                return False
        return True


class InMemory(NamedTuple):
    """Bytes at an address, with the same `read` method as a stored tensor. `owner` keeps them alive."""

    address: int
    owner: object

    def read(self, start: int, target: memoryview) -> None:
        ctypes.memmove(numpy.frombuffer(target, numpy.uint8).ctypes.data, self.address + start, len(target))


class Spilled:
    """The bytes of a weight that are its only copy and take no RAM, as they are after some count of edits.

    They lie in a scratch file, or in a file that a library has mapped. After an edit the weight gets a new one of
    these, so what was read ahead from the old one is not used.
    """

    def __init__(self, host: torch.Tensor) -> None:
        self.address, self.version = host.data_ptr(), version_of(host)
        self._storage = host.untyped_storage()  # a thread may still be reading when the weight moves
        self._block = scratch.block_under(self._storage)

    def in_scratch(self) -> tuple[scratch.ScratchFile, int] | None:
        """Return the scratch file and the offset at which the bytes can be read, if writes to them go there."""
        file = self._block.file if self._block else None
        return (file, self.address - file.address) if file and not file.is_frozen else None

    def read(self, start: int, target: memoryview) -> None:
        if place := self.in_scratch():  # from a disk, one read is far quicker than a fault for each page
            file, offset = place
            platforms.current().read_into(file.descriptor, offset + start, address_of(target), len(target))
        else:
            InMemory(self.address, self).read(start, target)


def bytes_in(storage: torch.UntypedStorage, start: int, nbytes: int) -> torch.Tensor:
    """Return a plain tensor of bytes, whatever mode or transform the model's caller is in."""
    with outside_inference_mode(), outside_transforms():
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage, start, [nbytes], [1])  # type: ignore


def _no_bytes() -> torch.Tensor:
    return bytes_in(torch.UntypedStorage(0, device="cpu"), 0, 0)


@dataclass(eq=False)
class HostCopy:
    """A weight's bytes on the host.

    If it is `stored` in files or `spilled`, `memory` is a cache, a `loan`, or absent. Otherwise `memory` is the
    storage of `host`.
    """

    cache: ModelCache
    nbytes: int
    stored: Stored | None = None
    memory: object = None
    """Whatever keeps the bytes at `address` alive."""
    address: int = 0
    loan: Loan | None = None
    locked: bool | None = None
    """Whether `memory` is page-locked. It is `None` until the first upload from there."""
    device_address: int = 0
    """Where kernels find it while it is page-locked, once that has been asked."""
    unlocks: int = 0
    """How often it has stopped being page-locked. That outdates a CUDA graph that uploads it."""
    is_staged: bool = False
    """Whether it is in a user's mapping of a file, which the device may not copy from."""
    was_read: bool = False
    streamed_at_step: int | None = None
    """The model's step at the latest upload, if that upload was for one use only."""
    host: torch.Tensor = field(default_factory=_no_bytes)
    """A tensor of its bytes, unless it is `stored`. Aliases of the weight share this one's version counter."""
    spilled: Spilled | None = None
    is_packed: bool = False
    """Whether it is the compressed form of another copy, and so only a cache."""
    is_filled: bool = False
    """Whether a packed copy has its bytes."""
    warming: Future[object] | None = None
    """The thread that gives a packed copy's memory its pages."""

    @property
    def is_ready(self) -> bool:
        return self.warming is None or self.warming.done()

    def point_at(self, host: torch.Tensor) -> None:
        """Give `self.host` the bytes of another tensor. It keeps its version counter."""
        with outside_inference_mode(), outside_transforms():
            self.host.data = host

    def file_bytes(self, nbytes: int) -> int:
        """Return how many bytes are read from files for that many of its own, if it is not cached."""
        if self.loan:
            return 0
        return nbytes * self.stored.file_bytes // self.nbytes if self.stored else nbytes

    @property
    def backing(self) -> Stored | Spilled | None:
        """Where the bytes are when they are not in RAM."""
        return self.stored or self.spilled

    @property
    def was_moved(self) -> bool:
        """Whether torch has given `host` other memory, at the request of an alias."""
        return not self.stored and self.host.data_ptr() != (self.spilled or self).address

    @property
    def is_writable(self) -> bool:
        """Whether it can be edited where it is, with no more memory."""
        return not self.stored and not (self.spilled and not self.spilled.in_scratch())

    @property
    def is_outdated(self) -> bool:
        """Whether it is spilled, and was edited since it was last read."""
        return self.spilled is not None and self.spilled.version != version_of(self.host)

    @property
    def is_mapped_file(self) -> bool:
        return isinstance(self.memory, scratch.Block) or (isinstance(self.memory, Mapping) and self.memory.is_file)

    @property
    def is_cached(self) -> bool:
        return (self.is_packed or self.backing is not None) and self.memory is not None and self.loan is None

    @property
    def ram_bytes(self) -> int:
        """The RAM that it occupies. A loan that maps a file counts as none, since the system can page it out."""
        return 0 if self.memory is None or (self.loan and self.is_mapped_file) else self.nbytes


class ModelCache(ModelCalls):
    """One model's host copies, and the order in which the cached ones are evicted."""

    def __init__(self, name: str, callers: set[int]) -> None:
        self.callers = callers  # the threads that are in a call of the model
        self.copies: weakref.WeakSet[HostCopy] = weakref.WeakSet()
        # The cached copies, by whether their latest upload was streamed. The least recent upload comes first.
        self._resident: OrderedDict[HostCopy, None] = OrderedDict()
        self._streamed: OrderedDict[HostCopy, None] = OrderedDict()
        self.to_recheck: set[HostCopy] = set()  # made resident from a file's own pages since the last call began
        self.progress = Progress(name)
        self.steps = 0
        self.full_at_step = -1  # the latest step in which a streamed weight found too few victims
        self.missed_bytes = 0  # those of the spilled weights that this step has streamed, and could not cache

    def requeue(self, copy: HostCopy, is_cached: bool) -> None:
        """Update the order after a copy has entered the cache, left it, or been uploaded."""
        wanted = self._resident if copy.streamed_at_step is None else self._streamed
        for queue in self._resident, self._streamed:
            if is_cached and queue is wanted:
                queue[copy] = None
                queue.move_to_end(copy)
            else:
                queue.pop(copy, None)

    def eviction_order(self) -> Iterator[HostCopy]:
        return chain(self._resident, self._streamed)

    def not_streamed(self) -> Iterator[HostCopy]:
        """Return the start of `eviction_order`, up to the first copy that was streamed recently."""
        since = self.steps - _STALE_STEPS
        return takewhile(
            lambda copy: copy.streamed_at_step is None or copy.streamed_at_step < since, self.eviction_order()
        )
