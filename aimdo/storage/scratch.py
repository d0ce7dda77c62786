"""Memory that is backed by scratch files, so that the system can write it out and take the RAM back.

A scratch file has no name, and so is gone however the process ends. Its space on the disk is claimed before it is
mapped, because a write through a mapping that finds the disk full kills the process. Each file is mapped once and
holds many blocks, and each new file is larger, so any number of blocks needs few descriptors and mappings. A block
that is dropped is used again, and a file is closed with its last block.

A fork *freezes* the files. Both processes then map them privately, and neither writes to them again.
"""

from __future__ import annotations

import ctypes
import errno
import logging
import math
import os
import tempfile
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING

from aimdo.backends import platforms
from aimdo.backends.platforms.base import at_fork, bytes_at
from aimdo.backends.platforms.interrupts import Uninterrupted, raise_if_from_handler
from aimdo.backends.tensors import tensor_at
from aimdo.storage.descriptors import ProcessLock
from aimdo.util.sizes import MiB, format_size, round_up

if TYPE_CHECKING:
    import torch

log = logging.getLogger("aimdo")

_SMALLEST_FILE = 1 * MiB
_MOST_OVERLAYS = 8192  # each takes two of the mappings that a process may have
_GROWTH = 4  # a new file adds one part in this many to the space that there is


class ScratchFile:
    """One file and its mapping. Its blocks keep it alive."""

    def __init__(self, folder: str, nbytes: int) -> None:
        self._platform = platform = platforms.current()
        with Uninterrupted(), ExitStack() as undo:
            self.descriptor = undo.enter_context(tempfile.TemporaryFile(buffering=0, dir=folder)).fileno()
            platform.claim_space(self.descriptor, nbytes)
            self.address = platform.map_shared(self.descriptor, nbytes)
            undo.callback(platform.unmap_file, self.address, nbytes)
            weakref.finalize(self, undo.pop_all().close).atexit = False
        self.nbytes = nbytes
        self.is_frozen = False
        self.dropped: deque[tuple[int, int]] = deque()  # a finaliser can run anywhere, so it only appends here
        self.overlays: weakref.WeakKeyDictionary[Block, int] = weakref.WeakKeyDictionary()  # see `put_under`
        self._gaps = [(0, nbytes)]  # the start and stop of each free part, in order

    def take(self, nbytes: int) -> int | None:
        """Return the offset of `nbytes` that were free, if there are that many in a row."""
        while self.dropped:
            self._add_gap(*self.dropped.popleft())
        for index, (start, stop) in enumerate(self._gaps):
            if stop - start >= nbytes:
                self._gaps[index : index + 1] = [(start + nbytes, stop)] if start + nbytes < stop else []
                return start
        return None

    def _add_gap(self, start: int, stop: int) -> None:
        first = last = bisect_left(self._gaps, (start, stop))
        if last < len(self._gaps) and self._gaps[last][0] == stop:
            stop, last = self._gaps[last][1], last + 1
        if first and self._gaps[first - 1][1] == start:
            start, first = self._gaps[first - 1][0], first - 1
        self._gaps[first:last] = [(start, stop)]

    def freeze(self) -> None:
        if not self.is_frozen:
            self.is_frozen = True
            self._platform.remap(self.address, self.nbytes, self.descriptor, 0, shared=False)
            for block, address in list(self.overlays.items()):
                self._platform.remap(address, block.nbytes, self.descriptor, block.offset, shared=False)


class Block:
    """`nbytes` of writable memory at `address`, which is the start of a page. They last as long as this object."""

    def __init__(self, file: ScratchFile, offset: int, nbytes: int) -> None:
        self.file, self.offset, self.nbytes = file, offset, nbytes
        self.address = file.address + offset
        self.owner: object = None  # only kept alive
        weakref.finalize(self, file.dropped.append, (offset, offset + nbytes)).atexit = False


def allocate(nbytes: int) -> Block:
    """Return a block of at least `nbytes`, with any contents. Raise `OSError` if the disk has no room."""
    nbytes = round_up(max(nbytes, 1), platforms.current().page_size)
    with _lock(), Uninterrupted():
        files = [file for file in _files if not file.is_frozen]
        for file in files:
            if (offset := file.take(nbytes)) is not None:
                return Block(file, offset, nbytes)
        file = _new_file(nbytes, max(_SMALLEST_FILE, sum(file.nbytes for file in files) // _GROWTH))
        _files[file] = None
        file.take(nbytes)
        return Block(file, 0, nbytes)


def put_under(address: int, nbytes: int, owner: object, read: Callable[[int, memoryview], None]) -> Block | None:
    """Move the whole pages within a range of a mapping to a scratch file, and leave them at their addresses.

    `read(start, target)` gives the range's bytes, and `owner` keeps it mapped. The range is good for as long as
    the block that is returned lives. If the system cannot do this, nothing changes and there is no block.
    """
    platform = platforms.current()
    lead, nbytes = _whole_pages(address, nbytes)
    with _lock():  # so no fork can come between the copy and the mapping
        if nbytes <= 0 or not platform.can_remap or sum(len(file.overlays) for file in _files) >= _MOST_OVERLAYS:
            return None
        block = allocate(nbytes)
        read(lead, bytes_at(block.address, nbytes))
        with Uninterrupted():
            block.owner, block.file.overlays[block] = owner, address + lead
            platform.remap(address + lead, nbytes, block.file.descriptor, block.offset, shared=True)
        return block


def write_out(address: int, nbytes: int) -> None:
    """Free the RAM of the written pages of someone else's private mapping, which `Platform.can_replace`.

    It goes on as a private mapping, of a scratch file that only the mapping keeps alive.
    """
    platform, (lead, nbytes) = platforms.current(), _whole_pages(address, nbytes)
    if nbytes > 0:
        file = _new_file(nbytes, nbytes)
        ctypes.memmove(file.address, address + lead, nbytes)
        platform.remap(address + lead, nbytes, file.descriptor, 0, shared=False)


def _whole_pages(address: int, nbytes: int) -> tuple[int, int]:
    """Return the offset and the size of the whole pages within a range."""
    page_size = platforms.current().page_size
    lead = -address % page_size
    return lead, (nbytes - lead) // page_size * page_size


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return a contiguous CPU tensor in a scratch file, with any contents. Raise `OSError` if the disk is full."""
    nbytes = math.prod(shape) * dtype.itemsize
    block = allocate(nbytes)
    return tensor_at("cpu", block.address, nbytes, dtype, shape, owner=block)


def block_under(storage: object) -> Block | None:
    """Return the block of a storage that `empty` made."""
    owner = getattr(storage, "aimdo_owner", None)
    return owner if isinstance(owner, Block) else None


def folder() -> str:
    """Return the folder for temporary files, or another if that one is in RAM."""
    return _on_disk(tempfile.gettempdir())


@cache
def _on_disk(usual: str) -> str:
    platform = platforms.current()
    spare = [each for each in map(os.path.expanduser, platform.spare_folders) if os.access(each, os.W_OK)]
    for each in usual, *spare:
        if not platform.is_in_ram(each):
            return each
    log.warning("scratch files in %r take RAM, beyond `host_budget`. Set TMPDIR to a folder on a disk.", usual)
    return usual


def _new_file(least: int, wanted: int) -> ScratchFile:
    """Return a file of about `wanted` bytes, or as few as `least` if the disk is nearly full."""
    count, where = max(wanted // least, 1), "the folder for temporary files"
    while True:
        try:
            where = repr(found := folder())
            return ScratchFile(found, count * least)
        except OSError as error:
            raise_if_from_handler(error)
            if not (count := count // 2):
                remedy = "Raise `ulimit -n`" if error.errno == errno.EMFILE else "Free some space there"
                raise OSError(
                    error.errno,
                    f"cannot put {format_size(least)} of weights in a scratch file in {where}: "
                    f"{error.strerror or error}. {remedy}, set TMPDIR to a folder on another disk, or raise "
                    "`host_budget`.",
                ) from error


def _freeze() -> None:
    with _lock():
        for file in list(_files):
            file.freeze()


_lock = ProcessLock()
_files: weakref.WeakKeyDictionary[ScratchFile, None] = weakref.WeakKeyDictionary()  # the oldest first
# Another thread may add a file while the fork waits for the pagers' locks, so it is done afterwards too.
at_fork(before=_freeze, after_in_parent=_freeze, after_in_child=_freeze)
