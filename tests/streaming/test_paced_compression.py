"""Compression as "auto" does it by default, on a fake card whose clock runs with the bytes that it uploads."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import aimdo
from aimdo.policy import auto
from aimdo.storage.packer import Packer
from aimdo.storage.store import Store
from aimdo.streaming import delays
from tests.backends import fake_cuda
from tests.backends.fake_kernels import give_gather_kernel
from tests.support import PAGE, Chain, inputs, keep_resident, streamer_of, uploads

LAYERS, WIDTH, LINK = 12, 128, 1e6


class Run:
    def __init__(self, driver, pager):
        self.driver, self.reference = driver, Chain(LAYERS, WIDTH).bfloat16()
        self.model = aimdo.offload(copy.deepcopy(self.reference), device="cpu")
        streamer_of(pager).source.packer.is_quick = True
        keep_resident(pager, 0.25)

    def agree(self, steps):
        x = torch.randn(2, WIDTH).bfloat16()
        for _ in range(steps):
            assert torch.equal(self.model(x), self.reference(x))
            self.driver._cuCtxSynchronize()
            for each in self.encodings():
                if each.is_compressed and each.packed_copy:
                    each.packed_copy.warming.result()

    def encodings(self):
        return [layer.weight.aimdo_use.weight.encoding for layer in self.model.layers]

    def count_copies(self):
        return sum(bool(each.copy) for each in self.encodings())


@pytest.fixture
def run(driver, monkeypatch):
    clock, copy_bytes = SimpleNamespace(now=0.0), driver._copy

    def pass_time(seconds):
        clock.now += seconds
        return clock.now

    def timed_copy(target, source, nbytes, stream, on_device):
        if on_device == target:
            driver.launch(stream, lambda: pass_time(nbytes / LINK))
        copy_bytes(target, source, nbytes, stream, on_device)

    driver.granularity, driver._copy = 16 << 10, timed_copy
    give_gather_kernel(driver, monkeypatch)
    monkeypatch.setattr(fake_cuda, "time", SimpleNamespace(perf_counter=lambda: pass_time(1e-6)))
    return Run(driver, aimdo.init("cpu", host_budget="1GiB", page_size="16KiB", headroom=0))


def test_a_slow_link_is_found_and_the_first_call_does_nothing_about_it(run):
    run.agree(1)
    assert not any(each.is_compressed for each in run.encodings())
    run.agree(12)
    assert all(each.is_compressed for each in run.encodings()) and run.count_copies() >= LAYERS // 2


@pytest.mark.parametrize("how", ["init", "same settings", "drifting room", "drifting budget"])
def test_what_a_loop_does_between_calls_puts_off_no_decision(run, how, monkeypatch):
    device = aimdo.init("cpu")._device
    budget, capacity = device.settings.budget or 1 << 30, device.capacity
    for step in range(14):
        if how == "drifting room":
            share = 1 - step % 2 / 50
            monkeypatch.setattr(device, "capacity", lambda *a, share=share, **k: int(share * capacity(*a, **k)))
        else:
            given = {"same settings": {"budget": budget}, "drifting budget": {"budget": budget + step}}
            aimdo.init("cpu", **given.get(how, {})).stats()
        run.agree(1)
    assert all(each.is_compressed for each in run.encodings())


@pytest.mark.parametrize("steps", [3, 6, 7, 8, 13, 14, 20])
def test_compression_follows_the_kernels_however_long_they_take_to_build(run, steps, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Packer, "prepare", lambda packer, weights, waits: patch.setattr(Packer, "is_building", True))
        run.agree(steps)
    assert not any(each.is_compressed for each in run.encodings())
    run.agree(3)
    assert all(each.is_compressed for each in run.encodings())


def test_a_policy_that_changes_its_mind_in_a_rare_turn_need_not_wait_for_the_next(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(auto, "fewest_that_fit", lambda weights, costs: [])
        run.agree(13)
    run.agree(4)
    assert all(each.is_compressed for each in run.encodings())


@pytest.mark.parametrize("steps", range(5, 13))
def test_a_change_is_made_as_soon_as_it_is_paid_for_though_the_room_has_shifted(run, steps, monkeypatch):
    device, meter = aimdo.init("cpu")._device, run.model.layers[0].weight.aimdo_use.weight.model.compressor.meter
    monkeypatch.setattr(delays, "of_change_in_place", lambda *arguments: 1e3)
    run.agree(2)
    monkeypatch.setattr(device, "capacity", lambda *a, of=device.capacity, **k: int(0.98 * of(*a, **k)))
    run.agree(steps - 2)
    assert not any(each.is_compressed for each in run.encodings())
    meter.total_seconds += 1e6
    run.agree(1)
    assert all(each.is_compressed for each in run.encodings())


def test_a_change_that_is_put_off_is_made_at_once_when_the_user_asks(run, monkeypatch):
    monkeypatch.setattr(delays, "of_change_in_place", lambda *arguments: 1e3)
    run.agree(9)
    assert not any(each.is_compressed for each in run.encodings())
    aimdo.init("cpu", compress=True)
    run.agree(1)
    assert all(each.is_compressed for each in run.encodings())


def test_no_copy_is_mapped_once_the_threads_have_begun(run, monkeypatch):
    calls = []
    for name in "new_packed", "warm_packed":
        method = getattr(Store, name)
        monkeypatch.setattr(Store, name, lambda *a, method=method: (calls.append(method.__name__), method(*a))[1])
    monkeypatch.setattr("aimdo.streaming.backlog.Backlog.add", lambda *arguments: 1.0)
    monkeypatch.setattr("aimdo.streaming.packed_copies.PackedCopies.prepare", lambda *arguments: None)
    run.agree(13)
    assert calls == sorted(calls) and run.count_copies() >= LAYERS // 2


def test_the_policy_is_left_alone_once_its_choice_stands(run, monkeypatch):
    for _ in range(12):
        run.agree(not any(each.is_compressed for each in run.encodings()))
    asked, choose = [], auto.fewest_that_fit
    monkeypatch.setattr(auto, "fewest_that_fit", lambda *arguments: (asked.append(1), choose(*arguments))[1])
    run.agree(12)
    assert 1 <= len(asked) <= 3


def test_the_link_is_timed_on_uploads_that_are_made_anyway(run):
    run.agree(2)
    assert aimdo.init("cpu")._device.prices.link == pytest.approx(LINK, rel=0.01)


def test_the_first_call_asks_the_driver_only_for_two_more_timers(driver, monkeypatch):
    driver.granularity = 16 << 10
    give_gather_kernel(driver, monkeypatch)
    calls = {}
    for compress in False, False, None:  # the first warms up
        with aimdo.init("cpu", host_budget="1GiB", page_size="16KiB", headroom=0, compress=compress) as pager:
            before = driver.calls.copy()
            Run(driver, pager).agree(1)
            calls[compress] = driver.calls - before
    more = calls[None] - calls[False]
    del more["cuCtxPushCurrent"], more["cuCtxPopCurrent"]  # around each of the others
    del more["cuMemGetInfo"]  # how often that is read depends on the clock
    assert calls[None]["cuMemHostRegister"] == LAYERS and more == {"cuEventCreate": 2, "cuEventRecord": 2}


def test_a_model_that_is_left_plain_pays_nothing_for_the_decision(driver, monkeypatch):
    give_gather_kernel(driver, monkeypatch)
    monkeypatch.setattr("aimdo.storage.packer.temporary", None)
    monkeypatch.setattr("aimdo.policy.compression._pays", lambda weight, costs: False)
    uploaded = []
    for compress in False, None:
        with aimdo.init("cpu", page_size=PAGE, headroom=0, compress=compress) as pager:
            model = aimdo.offload(Chain(), device="cpu")
            streamer_of(pager).source.packer.is_quick = True
            keep_resident(pager, 0.5)
            uploaded.append([uploads(pager, partial(model, inputs(pager))) for _ in range(6)])
    assert uploaded[0] == uploaded[1]


@pytest.mark.parametrize("steps", range(2, 11))
def test_an_edit_at_any_stage(run, steps):
    run.agree(steps)
    for layer in *run.model.layers, *run.reference.layers:
        layer.weight.mul_(0.01)
    run.agree(3)
    assert torch.equal(aimdo.restore(run.model).layers[-1].weight, run.reference.layers[-1].weight)


def test_page_locking_is_tried_again_after_a_refusal(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("aimdo.storage.store.Store.lock_packed", lambda *arguments: False)
        run.agree(12)
    assert not run.count_copies()
    run.agree(30)
    assert run.count_copies() >= LAYERS // 2
