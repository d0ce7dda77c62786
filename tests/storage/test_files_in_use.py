"""Never mixed weights, never a lost file, and any number of shards and weights."""

import json
import os
import random
import shutil
import sys
import threading

import psutil
import pytest
import torch
from safetensors.torch import save_file

import aimdo
from aimdo.backends import mappings, platforms
from aimdo.storage import files, lender
from aimdo.storage.checksums import Checksums, Span
from aimdo.storage.files import File
from tests.support import Chain, MiB, assert_clean, counting, on_meta, run_child, saved, streamer_of

WIDTH = 128
SIZE = 4 * WIDTH**2
X = torch.linspace(-1, 1, WIDTH)[None]
CHANGED = r"\.safetensors': it was changed after it was opened"

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses most changes to a file in use")
reads_linuxs_maps = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists mappings in full")


@pytest.fixture(params=["mapped", "through the ring", "converted"])
def streamed(request, fake, path):
    """A model that needs its file at every step, and an ordinary one."""
    reference = Chain(4, WIDTH).to(torch.float64 if request.param == "converted" else torch.float32)
    os.utime(saved(reference, path), (1, 1))
    return load(path, host_budget=MiB if request.param == "mapped" else SIZE), reference.float()


def load(weights, layers=4, resident=0, **settings):
    model = aimdo.offload(on_meta(Chain, layers, WIDTH), weights=weights, device="cpu", **settings)
    if resident is not None:
        aimdo.init("cpu").vbars[0].set_watermark(resident)
    return model


def flip(path, key, at=SIZE // 2):
    """Change one byte of a tensor in place, and set the time back."""
    before = path.stat()
    with open(path, "r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        offset = 8 + length + json.loads(file.read(length))[key]["data_offsets"][0] + at
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 0x40]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def sharded(model, folder):
    paths = [folder / f"{number}.safetensors" for number in range(len(model.layers))]
    for number, path in enumerate(paths):
        save_file(model.layers[number].state_dict(prefix=f"layers.{number}."), path)
    return paths


def mapped(path):
    return sum(each.path == str(path) for each in psutil.Process().memory_maps(grouped=False))


# Changes


def test_changes_that_leave_the_bytes_do_no_harm(streamed, path):
    (model, reference), other = streamed, path.with_name("other")
    for change in (
        path.touch,
        lambda: path.chmod(0o600),
        lambda: os.link(path, other),
        lambda: [flip(other, "layers.0.weight") for _ in range(2)],
        lambda: other.rename(path.with_name("third")).unlink(),
        lambda: os.replace(saved(Chain(4, WIDTH), other), path),
    ):
        change()
        assert torch.equal(model(X), reference(X))


@pytest.mark.parametrize(("key", "at"), [("layers.2.weight", SIZE // 2), ("layers.3.bias", 7)])
def test_one_changed_byte_is_an_error_until_it_is_changed_back(streamed, path, key, at):
    model, reference = streamed
    model(X), model(X)
    flip(path, key, at)
    for _ in range(2):
        with pytest.raises(OSError, match=CHANGED):
            model(X)
    flip(path, key, at)
    assert torch.equal(aimdo.release(model)(X), reference(X))


def test_an_unchanged_file_is_not_hashed_again(streamed, monkeypatch):
    model, reference = streamed
    model(X)
    monkeypatch.setattr(files, "checksum", None)
    assert torch.equal(model(X), reference(X))


@pytest.mark.parametrize("how", ["with other weights", "one byte, and one in a shard that was used"])
def test_a_shard_is_overwritten_before_its_first_read(host, tmp_path, how):
    reference = Chain(2, WIDTH)
    paths = sharded(reference, tmp_path)
    model = load(paths, layers=2, resident=None)
    model(X, [0])
    if how == "with other weights":
        reference.layers[1].weight.mul_(2)
        (tmp_path / "new").mkdir()
        shutil.copyfile(sharded(reference, tmp_path / "new")[1], paths[1])
    else:
        flip(paths[0], "layers.0.weight"), flip(paths[1], "layers.1.weight")
    for _ in range(2):
        with pytest.raises(OSError, match=CHANGED):
            model(X)


def test_a_write_between_the_check_and_the_copy_fails_the_next_call(fake, path, monkeypatch):
    model, upload = load(saved(Chain(1, WIDTH), path), layers=1, resident=None), fake._device.backend.upload
    monkeypatch.setattr(
        fake._device.backend, "upload", lambda *args: (flip(path, "layers.0.weight"), upload(*args))
    )
    model(X)
    with pytest.raises(OSError, match=CHANGED):
        model(X)


def test_two_writes_within_one_tick_of_a_coarse_clock(path, monkeypatch):
    path.write_bytes(bytes(100))
    file, platform = File(path), platforms.current()
    file.read("key", 0, memoryview(bytearray(100)))
    now = file._stamp.changed_ns // 10**9 * 10**9 + 10**9
    monkeypatch.setitem(vars(platform), "stamp", lambda _: file._stamp._replace(changed_ns=now))
    monkeypatch.setattr(files.time, "time_ns", lambda: now + 10**9)
    file.check("key", 0)
    path.write_bytes(b"\1" * 100)
    with pytest.raises(OSError, match=CHANGED):
        file.check("key", 0)


@pytest.mark.parametrize("was_read", [False, True])
def test_bytes_that_a_file_had_only_during_a_read_are_not_used(path, monkeypatch, was_read):
    path.write_bytes(bytes(100))
    file, platform, real = File(path), platforms.current(), platforms.current().read
    file.read("key", 0, memoryview(bytearray(100 if was_read else 10)))

    def read(*args):
        monkeypatch.undo()
        path.write_bytes(b"\1" * 100)
        count = real(*args)
        path.write_bytes(bytes(100))
        return count

    monkeypatch.setitem(vars(platform), "read", read)
    with pytest.raises(OSError, match=CHANGED):
        file.read("key", 50, memoryview(bytearray(50)))


def test_a_file_is_touched_all_the_time_while_it_is_first_read(streamed, path):
    (model, reference), done = streamed, threading.Event()

    def touch():
        while not done.wait(0.001):
            path.touch()

    (toucher := threading.Thread(target=touch)).start()
    try:
        assert torch.equal(model(X), reference(X))
    finally:
        done.set(), toucher.join()


def test_every_byte_gets_one_checksum():
    chance, checksums, covered = random.Random(0), Checksums(), set()
    for _ in range(300):
        start = chance.randrange(2000)
        stop = start + chance.randrange(30)
        gaps = list(checksums.gaps("key", start, stop))
        assert [at for gap in gaps for at in range(*gap)] == sorted(set(range(start, stop)) - covered)
        covered.update(range(start, stop))
        for gap in gaps:
            checksums.add("key", Span(*gap, 0))


# State dicts


def test_a_mapped_state_dict_of_a_changed_file_fails_its_own_model_and_no_other(fake, path, monkeypatch):
    monkeypatch.setattr(lender, "_MOST_IN_SCRATCH", 0)
    reference = Chain(4, WIDTH)
    broken = load(saved(reference, path), host_budget=SIZE)
    other, state = load(saved(reference, path.with_name("other"))), broken.state_dict()
    assert torch.equal(broken(X), reference(X))
    flip(path, "layers.1.weight")
    with pytest.raises(OSError, match=CHANGED):
        aimdo.release(broken)(X)
    del state
    assert torch.equal(other(X), reference(X))
    with pytest.raises(OSError, match=CHANGED):
        broken(X)


def test_a_model_is_saved_over_its_own_file_and_goes_on(tmp_path):
    code = """
        import itertools, os, sys, torch, aimdo
        from tests.support import Chain, on_meta, saved

        def through_open(model, path):
            state = model.state_dict()
            with open(path, "wb") as file:
                assert torch.equal(model(x), reference(x))
                torch.save(state, file)

        def directly(model, path):
            torch.save(model.state_dict(), path)

        torch.set_grad_enabled(False)
        x, path = torch.randn(2, 128), os.path.join(sys.argv[1], "weights")
        for budget, save, stored in itertools.product(
            [None, "1MiB", "64KiB"], [directly, through_open], [torch.float32, torch.float16]
        ):
            reference = Chain(4, 128).to(stored)
            model = on_meta(Chain, 4, 128)
            aimdo.offload(model, weights=saved(reference, path), device="cpu", host_budget=budget)
            reference.float(), model(x)
            for _ in range(2):
                for each in model, reference:
                    each.layers[1].weight.mul_(2)
                save(model, path)
                torch.testing.assert_close(dict(torch.load(path)), dict(reference.state_dict()), rtol=0, atol=0)
                assert torch.equal(aimdo.release(model)(x), reference(x))
            assert torch.equal(aimdo.restore(model)(x), reference(x))
            aimdo.init("cpu").close()
    """
    child = run_child(code, tmp_path, timeout=60, TMPDIR=str(tmp_path))
    assert child.returncode == 0 and not list(tmp_path.glob("tmp*")), child.stderr


def test_a_file_that_is_opened_for_writing_first_is_an_error_and_no_crash(host, path):
    model = load(saved(Chain(4, WIDTH), path))
    with open(path, "wb"), pytest.raises(OSError, match="truncated"):
        model.state_dict()


def test_looking_at_the_keys_again_reads_nothing_and_keeps_to_the_budget(fake, path):
    reference = Chain(4, WIDTH)
    other = load(saved(reference, path.with_name("other")), host_budget=6 * SIZE)
    model = load(saved(reference, path))
    other(X)
    before = fake.stats().read_bytes
    for _ in range(2):
        assert list(model.state_dict()) == list(reference.state_dict()) and fake.stats().host_bytes <= 6 * SIZE
        assert torch.equal(model(X), reference(X))
    assert fake.stats().read_bytes - before == 4 * SIZE


@reads_linuxs_maps
@pytest.mark.parametrize("scratch", [0, MiB])
def test_weights_that_do_not_fit_share_mappings_and_keep_their_edits(fake, path, monkeypatch, scratch):
    monkeypatch.setattr(lender, "_MOST_IN_SCRATCH", scratch)
    monkeypatch.setattr(lender, "_WINDOW", 8 * SIZE)
    reference = Chain(12, WIDTH)
    model = load(saved(reference, path), layers=12, host_budget=4 * SIZE)
    state, original = model.state_dict(), path.read_bytes()
    assert fake.stats().host_bytes == 0 and mapped(path) in ([0] if scratch else [1, 2, 3])
    assert all(torch.equal(state[key], value) for key, value in reference.state_dict().items())
    for edited in state, reference.state_dict():
        edited["layers.1.weight"].data.mul_(2)
    del state, edited
    aimdo.release(model)
    assert fake.stats().host_bytes == SIZE and not mapped(path)
    assert torch.equal(model(X), reference(X)) and path.read_bytes() == original


# Counts


@reads_linuxs_maps
def test_the_cache_takes_new_memory_before_mappings_run_out(fake, path, monkeypatch):
    monkeypatch.setattr(mappings, "_MOST_OF_FILES", len(mappings._of_files) + 3)
    reference = Chain(8, WIDTH)
    model = load(saved(reference, path), layers=8, host_budget=MiB)
    assert torch.equal(model(X), reference(X)) and 0 < mapped(path) <= 3 and fake.stats().locked_bytes == 8 * SIZE


def test_a_full_cache_looks_at_no_more_victims_than_it_needs(fake, tmp_path):
    first, second = (load(saved(Chain(40, WIDTH), tmp_path / name), 40, host_budget=40 * SIZE) for name in "ab")
    first(X)
    cache, seen = first.forward.model.cache, []
    cache.eviction_order = lambda real=cache.eviction_order: (seen.append(copy) or copy for copy in real())
    with counting(streamer_of(fake).source.host_cache, "put") as calls:
        second(X)
    assert len(seen) == 40 and calls["put"] == 80


def test_more_shards_than_descriptors(tmp_path):
    code = """
        import gc, os, resource, sys, torch, aimdo
        from pathlib import Path
        from tests.storage.test_files_in_use import WIDTH, X, Chain, load, saved, sharded

        folder, large, small = Path(sys.argv[1]), Chain(150, WIDTH), Chain(4, WIDTH)
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        for taken in 0, 80:
            own = [open(os.devnull) for _ in range(taken)]
            other, paths = load(saved(small, folder / "small")), sharded(large, folder)
            os.chdir(folder)
            model = load([path.name for path in paths], 150, host_budget="4MiB")
            os.chdir("/"), (folder / "small").unlink(), paths[0].unlink(), paths[100].touch()
            with torch.no_grad():
                assert all(torch.equal(model(X), large(X)) and torch.equal(other(X), small(X)) for _ in range(3))
                aimdo.release(model)
                own += [open(os.devnull) for _ in range(8)]
                os.replace(saved(small, folder / "new"), paths[100])
                try:
                    model(X)
                except OSError as error:
                    print("100.safetensors" in str(error) and "ulimit -n" in str(error))
            aimdo.init("cpu").close()
            del own, model, other
            gc.collect()
        print(resource.getrlimit(resource.RLIMIT_NOFILE))
    """
    child = run_child(code, tmp_path, timeout=60)
    assert (child.returncode, child.stdout) == (0, "True\nTrue\n(128, 128)\n"), child.stderr


# Forks


def test_a_forked_child_reads_while_its_parents_reads_are_under_way(tmp_path):
    code = """
        import logging, os, signal, sys, threading, warnings, torch
        from aimdo import registry
        from aimdo.backends import platforms
        from aimdo.storage import descriptors
        from tests.backends.fake_cuda import FakeBackend, FakeDriver
        from tests.storage.test_files_in_use import SIZE, WIDTH, X, Chain, aimdo, load, saved

        warnings.simplefilter("ignore"), logging.disable(), torch.set_grad_enabled(False), torch.set_num_threads(1)
        registry.HostBackend = lambda: FakeBackend(FakeDriver())
        path, parent, go = sys.argv[1] + "/model.safetensors", os.getpid(), threading.Event()
        real = platforms.current().read
        for stored in torch.float32, torch.float64:  # glibc's threads, and Python's
            reference = Chain(16, WIDTH).to(stored)
            model = load(saved(reference, path), 16, host_budget=SIZE)
            expected, store = reference.float()(X), aimdo.init("cpu")._device.close_first.streamer.source
            model(X), model(X), store._ring.reset(), go.clear()
            copy = model.layers[0].weight.aimdo_use.weight.copy
            platforms.current().read = lambda *args: (os.getpid() == parent and go.wait(), real(*args))[1]
            store.expect([(copy, 0, SIZE)])
            assert store._ring._reading
            locked = threading.Event()

            def hold_locks():
                with copy.stored.extents[0].file._set.lock(), descriptors._lock():
                    locked.set(), go.wait()

            threading.Thread(target=hold_locks).start(), locked.wait()
            if not (child := os.fork()):
                signal.alarm(20), os.utime(path)
                is_right = torch.equal(model(X), expected) and torch.equal(load(path, 16)(X), expected)
                aimdo.init("cpu").close()
                os._exit(not is_right)
            status = os.waitpid(child, 0)[1]
            go.set()
            print(status, torch.equal(model(X), expected))
            aimdo.init("cpu").close()
    """
    assert_clean(run_child(code, tmp_path, timeout=60), "0 True\n0 True")
