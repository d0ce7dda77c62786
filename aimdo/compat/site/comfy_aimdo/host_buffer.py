"""A stack of host memory at a fixed address, and transfers between files and devices.

Nothing here takes a pager's lock, so a page-out callback may use all of it.
"""

import functools
import threading
import weakref
from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from aimdo.backends import platforms
from aimdo.backends.base import Backend
from aimdo.compat import state, transfers
from aimdo.compat.transfers import AT_ONCE, OpenFile
from aimdo.errors import DriverError
from aimdo.util.sizes import MiB, format_size, round_up

__getattr__ = functools.partial(state.lib_attribute, __name__)

_STEP = 2 * MiB  # a huge page
_WARMED_AT_ONCE = 4 * MiB
_MOST_AHEAD = 12 * _WARMED_AT_ONCE  # that keeps the threads busy, and more only takes RAM
_COMMITTED_AT_ONCE = 256 * MiB  # each commit holds up the threads that are faulting pages in


class _Memory:
    """A buffer's reservation. It outlives the buffer while it is page-locked, or a thread is warming it."""

    def __init__(self, nbytes: int) -> None:
        self._platform = platform = platforms.current()
        self.nbytes = round_up(nbytes, _STEP)
        self.address = platform.reserve(self.nbytes)
        weakref.finalize(self, platform.release, self.address, self.nbytes).atexit = False
        self.starts: set[int] = set()  # where a page-lock may begin: the caller makes its own, chunk by chunk
        self._committed = self._warmed = 0
        self._warming: deque[tuple[int, Future[object]]] = deque()  # with the offset at which each begins

    def grow(self, nbytes: int, prewarm: int) -> None:
        """Commit memory, and have threads fault its pages in. Page-locking would fault them in one by one."""
        platform, stop = self._platform, min(round_up(nbytes + prewarm, _STEP), self.nbytes)
        if stop > self._committed:
            more = min(round_up(stop, _COMMITTED_AT_ONCE), self.nbytes) - self._committed
            platform.commit(self.address + self._committed, more)
            platform.prefer_large_pages(self.address + self._committed, more)
            self._committed += more
        for at in range(self._warmed, stop, _WARMED_AT_ONCE):
            count = min(_WARMED_AT_ONCE, stop - at)
            self._warming.append((at, transfers.threads.submit(self._warm, at, count)))
            self._warmed = at + count
        while self._warming and self._warming[0][0] < nbytes:
            self._warming.popleft()[1].result()

    def _warm(self, offset: int, nbytes: int) -> None:
        self._platform.warm(self.address + offset, nbytes)

    def unlock_from(self, offset: int) -> None:
        """Undo the page-locks from `offset` on. If one outlived its memory, copies would read the old pages."""
        starts, backends = {each for each in self.starts if each >= offset}, [d.backend for d in state.devices()]
        self.starts -= starts
        for backend in backends:
            if starts and backend.can_wait():
                backend.synchronize()
        for start in starts if backends else ():
            with suppress(DriverError):  # it was not locked
                backends[0].unlock_host(self.address + start)

    def shrink(self, nbytes: int) -> None:
        wait([future for _, future in self._warming if not future.cancel()])
        self._warming.clear()
        self.unlock_from(nbytes)
        keep = round_up(nbytes, _STEP)
        if keep < self._committed:
            self._platform.decommit(self.address + keep, self._committed - keep)
            self._committed, self._warmed = keep, min(self._warmed, keep)

    def retire(self) -> None:
        """Unlock it all, as a finaliser. That may run on a warming thread, or in a capture, where it defers."""
        for _, future in self._warming:
            future.cancel()
        if busy := [device for device in state.devices() if not device.backend.can_wait()]:
            busy[0].lock.deferred.append(lambda: self.unlock_from(0))
        else:
            self.unlock_from(0)


class HostBuffer:
    def __init__(self, size: int, prewarm: int = 0, max_grow_size: int = 0, mark_cold: bool = True) -> None:
        """`prewarm` bytes past the end are made ready. `mark_cold` drops what is read from the system's cache."""
        size, self.prewarm = state.to_bytes(size), state.to_bytes(prewarm)
        self.size = self._last_chunk = 0
        self._capacity = max(size, state.to_bytes(max_grow_size)) + self.prewarm
        self._mark_cold = mark_cold
        self._memory: _Memory | None = None
        self._lock = threading.RLock()
        if size:
            self.extend(size)

    def get_raw_address(self) -> int:
        return self._memory.address if self._memory and self.size else 0

    def extend(self, size: int, reallocate: bool = False, register: bool = True) -> int:
        """Append exactly `size` bytes, in the place of the last chunk with `reallocate`. Return their address."""
        size = state.to_bytes(size)
        with self._lock:
            start = self._last_chunk if reallocate else self.size
            if start + size > self._capacity:
                raise RuntimeError(
                    f"cannot extend a host buffer to {format_size(start + size)}, past the "
                    f"{format_size(self._capacity)} that it reserved. Raise `max_grow_size`."
                )
            if start < self.size:
                self.truncate(start)
            if size:
                memory = self._memory = self._memory or self._reserve()
                memory.grow(start + size, min(self.prewarm, _MOST_AHEAD))
                if register and state.cards:
                    state.device_of(None).backend.lock_host(memory.address + start, size)
                memory.starts.add(start)
                self.size, self._last_chunk = start + size, start
            return self.get_raw_address() + start

    def _reserve(self) -> _Memory:
        memory = _Memory(self._capacity)
        weakref.finalize(self, memory.retire).atexit = False
        return memory

    def truncate(self, size: int, do_unregister: bool = True) -> None:
        """Shrink to `size`, and unlock the chunks cut off. `do_unregister` also undoes a lock made at `size`."""
        size = state.to_bytes(size)
        with self._lock:
            if not self._memory or size >= self.size:
                raise RuntimeError(f"cannot truncate a host buffer of {self.size} bytes to {size}.")
            if do_unregister:
                self._memory.starts.add(size)
            self._memory.shrink(size)
            self.size, self._last_chunk = size, max(self._memory.starts, default=size)

    def register(self, offset: int, size: int) -> None:
        with self._lock:
            state.device_of(None).backend.lock_host(self._address(offset, size), int(size))
            assert self._memory is not None
            self._memory.starts.add(int(offset))

    def unregister(self, offset: int) -> None:
        state.device_of(None).backend.unlock_host(self._address(offset, 1))

    def read_file_slice(
        self,
        file_obj: Any,
        file_offset: int,
        size: int,
        offset: int = 0,
        stream: int | None = 0,
        device_ptr: int | None = 0,
        device: int | None = -1,
    ) -> None:
        """Read into the buffer. With `device_ptr`, also upload each piece on `stream` while the next is read."""
        file, file_offset, size = OpenFile.of(file_obj), state.to_bytes(file_offset), state.to_bytes(size)
        for at in range(0, size, AT_ONCE):
            count, address = min(AT_ONCE, size - at), self._address(offset, size) + at
            file.read_to_ram(file_offset + at, count, address)
            if device_ptr:
                _backend(device).upload(int(device_ptr) + at, address, count, int(stream or 0))
        if self._mark_cold and size:
            file.drop_from_cache(file_offset, size)

    def _address(self, offset: int, size: int) -> int:
        if not 0 <= offset <= offset + size <= self.size or not self.size:
            raise RuntimeError(f"{size} bytes at offset {offset} are not in a host buffer of {self.size} bytes.")
        return self.get_raw_address() + int(offset)


def _backend(device: int | None) -> Backend:
    return state.device_of(None if device == -1 else device).backend


def read_file_to_device(
    file_obj: Any, file_offset: int, size: int, stream: int, device_ptr: int, device: int, mark_cold: bool = True
) -> None:
    """Read through page-locked memory, and return once the uploads are queued on `stream`."""
    file, file_offset = OpenFile.of(file_obj), state.to_bytes(file_offset)
    if size := state.to_bytes(size):
        file.read_to_device(file_offset, size, _backend(device), int(device_ptr), int(stream or 0))
        if mark_cold:
            file.drop_from_cache(file_offset, size)


def write_device_to_file(
    file_obj: Any, file_offset: int, size: int, stream: int, device_ptr: int, device: int
) -> None:
    """Wait for the work on `stream`, write the bytes, and return when they are written."""
    file, file_offset = OpenFile.of(file_obj), state.to_bytes(file_offset)
    if size := state.to_bytes(size):
        file.write_from_device(file_offset, size, _backend(device), int(device_ptr), int(stream or 0))


def write_host_to_file(file_obj: Any, file_offset: int, size: int, host_ptr: int) -> None:
    if size := state.to_bytes(size):
        OpenFile.of(file_obj).write_from_ram(state.to_bytes(file_offset), size, int(host_ptr))


def cleanup_file_reader() -> None:
    transfers.close_rings()
