"""When the policy is asked what to compress, and when the time so far has paid for a change."""

import math

from aimdo.streaming.meter import SHARE_OF_TIME, Meter

# The policy is asked before the first calls after a change, again in case the host was slow then, and then rarely.
_EAGER_CALLS, _SECOND_LOOK, _LONGEST_WAIT = 6, 12, 32
_LASTING, _LONGEST_PAUSE = 16, 1024  # calls
_NOTICEABLE, _LARGE = 1 / 128, 1 / 8  # of the room


class Turns:
    """For one model. There has been a *change* with each new room, setting or choice of weights."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.calls = self._changed_in = self._compressed_in = self._paused_until = self._pause = 0
        # On the meter's clock: up to when the time has paid for changes, and when it will have paid for the next.
        self._paid_until, self._affordable_at = 0.0, math.inf
        self._asked_with: tuple[object, int] = None, 0  # the settings and the room
        self._is_owed = False

    @property
    def is_paused(self) -> bool:
        return self.calls < self._paused_until

    @property
    def has_just_compressed(self) -> bool:
        return self._compressed_in == self.calls

    @property
    def wants_waits(self) -> bool:
        """Whether to time this call's waits: just after a change, and before the policy's rare turns."""
        calls = self.calls - self._changed_in
        return _is_rare_turn(calls + 1) or (self._meter.wait_seconds is None and 0 < calls < _EAGER_CALLS)

    def take(self, settings: object, room: int) -> bool:
        """Return whether to ask the policy before this call."""
        (known_settings, known_room), calls = self._asked_with, self.calls - self._changed_in
        is_put_off, is_owed, self._is_owed = self._affordable_at < math.inf, self._is_owed, False
        # A small change waits its turn. If one came with every call, no call's waits would ever be timed.
        # One of the room also waits for work that is put off, which timing them anew would put off further.
        shift = abs(room - known_room)
        has_changed = settings is not known_settings or (shift > _NOTICEABLE * room and not is_put_off)
        if (has_changed and calls > _EAGER_CALLS) or shift > _LARGE * room:
            self._asked_with, self._changed_in = (settings, room), self.calls
            self._meter.wait_seconds = None
        elif self._meter.total_seconds >= self._affordable_at:
            self._affordable_at, self._changed_in = math.inf, self.calls
        elif calls > _EAGER_CALLS or is_put_off:
            return _is_rare_turn(calls) or (is_owed and not is_put_off)
        return True

    def owe(self) -> None:
        """Grant the next turn, unless a change is put off. A build or a survey can outlast the eager calls."""
        self._is_owed = True

    def can_pay(self, seconds: float) -> bool:
        """Return whether work that no call hides may be done now."""
        return self._due(seconds) <= self._meter.total_seconds

    def put_off(self, seconds: float) -> None:
        """Take only the rare turns until that is so."""
        self._affordable_at = self._due(seconds)

    def pay(self, seconds: float, *, keeps_rest: bool = False) -> bool:
        """Pay for such work, or else put it off. A long run must not pay for many changes in a row."""
        if not self.can_pay(seconds):
            self.put_off(seconds)
            return False
        self._paid_until = self._due(seconds) if keeps_rest else self._meter.total_seconds
        return True

    def _due(self, seconds: float) -> float:
        return self._paid_until + seconds / SHARE_OF_TIME

    def note_compressed(self) -> None:
        self._changed_in = self._compressed_in = self.calls

    def note_settled(self) -> None:
        self._changed_in = min(self._changed_in, self.calls - _EAGER_CALLS)

    def start_afresh(self) -> None:
        self._asked_with = None, 0

    def pause(self) -> None:
        """Take no turn for a while, and for longer each time that compression has not lasted."""
        if not self.is_paused:
            has_lasted = self.calls - self._compressed_in >= _LASTING
            self._pause = 1 if has_lasted else min(max(4 * self._pause, 4), _LONGEST_PAUSE)
            self._paused_until = self.calls + self._pause
            self.start_afresh()


def _is_rare_turn(calls: int) -> bool:
    return calls == _SECOND_LOOK or calls % _LONGEST_WAIT == 0
