"""The generated machine code, really executed. None of this needs a GPU."""

import ctypes
import inspect
import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from aimdo.allocator import cxx, elf
from aimdo.allocator.trampoline import Gate, Recorder, plain_allocator
from aimdo.errors import DriverError
from tests.support import assert_clean, run_child

WORD = ctypes.c_uint64
Three = ctypes.CFUNCTYPE(WORD, WORD, ctypes.c_int, WORD)


def under_the_cpu_allocator(code):
    """Run `code` with `attach(callback)`, which puts a gate in the way of torch's own C++."""
    prelude = """
        import atexit, ctypes, os, signal, sys, torch
        from aimdo.allocator import cxx, elf, trampoline
        real = ctypes.CDLL(None).posix_memalign
        real.argtypes = [ctypes.c_size_t] * 3
        def attach(callback):
            gate = trampoline.Gate(callback, "KKK", fallback=ctypes.cast(real, ctypes.c_void_p).value)
            elf.redirect(cxx.torch_library("libc10.so"), "posix_memalign", gate.address)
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


def test_the_allocator_for_after_exit_returns_what_malloc_wrote():
    def malloc(out, nbytes):
        WORD.from_address(out).value = nbytes + 1
        return 0

    assert ctypes.CFUNCTYPE(WORD, WORD)(plain_allocator(Gate(malloc, "KK").address))(41) == 42


def test_a_callback_can_throw_torchs_own_error_through_its_c_plus_plus():
    child = under_the_cpu_allocator("""
        symbol = "_ZN3c1015GetCPUAllocatorEv"  # further down, torch would catch the error and slice it
        getter = cxx.address_of(ctypes.CDLL(cxx.torch_library("libc10.so")), symbol)
        gate = trampoline.Gate(lambda: trampoline.throwing("no room for it"), "", fallback=getter)
        elf.redirect(cxx.torch_library("libtorch_cpu.so"), symbol, gate.address)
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


@pytest.mark.parametrize("length", [0, 5, 100, 5000])
def test_a_library_that_cannot_be_read_is_named(tmp_path, length):
    with open(cxx.torch_library("libc10.so"), "rb") as library:
        (tmp_path / "cut.so").write_bytes(library.read(length))
    with pytest.raises(DriverError, match=r"cannot read the imports of .*cut\.so"):
        elf.slot_offsets(os.fspath(tmp_path / "cut.so"), "malloc")


def test_a_missing_import_is_named():
    with pytest.raises(DriverError, match="no import slot for posix_mem"):
        elf.redirect(cxx.torch_library("libc10.so"), "posix_mem", 0)
