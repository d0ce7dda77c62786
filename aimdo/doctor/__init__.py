"""Find out what works on this machine. The checks run in a child process, since a driver may hang or crash."""

from __future__ import annotations

from collections.abc import Iterator
from time import monotonic

from aimdo.backends.child import Child
from aimdo.doctor.finding import PROBLEM, WARNING, Finding

SECONDS = 26.0

IMPORTING = "importing torch"


def examine() -> Iterator[Finding]:
    """Yield findings as they are made, for `SECONDS` at most."""
    deadline, doing = monotonic() + SECONDS, "starting Python"
    with Child("aimdo.doctor.checks", "in_child") as child:
        try:
            while (message := child.next(deadline)) is not None:
                if isinstance(message, str):
                    doing = message
                else:
                    yield Finding(*message)
        except TimeoutError:
            late = f"{doing} did not end within {SECONDS:.0f} s"
            if doing in ("starting Python", IMPORTING):  # a cold disk is enough for that
                yield Finding("time", WARNING, late, "Run `aimdo doctor` again: a second start is quicker.")
            else:
                yield Finding("hang", PROBLEM, late, _NEW_DRIVER)
        except ChildProcessError as error:
            yield Finding("crash", PROBLEM, f"while {doing}, {error}", _NEW_DRIVER)


_NEW_DRIVER = (
    "Mend any problem above, or update the driver and the kernel. If it was mapping memory, set "
    "AIMDO_VIRTUAL_MEMORY=0."
)
