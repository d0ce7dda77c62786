"""The trampoline's machine code for aarch64 Linux. This module is a `Variant`.

Arguments arrive in x0, x1 and x2, and those of a variadic function go in registers like any others. Only
instructions of ARMv8.0 are used. Calls go through x16, which a callee with branch protection accepts.
"""

import struct

from aimdo.allocator.assembler import ATTEMPTS, Assembler, GateLinks, Routine

X0, X1, X2, X3, X4 = range(5)
X9, X10, X13, X16 = 9, 10, 13, 16
X19, X20, X21, X22, X23, X24, X25, X26 = range(19, 27)

# A branch's opcode, the first bit of its distance, and how many bits that has.
_BRANCHES = {
    "b": (0x14000000, 0, 26),
    "cbz": (0xB4000000, 5, 19),
    "cbnz": (0xB5000000, 5, 19),
    "cbnz, 32 bits": (0x35000000, 5, 19),
    "tbnz, bit 63": (0xB7F80000, 5, 14),
}


class _Assembler(Assembler):
    """Takes instructions as 32-bit words, and has methods for the common ones."""

    def __call__(self, instruction: int) -> None:
        self.code += struct.pack("<I", instruction)

    def mov(self, to: int, source: int) -> None:
        self(0xAA0003E0 | source << 16 | to)  # mov to, source

    def constant(self, to: int, value: int) -> None:
        self(0xD2800000 | (value & 0xFFFF) << 5 | to)  # movz to, bits 0 to 15
        for part in 1, 2, 3:
            if bits := value >> 16 * part & 0xFFFF:
                self(0xF2800000 | part << 21 | bits << 5 | to)  # movk to, bits, lsl 16 * part

    def jump(self, kind: str, label: str, register: int = 0) -> None:
        opcode, shift, bits = _BRANCHES[kind]
        self.refer_to(label, lambda distance: opcode | distance // 4 % (1 << bits) << shift | register)

    def call(self, address: int) -> None:
        self.constant(X16, address)
        self(0xD63F0200)  # blr x16

    def go_to(self, address: int) -> None:
        self.constant(X16, address)
        self(0xD61F0200)  # br x16

    def enter(self) -> None:
        """Set up a stack frame. Its last 32 bytes, from sp+80, are for the routine's local variables."""
        self(0xA9B97BFD)  # stp x29, x30, [sp, #-112]!
        self(0x910003FD)  # mov x29, sp
        self(0xA90153F3)  # stp x19, x20, [sp, #16]
        self(0xA9025BF5)  # stp x21, x22, [sp, #32]
        self(0xA90363F7)  # stp x23, x24, [sp, #48]
        self(0xA9046BF9)  # stp x25, x26, [sp, #64]

    def drop_frame(self) -> None:
        self(0xA94153F3)  # ldp x19, x20, [sp, #16]
        self(0xA9425BF5)  # ldp x21, x22, [sp, #32]
        self(0xA94363F7)  # ldp x23, x24, [sp, #48]
        self(0xA9446BF9)  # ldp x25, x26, [sp, #64]
        self(0xA8C77BFD)  # ldp x29, x30, [sp], #112

    def ret(self) -> None:
        self(0xD65F03C0)  # ret


def gate(links: GateLinks) -> Routine:
    a, python = _Assembler(), links.python
    arguments = (X0, X19), (X1, X20), (X2, X21)  # and where each is kept
    escaped, attempts, gil_state, answer, result = X22, X23, X24, X25, X26

    a.enter()
    for argument, kept in arguments:
        a.mov(kept, argument)
    a.constant(X9, links.is_open)
    a(0x39400129)  # ldrb w9, [x9]
    a.jump("cbz", "fall back", X9)
    a.constant(escaped, 0)  # the type of an exception that escaped from the callback
    a.constant(attempts, ATTEMPTS)
    a.call(python("PyGILState_Ensure"))
    a.mov(gil_state, X0)
    a(0x910143E0)  # add x0, sp, #80: a saved error's type, value and traceback
    a(0x910163E1)  # add x1, sp, #88
    a(0x910183E2)  # add x2, sp, #96
    a.call(python("PyErr_Fetch"))

    a.label("attempt")
    a.constant(X0, links.callback)
    a.constant(X1, links.signature)
    a.mov(X2, X19)
    a.mov(X3, X20)
    a.mov(X4, X21)
    a.call(python("PyObject_CallFunction"))
    a.jump("cbnz", "answered", X0)
    a.call(python("PyErr_Occurred"))
    a.mov(escaped, X0)
    a.call(python("Py_IncRef"))
    a.call(python("PyErr_Clear"))
    a(0xD10006F7)  # sub x23, x23, #1
    a.jump("cbnz", "attempt", attempts)
    a.jump("b", "leave Python")

    a.label("answered")
    a.mov(answer, X0)
    a.call(python("PyLong_AsUnsignedLongLongMask"))
    a.mov(result, X0)
    a.mov(X0, answer)
    a.call(python("Py_DecRef"))

    a.label("leave Python")
    a.jump("cbz", "nothing escaped", escaped)
    a.call(python("PyThread_get_thread_ident"))
    a.mov(X1, escaped)
    a.call(python("PyThreadState_SetAsyncExc"))
    a.label("nothing escaped")
    a(0xA94507E0)  # ldp x0, x1, [sp, #80]
    a(0xF94033E2)  # ldr x2, [sp, #96]
    a.call(python("PyErr_Restore"))
    a.mov(X0, gil_state)
    a.call(python("PyGILState_Release"))
    a.jump("cbz", "fall back", attempts)
    a.mov(X0, result)
    a.drop_frame()
    if links.throw:
        a.jump("tbnz, bit 63", "throw", X0)
    a.ret()

    a.label("fall back")
    for argument, kept in arguments:
        a.mov(argument, kept)
    a.drop_frame()
    a.go_to(links.fallback)

    if links.throw:
        a.label("throw")
        a(0x9240F800)  # and x0, x0, #0x7fffffffffffffff
        a.constant(X1, links.throw.type)
        a.constant(X2, links.throw.destructor)
        a.go_to(links.throw.function)
    return a.finish()


def recorder(*, counter: int, slots: int, capacity: int) -> Routine:
    a = _Assembler()
    a.jump("cbz", "done", X0)
    a.constant(X9, counter)
    a.label("count")
    a(0xC85F7D2B)  # ldxr x11, [x9]
    a(0x9100056C)  # add x12, x11, #1
    a(0xC80D7D2C)  # stxr w13, x12, [x9]
    a.jump("cbnz, 32 bits", "count", X13)  # another thread came between
    a.constant(X9, slots)
    a.constant(X10, capacity - 1)
    a(0x8A0A016B)  # and x11, x11, x10
    a(0x8B0B0D29)  # add x9, x9, x11, lsl #3
    a(0xC89FFD20)  # stlr x0, [x9]: after all that this thread wrote before
    a.label("done")
    a.ret()
    return a.finish()


def plain_allocator(*, malloc: int, fail: int) -> Routine:
    a = _Assembler()
    a.enter()
    a(0xF9002BFF)  # str xzr, [sp, #80]
    a.mov(X1, X0)
    a(0x910143E0)  # add x0, sp, #80
    a.call(malloc)
    a.mov(X9, X0)
    a(0xF9402BE0)  # ldr x0, [sp, #80]
    a.drop_frame()
    a.jump("cbnz, 32 bits", "fail", X9)
    a.ret()
    a.label("fail")
    a.go_to(fail)
    return a.finish()


def nothing() -> Routine:
    a = _Assembler()
    a.constant(X0, 0)
    a.ret()
    return a.finish()


def cache_flusher() -> Routine:
    """`void flush(start, stop)` lets instruction fetches see the code that was just written there.

    glibc has no such function. A step of one instruction suits any size of cache line.
    """
    a = _Assembler()
    a.mov(X9, X0)
    a.label("clean data")
    a(0xD50B7B29)  # dc cvau, x9
    a(0x91001129)  # add x9, x9, #4
    a(0xCB09002A)  # sub x10, x1, x9
    a.jump("cbnz", "clean data", X10)
    a(0xD5033B9F)  # dsb ish
    a.label("drop instructions")
    a(0xD50B7520)  # ic ivau, x0
    a(0x91001000)  # add x0, x0, #4
    a(0xCB00002A)  # sub x10, x1, x0
    a.jump("cbnz", "drop instructions", X10)
    a(0xD5033B9F)  # dsb ish
    a(0xD5033FDF)  # isb
    a.ret()
    return a.finish()
