"""Measure a device's link and the cost of mapping. This takes 32 MiB, outside the budget, for some 25 ms."""

import ctypes
import statistics
from contextlib import ExitStack
from time import perf_counter

from aimdo.backends.mappings import Mapping
from aimdo.core.addresses import AddressRange, OneAllocation
from aimdo.device import Device
from aimdo.util.sizes import MiB

_BYTES = 32 * MiB
_ROUNDS, _COPIES, _MAPPINGS = 3, 8, 15


def measure(device: Device) -> tuple[float, float, float]:
    """Return the bytes a second from page-locked memory, and the seconds to map a page and to unmap it."""
    backend = device.backend
    with ExitStack() as undo:
        kind = AddressRange if device.has_virtual_memory else OneAllocation
        source, whole = Mapping(_BYTES), kind(backend, _BYTES, _BYTES)
        undo.callback(whole.release)
        size = min(device.settings.page_size, _BYTES)
        undo.callback((page := kind(backend, size, size)).release)
        ctypes.memset(source.address, 1, _BYTES)
        backend.lock_host(source.address, _BYTES)
        undo.callback(backend.unlock_host, source.address)
        backend.synchronize()
        rounds = [_map_and_unmap(page) for _ in range(_MAPPINGS)]
        whole.map(range(1))
        copying = statistics.median(_copy(whole, source.address) for _ in range(_ROUNDS))
    mapping, unmapping = map(statistics.median, zip(*rounds, strict=True))
    return float(round(_COPIES * _BYTES / copying)), mapping, unmapping


def _map_and_unmap(page: AddressRange) -> tuple[float, float]:
    start = perf_counter()
    page.map(range(1))
    mapped = perf_counter()
    page.unmap(0)
    return mapped - start, perf_counter() - mapped


def _copy(page: AddressRange, source: int) -> float:
    start = perf_counter()
    try:
        for _ in range(_COPIES):
            page.backend.upload(page.address, source, _BYTES, 0)
    finally:
        page.backend.synchronize()
    return perf_counter() - start
