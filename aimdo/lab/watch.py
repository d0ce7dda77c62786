"""`aimdo.watch`: show a pager's residency live during a long run."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aimdo import registry


@contextmanager
def watch(device: Any = None, *, seconds: float = 0.5) -> Iterator[None]:
    """Show residency on the terminal, redrawn every `seconds`. Anywhere else it is shown once, at the end."""
    from rich.console import Console
    from rich.live import Live

    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ValueError(f"`seconds` is a positive number, not {seconds!r}.")
    console = Console(stderr=True, force_jupyter=False)
    # Text that is printed meanwhile goes above the table, unless it is not for the terminal at all.
    shares_terminal = Console().is_terminal
    with Live(
        registry.in_use(device).pager,
        console=console,
        refresh_per_second=1 / seconds,
        redirect_stdout=shares_terminal,
        redirect_stderr=False,  # the pager logs under its lock, which drawing takes
    ):
        yield
