"""Find, and overwrite, the slots through which a loaded ELF library calls a function."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from collections import namedtuple

from aimdo.errors import DriverError

_Section = namedtuple("_Section", "name kind flags address offset size link info alignment entry_size")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_RELOCATION = struct.Struct("<QIIq")  # slot, type, symbol, addend
_SYMBOL_BYTES = 24
_SHT_RELA = 4
_RTLD_DI_LINKMAP = 2


def slot_offsets(path: str, symbol: str) -> list[int]:
    """Where, from the library's load address, the loader writes the address of `symbol`."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
            if image[:6] != b"\x7fELF\x02\x01":
                raise ValueError("it is not a 64-bit little-endian ELF file")
            return _find_slots(image, symbol.encode() + b"\0")
    except (OSError, ValueError, IndexError, OverflowError, struct.error) as error:
        raise DriverError(f"cannot read the imports of {path}: {error}") from error


def _find_slots(image: mmap.mmap, name: bytes) -> list[int]:
    (table,), (count,) = struct.unpack_from("<Q", image, 0x28), struct.unpack_from("<H", image, 0x3C)
    sections = [_Section(*_SECTION.unpack_from(image, table + i * _SECTION.size)) for i in range(count)]
    slots = []
    for section in sections:
        if section.kind == _SHT_RELA:
            symbols = sections[section.link]
            names = sections[symbols.link].offset
            for slot, _, index, _ in _RELOCATION.iter_unpack(
                image[section.offset : section.offset + section.size]
            ):
                if index:
                    start = names + struct.unpack_from("<I", image, symbols.offset + index * _SYMBOL_BYTES)[0]
                    if image[start : start + len(name)] == name:
                        slots.append(slot)
    return slots


def redirect(path: str, symbol: str, target: int) -> None:
    """Make the calls of the loaded library at `path` to `symbol` go to `target`."""
    offsets = slot_offsets(path, symbol)
    if not offsets:
        raise DriverError(f"{path} has no import slot for {symbol}")
    library = ctypes.CDLL(path, os.RTLD_NOLOAD)
    link_map = ctypes.POINTER(ctypes.c_uint64)()  # its first field is the load address
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    for offset in offsets:
        write_slot(link_map[0] + offset, target)


def write_slot(slot: int, target: int) -> None:
    """The loader may have made the slot read-only. If so, it is again afterwards."""
    writable = _is_writable(slot)
    if not writable:
        protect(slot, mmap.PROT_READ | mmap.PROT_WRITE)
    ctypes.c_uint64.from_address(slot).value = target
    if not writable:
        protect(slot, mmap.PROT_READ)


def _is_writable(address: int) -> bool:
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions = line.split()[:2]
            start, stop = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < stop:
                return b"w" in permissions
    return False


def protect(address: int, protection: int) -> None:
    """Set the protection of the page that holds `address`."""
    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    if ctypes.CDLL(None, use_errno=True).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), protection):
        raise DriverError(f"mprotect failed: {os.strerror(ctypes.get_errno())}")
