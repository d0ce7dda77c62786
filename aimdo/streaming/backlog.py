"""How far the device is behind the host. For that long the host can do other work at no cost to the call."""

from collections import deque
from contextlib import suppress

from aimdo.errors import DriverError
from aimdo.streaming.streamer import Streamer


class Backlog:
    """The streamed uses of one call that are queued, and have not run. Its callers hold the streamer's lock."""

    def __init__(self, streamer: Streamer) -> None:
        self._device, self._events = streamer.device, streamer.events
        self._uses: deque[tuple[int, int]] = deque()  # the event after each, and its size
        self._nbytes = 0

    def add(self, nbytes: int, stream: int) -> float:
        """Note a use that has been queued. Return the seconds that the link needs for all that wait."""
        backend, uses = self._device.backend, self._uses
        with suppress(DriverError):
            backend.record(event := self._events.take(), stream)
            uses.append((event, nbytes))
            self._nbytes += nbytes
            while uses and backend.is_done(uses[0][0]):
                self._drop_first()
            return self._nbytes / self._device.prices.link
        return 0.0

    def clear(self) -> None:
        while self._uses:
            self._drop_first()
        self._nbytes = 0

    def _drop_first(self) -> None:
        event, nbytes = self._uses.popleft()
        self._nbytes -= nbytes
        self._events.give_back(event)
