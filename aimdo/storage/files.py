"""A file of weights, which stays open for as long as anything may be read from it. It is never written to."""

from __future__ import annotations

import errno
import os
import stat
import time
import weakref
from pathlib import Path

from aimdo.backends import platforms
from aimdo.backends.mappings import Mapping
from aimdo.errors import DriverError

_TRANSIENT = {errno.EIO, errno.EAGAIN, errno.EINTR, errno.ETIMEDOUT, errno.ENOMEM, errno.EBUSY, errno.ESTALE}
_PAUSES = (0.01, 0.05, 0.25)  # seconds before each new attempt at a read


class File:
    """Renaming, replacing or deleting it does no harm. A change in place is noticed, and is an error.

    Windows may refuse to replace it, and while a part is mapped also to delete or shorten it.
    """

    def __init__(self, path: Path) -> None:
        self.name = repr(str(path))  # for messages
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError(f"{self.name} is not a regular file.")
        self._platform = platforms.current()
        self.descriptor = self._platform.open(path)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        status = os.fstat(self.descriptor)
        self.size, self._modified = status.st_size, status.st_mtime_ns
        self.can_be_locked = True  # until a driver has refused

    def check(self, key: str, offset: int) -> None:
        status = os.fstat(self.descriptor)
        if status.st_size < self.size:
            raise self._error(key, offset, f"it was truncated from {self.size} to {status.st_size} bytes")
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise self._error(key, offset, "it was changed after it was opened")

    def read(self, key: str, offset: int, target: memoryview) -> None:
        """Fill `target`, through short reads and passing errors. `key` is for messages."""
        pauses, done = iter(_PAUSES), 0
        while done < len(target):
            try:
                count = self._platform.read(self.descriptor, offset + done, target[done:])
                if not count:
                    raise OSError(errno.EIO, "unexpected end of file")
                done += count
            except OSError as error:
                self.check(key, offset + done)
                pause = next(pauses, None) if error.errno in _TRANSIENT else None
                if pause is None:
                    raise self._error(key, offset + done, error.strerror or str(error), error.errno) from error
                time.sleep(pause)
        self.check(key, offset)

    def map(self, key: str, offset: int, nbytes: int, *, writable: bool) -> Mapping:
        try:
            return Mapping(nbytes, self.descriptor, offset, writable=writable)
        except DriverError:
            self.check(key, offset)  # Windows maps nothing past the end
            raise

    def _error(self, key: str, offset: int, cause: str, code: int | None = None) -> OSError:
        return OSError(
            code or errno.EIO,
            f"cannot read {key!r} at offset {offset} of {self.name}: {cause}. A file must stay as it is while "
            "a model is offloaded from it.",
        )
