"""Every variant's machine code, on an emulated processor, with Python's C API mocked."""

import pytest

from aimdo.allocator import aarch64, x86_64
from aimdo.allocator.assembler import ATTEMPTS, GateLinks, Throw

unicorn = pytest.importorskip("unicorn")

from tests.allocator import emulator  # noqa: E402
from tests.allocator.emulator import CODE, DATA, RETURN, TOP, Processor  # noqa: E402

VARIANTS = {
    "system-v": (x86_64.SYSTEM_V, emulator.SYSTEM_V),
    "windows": (x86_64.WINDOWS, emulator.WINDOWS),
    "aarch64": (aarch64, emulator.AARCH64),
}
every_variant = pytest.mark.parametrize("name", VARIANTS)

CALLBACK, SIGNATURE, ANSWER, ERROR, THREAD, GIL, TYPE, DESTRUCTOR, FALLEN_BACK, *SAVED = (
    0x8001_2002_3003_4000 + n for n in range(12)
)
ARGUMENTS = 0xA1A2_A3A4_A5A6_A7A8, 0xB1B2_B3B4_B5B6_B7B8, 0xC1C2_C3C4_C5C6_C7C8
RESULT, BIT_63 = 0x7654_3210_0123_4567, 1 << 63

ENTER = [("PyGILState_Ensure",), ("PyErr_Fetch",)]
CALL = ("PyObject_CallFunction", CALLBACK, SIGNATURE, *ARGUMENTS)
FAIL = [CALL, ("PyErr_Occurred",), ("Py_IncRef", ERROR), ("PyErr_Clear",)]
SUCCEED = [CALL, ("PyLong_AsUnsignedLongLongMask", ANSWER), ("Py_DecRef", ANSWER)]
RAISE_LATER = [("PyThread_get_thread_ident",), ("PyThreadState_SetAsyncExc", THREAD, ERROR)]
LEAVE = [("PyErr_Restore", *SAVED), ("PyGILState_Release", GIL)]
FALL_BACK = [("fallback", *ARGUMENTS)]


def start(name):
    variant, convention = VARIANTS[name]
    return variant, Processor(convention)


def gate(name, *, failures=0, result=RESULT, can_throw=True):
    """A processor with an open gate, whose callback raises `failures` times."""
    variant, cpu = start(name)
    answers = [0] * failures + [ANSWER]

    def fetch(*pointers):
        cpu.calls[-1] = ("PyErr_Fetch",)
        for pointer, value in zip(pointers, SAVED, strict=True):
            cpu.write(pointer, value)

    def call_function(*_):
        assert name != "system-v" or cpu["al"] == 0  # the number of vector arguments
        return answers.pop(0)

    api = {
        "PyGILState_Ensure": (0, lambda: GIL),
        "PyGILState_Release": (1,),
        "PyErr_Fetch": (3, fetch),
        "PyErr_Restore": (3,),
        "PyErr_Occurred": (0, lambda: ERROR),
        "PyErr_Clear": (0,),
        "PyObject_CallFunction": (5, call_function),
        "PyLong_AsUnsignedLongLongMask": (1, lambda _: result),
        "Py_IncRef": (1,),
        "Py_DecRef": (1,),
        "PyThread_get_thread_ident": (0, lambda: THREAD),
        "PyThreadState_SetAsyncExc": (2,),
    }
    links = GateLinks(
        is_open=DATA,
        callback=CALLBACK,
        signature=SIGNATURE,
        fallback=cpu.stub("fallback", 3, lambda *_: FALLEN_BACK, tail=True),
        python=lambda function: cpu.stub(function, *api[function]),
        throw=Throw(cpu.stub("throw", 3, tail=True), TYPE, DESTRUCTOR) if can_throw else None,
    )
    cpu.write(DATA, 1)
    cpu.load(variant.gate(links))
    return cpu


def plain_allocator(name, status):
    variant, cpu = start(name)

    def malloc(out, nbytes):
        if nbytes:
            cpu.write(out, nbytes + 1)
        return 0xDEAD << 32 | status  # the upper half of an int's register means nothing

    cpu.load(variant.plain_allocator(malloc=cpu.stub("malloc", 2, malloc), fail=cpu.stub("fail", 0, tail=True)))
    return cpu


@every_variant
@pytest.mark.parametrize("result", [0, RESULT])
def test_a_gate_calls_python_with_the_gil_held_and_a_pending_error_set_aside(name, result):
    cpu = gate(name, result=result)
    assert cpu.call(*ARGUMENTS) == result
    assert cpu.calls == ENTER + SUCCEED + LEAVE


@every_variant
@pytest.mark.parametrize("failures", [1, ATTEMPTS - 1])
def test_a_callback_that_raises_is_called_again_and_its_error_is_raised_later(name, failures):
    cpu = gate(name, failures=failures)
    assert cpu.call(*ARGUMENTS) == RESULT
    assert cpu.calls == ENTER + FAIL * failures + SUCCEED + RAISE_LATER + LEAVE


@every_variant
def test_a_callback_that_always_raises_gives_way_to_the_fallback(name):
    cpu = gate(name, failures=ATTEMPTS)
    assert cpu.call(*ARGUMENTS) == FALLEN_BACK
    assert cpu.calls == ENTER + FAIL * ATTEMPTS + RAISE_LATER + LEAVE + FALL_BACK


@every_variant
def test_a_closed_gate_does_not_touch_python(name):
    cpu = gate(name)
    cpu.write(DATA, 0xFF00)  # only the first byte is the flag
    assert cpu.call(*ARGUMENTS) == FALLEN_BACK
    assert cpu.calls == FALL_BACK


@every_variant
def test_a_gate_throws_after_it_has_left_python_and_its_own_frame(name):
    cpu = gate(name, result=RESULT | BIT_63)
    cpu.call(*ARGUMENTS)
    assert cpu.calls == [*ENTER, *SUCCEED, *LEAVE, ("throw", RESULT, TYPE, DESTRUCTOR)]


@every_variant
def test_a_gate_that_cannot_throw_returns_every_bit(name):
    assert gate(name, result=RESULT | BIT_63, can_throw=False).call(*ARGUMENTS) == RESULT | BIT_63


@every_variant
def test_a_recorder_wraps_and_skips_null(name):
    variant, cpu = start(name)
    cpu.load(variant.recorder(counter=DATA + 40, slots=DATA, capacity=4))
    for value in 1, 2, 0, 1 << 32, RESULT, 5:
        cpu.call(value)
    assert [cpu.read(DATA + 8 * n) for n in range(6)] == [5, 2, 1 << 32, RESULT, 0, 5]


def test_on_aarch64_a_recorder_counts_again_if_another_thread_came_between():
    variant, cpu = start("aarch64")
    cpu.load(variant.recorder(counter=DATA + 32, slots=DATA, capacity=4))

    def intrude(_, address, *__):
        if cpu.read(address) & 0xFFE0FC00 == 0xC8007C00:  # stxr
            cpu.write(DATA + 32, max(cpu.read(DATA + 32), 1))

    cpu.cpu.hook_add(unicorn.UC_HOOK_CODE, intrude)
    cpu.call(RESULT)
    assert [cpu.read(DATA + 8 * n) for n in range(5)] == [0, RESULT, 0, 0, 2]


@every_variant
def test_the_plain_allocator_returns_what_malloc_wrote(name):
    cpu = plain_allocator(name, status=0)
    assert cpu.call(RESULT) == RESULT + 1
    assert [call[0] for call in cpu.calls] == ["malloc"]
    assert cpu.call(0) == 0  # it wrote nothing


@every_variant
def test_the_plain_allocator_throws_if_malloc_fails(name):
    cpu = plain_allocator(name, status=2)
    cpu.call(RESULT)
    assert [call[0] for call in cpu.calls] == ["malloc", "fail"]


@every_variant
def test_the_default_fallback_returns_zero(name):
    variant, cpu = start(name)
    cpu.load(variant.nothing())
    assert cpu.call(*ARGUMENTS) == 0


@pytest.mark.parametrize("make", [lambda: gate("windows", failures=1), lambda: plain_allocator("windows", 0)])
def test_windows_finds_the_caller_and_its_registers_from_the_unwind_info(make):
    cpu, unwound = make(), []
    names = ["rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", *(f"r{n}" for n in range(8, 16))]
    version, prologue, count, frame_register, *steps = cpu.routine.unwind_info
    assert (version, frame_register, len(steps)) == (1, 0, 4 * ((count + 1) // 2))
    assert cpu.routine.code[prologue - 4 : prologue - 1] == bytes.fromhex("4883ec")  # it ends with sub rsp

    def unwind():
        stack, registers = cpu["rsp"] + 8, {name: cpu[name] for name in cpu.preserved}
        for step in steps[1 : 2 * count : 2]:
            operand, operation = divmod(step, 16)
            if operation == 0:
                registers[names[operand]] = cpu.read(stack)
            stack += {0: 8, 2: 8 * operand + 8}[operation]
        unwound.append((cpu.read(stack), stack + 8, registers))

    cpu.on_call = unwind
    cpu.call(*ARGUMENTS)
    assert unwound and unwound == [(RETURN, TOP, cpu.preserved)] * len(cpu.calls)


def test_on_aarch64_the_frame_pointer_leads_to_the_caller():
    cpu, records = gate("aarch64"), set()
    cpu.on_call = lambda: records.add((cpu.read(cpu["x29"]), cpu.read(cpu["x29"] + 8)))
    cpu.call(*ARGUMENTS)
    assert records == {(cpu.preserved["x29"], RETURN)}


def test_on_aarch64_all_code_is_cleaned_from_the_data_cache_and_then_dropped_from_the_other():
    _, cpu = start("aarch64")
    cpu.load(aarch64.cache_flusher())
    steps = []

    def note(_, address, *__):
        word = cpu.read(address) & 0xFFFFFFFF
        if operation := {0xD50B7B20: "dc cvau", 0xD50B7520: "ic ivau"}.get(word & ~31):
            steps.append((operation, cpu[f"x{word & 31}"]))
        elif barrier := {0xD5033B9F: "dsb ish", 0xD5033FDF: "isb"}.get(word):
            steps.append(barrier)

    cpu.cpu.hook_add(unicorn.UC_HOOK_CODE, note)
    cpu.call(CODE, CODE + 200)
    cleaned, dropped = ([(kind, word) for word in range(CODE, CODE + 200, 4)] for kind in ("dc cvau", "ic ivau"))
    assert steps == [*cleaned, "dsb ish", *dropped, "dsb ish", "isb"]
