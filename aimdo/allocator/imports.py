"""Find what a loaded library imports, and make it call something else."""

from __future__ import annotations

import ctypes
import sys

from aimdo.allocator import linux, windows
from aimdo.errors import DriverError

if sys.platform == "win32":
    system = windows
else:
    system = linux


def address_of(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0


def provider(path: str, symbol: str) -> ctypes.CDLL:
    """Where to find `symbol` and its siblings, in the very copy that the loaded library at `path` uses."""
    library = system.provider(path, symbol)
    if library is None or not hasattr(library, symbol):
        raise DriverError(f"{path} is not linked to a library that has {symbol}")
    return library


def redirect(path: str, symbol: str, target: int) -> None:
    """Make the calls of the loaded library at `path` to `symbol` go to `target`."""
    slots = system.slots(path, symbol)
    if not slots:
        raise DriverError(f"{path} has no import slot for {symbol}")
    for slot in slots:
        write_slot(slot, target)


def write_slot(slot: int, target: int) -> None:
    """The loader may have made the slot read-only. If so, it is again afterwards."""
    with system.writable(slot):
        ctypes.c_uint64.from_address(slot).value = target
