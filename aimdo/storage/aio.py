"""Reads on the C library's own threads, through POSIX AIO.

A Python thread needs the GIL between two reads, and hardly gets it while the model launches kernels. These
threads never need it. glibc gives each descriptor one thread, so a file is read through several duplicates.
Anything but a whole, plain read is left to the source's own `read`, which retries and reports.
"""

from __future__ import annotations

import os
from typing import Any

from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms import glibc_aio
from aimdo.backends.platforms.base import bytes_at
from aimdo.storage.descriptors import is_near_limit
from aimdo.storage.files import File
from aimdo.storage.scratch import ScratchFile

_Lane = tuple[File | ScratchFile, int]  # one duplicate of a file's descriptor, and so one thread


class Aio:
    """Runs up to `depth` reads at once. All of them must have ended before this object is collected."""

    def __init__(self, threads: int, depth: int) -> None:
        self._threads, self._turn = threads, 0
        self._memory = Mapping(depth * glibc_aio.REQUEST_BYTES)  # unlike Python's, it outlasts the interpreter
        self._free = [self._memory.address + index * glibc_aio.REQUEST_BYTES for index in range(depth)]
        self._descriptors: dict[_Lane, int] = {}
        self._queues: dict[_Lane, list[int]] = {}  # the requests on each descriptor, in order

    def start(self, source: Any, start: int, nbytes: int, address: int) -> Read | None:
        """Start a read, or return `None` unless `source` is a `Stored` that is not converted, or is in scratch."""
        extent = getattr(source, "verbatim", None)
        place = (extent.file, extent.offset) if extent else getattr(source, "in_scratch", lambda: None)()
        if not (place and glibc_aio.claim()):
            return None
        self._turn += 1
        file, offset = place
        lane, verifications = (file, self._turn % self._threads), file.verifications if extent else None
        try:
            if lane not in self._descriptors:
                opened = file.opened(extent.key, offset) if extent else None
                duplicate = os.dup(opened.number if opened else file.descriptor)
                if is_near_limit(duplicate):
                    os.close(duplicate)
                    return None
                self._descriptors[lane] = duplicate
        except OSError:
            return None
        request = self._free.pop()
        self._queues.setdefault(lane, []).append(request)
        if not glibc_aio.submit(request, self._descriptors[lane], offset + start, address, nbytes):
            self.retire(request, lane)
            return None
        return Read(self, request, lane, source, start, bytes_at(address, nbytes), verifications)

    def cancel(self, request: int, lane: _Lane) -> None:
        """Cancel a request only if it is the last of its lane. glibc would never start those behind it."""
        if request == self._queues[lane][-1]:
            glibc_aio.cancel(request, self._descriptors[lane])

    def abandon(self) -> None:
        """Close the descriptors in a forked child, where the parent's reads never end. Do not use it again."""
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def retire(self, request: int, lane: _Lane) -> None:
        """Recycle a request that has ended, and close its descriptor if no other request needs it."""
        self._free.append(request)
        self._queues[lane].remove(request)
        if not self._queues[lane]:
            del self._queues[lane]
            os.close(self._descriptors.pop(lane))


class Read:
    """One read in progress, with the methods of a `Future` that the read ring uses."""

    def __init__(
        self,
        aio: Aio,
        request: int,
        lane: _Lane,
        source: Any,
        start: int,
        target: memoryview,
        verifications: int | None,
    ) -> None:
        """`source` is a `Stored` or a `Spilled`. Importing those imports torch, which `comfy_aimdo` must not."""
        self._aio, self._request, self._lane = aio, request, lane
        self._source, self._start, self._target = source, start, target
        self._verifications = verifications  # the file's, before the read began. Nobody else writes to scratch
        self._count: int | None = None

    def cancel(self) -> bool:
        """Cancel the read if that is possible, and otherwise wait for it."""
        if self._count is None:
            self._aio.cancel(self._request, self._lane)
        self._wait()
        return True

    def _wait(self) -> None:
        if self._count is None:
            self._count = glibc_aio.collect(self._request)
            self._aio.retire(self._request, self._lane)

    def result(self) -> None:
        self._wait()
        if self._count != len(self._target):
            self._source.read(self._start, self._target)
        elif self._verifications is not None:
            file, key, offset, _ = self._source.verbatim
            if self._verifications == file.verifications:
                file.admit(key, offset + self._start, self._target, self._verifications)
            else:
                self._source.read(self._start, self._target)
