"""A stand-in for dxgi.dll: COM objects in C's memory, with only the methods that aimdo may call.

    fake = FakeDxgi(luid, budget=8 * GiB).install(monkeypatch)

`budget` and `usage` are numbers or functions, and may be changed at any time.
"""

import ctypes
import struct
from collections import Counter
from ctypes import CFUNCTYPE, c_int32, c_uint32, c_void_p
from types import SimpleNamespace

from aimdo.backends.platforms import dxgi

LUID = bytes.fromhex("7a00f20000000080")
NO_INTERFACE, NOT_FOUND, DEVICE_REMOVED = 0x80004002, 0x887A0002, 0x887A0005
FACTORY4 = struct.pack("<IHH8B", 0x1BC6EA02, 0xEF36, 0x464F, 0xBF, 0x0C, 0x21, 0xCA, 0x39, 0xE5, 0x16, 0x8A)
ADAPTER3 = struct.pack("<IHH8B", 0x645967A4, 0x1392, 0x4310, 0xA7, 0x98, 0x80, 0x53, 0xCE, 0x3E, 0x93, 0xFD)

_forever = []  # an adapter may be collected long after its test


class Luid(ctypes.Structure):
    _fields_ = (("low", c_uint32), ("high", c_int32))


class FakeDxgi:
    def __init__(self, luid=LUID, budget=8 << 30, usage=0):
        self.luid, self.budget, self.usage = luid, budget, usage
        self.failures = {}  # an HRESULT by the name of a call
        self.references = Counter()
        self.library = SimpleNamespace(CreateDXGIFactory1=CFUNCTYPE(c_uint32, c_void_p, c_void_p)(self._create))
        self._objects = {
            "factory": self._object("factory", 26, self._by_luid, Luid, c_void_p, c_void_p),
            "adapter": self._object("adapter", 14, self._query, c_uint32, c_int32, c_void_p),
        }
        _forever.append(self)

    def install(self, monkeypatch):
        monkeypatch.setattr(dxgi, "load_library", lambda: self.library)
        return self

    def leaks(self):
        return {name: count for name, count in self.references.items() if count}

    def _object(self, name, place, method, *arguments):
        def release(this):
            self.references[name] -= 1
            return self.references[name]

        methods = {
            2: CFUNCTYPE(c_uint32, c_void_p)(release),
            place: CFUNCTYPE(c_uint32, c_void_p, *arguments)(method),
        }
        table = (c_void_p * 28)(*(ctypes.cast(methods.get(index), c_void_p) for index in range(28)))
        _forever.append(methods)
        return ctypes.pointer(table)

    def _give(self, name, interface, asked, out):
        if ctypes.string_at(asked, 16) != interface:
            return NO_INTERFACE
        self.references[name] += 1
        c_void_p.from_address(out).value = ctypes.addressof(self._objects[name])
        return 0

    def _create(self, interface, out):
        return self.failures.get("CreateDXGIFactory1") or self._give("factory", FACTORY4, interface, out)

    def _by_luid(self, this, luid, interface, out):
        if this != ctypes.addressof(self._objects["factory"]) or bytes(luid) != self.luid:
            return NOT_FOUND
        return self.failures.get("EnumAdapterByLuid") or self._give("adapter", ADAPTER3, interface, out)

    def _query(self, this, node, segment, out):
        if this != ctypes.addressof(self._objects["adapter"]) or node or segment or not self.references["adapter"]:
            return NOT_FOUND
        figures = (figure() if callable(figure) else figure for figure in (self.budget, self.usage))
        ctypes.memmove(out, struct.pack("<4Q", *figures, 1, 2), 32)
        return self.failures.get("QueryVideoMemoryInfo", 0)
