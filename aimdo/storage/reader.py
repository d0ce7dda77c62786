"""Read files with several threads, into memory or, through a page-locked ring, on to the device.

One thread reads a cached file at a fraction of the speed of many. The threads only read: every driver call is
made by the caller, who never holds the pager's lock while it waits for them.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from time import perf_counter
from typing import NamedTuple, Protocol

from aimdo.backends.base import Backend
from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms.base import bytes_at
from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.storage import aio
from aimdo.util.sizes import KiB, MiB

THREADS = min(14, max(4, (os.cpu_count() or 1) - 2))  # the model needs a core too
CHUNK = 8 * MiB  # each chunk costs a few thread switches
_FEWEST_SLOTS = 16


class Readable(Protocol):
    def read(self, start: int, target: memoryview) -> None: ...


class Piece(NamedTuple):
    source: Readable
    start: int
    nbytes: int


def _chunks(piece: Piece, size: int) -> Iterator[Piece]:
    source, start, nbytes = piece
    return (Piece(source, start + at, min(size, nbytes - at)) for at in range(0, nbytes, size))


def _is_first_read(piece: Piece) -> bool:
    """Return whether the piece has yet to be hashed, which only a Python thread can do as it reads."""
    extent = getattr(piece.source, "verbatim", None)  # only a `Stored` has it, and importing that imports torch
    return extent is not None and not extent.file.was_used(extent.key, extent.offset + piece.start, piece.nbytes)


class Threads:
    """A pool of reader threads, which starts at its first use, and again in a forked child."""

    def __init__(self, count: int = THREADS) -> None:
        self._pool: ThreadPoolExecutor | None = None
        self._count, self._process = count, 0

    def submit(self, work: Callable[..., object], *args: object) -> Future[object]:
        if self._pool is None or self._process != os.getpid():  # a forked child has no threads
            self._pool, self._process = ThreadPoolExecutor(self._count, "aimdo reader"), os.getpid()
        try:
            return self._pool.submit(work, *args)
        except RuntimeError:  # the main thread has ended, and with it the pool
            done: Future[object] = Future()
            done.set_result(work(*args))
            return done

    def spread(
        self,
        work: Callable[[int, int], object],
        nbytes: int,
        chunk: int = CHUNK,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> list[object]:
        """Call `work(start, count)` over `nbytes`, while this thread does `meanwhile`.

        However this ends, no thread is still running `work` afterwards.
        """
        if nbytes <= chunk:
            meanwhile()
            return [work(0, nbytes)]
        futures: list[Future[object]] = []
        results = []
        try:
            with Uninterrupted():
                futures += [self.submit(work, at, min(chunk, nbytes - at)) for at in range(0, nbytes, chunk)]
            meanwhile()
            for future in futures:
                with Uninterrupted():  # an exception within `result` could leave the future's lock held
                    results.append(future.result())
            return results
        except BaseException:
            with Uninterrupted():
                wait([future for future in futures if not future.cancel()])
            raise

    def read(self, piece: Piece, address: int, chunk: int = CHUNK) -> None:
        source, start, nbytes = piece
        self.spread(lambda at, count: source.read(start + at, bytes_at(address + at, count)), nbytes, chunk)

    def close(self) -> None:
        if self._pool and self._process == os.getpid():
            self._pool.shutdown(wait=False, cancel_futures=True)
        self._pool = None


class _Slot(NamedTuple):
    address: int
    event: int  # marks the end of the latest copy from it


class _Read(NamedTuple):
    chunk: Piece
    slot: _Slot
    future: Future[object] | aio.Read


class ReadRing:
    """Uploads from files through a ring of slots. A slot is free, then read into, then copied from."""

    def __init__(self, backend: Backend, threads: Threads, nbytes: int, chunk: int = CHUNK) -> None:
        self._backend, self._threads = backend, threads
        self.waited = 0.0  # seconds, for reads
        self._chunk = min(chunk, nbytes // _FEWEST_SLOTS // (4 * KiB) * (4 * KiB))
        self.memory = Mapping(nbytes // self._chunk * self._chunk)
        self._starts = range(self.memory.address, self.memory.address + self.memory.nbytes, self._chunk)
        self._slots: list[_Slot] = []  # made at the first use, so that `close` gets them whatever fails
        self._free: list[_Slot] = []
        self._aio, self._process = aio.Aio(THREADS, len(self._starts)), os.getpid()
        self._reading: deque[_Read] = deque()
        self._copying: deque[_Slot] = deque()
        # The pieces that are expected, in order, and those of their chunks whose reads have not begun.
        self._pieces: deque[Piece] = deque()
        self._waiting: deque[Piece] = deque()

    def expect(self, pieces: Iterable[Piece]) -> None:
        """Begin to read what will be uploaded next."""
        with Uninterrupted():
            self._drop_parents_reads()
            for index, piece in enumerate(pieces):
                if index < len(self._pieces) and self._pieces[index] != piece:
                    self._forget(index)
                if index == len(self._pieces):
                    self._append(piece)
                if len(self._waiting) > len(self._slots):
                    break
            self._start_reads()

    def upload(self, piece: Piece, address: int, stream: int) -> None:
        backend = self._backend
        try:
            with Uninterrupted():
                self._drop_parents_reads()
                if piece not in self._pieces:
                    self._forget(0)
                    self._append(piece)
                while self._pieces[0] != piece:
                    self._skip_first()
            for chunk in _chunks(piece, self._chunk):
                with Uninterrupted():  # for one read, at most
                    if not (self._reading or self._free):
                        backend.finish(self._copying[0].event)
                    self._start_reads()
                    _, slot, future = self._reading[0]
                    try:
                        began = perf_counter()
                        future.result()
                        self.waited += perf_counter() - began
                    except OSError:
                        if not isinstance(future, Future):  # an `aio.Read` has just tried again by itself
                            raise
                        self._read(chunk, slot)  # it was read ahead, perhaps long ago
                    backend.upload(address + chunk.start - piece.start, slot.address, chunk.nbytes, stream)
                    backend.record(slot.event, stream)
                    self._copying.append(self._reading.popleft().slot)
            self._pieces.popleft()
        except BaseException:
            self.reset()
            raise

    def reset(self) -> None:
        """Cancel all reads and free all slots, from whatever state an exception has left."""
        with Uninterrupted():
            self._drop_parents_reads()
            while self._reading:
                self._cancel(self._reading.pop())
            self._pieces.clear()
            self._waiting.clear()
            self._backend.synchronize()
            self._copying.clear()
            self._free = list(self._slots)

    def close(self) -> None:
        self.reset()
        self._free.clear()
        while self._slots:
            self._backend.destroy_event(self._slots.pop().event)

    def _drop_parents_reads(self) -> None:
        """In a forked child, forget the reads in progress. Their threads exist only in the parent."""
        if self._process != os.getpid():
            self._aio.abandon()
            self._aio, self._process = aio.Aio(THREADS, len(self._starts)), os.getpid()
            self._free += [read.slot for read in self._reading]
            for queue in self._reading, self._pieces, self._waiting:
                queue.clear()

    def _append(self, piece: Piece) -> None:
        for address in self._starts[len(self._slots) :]:
            self._slots.append(_Slot(address, self._backend.create_event()))
            self._free.append(self._slots[-1])
        self._pieces.append(piece)
        self._waiting += _chunks(piece, self._chunk)

    def _skip_first(self) -> None:
        for _ in _chunks(self._pieces.popleft(), self._chunk):
            self._cancel(self._reading.popleft()) if self._reading else self._waiting.popleft()

    def _forget(self, keep: int) -> None:
        while len(self._pieces) > keep:
            for _ in _chunks(self._pieces.pop(), self._chunk):
                self._waiting.pop() if self._waiting else self._cancel(self._reading.pop())

    def _cancel(self, read: _Read) -> None:
        if not read.future.cancel() and isinstance(read.future, Future):
            wait([read.future])
        self._free.append(read.slot)

    def _start_reads(self) -> None:
        while self._copying and self._backend.is_done(self._copying[0].event):
            self._free.append(self._copying.popleft())
        while self._waiting and self._free:
            chunk, slot = self._waiting.popleft(), self._free.pop()
            read = None if _is_first_read(chunk) else self._aio.start(*chunk, slot.address)
            self._reading.append(_Read(chunk, slot, read or self._threads.submit(self._read, chunk, slot)))

    def _read(self, chunk: Piece, slot: _Slot) -> None:
        """Read one chunk. This is a method so that a running thread keeps the ring's memory alive."""
        chunk.source.read(chunk.start, bytes_at(slot.address, chunk.nbytes))
