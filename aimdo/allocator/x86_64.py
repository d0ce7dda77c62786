"""The trampoline's machine code, for x86-64 with the System V calling convention.

Each function returns the bytes of one routine, with the addresses that it needs written in. Arguments
arrive in rdi, rsi and rdx. `trampoline.py` says what the routines are for.
"""

from __future__ import annotations

import struct
from collections.abc import Callable

ATTEMPTS = 8


class _Assembler:
    """Instructions in hex, and jumps to labels."""

    def __init__(self) -> None:
        self._code = bytearray()
        self._labels: dict[str, int] = {}
        self._jumps: list[tuple[int, str]] = []

    def __call__(self, instruction: str, constant: int | None = None) -> None:
        self._code += bytes.fromhex(instruction)
        if constant is not None:
            self._code += struct.pack("<Q", constant)

    def label(self, name: str) -> None:
        self._labels[name] = len(self._code)

    def jump(self, kind: str, label: str) -> None:
        self({"jmp": "e9", "jc": "0f82", "jz": "0f84", "jnz": "0f85"}[kind] + "00000000")
        self._jumps.append((len(self._code), label))

    def call(self, address: int) -> None:
        self("49bb", address)  # mov r11, address
        self("41ffd3")  # call r11

    def leave_for(self, address: int) -> None:
        self("49bb", address)  # mov r11, address
        self("41ffe3")  # jmp r11

    def finish(self) -> bytes:
        for end, label in self._jumps:
            struct.pack_into("<i", self._code, end - 4, self._labels[label] - end)
        return bytes(self._code)


def gate(
    *,
    is_open: int,
    callback: int,
    signature: int,
    fallback: int,
    python: Callable[[str], int],
    throw: tuple[int, int, int],
) -> bytes:
    """Call a Python function. `python` finds a function of the C API.

    `throw` is `__cxa_throw`, with the type and the destructor of the exception to pass to it.
    """
    a = _Assembler()

    def call_with_saved_error(name: str) -> None:
        a("4889e7")  # mov rdi, rsp
        a("488d742408")  # lea rsi, [rsp+8]
        a("488d542410")  # lea rdx, [rsp+16]
        a.call(python(name))

    a("48b8", is_open)  # mov rax, is_open
    a("803800")  # cmp byte [rax], 0
    a.jump("jz", "fall back")
    a("53 55 4154 4155 4156 4157")  # push rbx, rbp, r12, r13, r14, r15
    a("4883ec28")  # sub rsp, 40: a saved error at +0, the GIL's state at +24, the result at +32
    a("4989fc 4989f5 4989d6")  # mov r12, rdi; mov r13, rsi; mov r14, rdx
    a("4531ff")  # xor r15d, r15d: the type of an exception that escaped from the callback
    a("bd" + struct.pack("<I", ATTEMPTS).hex())  # mov ebp, ATTEMPTS
    a.call(python("PyGILState_Ensure"))
    a("89442418")  # mov [rsp+24], eax
    call_with_saved_error("PyErr_Fetch")

    a.label("attempt")
    a("48bf", callback)  # mov rdi, callback
    a("48be", signature)  # mov rsi, signature
    a("4c89e2 4c89e9 4d89f0")  # mov rdx, r12; mov rcx, r13; mov r8, r14
    a("31c0")  # xor eax, eax: no vector arguments
    a.call(python("PyObject_CallFunction"))
    a("4885c0")  # test rax, rax
    a.jump("jnz", "answered")
    a.call(python("PyErr_Occurred"))
    a("4989c7 4889c7")  # mov r15, rax; mov rdi, rax
    a.call(python("Py_IncRef"))
    a.call(python("PyErr_Clear"))
    a("ffcd")  # dec ebp
    a.jump("jnz", "attempt")
    a.jump("jmp", "leave Python")

    a.label("answered")
    a("4889c3 4889c7")  # mov rbx, rax; mov rdi, rax
    a.call(python("PyLong_AsUnsignedLongLongMask"))
    a("4889442420")  # mov [rsp+32], rax
    a("4889df")  # mov rdi, rbx
    a.call(python("Py_DecRef"))

    a.label("leave Python")
    a("4d85ff")  # test r15, r15
    a.jump("jz", "nothing escaped")
    a.call(python("PyThread_get_thread_ident"))
    a("4889c7 4c89fe")  # mov rdi, rax; mov rsi, r15
    a.call(python("PyThreadState_SetAsyncExc"))
    a.label("nothing escaped")
    a("488b3c24 488b742408 488b542410")  # mov rdi, [rsp]; mov rsi, [rsp+8]; mov rdx, [rsp+16]
    a.call(python("PyErr_Restore"))
    a("8b7c2418")  # mov edi, [rsp+24]
    a.call(python("PyGILState_Release"))
    a("4c89e7 4c89ee 4c89f2")  # mov rdi, r12; mov rsi, r13; mov rdx, r14
    a("488b442420 89e9")  # mov rax, [rsp+32]; mov ecx, ebp
    a("4883c428")  # add rsp, 40
    a("415f 415e 415d 415c 5d 5b")  # pop r15, r14, r13, r12, rbp, rbx
    a("85c9")  # test ecx, ecx: were all attempts used up?
    a.jump("jz", "fall back")
    a("480fbaf03f")  # btr rax, 63
    a.jump("jc", "throw")
    a("c3")  # ret

    # This frame is gone by now, so the C++ unwinder never meets code that it has no tables for.
    a.label("throw")
    a("4889c7")  # mov rdi, rax
    a("48be", throw[1])  # mov rsi, type
    a("48ba", throw[2])  # mov rdx, destructor
    a.leave_for(throw[0])

    a.label("fall back")
    a.leave_for(fallback)
    return a.finish()


def recorder(*, counter: int, slots: int, capacity: int) -> bytes:
    """Append the first argument, unless it is null, to a ring of `capacity` words: a power of two."""
    a = _Assembler()
    a("4885ff")  # test rdi, rdi
    a.jump("jz", "done")
    a("48b9", counter)  # mov rcx, counter
    a("b801000000")  # mov eax, 1
    a("f0480fc101")  # lock xadd [rcx], rax
    a("25" + struct.pack("<I", capacity - 1).hex())  # and eax, capacity - 1
    a("48b9", slots)  # mov rcx, slots
    a("48893cc1")  # mov [rcx+rax*8], rdi
    a.label("done")
    a("c3")  # ret
    return a.finish()


def plain_allocator(*, malloc: int, fail: int) -> bytes:
    """Give `status malloc(void**, size)` the shape `void* allocate(size)`. `fail` throws."""
    a = _Assembler()
    a("6a00")  # push 0
    a("4889fe 4889e7")  # mov rsi, rdi; mov rdi, rsp
    a.call(malloc)
    a("85c0 58")  # test eax, eax; pop rax
    a.jump("jnz", "fail")
    a("c3")  # ret
    a.label("fail")
    a.leave_for(fail)
    return a.finish()


def nothing() -> bytes:
    return bytes.fromhex("31c0 c3")  # xor eax, eax; ret
