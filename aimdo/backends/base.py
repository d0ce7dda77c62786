"""What the rest of aimdo asks of a device.

Four verbs manage memory: `reserve` and `release` take and return addresses; `map` and `unmap` put memory
under them and take it away. Addresses, streams and events are plain integers. Any thread may call any
method. A call that fails raises `DriverError` (`NoRoom` for lack of memory) and leaves nothing behind.
"""

import ctypes
import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from aimdo.backends.platforms.base import Memory as Memory
from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.errors import DriverError

Launch = Callable[..., None]
"""Queues a kernel on the current stream, given its number of threads and then its arguments, of 64 bits each."""


class Backend(ABC):
    name: str
    """The device as torch writes it: "cpu" or "cuda:0"."""

    granularity: int
    """Every address and size that is reserved or mapped is a multiple of this."""

    poll_seconds: float
    """How often `memory` can be read without slowing a launch-bound model down."""

    is_ram = False
    """Whether its memory is the host's, so that a file can be read straight into it."""

    locks_files = False
    """Whether a read-only mapping of a file may be page-locked and copied from."""

    copies_files = True
    """Whether any mapping of a file may be the source or the target of a copy."""

    shares_ram = False
    """Whether it is a GPU whose memory comes out of the host's."""

    lock_quota: int | None = None
    """The most that weights should page-lock, if the system has a quota which the program needs a part of."""

    records_device = False
    """Whether it has `record_device`."""

    @abstractmethod
    def memory(self) -> Memory:
        """Read the device's memory, with every process counted. `free` is negative if it is overcommitted."""

    @abstractmethod
    def reserve(self, nbytes: int) -> int:
        """Return the start of `nbytes` addresses with no memory under them."""

    @abstractmethod
    def release(self, address: int, nbytes: int) -> None:
        """Return one whole reservation, in which nothing is mapped."""

    @abstractmethod
    def map(self, address: int, nbytes: int) -> None:
        """Put readable, writable memory under reserved addresses. Its contents are undefined."""

    @abstractmethod
    def unmap(self, address: int, nbytes: int) -> None:
        """Undo exactly one `map`. This does not wait for queued work: `synchronize` first."""

    def finish_mapping(self) -> None:  # noqa: B027
        """Wait until new mappings are ready for use. Call this after one `map` or several."""

    def tidy_up(self) -> None:  # noqa: B027
        """Retry the clean-up that the driver has refused: of failed mappings, streams and events."""

    def allocate(self, nbytes: int) -> int:
        """Allocate ordinary memory, which a GPU has even where its virtual memory does not work."""
        address = self.reserve(nbytes)
        try:
            self.map(address, nbytes)
        except BaseException:
            self.release(address, nbytes)
            raise
        return address

    def free(self, address: int, nbytes: int) -> None:
        """Undo one `allocate`. No queued work may use the memory."""
        self.release(address, nbytes)

    @abstractmethod
    def lock_host(self, address: int, nbytes: int, *, read_only: bool = False) -> None:
        """Page-lock host memory where it is, so that uploads from it are fast and do not block."""

    @abstractmethod
    def unlock_host(self, address: int) -> None:
        """Undo one `lock_host`. No copy may be reading the memory."""

    @abstractmethod
    def upload(self, address: int, source: int, nbytes: int, stream: int) -> None:
        """Queue a copy from the host."""

    # A back end that can load kernels has these three.

    def write(self, address: int, data: bytes, stream: int) -> None:
        """Queue a copy of a few bytes, which are read at once."""
        raise NotImplementedError

    def device_address(self, address: int) -> int:
        """Return where kernels find the host memory at which a `lock_host` began."""
        raise NotImplementedError

    def beside_capture(self) -> AbstractContextManager[object]:
        """Return a context in which this thread may allocate and page-lock memory while it captures a graph."""
        raise NotImplementedError

    @abstractmethod
    def download(self, target: int, address: int, nbytes: int, stream: int, *, waits: bool = True) -> None:
        """Copy to the host after the work queued on `stream`. Only a copy to page-locked memory need not wait."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all queued work, on every stream."""

    @abstractmethod
    def current_stream(self) -> int:
        """Return the stream on which torch queues this thread's work."""

    @abstractmethod
    def is_capturing(self, stream: int) -> bool:
        """Return whether `stream` is capturing a graph. Nothing may wait for the device meanwhile."""

    @abstractmethod
    def create_stream(self) -> int:
        """Create a stream that waits for no other unless it is told to."""

    @abstractmethod
    def destroy_stream(self, stream: int) -> None: ...

    @abstractmethod
    def create_event(self, *, timed: bool = False) -> int: ...

    @abstractmethod
    def seconds_between(self, first: int, second: int) -> float:
        """Wait for two timed events, and return the time from the one to the other."""

    @abstractmethod
    def destroy_event(self, event: int) -> None: ...

    @abstractmethod
    def record(self, event: int, stream: int) -> None:
        """Make `event` stand for the work queued on `stream` so far."""

    def record_device(self, event: int) -> None:
        """Make `event` stand for the work queued on all streams so far. Like a wait, this spoils a capture."""
        raise NotImplementedError

    @abstractmethod
    def wait(self, stream: int, event: int) -> None:
        """Hold back later work on `stream` until the work that `event` now stands for is done."""

    @abstractmethod
    def is_done(self, event: int) -> bool: ...

    def is_idle(self, stream: int) -> bool:
        """Return whether all work on `stream` is known to be done. This is a hint, and never replaces a wait."""
        return False

    @abstractmethod
    def finish(self, event: int) -> None:
        """Wait for the work that `event` stands for."""

    def product(self) -> str:
        """Return the device's product name."""
        return self.name

    @functools.cached_property
    def pauses(self) -> weakref.WeakSet[object]:
        """The clients that have synchronized and now capture a graph. Nothing waits while there is one."""
        return weakref.WeakSet()

    def can_wait(self) -> bool:
        """Return whether this thread may wait for the device."""
        return not (self.pauses or self.is_capturing(self.current_stream()))

    def can_evict(self) -> bool:
        """Return whether this thread can be sure that queued work is done, as it must be before an unmap."""
        return bool(self.pauses) or self.can_wait()

    def self_test(self, *, afresh: bool = False) -> None:
        """Reserve, map, write, read and unmap, twice. A driver that starts may still refuse any of these.

        With `afresh`, a result that an earlier process has cached is ignored.
        """
        nbytes, stream = self.granularity, 0
        with Uninterrupted():
            address = self.reserve(nbytes)
            undo = [self.release]
            try:
                for pattern in b"first mapping...", b"second mapping..":
                    sent, received = ctypes.create_string_buffer(pattern), ctypes.create_string_buffer(17)
                    last = address + nbytes - len(sent)
                    self.map(address, nbytes)
                    undo.append(self.unmap)
                    self.finish_mapping()
                    self.upload(last, ctypes.addressof(sent), len(sent), stream)
                    self.download(ctypes.addressof(received), last, len(sent), stream)
                    self.unmap(address, nbytes)
                    undo.pop()
                    if received.raw != sent.raw:
                        raise DriverError("a mapped page did not keep what was written to it")
                self.release(address, nbytes)
            except BaseException:
                with suppress(DriverError):  # the first error says more
                    for step in reversed(undo):
                        step(address, nbytes)
                raise
