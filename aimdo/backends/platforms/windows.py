"""Windows, through kernel32.

Windows never overcommits: committed memory, and the whole of a writable mapping of a file, count against RAM
plus the page file at once, touched or not.
"""

import ctypes
import errno
import importlib
import os
import struct
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p, c_wchar_p
from pathlib import Path
from typing import Any

import psutil

from aimdo.backends.platforms import binaries
from aimdo.backends.platforms.base import MOST_AT_ONCE, Platform, Stamp, address_of
from aimdo.errors import DriverError, NoRoom

_ctypes: Any = ctypes  # for the names that it has on Windows only

_MEM_COMMIT, _MEM_RESERVE, _MEM_DECOMMIT, _MEM_RELEASE = 0x1000, 0x2000, 0x4000, 0x8000
_PAGE_NOACCESS, _PAGE_READONLY, _PAGE_READWRITE, _PAGE_WRITECOPY, _PAGE_EXECUTE_READ = 0x1, 0x2, 0x4, 0x8, 0x20
_FILE_MAP_COPY, _FILE_MAP_WRITE, _FILE_MAP_READ = 0x1, 0x2, 0x4
_GENERIC_READ, _SHARE_READ_WRITE_DELETE, _OPEN_EXISTING, _FILE_FLAG_OVERLAPPED = 0x80000000, 0x7, 3, 0x40000000
_O_NOINHERIT = 0x80
_FILE_BASIC_INFO = 0
_TICKS_BEFORE_1970 = 116_444_736 * 10**9  # Windows counts tenths of microseconds from 1601
_INVALID_HANDLE = c_void_p(-1).value
_ERROR_HANDLE_EOF, _ERROR_IO_PENDING = 38, 997
_REGION = struct.Struct("<36xI8x")  # MEMORY_BASIC_INFORMATION, of which only the protection is read
_FUNCTION = struct.Struct("<III")  # RUNTIME_FUNCTION: where the code starts and stops, and its unwind info

# Python calls most of these EINVAL, which would hide that a read may succeed when it is tried again.
_ERRNOS = {
    # NOT_ENOUGH_MEMORY, OUTOFMEMORY, COMMITMENT_MINIMUM, NO_SYSTEM_RESOURCES, WORKING_SET_QUOTA, COMMITMENT_LIMIT
    **dict.fromkeys((8, 14, 635, 1450, 1453, 1455), errno.ENOMEM),
    **dict.fromkeys((23, 59, 64, 1117), errno.EIO),  # CRC, UNEXP_NET_ERR, NETNAME_DELETED, IO_DEVICE
    **dict.fromkeys((21, 33), errno.EBUSY),  # NOT_READY, LOCK_VIOLATION
    **dict.fromkeys((39, 112, 1295), errno.ENOSPC),  # HANDLE_DISK_FULL, DISK_FULL, DISK_QUOTA_EXCEEDED
    121: errno.ETIMEDOUT,  # SEM_TIMEOUT
}

_BOOL, _DWORD, _HANDLE = c_int32, c_uint32, c_void_p
_PROTOTYPES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "VirtualAlloc": (c_void_p, c_void_p, c_size_t, _DWORD, _DWORD),
    "VirtualFree": (_BOOL, c_void_p, c_size_t, _DWORD),
    "VirtualProtect": (_BOOL, c_void_p, c_size_t, _DWORD, c_void_p),
    "VirtualQuery": (c_size_t, c_void_p, c_void_p, c_size_t),
    "FlushInstructionCache": (_BOOL, _HANDLE, c_void_p, c_size_t),
    "GetModuleHandleW": (_HANDLE, c_wchar_p),
    "GlobalMemoryStatusEx": (_BOOL, c_void_p),
    "CreateFileMappingW": (_HANDLE, _HANDLE, c_void_p, _DWORD, _DWORD, _DWORD, c_wchar_p),
    "MapViewOfFile": (c_void_p, _HANDLE, _DWORD, _DWORD, _DWORD, c_size_t),
    "UnmapViewOfFile": (_BOOL, c_void_p),
    "GetCurrentProcess": (_HANDLE,),
    "PrefetchVirtualMemory": (_BOOL, _HANDLE, c_size_t, c_void_p, _DWORD),
    "CreateFileW": (_HANDLE, c_wchar_p, _DWORD, _DWORD, c_void_p, _DWORD, _DWORD, _HANDLE),
    "GetFileInformationByHandleEx": (_BOOL, _HANDLE, c_int32, c_void_p, _DWORD),
    "CreateEventW": (_HANDLE, c_void_p, _BOOL, _BOOL, c_wchar_p),
    "ReadFile": (_BOOL, _HANDLE, c_void_p, _DWORD, c_void_p, c_void_p),
    "WriteFile": (_BOOL, _HANDLE, c_void_p, _DWORD, c_void_p, c_void_p),
    "GetOverlappedResult": (_BOOL, _HANDLE, c_void_p, c_void_p, _BOOL),
    "CancelIoEx": (_BOOL, _HANDLE, c_void_p),
    "CloseHandle": (_BOOL, _HANDLE),
}


class _Overlapped(ctypes.Structure):
    _fields_ = (("status", c_size_t), ("count", c_size_t), ("offset", c_uint64), ("event", _HANDLE))


class _BasicInfo(ctypes.Structure):
    _fields_ = (("other_times", c_int64 * 3), ("changed", c_int64), ("attributes", c_uint64))


class _MemoryStatus(ctypes.Structure):
    _fields_ = (
        ("size", _DWORD),
        ("load", _DWORD),
        ("ram", c_uint64 * 2),
        ("commit_limit", c_uint64),
        ("committable", c_uint64),
        ("addresses", c_uint64 * 3),
    )


class Windows(Platform):
    file_alignment = 64 << 10
    most_workers = 61  # a pool waits for them all in one call, which takes 64 handles
    library_file = "{}.dll"

    def __init__(self) -> None:
        self._crt: Any = importlib.import_module("msvcrt")
        self._api = _ctypes.WinDLL("kernel32", use_last_error=True)
        for name, (result, *arguments) in _PROTOTYPES.items():
            function = getattr(self._api, name)
            function.restype, function.argtypes = result, arguments

    def reserve(self, nbytes: int) -> int:
        return self._call("VirtualAlloc", nbytes, None, nbytes, _MEM_RESERVE, _PAGE_NOACCESS)

    def commit(self, address: int, nbytes: int) -> None:
        self._call("VirtualAlloc", nbytes, address, nbytes, _MEM_COMMIT, _PAGE_READWRITE)

    def decommit(self, address: int, nbytes: int) -> None:
        if nbytes:  # 0 would mean the whole reservation
            self._call("VirtualFree", nbytes, address, nbytes, _MEM_DECOMMIT)

    def allocate(self, nbytes: int) -> int:
        return self._call("VirtualAlloc", nbytes, None, nbytes, _MEM_RESERVE | _MEM_COMMIT, _PAGE_READWRITE)

    def release(self, address: int, nbytes: int) -> None:
        self._call("VirtualFree", nbytes, address, 0, _MEM_RELEASE)

    def committable(self) -> int:
        status = _MemoryStatus(ctypes.sizeof(_MemoryStatus))
        return int(status.committable) if self._api.GlobalMemoryStatusEx(byref(status)) else super().committable()

    def map_file(self, descriptor: int, offset: int, nbytes: int, *, writable: bool) -> int:
        protection, access = (_PAGE_WRITECOPY, _FILE_MAP_COPY) if writable else (_PAGE_READONLY, _FILE_MAP_READ)
        return self._map(descriptor, offset, nbytes, protection, access)

    def map_shared(self, descriptor: int, nbytes: int) -> int:
        return self._map(descriptor, 0, nbytes, _PAGE_READWRITE, _FILE_MAP_WRITE)

    def _map(self, descriptor: int, offset: int, nbytes: int, protection: int, access: int) -> int:
        file = self._crt.get_osfhandle(descriptor)
        section = self._call("CreateFileMappingW", nbytes, file, None, protection, 0, 0, None)
        try:
            return self._call("MapViewOfFile", nbytes, section, access, *divmod(offset, 1 << 32), nbytes)
        finally:
            self._api.CloseHandle(section)  # the view keeps it alive

    def unmap_file(self, address: int, nbytes: int) -> None:
        self._call("UnmapViewOfFile", nbytes, address)

    def is_cached(self, address: int) -> bool:
        return False  # Windows only tells which pages this process has touched

    def populate(self, address: int, nbytes: int) -> None:
        self._api.PrefetchVirtualMemory(self._api.GetCurrentProcess(), 1, (c_size_t * 2)(address, nbytes), 0)

    def open(self, path: Path) -> int:
        """With `os.open` the file could not be renamed or deleted, and would serve one read at a time."""
        handle = self._api.CreateFileW(
            str(path), _GENERIC_READ, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, _FILE_FLAG_OVERLAPPED, None
        )
        if handle == _INVALID_HANDLE:
            error = _last_error()
            error.filename = str(path)
            raise error
        try:
            return int(self._crt.open_osfhandle(handle, os.O_RDONLY | _O_NOINHERIT))
        except OSError:
            self._api.CloseHandle(handle)
            raise

    def most_descriptors(self) -> int:
        return 8192  # the C runtime's table

    def stamp(self, descriptor: int) -> Stamp:
        """Python's `st_ctime` is the time of creation here."""
        stamp, info, file = super().stamp(descriptor), _BasicInfo(), self._crt.get_osfhandle(descriptor)
        self._api.GetFileInformationByHandleEx(file, _FILE_BASIC_INFO, byref(info), ctypes.sizeof(info))
        changed = (info.changed - _TICKS_BEFORE_1970) * 100 if info.changed else stamp.modified_ns  # FAT has none
        return stamp._replace(changed_ns=changed)

    def read(self, descriptor: int, offset: int, target: memoryview) -> int:
        return self._transfer(self._api.ReadFile, descriptor, offset, target[:MOST_AT_ONCE])

    def write(self, descriptor: int, offset: int, source: memoryview) -> int:
        return self._transfer(self._api.WriteFile, descriptor, offset, source[:MOST_AT_ONCE])

    def mapped_paths(self) -> set[str]:
        return {each.path for each in psutil.Process().memory_maps()}  # type: ignore[attr-defined]

    def import_slots(self, path: str, symbol: str) -> list[int]:
        offsets, start = binaries.pe_slots(path, symbol), self._load_address(path)
        return [start + offset for offset in offsets]

    def data_of(self, path: str) -> list[tuple[int, int]]:
        ranges, start = binaries.pe_data(path), self._load_address(path)
        return [(start + offset, nbytes) for offset, nbytes in ranges]

    def provider(self, path: str, symbol: str) -> ctypes.CDLL | None:
        """A bare name finds the copy that is loaded. A delay-loaded DLL is searched for as at its first call."""
        dll = next(iter(binaries.pe_slots(path, symbol).values()), None)
        self._load_address(path)
        try:
            return ctypes.CDLL(dll, winmode=0) if dll else None
        except OSError as error:
            raise DriverError(f"cannot load {dll}, from which {path} takes {symbol}: {error}") from error

    def load_code(self, code: bytes, unwind_info: bytes) -> int:
        """Exception handlers, debuggers and profilers cannot walk past a frame without `unwind_info`.

        It goes after the code. Control Flow Guard accepts calls to any page that `VirtualProtect` made executable.
        """
        padded = code + bytes(-len(code) % 4)
        page = padded + unwind_info + _FUNCTION.pack(0, len(code), len(padded))
        address = self.allocate(len(page))
        ctypes.memmove(address, page, len(page))
        self._protect(address, len(page), _PAGE_EXECUTE_READ)
        self._call("FlushInstructionCache", len(code), self._api.GetCurrentProcess(), address, len(padded))
        if unwind_info:
            self._api.RtlAddFunctionTable.restype = ctypes.c_bool  # not a prototype: 32-bit Windows lacks it
            table = address + len(page) - _FUNCTION.size
            self._call("RtlAddFunctionTable", len(code), c_void_p(table), 1, c_void_p(address))
        return address

    def write_pointer(self, address: int, value: int) -> None:
        before = self.protection(address)
        if before not in (_PAGE_READONLY, _PAGE_READWRITE, _PAGE_WRITECOPY):
            raise DriverError(f"cannot write to {address:#x}: it is not in a page of data")
        self._protect(address, 8, _PAGE_READWRITE)
        try:
            c_uint64.from_address(address).value = value
        finally:
            self._protect(address, 8, before)

    def protection(self, address: int) -> int:
        region = ctypes.create_string_buffer(_REGION.size)
        self._call("VirtualQuery", _REGION.size, address, region, _REGION.size)
        return int(_REGION.unpack(region)[0])

    def _protect(self, address: int, nbytes: int, protection: int) -> None:
        self._call("VirtualProtect", nbytes, address, nbytes, protection, byref(_DWORD()))

    def _load_address(self, path: str) -> int:
        if address := self._api.GetModuleHandleW(os.path.abspath(path)):
            return int(address)
        raise DriverError(f"{path} is not loaded")

    def _transfer(self, start: Any, descriptor: int, offset: int, view: memoryview) -> int:
        """Start a transfer, and wait on a new event. The file's own event is set when any transfer ends."""
        api, file, count = self._api, self._crt.get_osfhandle(descriptor), _DWORD()
        request = _Overlapped(offset=offset, event=api.CreateEventW(None, True, False, None))
        if not request.event:
            raise _last_error()
        try:
            started = start(file, address_of(view), len(view), None, byref(request))
            started = started or _ctypes.get_last_error() == _ERROR_IO_PENDING
            if started and api.GetOverlappedResult(file, byref(request), byref(count), True):
                return count.value
            if _ctypes.get_last_error() == _ERROR_HANDLE_EOF:
                return 0
            raise _last_error()
        except BaseException:  # Ctrl-C may come between the two calls, and the memory may then be freed
            if api.CancelIoEx(file, byref(request)):
                api.GetOverlappedResult(file, byref(request), byref(count), True)
            raise
        finally:
            api.CloseHandle(request.event)

    def _call(self, name: str, nbytes: int, *arguments: object) -> int:
        """Call a memory function, all of which return 0 if they fail. `nbytes` is for the error message."""
        if result := getattr(self._api, name)(*arguments):
            return int(result)
        error = _last_error()
        kind = NoRoom if error.errno == errno.ENOMEM else DriverError
        raise kind(f"{name} of {nbytes} bytes failed: {error.strerror}")


def _last_error() -> OSError:
    code = _ctypes.get_last_error()
    error: OSError = _ctypes.WinError(code)
    message = f"{(error.strerror or '').rstrip('.')} (error {code})"
    return OSError(_ERRNOS.get(code, error.errno), message)
