import errno
import os
import tempfile
import weakref

import pytest

from aimdo.backends import platforms
from aimdo.storage import scratch


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


class Disk:
    """Where the scratch files of one test go. It is full once they take `size`."""

    def __init__(self, folder):
        self.folder, self.size, self.code = folder, 1 << 40, errno.ENOSPC

    @property
    def used(self):
        return sum(file.nbytes for file in scratch._files)


@pytest.fixture
def disk(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.setattr(scratch, "_files", weakref.WeakKeyDictionary())
    disk, claim = Disk(scratch.folder()), platforms.current().claim_space

    def claim_if_there_is_room(descriptor, nbytes):
        if disk.used + nbytes > disk.size:
            raise OSError(disk.code, os.strerror(disk.code))
        claim(descriptor, nbytes)

    monkeypatch.setitem(vars(platforms.current()), "claim_space", claim_if_there_is_room)
    return disk
