"""What kind of disk a file is on."""


def fast_disk(path: object) -> bool | None:
    """Return `None` for "unknown". That is the safe answer, because the caller then keeps weights in RAM."""
    return None
