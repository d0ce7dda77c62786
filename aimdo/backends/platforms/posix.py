"""The POSIX calls. macOS uses them as they are, and `linux.py` adds to them."""

import ctypes
import errno
import importlib
import mmap
import os
import sys
from pathlib import Path
from typing import Any

from aimdo.backends.platforms.base import MOST_AT_ONCE, Platform, address_of
from aimdo.errors import DriverError, NoRoom

PROT_NONE, PROT_READ, PROT_READ_WRITE, PROT_READ_EXECUTE = 0, 1, 3, 5
_MAP_SHARED, _MAP_PRIVATE, _MAP_FIXED = 0x1, 0x2, 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value
_MADV_WILLNEED, _MADV_DONTNEED = 3, 4


class Posix(Platform):
    can_remap = True
    _populate_advice = _MADV_WILLNEED
    _no_reserve = 0

    def __init__(self) -> None:
        self._anonymous: int = _MAP_PRIVATE | mmap.MAP_ANON  # type: ignore[attr-defined]  # its number differs
        self._libc = libc = ctypes.CDLL(None, use_errno=True)  # type: ignore[arg-type]
        span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
        libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
        libc.mmap.restype = ctypes.c_void_p
        libc.mprotect.argtypes = libc.madvise.argtypes = [*span, ctypes.c_int]
        libc.munmap.argtypes = span
        libc.mincore.argtypes = [*span, ctypes.c_void_p]
        libc.pread.argtypes = [ctypes.c_int, *span, ctypes.c_long]
        libc.pread.restype = ctypes.c_ssize_t

    def reserve(self, nbytes: int) -> int:
        return self._map(0, nbytes, PROT_NONE, self._anonymous)

    def commit(self, address: int, nbytes: int) -> None:
        self._protect(address, nbytes, PROT_READ_WRITE)

    def decommit(self, address: int, nbytes: int) -> None:
        """Replace whatever is at these addresses with a new mapping that allows no access."""
        self._map(address, nbytes, PROT_NONE, self._anonymous | _MAP_FIXED)

    def allocate(self, nbytes: int) -> int:
        return self._map(0, nbytes, PROT_READ_WRITE, self._anonymous)

    def release(self, address: int, nbytes: int) -> None:
        if self._libc.munmap(address, nbytes):
            raise _failure("munmap", nbytes)

    def map_file(self, descriptor: int, offset: int, nbytes: int, *, writable: bool) -> int:
        # Page-locking a private mapping would copy every page.
        protection, flags = (PROT_READ_WRITE, _MAP_PRIVATE) if writable else (PROT_READ, _MAP_SHARED)
        return self._map(0, nbytes, protection, flags, descriptor, offset)

    def map_shared(self, descriptor: int, nbytes: int) -> int:
        return self._map(0, nbytes, PROT_READ_WRITE, _MAP_SHARED, descriptor)

    def remap(self, address: int, nbytes: int, descriptor: int, offset: int, *, shared: bool) -> None:
        flags = _MAP_SHARED if shared else _MAP_PRIVATE | self._no_reserve
        self._map(address, nbytes, PROT_READ_WRITE, flags | _MAP_FIXED, descriptor, offset)

    unmap_file = release

    def is_cached(self, address: int) -> bool:
        answer = ctypes.c_ubyte()
        return not self._libc.mincore(address, 1, ctypes.byref(answer)) and bool(answer.value & 1)

    def populate(self, address: int, nbytes: int) -> None:
        self._libc.madvise(address, nbytes, self._populate_advice)

    def forget_pages(self, address: int, nbytes: int) -> bool:
        return not self._libc.madvise(address, nbytes, _MADV_DONTNEED)

    def open(self, path: Path) -> int:
        return os.open(path, os.O_RDONLY)

    def most_descriptors(self) -> int:
        limit: int = os.sysconf("SC_OPEN_MAX")  # type: ignore[attr-defined]
        return limit if limit > 0 else sys.maxsize

    def raise_descriptor_limit(self) -> int:
        resource: Any = importlib.import_module("resource")  # Windows lacks it, and imports this file too
        most: int = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        return most

    def read(self, descriptor: int, offset: int, target: memoryview) -> int:
        """`os.pread` would copy, and a Python that was built for macOS 10 has no `os.preadv`."""
        while (count := self._libc.pread(descriptor, address_of(target), len(target[:MOST_AT_ONCE]), offset)) < 0:
            if (code := ctypes.get_errno()) != errno.EINTR:
                raise OSError(code, os.strerror(code))
        return int(count)

    def write(self, descriptor: int, offset: int, source: memoryview) -> int:
        return int(os.pwrite(descriptor, source[:MOST_AT_ONCE], offset))  # type: ignore[attr-defined]

    def _protect(self, address: int, nbytes: int, protection: int) -> None:
        lead = address % self.page_size
        if self._libc.mprotect(address - lead, lead + nbytes, protection):
            raise _failure("mprotect", nbytes)

    def _map(self, address: int, nbytes: int, protection: int, flags: int, file: int = -1, offset: int = 0) -> int:
        start: int = self._libc.mmap(address, nbytes, protection, flags, file, offset)
        if start == _MAP_FAILED:
            raise _failure("mmap", nbytes)
        return start


def _failure(call: str, nbytes: int) -> DriverError:
    code = ctypes.get_errno()
    kind = NoRoom if code == errno.ENOMEM else DriverError
    return kind(f"{call} of {nbytes} bytes failed: {os.strerror(code)}")
