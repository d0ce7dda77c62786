"""A progress bar on the terminal, for loads that take long.

Weights are read in the middle of the user's own code, and nothing says when the last has come. So this
does not take over the terminal, as rich's progress bar would: whatever is printed next overwrites the line.
"""

import sys
from time import monotonic

from aimdo.util.display import printable
from aimdo.util.sizes import format_size

QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.1
_BAR = 20


class Progress:
    def __init__(self, name: str, total: int = 0) -> None:
        self._name = printable(name[:30])
        self.total = total
        self._done = 0
        self._next_draw: float | None = None
        self._width = 0

    def advance(self, nbytes: int) -> None:
        self._done += nbytes
        now = monotonic()
        if self._next_draw is None:
            self._next_draw = now + QUIET_SECONDS
        if self._done >= self.total:
            self.stop()
        elif now >= self._next_draw:
            self._next_draw = now + _REDRAW_SECONDS
            bar = "#" * (_BAR * self._done // self.total)
            self._draw(f"loading {self._name} [{bar:{_BAR}}] {format_size(self._done)}/{format_size(self.total)}")

    def stop(self) -> None:
        """Erase the line."""
        self._next_draw = None
        if self._width:
            self._draw("")

    def _draw(self, line: str) -> None:
        if sys.stderr and sys.stderr.isatty():
            print(f"\r{line:{self._width}}", end="\r", file=sys.stderr, flush=True)
            self._width = len(line)
