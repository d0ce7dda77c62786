"""Find what a loaded library calls, and make it call something else."""

import ctypes
from collections.abc import Collection

from aimdo.backends import platforms
from aimdo.backends.platforms.base import bytes_at
from aimdo.errors import DriverError


def address_of(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0


def provider(path: str, symbol: str) -> ctypes.CDLL:
    """Return the copy of the library from which the loaded library at `path` takes `symbol`."""
    library = platforms.current().provider(path, symbol)
    if library is None or not hasattr(library, symbol):
        raise DriverError(f"{path} is not linked to a library that has {symbol}")
    return library


def redirect(path: str, symbol: str, target: int) -> None:
    """Make the calls of the loaded library at `path` to `symbol` go to `target`."""
    slots = platforms.current().import_slots(path, symbol)
    if not slots:
        raise DriverError(f"{path} has no import slot for {symbol}")
    for slot in slots:
        platforms.current().write_pointer(slot, target)


def pointers(path: str, values: Collection[int]) -> list[int]:
    """Return the addresses of the variables of the loaded library at `path` that hold one of `values`."""
    found = []
    for address, nbytes in platforms.current().data_of(path):
        skew = min(-address % 8, nbytes)
        words = bytes_at(address + skew, (nbytes - skew) // 8 * 8).cast("Q")
        found += [address + skew + 8 * index for index, word in enumerate(words) if word in values]
    return found
