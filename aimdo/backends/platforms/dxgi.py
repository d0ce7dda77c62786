"""How much of a GPU's memory Windows lets this process have.

On Windows an allocation that does not fit does not fail: it spills into the host's memory, and runs slowly. DXGI
tells where that begins. It is a COM library, so an object is a pointer to a pointer to a table of methods.
"""

from __future__ import annotations

import ctypes
import weakref
from ctypes import byref, c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from typing import Any
from uuid import UUID

from aimdo.errors import DriverError

_FACTORY4 = UUID("1bc6ea02-ef36-464f-bf0c-21ca39e5168a").bytes_le
_ADAPTER3 = UUID("645967a4-1392-4310-a798-8053ce3e93fd").bytes_le
_RELEASE, _ENUM_ADAPTER_BY_LUID, _QUERY_VIDEO_MEMORY_INFO = 2, 26, 14  # indices in the tables of methods
_LUID_BYTES = 8
_FIRST_NODE = _LOCAL_SEGMENT = 0
_SEARCH_SYSTEM32 = 0x800


class _MemoryInfo(ctypes.Structure):
    _fields_ = (("budget", c_uint64), ("usage", c_uint64), ("reservable", c_uint64), ("reserved", c_uint64))


def load_library() -> Any:
    """Load DXGI, or return `None` if this system does not have it."""
    load = getattr(ctypes, "WinDLL", None)
    try:
        return load and load("dxgi.dll", winmode=_SEARCH_SYSTEM32)
    except OSError:
        return None


def _method(this: c_void_p, index: int, *arguments: Any) -> Any:
    table = ctypes.cast(this, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]
    return ctypes.CFUNCTYPE(c_int32, c_void_p, *arguments)(table[index])


class Adapter:
    """One GPU. It holds one reference to an `IDXGIAdapter3`, until it is collected."""

    def __init__(self, this: c_void_p) -> None:
        weakref.finalize(self, _method(this, _RELEASE), this).atexit = False
        self._this = this
        self._query = _method(this, _QUERY_VIDEO_MEMORY_INFO, c_uint32, c_int32, c_void_p)

    @classmethod
    def find(cls, luid: bytes) -> Adapter | None:
        """Find a GPU by the LUID that CUDA or HIP gives. Return `None` if DXGI is absent or does not know it."""
        create = getattr(load_library(), "CreateDXGIFactory1", None)
        if create is None or len(luid) != _LUID_BYTES:
            return None
        create.restype, create.argtypes = c_int32, [c_char_p, c_void_p]
        factory, adapter = c_void_p(), c_void_p()
        if create(_FACTORY4, byref(factory)) < 0:
            return None
        try:
            # A LUID goes by value, and a structure of 8 bytes is passed as an integer is.
            by_luid = _method(factory, _ENUM_ADAPTER_BY_LUID, c_uint64, c_char_p, c_void_p)
            status = by_luid(factory, int.from_bytes(luid, "little"), _ADAPTER3, byref(adapter))
            return None if status < 0 else cls(adapter)
        finally:
            _method(factory, _RELEASE)(factory)

    def memory(self) -> tuple[int, int]:
        """Return this process's budget and usage of VRAM, in bytes. Other programs change the budget."""
        info = _MemoryInfo()
        status = self._query(self._this, _FIRST_NODE, _LOCAL_SEGMENT, byref(info))
        if status < 0:
            raise DriverError(f"QueryVideoMemoryInfo failed: HRESULT {status & 0xFFFFFFFF:#010x}")
        return info.budget, info.usage
