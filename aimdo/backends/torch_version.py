"""What aimdo does on a torch that is newer than any it was tested with, which may lack a private name."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("aimdo")

NEWEST = 2, 16
REMEDY = "Update aimdo, or install torch {}.{}.".format(*NEWEST)
_warn_once = functools.cache(log.warning)


def untested() -> str:
    """Return what to tell the user if torch is newer than `NEWEST`, or else ""."""
    import torch

    is_newer = tuple(map(int, torch.__version__.split(".")[:2])) > NEWEST
    return f"torch {torch.__version__} is newer than any that aimdo was tested with" if is_newer else ""


@contextmanager
def required() -> Iterator[None]:
    """Enclose the import of what cannot work without torch's private names. An error then names the cause."""
    cause = untested()
    try:
        yield
    except (ImportError, AttributeError) as error:
        if not cause:
            raise
        raise ImportError(f"{cause}, and lacks something that it needs: {error}. {REMEDY}") from error
    if cause:
        _warn_once("%s. `aimdo doctor` checks that it works.", cause)


@contextmanager
def optional(consequence: str) -> Iterator[None]:
    """Enclose a use of torch's private names that aimdo can do without. On a tested torch an error is a bug."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if not (cause := untested()):
            raise
        _warn_once("%s, so %s: %s. %s", cause, consequence, str(error), REMEDY)
