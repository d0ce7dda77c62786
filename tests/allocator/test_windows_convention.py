"""The Windows gate on a real processor and a real Python, between functions that gcc compiles as Windows would."""

import ctypes
import inspect
import platform

import pytest

from aimdo.allocator import trampoline, x86_64
from aimdo.allocator.imports import address_of
from tests.allocator.compiler import build, needs_gcc

pytestmark = [needs_gcc, pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")]

# At -O0 a function stores its register arguments in the shadow space.
SOURCE = """
    typedef unsigned long word;
    #define WINDOWS __attribute__((ms_abi))
    #define SHIM(name) word name(word, ...); \\
        WINDOWS word shim_##name(word a, word b, word c, word d, word e) { return name(a, b, c, d, e); }

    SHIM(PyGILState_Ensure) SHIM(PyGILState_Release) SHIM(PyObject_CallFunction) SHIM(Py_IncRef) SHIM(Py_DecRef)
    SHIM(PyErr_Fetch) SHIM(PyErr_Restore) SHIM(PyErr_Occurred) SHIM(PyErr_Clear) SHIM(PyThread_get_thread_ident)
    SHIM(PyLong_AsUnsignedLongLongMask) SHIM(PyThreadState_SetAsyncExc)

    WINDOWS word product(word a, word b, word c) { return a * b * c; }
    word call(word (WINDOWS *function)(word, word, word), word a, word b, word c) { return function(a, b, c); }
"""


@pytest.fixture(scope="module")
def shims(tmp_path_factory):
    library = ctypes.CDLL(build(tmp_path_factory.mktemp("shims") / "shims.so", SOURCE, "-O0"))
    library.call.argtypes, library.call.restype = [ctypes.c_uint64] * 4, ctypes.c_uint64
    return library


@pytest.fixture
def windows_gate(shims, monkeypatch):
    monkeypatch.setattr(trampoline, "_variant", lambda: x86_64.WINDOWS)
    monkeypatch.setattr(trampoline, "can_throw", lambda: False)
    monkeypatch.setattr(trampoline, "cxx", None)
    monkeypatch.setattr(trampoline, "address_of", lambda _, name: address_of(shims, f"shim_{name}"))
    return lambda callback: trampoline.Gate(callback, "KiK", fallback=address_of(shims, "product"))


def test_the_gate_passes_arguments_until_it_is_closed(shims, windows_gate):
    gate = windows_gate(lambda a, b, c: a + 10 * b + 100 * c)
    assert shims.call(gate.address, 1 << 40, -3, 1 << 33) == (1 << 40) - 30 + (100 << 33)
    gate.close()
    assert shims.call(gate.address, 2, 3, 7) == 42


def test_an_interrupt_is_raised_after_the_second_attempt(shims, windows_gate):
    attempts = []

    def callback(*arguments):
        attempts.append(arguments)
        if len(attempts) == 1:
            raise KeyboardInterrupt
        return 0

    with pytest.raises(KeyboardInterrupt):
        shims.call(windows_gate(callback).address, 2, 3, 7)
        inspect.currentframe()
    assert attempts == [(2, 3, 7)] * 2


def test_the_recorder_notes_the_first_argument(shims, windows_gate):
    recorder = trampoline.Recorder(4)
    for value in 5, 0, 1 << 40:
        shims.call(recorder.address, value, 8, 9)
    assert recorder.slots[:4].tolist() == [5, 1 << 40, 0, 0]
