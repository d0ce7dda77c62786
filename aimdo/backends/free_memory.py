"""Other sources of free memory, for cards on which the driver's own figure is too high."""

from collections.abc import Callable, Collection, Iterator

from aimdo.backends.card import Card
from aimdo.backends.platforms import dxgi, sysfs
from aimdo.backends.platforms.interrupts import raise_if_from_handler
from aimdo.backends.platforms.ram import SystemMemory
from aimdo.backends.workarounds import AVAILABLE_RAM, DXGI_BUDGET, GRAPHICS_CLIENTS, Workaround
from aimdo.errors import DriverError
from aimdo.util.sizes import MiB

_DXGI_MARGIN = 256 * MiB  # on top of the headroom: Windows begins to spill before the budget is reached

Source = Callable[[], int]


def sources(card: Card, workarounds: Collection[Workaround]) -> Iterator[Source]:
    if DXGI_BUDGET in workarounds and (adapter := dxgi.Adapter.find(card.luid)):
        yield lambda: _within_budget(adapter)
    if AVAILABLE_RAM in workarounds:
        ram = SystemMemory()
        yield lambda: ram.read().free
    if GRAPHICS_CLIENTS in workarounds:
        yield lambda: sysfs.unused_vram(card.pci)


def smallest(free: int, others: Collection[Source]) -> int:
    """Return the smallest figure. Skip a source that fails: a container may hide sysfs, or a GPU be reset."""
    for source in others:
        try:
            free = min(free, source())
        except (OSError, ValueError, DriverError) as error:
            raise_if_from_handler(error)
    return free


def _within_budget(adapter: dxgi.Adapter) -> int:
    """Return what is left of the budget. That is negative if Windows has lowered it below the usage."""
    budget, usage = adapter.memory()
    return budget - usage - _DXGI_MARGIN
