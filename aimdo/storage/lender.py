"""Choose the memory that backs the state dict of a model whose weights are in files.

`torch.save` truncates its target before it touches a tensor. If the state dict is a mapping of that very file,
the process dies and the file is lost. So a model is lent in the first of these ways that can take all of it,
because one mapped weight would be enough to break the save:

1. From RAM, if it fits the limit.
2. From scratch files that have no name, if it is small. Libraries ask for a state dict just to see its keys.
3. From private mappings of its own files.
"""

import shutil
import tempfile
import weakref
from dataclasses import dataclass, field

import numpy

from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms.interrupts import raise_if_from_handler
from aimdo.storage.copies import Loan, ModelCache
from aimdo.storage.files import File
from aimdo.storage.reader import CHUNK
from aimdo.storage.stored import Extent, Stored
from aimdo.util.sizes import GiB, MiB

_MOST_IN_SCRATCH = 2 * GiB
_WINDOW = 256 * MiB  # the weights in one window share a mapping, since a process has a limit on mappings


@dataclass
class _Window:
    """A writable mapping of a part of a file, or of a copy of that part."""

    memory: Mapping
    start: int  # in the file
    maps_checkpoint: bool
    lent: set[int] = field(default_factory=set)  # the offsets of the weights that the user may have edited


class Lender:
    """Makes the loans of one model that take no RAM. It lasts until the next call of a model."""

    def __init__(self, cache: ModelCache, room: int) -> None:
        """`room` is the RAM that there would be with an empty cache."""
        nbytes = sum(copy.nbytes for copy in cache.copies if copy.stored and not copy.loan)
        self._fits_ram = nbytes <= room
        self._fits_scratch = not self._fits_ram and nbytes <= _scratch_room()
        self._windows: weakref.WeakValueDictionary[tuple[File, int], _Window] = weakref.WeakValueDictionary()

    def mapped(self, stored: Stored) -> Loan | None:
        """Return a loan that maps a file, or `None` if the weight is to be lent from RAM."""
        extent = stored.verbatim
        if self._fits_ram or not extent:
            return None
        file, _, offset, nbytes = extent
        start = offset - offset % _WINDOW
        if offset + nbytes > start + _WINDOW:
            window = self._new_window(extent, offset, nbytes)
        else:
            found = self._windows.get((file, start))
            if found is None or offset in found.lent:
                found = self._new_window(extent, start, min(_WINDOW, file.size - start))
            self._windows[file, start] = window = found
        window.lent.add(offset)
        address = window.memory.address + offset - window.start
        return Loan(stored, window.memory, address, window.maps_checkpoint, owner=window)

    def _new_window(self, extent: Extent, start: int, nbytes: int) -> _Window:
        if self._fits_scratch:
            try:
                return _Window(_scratch_copy(extent, start, nbytes), start, maps_checkpoint=False)
            except OSError as error:  # the disk is full. If the checkpoint failed instead, the loan raises later
                raise_if_from_handler(error)
            self._fits_scratch = False
        return _Window(extent.file.map(extent.key, start, nbytes, writable=True), start, maps_checkpoint=True)


def _scratch_room() -> int:
    try:
        return min(_MOST_IN_SCRATCH, shutil.disk_usage(tempfile.gettempdir()).free // 2)
    except OSError as error:
        raise_if_from_handler(error)
        return 0


def _scratch_copy(extent: Extent, start: int, nbytes: int) -> Mapping:
    buffer = numpy.empty(min(CHUNK, nbytes), numpy.uint8).data
    with tempfile.TemporaryFile() as scratch:  # the mapping keeps it alive
        for at in range(0, nbytes, CHUNK):
            extent.file.read(extent.key, start + at, buffer[: nbytes - at])
            scratch.write(buffer[: nbytes - at])
        scratch.flush()
        return Mapping(nbytes, scratch.fileno())
