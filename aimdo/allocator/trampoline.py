"""Functions that torch's C++ can call, written as machine code at run time. They hold no policy.

A ctypes callback will not do. It crashes when a tensor is freed while an exception unwinds, it swallows
Ctrl-C, it cannot throw `torch.OutOfMemoryError`, and it goes on entering Python after Python has ended.

Nothing made here is ever freed, because torch may call it until the process is gone.
"""

import atexit
import ctypes
import functools
from collections.abc import Callable
from typing import TypeVar

from aimdo.allocator import aarch64, cxx, x86_64
from aimdo.allocator.assembler import GateLinks, Routine, Variant
from aimdo.allocator.imports import address_of
from aimdo.backends import platforms
from aimdo.backends.dynamo import never_compiled
from aimdo.backends.platforms.base import at_fork, bytes_at
from aimdo.errors import DriverError

T = TypeVar("T")

_THROW = 1 << 63
_VARIANTS: dict[str, Variant] = {
    "x86_64 linux": x86_64.SYSTEM_V,
    "aarch64 linux": aarch64,
    "AMD64 win32": x86_64.WINDOWS,
}


def _variant() -> Variant:
    check_platform()
    return _VARIANTS[platforms.target()]


def check_platform() -> None:
    if (target := platforms.target()) not in _VARIANTS:
        raise DriverError(
            f"aimdo has a trampoline for x86-64 Linux, aarch64 Linux and x86-64 Windows, and this is {target}"
        )


def can_throw() -> bool:
    """Return whether C++ exceptions can be thrown here. `throwing` and `plain_allocator` need that."""
    return _VARIANTS.get(platforms.target()) in (x86_64.SYSTEM_V, aarch64) and cxx.is_known()


def keep_alive(thing: T) -> T:
    """Leak a reference, so that the object outlives the interpreter, and return the object."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def _load(routine: Routine) -> int:
    address = platforms.current().load_code(*routine)
    if _variant() is aarch64:
        _cache_flusher()(address, address + len(routine.code))
    return address


@functools.cache
def _cache_flusher() -> Callable[[int, int], None]:
    """Load the flusher. It needs no flush itself, because Linux flushes a page that first becomes executable."""
    address = platforms.current().load_code(*aarch64.cache_flusher())
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address)


def throwing(message: str) -> int:
    """Return the value with which a gate's callback makes the C++ call raise `torch.OutOfMemoryError`."""
    return cxx.new_error(message) | _THROW


class Gate:
    """A C function, at `address`, that calls a Python function and returns the integer that it returns.

    `signature` has a character for each of up to three arguments: "i" for an int, "K" for a pointer or a size.

    An exception that escapes from the callback, such as Ctrl-C, cannot pass through C++. The callback is
    called again, so it must undo what it began; an exception of that type is then raised in the caller's
    Python code. If every attempt fails, at exit and in a forked child, the call goes to `fallback`.
    """

    def __init__(self, callback: Callable[..., int], signature: str, fallback: int | None = None) -> None:
        self._is_open = keep_alive(ctypes.c_bool(True))
        links = GateLinks(
            is_open=ctypes.addressof(self._is_open),
            callback=id(keep_alive(never_compiled(callback))),
            signature=ctypes.addressof(keep_alive(ctypes.create_string_buffer(signature.encode()))),
            fallback=fallback or _load(_variant().nothing()),
            python=lambda name: address_of(ctypes.pythonapi, name),
            throw=keep_alive(cxx.OutOfMemory()).throw if can_throw() else None,
        )
        self.address = _load(_variant().gate(links))
        atexit.register(self.close)
        at_fork(after_in_child=self.close)

    def close(self) -> None:
        self._is_open.value = False


class Recorder:
    """A C function, at `address`, that only records its first argument in `slots`, from any thread.

    The one reader takes the slots in order and zeroes each. It must not fall `capacity` behind.
    """

    def __init__(self, capacity: int = 1 << 20) -> None:
        variant, nbytes = _variant(), 8 * (capacity + 1)
        start = platforms.current().allocate_small_pages(nbytes)
        self.capacity = capacity
        self.slots = bytes_at(start, nbytes).cast("Q")
        self.address = _load(variant.recorder(counter=start + 8 * capacity, slots=start, capacity=capacity))


def plain_allocator(malloc: int) -> int:
    """Return the address of a C function that allocates with a `cudaMalloc`, and never enters Python."""
    return _load(_variant().plain_allocator(malloc=malloc, fail=cxx.throw_bad_alloc()))
