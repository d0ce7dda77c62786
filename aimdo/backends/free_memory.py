"""Second opinions on free memory, for where the driver's own figure misleads. The smallest counts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from aimdo.backends import dxgi
from aimdo.backends.card import Card
from aimdo.backends.system import SystemMemory
from aimdo.backends.workarounds import AVAILABLE_RAM, DXGI_BUDGET, GRAPHICS_CLIENTS, Workaround
from aimdo.errors import DriverError
from aimdo.util.interrupts import raise_if_from_handler
from aimdo.util.sizes import MiB

PCI_DEVICES = Path("/sys/bus/pci/devices")

_DXGI_MARGIN = 256 * MiB  # on top of the headroom: Windows begins to spill before the budget is reached

Gauge = Callable[[], int]


def gauges(card: Card, workarounds: Collection[Workaround]) -> Iterator[Gauge]:
    if DXGI_BUDGET in workarounds and (adapter := dxgi.Adapter.find(card.luid)):
        yield lambda: _within_budget(adapter)
    if AVAILABLE_RAM in workarounds:
        ram = SystemMemory()
        yield lambda: ram.read().free
    if GRAPHICS_CLIENTS in workarounds:
        yield lambda: _unused(PCI_DEVICES / card.pci)


def least(free: int, others: Collection[Gauge]) -> int:
    """A gauge that cannot be read has no opinion: a container may hide sysfs, and an adapter may be reset."""
    for gauge in others:
        try:
            free = min(free, gauge())
        except (OSError, ValueError, DriverError) as error:
            raise_if_from_handler(error)
            continue
    return free


def _within_budget(adapter: dxgi.Adapter) -> int:
    """Negative when Windows has lowered the budget below what the process holds."""
    budget, usage = adapter.memory()
    return budget - usage - _DXGI_MARGIN


def _unused(device: Path) -> int:
    return int((device / "mem_info_vram_total").read_bytes()) - int((device / "mem_info_vram_used").read_bytes())
