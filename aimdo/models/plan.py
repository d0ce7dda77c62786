"""The order in which a model uses its weights, learned from its last calls."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import TYPE_CHECKING, NamedTuple

from aimdo.vbar import ALIGNMENT

if TYPE_CHECKING:
    from aimdo.models.weight import Weight

_LONGEST = 1 << 16
_MEMORY = 16  # steps


class Use(NamedTuple):
    """One operation's need for some bytes of a weight."""

    weight: Weight
    start: int
    stop: int

    @property
    def lead(self) -> int:
        """The gap to leave before a copy. Kernels are chosen by alignment, so it is aligned as if resident."""
        return (self.weight.skew + self.start) % ALIGNMENT


class Plan:
    """The next step is expected to be like the last, but not past a *fork*: a use whose successor keeps changing,
    as a router's does. A wrong prediction costs a wasted copy. It cannot change a result.
    """

    def __init__(self) -> None:
        self.seen: deque[Use] = deque(maxlen=_LONGEST)
        self.order: list[Use] = []
        self._position = 0
        self._steps = 0
        self._in_call = _LONGEST  # how many of `seen` came before the call ended
        self._last_tail: list[Use] = []  # the others, such as those of a backward pass
        self._tail: list[Use] = []  # the same, if they came twice running
        self._successors: dict[Use, list[Use]] = {}
        self._changed_in: dict[Use, int] = {}
        self._forks: dict[Use, int] = {}  # with the step until which each counts as one

    def begin(self) -> None:
        tail = list(islice(self.seen, self._in_call, None))
        self._tail, self._last_tail = tail if tail == self._last_tail else [], tail
        self.seen.clear()
        self._position, self._in_call = 0, _LONGEST

    def complete(self) -> None:
        """Learn from the uses since `begin`."""
        if self.seen:
            self._steps += 1
            self._in_call = len(self.seen)
            order = [*self.seen, *self._tail]
            self._forks = {use: until for use, until in self._forks.items() if until > self._steps}
            if order != self.order:
                self._find_forks(order)
                self.order = order

    def _find_forks(self, order: list[Use]) -> None:
        successors: dict[Use, list[Use]] = {}
        for use, successor in pairwise([*order, order[0]]):
            successors.setdefault(use, []).append(successor)
        if len(self._successors) > _LONGEST:
            self._successors, self._changed_in = {}, {}
        for use in successors if self._successors else ():
            if successors[use] != self._successors.get(use):  # one change is doubted for one step only
                again = self._steps - self._changed_in.get(use, -_MEMORY) < _MEMORY
                self._forks[use] = self._steps + (_MEMORY if again else 1)
                self._changed_in[use] = self._steps
        self._successors.update(successors)

    def streamed_after(self, use: Use, beyond: int | None = None) -> Iterator[tuple[int, Use]]:
        """The uses that will be streamed next, for one lap: past the end of this call, into the next.

        Each comes with its index in `order`. Those up to the index `beyond` are left out.
        """
        for start in self._position, 0:
            try:
                here = self.order.index(use, start)
            except ValueError:
                continue
            self._position = here + 1
            return self._lap(here, 0 if beyond is None else (beyond - here - 1) % len(self.order) + 1)
        return iter(())

    def _lap(self, here: int, skipped: int) -> Iterator[tuple[int, Use]]:
        order, forks = self.order, self._forks
        for index in range(here + 1 + skipped - len(order), here + 1):
            if forks and order[index - 1] in forks:
                return
            use = order[index]
            if use.weight.will_be_streamed(use):
                yield index, use
