"""Find out whether the device keeps up with the host. If it does, what kernels read from RAM costs no time."""

import math
from contextlib import suppress

from aimdo.backends.base import Backend
from aimdo.core.event_pool import EventPool
from aimdo.errors import DriverError

_NEAR_THE_END = 7 / 8  # of a call's launches


class Pace:
    """For one model. The device has kept up with a call if by its end it has run a launch near that end.

    It never has with a CUDA graph, whose launches are not noted.
    """

    def __init__(self, backend: Backend, events: EventPool) -> None:
        self._backend, self._events = backend, events
        self._event: int | None = None
        self._launches = self._watched = 0  # those of this call, and the one that the event is to follow
        self._has_kept_up = False

    def note_launch(self, stream: int) -> None:
        self._launches += 1
        if self._launches == self._watched and self._event is None:
            with suppress(DriverError):
                self._event = self._events.take()
                self._backend.record(self._event, stream)

    def end_call(self) -> bool:
        """Return whether the device has kept up with this call or the last. So a single prompt does not count."""
        event, self._event, had_kept_up, self._has_kept_up = self._event, None, self._has_kept_up, False
        self._watched, self._launches = math.ceil(self._launches * _NEAR_THE_END), 0
        if event is not None:
            self._events.give_back(event)
            with suppress(DriverError):
                self._has_kept_up = self._backend.is_done(event)
        return had_kept_up or self._has_kept_up
