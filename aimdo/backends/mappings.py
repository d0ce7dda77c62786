"""The operating system's memory mappings, through ctypes.

Python's `mmap` module cannot change the protection of a part of a mapping, and it keeps a file descriptor
open for each mapping of a file. A model has thousands of weights.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import mmap
import os
import weakref
from typing import Any

from aimdo.errors import DriverError, NoRoom

_MAP_FAILED = ctypes.c_void_p(-1).value
_MADV_HUGEPAGE, _MADV_POPULATE_READ = 14, 22  # Linux's. Both are hints, so it is no error if they fail


@functools.cache
def libc() -> ctypes.CDLL:
    if os.name != "posix":
        raise DriverError("this needs POSIX virtual memory. Run aimdo on Linux.")
    library = ctypes.CDLL(None, use_errno=True)
    span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    library.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    library.mmap.restype = ctypes.c_void_p
    library.mprotect.argtypes = library.madvise.argtypes = [*span, ctypes.c_int]
    library.munmap.argtypes = span
    library.mincore.argtypes = [*span, ctypes.c_void_p]
    return library


def failure(call: str, nbytes: int) -> DriverError:
    code = ctypes.get_errno()
    kind = NoRoom if code == errno.ENOMEM else DriverError
    return kind(f"{call} of {nbytes} bytes failed: {os.strerror(code)}")


def map_pages(address: int, nbytes: int, protection: int, flags: int, file: int = -1, offset: int = 0) -> int:
    start: int = libc().mmap(address, nbytes, protection, flags, file, offset)
    if start == _MAP_FAILED:
        raise failure("mmap", nbytes)
    return start


class Mapping:
    """`nbytes` at `address`, which go back to the system when this object dies. It never writes to a file.

    Without `file` it is new memory. With `file` it shows the bytes from `offset` on; if it is `writable`, a
    page that is written to becomes a private copy.
    """

    def __init__(self, nbytes: int, file: int = -1, offset: int = 0, *, writable: bool = True) -> None:
        lead = offset % mmap.PAGESIZE
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        # Page-locking a private mapping would copy every page.
        flags = (mmap.MAP_PRIVATE if writable else mmap.MAP_SHARED) | (mmap.MAP_ANONYMOUS if file < 0 else 0)
        start = map_pages(0, lead + nbytes, protection, flags, file, offset - lead)
        weakref.finalize(self, libc().munmap, start, lead + nbytes).atexit = False
        self.address, self.nbytes, self.is_file = start + lead, nbytes, file >= 0
        if not self.is_file:
            libc().madvise(start, nbytes, _MADV_HUGEPAGE)

    def ends_in_ram(self) -> bool:
        """Whether the system has the last page cached. Asking about all would take as long as mapping them."""
        last, answer = (self.address + self.nbytes - 1) // mmap.PAGESIZE * mmap.PAGESIZE, ctypes.c_ubyte()
        return not libc().mincore(last, 1, ctypes.byref(answer)) and bool(answer.value & 1)

    def populate(self, start: int, nbytes: int) -> None:
        """Read some of the file's pages in. Unlike touching them, this is harmless if the file has shrunk."""
        lead = (self.address + start) % mmap.PAGESIZE
        libc().madvise(self.address + start - lead, lead + nbytes, _MADV_POPULATE_READ)
