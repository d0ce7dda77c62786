"""What the modules of comfy_aimdo share. It is kept here, because programs reload them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from aimdo.util.sizes import MiB

if TYPE_CHECKING:
    from aimdo.pager import Pager

HEADROOM = 256 * MiB
LARGEST = 1 << 60


class Library:
    """Programs compare `lib` with None, to learn whether all is well, and print its name."""

    _name = "aimdo"


@dataclass
class Device:
    pager: Pager
    extra_headroom: int


library: Library | None = None
simple_headroom = HEADROOM
devices: dict[int, Device] = {}


def check_started() -> None:
    if not library:
        raise RuntimeError("comfy_aimdo is not initialized. Call comfy_aimdo.control.init().")


def pager_of(index: int | None) -> Pager:
    """`None` is the first device."""
    device = next(iter(devices.values()), None) if index is None else devices.get(int(index))
    if device is None:
        raise RuntimeError(f"device {index or 0} is not initialized. Call comfy_aimdo.control.init_devices().")
    return device.pager


def pagers() -> list[Pager]:
    return [device.pager for device in list(devices.values())]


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
