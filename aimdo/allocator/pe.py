"""Find the slots through which a PE library calls a function, and the DLL that it takes the function from.

For each DLL, a descriptor points at two lists in step: the names of the functions, and their slots. Functions
that are loaded at their first call ("delay-load") have descriptors of their own, in another layout.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from aimdo.allocator.binary import MOST_SEGMENTS, Binary, Segment, opened

_HEADER = "<4s2xH12xH2xH106xI"  # signature, sections, size of the optional header, its magic, directories
_OPTIONAL_HEADER, _DIRECTORIES = 24, 136  # offsets from the signature
_SECTION, _SECTION_BYTES = "<12xIII16x", 40  # address, size in the file, offset
_PE32_PLUS = 0x20B
_IMPORTS, _DELAYED_IMPORTS = 1, 13  # indices of directories
_BY_ORDINAL = 1 << 63
_HINT_BYTES = 2  # before each name
_LONGEST_DLL_NAME = 260
_MOST_ENTRIES = 1 << 16  # descriptors can share a list, so the file's size does not bound the work


class Import(NamedTuple):
    dll: str
    slot: int  # from the library's load address


class _Descriptor(NamedTuple):
    dll: int
    names: int
    slots: int


def imports(path: str, symbol: str) -> list[Import]:
    """Where the loader writes the address of `symbol`. An import by ordinal has no name, and is not found."""
    wanted, found = symbol.encode(), []
    with opened(path) as file:
        entries = count(1)
        for descriptor in _descriptors(file, _read_sections(file)):
            for step in count(0, 8):
                if next(entries) > _MOST_ENTRIES:
                    raise ValueError(f"it claims more than {_MOST_ENTRIES} imports")
                (name,) = file.unpack("<Q", file.offset_of(descriptor.names + step, 8))
                if not name:
                    break
                if name < _BY_ORDINAL and file.text(file.offset_of(name + _HINT_BYTES), len(wanted) + 1) == wanted:
                    file.offset_of(descriptor.slots + step, 8)  # the slot must be the library's own memory
                    dll = file.text(file.offset_of(descriptor.dll), _LONGEST_DLL_NAME).decode("ascii")
                    found.append(Import(dll, descriptor.slots + step))
    return found


def _read_sections(file: Binary) -> dict[int, int]:
    """Return the addresses of the directories of imports that the file has."""
    magic, header = file.unpack("<2s58xI", 0)
    if magic != b"MZ":
        raise ValueError("it is not a PE file")
    signature, sections, optional_bytes, kind, directories = file.unpack(_HEADER, header)
    if signature != b"PE\0\0" or kind != _PE32_PLUS:
        raise ValueError("it is not a 64-bit PE file")
    if sections > MOST_SEGMENTS:
        raise ValueError(f"it claims {sections} sections")
    rows = file.table(_SECTION, header + _OPTIONAL_HEADER + optional_bytes, sections * _SECTION_BYTES)
    file.segments += map(Segment._make, rows)
    present = [index for index in (_IMPORTS, _DELAYED_IMPORTS) if index < directories]
    return {index: file.unpack("<I", header + _DIRECTORIES + 8 * index)[0] for index in present}


def _descriptors(file: Binary, directories: dict[int, int]) -> Iterator[_Descriptor]:
    if start := directories.get(_IMPORTS):
        for address in count(start, 20):
            names, dll, slots = file.unpack("<I8xII", file.offset_of(address, 20))
            if not dll:
                break
            yield _Descriptor(dll, names or slots, slots)  # in the file, the slots hold the names too
    if start := directories.get(_DELAYED_IMPORTS):
        for address in count(start, 32):
            dll, slots, names = file.unpack("<4xI4xII", file.offset_of(address, 32))
            if not dll:
                break
            yield _Descriptor(dll, names, slots)
