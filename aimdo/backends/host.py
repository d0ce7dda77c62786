"""The host back end: the operating system's virtual memory, under CPU tensors.

An unmapped page really has no memory, and touching it really faults. Work is done by the time a call
returns, so streams and events have nothing to order. This goes through ctypes because Python's `mmap`
module cannot change the protection of a part of a mapping.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
from typing import Any

import psutil

from aimdo.backends.base import Backend, Memory
from aimdo.errors import DriverError, NoRoom

_PROT_NONE = 0
_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value


class HostBackend(Backend):
    name = "cpu"
    granularity = mmap.PAGESIZE
    poll_seconds = 0.1

    def __init__(self) -> None:
        if os.name != "posix":
            raise DriverError("the host back end needs POSIX virtual memory. Run aimdo on Linux.")
        self._libc = libc = ctypes.CDLL(None, use_errno=True)
        span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
        libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
        libc.mmap.restype = ctypes.c_void_p
        libc.mprotect.argtypes = [*span, ctypes.c_int]
        libc.munmap.argtypes = span

    def memory(self) -> Memory:
        memory = psutil.virtual_memory()
        return Memory(memory.available, memory.total)

    def reserve(self, nbytes: int) -> int:
        return self._map_nothing(0, nbytes, 0)

    def release(self, address: int, nbytes: int) -> None:
        if self._libc.munmap(address, nbytes):
            raise _failure("munmap", nbytes)

    def map(self, address: int, nbytes: int) -> None:
        if self._libc.mprotect(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE):
            raise _failure("mprotect", nbytes)

    def unmap(self, address: int, nbytes: int) -> None:
        self._map_nothing(address, nbytes, _MAP_FIXED)

    def _map_nothing(self, address: int, nbytes: int, flags: int) -> int:
        flags |= mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        start: int = self._libc.mmap(address, nbytes, _PROT_NONE, flags, -1, 0)
        if start == _MAP_FAILED:
            raise _failure("mmap", nbytes)
        return start

    def upload(self, address: int, source: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(address, source, nbytes)

    def download(self, target: int, address: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(target, address, nbytes)

    def lock_host(self, address: int, nbytes: int) -> None:
        pass

    def unlock_host(self, address: int) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def current_stream(self) -> int:
        return 0

    def is_capturing(self, stream: int) -> bool:
        return False

    def create_stream(self) -> int:
        return 0

    def destroy_stream(self, stream: int) -> None:
        pass

    def create_event(self) -> int:
        return 0

    def destroy_event(self, event: int) -> None:
        pass

    def record(self, event: int, stream: int) -> None:
        pass

    def wait(self, stream: int, event: int) -> None:
        pass

    def is_done(self, event: int) -> bool:
        return True


def _failure(call: str, nbytes: int) -> DriverError:
    code = ctypes.get_errno()
    kind = NoRoom if code == errno.ENOMEM else DriverError
    return kind(f"{call} of {nbytes} bytes failed: {os.strerror(code)}")
