"""An emulated processor that calls one routine, and holds it to a calling convention.

The conventions are written out here from their specifications, apart from the code that they check.
"""

import struct
from dataclasses import dataclass

import unicorn
from unicorn import arm64_const, x86_const

# Each 16 bits differ, so that a constant which is loaded in parts is loaded whole.
CODE, STUBS, DATA, STACK = (0x7F12_3456_0000 + n * 0x10000 for n in range(4))
TOP = STACK + 0x8000
RETURN = STUBS + 0xF00
JUNK = 0xBAD0_BAD1_BAD2_BADF


@dataclass
class Convention:
    arguments: list
    preserved: list
    scratch: list
    shadow: int = 0  # bytes above the return address that belong to the callee
    is_arm: bool = False


def x(*span):
    return [f"x{n}" for n in range(*span)]


SYSTEM_V = Convention(
    arguments=["rdi", "rsi", "rdx", "rcx", "r8", "r9"],
    preserved=["rbx", "rbp", "r12", "r13", "r14", "r15"],
    scratch=["rax", "r10", "r11"],
)
WINDOWS = Convention(
    arguments=["rcx", "rdx", "r8", "r9"],
    preserved=[*SYSTEM_V.preserved, "rsi", "rdi"],
    scratch=SYSTEM_V.scratch,
    shadow=32,
)
AARCH64 = Convention(arguments=x(8), preserved=x(19, 30), scratch=x(8, 19), is_arm=True)


class Processor:
    def __init__(self, convention):
        self.convention = convention
        if convention.is_arm:
            self.cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
            self._result, self._sp, self._pc, ret = "x0", "sp", "pc", bytes.fromhex("c0035fd6")
        else:
            self.cpu = unicorn.Uc(unicorn.UC_ARCH_X86, unicorn.UC_MODE_64)
            self._result, self._sp, self._pc, ret = "rax", "rsp", "rip", b"\xc3\xc3\xc3\xc3"
        self.cpu.mem_map(CODE, 0x20000, unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC)
        self.cpu.mem_map(DATA, 0x20000, unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE)
        self.cpu.mem_write(STUBS, ret * 0x400)
        self.cpu.hook_add(unicorn.UC_HOOK_CODE, self._enter_stub, begin=STUBS, end=RETURN - 1)
        self._stubs = {}
        self.calls = []  # the name and the arguments of each call to a stub
        self.on_call = lambda: None

    def _number(self, name):
        names, prefix = (arm64_const, "ARM64") if self.convention.is_arm else (x86_const, "X86")
        return getattr(names, f"UC_{prefix}_REG_{name.upper()}")

    def __getitem__(self, register):
        return self.cpu.reg_read(self._number(register))

    def __setitem__(self, register, value):
        self.cpu.reg_write(self._number(register), value)

    def read(self, address):
        return struct.unpack("<Q", self.cpu.mem_read(address, 8))[0]

    def write(self, address, *words):
        self.cpu.mem_write(address, struct.pack(f"<{len(words)}Q", *words))

    def stub(self, name, arity, function=lambda *_: None, *, tail=False):
        """The address of a function, which spoils all that a callee may. A `tail` one must be jumped to."""
        address = STUBS + 16 * len(self._stubs)
        self._stubs[address] = name, arity, function, tail
        return address

    def _enter_stub(self, cpu, address, size, _):
        name, arity, function, tail = self._stubs[address]
        convention = self.convention
        stack = self[self._sp] + (0 if convention.is_arm else 8)  # as it was before the call
        assert stack % 16 == 0, f"the stack is not aligned for {name}"
        if tail:
            assert (self["x30"] if convention.is_arm else self.read(stack - 8)) == RETURN
            self._check_caller(stack)
        else:
            self.on_call()
        on_stack = [self.read(stack + convention.shadow + 8 * n) for n in range(arity)]
        arguments = [*(self[register] for register in convention.arguments), *on_stack][:arity]
        self.calls.append((name, *arguments))
        result = function(*arguments)

        owned = convention.shadow // 8 + max(arity - len(convention.arguments), 0)
        self.write(stack, *[JUNK] * owned)
        self.write(self[self._sp] - 256, *[JUNK] * 32)
        self._spoil_registers()
        self[self._result] = JUNK if result is None else result

    def _spoil_registers(self):
        for register in self.convention.arguments + self.convention.scratch:
            self[register] = JUNK

    def _check_caller(self, stack):
        assert stack == TOP
        assert {register: self[register] for register in self.preserved} == self.preserved
        assert [self.read(TOP + self.convention.shadow + 8 * n) for n in range(16)] == [JUNK] * 16

    def load(self, routine):
        self.routine = routine
        self.cpu.mem_write(CODE, routine.code)

    def call(self, *arguments):
        self.calls.clear()
        self._spoil_registers()
        self.preserved = {register: 0x5AFE << 48 | n for n, register in enumerate(self.convention.preserved)}
        for register, value in [*self.preserved.items(), *zip(self.convention.arguments, arguments, strict=False)]:
            self[register] = value
        self.write(TOP - 512, *[JUNK] * 128)
        if self.convention.is_arm:
            self["sp"], self["x30"] = TOP, RETURN
        else:
            self["rsp"] = TOP - 8
            self.write(TOP - 8, RETURN)
        self.cpu.emu_start(CODE, RETURN, count=10_000)
        assert self[self._pc] == RETURN
        self._check_caller(self[self._sp])
        return self[self._result]
