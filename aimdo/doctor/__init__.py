"""Find out what works on this machine. The checks run in a child process, since a driver may hang or crash."""

from collections.abc import Iterator
from time import monotonic

from aimdo.backends.child import Child
from aimdo.doctor.finding import PROBLEM, WARNING, Finding

SECONDS = 26.0
SECONDS_TO_HANG = 10.0
"""A step that is cut off has hung if it has run this long. Otherwise the machine is only slow."""

IMPORTING = "importing torch"
UNFINISHED = "time"
_NEW_DRIVER = (
    "Mend any problem above, or update the driver and the kernel. If it was mapping memory, set "
    "AIMDO_VIRTUAL_MEMORY=0."
)


def examine() -> Iterator[Finding]:
    """Yield findings as they are made, for `SECONDS` at most."""
    since = monotonic()
    deadline, doing = since + SECONDS, IMPORTING
    with Child("aimdo.doctor.checks", "in_child", lifetime=SECONDS + 3) as child:
        try:
            while (message := child.next(deadline)) is not None:
                if isinstance(message, str):
                    doing, since = message, monotonic()
                else:
                    yield Finding(*message)
        except TimeoutError:
            if doing != IMPORTING and deadline - since > SECONDS_TO_HANG:  # a cold disk makes an import as slow
                yield Finding("hang", PROBLEM, f"{doing} did not end in {deadline - since:.0f} s", _NEW_DRIVER)
            else:
                remedy = "Run it again, since a second start is quicker, or hide some of the GPUs."
                yield Finding(UNFINISHED, WARNING, f"the {SECONDS:.0f} s ran out while {doing}", remedy)
        except ChildProcessError as error:
            yield Finding("crash", PROBLEM, f"while {doing}, {error}", _NEW_DRIVER)
