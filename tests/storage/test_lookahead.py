"""A call page-locks the weights that it will probably use next in one batch, and hashes those from a file."""

import errno
import os
import sys

import pytest
import torch

import aimdo
from aimdo.backends import platforms
from aimdo.backends.mappings import Mapping
from aimdo.errors import NoRoom
from aimdo.storage import file_pages, lookahead
from aimdo.storage.files import File
from tests.storage.test_files_in_use import CHANGED, flip
from tests.support import LAYER, Chain, from_file, inputs, offloaded

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages are cached")


@pytest.fixture(autouse=True)
def three_layers_ahead(monkeypatch):
    """A call guesses from its third layer on."""
    monkeypatch.setattr(lookahead, "_BYTES_AHEAD", 3 * LAYER)


@pytest.fixture
def chain(fake, path):
    return *from_file(fake, path, layers=12), inputs(fake)


@pytest.fixture(params=["file", "RAM"])
def either(request, fake, path):
    pair = from_file(fake, path, layers=12) if request.param == "file" else offloaded(fake, Chain(12))
    return *pair, inputs(fake)


def copies(model):
    return [layer.weight.aimdo_use.weight.copy for layer in model.layers]


def locked(model):
    return [number for number, copy in enumerate(copies(model)) if copy.locked]


def hashed(model):
    extents = [copy.stored.verbatim for copy in copies(model)]
    return [number for number, (file, *place) in enumerate(extents) if file.was_used(*place)]


def test_batches_begin_once_enough_is_used_and_give_the_same_output(fake, either):
    model, reference, x = either
    counts = []
    assert torch.equal(model(x, between=lambda _: counts.append(len(locked(model)))), reference(x))
    assert sorted(set(counts) - {0}) == [1, 2, 6, 10, 12] and fake.stats().locked_bytes == 12 * LAYER


def test_wrong_guesses_stop_the_guessing_until_they_are_used(either):
    model, _, x = either
    model(x, [0, 1, 2, 6])
    assert locked(model) == [0, 1, 2, 3, 4, 5, 6]
    model(x, [4, 8])
    assert locked(model) == [0, 1, 2, 3, 4, 5, 6, 8, 9]


def test_nothing_is_guessed_outside_a_call(either):
    model, _, x = either
    for layer in model.layers[:4]:
        layer(x)
    assert locked(model) == [0, 1, 2, 3]


def test_a_file_is_cached_ahead_only_within_the_host_budget(fake, chain):
    model, _, x = chain
    aimdo.init(fake.device, host_budget=int(4.5 * LAYER))
    model(x, [0, 1, 2])
    assert locked(model) == hashed(model) == [0, 1, 2, 3] and fake.stats().host_bytes == 4 * LAYER


@pytest.mark.parametrize("limit", ["host_budget", "quota"])
def test_locks_that_are_limited_are_not_spent_on_guesses(fake, monkeypatch, limit):
    if limit == "quota":
        monkeypatch.setattr(fake._device.backend, "lock_quota", 20 * LAYER)
    model, _ = offloaded(fake, Chain(12))
    if limit == "host_budget":
        aimdo.init(fake.device, host_budget=20 * LAYER)
    model(inputs(fake), [0, 1, 2])
    assert locked(model) == [0, 1, 2]


def test_nothing_is_read_ahead_from_a_disk(chain, monkeypatch):
    model, _, x = chain
    cold = copies(model)[4].stored.verbatim.offset
    real = File.map

    def map_file(self, key, offset, *more, **keywords):
        memory = real(self, key, offset, *more, **keywords)
        memory.ends_in_ram = lambda: offset != cold
        return memory

    monkeypatch.setattr(File, "map", map_file)
    model(x, [0, 1, 2])
    assert locked(model) == hashed(model) == [0, 1, 2, 3, 5]
    monkeypatch.undo()
    monkeypatch.setattr(lookahead, "_BYTES_AHEAD", 3 * LAYER)
    monkeypatch.setattr(Mapping, "ends_in_ram", lambda self: False)
    model(x, [3, 5, 7])
    assert locked(model) == hashed(model) == [0, 1, 2, 3, 5, 7]


def test_each_byte_is_hashed_and_counted_once(fake, chain, monkeypatch):
    model, reference, x = chain
    real, spans, before = File._hash, [], fake.stats().read_bytes
    monkeypatch.setattr(file_pages, "_LARGEST_PART", LAYER // 3)
    monkeypatch.setattr(File, "_hash", lambda self, *span: (spans.append(span), real(self, *span))[1])
    assert torch.equal(model(x), reference(x))
    assert sum(stop - start for _, start, stop in spans) == 12 * (LAYER - 2048)  # the ends were hashed at the load
    assert fake.stats().read_bytes - before == 12 * LAYER


def test_a_touch_after_a_guess_does_no_harm_and_a_change_is_an_error(chain, path):
    model, reference, x = chain
    assert torch.equal(model(x, [0, 1, 2, 3], lambda _: path.touch()), reference(x, [0, 1, 2, 3]))
    flip(path, "layers.5.weight", LAYER // 2)
    with pytest.raises(OSError, match=CHANGED):
        model(x, [5])


@pytest.mark.parametrize("is_lasting", [False, True])
def test_an_error_in_a_guess_counts_only_if_the_use_meets_it_too(chain, monkeypatch, is_lasting):
    model, reference, x = chain
    real, failures, start = platforms.current().read, [], copies(model)[4].stored.verbatim.offset

    def read(descriptor, offset, target):
        if start <= offset < start + LAYER and (is_lasting or not failures):
            failures.append(offset)
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return real(descriptor, offset, target)

    monkeypatch.setitem(vars(platforms.current()), "read", read)
    assert torch.equal(model(x, [0, 1, 2]), reference(x, [0, 1, 2]))
    assert failures and locked(model) == hashed(model) == [0, 1, 2, 3, 5]
    if is_lasting:
        with pytest.raises(OSError, match=r"'layers\.4\.weight'.*denied"):
            model(x)
        assert 4 not in locked(model)
    else:
        assert torch.equal(model(x), reference(x))


@pytest.mark.parametrize("error", [NoRoom, KeyboardInterrupt])
def test_a_batch_that_is_cut_short_leaves_nothing_cached_without_a_checksum(fake, chain, monkeypatch, error):
    model, reference, x = chain
    backend, calls = fake._device.backend, []
    real = backend.lock_host

    def lock_host(*arguments, **keywords):
        calls.append(arguments)
        if len(calls) == 5:
            raise error("the second guess")
        real(*arguments, **keywords)

    monkeypatch.setattr(backend, "lock_host", lock_host)
    if error is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            model(x)
        assert {number for number, copy in enumerate(copies(model)) if copy.memory} <= set(hashed(model))
    assert torch.equal(model(x), reference(x)) and fake.stats().host_bytes == 12 * LAYER
