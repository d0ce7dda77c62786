"""What a miss costs on a device. The link is timed on uploads that are made anyway, so that costs no memory."""

from collections import deque
from contextlib import suppress

from aimdo.backends.base import Backend
from aimdo.core.event_pool import EventPool
from aimdo.errors import DriverError
from aimdo.util.sizes import MiB

USUAL_LINK = 25e9
KERNEL_RATE, TWIN_RATE = 1.5e12, 1e8  # plain bytes a second that a kernel unpacks, and its twin in plain torch
_SAMPLES = 4  # the quickest counts, for the host may be held up between a timer and its copy
_MAPS = 64
_LARGE = 16 * MiB  # a copy of this size runs at the link's full rate


class Prices:
    """Times are in seconds. Those of the host are an H100 machine's, unless a simulation sets its trace's."""

    map_page = unmap_page = 75e-6
    # The host's time for each, without mapping. `lab.records.Hardware` says what they include.
    streamed_use, miss, eviction, refusal, event = 100e-6, 250e-6, 230e-6, 130e-6, 25e-6

    def __init__(self, backend: Backend) -> None:
        self.timed_link = 0.0
        self.timed_maps: deque[float] = deque(maxlen=_MAPS)  # each for one page. In a tight loop it takes far less
        self.spent_on_misses = 0.0  # by the host. Maps are timed, and the rest is counted at the prices above
        self._backend, self._pool = backend, EventPool(backend, timed=True)
        self._timed: tuple[int, int, int] | None = None  # the size of a copy, and the timers around it
        self._size = self._samples = 0  # that many copies of about this size have been timed

    @property
    def link(self) -> float:
        """Bytes a second from page-locked RAM."""
        self._read_timers()
        return self.timed_link or USUAL_LINK

    def upload(self, address: int, source: int, nbytes: int, stream: int) -> None:
        """Queue a copy from page-locked RAM, and time it if it can tell something new."""
        backend, start = self._backend, None
        if self._is_telling(nbytes):
            with suppress(DriverError):
                backend.record(timer := self._pool.take(), stream)
                start = timer
        backend.upload(address, source, nbytes, stream)
        if start is not None:
            with suppress(DriverError):
                backend.record(end := self._pool.take(), stream)
                self._timed = nbytes, start, end

    def note_maps(self, pages: int, seconds: float) -> None:
        """Note those of one miss."""
        self.timed_maps.append(seconds / pages)
        self.spent_on_misses += self.miss + seconds

    def note_unmap(self, evictions: int) -> None:
        self.spent_on_misses += self.unmap_page + evictions * self.eviction

    def close(self) -> None:
        self._timed = None
        self._pool.close()

    def _is_telling(self, nbytes: int) -> bool:
        if self._size < _LARGE and nbytes >= 2 * self._size:
            self._size, self._samples = min(nbytes, _LARGE), 0
        if self._samples >= _SAMPLES or nbytes < self._size or self._backend.is_ram:
            return False
        self._read_timers()
        return self._timed is None and self._backend.can_wait()

    def _read_timers(self) -> None:
        with suppress(DriverError, ZeroDivisionError):
            if (timed := self._timed) and self._backend.can_wait() and self._backend.is_done(timed[2]):
                nbytes, *timers = timed
                self._timed, self._samples = None, self._samples + (nbytes >= self._size)
                self._pool.give_back_all()
                self.timed_link = max(self.timed_link, nbytes / self._backend.seconds_between(*timers))
