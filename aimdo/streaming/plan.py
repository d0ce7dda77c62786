"""The order in which a model uses its weights, learned from its last calls."""

from bisect import bisect_left
from collections import deque
from collections.abc import Container, Iterator
from itertools import islice, pairwise

from aimdo.core.page_table import PageTable
from aimdo.streaming.weight import Use, Weight

_LONGEST = 1 << 16
_MEMORY = 16  # steps
_FEWEST_FORKS = 8


class _Index:
    """Where each use comes in an order, and where a look ahead has to stop: at a fork, or at a streamed use."""

    def __init__(self, order: list[Use], forks: Container[Use], table: PageTable | None) -> None:
        self.table = table
        self.positions: dict[Use, list[int]] = {}
        for position, use in enumerate(order):
            self.positions.setdefault(use, []).append(position)
        self._order = order
        self._after_fork = bytes(use in forks for use in order[-1:] + order[:-1])
        self._stops = bytearray([1]) * len(order)  # too many at first: each is cleared when it is passed
        self._cleared: dict[Weight, set[Use]] = {}

    def streamed(self, start: int, stop: int) -> Iterator[tuple[int, Use]]:
        """Yield the streamed uses in `order[start:stop]`, up to a fork. A negative index counts from the end."""
        self._take_changes()
        for base in -len(self._order), 0:
            position, end = max(start - base, 0) - 1, max(stop - base, 0)
            while (position := self._stops.find(1, position + 1, end)) >= 0:
                if self._after_fork[position]:
                    return
                use = self._order[position]
                if use.will_be_streamed():
                    yield base + position, use
                else:
                    self._cleared.setdefault(use.weight, set()).add(use)
                    for other in self.positions[use]:
                        self._stops[other] = self._after_fork[other]

    def _take_changes(self) -> None:
        """Stop again at the weights that are now streamed. Only a change to a region can have caused that."""
        for region in self.table.take_changes() if self.table else ():
            weight = region.owner()
            if weight and (cleared := self._cleared.get(weight)):
                whole = Use(weight, 0, weight.stop)
                if whole.will_be_streamed():
                    for use in cleared & {whole} if weight.slices else list(cleared):
                        for position in self.positions[use]:
                            self._stops[position] = 1
                        cleared.remove(use)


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
        self._index: _Index | None = None  # made when a use is streamed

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
            forks = {use: until for use, until in self._forks.items() if until > self._steps}
            if len(forks) < len(self._forks):
                self._index, self._forks = None, forks
            if order != self.order:
                self._index = None
                self._find_forks(order)
                self.order = order

    @property
    def is_routed(self) -> bool:
        """Whether so many of its uses are forks that a router must be at work."""
        if len(self._forks) < _FEWEST_FORKS:
            return False
        lasting = sum(until > self._steps + 1 for until in self._forks.values())
        return lasting >= max(_FEWEST_FORKS, len(self.order) / 4)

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
        """Yield the uses that will be streamed next, for one lap: past the end of this call, into the next.

        Each comes with its index in `order`. Those up to the index `beyond` are left out.
        """
        index, region = self._index, use.weight.places[0].region
        table = region.table if region else None
        if index is None or index.table is not table:
            index = self._index = _Index(self.order, self._forks, table)
        positions = index.positions.get(use)
        if not positions:
            return iter(())
        here = positions[bisect_left(positions, self._position) % len(positions)]
        self._position = here + 1
        skipped = 0 if beyond is None else (beyond - here - 1) % len(self.order) + 1
        return index.streamed(here + 1 + skipped - len(self.order), here + 1)
