"""The generated machine code, really executed. None of this needs a GPU."""

import ctypes
import inspect
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from aimdo.allocator import cxx, trampoline
from aimdo.allocator.trampoline import Gate, Recorder, plain_allocator
from aimdo.backends import platforms
from aimdo.errors import DriverError
from tests.support import assert_clean, run_child

WORD = ctypes.c_uint64
Three = ctypes.CFUNCTYPE(WORD, WORD, ctypes.c_int, WORD)

pytestmark = pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="there is no trampoline here")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
windows_only = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def under_the_cpu_allocator(code):
    """Run `code` with `attach(callback)`, which puts a gate in the way of torch's own C++."""
    prelude = """
        import atexit, ctypes, os, signal, sys, torch
        from aimdo.allocator import cxx, imports, trampoline
        real = ctypes.CDLL(None).posix_memalign
        real.argtypes = [ctypes.c_size_t] * 3
        def attach(callback):
            gate = trampoline.Gate(callback, "KKK", fallback=ctypes.cast(real, ctypes.c_void_p).value)
            imports.redirect(cxx.torch_library("libc10.so"), "posix_memalign", gate.address)
    """
    return run_child(textwrap.dedent(prelude) + textwrap.dedent(code))


def test_a_gate_passes_arguments_and_result_from_any_thread():
    call = Three(Gate(lambda a, b, c: a + b + c, "KiK").address)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: call(1 << 40, -n, 2 * n), range(2000))) == [
            (1 << 40) + n for n in range(2000)
        ]


def test_a_gate_keeps_no_reference_to_results():
    result = 1 << 50
    call = Three(Gate(lambda *_: result, "KiK").address)
    before = sys.getrefcount(result)
    for _ in range(100):
        call(0, 0, 0)
    assert sys.getrefcount(result) == before


def test_a_closed_gate_falls_back_with_its_arguments():
    fallback = Three(lambda a, b, c: a * b * c)
    gate = Gate(lambda *_: 1, "KiK", fallback=ctypes.cast(fallback, ctypes.c_void_p).value)
    assert Three(gate.address)(2, 3, 7) == 1
    gate.close()
    assert Three(gate.address)(2, 3, 7) == 42


def test_a_callback_that_keeps_failing_falls_back_and_its_error_is_not_lost():
    seen = []
    fallback = Gate(lambda *args: seen.append(args) or 0, "KiK")
    gate = Gate(lambda *_: 1 // 0, "KiK", fallback=fallback.address)
    with pytest.raises(ZeroDivisionError):
        Three(gate.address)(2, 3, 7)
        inspect.currentframe()  # the error is raised at the next call at the latest
    assert seen == [(2, 3, 7)]


def test_code_is_never_writable_and_executable_at_once():
    for address in Gate(lambda: 0, "").address, Recorder(16).address:
        if sys.platform == "win32":
            assert platforms.current().protection(address) == 0x20  # PAGE_EXECUTE_READ
            continue
        with open("/proc/self/maps") as maps:
            spans = [line.replace("-", " ", 1).split()[:3] for line in maps]
        assert [mode for start, stop, mode in spans if int(start, 16) <= address < int(stop, 16)] == ["r-xp"]


def test_a_recorder_wraps_skips_null_and_loses_nothing_between_threads():
    small = Recorder(4)
    for value in 1, 2, 0, 3, 4, 5:
        ctypes.CFUNCTYPE(None, WORD)(small.address)(value)
    assert small.slots[:4].tolist() == [5, 2, 3, 4]

    large = Recorder(1 << 16)
    note = ctypes.CFUNCTYPE(None, WORD)(large.address)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda first: [note(value) for value in range(first, 40_001, 4)], range(1, 5)))
    assert sorted(large.slots[:40_000]) == list(range(1, 40_001))


@linux_only
def test_the_allocator_for_after_exit_returns_what_malloc_wrote():
    def malloc(out, nbytes):
        WORD.from_address(out).value = nbytes + 1
        return 0

    assert ctypes.CFUNCTYPE(WORD, WORD)(plain_allocator(Gate(malloc, "KK").address))(41) == 42


@linux_only
def test_a_callback_can_throw_torchs_own_error_through_its_c_plus_plus():
    child = under_the_cpu_allocator("""
        import shutil, subprocess
        from aimdo.backends.platforms import binaries
        symbol = "_ZN3c1015GetCPUAllocatorEv"  # further down, torch would catch the error and slice it
        getter = imports.address_of(ctypes.CDLL(cxx.torch_library("libc10.so")), symbol)
        gate = trampoline.Gate(lambda: trampoline.throwing("no room for it"), "", fallback=getter)
        if shutil.which("readelf"):  # pyelftools takes many seconds over this library's relocations
            def slots(path, symbol):
                listing = subprocess.run(["readelf", "-rW", path], capture_output=True, text=True).stdout
                return [int(line.split()[0], 16) for line in listing.splitlines() if f" {symbol} " in line]
            binaries.elf_slots = slots
        imports.redirect(cxx.torch_library("libtorch_cpu.so"), symbol, gate.address)
        messages = set()
        for _ in range(100):
            try:
                torch.empty(4)
            except torch.OutOfMemoryError as error:
                messages.add(str(error).splitlines()[0])
        gate.close()
        print(messages, torch.ones(4).sum().item())
    """)
    assert_clean(child, "{'no room for it'} 4.0")


@linux_only
def test_ctrl_c_in_a_callback_is_raised_after_the_allocation():
    child = under_the_cpu_allocator("""
        interrupts = [signal.SIGINT]
        def callback(out, alignment, nbytes):
            if nbytes == 1002 and interrupts:
                signal.raise_signal(interrupts.pop())
            return real(out, alignment, nbytes)
        attach(callback)
        try:
            torch.empty(1002, dtype=torch.uint8).fill_(1)
        except KeyboardInterrupt:
            print("interrupted")
        print(torch.ones(1002, dtype=torch.uint8).sum().item())
    """)
    assert_clean(child, "interrupted\n1002")


@linux_only
def test_python_is_not_entered_in_a_forked_child_or_after_exit():
    child = under_the_cpu_allocator("""
        heard = []
        def allocate(when):
            heard.clear()
            torch.empty(1001, dtype=torch.uint8).fill_(1)
            print(when, 1001 in heard, flush=True)
        atexit.register(allocate, "at exit")
        attach(lambda out, alignment, nbytes: heard.append(nbytes) or real(out, alignment, nbytes))
        import warnings; warnings.simplefilter("ignore")  # about forking with threads
        if not os.fork():
            allocate("child")
            os._exit(0)
        os.wait()
        allocate("parent")
    """)
    assert_clean(child, "child False\nparent True\nat exit False")


@windows_only
def test_on_windows_a_gate_hears_torch_and_is_not_entered_after_exit():
    child = run_child("""
        import atexit, ctypes, torch
        from aimdo.allocator import cxx, imports, trampoline
        path, symbol = cxx.torch_library("torch_cpu.dll"), "?GetCPUAllocator@c10@@YAPEAUAllocator@1@XZ"
        heard = []
        real = imports.address_of(imports.provider(path, symbol), symbol)
        def allocate():
            heard.clear()
            print(torch.ones(4).sum().item(), bool(heard))
        atexit.register(allocate)
        gate = trampoline.Gate(lambda: heard.append(1) or ctypes.CFUNCTYPE(ctypes.c_size_t)(real)(), "", real)
        imports.redirect(path, symbol, gate.address)
        allocate()
    """)
    assert_clean(child, "4.0 True\n4.0 False")


@windows_only
def test_windows_walks_the_stack_through_a_gate():
    def backtrace():
        frames = (WORD * 1024)()
        return frames[: ctypes.windll.ntdll.RtlCaptureStackBackTrace(0, 1024, frames, None) & 0xFFFF]

    inside = []
    gate = Gate(lambda: inside.extend(backtrace()) or 0, "")
    ctypes.CFUNCTYPE(WORD)(gate.address)()
    assert any(0 < frame - gate.address < 4096 for frame in inside)
    assert inside[-5:] == backtrace()[-5:]


@pytest.mark.parametrize(
    ("machine", "system", "bits", "named"),
    [
        ("arm64", "darwin", 64, "arm64 darwin"),
        ("ppc64le", "linux", 64, "ppc64le linux"),
        ("ARM64", "win32", 64, "ARM64 win32"),
        ("AMD64", "win32", 32, "32-bit Python on AMD64 win32"),
    ],
)
def test_a_platform_without_a_variant_is_named(monkeypatch, machine, system, bits, named):
    monkeypatch.setattr(platforms, "platform", SimpleNamespace(machine=lambda: machine))
    monkeypatch.setattr(platforms, "sys", SimpleNamespace(platform=system, maxsize=(1 << bits - 1) - 1))
    assert not trampoline.can_throw()
    for make in trampoline.check_platform, Recorder, lambda: Gate(lambda: 0, ""):
        with pytest.raises(DriverError, match=f"this is {named}$"):
            make()


def test_only_linux_can_throw_and_only_with_a_torch_that_is_known(monkeypatch):
    assert trampoline.can_throw() == (sys.platform == "linux")
    monkeypatch.setattr(cxx, "_ERROR_CONSTRUCTOR", "absent")
    assert not trampoline.can_throw()
    assert ctypes.CFUNCTYPE(WORD)(Gate(lambda: 1 << 63, "").address)() == 1 << 63
