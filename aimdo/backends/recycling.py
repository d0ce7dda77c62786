"""Reservations that are kept for reuse, for a driver that never gets its addresses back."""

import threading
from collections.abc import Callable

from aimdo.errors import DriverError
from aimdo.util.sizes import format_size, round_up


class Recycler:
    """Reuses each reservation whole. Split between users, it would have mappings of several sizes."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._sizes: dict[int, int] = {}  # by address
        self._idle: dict[int, int] = {}  # the device of each, by address

    def reserve(self, device: int, nbytes: int, reserve_new: Callable[[int], int], cap: int) -> int:
        """Return the smallest idle reservation that fits, or else a new one, keeping the total within `cap`."""
        size = round_up(nbytes, 1 << max(nbytes.bit_length() - 3, 0))  # few sizes, so that they recur
        with self._lock:
            sizes, total = self._sizes, sum(self._sizes.values())
            fitting = [at for at, owner in self._idle.items() if owner == device and sizes[at] >= nbytes]
            best = min(fitting, key=sizes.__getitem__, default=None)
            if best is not None and (sizes[best] <= 4 * size or total + size > cap):
                del self._idle[best]
                return best
            if total + size > cap:
                raise DriverError(
                    f"this driver crashes beyond {format_size(cap)} of addresses, and {format_size(total)} "
                    "are reserved"
                )
            address = reserve_new(size)
            sizes[address] = size
            return address

    def release(self, device: int, address: int) -> None:
        with self._lock:
            self._idle[address] = device
