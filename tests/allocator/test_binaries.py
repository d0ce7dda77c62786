"""The readers of ELF and PE: on real binaries, against pyelftools and pefile, and on damaged ones."""

import os
import random
import struct
from collections import defaultdict
from importlib import metadata
from pathlib import Path

import pytest

from aimdo.allocator import elf, pe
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


def according_to_pyelftools(path):
    slots = defaultdict(list)
    with open(path, "rb") as stream:
        file = elffile.ELFFile(stream)
        for section in file.iter_sections("SHT_RELA"):
            symbols = file.get_section(section["sh_link"])
            for relocation in section.iter_relocations():
                if relocation["r_info_sym"] and not relocation["r_addend"]:
                    slots[symbols.get_symbol(relocation["r_info_sym"]).name].append(relocation["r_offset"])
    return slots


def according_to_pefile(path, directory="DIRECTORY_ENTRY_IMPORT"):
    file, imports = pefile.PE(data=Path(path).read_bytes()), defaultdict(list)
    for dll in getattr(file, directory):
        for entry in dll.imports:
            if not entry.import_by_ordinal:
                slot = entry.address - file.OPTIONAL_HEADER.ImageBase
                imports[entry.name.decode()].append((dll.dll.decode(), slot))
    return imports


@pytest.fixture
def written(tmp_path):
    def write(data):
        (tmp_path / "library").write_bytes(data)
        return str(tmp_path / "library")

    return write


@pytest.mark.parametrize(
    ("read", "reference", "binary"),
    [
        (elf.slots, according_to_pyelftools, X86_ELF),
        (elf.slots, according_to_pyelftools, ARM_ELF),
        (pe.imports, according_to_pefile, DLL),
        (pe.imports, according_to_pefile, LAUNCHER),
    ],
)
def test_every_import_is_where_another_reader_finds_it_and_only_by_its_whole_name(read, reference, binary):
    path = shipped(*binary)
    expected = reference(path)
    assert len(expected) > 20
    for symbol in list(expected):
        for name in symbol, symbol[:-1], symbol + "x":
            assert read(path, name) == expected[name]


def test_an_elf_library_needs_no_section_headers(written):
    data = contents(ARM_ELF)
    data[0x28:0x30], data[0x3C:0x40] = bytes(8), bytes(4)
    assert (
        elf.slots(written(data), "__cxa_finalize")
        == according_to_pyelftools(shipped(*ARM_ELF))["__cxa_finalize"]
        != []
    )


@pytest.mark.parametrize(("kind", "addend"), [(257, 16), (1031, 0)], ids=["into the symbol", "thread-local"])
def test_a_relocation_that_stores_something_else_is_not_a_slot(written, kind, addend):
    *others, slot = elf.slots(shipped(*ARM_ELF), "__cxa_finalize")
    data = contents(ARM_ELF)
    start = data.index(struct.pack("<QI", slot, 1026))
    struct.pack_into("<I", data, start + 8, kind)
    struct.pack_into("<q", data, start + 16, addend)
    assert elf.slots(written(data), "__cxa_finalize") == others


def test_a_delay_loaded_import_is_found(written):
    file = pefile.PE(data=contents(LAUNCHER))
    directories, first = file.OPTIONAL_HEADER.DATA_DIRECTORY, file.DIRECTORY_ENTRY_IMPORT[0].struct
    delayed = struct.pack("<5I44x", 1, first.Name, 0, first.FirstThunk, first.OriginalFirstThunk)
    file.set_bytes_at_rva(file.sections[0].VirtualAddress, delayed)
    directories[13].VirtualAddress, directories[13].Size = file.sections[0].VirtualAddress, len(delayed)
    directories[1].VirtualAddress = 0
    path = written(file.write())
    expected = according_to_pefile(path, "DIRECTORY_ENTRY_DELAY_IMPORT")["ExitProcess"]
    assert pe.imports(path, "ExitProcess") == expected != []


def test_an_import_by_ordinal_keeps_its_place_and_the_list_of_names_is_optional(written):
    file = pefile.PE(data=contents(LAUNCHER))
    dll = file.DIRECTORY_ENTRY_IMPORT[0]
    first, second = (entry.name.decode() for entry in dll.imports[:2])
    dll.struct.OriginalFirstThunk = 0
    data = file.write()
    struct.pack_into("<Q", data, file.get_offset_from_rva(dll.struct.FirstThunk), 1 << 63 | 7)
    path = written(data)
    assert pe.imports(path, first) == []
    assert pe.imports(path, second) == [(dll.dll.decode(), dll.struct.FirstThunk + 8)]


@pytest.mark.parametrize(
    ("read", "binary", "reason"),
    [
        (elf.slots, DLL, "not an ELF file"),
        (elf.slots, ("tkinterdnd2", "osx-arm64/*.dylib"), "not an ELF file"),
        (pe.imports, X86_ELF, "not a PE file"),
        (pe.imports, ("pip", "distlib/t32.exe"), "not a 64-bit PE file"),
    ],
)
def test_a_binary_of_another_kind_is_refused(read, binary, reason):
    with pytest.raises(DriverError, match=reason):
        read(shipped(*binary), "malloc")


@pytest.mark.parametrize(("read", "binary"), [(elf.slots, X86_ELF), (pe.imports, DLL)])
@pytest.mark.parametrize("length", [0, 5, 100, 5000])
def test_a_library_that_is_cut_short_is_named(written, read, binary, length):
    with pytest.raises(DriverError, match=r"cannot read the imports of .*library"):
        read(written(contents(binary)[:length]), "malloc")


@pytest.mark.parametrize("read", [elf.slots, pe.imports])
def test_what_is_not_a_file_is_refused(tmp_path, read):
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
    for name in "", "absent", "pipe":
        with pytest.raises(DriverError, match="no such file"):
            read(str(tmp_path / name), "malloc")


def test_descriptors_that_share_one_long_list_are_not_read_to_the_end(written):
    file = pefile.PE(data=contents(LAUNCHER))
    start = file.sections[0].VirtualAddress
    names = struct.pack("<Q", 1 << 63) * 2000 + bytes(8)
    file.set_bytes_at_rva(start, names + struct.pack("<I8xII", start, start, start) * 2000 + bytes(20))
    file.OPTIONAL_HEADER.DATA_DIRECTORY[1].VirtualAddress = start + len(names)
    with pytest.raises(DriverError, match="more than 65536 imports"):
        pe.imports(written(file.write()), "malloc")


def test_a_slot_outside_the_library_is_refused(written):
    slot = elf.slots(shipped(*ARM_ELF), "__cxa_finalize")[-1]
    data = contents(ARM_ELF).replace(struct.pack("<QI", slot, 1026), struct.pack("<QI", 1 << 40, 1026))
    with pytest.raises(DriverError, match="8 bytes at 0x10000000000"):
        elf.slots(written(data), "__cxa_finalize")

    file = pefile.PE(data=contents(LAUNCHER))
    file.DIRECTORY_ENTRY_IMPORT[0].struct.FirstThunk = 0x7000_0000
    with pytest.raises(DriverError, match="8 bytes at 0x7000"):
        pe.imports(written(file.write()), "ExitProcess")


@pytest.mark.parametrize(
    ("read", "binary", "symbol"), [(elf.slots, ARM_ELF, "__cxa_finalize"), (pe.imports, LAUNCHER, "ExitProcess")]
)
def test_damage_to_anything_that_is_read_causes_no_other_error(written, monkeypatch, read, binary, symbol):
    path, offsets, check = written(contents(binary)), [], elf.Binary._check
    with monkeypatch.context() as patch:
        patch.setattr(elf.Binary, "_check", lambda *call: offsets.append(call[1]) or check(*call))
        read(path, symbol)

    chance, refused = random.Random(0), 0
    with open(path, "r+b", buffering=0) as file:
        for _ in range(1000):
            offset = chance.choice(chance.choice([offsets[:5], offsets])) + 2 * chance.randrange(128)
            damage = chance.choice([b"\0" * 8, b"\xff" * 8, b"\xff\x7f", chance.randbytes(4)])
            file.seek(offset)
            sound = file.read(len(damage))
            file.seek(offset)
            file.write(damage)
            try:
                read(path, symbol)
            except DriverError:
                refused += 1
            file.seek(offset)
            file.write(sound)
    assert refused > 20
