"""Find the import slots and the data of a library in its file: ELF with pyelftools, and PE with pefile.

A slot is where the loader writes the address of an imported function. Everything is given as offsets from the
library's load address. Each parser is imported at its first use, and is installed only on its own platform.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from aimdo.backends.platforms.interrupts import raise_if_from_handler
from aimdo.errors import DriverError

# The relocations that store a symbol's address, on each machine: a plain pointer, GLOB_DAT and JUMP_SLOT.
_SLOT_TYPES = {"EM_X86_64": (1, 6, 7), "EM_AARCH64": (257, 1025, 1026)}
_ELF_WRITABLE = 2


def elf_slots(path: str, symbol: str) -> list[int]:
    """Return the slots of `symbol`. A name has no version here, so "hipMalloc" finds `hipMalloc@hip_4.2`."""
    with _elf(path) as file:
        dynamic = next(file.iter_segments("PT_DYNAMIC"), None)  # unlike sections, it is never stripped
        if dynamic is None:
            raise ValueError("it has no dynamic symbols")
        tables, slots = dynamic.get_relocation_tables(), []
        for entry in chain.from_iterable(tables[kind].iter_relocations() for kind in tables if kind != "RELR"):
            stores_address = entry["r_info_type"] in _SLOT_TYPES[file["e_machine"]] and not entry["r_addend"]
            if stores_address and dynamic.get_symbol(entry["r_info_sym"]).name == symbol:
                if not list(file.address_offsets(entry["r_offset"], 8)):
                    raise ValueError(f"the slot at {entry['r_offset']:#x} is outside the library")
                slots.append(entry["r_offset"])
        return slots


def pe_slots(path: str, symbol: str) -> dict[int, str]:
    """Map each slot of `symbol` to the DLL that provides it. Delay-loaded imports count; ordinals do not."""
    with _pe(path) as file:
        from pefile import DIRECTORY_ENTRY

        slots = {}
        for directory in "DIRECTORY_ENTRY_IMPORT", "DIRECTORY_ENTRY_DELAY_IMPORT":
            file.parse_data_directories([DIRECTORY_ENTRY[f"IMAGE_{directory}"]])
            for dll in getattr(file, directory, ()):
                for entry in dll.imports:
                    if entry.name == symbol.encode() and not entry.import_by_ordinal:
                        slots[entry.address - file.OPTIONAL_HEADER.ImageBase] = dll.dll.decode("ascii")
        if slots and max(slots) + 8 > file.OPTIONAL_HEADER.SizeOfImage:
            raise ValueError(f"the slot at {max(slots):#x} is outside the library")
        return slots


def elf_data(path: str) -> list[tuple[int, int]]:
    """Return the offset and size of each writable segment, with the part that starts as zeros."""
    with _elf(path) as file:
        segments = file.iter_segments("PT_LOAD")
        return [(each["p_vaddr"], each["p_memsz"]) for each in segments if each["p_flags"] & _ELF_WRITABLE]


def pe_data(path: str) -> list[tuple[int, int]]:
    """Return the offset and size of each writable section, with the part that starts as zeros."""
    with _pe(path) as file:
        return [(each.VirtualAddress, each.Misc_VirtualSize) for each in file.sections if each.IMAGE_SCN_MEM_WRITE]


@contextmanager
def _elf(path: str) -> Iterator[Any]:
    with _parsing(path, "an ELF file", b"\x7fELF") as stream:
        from elftools.elf.elffile import ELFFile

        file = ELFFile(stream)
        if file.elfclass != 64 or not file.little_endian or file["e_machine"] not in _SLOT_TYPES:
            raise ValueError("it is not an ELF file for x86-64 or aarch64")
        yield file


@contextmanager
def _pe(path: str) -> Iterator[Any]:
    with _parsing(path, "a PE file", b"MZ") as stream:
        import pefile

        file = pefile.PE(data=stream.read(), fast_load=True)
        if file.PE_TYPE != pefile.OPTIONAL_HEADER_MAGIC_PE_PLUS:
            raise ValueError("it is not a 64-bit PE file")
        if any(each.PointerToRawData + each.SizeOfRawData > stream.tell() for each in file.sections):
            raise ValueError("it is truncated")  # pefile would only warn
        yield file


@contextmanager
def _parsing(path: str, kind: str, magic: bytes) -> Iterator[BinaryIO]:
    """Open the file. The parsers raise errors of many types, so each becomes a `DriverError` with the path."""
    try:
        if not Path(path).is_file():  # opening a pipe would block
            raise ValueError("there is no such file")
        with open(path, "rb") as stream:
            if not stream.peek().startswith(magic):
                raise ValueError(f"it is not {kind}")
            yield stream
    except Exception as error:
        raise_if_from_handler(error)
        # With a `StopIteration` as the cause, `contextmanager` would raise that in this error's place.
        raise DriverError(f"cannot read the imports of {path}: {str(error) or 'it is damaged'}") from None
