"""`Buffer`: device memory that grows in place and is not paged."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from aimdo.backends.tensors import tensor_at
from aimdo.core.addresses import OneAllocation
from aimdo.device import Device
from aimdo.errors import NoRoom
from aimdo.util.sizes import Size, format_size, parse_size

if TYPE_CHECKING:
    import torch


class Buffer:
    """A range that grows in place, evicts weights to do so, and is never evicted. Made by `Pager.buffer`."""

    def __init__(self, device: Device, max_size: int, page_size: Size | None) -> None:
        self.max_size, self._device, self._closed = max_size, device, False
        page_bytes = device.page_size_or_default(page_size)
        with device.lock.changing():
            device.check_open()
            self._addresses = device.reserve(max_size, page_bytes, OneAllocation, device.budget.buffers)
            self._release = device.lock.on_collect(self, partial(device.unreserve, self._addresses))
            device.buffers.add(self)

    @property
    def address(self) -> int:
        return self._addresses.address

    @property
    def size(self) -> int:
        """The bytes that are mapped."""
        return self._addresses.mapped_bytes

    def get(self, nbytes: Size) -> torch.Tensor:
        """Grow to at least `nbytes`, and return them as a uint8 tensor. What was there stays in place."""
        import torch

        nbytes = parse_size(nbytes, "a buffer's size")
        self._grow(nbytes)
        return tensor_at(self._device.name, self.address, nbytes, torch.uint8, [nbytes], owner=self)

    def _grow(self, nbytes: int) -> None:
        addresses = self._addresses
        with self._device.mutex:
            if self._closed:
                raise RuntimeError("the buffer is closed. Make a new one with pager.buffer().")
            if nbytes > self.max_size:
                raise ValueError(
                    f"cannot grow a buffer to {format_size(nbytes)}, past its max_size of "
                    f"{format_size(self.max_size)}. Make it larger; addresses cost no memory."
                )
            if nbytes > self.size:
                try:
                    self._map(addresses.pages(self.size, nbytes))
                except NoRoom as error:
                    whole = "" if addresses.is_virtual else " Without virtual memory it takes its whole max_size."
                    raise NoRoom(f"{error}{whole}").for_user() from None

    def _map(self, pages: range) -> None:
        device, addresses = self._device, self._addresses
        grow = partial(device.evictor.make_room, addresses.absent_bytes(pages), partial(addresses.map, pages))
        try:
            grow("a buffer")
        except NoRoom:
            if not any(table.limit for table in device.ranking.open()):
                raise
            device.garbage.collect()  # a dropped model may still protect its pages
            grow("a buffer")

    def close(self) -> None:
        """Give back the memory. Tensors from `get` must not be used afterwards."""
        with self._device.lock.changing():
            self._closed = True
            self._release()

    def __enter__(self) -> Buffer:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
