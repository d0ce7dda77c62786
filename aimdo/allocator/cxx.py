"""Just enough of the C++ ABI to build the exception that torch turns into `torch.OutOfMemoryError`.

torch gives a pluggable allocator no way to fail: from a null pointer it makes a tensor at address 0.
This is the Itanium ABI with libstdc++, as on Linux. Microsoft's ABI has nothing in common with it.
"""

import ctypes
import os
from typing import ClassVar

from aimdo.allocator.assembler import Throw
from aimdo.allocator.imports import address_of

_ERROR_CONSTRUCTOR = "_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_ERROR_BYTES = 1024  # several times the size of a c10::Error
_VTABLE_HEADER = 16


class _SourceLocation(ctypes.Structure):
    _fields_: ClassVar = [("function", ctypes.c_char_p), ("file", ctypes.c_char_p), ("line", ctypes.c_uint32)]


def torch_library(name: str) -> str:
    import torch

    return os.path.join(os.path.dirname(torch.__file__), "lib", name)


def _c10() -> ctypes.CDLL:
    """Open libc10. It also finds the symbols of the C++ runtime, in the copy that torch uses."""
    return ctypes.CDLL(torch_library("libc10.so"))


def is_known() -> bool:
    """Return whether torch has the symbols used here. A build with another C++ library does not."""
    try:
        OutOfMemory()
        return hasattr(_c10(), _ERROR_CONSTRUCTOR)
    except (OSError, AttributeError):
        return False


class OutOfMemory:
    """The type `c10::OutOfMemoryError`. libc10 does not export it, but libstdc++ matches types by name."""

    def __init__(self) -> None:
        c10 = _c10()
        self._name = ctypes.create_string_buffer(b"N3c1016OutOfMemoryErrorE")
        self._type = (ctypes.c_uint64 * 3)(
            address_of(c10, "_ZTVN10__cxxabiv120__si_class_type_infoE") + _VTABLE_HEADER,
            ctypes.addressof(self._name),
            address_of(c10, "_ZTIN3c105ErrorE"),  # its base class
        )
        destructor = ctypes.c_uint64.from_address(address_of(c10, "_ZTVN3c105ErrorE") + _VTABLE_HEADER).value
        self.throw = Throw(address_of(c10, "__cxa_throw"), ctypes.addressof(self._type), destructor)


def new_error(message: str) -> int:
    """Build a `c10::Error` that is ready to be thrown, and return its address."""
    c10, text = _c10(), message.encode()
    allocate, duplicate = c10["__cxa_allocate_exception"], c10["strdup"]
    allocate.restype = duplicate.restype = ctypes.c_void_p
    error: int = allocate(ctypes.c_size_t(_ERROR_BYTES))
    string = (ctypes.c_uint64 * 4)(duplicate(text), len(text), len(text), 0)  # std::string; the error takes it
    c10[_ERROR_CONSTRUCTOR](ctypes.c_void_p(error), _SourceLocation(b"allocate", b"aimdo", 0), string)
    return error


def throw_bad_alloc() -> int:
    return address_of(_c10(), "_ZSt17__throw_bad_allocv")
