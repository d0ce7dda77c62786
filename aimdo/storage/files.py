"""A file of weights. It is never written to, and it never gives bytes of two versions.

The invariant: every byte that has been used, from any file of a checkpoint, is what that file has now. A file's
*stamp*, which is its size and times, shows every write, but also a `chmod`, a new link or a new name. So when
the stamp changes, the checksums of the used bytes decide.
"""

import errno
import os
import stat
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy

from aimdo.backends import platforms
from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms.base import Stamp
from aimdo.backends.platforms.interrupts import raise_if_from_handler
from aimdo.errors import DriverError
from aimdo.storage.checksums import Checksums, Span, checksum
from aimdo.storage.descriptors import Descriptor, Descriptors, ProcessLock
from aimdo.util.sizes import KiB, MiB

_TRANSIENT = {errno.EIO, errno.EAGAIN, errno.EINTR, errno.ETIMEDOUT, errno.ENOMEM, errno.EBUSY, errno.ESTALE}
_PAUSES = (0.01, 0.05, 0.25)  # seconds before each new attempt at a read
_TICK, _COARSE_TICK = 0.02, 2.0  # seconds within which two writes may get the same time
_SAMPLE = 1 * KiB
_HASHED_AT_ONCE = 4 * MiB  # each part waits for the GIL twice, which costs more than a miss in the cache
_CHANGED = "it was changed after it was opened"


class FileSet:
    """The files of one checkpoint."""

    def __init__(self) -> None:
        self.files: weakref.WeakSet[File] = weakref.WeakSet()
        self.descriptors = Descriptors()
        self.lock = ProcessLock()  # held while they are verified


class File:
    """An open file. Renaming, replacing or deleting it does no harm. A change in place is an error.

    Windows may refuse to replace it, and while a part is mapped also to delete or shorten it.
    """

    def __init__(self, path: Path, fileset: FileSet | None = None) -> None:
        self.name = repr(str(path))  # for messages
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError(f"{self.name} is not a regular file.")
        self._platform, self.path, self._set = platforms.current(), path.resolve(), fileset or FileSet()
        descriptor = self._set.descriptors.open(path)
        self._identity = _identity(os.fstat(descriptor.number))
        self._stamp = self._platform.stamp(descriptor.number)
        time.sleep(_seconds_ambiguous(self._stamp))
        self._platform.await_writes(descriptor.number)
        self.size = self._stamp.size
        self.can_be_locked = True  # until a driver has refused
        self.verifications = 0  # if this grows during a read, the file may have had other bytes meanwhile
        self._checksums = Checksums()
        self._set.descriptors.hold(self, descriptor)
        self._set.files.add(self)

    @property
    def descriptor(self) -> int:
        """A descriptor that stays open for as long as this object lives."""
        self._kept = self.opened("header", 0)
        return self._kept.number

    def opened(self, key: str, offset: int) -> Descriptor:
        """Return the descriptor, reopening the file if need be. Hold it for as long as its number is in use.

        Here and below, `key` and `offset` also say in an error what was being read.
        """
        descriptors = self._set.descriptors
        if descriptor := descriptors.held.get(self):
            return descriptor
        try:
            if self.path.is_file():  # opening a pipe would block
                descriptor = descriptors.open(self.path)
        except OSError as error:
            raise_if_from_handler(error)
            raise self._error(key, offset, error.strerror or str(error), error.errno) from error
        if not descriptor or _identity(os.fstat(descriptor.number)) != self._identity:
            cause = "it was renamed, replaced or deleted, and `ulimit -n` is too low to keep all files open"
            raise self._error(key, offset, cause, errno.ENOENT)
        descriptors.hold(self, descriptor)
        return descriptor

    def check(self, key: str, offset: int) -> None:
        """Raise unless the file still has all the bytes that were used. This is usually one `fstat`."""
        descriptor = self.opened(key, offset)
        if self._platform.stamp(descriptor.number) != self._stamp:
            with self._set.lock():
                # Its unused bytes may be new, so no other shard may have changed either.
                if stamp := self.verify(key, offset):
                    others = {file: file.verify(key, offset) for file in self._set.files if file is not self}
                    for file, verified in {self: stamp, **others}.items():
                        file.accept(verified)

    def read(self, key: str, offset: int, target: memoryview) -> None:
        """Fill `target` with bytes of the tensor `key`."""
        verifications = self.verifications
        self._fill(key, offset, target)
        self.admit(key, offset, target, verifications)

    def admit(self, key: str, offset: int, data: memoryview, verifications: int) -> None:
        """Check `data` before its use, and record its checksum. `verifications` is the count before the read."""
        self.check(key, offset)
        for start, stop in list(self._checksums.gaps(key, offset, offset + len(data))):
            self._checksums.add(key, Span(start, stop, checksum([data[start - offset : stop - offset]])))
        if verifications != self.verifications and checksum([data]) != self._hash(key, offset, offset + len(data)):
            raise self._error(key, offset, _CHANGED)

    def note_use(self, key: str, offset: int, nbytes: int) -> None:
        """Record the checksum of bytes that are about to be used through a mapping. Call `check` after the use.

        They are hashed by reading: a mapping of a file that shrinks meanwhile would kill the process.
        """
        for start, stop in list(self._checksums.gaps(key, offset, offset + nbytes)):
            verifications = self.verifications
            span = Span(start, stop, self._hash(key, start, stop))
            self.check(key, start)
            self._checksums.add(key, span)
            if verifications != self.verifications and span.checksum != self._hash(key, start, stop):
                raise self._error(key, start, _CHANGED)

    def sample(self, key: str, offset: int, nbytes: int) -> None:
        """Checksum both ends of a tensor, so that a replacement is noticed even if it was never read."""
        count = min(nbytes, _SAMPLE)
        self.note_use(key, offset, count)
        self.note_use(key, offset + nbytes - count, count)

    def was_used(self, key: str, offset: int, nbytes: int) -> bool:
        return not any(self._checksums.gaps(key, offset, offset + nbytes))

    def map(self, key: str, offset: int, nbytes: int, *, writable: bool) -> Mapping:
        descriptor = self.opened(key, offset)
        try:
            return Mapping(nbytes, descriptor.number, offset, writable=writable)
        except DriverError:
            self.check(key, offset)  # Windows maps nothing past the end
            raise

    def verify(self, key: str, offset: int) -> Stamp | None:
        """If the stamp has changed, compare the checksums, and return the stamp to `accept`."""
        descriptor = self.opened(key, offset)
        stamp = self._platform.stamp(descriptor.number)
        if stamp == self._stamp:
            return None
        self._check_size(key, offset, stamp)
        is_ambiguous = _seconds_ambiguous(stamp) > 0
        self._platform.await_writes(descriptor.number)
        self.verifications += 1  # before the checksums are listed, for a reader that is about to add one
        if not self._checksums.match(self._hash):
            raise self._error(key, offset, _CHANGED)
        self.verifications += 1
        return self._stamp if is_ambiguous else stamp

    def accept(self, stamp: Stamp | None) -> None:
        """Expect the stamp that `verify` returned, now that the whole checkpoint has been verified."""
        self._stamp = stamp or self._stamp

    def _check_size(self, key: str, offset: int, stamp: Stamp) -> None:
        if stamp.size < self.size:
            raise self._error(key, offset, f"it was truncated from {self.size} to {stamp.size} bytes")
        if stamp.size > self.size:
            raise self._error(key, offset, _CHANGED)

    def _hash(self, key: str, start: int, stop: int) -> int:
        def parts() -> Iterator[memoryview]:
            scratch = numpy.empty(min(_HASHED_AT_ONCE, stop - start), numpy.uint8).data
            for at in range(start, stop, _HASHED_AT_ONCE):
                self._fill(key, at, scratch[: stop - at])
                yield scratch[: stop - at]

        return checksum(parts())

    def _fill(self, key: str, offset: int, target: memoryview) -> None:
        """Read until `target` is full, and retry after transient errors."""
        descriptor, pauses, done = self.opened(key, offset), iter(_PAUSES), 0
        while done < len(target):
            try:
                count = self._platform.read(descriptor.number, offset + done, target[done:])
                if not count:
                    raise OSError(errno.EIO, "unexpected end of file")
                done += count
            except OSError as error:
                raise_if_from_handler(error)
                self._check_size(key, offset + done, self._platform.stamp(descriptor.number))
                pause = next(pauses, None) if error.errno in _TRANSIENT else None
                if pause is None:
                    raise self._error(key, offset + done, error.strerror or str(error), error.errno) from error
                time.sleep(pause)

    def _error(self, key: str, offset: int, cause: str, code: int | None = None) -> OSError:
        return OSError(
            code or errno.EIO,
            f"cannot read {key!r} at offset {offset} of {self.name}: {cause}. A file must stay as it is while "
            "a model is offloaded from it.",
        )


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _seconds_ambiguous(stamp: Stamp) -> float:
    """Return for how much longer a write could leave the stamp unchanged. Some file systems count seconds."""
    tick = _TICK if stamp.changed_ns % 10**9 else _COARSE_TICK + _TICK
    age = (time.time_ns() - stamp.changed_ns) / 1e9
    return tick - max(age, 0) if abs(age) < tick else 0
