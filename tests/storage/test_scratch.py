"""Memory in files that have no name."""

import errno
import os
import random
import signal
import sys
import tempfile

import pytest
import torch

from aimdo.backends import platforms
from aimdo.backends.platforms.base import Platform, bytes_at
from aimdo.storage import scratch
from tests.support import MiB, run_child

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="asks Linux")


def test_blocks_never_overlap_and_their_space_is_used_again(disk):
    chance, blocks, sizes = random.Random(0), {}, []
    for lap in range(3000):
        slot, mark = chance.randrange(100), lap % 256
        if slot in blocks:
            block, old = blocks.pop(slot)
            assert bytes_at(block.address, block.nbytes).tobytes().count(old) == block.nbytes
        block = scratch.allocate(chance.randrange(1, 100_000))
        bytes_at(block.address, block.nbytes)[:] = bytes([mark]) * block.nbytes
        blocks[slot] = block, mark
        sizes.append(disk.used)
    assert max(sizes) < 2 * sum(block.nbytes for block, _ in blocks.values())
    del blocks, block
    assert disk.used == 0


def test_many_blocks_take_few_files(disk):
    blocks = [scratch.allocate(4096) for _ in range(5000)]
    assert len({block.file for block in blocks}) < 20


def test_the_last_of_a_disk_is_used_before_the_error_says_what_to_do(disk):
    disk.size, blocks = 10 * MiB, []
    with pytest.raises(OSError, match=r"256.0 KiB of weights.*Free some space.*TMPDIR.*host_budget") as caught:
        while True:
            blocks.append(scratch.allocate(MiB // 4))
    assert len(blocks) == 40 and caught.value.errno == errno.ENOSPC and repr(disk.folder) in str(caught.value)


@pytest.mark.parametrize("claim", [type(platforms.current()).claim_space, Platform.claim_space])
@on_linux
def test_the_space_is_taken_before_anything_is_written(claim, tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        claim(platforms.current(), file.fileno(), 3 * MiB // 2)
        status = os.fstat(file.fileno())
    assert status.st_size == 3 * MiB // 2 <= 512 * status.st_blocks


@on_linux
def test_a_folder_in_ram_is_passed_over_or_else_warned_of(tmp_path, monkeypatch, caplog):
    platform = platforms.current()
    if platform.is_in_ram(str(tmp_path)) or not platform.is_in_ram("/dev/shm"):
        pytest.skip("needs one folder on a disk and one in RAM")
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    for spare, expected in (str(tmp_path), str(tmp_path)), ("/dev/shm", "/dev/shm"):
        monkeypatch.setattr(type(platform), "spare_folders", (str(tmp_path / "missing"), spare))
        scratch._on_disk.cache_clear()
        assert scratch.folder() == expected and ("take RAM" in caplog.text) == (expected == "/dev/shm")
    scratch._on_disk.cache_clear()


def test_a_tensor_keeps_its_block(disk):
    view = scratch.empty([4, 1000], torch.float16).fill_(2)[1:]
    other = scratch.empty([4, 1000], torch.float16).fill_(3)
    assert view.sum() == 6000 and scratch.block_under(view.untyped_storage()) and other.is_contiguous()


@on_linux
def test_a_limit_on_file_sizes_is_an_error_and_a_kill_leaves_nothing(tmp_path):
    code = """
        import os, resource, signal
        from aimdo.storage import scratch

        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        block = scratch.allocate(1 << 20)
        try:
            scratch.allocate(2 << 20)
        except OSError as error:
            print(error.errno, scratch.folder() in str(error), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    child = run_child(code, timeout=30, TMPDIR=str(tmp_path))
    assert (child.returncode, child.stdout) == (-signal.SIGKILL, f"{errno.EFBIG} True\n"), child.stderr
    assert not list(tmp_path.iterdir())
