"""Functions that torch's C++ can call, written as machine code at run time. They hold no policy.

A ctypes callback does not serve. It crashes when a tensor is freed while an exception unwinds, it swallows
Ctrl-C, it cannot throw `torch.OutOfMemoryError`, and it goes on entering Python after Python has ended.

Nothing made here is ever freed, because torch may call it until the process is gone.
"""

from __future__ import annotations

import atexit
import ctypes
import mmap
import os
import platform
import sys
from collections.abc import Callable
from typing import TypeVar

from aimdo.allocator import cxx, x86_64
from aimdo.allocator.elf import protect
from aimdo.backends.dynamo import never_compiled
from aimdo.errors import DriverError

T = TypeVar("T")

_THROW = 1 << 63


def check_platform() -> None:
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise DriverError(
            f"aimdo attaches to torch's allocator on x86-64 Linux only, and this is {platform.machine()} "
            f"{sys.platform}. Pass allocator='off', and a `headroom` that covers the activations."
        )


def forever(thing: T) -> T:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def _address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(forever(memory)))


def _load(code: bytes) -> int:
    """The page is first writable and then executable, never both."""
    page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    page.write(code)
    address = _address_of(page)
    protect(address, mmap.PROT_READ | mmap.PROT_EXEC)
    return address


def throwing(message: str) -> int:
    """What a gate's callback returns, to have `torch.OutOfMemoryError` raised from the C++ call."""
    return cxx.new_error(message) | _THROW


class Gate:
    """A C function, at `address`, that calls a Python function and returns the integer that it returns.

    `signature` has a letter for each of up to three arguments: "i" for an int, "K" for a pointer or a size.

    An exception that escapes from the callback, such as Ctrl-C, cannot pass through C++. The callback is
    called again, so it must undo what it began; an exception of that type is then raised in the caller's
    Python code. If every attempt fails, at exit and in a forked child, the call goes to `fallback`.
    """

    def __init__(self, callback: Callable[..., int], signature: str, fallback: int | None = None) -> None:
        self._is_open = forever(ctypes.c_bool(True))
        code = x86_64.gate(
            is_open=ctypes.addressof(self._is_open),
            callback=id(forever(never_compiled(callback))),
            signature=ctypes.addressof(forever(ctypes.create_string_buffer(signature.encode()))),
            fallback=fallback or _load(x86_64.nothing()),
            python=lambda name: cxx.address_of(ctypes.pythonapi, name),
            throw=forever(cxx.OutOfMemory()).throw,
        )
        self.address = _load(code)
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self.close)

    def close(self) -> None:
        self._is_open.value = False


class Recorder:
    """A C function, at `address`, that only notes its first argument in `slots`, from any thread.

    The one reader takes the slots in order and zeroes each. It must not fall `capacity` behind.
    """

    def __init__(self, capacity: int = 1 << 20) -> None:
        memory = mmap.mmap(-1, 8 * (capacity + 1), flags=mmap.MAP_PRIVATE)
        start = _address_of(memory)
        self.capacity = capacity
        self.slots = memoryview(memory).cast("Q")
        self.address = _load(x86_64.recorder(counter=start + 8 * capacity, slots=start, capacity=capacity))


def plain_allocator(malloc: int) -> int:
    """A C function that allocates with a `cudaMalloc`, and without Python."""
    return _load(x86_64.plain_allocator(malloc=malloc, fail=cxx.throw_bad_alloc()))
