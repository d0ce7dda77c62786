"""Import slots of libraries that are really loaded."""

import ctypes
import shutil
import sys

import pytest

from aimdo.allocator import cxx, imports
from aimdo.allocator.trampoline import Gate
from aimdo.backends import platforms
from aimdo.backends.platforms import posix
from aimdo.errors import DriverError
from tests.allocator.compiler import build, needs_gcc

ON_WINDOWS = sys.platform == "win32"
C10 = cxx.torch_library("c10.dll" if ON_WINDOWS else "libc10.so")

pytestmark = pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="needs ELF or PE")


def protection(address):
    return platforms.current().protection(address)


def linked_to_a_runtime(folder, answer, *options):
    """A library that calls `hipMalloc@hip_4.2`, in a runtime of its own."""
    (folder / "versions").write_text("hip_4.2 { global: hip*; };")
    source = f"int hipMalloc(void) {{ return {answer}; }} int hipFree(void) {{ return -{answer}; }}"
    runtime = build(folder / f"runtime{answer}.so", source, f"-Wl,--version-script={folder / 'versions'}")
    source = "int hipMalloc(void); int allocate(void) { return hipMalloc() + 100; }"
    return build(folder / f"user{answer}.so", source, runtime, *options)


@needs_gcc
@pytest.mark.parametrize("options", [["-Wl,-z,lazy"], ["-Wl,-z,now,-z,relro"], ["-fno-plt"]], ids=" ".join)
def test_a_versioned_import_is_redirected_however_it_is_bound(tmp_path, options):
    path = linked_to_a_runtime(tmp_path, 1, *options)
    library = ctypes.CDLL(path)
    imports.redirect(path, "hipMalloc", Gate(lambda: 7, "").address)
    assert library.allocate() == 107
    assert imports.provider(path, "hipMalloc").hipMalloc() == 1


@needs_gcc
def test_the_provider_is_the_copy_that_the_library_uses(tmp_path):
    paths = [linked_to_a_runtime(tmp_path, answer) for answer in (1, 2)]
    assert [ctypes.CDLL(path).allocate() for path in paths] == [101, 102]
    assert [imports.provider(path, "hipMalloc").hipFree() for path in paths] == [-1, -2]


def test_a_slot_of_torch_keeps_its_protection():
    real = imports.address_of(imports.provider(C10, "strtol"), "strtol")
    slot = platforms.current().import_slots(C10, "strtol")[0]
    before, gate = protection(slot), Gate(lambda *_: 0, "KKi", fallback=real)
    gate.close()
    for target in gate.address, real:
        imports.redirect(C10, "strtol", target)
        assert (ctypes.c_uint64.from_address(slot).value, protection(slot)) == (target, before)


def test_a_missing_import_is_named():
    with pytest.raises(DriverError, match="no import slot for mallo"):
        imports.redirect(C10, "mallo", 0)
    with pytest.raises(DriverError, match="not linked to a library that has mallo"):
        imports.provider(C10, "mallo")


def test_a_library_that_is_not_loaded_is_not_loaded_for_the_purpose(tmp_path):
    path = str(shutil.copy(C10, tmp_path))
    with pytest.raises(DriverError, match="is not loaded"):
        imports.redirect(path, "malloc", 0)
    with pytest.raises(DriverError, match="is not loaded"):
        imports.provider(path, "malloc")


def test_code_and_unmapped_addresses_are_not_written_to():
    for address in Gate(lambda: 0, "").address, 8:
        with pytest.raises(DriverError, match="not in a page of data"):
            platforms.current().write_pointer(address, 0)


@pytest.mark.skipif(ON_WINDOWS, reason="Windows rounds to pages itself")
def test_a_slot_is_written_where_pages_are_64_kib(monkeypatch):
    size, calls, linux = 1 << 16, [], platforms.current()
    page, mprotect = -(-linux.allocate(2 * size) // size) * size, linux._libc.mprotect
    mprotect(page, size, posix.PROT_READ)
    monkeypatch.setattr(linux, "page_size", size)
    monkeypatch.setattr(linux._libc, "mprotect", lambda *given: calls.append(given[0]) or mprotect(*given))
    linux.write_pointer(page + size - 8, 42)
    assert (calls, ctypes.c_uint64.from_address(page + size - 8).value) == ([page, page], 42)
    assert protection(page + size - 8) == b"r--"
