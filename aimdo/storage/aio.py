"""Reads on the C library's own threads, through POSIX AIO.

A Python thread needs the GIL between two reads, and hardly gets it while the model launches kernels. These
threads never need it. glibc gives each descriptor one thread, so a file is read through several duplicates.
Anything but a whole, plain read is left to `Stored.read`, which retries and reports.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import platform
import struct
import sys
from os import getpid
from typing import TYPE_CHECKING, Any

from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms.base import bytes_at
from aimdo.storage.descriptors import is_among_the_last
from aimdo.storage.files import File

if TYPE_CHECKING:
    from aimdo.storage.stored import Stored

# glibc's `struct aiocb` on 64-bit machines: descriptor, buffer, size, how to notify, and offset.
_REQUEST = struct.Struct("=i12xQQ12xi80xq32x")
_SIGEV_NONE = 1

_processes: set[int] = set()  # those that have used glibc's threads: this one, or one that it was forked from


@functools.cache
def _library() -> Any:
    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc" or sys.maxsize < 1 << 32:
        return None
    try:
        library = ctypes.CDLL("librt.so.1")
    except OSError:
        return None
    library.aio_read.argtypes = library.aio_error.argtypes = library.aio_return.argtypes = [ctypes.c_void_p]
    library.aio_suspend.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
    library.aio_cancel.argtypes = [ctypes.c_int, ctypes.c_void_p]
    library.aio_return.restype = ctypes.c_ssize_t
    return library


class Aio:
    """Room for `depth` reads at once. Each must have ended before this object goes."""

    def __init__(self, threads: int, depth: int) -> None:
        self._threads, self._turn = threads, 0
        self._memory = Mapping(depth * _REQUEST.size)  # unlike Python's memory, it outlasts the interpreter
        self._free = [self._memory.address + index * _REQUEST.size for index in range(depth)]
        self._descriptors: dict[tuple[File, int], int] = {}
        self._queues: dict[tuple[File, int], list[int]] = {}  # the requests on each descriptor, in order

    def start(self, stored: Any, start: int, nbytes: int, address: int) -> Read | None:
        """`None` if it cannot be done this way: only a `Stored` can, whose bytes are as the file has them."""
        if not (getattr(stored, "verbatim", None) and _library()):
            return None
        _processes.add(getpid())
        if len(_processes) > 1:  # glibc would leave the read to a thread that only the parent has
            return None
        self._turn += 1
        file, key, offset, _ = stored.verbatim
        lane, verifications = (file, self._turn % self._threads), file.verifications
        try:
            if lane not in self._descriptors:
                descriptor = file.opened(key, offset)
                duplicate = os.dup(descriptor.number)
                if is_among_the_last(duplicate):
                    os.close(duplicate)
                    return None
                self._descriptors[lane] = duplicate
        except OSError:
            return None
        request, offset = self._free.pop(), offset + start
        self._queues.setdefault(lane, []).append(request)
        _REQUEST.pack_into(
            bytes_at(request, _REQUEST.size), 0, self._descriptors[lane], address, nbytes, _SIGEV_NONE, offset
        )
        if _library().aio_read(request):
            self._end(request, lane)
            return None
        return Read(self, request, lane, stored, start, bytes_at(address, nbytes), verifications)

    def abandon(self) -> None:
        """In a forked child, where the parent's reads never end. This object is of no use afterwards."""
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _end(self, request: int, lane: tuple[File, int]) -> None:
        self._free.append(request)
        self._queues[lane].remove(request)
        if not self._queues[lane]:
            del self._queues[lane]
            os.close(self._descriptors.pop(lane))


class Read:
    """The part of a `Future` that the read ring uses."""

    def __init__(
        self,
        aio: Aio,
        request: int,
        lane: tuple[File, int],
        stored: Stored,
        start: int,
        target: memoryview,
        verifications: int,
    ) -> None:
        self._aio, self._request, self._lane = aio, request, lane
        self._stored, self._start, self._target = stored, start, target
        self._verifications = verifications  # the file's, before the read began
        self._count: int | None = None

    def cancel(self) -> bool:
        """If it has begun, wait for it. Also if others are queued behind it: glibc would never start those."""
        if self._count is None and self._request == self._aio._queues[self._lane][-1]:
            _library().aio_cancel(self._aio._descriptors[self._lane], self._request)
        self._wait()
        return True

    def _wait(self) -> None:
        if self._count is None:
            library, requests = _library(), ctypes.c_void_p(self._request)
            while library.aio_error(self._request) == errno.EINPROGRESS:
                library.aio_suspend(ctypes.byref(requests), 1, None)
            self._count = library.aio_return(self._request)
            self._aio._end(self._request, self._lane)

    def result(self) -> None:
        self._wait()
        file, key, offset, _ = self._stored.extents[0]
        if self._count == len(self._target) and self._verifications == file.verifications:
            file.admit(key, offset + self._start, self._target, self._verifications)
        else:
            self._stored.read(self._start, self._target)
