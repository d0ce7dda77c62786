"""What the modules of comfy_aimdo share. It is kept here, because programs reload them."""

import math
from dataclasses import dataclass
from typing import Any

from aimdo.device import Device
from aimdo.util.sizes import MiB

HEADROOM = 256 * MiB
LARGEST = 1 << 60


class Library:
    """Programs compare `lib` with None, to learn whether all is well, and print its name."""

    _name = "aimdo"


@dataclass
class Card:
    device: Device
    extra_headroom: int


library: Library | None = None
simple_headroom = HEADROOM
cards: dict[int, Card] = {}


def check_started() -> None:
    if not library:
        raise RuntimeError("comfy_aimdo is not initialized. Call comfy_aimdo.control.init().")


def device_of(index: int | None) -> Device:
    """Return the device with that index, or the first for `None`."""
    card = next(iter(cards.values()), None) if index is None else cards.get(int(index))
    if card is None:
        raise RuntimeError(f"device {index or 0} is not initialized. Call comfy_aimdo.control.init_devices().")
    return card.device


def devices() -> list[Device]:
    return [card.device for card in list(cards.values())]


def lib_attribute(module: str, name: str) -> Library | None:
    """For a module's `__getattr__`."""
    if name != "lib":
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return library


def to_bytes(size: Any, what: str = "a size") -> int:
    """Sizes come as floats too, and 1e32 stands for everything."""
    if not size >= 0:
        raise ValueError(f"{what} must be zero or more, not {size!r}.")
    return math.ceil(min(size, LARGEST))
