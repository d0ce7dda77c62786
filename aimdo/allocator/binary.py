"""What the readers of ELF and of PE share: a library's file, read by the addresses that it has once loaded.

An address here counts from the library's load address. Nothing in a file is trusted: every read is checked,
none is larger than a header or a name, and tables that are searched again and again have a limit.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from aimdo.errors import DriverError

MOST_SEGMENTS = 96  # the limit that the PE format states. ELF libraries have about ten


class Segment(NamedTuple):
    address: int
    size: int  # of the part that is in the file
    offset: int


class Binary:
    """Its methods raise `ValueError` for what lies outside the file. The format's reader fills `segments`."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self.segments: list[Segment] = []

    def unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        self._check(offset, struct.calcsize(layout))
        return struct.unpack_from(layout, self._data, offset)

    def table(self, layout: str, offset: int, nbytes: int) -> Iterator[tuple[Any, ...]]:
        self._check(offset, nbytes)
        row = struct.Struct(layout)
        for start in range(offset, offset + nbytes - row.size + 1, row.size):
            yield row.unpack_from(self._data, start)

    def text(self, offset: int, most: int) -> bytes:
        """The C string at `offset`, or its first `most` bytes."""
        self._check(offset, 1)
        return self._data[offset : offset + most].partition(b"\0")[0]

    def offset_of(self, address: int, nbytes: int = 1) -> int:
        for segment in self.segments:
            if segment.address <= address <= segment.address + segment.size - nbytes:
                return segment.offset + address - segment.address
        raise ValueError(f"none of its segments holds {nbytes} bytes at {address:#x}")

    def _check(self, offset: int, nbytes: int) -> None:
        if offset + nbytes > len(self._data):
            raise ValueError(f"it ends at byte {len(self._data)}, and refers to byte {offset + nbytes}")


@contextmanager
def opened(path: str) -> Iterator[Binary]:
    """A `ValueError` in the block becomes a `DriverError` that names the file."""
    try:
        if not os.path.isfile(path):  # opening a pipe would wait
            raise ValueError("there is no such file")
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield Binary(data)
    except (OSError, ValueError) as error:
        raise DriverError(f"cannot read the imports of {path}: {error}") from error
