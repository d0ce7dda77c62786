"""What the machine code of every processor has in common."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

ATTEMPTS = 8  # how many times a gate calls a callback that raises


class Routine(NamedTuple):
    code: bytes
    unwind_info: bytes = b""  # tells Windows how to walk past its stack frame, if it has one


class Throw(NamedTuple):
    """`__cxa_throw`, and what to pass to it after the exception."""

    function: int
    type: int
    destructor: int


class GateLinks(NamedTuple):
    """The addresses that are written into a gate."""

    is_open: int  # a byte
    callback: int  # a Python object
    signature: int  # a C string
    fallback: int
    python: Callable[[str], int]  # finds a function of the C API
    throw: Throw | None


class Variant(Protocol):
    """The routines for one processor and calling convention. `trampoline.py` says what they are for."""

    def gate(self, links: GateLinks) -> Routine:
        """Call a Python function. With `links.throw`, a result that has bit 63 set is an exception to throw.

        The frame is gone before a throw or a fallback, so the C++ unwinder never meets code without tables.
        """

    def recorder(self, *, counter: int, slots: int, capacity: int) -> Routine:
        """Append the first argument, unless it is null, to a ring of `capacity` words: a power of two."""

    def plain_allocator(self, *, malloc: int, fail: int) -> Routine:
        """Wrap `status malloc(void**, size)` as `void* allocate(size)`. On failure, jump to `fail` to throw."""

    def nothing(self) -> Routine:
        """Do nothing, and return 0."""


class Assembler:
    """Collects code and resolves jumps to labels. A subclass for each processor adds the instructions."""

    def __init__(self) -> None:
        self.code = bytearray()
        self._labels: dict[str, int] = {}
        self._jumps: list[tuple[int, str, Callable[[int], int]]] = []

    def label(self, name: str) -> None:
        self._labels[name] = len(self.code)

    def refer_to(self, label: str, encode: Callable[[int], int]) -> None:
        """Add a 32-bit word, which `encode` will make from the distance in bytes from the word to `label`."""
        self._jumps.append((len(self.code), label, encode))
        self.code += bytes(4)

    def finish(self) -> Routine:
        for start, label, encode in self._jumps:
            self.code[start : start + 4] = encode(self._labels[label] - start).to_bytes(4, "little")
        return Routine(bytes(self.code))
