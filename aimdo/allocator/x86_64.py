"""The trampoline's machine code for x86-64, in the calling conventions of System V (Linux) and of Windows.

One description serves both, because it keeps the stricter rule of each. A frame starts with the 32 bytes that
a Windows callee may overwrite. rsi and rdi, which Windows preserves, are used only as System V's arguments.
Frames are entered and left by the only sequences that Windows can unwind.
"""

import struct

from aimdo.allocator.assembler import ATTEMPTS, Assembler, GateLinks, Routine

RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, R12, R13, R14, R15 = range(16)

_SHADOW = 32
_UWOP_PUSH_NONVOL, _UWOP_ALLOC_SMALL = 0, 2


class _Assembler(Assembler):
    """Takes instructions in hex, and has methods for those whose registers depend on the convention."""

    def __init__(self) -> None:
        super().__init__()
        self._saved: tuple[int, ...] = ()
        self._frame = 0
        self._prologue: list[bytes] = []  # for each instruction: where it ends, and what it does

    def __call__(self, instruction: str, operand: bytes = b"") -> None:
        self.code += bytes.fromhex(instruction) + operand

    def _between(self, opcode: int, register: int, other: int) -> None:
        self.code += bytes([0x48 | register >> 3 << 2 | other >> 3, opcode, 0xC0 | register % 8 << 3 | other % 8])

    def _on_stack(self, opcode: int, register: int, offset: int) -> None:
        self.code += bytes([0x48 | register >> 3 << 2, opcode, 0x44 | register % 8 << 3, 0x24, offset])

    def _push_or_pop(self, opcode: int, register: int) -> None:
        self("41" if register >= R8 else "", bytes([opcode | register % 8]))

    def mov(self, to: int, source: int) -> None:
        self._between(0x89, source, to)  # mov to, source

    def test(self, register: int) -> None:
        self._between(0x85, register, register)  # test register, register

    def constant(self, to: int, value: int) -> None:
        self.code += struct.pack("<BBQ", 0x48 | to >> 3, 0xB8 | to % 8, value)  # mov to, value

    def load(self, to: int, offset: int) -> None:
        self._on_stack(0x8B, to, offset)  # mov to, [rsp+offset]

    def store(self, offset: int, source: int) -> None:
        self._on_stack(0x89, source, offset)  # mov [rsp+offset], source

    def lea(self, to: int, offset: int) -> None:
        self._on_stack(0x8D, to, offset)  # lea to, [rsp+offset]

    def jump(self, kind: str, label: str) -> None:
        self({"jmp": "e9", "jc": "0f82", "jz": "0f84", "jnz": "0f85"}[kind])
        self.refer_to(label, lambda distance: (distance - 4) % (1 << 32))

    def call(self, address: int) -> None:
        self.constant(R11, address)
        self("41ffd3")  # call r11

    def enter(self, saved: tuple[int, ...], frame: int) -> None:
        """Start a routine. With the return address, `saved` and `frame` must make a multiple of 16 bytes."""
        self._saved, self._frame = saved, frame
        for register in saved:
            self._push_or_pop(0x50, register)  # push register
            self._prologue.append(bytes([len(self.code), register << 4 | _UWOP_PUSH_NONVOL]))
        self("4883ec", bytes([frame]))  # sub rsp, frame
        self._prologue.append(bytes([len(self.code), (frame // 8 - 1) << 4 | _UWOP_ALLOC_SMALL]))

    def _drop_frame(self) -> None:
        self("4883c4", bytes([self._frame]))  # add rsp, frame
        for register in reversed(self._saved):
            self._push_or_pop(0x58, register)  # pop register

    def leave(self) -> None:
        self._drop_frame()
        self("c3")  # ret

    def leave_for(self, address: int) -> None:
        self.constant(R11, address)
        self._drop_frame()
        self("49ffe3")  # jmp r11, with the REX.W by which Windows knows the end of an epilogue

    def finish(self) -> Routine:
        routine, steps = super().finish(), self._prologue[::-1]
        if not steps:
            return routine
        header = bytes([1, steps[0][0], len(steps), 0])  # version, bytes of prologue, steps, no frame pointer
        return Routine(routine.code, header + b"".join(steps) + bytes(len(steps) % 2 * 2))


class Convention:
    """A `Variant`, for the convention that passes its first arguments in `registers`."""

    def __init__(self, *registers: int) -> None:
        self._registers = registers

    def gate(self, links: GateLinks) -> Routine:
        a, python = _Assembler(), links.python
        first, second, third, fourth, *more = self._registers
        arguments = (first, R12), (second, R13), (third, R14)  # and where each is kept
        saved_error = (first, 40), (second, 48), (third, 56)  # its type, value and traceback, in the frame
        gil_state, result = 64, 72

        a.enter(saved=(RBX, RBP, R12, R13, R14, R15), frame=88)
        for argument, kept in arguments:
            a.mov(kept, argument)
        a.constant(RAX, links.is_open)
        a("803800")  # cmp byte [rax], 0
        a.jump("jz", "fall back")
        a("4531ff")  # xor r15d, r15d: the type of an exception that escaped from the callback
        a("bd", struct.pack("<I", ATTEMPTS))  # mov ebp, ATTEMPTS
        a.call(python("PyGILState_Ensure"))
        a.store(gil_state, RAX)
        for argument, offset in saved_error:
            a.lea(argument, offset)
        a.call(python("PyErr_Fetch"))

        a.label("attempt")
        a.constant(first, links.callback)
        a.constant(second, links.signature)
        a.mov(third, R12)
        a.mov(fourth, R13)
        if more:
            a.mov(more[0], R14)
        else:
            a.store(_SHADOW, R14)
        a("31c0")  # xor eax, eax: no vector arguments
        a.call(python("PyObject_CallFunction"))
        a.test(RAX)
        a.jump("jnz", "answered")
        a.call(python("PyErr_Occurred"))
        a.mov(R15, RAX)
        a.mov(first, RAX)
        a.call(python("Py_IncRef"))
        a.call(python("PyErr_Clear"))
        a("ffcd")  # dec ebp
        a.jump("jnz", "attempt")
        a.jump("jmp", "leave Python")

        a.label("answered")
        a.mov(RBX, RAX)
        a.mov(first, RAX)
        a.call(python("PyLong_AsUnsignedLongLongMask"))
        a.store(result, RAX)
        a.mov(first, RBX)
        a.call(python("Py_DecRef"))

        a.label("leave Python")
        a.test(R15)
        a.jump("jz", "nothing escaped")
        a.call(python("PyThread_get_thread_ident"))
        a.mov(first, RAX)
        a.mov(second, R15)
        a.call(python("PyThreadState_SetAsyncExc"))
        a.label("nothing escaped")
        for argument, offset in saved_error:
            a.load(argument, offset)
        a.call(python("PyErr_Restore"))
        a.load(first, gil_state)
        a.call(python("PyGILState_Release"))
        a.test(RBP)  # were all attempts used up?
        a.jump("jz", "fall back")
        a.load(RAX, result)
        if links.throw:
            a("480fbaf03f")  # btr rax, 63
            a.jump("jc", "throw")
        a.leave()

        a.label("fall back")
        for argument, kept in arguments:
            a.mov(argument, kept)
        a.leave_for(links.fallback)

        if links.throw:
            a.label("throw")
            a.mov(first, RAX)
            a.constant(second, links.throw.type)
            a.constant(third, links.throw.destructor)
            a.leave_for(links.throw.function)
        return a.finish()

    def recorder(self, *, counter: int, slots: int, capacity: int) -> Routine:
        a = _Assembler()
        a.mov(R10, self._registers[0])
        a.test(R10)
        a.jump("jz", "done")
        a.constant(RCX, counter)
        a("b801000000")  # mov eax, 1
        a("f0480fc101")  # lock xadd [rcx], rax
        a("25", struct.pack("<I", capacity - 1))  # and eax, capacity - 1
        a.constant(RCX, slots)
        a("4c8914c1")  # mov [rcx+rax*8], r10
        a.label("done")
        a("c3")  # ret
        return a.finish()

    def plain_allocator(self, *, malloc: int, fail: int) -> Routine:
        a, pointer = _Assembler(), _SHADOW
        first, second = self._registers[:2]
        a.enter(saved=(), frame=40)
        a("31c0")  # xor eax, eax
        a.store(pointer, RAX)
        a.mov(second, first)
        a.lea(first, pointer)
        a.call(malloc)
        a("85c0")  # test eax, eax
        a.jump("jnz", "fail")
        a.load(RAX, pointer)
        a.leave()
        a.label("fail")
        a.leave_for(fail)
        return a.finish()

    def nothing(self) -> Routine:
        return Routine(bytes.fromhex("31c0 c3"))  # xor eax, eax; ret


SYSTEM_V = Convention(RDI, RSI, RDX, RCX, R8, R9)
WINDOWS = Convention(RCX, RDX, R8, R9)
