"""What aimdo asks of an operating system.

Python's `mmap` module cannot change the protection of a part of a mapping, and it keeps a file descriptor
open for each mapping of a file. A model has thousands of weights. So these calls go through ctypes.

Any thread may call any method. A call on memory that fails raises `DriverError` (`NoRoom` for lack of memory),
and a call on a file raises `OSError`.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

MOST_AT_ONCE = 1 << 30
"""Bytes in one read or write. macOS refuses 2 GiB, and Windows counts in 32 bits."""

_WRITABLE = 0x200
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def bytes_at(address: int, nbytes: int) -> memoryview:
    """A writable view of memory. `ctypes` would keep a new array type for each size."""
    view: memoryview = _memory_view(address, nbytes, _WRITABLE)
    return view


def address_of(view: memoryview) -> int:
    """`view` is writable, and not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


class Stamp(NamedTuple):
    """What any write to a file changes. A program can set `modified_ns` back, but not `changed_ns`."""

    size: int
    modified_ns: int
    changed_ns: int


class Platform(ABC):
    page_size = mmap.PAGESIZE
    """What is committed or decommitted is a multiple of this: 4 KiB, or 16 on Apple's processors."""

    file_alignment = mmap.PAGESIZE
    """A mapping of a file begins at a multiple of this."""

    most_workers = sys.maxsize
    """In one pool of processes."""

    @abstractmethod
    def reserve(self, nbytes: int) -> int:
        """Return the start of `nbytes` addresses with no memory under them."""

    @abstractmethod
    def commit(self, address: int, nbytes: int) -> None:
        """Put readable, writable memory under a part of one reservation."""

    @abstractmethod
    def decommit(self, address: int, nbytes: int) -> None:
        """Give the memory under a part of one reservation back, and keep the addresses."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Reserve and commit in one."""

    @abstractmethod
    def release(self, address: int, nbytes: int) -> None:
        """Undo one whole `reserve` or `allocate`."""

    def committable(self) -> int:
        """How much more may be committed, where that is counted apart from RAM."""
        return sys.maxsize

    @abstractmethod
    def map_file(self, descriptor: int, offset: int, nbytes: int, *, writable: bool) -> int:
        """Show bytes that the file has. If it is `writable`, a page that is written to becomes a private copy."""

    @abstractmethod
    def unmap_file(self, address: int, nbytes: int) -> None:
        """Undo one whole `map_file`."""

    @abstractmethod
    def is_cached(self, address: int) -> bool:
        """Whether the page of a mapped file that begins at `address` is known to be in RAM."""

    @abstractmethod
    def populate(self, address: int, nbytes: int) -> None:
        """Read a mapped file in, from the start of a page. It is a hint, so it never fails."""

    # More hints, which not every system takes.

    def prefer_large_pages(self, address: int, nbytes: int) -> None:  # noqa: B027
        """For committed memory that will all be used."""

    def warm(self, address: int, nbytes: int) -> None:  # noqa: B027
        """Give committed pages their RAM now. Another thread may be writing to them."""

    def forget_pages(self, address: int, nbytes: int) -> bool:
        """Take a read-only mapping of a file out of this process's resident set, and say whether that worked."""
        return False

    def drop_cached(self, descriptor: int, offset: int, nbytes: int) -> None:  # noqa: B027
        """These bytes will not be read again soon."""

    @abstractmethod
    def open(self, path: Path) -> int:
        """A descriptor for `read` and `map_file`, which keeps nobody from renaming or deleting the file."""

    @abstractmethod
    def most_descriptors(self) -> int:
        """How many this process may have open now."""

    def stamp(self, descriptor: int) -> Stamp:
        status = os.fstat(descriptor)
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def await_writes(self, descriptor: int) -> None:  # noqa: B027
        """Where a write changes the stamp before it changes the bytes, return when those under way have ended."""

    @abstractmethod
    def read(self, descriptor: int, offset: int, target: memoryview) -> int:
        """Read once, and return the count, which may be short. It is 0 at the end. `target` is not empty.

        The descriptor's own position is not used. On Windows it may move, as it may in `write`.
        """

    @abstractmethod
    def write(self, descriptor: int, offset: int, source: memoryview) -> int:
        """Write once, and return the count, which may be short. `source` is writable, and not empty."""

    def read_into(self, descriptor: int, offset: int, address: int, nbytes: int) -> int:
        """Read `nbytes` to `address`, and return the count. Only the end of the file makes it short."""
        target, done = bytes_at(address, nbytes), 0
        while done < nbytes and (count := self.read(descriptor, offset + done, target[done:])):
            done += count
        return done

    def write_from(self, descriptor: int, offset: int, address: int, nbytes: int) -> None:
        """Write all of the `nbytes` at `address`."""
        source, done = bytes_at(address, nbytes), 0
        while done < nbytes:
            if not (count := self.write(descriptor, offset + done, source[done:])):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            done += count
