"""The rest of a run may fail anywhere too: starting, offloading, giving back, closing, and paging by hand.

A scene prepares a rig, and returns an action and two checks: what holds even if the action has failed, and what
holds once it has succeeded.
"""

import copy
import errno
import gc
import itertools
import re
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import pytest
import torch

import aimdo
from aimdo.models.tensor import WeightTensor
from tests.backends.fake_cuda import FakeBackend, Status
from tests.support import Chain, on_meta, saved, touch
from tests.trust.rig import PAGE, SOURCES, WIDTH, Outage, fail_reads, rigged

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

X = torch.linspace(-1, 1, WIDTH)[None]
ERRORS = aimdo.DriverError, torch.OutOfMemoryError, OSError, KeyboardInterrupt


class Scene(NamedTuple):
    action: Callable
    always: Callable = lambda: True
    when_done: Callable = lambda: True


def at_every_position(folder, prepare, arm, virtual_memory=True):
    """Fail each position of an action in turn. Return the names of what has failed.

    Each is played twice, because carrying on may mend what closing at once would leak.
    """
    names = set()
    for position in itertools.count():
        for carries_on in True, False:
            with rigged(folder, virtual_memory) as rig:
                scene, outage, has_failed = prepare(rig), Outage(position), True
                arm(rig, outage)
                try:
                    with suppress(*ERRORS):
                        scene.action()
                        has_failed = False
                    outage.end()
                    assert outage.struck or not has_failed
                    if carries_on:
                        rig.assert_at_rest()
                        assert scene.always()
                        if has_failed:
                            scene.action()
                        rig.assert_at_rest()
                        assert scene.when_done() and scene.always()
                    if has_failed or not rig.pager._device.closed:
                        rig.assert_all_comes_back()
                    assert not rig.driver.leaks()
                except Exception as error:
                    raise AssertionError(f"at position {position}, after a failure of {outage.struck}") from error
            if not outage.struck:
                return names
            names.add(outage.struck[0])


def refuse(rig, outage):
    rig.driver.outage = outage


def run_out_of_memory(rig, outage):
    rig.driver.outage, rig.driver.outage_status = outage, Status.CUDA_ERROR_OUT_OF_MEMORY


def interrupt(rig, outage):
    real = FakeBackend._check

    def check(backend, function, result):
        if outage.strikes(function.__name__):
            signal.raise_signal(signal.SIGINT)
        return real(backend, function, result)

    rig.patch.setattr(FakeBackend, "_check", check)


def is_offloaded(model):
    """Never in part."""
    (answer,) = {isinstance(layer.weight, WeightTensor) for layer in model.layers} | {"forward" in vars(model)}
    return answer


def in_use(rig, source):
    """A model with one layer resident and one streamed, and a check of its result."""
    model, reference = rig.model(2, source, resident=1)
    model(X)
    return model, lambda: torch.equal(model(X), reference(X))


# Scenes


def starting(rig):
    rig.pager.close()
    return Scene(rig.open, when_done=lambda: in_use(rig, "RAM")[1]())


def changing_settings(rig):
    _, is_right = in_use(rig, "cached file")
    before = rig.pager._device.settings

    def action():
        try:
            aimdo.init("cpu", budget=PAGE, host_budget=1, policy="watermark")
        except BaseException:
            assert rig.pager._device.settings is before
            raise

    return Scene(action, is_right, lambda: rig.pager.stats().used_bytes <= rig.pager.budget == PAGE)


def offloading(rig, source):
    reference, before = Chain(2, WIDTH), rig.pager._device.settings
    model = copy.deepcopy(reference) if source == "RAM" else on_meta(Chain, 2, WIDTH)
    weights = None if source == "RAM" else saved(reference, rig.folder / "model.safetensors")

    def action():
        try:
            aimdo.offload(model, weights=weights, device="cpu", budget=8 * PAGE)
        except BaseException:
            assert rig.pager._device.settings is before and not is_offloaded(model) and not rig.pager.vbars
            raise

    def always():
        if weights and not is_offloaded(model):
            return all(parameter.is_meta for parameter in model.parameters())
        return torch.equal(model(X), reference(X))

    return Scene(action, always, lambda: is_offloaded(model))


def releasing(rig, source):
    model, is_right = in_use(rig, source)

    def action():
        aimdo.release(model)
        assert not (rig.driver.mappings or rig.driver.locked) and len(rig.driver.reservations) <= 1

    return Scene(action, is_right)


def restoring(rig, source):
    model, is_right = in_use(rig, source)
    return Scene(lambda: aimdo.restore(model), is_right, lambda: not (is_offloaded(model) or rig.pager.vbars))


def closing(rig, source):
    model, is_right = in_use(rig, source)
    vbar, buffer = rig.pager.vbar(PAGE), rig.pager.buffer(PAGE)
    touch(vbar.alloc(PAGE)), buffer.get(PAGE)

    def always():
        if is_offloaded(model):
            with pytest.raises(RuntimeError, match="the pager of Chain is closed"):
                model(X)
        aimdo.restore(model)
        return is_right()

    return Scene(rig.pager.close, always, lambda kept=(vbar, buffer): not rig.driver.leaks())


def dropping(rig, source):
    """Finalisers have nobody to raise to."""
    kept = [in_use(rig, source), rig.pager.buffer(PAGE).get(PAGE)]

    def action():
        kept.clear()
        gc.collect()

    def when_done():
        return not (rig.pager.stats().used_bytes or rig.driver.reservations)

    return Scene(action, when_done=when_done)


def holds_no_memory(rig):
    """The pager keeps its spare events until it is closed."""
    return all(each is rig.driver.events for each in rig.driver.leaks())


def paging_by_hand(rig):
    """The second region evicts the first, and is pinned when its VBAR is closed."""
    rig.pager.budget, rig.pager.policy = 2 * PAGE, "lru"
    made = []

    def action():
        made.append(vbar := rig.pager.vbar(4 * PAGE))
        first, second = vbar.alloc(2 * PAGE), vbar.alloc(2 * PAGE)
        touch(first)
        with second.pinned() as signature:
            if signature:
                assert second.tensor(torch.uint8, [2 * PAGE]).fill_(7).eq(7).all()
            vbar.close()

    def when_done():
        for vbar in made:
            vbar.close()
        return holds_no_memory(rig)

    return Scene(action, when_done=when_done)


def closing_a_vbar(rig):
    vbar = rig.pager.vbar(2 * PAGE)
    touch(vbar.alloc(PAGE), vbar.alloc(PAGE))
    return Scene(vbar.close, when_done=lambda: holds_no_memory(rig))


def growing_a_buffer(rig):
    """At the cost of a weight."""
    _, is_right = in_use(rig, "RAM")
    buffer = rig.pager.buffer(3 * PAGE)
    first = buffer.get(PAGE).fill_(7)
    rig.pager.budget = rig.pager.stats().used_bytes + PAGE
    return Scene(
        lambda: buffer.get(3 * PAGE)[PAGE:].fill_(8),
        lambda: is_right() and first.eq(7).all() and buffer.size in (PAGE, 3 * PAGE),
        lambda: buffer.get(3 * PAGE)[PAGE:].eq(8).all(),
    )


def using_a_buffer(rig):
    made = []

    def action():
        made.append(rig.pager.buffer(2 * PAGE))
        made[-1].get(2 * PAGE).fill_(7)
        for buffer in made:
            buffer.close()

    return Scene(action, when_done=lambda: not rig.driver.leaks())


# Each with a call that it must come to.
SCENES = {
    "init": (starting, "cuMemUnmap"),
    "init again": (changing_settings, "cuMemHostUnregister"),
    "a VBAR": (paging_by_hand, "cuMemAddressFree"),
    "VBAR.close": (closing_a_vbar, "cuMemAddressFree"),
    "a buffer": (using_a_buffer, "cuMemAddressFree"),
    "Buffer.get": (growing_a_buffer, "cuMemUnmap"),
}
for name, scene, call, sources in [
    ("offload", offloading, "cuEventCreate", ["RAM", "file"]),
    ("release", releasing, "cuMemUnmap", SOURCES),
    ("restore", restoring, "cuMemUnmap", SOURCES),
    ("Pager.close", closing, "cuStreamDestroy", SOURCES),
    ("collection", dropping, "cuMemHostUnregister", ["RAM", "cached file"]),
]:
    for source in sources:
        SCENES[f"{name}, {source}"] = lambda rig, scene=scene, source=source: scene(rig, source), call


@pytest.mark.parametrize("name", SCENES)
def test_any_driver_call_may_fail(tmp_path, name):
    prepare, call = SCENES[name]
    assert call in at_every_position(tmp_path, prepare, refuse)


@pytest.mark.parametrize("name", ["init", "a VBAR", "Buffer.get"])
def test_any_driver_call_may_run_out_of_memory(tmp_path, name):
    assert "cuMemCreate" in at_every_position(tmp_path, SCENES[name][0], run_out_of_memory)


@pytest.mark.parametrize("name", ["a buffer", "release, RAM", "restore, RAM", "Pager.close, RAM"])
def test_any_driver_call_may_fail_without_virtual_memory(tmp_path, name):
    assert "cuMemFree" in at_every_position(tmp_path, SCENES[name][0], refuse, virtual_memory=False)


@pytest.mark.parametrize("name", [name for name in SCENES if not re.search("collection|mapped|cached", name)])
def test_ctrl_c_may_come_in_any_driver_call(tmp_path, name):
    """Python itself drops one that comes in a finaliser."""
    prepare, call = SCENES[name]
    assert call in at_every_position(tmp_path, prepare, interrupt)


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES], ids=["worth a retry", "not"])
@pytest.mark.parametrize("name", ["offload, file", "restore, cached file"])
def test_any_read_may_fail(tmp_path, name, code):
    assert at_every_position(tmp_path, SCENES[name][0], fail_reads(code)) == {"read"}


def test_a_read_ring_that_is_half_closed_uses_none_of_its_old_events(tmp_path):
    with rigged(tmp_path) as rig:
        model, reference = rig.model(6, "uncached file", resident=0)
        model(X)
        events = len(rig.driver.events)
        rig.driver.fail("cuCtxSynchronize", after=2)
        with pytest.raises(aimdo.DriverError):
            aimdo.release(model)
        assert len(rig.driver.events) < events
        assert all(torch.equal(model(X), reference(X)) for _ in range(2))
        rig.assert_all_comes_back()


def test_a_finalisers_work_that_is_refused_holds_nothing_up_and_closing_reports_it(tmp_path):
    with rigged(tmp_path) as rig:
        _, is_right = in_use(rig, "RAM")
        tensor = rig.pager.buffer(PAGE).get(PAGE)
        address = tensor.data_ptr()

        def release(at, nbytes, real=rig.backend.release):
            if at == address:
                raise aimdo.DriverError("not this one")
            real(at, nbytes)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rig.backend, "release", release)
            del tensor
            gc.collect()
            assert is_right()
            with pytest.raises(aimdo.DriverError, match="not this one"):
                rig.pager.close()
        assert list(rig.driver.reservations) == [address]
        rig.assert_all_comes_back()


class Forgetful(aimdo.Policy):
    def victims(self, view, nbytes):
        return []

    def layout(self, weights):
        return weights[1:]


@pytest.mark.parametrize("is_open", [True, False], ids=["an open pager", "a new pager"])
def test_an_offload_that_fails_takes_its_keywords_back(tmp_path, is_open):
    with rigged(tmp_path) as rig:
        _, is_right = in_use(rig, "RAM")
        if not is_open:
            rig.pager.close()
        policy, model = type(rig.pager.policy), Chain(2, WIDTH)
        with pytest.raises(aimdo.PolicyError, match="layout"):
            aimdo.offload(model, device="cpu", policy=Forgetful(), budget=8 * PAGE, host_budget=PAGE)
        rig.pager = pager = aimdo.init("cpu")
        assert (type(pager.policy), pager.budget, pager._device.settings.host_budget) == (policy, None, None)
        assert not is_open or is_right()
        assert torch.equal(model(X), aimdo.offload(model, device="cpu")(X))
        rig.assert_all_comes_back()
