"""Read a weight back from the device and compare it with its source, for AIMDO_VERIFY=1.

This is for a driver that loses writes, or whose memory changes by itself. It waits for the device every time.
"""

from __future__ import annotations

import numpy

from aimdo.backends.base import Backend
from aimdo.storage.copies import HostCopy, InMemory
from aimdo.util.sizes import MiB

_AT_ONCE = 16 * MiB


def first_difference(backend: Backend, copy: HostCopy, start: int, nbytes: int, address: int) -> int | None:
    """Return the offset in `copy` of the first of these bytes that differs at `address`, if any does."""
    source = copy.loan or copy.stored or InMemory(copy.address, copy)
    for at in range(0, nbytes, _AT_ONCE):
        expected, found = numpy.empty((2, min(_AT_ONCE, nbytes - at)), numpy.uint8)
        source.read(start + at, expected.data)
        backend.download(found.ctypes.data, address + at, len(found), backend.current_stream())
        if not numpy.array_equal(expected, found):
            return start + at + int((expected != found).argmax())
    return None
