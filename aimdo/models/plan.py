"""The order in which a model uses its weights, learned from its last call."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from aimdo.vbar import ALIGNMENT

if TYPE_CHECKING:
    from aimdo.models.weight import Weight

_LONGEST = 1 << 16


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
    """A wrong prediction costs a wasted copy. It cannot change a result."""

    def __init__(self) -> None:
        self.seen: deque[Use] = deque(maxlen=_LONGEST)
        self.order: list[Use] = []
        self._position = 0

    def begin(self) -> None:
        self.seen.clear()
        self._position = 0

    def complete(self) -> None:
        """Expect the next step to be like the one since `begin`."""
        if self.seen:
            self.order = list(self.seen)

    def streamed_after(self, use: Use) -> Iterator[Use]:
        """The uses that will be streamed next, for one lap: past the end of this call, into the next."""
        order = self.order
        for start in self._position, 0:
            try:
                self._position = order.index(use, start) + 1
            except ValueError:
                continue
            lap = (order[i % len(order)] for i in range(self._position, self._position + len(order)))
            return (later for later in lap if later.weight.will_be_streamed())
        return iter(())
