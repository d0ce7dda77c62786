"""What is mapped into this process."""

from __future__ import annotations

import os
import re
import sys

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


def shows_file(address: int) -> bool:
    """Whether the memory at `address` is a mapping of a file. For Linux only."""
    return any(path and int(start, 16) <= address < int(stop, 16) for start, stop, _, path in _mappings())


def permissions(address: int) -> bytes | None:
    """Such as b"r--", or `None` where nothing is mapped. For Linux only."""
    found = (mode for start, stop, mode, _ in _mappings() if int(start, 16) <= address < int(stop, 16))
    return next(found, None)
