"""The first call hashes the next weights of a cached file ahead of their use."""

import errno
import os
import sys
import threading
from concurrent.futures import Future

import pytest
import torch

import aimdo
from aimdo.backends import platforms
from aimdo.backends.mappings import Mapping
from aimdo.storage import hasher
from aimdo.storage.files import File
from tests.storage.test_files_in_use import CHANGED, flip
from tests.support import LAYER, at_once, from_file, inputs, streamer_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages are cached")


class AtOnce:
    """Threads that have ended each task by the time that it is submitted."""

    submit = at_once


@pytest.fixture
def chain(fake, path):
    model, reference = from_file(fake, path, layers=8)
    streamer_of(fake).source._hasher._threads = AtOnce()
    return model, reference, inputs(fake)


def hashed(model):
    extents = [layer.weight.aimdo_use.weight.copy.stored.verbatim for layer in model.layers]
    return [number for number, (file, *place) in enumerate(extents) if file.was_used(*place)]


@pytest.mark.parametrize("limit", ["bytes", "weights", "host_budget"])
def test_it_goes_on_from_the_weight_in_use_up_to_a_limit(fake, chain, monkeypatch, limit):
    model, _, x = chain
    if limit == "bytes":
        monkeypatch.setattr(hasher, "_BYTES_AHEAD", 3 * LAYER + 1)
    elif limit == "weights":
        monkeypatch.setattr(hasher, "_WEIGHTS_AHEAD", 3)
    else:
        aimdo.init(fake.device, host_budget=int(4.5 * LAYER))
    assert hashed(model) == []
    model(x, order=[2])
    assert hashed(model) == [2, 3, 4, 5] and fake.stats().host_bytes == LAYER


def test_nothing_is_hashed_ahead_from_a_disk_or_outside_a_call(chain, monkeypatch):
    model, _, x = chain
    model.layers[0](x)
    monkeypatch.setattr(Mapping, "ends_in_ram", lambda self: False)
    model(x, order=[2])
    assert hashed(model) == [0, 2]


def test_each_byte_is_hashed_once_and_no_task_outlives_the_call(fake, path, monkeypatch):
    model, reference = from_file(fake, path, layers=8)
    real, spans, x = File._hash, [], inputs(fake)
    monkeypatch.setattr(hasher, "_CHUNK", LAYER // 3)
    monkeypatch.setattr(File, "_hash", lambda self, *span: (spans.append(span), real(self, *span))[1])
    assert torch.equal(model(x), reference(x))
    assert sum(stop - start for _, start, stop in spans) == 8 * (LAYER - 2048)  # its ends were hashed at the load
    assert not streamer_of(fake).source._hasher._tasks


def test_a_touch_after_hashing_does_no_harm_and_a_change_is_an_error(chain, path):
    model, reference, x = chain
    assert torch.equal(model(x, [0, 1], lambda _: path.touch()), reference(x, [0, 1]))
    flip(path, "layers.5.weight", LAYER // 2)
    with pytest.raises(OSError, match=CHANGED):
        model(x)


@pytest.mark.parametrize("is_lasting", [False, True])
def test_an_error_ahead_counts_only_if_the_use_meets_it_too(fake, path, monkeypatch, is_lasting):
    model, reference = from_file(fake, path, layers=4)
    real, failed, x = platforms.current().read, threading.Event(), inputs(fake)
    start = model.layers[2].weight.aimdo_use.weight.copy.stored.verbatim.offset

    def read(descriptor, offset, target):
        if start <= offset < start + LAYER and (is_lasting or not failed.is_set()):
            failed.set()
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return real(descriptor, offset, target)

    monkeypatch.setitem(vars(platforms.current()), "read", read)
    assert torch.equal(model(x, [0, 1], lambda index: index and failed.wait(10)), reference(x, [0, 1]))
    assert failed.is_set()
    if is_lasting:
        with pytest.raises(OSError, match=r"'layers\.2\.weight'.*denied"):
            model(x)
    else:
        assert torch.equal(model(x), reference(x))


def test_a_forked_child_waits_for_none_of_its_parents_tasks(fake, chain, monkeypatch):
    model, reference, x = chain
    ours, waited = streamer_of(fake).source._hasher, []
    unending = Future()
    unending.set_running_or_notify_cancel()
    ours._tasks[model.layers[0].weight.aimdo_use.weight.copy] = [unending]
    ours._process -= 1
    monkeypatch.setattr(hasher, "wait", waited.extend)
    assert torch.equal(model(x), reference(x)) and waited and unending not in waited
