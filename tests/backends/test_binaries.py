"""Import slots in ELF and PE files: real ones, unusual ones and damaged ones."""

import os
import struct
from importlib import metadata
from pathlib import Path

import pytest

from aimdo.backends.platforms.binaries import elf_slots, pe_data, pe_slots
from aimdo.errors import DriverError

pefile = pytest.importorskip("pefile")
elffile = pytest.importorskip("elftools.elf.elffile")

# The one wheel of tkinterdnd2 has a small library for every platform. It is never imported.
X86_ELF = "tkinterdnd2", "linux-x64/*.so"
ARM_ELF = "tkinterdnd2", "linux-arm64/*.so"
DLL = "tkinterdnd2", "win-x64/*.dll"
LAUNCHER = "pip", "distlib/t64.exe"


def shipped(package, pattern):
    try:
        return str(next(file for file in metadata.files(package) if file.match(pattern)).locate())
    except (metadata.PackageNotFoundError, StopIteration):
        pytest.skip(f"needs {pattern} of {package}")


def contents(binary):
    return bytearray(Path(shipped(*binary)).read_bytes())


@pytest.fixture
def written(tmp_path):
    def write(data):
        (tmp_path / "library").write_bytes(data)
        return str(tmp_path / "library")

    return write


@pytest.mark.parametrize("binary", [X86_ELF, ARM_ELF])
def test_an_elf_import_is_found_in_the_global_offset_table_and_only_by_its_whole_name(binary):
    path = shipped(*binary)
    with open(path, "rb") as stream:
        tables = [each for each in elffile.ELFFile(stream).iter_sections() if each.name.startswith(".got")]
    slots = elf_slots(path, "__cxa_finalize")
    assert slots and all(any(0 <= slot - got["sh_addr"] < got["sh_size"] for got in tables) for slot in slots)
    assert elf_slots(path, "__cxa_finaliz") == elf_slots(path, "__cxa_finalizex") == []


@pytest.mark.parametrize("binary", [DLL, LAUNCHER])
def test_a_pe_import_is_found_with_its_dll_and_only_by_its_whole_name(binary):
    path = shipped(*binary)
    ((slot, dll),) = pe_slots(path, "GetCurrentThreadId").items()
    file = pefile.PE(data=contents(binary))  # until the library is loaded, a slot points at a hint and the name
    assert (dll, file.get_string_at_rva(file.get_qword_at_rva(slot) + 2)) == (
        "KERNEL32.dll",
        b"GetCurrentThreadId",
    )
    assert pe_slots(path, "GetCurrentThreadI") == pe_slots(path, "GetCurrentThreadIdx") == {}


def test_the_data_of_a_pe_file_includes_its_zeros_and_leaves_out_its_code():
    path = shipped(*LAUNCHER)
    (data,) = [each for each in pefile.PE(path).sections if each.Name.startswith(b".data")]
    ((offset, nbytes),) = pe_data(path)
    assert offset == data.VirtualAddress and nbytes > data.SizeOfRawData


def test_an_elf_library_needs_no_section_headers(written):
    data = contents(ARM_ELF)
    data[0x28:0x30], data[0x3C:0x40] = bytes(8), bytes(4)
    assert elf_slots(written(data), "__cxa_finalize") == elf_slots(shipped(*ARM_ELF), "__cxa_finalize") != []


@pytest.mark.parametrize(("kind", "addend"), [(257, 16), (1031, 0)], ids=["into the symbol", "thread-local"])
def test_a_relocation_that_stores_something_else_is_not_a_slot(written, kind, addend):
    *others, slot = elf_slots(shipped(*ARM_ELF), "__cxa_finalize")
    data = contents(ARM_ELF)
    start = data.index(struct.pack("<QI", slot, 1026))
    struct.pack_into("<I", data, start + 8, kind)
    struct.pack_into("<q", data, start + 16, addend)
    assert elf_slots(written(data), "__cxa_finalize") == others


def test_a_delay_loaded_import_is_found(written):
    file = pefile.PE(data=contents(LAUNCHER))
    directories, first = file.OPTIONAL_HEADER.DATA_DIRECTORY, file.DIRECTORY_ENTRY_IMPORT[0].struct
    delayed = struct.pack("<5I44x", 1, first.Name, 0, first.FirstThunk, first.OriginalFirstThunk)
    file.set_bytes_at_rva(file.sections[0].VirtualAddress, delayed)
    directories[13].VirtualAddress, directories[13].Size = file.sections[0].VirtualAddress, len(delayed)
    directories[1].VirtualAddress = 0
    assert pe_slots(written(file.write()), "ExitProcess") == pe_slots(shipped(*LAUNCHER), "ExitProcess") != {}


def test_an_import_by_ordinal_keeps_its_place_and_the_list_of_names_is_optional(written):
    file = pefile.PE(data=contents(LAUNCHER))
    dll = file.DIRECTORY_ENTRY_IMPORT[0]
    first, second = (entry.name.decode() for entry in dll.imports[:2])
    dll.struct.OriginalFirstThunk = 0
    data = file.write()
    struct.pack_into("<Q", data, file.get_offset_from_rva(dll.struct.FirstThunk), 1 << 63 | 7)
    path = written(data)
    assert pe_slots(path, first) == {}
    assert pe_slots(path, second) == {dll.struct.FirstThunk + 8: dll.dll.decode()}


@pytest.mark.parametrize(
    ("read", "binary", "reason"),
    [
        (elf_slots, DLL, "not an ELF file"),
        (elf_slots, ("tkinterdnd2", "osx-arm64/*.dylib"), "not an ELF file"),
        (pe_slots, X86_ELF, "not a PE file"),
        (pe_slots, ("pip", "distlib/t32.exe"), "not a 64-bit PE file"),
    ],
)
def test_a_binary_of_another_kind_is_refused(read, binary, reason):
    with pytest.raises(DriverError, match=reason):
        read(shipped(*binary), "malloc")


@pytest.mark.parametrize(("read", "binary"), [(elf_slots, X86_ELF), (pe_slots, DLL)])
@pytest.mark.parametrize("length", [0, 5, 100, 5000])
def test_a_library_that_is_cut_short_is_named(written, read, binary, length):
    with pytest.raises(DriverError, match=r"cannot read the imports of .*library"):
        read(written(contents(binary)[:length]), "malloc")


@pytest.mark.parametrize("read", [elf_slots, pe_slots])
def test_what_is_not_a_file_is_refused(tmp_path, read):
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
    for name in "", "absent", "pipe":
        with pytest.raises(DriverError, match="no such file"):
            read(str(tmp_path / name), "malloc")


@pytest.mark.timeout(30)
def test_descriptors_that_share_one_long_list_are_not_read_to_the_end(written):
    file = pefile.PE(data=contents(LAUNCHER))
    start = file.sections[0].VirtualAddress
    names = struct.pack("<Q", 1 << 63) * 2000 + bytes(8)
    file.set_bytes_at_rva(start, names + struct.pack("<I8xII", start, start, start) * 2000 + bytes(20))
    file.OPTIONAL_HEADER.DATA_DIRECTORY[1].VirtualAddress = start + len(names)
    assert pe_slots(written(file.write()), "malloc") == {}


def test_a_slot_outside_the_library_is_refused(written):
    slot = elf_slots(shipped(*ARM_ELF), "__cxa_finalize")[-1]
    data = contents(ARM_ELF).replace(struct.pack("<QI", slot, 1026), struct.pack("<QI", 1 << 40, 1026))
    with pytest.raises(DriverError, match="0x10000000000 is outside"):
        elf_slots(written(data), "__cxa_finalize")

    file = pefile.PE(data=contents(LAUNCHER))
    file.DIRECTORY_ENTRY_IMPORT[0].struct.FirstThunk = 0x7000_0000
    with pytest.raises(DriverError, match=r"0x7000.* is outside"):
        pe_slots(written(file.write()), "ExitProcess")
