"""The host back end: the operating system's virtual memory, under CPU tensors.

An unmapped page really has no memory, and touching it really faults. Work is done by the time a call
returns, so streams and events have nothing to order.
"""

from __future__ import annotations

import ctypes
import mmap

from aimdo.backends.base import Backend, Memory
from aimdo.backends.mappings import failure, libc, map_pages
from aimdo.backends.system import SystemMemory

_PROT_NONE = 0
_MAP_FIXED = 0x10


class HostBackend(Backend):
    name = "cpu"
    granularity = mmap.PAGESIZE
    poll_seconds = 0.1
    is_ram = True

    def __init__(self) -> None:
        self._libc = libc()
        self._nothing = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self._system = SystemMemory()

    def memory(self) -> Memory:
        return self._system.read()

    def reserve(self, nbytes: int) -> int:
        return map_pages(0, nbytes, _PROT_NONE, self._nothing)

    def release(self, address: int, nbytes: int) -> None:
        if self._libc.munmap(address, nbytes):
            raise failure("munmap", nbytes)

    def map(self, address: int, nbytes: int) -> None:
        if self._libc.mprotect(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE):
            raise failure("mprotect", nbytes)

    def unmap(self, address: int, nbytes: int) -> None:
        map_pages(address, nbytes, _PROT_NONE, self._nothing | _MAP_FIXED)

    def upload(self, address: int, source: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(address, source, nbytes)

    def download(self, target: int, address: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(target, address, nbytes)

    def lock_host(self, address: int, nbytes: int, *, read_only: bool = False) -> None:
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

    def create_event(self, *, timed: bool = False) -> int:
        return 0

    def seconds_between(self, first: int, second: int) -> float:
        return 0.0

    def destroy_event(self, event: int) -> None:
        pass

    def record(self, event: int, stream: int) -> None:
        pass

    def wait(self, stream: int, event: int) -> None:
        pass

    def finish(self, event: int) -> None:
        pass

    def is_done(self, event: int) -> bool:
        return True
