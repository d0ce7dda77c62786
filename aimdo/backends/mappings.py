"""Mappings of host memory, anonymous or of a file, each of which lives as long as one object does."""

from __future__ import annotations

import weakref
from bisect import bisect_right

import numpy

from aimdo.backends import platforms
from aimdo.backends.platforms.base import bytes_at

# Linux allows 65,530 mappings in all. Anonymous ones merge with their neighbours, and those of files do not.
_MOST_OF_FILES = 16_384
_of_files: weakref.WeakSet[Mapping] = weakref.WeakSet()


def can_map_more_files() -> bool:
    return len(_of_files) < _MOST_OF_FILES


class Mapping:
    """`nbytes` at `address`, which go back to the system when this object is collected. It never writes to a file.

    Without `file` it is anonymous memory. With `file` it maps the bytes from `offset` on; if it is `writable`,
    a page that is written becomes a private copy.
    """

    def __init__(self, nbytes: int, file: int = -1, offset: int = 0, *, writable: bool = True) -> None:
        self._platform = platform = platforms.current()
        self.nbytes, self.is_file = nbytes, file >= 0
        lead = offset % platform.file_alignment
        if self.is_file:
            start = platform.map_file(file, offset - lead, lead + nbytes, writable=writable)
        else:
            start = platform.allocate(lead + nbytes)
        undo = platform.unmap_file if self.is_file else platform.release
        weakref.finalize(self, undo, start, lead + nbytes).atexit = False
        self.address = start + lead
        self._is_cache_told = self.is_file and platform.tells_cache_of(file)
        if self.is_file:
            _of_files.add(self)

    def ends_in_ram(self) -> bool:
        """Return whether the last page is known to be cached. Asking about all takes as long as mapping them."""
        last = self.address + self.nbytes - 1
        return self._is_cache_told and self._platform.is_cached(last - last % self._platform.page_size)

    def touch(self) -> None:
        """Give anonymous memory its pages, which takes far longer than page-locking them does."""
        numpy.frombuffer(bytes_at(self.address, self.nbytes), numpy.uint8)[:: self._platform.page_size] = 0

    def populate(self, start: int, nbytes: int) -> None:
        """Read some of the file's pages in. Unlike touching them, this is harmless if the file has shrunk."""
        lead = (self.address + start) % self._platform.page_size
        self._platform.populate(self.address + start - lead, lead + nbytes)


class MappedFiles:
    """The set of addresses that are mappings of files, whoever made them, as of its creation. Linux only."""

    def __init__(self) -> None:
        self._edges = [edge for span in platforms.current().file_backed_ranges() for edge in span]

    def __contains__(self, address: int) -> bool:
        return bisect_right(self._edges, address) % 2 == 1
