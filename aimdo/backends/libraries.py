"""What is mapped into this process."""

from __future__ import annotations

import os
import re
import sys
from bisect import bisect_right

import psutil

_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) (...)[^/\n]*(.*)$", re.MULTILINE)


def _mappings() -> list[tuple[bytes, bytes, bytes, bytes]]:
    """The start, stop, permissions and path of each, on Linux. psutil reads `smaps`, which walks every page."""
    with open("/proc/self/maps", "rb") as maps:
        return _MAPPING.findall(maps.read())


def loaded(name: str) -> list[str]:
    """The paths of the libraries whose file names match the pattern `name`."""
    if sys.platform == "linux":
        paths = {os.fsdecode(path) for *_, path in _mappings() if path}
    else:
        paths = {each.path for each in psutil.Process().memory_maps()}  # type: ignore[attr-defined]
    return sorted(path for path in paths if re.match(name, os.path.basename(path), re.IGNORECASE))


class MappedFiles:
    """The addresses that show a file at the time when this is made. For Linux only."""

    def __init__(self) -> None:
        self._edges = [int(edge, 16) for start, stop, _, path in _mappings() if path for edge in (start, stop)]

    def __contains__(self, address: int) -> bool:
        return bisect_right(self._edges, address) % 2 == 1


def shows_file(address: int) -> bool:
    """Whether the memory at `address` is a mapping of a file. For Linux only."""
    return address in MappedFiles()


def permissions(address: int) -> bytes | None:
    """Such as b"r--", or `None` where nothing is mapped. For Linux only."""
    found = (mode for start, stop, mode, _ in _mappings() if int(start, 16) <= address < int(stop, 16))
    return next(found, None)
