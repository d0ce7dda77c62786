"""A stand-in for kernel32 and msvcrt over POSIX, to run under the real Windows platform.

Its functions are C functions with Windows's prototypes, so a wrong declaration cuts a value short here too. It
refuses what Windows refuses, and a transfer on an overlapped file happens only when something waits for it.
"""

import ctypes
import errno
import itertools
import os
import struct
import sys
import threading
from ctypes import c_int32 as BOOL
from ctypes import c_size_t as SIZE
from ctypes import c_uint32 as DWORD
from ctypes import c_void_p as POINTER
from types import SimpleNamespace

from aimdo.backends.platforms.base import bytes_at
from aimdo.backends.platforms.posix import Posix

PAGE, GRANULE = 4 << 10, 64 << 10
NOT_FOUND, DENIED, EOF, INVALID = 2, 5, 38, 87
BAD_ADDRESS, PENDING, MISALIGNED, COMMIT_LIMIT = 487, 997, 1132, 1455
FILES, OTHERS = 1 << 40, 1 << 41  # where handles begin
OVERLAPPED = struct.Struct("<16xQQ")


class Failure(Exception):
    pass


def exported(*prototype):
    def mark(method):
        method.prototype = ctypes.CFUNCTYPE(*prototype)
        return method

    return mark


class FakeWindows:
    def __init__(self):
        self.commit_limit = 1 << 40
        self.failures = []  # error codes for the next transfers
        self.mistakes = []  # an exception cannot leave a C function
        self.reservations, self.views, self.handles, self.pending, self.flags = {}, {}, {}, {}, {}
        self.committed, self.prefetched = set(), []
        self.protections, self.flushed, self.function_tables, self.modules = {}, [], [], {}
        self._posix, self._ids, self._thread = Posix(), itertools.count(OTHERS), threading.local()

    def install(self, monkeypatch):
        methods = {name: method for name, method in vars(FakeWindows).items() if hasattr(method, "prototype")}
        kernel32 = SimpleNamespace(**{name: self._function(method) for name, method in methods.items()})
        crt = SimpleNamespace(get_osfhandle=lambda file: FILES + file, open_osfhandle=lambda file, _: file - FILES)
        monkeypatch.setitem(sys.modules, "msvcrt", crt)
        for name, value in {
            "WinDLL": lambda name, use_last_error: {("kernel32", True): kernel32}[name, use_last_error],
            "get_last_error": lambda: self._thread.error,
            "WinError": lambda code: OSError({NOT_FOUND: errno.ENOENT}.get(code, errno.EINVAL), "Refused."),
        }.items():
            monkeypatch.setattr(ctypes, name, value, raising=False)

    def leaks(self):
        return [held for held in (self.reservations, self.views, self.handles, self.pending) if held]

    def _function(self, method):
        def call(*arguments):
            self._thread.error = 0
            try:
                return method(self, *arguments)
            except Failure as failure:
                (self._thread.error,) = failure.args
            except OSError:
                self._thread.error = DENIED
            except Exception as mistake:
                self.mistakes.append(mistake)
            return -1 if method is FakeWindows.CreateFileW else 0

        function = method.prototype(call)
        function.restype, function.argtypes = ctypes.c_int, None  # as a library's are, until they are declared
        return function

    def _new_handle(self, thing):
        self.handles[handle := next(self._ids)] = thing
        return handle

    def _pages(self, address, nbytes):
        if not any(0 <= address - start <= size - nbytes for start, size in list(self.reservations.items())):
            raise Failure(BAD_ADDRESS)
        return range(address // PAGE, -(-(address + nbytes) // PAGE))

    @exported(POINTER, POINTER, SIZE, DWORD, DWORD)
    def VirtualAlloc(self, address, nbytes, kind, protection):
        reserves, commits = {0x1000: (False, True), 0x2000: (True, False), 0x3000: (True, True)}[kind]
        assert nbytes and reserves == (address is None) and protection == (4 if commits else 1)
        if commits and len(self.committed) * PAGE + nbytes > self.commit_limit:
            raise Failure(COMMIT_LIMIT)
        if nbytes > 1 << 47:
            raise Failure(INVALID)
        if reserves:
            address = self._posix.reserve(nbytes)
            self.reservations[address] = nbytes
        if commits:
            self.committed.update(self._pages(address, nbytes))
            self._posix.commit(address, nbytes)
        return address

    @exported(BOOL, POINTER, SIZE, DWORD)
    def VirtualFree(self, address, nbytes, kind):
        assert (kind, bool(nbytes)) in ((0x4000, True), (0x8000, False))
        pages = self._pages(address, nbytes or self.reservations[address])
        self.committed = {page for page in self.committed if page not in pages}
        if nbytes:
            self._posix.decommit(address, nbytes)
        else:
            self._posix.release(address, self.reservations.pop(address))
        return True

    @exported(BOOL, POINTER, SIZE, DWORD, POINTER)
    def VirtualProtect(self, address, nbytes, protection, before):
        assert before  # Windows fails without it
        self.protections.update(dict.fromkeys(self._pages(address, nbytes), protection))
        return True

    @exported(SIZE, POINTER, POINTER, SIZE)
    def VirtualQuery(self, address, region, nbytes):
        assert nbytes == 48
        DWORD.from_address(region + 36).value = self.protections.get(address // PAGE, 0)
        return nbytes

    @exported(BOOL, ctypes.c_ssize_t, POINTER, SIZE)
    def FlushInstructionCache(self, process, address, nbytes):
        assert process == -1
        self.flushed.append((address, nbytes))
        return True

    @exported(ctypes.c_bool, POINTER, DWORD, POINTER)
    def RtlAddFunctionTable(self, table, count, base):
        self.function_tables.append((base, struct.unpack("<III", ctypes.string_at(table, 12 * count))))
        return True

    @exported(POINTER, ctypes.c_wchar_p)
    def GetModuleHandleW(self, path):
        return self.modules.get(path)

    @exported(BOOL, POINTER)
    def GlobalMemoryStatusEx(self, status):
        assert DWORD.from_address(status).value == 64
        ctypes.c_uint64.from_address(status + 32).value = self.commit_limit - len(self.committed) * PAGE
        return True

    @exported(POINTER, POINTER, POINTER, DWORD, DWORD, DWORD, POINTER)
    def CreateFileMappingW(self, file, security, protection, high, low, name):
        assert not (high or low or name)
        return self._new_handle((file - FILES, protection))

    @exported(POINTER, POINTER, DWORD, DWORD, DWORD, SIZE)
    def MapViewOfFile(self, section, access, high, low, nbytes):
        (file, protection), offset = self.handles[section], high << 32 | low
        if offset % GRANULE:
            raise Failure(MISALIGNED)
        if offset + nbytes > os.fstat(file).st_size or (protection, access) not in ((2, 4), (8, 1), (4, 2)):
            raise Failure(DENIED)
        if access == 2:
            address = self._posix.map_shared(file, nbytes)
        else:
            address = self._posix.map_file(file, offset, nbytes, writable=access == 1)
        self.views[address] = nbytes
        return address

    @exported(BOOL, POINTER)
    def UnmapViewOfFile(self, address):
        self._posix.unmap_file(address, self.views.pop(address))
        return True

    @exported(POINTER)
    def GetCurrentProcess(self):
        return -1

    @exported(BOOL, ctypes.c_ssize_t, SIZE, POINTER, DWORD)
    def PrefetchVirtualMemory(self, process, count, ranges, flags):
        assert (process, count, flags) == (-1, 1, 0)
        self.prefetched.append(struct.unpack("QQ", ctypes.string_at(ranges, 16)))
        return True

    @exported(POINTER, ctypes.c_wchar_p, DWORD, DWORD, POINTER, DWORD, DWORD, POINTER)
    def CreateFileW(self, name, access, sharing, security, disposition, flags, template):
        assert (access, sharing, disposition) == (0x80000000, 7, 3)
        if not os.path.exists(name):
            raise Failure(NOT_FOUND)
        file = FILES + os.open(name, os.O_RDONLY)
        self.flags[file] = flags
        return file

    @exported(BOOL, POINTER, BOOL, POINTER, DWORD)
    def GetFileInformationByHandleEx(self, file, kind, info, nbytes):
        assert (kind, nbytes) == (0, 40)
        since_1601 = os.fstat(file - FILES).st_ctime_ns + 11_644_473_600 * 10**9
        ctypes.c_int64.from_address(info + 24).value = since_1601 // 100
        return True

    @exported(POINTER, POINTER, BOOL, BOOL, POINTER)
    def CreateEventW(self, security, manual, signalled, name):
        assert manual and not (signalled or name)
        return self._new_handle("event")

    def _start(self, call, file, address, nbytes, request):
        offset, event = OVERLAPPED.unpack(ctypes.string_at(request, OVERLAPPED.size))
        assert self.handles[event] == "event"

        def transfer():
            if self.failures:
                raise Failure(self.failures.pop(0))
            if count := call(file - FILES, [bytes_at(address, nbytes)], offset):
                return count
            raise Failure(EOF)

        if self.flags.get(file, 0) & 0x40000000:
            self.pending[request] = transfer
            raise Failure(PENDING)
        count = transfer()
        self.pending[request] = lambda: count
        return True

    @exported(BOOL, POINTER, POINTER, DWORD, POINTER, POINTER)
    def ReadFile(self, file, address, nbytes, count, request):
        return self._start(os.preadv, file, address, nbytes, request)

    @exported(BOOL, POINTER, POINTER, DWORD, POINTER, POINTER)
    def WriteFile(self, file, address, nbytes, count, request):
        return self._start(os.pwritev, file, address, nbytes, request)

    @exported(BOOL, POINTER, POINTER, POINTER, BOOL)
    def GetOverlappedResult(self, file, request, count, wait):
        assert wait
        DWORD.from_address(count).value = self.pending.pop(request)()
        return True

    @exported(BOOL, POINTER, POINTER)
    def CancelIoEx(self, file, request):
        return request in self.pending  # it may have got too far to be stopped

    @exported(BOOL, POINTER)
    def CloseHandle(self, handle):
        del self.handles[handle]
        return True
