"""What kind of disk a file is on."""

from __future__ import annotations


def fast_disk(path: object) -> bool | None:
    """Unknown, which is the safe answer: the caller then keeps weights in RAM."""
    return None
