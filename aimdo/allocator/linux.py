"""Pages and loaded libraries on Linux. `windows.py` has the same functions, and both import anywhere."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager

from aimdo.allocator import elf
from aimdo.allocator.assembler import Routine
from aimdo.backends import libraries
from aimdo.errors import DriverError

_READ, _WRITE, _EXECUTE = 1, 2, 4
_MAP_PRIVATE, _MAP_ANONYMOUS = 0x02, 0x20
_RTLD_NOLOAD, _RTLD_DI_LINKMAP = 4, 2


def _call(name: str, *arguments: object, returns: type[ctypes.c_int | ctypes.c_ssize_t] = ctypes.c_int) -> int:
    function = ctypes.CDLL(None, use_errno=True)[name]
    function.restype = returns
    result: int = function(*arguments)
    if result == -1:
        raise DriverError(f"{name} failed: {os.strerror(ctypes.get_errno())}")
    return result


def _protect(address: int, nbytes: int, protection: int) -> None:
    before = address % mmap.PAGESIZE  # up to 64 KiB on aarch64
    _call("mprotect", ctypes.c_void_p(address - before), ctypes.c_size_t(before + nbytes), protection)


def allocate(nbytes: int) -> int:
    """Zeroed pages that are never freed. A forked child gets a copy."""
    size, flags, offset = ctypes.c_size_t(nbytes), _MAP_PRIVATE | _MAP_ANONYMOUS, ctypes.c_int64(0)
    return _call("mmap", None, size, _READ | _WRITE, flags, -1, offset, returns=ctypes.c_ssize_t)


def load(routine: Routine) -> int:
    """The page is first writable and then executable, never both."""
    address = allocate(len(routine.code))
    ctypes.memmove(address, routine.code, len(routine.code))
    _protect(address, len(routine.code), _READ | _EXECUTE)
    return address


@contextmanager
def writable(slot: int) -> Iterator[None]:
    try:
        permissions = libraries.permissions(slot)
    except OSError as error:
        raise DriverError(f"cannot read the protection of {slot:#x}: {error}") from error
    if permissions == b"rw-":
        yield
        return
    if permissions != b"r--":
        raise DriverError(f"cannot write to {slot:#x}: it is not in a page of data")
    _protect(slot, 8, _READ | _WRITE)
    try:
        yield
    finally:
        _protect(slot, 8, _READ)


def _loaded(path: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path, _RTLD_NOLOAD)
    except OSError as error:
        raise DriverError(f"{path} is not loaded") from error


def slots(path: str, symbol: str) -> list[int]:
    offsets, handle = elf.slots(path, symbol), ctypes.c_void_p(_loaded(path)._handle)
    link_map = ctypes.POINTER(ctypes.c_uint64)()  # its first field is the load address
    if ctypes.CDLL("libdl.so.2").dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map)):
        raise DriverError(f"dlinfo failed for {path}")
    return [link_map[0] + offset for offset in offsets]


def provider(path: str, symbol: str) -> ctypes.CDLL | None:
    """A library's handle searches the libraries that it was linked to as well."""
    return _loaded(path)
