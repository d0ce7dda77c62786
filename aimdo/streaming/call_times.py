"""The host's time for a model's latest calls without a recording. It shows how much a recording slows the next."""

from collections import deque
from statistics import median
from time import perf_counter

from aimdo.core.prices import Prices

_RECENT, _FEWEST = 8, 3  # calls


class CallTimes:
    """Misses are priced apart, for a mixture has far more of them while it warms up than a few calls later."""

    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self._began_at = self._spent_before = 0.0
        self._recent: deque[tuple[int, float]] = deque(maxlen=_RECENT)  # uses, and seconds without the misses

    def begin(self) -> None:
        self._began_at, self._spent_before = perf_counter(), self._prices.spent_on_misses

    def end(self, uses: int) -> None:
        self._recent.append((uses, perf_counter() - self._began_at - self._miss_seconds()))

    def expected_seconds(self, uses: int) -> float | None:
        """Return what the present call would have taken. Its `uses` lack the lookups in resident tables."""
        alike = [seconds for count, seconds in self._recent if 0 <= count - uses <= uses // 16]
        return max(median(alike) + self._miss_seconds(), 0.0) if len(alike) >= _FEWEST else None

    def _miss_seconds(self) -> float:
        return self._prices.spent_on_misses - self._spent_before
