"""A model that was dropped, or a weight that was replaced or deleted, affects nothing."""

import gc

import pytest
import torch
from torch import nn

import aimdo
from tests.conftest import close_pagers
from tests.support import Activations, MiB, from_file, inputs, uploads

KiB = 1 << 10


@pytest.fixture(autouse=True)
def no_collection_by_chance():
    gc.disable()
    yield
    gc.enable()


def chain(count, width):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))


def called(model, times=1, **settings):
    model = aimdo.offload(model, device="cpu", page_size=64 * KiB, **settings)
    for _ in range(times):
        model(torch.ones(model[0].in_features))
    return model


def held(pager):
    stats = pager.stats()
    return stats.resident_bytes, stats.staging_bytes, stats.used_bytes, stats.host_bytes, stats.locked_bytes


@pytest.mark.parametrize("way", ["offload", "init", "attribute"])
def test_only_a_live_model_refuses_a_small_budget(way):
    model, pager = called(chain(1, 512), budget=2 * MiB), aimdo.init("cpu")
    lower = {
        "offload": lambda: called(chain(1, 64), budget=256 * KiB),
        "init": lambda: aimdo.init("cpu", budget=256 * KiB),
        "attribute": lambda: setattr(pager, "budget", 256 * KiB),
    }[way]
    with pytest.raises(ValueError, match=r"the largest layer needs 1\.0 MiB"):
        lower()
    del model
    lower()
    assert pager.budget == 256 * KiB


@pytest.mark.parametrize("policy", ["auto", "watermark", "lfu", "mru", "s3fifo"])
@pytest.mark.parametrize("ending", [lambda model: None, aimdo.restore], ids=["dropped", "restored"])
def test_the_next_model_runs_as_on_a_fresh_pager(policy, ending):
    def story():
        pager, model = aimdo.init("cpu"), called(chain(12, 256), 0, budget=2 * MiB, policy=pager_policy)
        return [(uploads(pager, lambda: model(torch.ones(256))), held(pager)) for _ in range(3)]

    pager_policy = policy
    expected = story()
    close_pagers()
    first = called(chain(4, 512), 3, budget=2 * MiB, policy=policy)
    pager_policy = aimdo.init("cpu").policy
    aimdo.init("cpu").vbars[0].set_watermark_limit(MiB)
    ending(first)
    del first
    assert story() == expected


def test_the_ring_shrinks_to_the_models_that_are_left():
    small, pager = called(chain(40, 256), 2, budget=8 * MiB), aimdo.init("cpu")
    alone = pager.stats().staging_bytes
    large = called(chain(10, 512), 2)
    small(torch.ones(256))
    assert pager.stats().staging_bytes > alone > 0
    del large
    gc.collect()
    small(torch.ones(256))
    assert pager.stats().staging_bytes == alone
    del small
    gc.collect()
    assert held(pager) == (0, 0, 0, 0, 0)


@pytest.mark.parametrize("change", ["deleted", "replaced"])
def test_a_weight_that_is_gone_leaves_nothing(change):
    model = called(nn.Sequential(nn.Linear(256, 256, bias=False), nn.Linear(256, 4096, bias=False)), 2)
    pager, first = aimdo.init("cpu"), model[0].weight.clone()
    if change == "deleted":
        del model[1]
        gc.collect()
    else:
        model[1].weight.data = torch.ones(1, 256)
    assert held(pager) == (256 * KiB, 0, 256 * KiB, 256 * KiB, 256 * KiB)
    pager.budget = 256 * KiB
    assert torch.equal(model[0].weight, first)
    model(torch.ones(256))
    assert pager.vbars[0].size == 256 * KiB and not uploads(pager, lambda: model(torch.ones(256)))


def test_weights_that_change_size_one_by_one_end_in_a_tidy_layout():
    model, reference, x = called(chain(30, 64)), chain(30, 64).double(), torch.ones(64).double()
    for layer, plain in zip(model, reference, strict=True):
        layer.weight.data = plain.weight.data.clone()
        assert torch.equal(layer(x), plain(x))
    pager = aimdo.init("cpu")
    pager.check()
    assert torch.equal(model(x), reference(x))
    assert pager.vbars[0].size == pager.stats().resident_bytes == 30 * 32 * KiB


def test_nothing_is_kept_for_the_activations_of_a_dropped_model(fake):
    torch_, ledger = Activations(fake), fake._device.budget
    model = aimdo.offload(chain(1, 64), device="cpu")
    model[0].register_forward_hook(lambda *_: torch_.spike(16 * MiB))
    model(torch.ones(64)), model(torch.ones(64))
    ledger.measure(), ledger.trim()
    assert ledger.room - ledger.room_for_weights >= 16 * MiB
    del model
    gc.collect()
    assert ledger.room == ledger.room_for_weights


def test_the_read_ring_goes_with_the_last_model_that_reads(fake, tmp_path):
    aimdo.init("cpu", host_budget=2 * MiB)
    model, _ = from_file(fake, tmp_path / "model.safetensors", layers=2)
    model(inputs(fake))
    assert fake.stats().locked_bytes > 0
    del model
    gc.collect()
    assert held(fake) == (0, 0, 0, 0, 0)


def test_a_dropped_model_protects_no_page_from_a_buffer():
    model, pager = called(chain(4, 256), budget=MiB), aimdo.init("cpu")
    pager.vbars[0].set_watermark_limit(MiB)
    buffer = pager.buffer(MiB)
    with pytest.raises(torch.OutOfMemoryError):
        buffer.get(MiB)
    del model
    assert len(buffer.get(MiB)) == MiB
