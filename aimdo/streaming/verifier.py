"""AIMDO_VERIFY=1: before each use of a weight, read it back from the device and compare it with its source.

This is for a driver that loses writes, or whose memory changes by itself. It waits for the device every time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy
import torch

from aimdo.errors import DriverError
from aimdo.region import Region
from aimdo.storage.copies import InMemory
from aimdo.streaming.plan import Use
from aimdo.streaming.slices import Pins
from aimdo.streaming.streamer import Streamer
from aimdo.util.sizes import MiB

T = TypeVar("T")

_AT_ONCE = 16 * MiB


class Verifier(Streamer):
    def pin(self, use: Use, as_layer: bool = False) -> Region | Pins | None:
        pins = super().pin(use, as_layer)
        if pins:
            self._compare(use, pins.address + use.weight.skew + use.start)
        return pins

    def stream(self, uses: Sequence[Use], work: Callable[[list[int]], T]) -> T:
        def compare_and_work(addresses: list[int]) -> T:
            for use, address in zip(uses, addresses, strict=True):
                self._compare(use, address)
            return work(addresses)

        return super().stream(uses, compare_and_work)

    def private_copy(self, use: Use) -> torch.Tensor:
        copy = super().private_copy(use)
        self._compare(use, copy.data_ptr())
        return copy

    def _compare(self, use: Use, address: int) -> None:
        weight, start, stop = use
        copy, backend = weight.host_copy(), self._backend
        source = copy.loan or copy.stored or InMemory(copy.address, copy)
        for at in range(start, stop, _AT_ONCE):
            expected, found = numpy.empty((2, min(_AT_ONCE, stop - at)), numpy.uint8)
            source.read(at, expected.data)
            backend.download(found.ctypes.data, address + at - start, len(found), backend.current_stream())
            if not numpy.array_equal(expected, found):
                self.forget(weight)
                raise DriverError(
                    f"{weight.name!r} of {weight.model.name} differs on {backend.name} from its source, first at "
                    f"byte {at + (expected != found).argmax()}. The next call uploads it again. If the program "
                    "does not write to it through a raw pointer, suspect the driver: try AIMDO_VIRTUAL_MEMORY=0."
                )
