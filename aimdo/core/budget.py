"""How much room there is on a device, and how much of it to leave for torch."""

import sys
import time
from collections import deque
from typing import NamedTuple, Protocol

from aimdo.backends.base import Backend
from aimdo.core.addresses import AddressRange, Tally
from aimdo.util.sizes import MiB, format_size

RECENT_STEPS = 3
"""For this many steps, what torch needed in a step is kept for it."""

LAG_SECONDS = 0.5
"""For this long, a reading of free memory that ignores our own maps and unmaps is taken to be late."""

_WORTH_A_TRIM, _MOST_SLACK = 4 * MiB, 64 * MiB
_SHRUNK = 0.8  # of the largest cache that a call has trimmed
_STEPS_PER_READING = 8  # while nothing will be trimmed. A reading takes a twentieth of a token in a CUDA graph


class TorchUsage(NamedTuple):
    held: int = 0
    """Bytes that torch has taken from the device."""
    idle: int = 0
    """The part of `held` that is under no tensor."""
    traffic: int = 0
    """Bytes of all the tensors ever allocated."""


class _Recurring(NamedTuple):
    """What torch held in a rare kind of step, such as a prompt, that is expected again."""

    owner: object = None
    held: int = 0
    since: int = -1
    until: int = -1


class Tenant(Protocol):
    """torch's allocator on one device, as the pager sees it."""

    asks_first: bool
    """Whether it calls the pager before it takes memory."""
    reserve: int
    """Bytes to leave free for it at all times."""
    segment: int
    """The least that it takes from the device for a large tensor."""

    def usage(self) -> TorchUsage: ...

    def trim(self) -> None:
        """Give idle memory back to the device."""


class Budget:
    """The figures are those of the last `measure`, with our own maps and unmaps since then counted."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.limit: int | None = None  # the user's `budget`
        self._soft_limit = sys.maxsize
        self.headroom = 0
        self.ranges: set[AddressRange] = set()
        self.weights, self.buffers, self.staging = Tally(), Tally(), Tally()  # each range counts in one
        self.tenant: Tenant | None = None
        self.torch = TorchUsage()
        self.peak = 0
        self.step = 0
        self.callers: set[int] = set()  # the threads that are inside a step
        self.is_lapping = False  # steps are not announced, so one is always under way
        self.trusted_until = 0.0  # until then, a fault need not call `poll`
        self._next_poll = 0.0

        self._free, self.total = backend.memory()
        self._capacity = self._free  # what we would hold if we took all that is free
        self._last_used = 0
        self._changed_at = 0.0

        self._held_in_step = 0
        self._owner: object = None  # whose step it is
        self._held_in_steps: deque[tuple[object, int]] = deque(maxlen=RECENT_STEPS)  # each with its owner
        self._expected = 0  # what torch is expected to hold in this step
        self._recurring = _Recurring()
        self._traffic_in_steps: deque[int] = deque(maxlen=RECENT_STEPS)
        self._traffic_of_growth = 0  # the most traffic in any step that made torch's cache grow
        self._at_last_step: TorchUsage | None = None
        self._trimmed_in = -RECENT_STEPS - 1
        self._most_at_a_trim = 0  # the most that torch held before any trim in this step

    @property
    def used(self) -> int:
        return self.torch.held + self.weights.nbytes + self.buffers.nbytes + self.staging.nbytes

    @property
    def room(self) -> int:
        """Bytes that can be taken within the budget and the headroom. Negative when either is broken."""
        most = self._capacity - self.headroom - (self.tenant.reserve if self.tenant else 0)
        most = most if most < self._soft_limit else self._soft_limit
        return (most if self.limit is None else min(most, self.limit)) - self.used

    @property
    def room_for_weights(self) -> int:
        """`room`, less what torch is expected to take. Between steps its memory only looks idle."""
        return self.room - max(self.slack, self._expected - self.torch.held)

    @property
    def slack(self) -> int:
        """Bytes to free beyond what torch asks for. After a prompt, each token makes it ask for a little more."""
        return min(_MOST_SLACK, self.weights.nbytes // 64) if self._keeps_cache else 0

    @property
    def _keeps_cache(self) -> bool:
        return self.step < self._recurring.until

    @property
    def _in_step(self) -> bool:
        return bool(self.callers) or self.is_lapping

    @property
    def is_current(self) -> bool:
        """Whether a call has just read free memory, and torch has no cache that a miss would trim."""
        return bool(self.callers) and self.torch.held <= self._expected

    def allows(self, nbytes: int) -> bool:
        """Whether `nbytes` more would be within the user's budget."""
        return self.limit is None or self.used + nbytes <= self.limit

    def set_limits(self, limit: int | None, headroom: int) -> None:
        self.limit, self.headroom = limit, headroom
        self.trusted_until = 0.0

    def set_soft_limit(self, nbytes: int) -> None:
        """Make weights give way above `nbytes`, without making any allocation fail."""
        self._soft_limit = nbytes
        self.trusted_until = 0.0

    def poll(self, *, has_deferred_work: bool) -> bool:
        """Return whether all that is resident still fits.

        Free memory is read every `poll_seconds`, and after any pause of a twentieth of that between two faults,
        because the program may have let another take memory. Coming here every fortieth shows such a pause.
        """
        now, interval = time.monotonic(), self.backend.poll_seconds
        if not self.trusted_until or now >= self._next_poll or now > self.trusted_until + interval / 40:
            if has_deferred_work or self._may_be_short():
                self.trusted_until = 0.0
                return False
            now = time.monotonic()
            self._next_poll = now + interval
        self.trusted_until = min(now + interval / 40, self._next_poll)
        return True

    def measure(self) -> None:
        """Read torch's figures and the device's free memory."""
        if self.tenant:
            self.torch = self.tenant.usage()
        self.note_taken()
        used, now = self.used, time.monotonic()
        if used != self._last_used:
            self._last_used, self._changed_at = used, now
        free = self.backend.memory().free
        if free != self._free or now > self._changed_at + LAG_SECONDS:
            self._free, self._capacity = free, free + used

    def _may_be_short(self) -> bool:
        """Whether a full `measure` is called for. This is far cheaper than one."""
        if self.tenant and not self.tenant.asks_first:
            return True
        return self.backend.memory().free < self.headroom or self.room < 0

    def note_refusal(self, nbytes: int) -> None:
        """Note that the driver has refused `nbytes`, whatever the last reading said."""
        self._capacity = min(self._capacity, self.used + nbytes - 1)
        self._changed_at = time.monotonic()

    def note_taken(self, by_torch: int = 0) -> None:
        """Note that memory has been taken. torch's own figures show its part only after its allocator returns."""
        if by_torch:
            self.torch = self.torch._replace(held=self.torch.held + by_torch)
        self.peak = max(self.peak, self.used)
        if self._in_step:
            self._held_in_step = max(self._held_in_step, self.torch.held)

    def begin_call(self, thread: int) -> None:
        self.callers.add(thread)
        self.is_lapping = False
        self.note_taken()

    def end_call(self, thread: int) -> None:
        self.callers.discard(thread)

    def expect_again(self, steps: int) -> None:
        """Keep torch's cache, and room for what it holds in this step, for that many more steps."""
        self._recurring = _Recurring(self._owner, 0, self.step, self.step + steps)

    def expect_growth(self) -> None:
        """Between steps: the next ones will want all of torch's cache and a little more, so weights give way."""
        self._trimmed_in = self.step

    def trim(self) -> None:
        """Take torch's idle memory back."""
        if self.tenant and self.torch.idle and self.backend.can_wait():
            self.tenant.trim()
            if self._in_step:
                self._trimmed_in, self._most_at_a_trim = self.step, max(self._most_at_a_trim, self.torch.held)
            self._held_in_step = self._traffic_of_growth = 0
            self.measure()
            if self._at_last_step:  # what is left was in use, so this step counts as the one that made it
                self._at_last_step = self._at_last_step._replace(held=0)

    def trim_unless_looping(self) -> None:
        """Trim, unless an earlier step just did: then torch needs its whole cache, and weights must go."""
        is_looping = self._keeps_cache or 0 < self.step - self._trimmed_in <= RECENT_STEPS
        if not (self._in_step and is_looping):
            self.trim()

    def trim_for_weights(self, *, sparingly: bool) -> None:
        """Trim for a weight that lacks room. If `sparingly`, a call leaves a cache that has grown back smaller.

        A trim waits for the device, and torch takes its memory back in the next block. What a trim gains for
        good is a cache that is cut from the larger blocks that were in use.
        """
        has_shrunk = sparingly and self.callers and self.torch.held <= _SHRUNK * self._most_at_a_trim
        if self.torch.held > self._expected and not has_shrunk:
            self.trim_unless_looping()

    def next_step(self, owner: object, weights_want_room: bool) -> None:
        """End a step and start one of `owner`. Trim what a past spike left in torch's cache.

        Reading torch's peak for one step would reset the user's own peak figures. Traffic tells as much:
        once steps allocate far less than the one that grew the cache, they no longer need all of it.
        """
        self._held_in_steps.append((self._owner, self._held_in_step))
        if self._recurring.since == self.step:
            self._recurring = self._recurring._replace(held=self._held_in_step)
        elif self._recurring.owner and all(each is not self._recurring.owner for each, _ in self._held_in_steps):
            self._recurring = _Recurring()  # other models have taken over
        recurring = self._recurring.held if self._keeps_cache else 0
        self._expected = max(recurring, *(held for _, held in self._held_in_steps))
        self._owner, self._held_in_step, self._most_at_a_trim = owner, 0, 0
        self.step += 1
        if not weights_want_room or (self._keeps_cache and self.step % _STEPS_PER_READING):
            return
        self.measure()
        before = self._at_last_step or self.torch
        traffic = self.torch.traffic - before.traffic
        self._traffic_in_steps.append(traffic)
        if self.torch.held > before.held:
            self._traffic_of_growth = max(self._traffic_of_growth, traffic)
        decline = self._traffic_of_growth - max(self._traffic_in_steps)
        is_first = self._at_last_step is None  # then no step has made the cache
        is_spare = self.torch.idle > _WORTH_A_TRIM and not self._keeps_cache
        if is_spare and (is_first or decline > self.torch.idle // 4):
            self.trim()
            self._held_in_steps.clear()  # `_expected` stands for one more step, which shows the true need
        self._at_last_step = self.torch

    def forget_steps(self) -> None:
        """Keep nothing for torch, because what comes next is unlike what came before."""
        self._held_in_steps.clear()
        self._expected = self._held_in_step = 0
        self._recurring = _Recurring()
        self._trimmed_in, self.is_lapping = -RECENT_STEPS - 1, False

    def forget_steps_of(self, owner: object) -> None:
        """Keep nothing for torch on account of an owner that is gone."""
        if self._recurring.owner is owner:
            self._recurring = _Recurring()
        if self._owner is not owner and all(other is not owner for other, _ in self._held_in_steps):
            return
        others = [step for step in self._held_in_steps if step[0] not in (owner, None)]
        self._held_in_steps = deque(others, maxlen=RECENT_STEPS)
        self._expected = max((held for _, held in others), default=0)
        if self._owner is owner:
            self._owner, self._held_in_step, self.is_lapping = None, 0, False
        if not (others or self._owner):
            self.forget_steps()
            self._traffic_in_steps.clear()
            self._traffic_of_growth, self._at_last_step = 0, None

    def describe(self) -> str:
        budget = "no budget" if self.limit is None else f"budget {format_size(self.limit)}"
        return (
            f"{budget}, {format_size(max(self._free, 0))} of {format_size(self.total)} free, "
            f"torch holds {format_size(self.torch.held)}, buffers {format_size(self.buffers.nbytes)}, "
            f"weights {format_size(self.weights.nbytes + self.staging.nbytes)}"
        )
