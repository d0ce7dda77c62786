"""POSIX asynchronous reads, which glibc runs on threads of its own, one for each descriptor.

A request is the address of `REQUEST_BYTES` of memory. It must stay valid until `collect` has returned.
"""

import ctypes
import errno
import functools
import os
import platform
import struct
import sys
from typing import Any

from aimdo.backends.platforms.base import bytes_at

_AIOCB = struct.Struct("=i12xQQ12xi80xq32x")  # on 64-bit machines: descriptor, buffer, size, notification, offset
_SIGEV_NONE = 1
REQUEST_BYTES = _AIOCB.size

_processes: set[int] = set()  # those that have used glibc's threads: this one, and any that it was forked from


@functools.cache
def library() -> Any:
    """Return the library, or `None` unless this is 64-bit Linux with glibc."""
    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc" or sys.maxsize < 1 << 32:
        return None
    try:
        rt = ctypes.CDLL("librt.so.1")
    except OSError:
        return None
    rt.aio_read.argtypes = rt.aio_error.argtypes = rt.aio_return.argtypes = [ctypes.c_void_p]
    rt.aio_suspend.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
    rt.aio_cancel.argtypes = [ctypes.c_int, ctypes.c_void_p]
    rt.aio_return.restype = ctypes.c_ssize_t
    return rt


def claim() -> bool:
    """Claim glibc's threads for this process. A child cannot if its parent did: its reads would never run."""
    _processes.add(os.getpid())
    return bool(library()) and len(_processes) == 1


def submit(request: int, descriptor: int, offset: int, address: int, nbytes: int) -> bool:
    """Queue a read to `address`, and return whether it was accepted."""
    _AIOCB.pack_into(bytes_at(request, REQUEST_BYTES), 0, descriptor, address, nbytes, _SIGEV_NONE, offset)
    return not library().aio_read(request)


def cancel(request: int, descriptor: int) -> None:
    library().aio_cancel(descriptor, request)


def collect(request: int) -> int:
    """Wait for a read, and return its count of bytes, or -1 if it failed or was cancelled."""
    while library().aio_error(request) == errno.EINPROGRESS:
        library().aio_suspend(ctypes.byref(ctypes.c_void_p(request)), 1, None)
    return int(library().aio_return(request))
