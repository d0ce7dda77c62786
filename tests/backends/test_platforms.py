"""Every platform does the same: this machine's own, and on Linux also macOS's calls and a stand-in for Windows."""

import ctypes
import errno
import gc
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aimdo
from aimdo.allocator import imports
from aimdo.backends import platforms
from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms import binaries, glibc_aio, posix, windows
from aimdo.backends.platforms.base import bytes_at
from aimdo.backends.platforms.ram import SystemMemory
from aimdo.errors import NoRoom
from aimdo.storage import files
from aimdo.storage.files import File
from tests.backends.fake_windows import FakeWindows
from tests.support import LAYER, PAGE, GiB, MiB, assert_clean, from_file, inputs, reraise, run_child

DATA = b"\r\n\x1a" + random.Random(0).randbytes(200_000)  # text mode would spoil the first three


def pretend(monkeypatch, name):
    if sys.platform != "linux":
        pytest.skip("other platforms are played on Linux")
    with monkeypatch.context() as briefly:
        briefly.setattr(sys, "platform", name)
        chosen = platforms.current.__wrapped__()
    monkeypatch.setattr(platforms, "current", lambda: chosen)
    monkeypatch.setattr(glibc_aio, "library", lambda: None)
    return chosen


@pytest.fixture
def kernel32(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("the stand-in runs on Linux")
    fake = FakeWindows()
    fake.install(monkeypatch)
    pretend(monkeypatch, "win32")
    yield fake
    aimdo.init("cpu").close()
    gc.collect()
    assert not fake.mistakes and not fake.leaks()


@pytest.fixture(params=["native", "macOS", "Windows"])
def platform(request, monkeypatch):
    if request.param == "Windows":
        request.getfixturevalue("kernel32")
    elif request.param == "macOS":
        mac = pretend(monkeypatch, "darwin")
        mac.page_size = mac.file_alignment = 16 << 10
        monkeypatch.delattr(os, "preadv")
    return platforms.current()


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "mod\u00e8le \u6a21\u578b").write_bytes(DATA)
    return path


def shown(mapping):
    return ctypes.string_at(mapping.address, mapping.nbytes)


def read(file, offset, nbytes):
    target = bytearray(nbytes)
    file.read("key", offset, memoryview(target))
    return target


def test_decommitting_a_page_empties_it_and_spares_its_neighbours(platform):
    page, start = platform.page_size, platform.reserve(64 * GiB)
    address = start + 5 * GiB + page
    platform.commit(address, 3 * page)
    ctypes.memset(address, 7, 3 * page)
    platform.decommit(address + page, page)
    platform.commit(address + page, page)
    assert bytes(bytes_at(address, 3 * page)[::page]) == b"\7\0\7"
    platform.release(start, 64 * GiB)


def test_more_addresses_than_there_are_is_an_error_with_the_size(platform):
    with pytest.raises(aimdo.DriverError, match=f"of {1 << 60} bytes failed"):
        platform.reserve(1 << 60)


@pytest.mark.parametrize("offset", [0, 1, 4096, 16385, 65535, 65536, 131073])
def test_a_mapping_shows_a_file_from_any_offset_and_never_writes_to_it(platform, path, offset):
    file, nbytes = File(path), len(DATA) - offset
    shared, private = (Mapping(nbytes, file.descriptor, offset, writable=flag) for flag in (False, True))
    del file
    shared.populate(5, nbytes - 5)
    assert shown(shared) == shown(private) == DATA[offset:]
    ctypes.memset(private.address, 0, nbytes)
    assert (shown(private), shown(shared), path.read_bytes()) == (bytes(nbytes), DATA[offset:], DATA)
    assert shared.ends_in_ram() != isinstance(platform, windows.Windows)


@pytest.mark.skipif(sys.platform == "win32", reason="NTFS would write the 4 GiB out")
def test_offsets_beyond_32_bits(platform, path):
    offset, sent = 4 * GiB + 70_000, ctypes.create_string_buffer(b"far", 3)
    with open(path, "r+b") as file:
        platform.write_from(file.fileno(), offset, ctypes.addressof(sent), 3)
    file = File(path)
    assert read(file, offset, 3) == shown(Mapping(3, file.descriptor, offset)) == b"far"


def test_threads_read_one_file_each_at_its_own_place(platform, path):
    file, offsets = File(path), range(0, len(DATA) - 999, 499)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda at: read(file, at, 999), offsets)) == [DATA[at : at + 999] for at in offsets]


def test_raw_memory_goes_to_a_file_and_back_in_pieces(platform, tmp_path, monkeypatch):
    for module in posix, windows:
        monkeypatch.setattr(module, "MOST_AT_ONCE", 30_000)
    source, target = Mapping(len(DATA)), Mapping(2 * len(DATA))
    bytes_at(source.address, len(DATA))[:] = DATA
    with open(tmp_path / "raw", "w+b") as file:
        platform.write_from(file.fileno(), 9, source.address, len(DATA))
        assert platform.read_into(file.fileno(), 9, target.address, target.nbytes) == len(DATA)
    assert shown(target) == DATA + bytes(len(DATA)) and (tmp_path / "raw").read_bytes() == bytes(9) + DATA


def test_an_open_file_can_be_renamed_and_deleted(platform, path):
    file = File(path)
    path.rename(path.with_name("other")).unlink()
    assert read(file, 0, len(DATA)) == DATA


def test_an_overwrite_is_noticed_though_its_time_is_set_back(platform, path):
    file = File(path)
    assert read(file, 0, 99) == DATA[:99]
    os.utime(path, ns=(1, 1))
    assert read(file, 50, 99) == DATA[50:149]
    file = File(path)
    read(file, 0, 99)
    with open(path, "r+b") as writer:
        writer.write(b"new")
    os.utime(path, ns=(1, 1))
    with pytest.raises(OSError, match="changed after it was opened"):
        read(file, 1000, 99)


def test_failures_of_files_are_pythons_own(platform, path):
    with pytest.raises(FileNotFoundError, match="absent"):
        platform.open(path.with_name("absent"))
    with open(path, "ab") as file, pytest.raises(OSError):
        platform.read(file.fileno(), 0, memoryview(bytearray(1)))


@pytest.mark.parametrize("layers", [0.5, 12], ids=["uncached", "cached"])
@pytest.mark.parametrize("backend", ["host", "fake"])
def test_a_model_runs_from_a_file_which_is_then_truncated(platform, request, tmp_path, backend, layers):
    pager, path = request.getfixturevalue(backend), tmp_path / "model.safetensors"
    aimdo.init("cpu", host_budget=int(layers * LAYER))
    (model, reference), x = from_file(pager, path, layers=3, share=0.5), inputs(pager)
    assert torch.equal(model(x), reference(x))
    assert all(torch.equal(value, reference.state_dict()[key]) for key, value in model.state_dict().items())
    aimdo.release(model)
    os.truncate(path, MiB)
    for action in lambda: model(x), model.state_dict:
        with pytest.raises(OSError, match="truncated"):
            action()


def test_edited_weights_go_to_scratch_files_and_are_read_from_there(platform, fake, tmp_path):
    aimdo.init("cpu", host_budget=LAYER // 2)
    (model, reference), x = from_file(fake, tmp_path / "model.safetensors", layers=2, share=0), inputs(fake)
    for layer in *model.layers, *reference.layers:
        layer.weight.mul_(2)
    assert torch.equal(model(x), reference(x)) and fake.stats().host_bytes <= LAYER // 2


def test_windows_keeps_below_the_limit_on_committed_memory(kernel32):
    kernel32.commit_limit = 3 * PAGE
    memory = Mapping(PAGE)
    assert SystemMemory().read().free == 2 * PAGE
    with pytest.raises(NoRoom, match=r"VirtualAlloc.*error 1455"):
        Mapping(3 * PAGE)
    del memory
    vbar = aimdo.init("cpu", page_size=PAGE, headroom=0).vbar(8 * PAGE)
    assert [vbar.alloc(PAGE).fault() is not None for _ in range(4)] == [True, True, True, False]


def test_windows_is_asked_to_read_a_mapping_in(kernel32, path):
    file = File(path)
    mapping = Mapping(9000, file.descriptor, 70_000, writable=False)
    mapping.populate(0, 9000)
    assert kernel32.prefetched == [(mapping.address - 70_000 % 4096, 70_000 % 4096 + 9000)]


def test_windows_tries_a_read_again_only_if_the_error_may_pass(kernel32, path, monkeypatch):
    monkeypatch.setattr(files, "_PAUSES", (0, 0, 0))
    file, kernel32.failures = File(path), [1450, 64, 121]
    assert read(file, 0, 99) == DATA[:99]
    kernel32.failures = [87]
    with pytest.raises(OSError, match=r"'key' at offset 0.*Refused \(error 87\)") as caught:
        read(file, 0, 99)
    assert caught.value.errno == errno.EINVAL


def test_ctrl_c_leaves_windows_no_read_to_finish(kernel32, path, monkeypatch):
    file = File(path)
    with monkeypatch.context() as briefly, pytest.raises(KeyboardInterrupt):
        briefly.setattr(ctypes, "get_last_error", lambda: reraise(KeyboardInterrupt()))
        read(file, 0, 99)
    assert not kernel32.leaks()


def test_windows_is_given_executable_code_with_its_unwind_info(kernel32):
    address = platforms.current().load_code(b"code!", b"info")
    assert ctypes.string_at(address, 12) == b"code!\0\0\0info"
    assert (kernel32.flushed, kernel32.function_tables) == ([(address, 8)], [(address, (0, 5, 8))])
    with pytest.raises(aimdo.DriverError, match="not in a page of data"):
        platforms.current().write_pointer(address, 0)
    platforms.current().release(address, 0)


def test_windows_writes_an_import_slot_and_leaves_it_read_only(kernel32, monkeypatch, path):
    monkeypatch.setattr(binaries, "pe_slots", lambda path, symbol: {16: "runtime.dll"})
    with pytest.raises(aimdo.DriverError, match="is not loaded"):
        platforms.current().import_slots(str(path), "malloc")
    library = Mapping(4096)
    kernel32.modules[str(path)], kernel32.protections[library.address // 4096] = library.address, 2
    (slot,) = platforms.current().import_slots(str(path), "malloc")
    platforms.current().write_pointer(slot, 42)
    assert (shown(library)[16], platforms.current().protection(slot)) == (42, 2)


def test_windows_finds_a_pointer_by_its_value_within_the_data(kernel32, monkeypatch, path):
    monkeypatch.setattr(binaries, "pe_data", lambda path: [(4, 33), (64, 0)])
    library = Mapping(4096)
    kernel32.modules[str(path)] = library.address
    (ctypes.c_uint64 * 5).from_address(library.address)[:] = [42, 42, 7, 43, 42]
    assert imports.pointers(str(path), {42, 43}) == [library.address + 8, library.address + 24]


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="it has to become another user")
def test_a_cold_file_of_another_users_is_not_taken_for_cached(tmp_path):
    code = """
        import os, sys
        from aimdo.backends import platforms
        from aimdo.backends.mappings import Mapping
        os.close(os.open(sys.argv[1], os.O_CREAT, 0o644)), os.truncate(sys.argv[1], 1 << 24)
        file = os.open(sys.argv[1], os.O_RDONLY)
        platforms.current(), os.setgid(65534), os.setuid(65534)
        print(Mapping(1 << 24, file, writable=False).ends_in_ram())
    """
    assert_clean(run_child(code, tmp_path / "sparse"), "False")
