"""The host copy of each weight, and the `ModelCache` that lists the copies of one model."""

from __future__ import annotations

import ctypes
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import NamedTuple

import numpy
import torch

from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms.base import bytes_at
from aimdo.storage.progress import Progress
from aimdo.storage.stored import Stored
from aimdo.util.call_history import ModelCalls

_STALE_STEPS = 8  # a weight that has not been streamed for this many steps no longer counts as streamed


@dataclass(eq=False)
class Loan:
    """Writable memory with a stored tensor's bytes, for a user who asked for a state dict.

    The user may edit it without aimdo being told. So it is the authoritative copy for as long as the user has
    it, and is then compared with the file.
    """

    stored: Stored
    memory: Mapping
    address: int  # within `memory`
    maps_checkpoint: bool = False  # whether `memory` is a mapping of the weight's own file
    owner: object = None  # only kept alive
    borrower: Callable[[], torch.UntypedStorage | None] = lambda: None  # a weak reference to the user's storage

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

    def is_unchanged(self, start: int, nbytes: int) -> bool:
        original = numpy.empty(nbytes, numpy.uint8)
        self.stored.read(start, original.data)
        return numpy.array_equal(original, numpy.frombuffer(bytes_at(self.address + start, nbytes), "u1"))


class InMemory(NamedTuple):
    """Bytes at an address, with the same `read` method as a stored tensor. `owner` keeps them alive."""

    address: int
    owner: object

    def read(self, start: int, target: memoryview) -> None:
        ctypes.memmove(numpy.frombuffer(target, numpy.uint8).ctypes.data, self.address + start, len(target))


@dataclass(eq=False)
class HostCopy:
    """A weight's bytes on the host. If it is `stored` in files, `memory` is a cache, a `loan`, or absent."""

    cache: ModelCache
    nbytes: int
    stored: Stored | None = None
    memory: object = None
    """Whatever keeps the bytes at `address` alive."""
    address: int = 0
    loan: Loan | None = None
    locked: bool | None = None
    """Whether `memory` is page-locked. It is `None` until the first upload from there."""
    is_staged: bool = False
    """Whether it is in a user's mapping of a file, which the device may not copy from."""
    was_read: bool = False
    streamed_at_step: int | None = None
    """The model's step at the latest upload, if that upload was for one use only."""

    @property
    def is_mapped_file(self) -> bool:
        return isinstance(self.memory, Mapping) and self.memory.is_file

    @property
    def is_cached(self) -> bool:
        return self.stored is not None and self.memory is not None and self.loan is None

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
