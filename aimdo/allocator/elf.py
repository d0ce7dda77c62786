"""Find the slots through which an ELF library calls a function.

This reads what the loader reads: the program headers, the dynamic segment, and the relocations that it lists.
"""

from __future__ import annotations

from itertools import takewhile

from aimdo.allocator.binary import MOST_SEGMENTS, Binary, Segment, opened

_HEADER = "<6s12xH12xQ16xH"  # magic, machine, where the program headers are, how many
_PROGRAM_HEADER, _PROGRAM_HEADER_BYTES = "<I4xQQ8xQ16x", 56  # kind, offset, address, size in the file
_RELOCATION = "<QIIq"  # slot, kind, symbol, addend
_SYMBOL_BYTES = 24
_PT_LOAD, _PT_DYNAMIC = 1, 2
_DT_PLTRELSZ, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ, _DT_JMPREL = 2, 5, 6, 7, 8, 23

# By machine, the relocations that store a symbol's address: a plain pointer, GLOB_DAT and JUMP_SLOT.
_SLOT_KINDS = {62: (1, 6, 7), 183: (257, 1025, 1026)}  # x86-64, aarch64


def slots(path: str, symbol: str) -> list[int]:
    """Where, from the library's load address, the loader writes the address of `symbol`.

    Versions are kept apart from names, so "hipMalloc" finds `hipMalloc@hip_4.2`.
    """
    wanted, found = symbol.encode(), []
    with opened(path) as file:
        magic, machine, headers, count = file.unpack(_HEADER, 0)
        if magic != b"\x7fELF\x02\x01" or machine not in _SLOT_KINDS:
            raise ValueError("it is not an ELF file for x86-64 or aarch64")
        tags = _read_segments(file, headers, count)
        symbols, names = file.offset_of(tags[_DT_SYMTAB]), file.offset_of(tags[_DT_STRTAB])
        for start, size in (_DT_RELA, _DT_RELASZ), (_DT_JMPREL, _DT_PLTRELSZ):
            if start not in tags or not (nbytes := tags.get(size)):
                continue
            for slot, kind, index, addend in file.table(_RELOCATION, file.offset_of(tags[start], nbytes), nbytes):
                if kind in _SLOT_KINDS[machine] and index and not addend:
                    (name,) = file.unpack("<I", symbols + index * _SYMBOL_BYTES)
                    if file.text(names + name, len(wanted) + 1) == wanted:
                        file.offset_of(slot, 8)  # the slot must be the library's own memory
                        found.append(slot)
    return found


def _read_segments(file: Binary, headers: int, count: int) -> dict[int, int]:
    """Return the tags of the dynamic segment."""
    if count > MOST_SEGMENTS:
        raise ValueError(f"it claims {count} segments")
    dynamic = 0, 0
    for kind, offset, address, size in file.table(_PROGRAM_HEADER, headers, count * _PROGRAM_HEADER_BYTES):
        if kind == _PT_LOAD:
            file.segments.append(Segment(address, size, offset))
        elif kind == _PT_DYNAMIC:
            dynamic = offset, size
    entries = takewhile(lambda entry: entry[0], file.table("<QQ", *dynamic))
    tags = {tag: value for tag, value in entries if tag <= _DT_JMPREL}
    if _DT_SYMTAB not in tags or _DT_STRTAB not in tags:
        raise ValueError("it has no dynamic symbols")
    return tags
