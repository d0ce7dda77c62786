"""The files that are mapped into this process."""

from __future__ import annotations

import os
import re
import sys

import psutil

_FILE_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) [^/\n]+ (/.*)$", re.MULTILINE)


def _file_mappings() -> list[tuple[bytes, bytes, bytes]]:
    """psutil reads `smaps` for this, which walks every page."""
    with open("/proc/self/maps", "rb") as maps:
        return _FILE_MAPPING.findall(maps.read())


def loaded(name: str) -> list[str]:
    """The paths of the libraries whose file names match the pattern `name`."""
    if sys.platform == "linux":
        paths = {os.fsdecode(path) for _, _, path in _file_mappings()}
    else:
        paths = {each.path for each in psutil.Process().memory_maps()}  # type: ignore[attr-defined]
    return sorted(path for path in paths if re.match(name, os.path.basename(path), re.IGNORECASE))


def shows_file(address: int) -> bool:
    """Whether the memory at `address` is a mapping of a file. For Linux only."""
    return any(int(start, 16) <= address < int(stop, 16) for start, stop, _ in _file_mappings())
