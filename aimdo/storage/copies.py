"""A weight's bytes on the host side."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy
import torch

from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms.base import bytes_at
from aimdo.storage.stored import Stored

if TYPE_CHECKING:
    from aimdo.storage.shelves import Shelf


class Loan:
    """Writable memory with a stored tensor's bytes, for a user who asked for a state dict.

    The user may edit it in ways that nothing reports. So it is the truth for as long as the user has it, and
    is then compared with the file.
    """

    def __init__(
        self, stored: Stored, memory: Mapping, address: int, *, shows_file: bool = False, owner: object = None
    ) -> None:
        """`address` is within `memory`. If that `shows_file`, it is a mapping of the weight's own file."""
        self.stored, self.memory, self.address = stored, memory, address
        self.shows_file, self._owner = shows_file, owner
        self.borrower: Callable[[], torch.UntypedStorage | None] = lambda: None

    def check(self) -> None:
        """Touching a mapping of a file that has shrunk would kill the process."""
        if self.shows_file:
            self.stored.check()

    def read(self, start: int, target: memoryview) -> None:
        if self.shows_file:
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
    """Bytes at an address, to be read as those of a file are."""

    address: int
    owner: object

    def read(self, start: int, target: memoryview) -> None:
        ctypes.memmove(numpy.frombuffer(target, numpy.uint8).ctypes.data, self.address + start, len(target))


@dataclass(eq=False)
class HostCopy:
    """Without `stored`, `memory` is the only copy. With it, `memory` is a cache, a `loan`, or absent."""

    shelf: Shelf
    nbytes: int
    stored: Stored | None = None
    memory: object = None
    """Whatever keeps the bytes at `address` alive."""
    address: int = 0
    loan: Loan | None = None
    locked: bool | None = None
    """`None` until the first upload from `memory`."""
    is_staged: bool = False
    """Whether it is in a user's mapping of a file, which the device may not copy from."""
    was_read: bool = False
    streamed_in: int | None = None
    """The shelf's step, if the latest upload was for one use only."""

    @property
    def is_mapped_file(self) -> bool:
        return isinstance(self.memory, Mapping) and self.memory.is_file

    @property
    def is_cached(self) -> bool:
        return self.stored is not None and self.memory is not None and self.loan is None

    @property
    def ram_bytes(self) -> int:
        """What it keeps the system from using. The pages of a mapped file can be dropped, unless locked."""
        return 0 if self.memory is None or (self.loan and self.is_mapped_file) else self.nbytes
