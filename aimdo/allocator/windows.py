"""Pages and loaded libraries on Windows. `linux.py` has the same functions, and both import anywhere."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_int, c_size_t, c_void_p

from aimdo.allocator import pe
from aimdo.allocator.assembler import Routine
from aimdo.errors import DriverError

_PAGE_READONLY, _PAGE_READWRITE, _PAGE_WRITECOPY, _PAGE_EXECUTE_READ = 0x02, 0x04, 0x08, 0x20
_MEM_COMMIT, _MEM_RESERVE = 0x1000, 0x2000
_THIS_PROCESS = c_void_p(-1)
_REGION = struct.Struct("<36xI8x")  # MEMORY_BASIC_INFORMATION, for its protection
_FUNCTION = struct.Struct("<III")  # RUNTIME_FUNCTION: where the code starts and stops, and its unwind info


def _call(name: str, *arguments: object, returns: type[c_bool | c_int | c_size_t] = c_int) -> int:
    function = ctypes.CDLL("kernel32", use_last_error=True)[name]
    function.restype = returns
    result: int = function(*arguments)
    if not result:
        raise DriverError(f"{name} failed: {ctypes.WinError(ctypes.get_last_error())}")  # type: ignore[attr-defined]
    return result


def _protect(address: int, nbytes: int, protection: int) -> None:
    _call("VirtualProtect", c_void_p(address), c_size_t(nbytes), protection, ctypes.byref(ctypes.c_uint32()))


def allocate(nbytes: int) -> int:
    """Zeroed pages that are never freed. Those of Python's `mmap` could not be made executable."""
    kind = _MEM_COMMIT | _MEM_RESERVE
    return _call("VirtualAlloc", None, c_size_t(nbytes), kind, _PAGE_READWRITE, returns=c_size_t)


def load(routine: Routine) -> int:
    """The page is first writable and then executable, never both.

    Control Flow Guard accepts calls to any page that `VirtualProtect` made executable. Exception handling,
    debuggers and profilers cannot walk past a frame that has no unwind info, so that goes behind the code.
    """
    code = routine.code + bytes(-len(routine.code) % 4)
    page = code + routine.unwind_info + _FUNCTION.pack(0, len(routine.code), len(code))
    address = allocate(len(page))
    ctypes.memmove(address, page, len(page))
    _protect(address, len(page), _PAGE_EXECUTE_READ)
    _call("FlushInstructionCache", _THIS_PROCESS, c_void_p(address), c_size_t(len(code)))
    if routine.unwind_info:
        table = address + len(page) - _FUNCTION.size
        _call("RtlAddFunctionTable", c_void_p(table), 1, c_void_p(address), returns=c_bool)
    return address


@contextmanager
def writable(slot: int) -> Iterator[None]:
    before = protection(slot)
    if before not in (_PAGE_READONLY, _PAGE_READWRITE, _PAGE_WRITECOPY):
        raise DriverError(f"cannot write to {slot:#x}: it is not in a page of data")
    _protect(slot, 8, _PAGE_READWRITE)
    try:
        yield
    finally:
        _protect(slot, 8, before)


def protection(address: int) -> int:
    region = ctypes.create_string_buffer(_REGION.size)
    _call("VirtualQuery", c_void_p(address), region, c_size_t(_REGION.size), returns=c_size_t)
    return int(_REGION.unpack(region)[0])


def _load_address(path: str) -> int:
    try:
        return _call("GetModuleHandleW", os.path.abspath(path), returns=c_size_t)
    except DriverError as error:
        raise DriverError(f"{path} is not loaded") from error


def slots(path: str, symbol: str) -> list[int]:
    entries, start = pe.imports(path, symbol), _load_address(path)
    return [start + entry.slot for entry in entries]


def provider(path: str, symbol: str) -> ctypes.CDLL | None:
    """A bare name finds the copy that is loaded. A delay-loaded DLL is searched for as its first call would."""
    entries = pe.imports(path, symbol)
    _load_address(path)
    try:
        return ctypes.CDLL(entries[0].dll, winmode=0) if entries else None
    except OSError as error:
        raise DriverError(f"cannot load {entries[0].dll}, from which {path} takes {symbol}: {error}") from error
