"""A reserved range of addresses, and which of its pages are mapped."""

from __future__ import annotations

from aimdo.backends.base import Backend
from aimdo.errors import DriverError
from aimdo.sizes import format_size, round_up, touched

MAX_PAGES = 1 << 24


class AddressRange:
    """What VBARs, buffers and the heap are made of. It outlives its owner, to be released afterwards."""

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
        try:
            self.address = backend.reserve(self.size)
        except DriverError as error:
            raise DriverError(
                f"cannot reserve {format_size(nbytes)} of addresses ({error}). Ask for less."
            ) from error

    def pages(self, start: int, stop: int) -> range:
        """The pages that the bytes from `start` to `stop` touch."""
        return touched(start, stop, self.page_size)

    def absent_bytes(self, pages: range) -> int:
        return self.mapped.count(0, pages.start, pages.stop) * self.page_size

    def mapped_pages(self, start: int = 0) -> list[int]:
        return [page for page in range(start, self.mapped.rfind(1) + 1) if self.mapped[page]]

    def map(self, pages: range) -> list[int]:
        """Map those of `pages` that are absent, all of them or none, and return them."""
        done = []
        try:
            for page in pages:
                if not self.mapped[page]:
                    self.backend.map(self.address + page * self.page_size, self.page_size)
                    self.mapped[page] = 1
                    self.mapped_bytes += self.page_size
                    done.append(page)
        except BaseException:
            for page in done:
                self.unmap(page)
            raise
        return done

    def unmap(self, page: int) -> None:
        """The caller has waited for all work that uses the page."""
        self.backend.unmap(self.address + page * self.page_size, self.page_size)
        self.mapped[page] = 0
        self.mapped_bytes -= self.page_size

    def release(self) -> None:
        """Wait for the device, unmap everything, and return the addresses."""
        if self.mapped_bytes:
            self.backend.synchronize()
        for page in self.mapped_pages():
            self.unmap(page)
        self.backend.release(self.address, self.size)
