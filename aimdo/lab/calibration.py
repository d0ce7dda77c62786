"""Measure a device's link and the cost of mapping. This takes 32 MiB, outside the budget, for some 20 ms."""

import ctypes
import statistics
from contextlib import ExitStack
from time import perf_counter

from aimdo.backends.mappings import Mapping
from aimdo.core.addresses import AddressRange, OneAllocation
from aimdo.device import Device
from aimdo.util.sizes import MiB

_BYTES = 32 * MiB
_ROUNDS, _COPIES = 3, 8


def measure(device: Device) -> tuple[float, float, float]:
    """Return the bytes a second from page-locked memory, and the seconds to map a page and to unmap it."""
    backend = device.backend
    with ExitStack() as undo:
        kind = AddressRange if device.has_virtual_memory else OneAllocation
        source, page = Mapping(_BYTES), kind(backend, _BYTES, _BYTES)
        undo.callback(page.release)
        ctypes.memset(source.address, 1, _BYTES)
        backend.lock_host(source.address, _BYTES)
        undo.callback(backend.unlock_host, source.address)
        rounds = [_round(page, source.address) for _ in range(_ROUNDS)]
    mapping, copying, unmapping = map(statistics.median, zip(*rounds, strict=True))
    return float(round(_COPIES * _BYTES / copying)), mapping, unmapping


def _round(page: AddressRange, source: int) -> tuple[float, float, float]:
    backend = page.backend
    backend.synchronize()
    start = perf_counter()
    page.map(range(1))
    mapped = perf_counter()
    try:
        for _ in range(_COPIES):
            backend.upload(page.address, source, _BYTES, 0)
    finally:
        backend.synchronize()
    copied = perf_counter()
    page.unmap(0)
    return mapped - start, copied - mapped, perf_counter() - copied
