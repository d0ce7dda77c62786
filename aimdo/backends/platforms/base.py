"""What aimdo asks of an operating system.

Python's `mmap` module cannot change the protection of a part of a mapping, and it keeps a file descriptor
open for each mapping of a file. A model has thousands of weights. So these calls go through ctypes.

Any thread may call any method. A call on memory that fails raises `DriverError` (`NoRoom` for lack of memory),
and a call on a file raises `OSError`.
"""

import ctypes
import errno
import mmap
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

MAP_SHARED: int = getattr(mmap, "MAP_SHARED", 0)  # for `torch.load`, which takes no such flag on Windows
MOST_AT_ONCE = 1 << 30
"""The most bytes in one read or write. macOS refuses 2 GiB, and Windows counts in 32 bits."""

_WRITABLE = 0x200
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def bytes_at(address: int, nbytes: int) -> memoryview:
    """Return a writable view of memory. `ctypes` would keep a new array type for each size."""
    view: memoryview = _memory_view(address, nbytes, _WRITABLE)
    return view


def address_of(view: memoryview) -> int:
    """Return the address of `view`, which must be writable and not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def at_fork(**hooks: Callable[[], object]) -> None:
    """Register hooks as `os.register_at_fork` does. Do nothing on a system that cannot fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


class Memory(NamedTuple):
    free: int
    total: int


class Stamp(NamedTuple):
    """The metadata that any write changes. A program can set `modified_ns` back, but not `changed_ns`."""

    size: int
    modified_ns: int
    changed_ns: int


class Platform(ABC):
    page_size = mmap.PAGESIZE
    """What is committed or decommitted is a multiple of this: 4 KiB, or up to 64 KiB on ARM."""

    file_alignment = mmap.PAGESIZE
    """A mapping of a file begins at a multiple of this."""

    most_workers = sys.maxsize
    """The most processes that one pool can have."""

    library_file = "lib{}.so"
    """The format of a shared library's file name."""

    can_remap = False
    """Whether mapped pages can be replaced while other threads use them. Every system that forks can do that."""

    spare_folders: tuple[str, ...] = ()
    """Where temporary files can go if the usual folder is in RAM."""

    # Memory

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
        """Reserve and commit zeroed memory, in large pages where the system has them."""

    def allocate_small_pages(self, nbytes: int) -> int:
        """Reserve and commit zeroed memory of which little may ever be touched."""
        address = self.reserve(nbytes)
        self.commit(address, nbytes)
        return address

    @abstractmethod
    def release(self, address: int, nbytes: int) -> None:
        """Undo one whole `reserve` or `allocate`."""

    def committable(self) -> int:
        """Return how much more may be committed, on a system that limits this apart from RAM."""
        return sys.maxsize

    @abstractmethod
    def map_file(self, descriptor: int, offset: int, nbytes: int, *, writable: bool) -> int:
        """Map a range that lies within the file. If `writable`, a page that is written becomes a private copy."""

    @abstractmethod
    def map_shared(self, descriptor: int, nbytes: int) -> int:
        """Map the start of a file so that what is written goes to the file."""

    def remap(self, address: int, nbytes: int, descriptor: int, offset: int, *, shared: bool) -> None:
        """Put a writable mapping of a file in the place of mapped pages, in one step. Needs `can_remap`."""
        raise NotImplementedError

    @abstractmethod
    def unmap_file(self, address: int, nbytes: int) -> None:
        """Undo one whole `map_file` or `map_shared`."""

    @abstractmethod
    def is_cached(self, address: int) -> bool:
        """Return whether the page of a mapped file that begins at `address` is known to be in RAM."""

    def tells_cache_of(self, descriptor: int) -> bool:
        """Return whether `is_cached` can be believed for a file."""
        return True

    @abstractmethod
    def populate(self, address: int, nbytes: int) -> None:
        """Read a mapped file in, from the start of a page. It is a hint, so it never fails."""

    def private_bytes(self, address: int, nbytes: int) -> int:
        """Return about how many of these bytes are in pages that no file holds. If that is unknown, all are."""
        return nbytes

    def can_replace(self, address: int, nbytes: int) -> bool:
        """Return whether these bytes are known to lie in private, writable mappings of files, fit for `remap`."""
        return False

    # Hints, which a system may ignore

    def prefer_large_pages(self, address: int, nbytes: int) -> None:  # noqa: B027
        """Ask for large pages under committed memory that will all be used."""

    def warm(self, address: int, nbytes: int) -> None:  # noqa: B027
        """Give committed pages their RAM now. Another thread may be writing to them."""

    def trim_heap(self) -> None:  # noqa: B027
        """Have `malloc` give the memory that was freed back to the system."""

    def forget_pages(self, address: int, nbytes: int) -> bool:
        """Take a read-only mapping of a file out of this process's resident set, and say whether that worked."""
        return False

    def drop_cached(self, descriptor: int, offset: int, nbytes: int) -> None:  # noqa: B027
        """Drop these bytes from the page cache, because they will not be read again soon."""

    # Files

    @abstractmethod
    def open(self, path: Path) -> int:
        """Open a file for `read` and `map_file`. Other programs can still rename or delete it."""

    @abstractmethod
    def most_descriptors(self) -> int:
        """Return how many file descriptors this process may have open now."""

    def raise_descriptor_limit(self) -> int:
        """Allow this process as many file descriptors as it can have, and return that number."""
        return self.most_descriptors()

    def is_in_ram(self, folder: str) -> bool:
        """Return whether the files in a folder are known to take RAM, and no disk."""
        return False

    def claim_space(self, descriptor: int, nbytes: int) -> None:
        """Give an empty file `nbytes` of the disk, so that no write through a mapping finds the disk full."""
        zeros = memoryview(bytearray(min(nbytes, 1 << 20)))
        for offset in range(0, nbytes, len(zeros)):
            self.write_from(descriptor, offset, address_of(zeros), min(len(zeros), nbytes - offset))

    def stamp(self, descriptor: int) -> Stamp:
        status = os.fstat(descriptor)
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def await_writes(self, descriptor: int) -> None:  # noqa: B027
        """Wait for the writes in progress, on a system where a write changes the stamp before the bytes."""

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

    # Libraries and machine code. Only Linux and Windows have these, and only a GPU needs them.

    def loaded_libraries(self, pattern: str) -> list[str]:
        """Return the paths of the loaded libraries whose file names match a regular expression."""
        return sorted(path for path in self.mapped_paths() if re.match(pattern, Path(path).name, re.IGNORECASE))

    def mapped_paths(self) -> set[str]:
        """Return the paths of the files that are mapped into this process."""
        raise NotImplementedError

    def file_backed_ranges(self) -> list[tuple[int, int]]:
        """Return the start and stop of each mapping of a file, in order. Only Linux has this."""
        raise NotImplementedError

    def import_slots(self, path: str, symbol: str) -> list[int]:
        """Return the addresses of the pointers through which the loaded library at `path` calls `symbol`."""
        raise NotImplementedError

    def data_of(self, path: str) -> list[tuple[int, int]]:
        """Return the address and size of each range in which the loaded library at `path` has its variables."""
        raise NotImplementedError

    def provider(self, path: str, symbol: str) -> ctypes.CDLL | None:
        """Return a library in which to look up `symbol`, as the loaded library at `path` would resolve it."""
        raise NotImplementedError

    def load_code(self, code: bytes, unwind_info: bytes) -> int:
        """Put machine code in new pages, which are never freed, nor writable and executable at once."""
        raise NotImplementedError

    def write_pointer(self, address: int, value: int) -> None:
        """Overwrite a pointer in a page of data. If the page is read-only, it is so again afterwards."""
        raise NotImplementedError
