"""A first-fit allocator of addresses. Blocks in use are mapped, and the pages of holes can be unmapped."""

from bisect import bisect_left

from aimdo.backends.base import Backend
from aimdo.core.addresses import AddressRange


class Arena:
    def __init__(self, backend: Backend, nbytes: int, page_size: int) -> None:
        self.addresses = AddressRange(backend, nbytes, page_size)
        self._holes = [range(self.addresses.size)]  # in order of offset, and never adjacent

    @property
    def is_empty(self) -> bool:
        return self._holes == [range(self.addresses.size)]

    def allocate(self, nbytes: int, *, mapped_only: bool) -> int | None:
        """Take the lowest `nbytes` that are free, and return their offset."""
        addresses = self.addresses
        for index, hole in enumerate(self._holes):
            stop = hole.start + nbytes
            if stop <= hole.stop and not (
                mapped_only and addresses.absent_bytes(addresses.pages(hole.start, stop))
            ):
                self._holes[index : index + 1] = [range(stop, hole.stop)] if stop < hole.stop else []
                return hole.start
        return None

    def free(self, offset: int, nbytes: int) -> int:
        """Free the bytes, and return the size of the hole that they become part of."""
        holes, start, stop = self._holes, offset, offset + nbytes
        first = last = bisect_left(holes, offset, key=lambda hole: hole.start)
        if first and holes[first - 1].stop == start:
            first -= 1
            start = holes[first].start
        if last < len(holes) and holes[last].start == stop:
            stop = holes[last].stop
            last += 1
        holes[first:last] = [range(start, stop)]
        return stop - start

    def idle_pages(self) -> list[int]:
        """Return the mapped pages that lie wholly in a hole."""
        mapped, size = self.addresses.mapped, self.addresses.page_size
        end = mapped.rfind(1) + 1
        return [
            page
            for hole in self._holes
            for page in range(-(-hole.start // size), min(hole.stop // size, end))
            if mapped[page]
        ]
