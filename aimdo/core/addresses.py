"""A reserved range of addresses with its mapped pages, and substitutes for a device without virtual memory."""

from aimdo.backends.base import Backend
from aimdo.errors import DriverError
from aimdo.util.sizes import format_size, round_up, touched

MAX_PAGES = 1 << 24

_NOWHERE = 1 << 62
_BLOCK = 1024  # pages


class Tally:
    """The mapped bytes of several ranges."""

    nbytes = 0


class AddressRange:
    """What VBARs, buffers and the heap are made of. It outlives its owner, to be released afterwards.

    Every mapping in it is one whole page, the last too: some drivers fail if their sizes differ.
    """

    is_virtual = True

    def __init__(self, backend: Backend, nbytes: int, page_size: int) -> None:
        self.backend = backend
        self.page_size = page_size
        self.size = round_up(nbytes, page_size)
        if self.size // page_size > MAX_PAGES:
            raise ValueError(
                f"{format_size(nbytes)} is more than {MAX_PAGES} pages of {format_size(page_size)}. "
                "Ask for less, or raise `page_size`."
            )
        self.mapped = bytearray(self.size // page_size)
        self.mapped_bytes = 0
        self.tally = Tally()  # it may be swapped for a shared one while nothing is mapped
        self._mapped_in_block = [0] * (len(self.mapped) // _BLOCK + 1)
        self.address = self._reserve()

    def pages(self, start: int, stop: int) -> range:
        """Return the pages that the bytes from `start` to `stop` touch."""
        return touched(start, stop, self.page_size)

    def absent_bytes(self, pages: range) -> int:
        count, start, stop = self.mapped.count, pages.start, min(pages.stop, len(self.mapped))
        if stop - start <= _BLOCK:
            return count(0, start, stop) * self.page_size
        first, last = -(-start // _BLOCK), stop // _BLOCK
        between = (last - first) * _BLOCK - sum(self._mapped_in_block[first:last])
        return (count(0, start, first * _BLOCK) + between + count(0, last * _BLOCK, stop)) * self.page_size

    def mapped_pages(self, start: int = 0) -> list[int]:
        return [page for page in range(start, self.mapped.rfind(1) + 1) if self.mapped[page]]

    def map(self, pages: range) -> list[int]:
        """Map those of `pages` that are absent, all of them or none, and return them."""
        done = []
        try:
            for page in pages:
                if not self.mapped[page]:
                    self._map(page)
                    self._count(page, 1)
                    done.append(page)
            if done:
                self.backend.finish_mapping()
        except BaseException:
            for page in done:
                self.unmap(page)
            raise
        return done

    def unmap(self, page: int) -> None:
        """Unmap a page. The caller has waited for all work that uses it."""
        self._unmap(page)
        self._count(page, -1)

    def release(self) -> None:
        """Wait for the device, unmap everything, and return the addresses."""
        if self.mapped_bytes:
            self.backend.synchronize()
        for page in self.mapped_pages():
            self.unmap(page)
        self._release()

    def provide(self, offset: int, nbytes: int) -> int:
        """Return the address of some bytes whose pages are mapped. Their contents are undefined."""
        return self.address + offset

    def withdraw(self, offset: int) -> None:
        """Undo `provide` for the bytes at `offset`, which are about to lose a page."""

    def check(self) -> None:
        absent = self.mapped.count(0) * self.page_size
        assert self.mapped_bytes == self.size - absent, "the count of mapped bytes is wrong"
        assert self.absent_bytes(range(len(self.mapped))) == absent, "the count of a block of pages is wrong"

    def _count(self, page: int, change: int) -> None:
        self.mapped[page] = change > 0
        self._mapped_in_block[page // _BLOCK] += change
        self.mapped_bytes += change * self.page_size
        self.tally.nbytes += change * self.page_size

    def _reserve(self) -> int:
        try:
            return self.backend.reserve(self.size)
        except DriverError as error:
            raise DriverError(
                f"cannot reserve {format_size(self.size)} of addresses ({error}). Ask for less."
            ) from error

    def _release(self) -> None:
        self.backend.release(self.address, self.size)

    def _map(self, page: int) -> None:
        self.backend.map(self.address + page * self.page_size, self.page_size)

    def _unmap(self, page: int) -> None:
        self.backend.unmap(self.address + page * self.page_size, self.page_size)


class Allocations(AddressRange):
    """Without virtual memory: pages are only counted, and each region on them gets an ordinary allocation.

    So the policy and the budget work as ever, but a region has a new address with each new signature.
    """

    is_virtual = False

    def provide(self, offset: int, nbytes: int) -> int:
        self._allocations[offset] = self.backend.allocate(nbytes), nbytes
        return self._allocations[offset][0]

    def withdraw(self, offset: int) -> None:
        self.backend.free(*self._allocations[offset])
        del self._allocations[offset]

    def _reserve(self) -> int:
        self._allocations: dict[int, tuple[int, int]] = {}  # by offset
        return _NOWHERE

    def _release(self) -> None:
        for offset in list(self._allocations):
            self.withdraw(offset)

    def _map(self, page: int) -> None:
        pass

    _unmap = _map


class OneAllocation(Allocations):
    """Without virtual memory, for a buffer or the ring: it is one page, and has an address once that is mapped."""

    def __init__(self, backend: Backend, nbytes: int, page_size: int) -> None:
        super().__init__(backend, nbytes, round_up(nbytes, backend.granularity))

    def _map(self, page: int) -> None:
        self.address = self.provide(0, self.size)

    def _unmap(self, page: int) -> None:
        self.withdraw(0)
