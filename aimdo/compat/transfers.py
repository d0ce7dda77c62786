"""Move bytes between files, RAM and devices, for `comfy_aimdo.host_buffer`."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from aimdo.backends import platforms
from aimdo.backends.base import Backend
from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms.base import address_of
from aimdo.errors import DriverError
from aimdo.storage.reader import THREADS, Piece, ReadRing, Threads
from aimdo.util.sizes import MiB, round_up

AT_ONCE = 64 * MiB
_RING, _RING_CHUNK = 128 * MiB, 4 * MiB

threads = Threads()
_rings: dict[Backend, tuple[ReadRing, threading.Lock]] = {}
_lock = threading.RLock()


class OpenFile(NamedTuple):
    descriptor: int

    @classmethod
    def of(cls, file: Any) -> OpenFile:
        return cls(file if isinstance(file, int) else file.fileno())

    def read(self, start: int, target: memoryview) -> None:
        with _as_runtime_error(f"read at offset {start}"):
            count = platforms.current().read_into(self.descriptor, start, address_of(target), len(target))
        if count < len(target):
            raise RuntimeError(f"cannot read at offset {start + count}: the file ends there. Is it truncated?")

    def read_to_ram(self, offset: int, nbytes: int, address: int) -> None:
        """Read with all threads at once, because the caller is waiting."""
        threads.read(Piece(self, offset, nbytes), address, round_up(nbytes // THREADS + 1, MiB))

    def read_to_device(self, offset: int, nbytes: int, backend: Backend, address: int, stream: int) -> None:
        ring, lock = _ring(backend)
        with lock:
            ring.upload(Piece(self, offset, nbytes), address, stream)

    def write_from_ram(self, offset: int, nbytes: int, address: int) -> None:
        with _as_runtime_error(f"write at offset {offset}"):
            platforms.current().write_from(self.descriptor, offset, address, nbytes)

    def write_from_device(self, offset: int, nbytes: int, backend: Backend, address: int, stream: int) -> None:
        staging = Mapping(min(nbytes, AT_ONCE))
        for at in range(0, nbytes, AT_ONCE):
            count = min(AT_ONCE, nbytes - at)
            backend.download(staging.address, address + at, count, stream)
            self.write_from_ram(offset + at, count, staging.address)

    def drop_from_cache(self, offset: int, nbytes: int) -> None:
        threads.submit(platforms.current().drop_cached, self.descriptor, offset, nbytes)


@contextmanager
def _as_runtime_error(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RuntimeError(f"cannot {action}: {error}") from error


def _ring(backend: Backend) -> tuple[ReadRing, threading.Lock]:
    with _lock:
        if backend not in _rings:
            ring = ReadRing(backend, threads, _RING, _RING_CHUNK)
            with suppress(DriverError):  # then only speed is lost
                backend.lock_host(ring.memory.address, ring.memory.nbytes)
            _rings[backend] = ring, threading.Lock()
        return _rings[backend]


def close_rings() -> None:
    with _lock:
        while _rings:
            backend, (ring, lock) = _rings.popitem()
            with lock:
                ring.close()
                with suppress(DriverError):
                    backend.unlock_host(ring.memory.address)
