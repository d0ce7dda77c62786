"""Measure a device's link and its cost for a page. This takes 32 MiB, outside the budget, for some 20 ms."""

from __future__ import annotations

import ctypes
import statistics
from contextlib import ExitStack, suppress
from time import perf_counter

from aimdo.backends.base import Backend
from aimdo.backends.mappings import Mapping
from aimdo.errors import DriverError
from aimdo.lab.records import Hardware
from aimdo.sizes import MiB

_BYTES = 32 * MiB
_ROUNDS, _COPIES = 3, 8


def measure(backend: Backend) -> Hardware:
    """What cannot be measured, for lack of memory, keeps its default."""
    hardware = Hardware(backend.product(), overlaps=not backend.is_ram)
    with suppress(DriverError), ExitStack() as undo:
        source, address = Mapping(_BYTES), backend.reserve(_BYTES)
        undo.callback(backend.release, address, _BYTES)
        ctypes.memset(source.address, 1, _BYTES)
        backend.lock_host(source.address, _BYTES)
        undo.callback(backend.unlock_host, source.address)
        rounds = [_round(backend, address, source.address) for _ in range(_ROUNDS)]
        mapping, copying, unmapping = map(statistics.median, zip(*rounds, strict=True))
        hardware = hardware._replace(
            link=float(round(_COPIES * _BYTES / copying)),
            map_us=round(mapping * 1e6, 1),
            unmap_us=round(unmapping * 1e6, 1),
        )
    return hardware


def _round(backend: Backend, address: int, source: int) -> tuple[float, float, float]:
    backend.synchronize()
    start = perf_counter()
    backend.map(address, _BYTES)
    mapped = perf_counter()
    try:
        for _ in range(_COPIES):
            backend.upload(address, source, _BYTES, 0)
    finally:
        backend.synchronize()
        copied = perf_counter()
        backend.unmap(address, _BYTES)
    return mapped - start, copied - mapped, perf_counter() - copied
