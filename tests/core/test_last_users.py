"""Eviction waits for the work that uses its victim, and for no other."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aimdo
from aimdo.models import access
from tests.support import PAGE as PAGE_ON_GPU
from tests.support import ROOT, Chain, counting
from tests.trust.rig import LATE, OTHER_LATE, PAGE, rigged


class Eager(aimdo.policy.LRU):
    def prefetch(self, view, region):
        return region.model.regions


@pytest.fixture
def rig(tmp_path):
    with rigged(tmp_path) as rig:
        yield rig
        rig.driver.drain()


def unrelated_kernel(rig, stream):
    """Return a list that is empty until the kernel has run."""
    ran = []
    rig.driver.launch(stream, lambda: ran.append(True))
    return ran


@pytest.mark.parametrize("policy", ["lru", "mru", "s3fifo", ROOT / "examples" / "lookahead.py"], ids=str)
@pytest.mark.parametrize("stream", [0, LATE])
def test_steps_that_evict_never_wait_for_the_device(rig, policy, stream):
    rig.driver.late.add(0)
    aimdo.init("cpu", policy=policy, budget=4 * PAGE)
    model, reference = rig.model(16)
    rig.launch_layers(model, reference, range(16), stream)
    elsewhere = unrelated_kernel(rig, OTHER_LATE)
    with counting(rig.backend, "synchronize", "unmap") as calls:
        for _ in range(3):
            rig.launch_layers(model, reference, range(16), stream)
    assert calls["unmap"] >= 30 and not calls["synchronize"] and not elsewhere


def test_later_work_on_the_victims_own_stream_is_not_waited_for(rig):
    model, reference = rig.model(3)
    (vbar,) = rig.pager.vbars
    rig.launch_layers(model, reference, range(3))
    vbar.evict(PAGE)
    rig.launch_layers(model, reference, range(3))
    later = unrelated_kernel(rig, LATE)
    assert vbar.evict(3 * PAGE) == 3 * PAGE and not later


def test_each_stream_that_has_used_a_victim_is_waited_for(rig):
    model, reference = rig.model(2)
    (vbar,) = rig.pager.vbars
    for _ in range(2):  # without events, and with them
        rig.launch_layers(model, reference, range(2), LATE)
        rig.launch_layers(model, reference, range(2), OTHER_LATE)
        assert vbar.evict(2 * PAGE) == 2 * PAGE and not rig.driver.breaches


def test_hits_record_no_events_once_evictions_have_stopped(rig):
    model, reference = rig.model(4)
    (vbar,) = rig.pager.vbars
    records = []
    rig.launch_layers(model, reference, range(4))
    vbar.evict(PAGE)
    for _ in range(6):
        with counting(rig.backend, "record") as calls:
            rig.launch_layers(model, reference, range(4))
        records.append(calls["record"])
    assert records[1] == 4 and records[-1] == 0
    assert vbar.evict(4 * PAGE) == 4 * PAGE and not rig.driver.breaches  # the old events do not count


def test_hits_record_events_only_while_evictions_find_the_stream_busy(rig):
    model, reference = rig.model(8)
    (vbar,) = rig.pager.vbars

    def records_after_an_eviction(*, is_busy):
        if not is_busy:
            rig.driver.drain()
        rig.driver.current_stream = LATE
        assert vbar.evict(PAGE) == PAGE and not rig.driver.breaches
        rig.launch_layers(model, reference, range(8))
        with counting(rig.backend, "record") as calls:
            rig.launch_layers(model, reference, range(8))
        return calls["record"]

    rig.launch_layers(model, reference, range(8))
    phases = [False, False, True, True, False, False, True]
    assert [records_after_an_eviction(is_busy=each) for each in phases] == [0, 0, 8, 8, 0, 0, 8]


def test_a_stream_that_cannot_be_queried_counts_as_busy(rig):
    model, reference = rig.model(2)
    rig.launch_layers(model, reference, range(2), stream=0)
    rig.driver.fail("cuStreamQuery")
    assert rig.pager.vbars[0].evict(PAGE) == PAGE and rig.pager._device.users.is_recording


def test_a_weight_that_was_prefetched_and_never_used_is_not_evicted_under_its_copy(rig):
    rig.pager.policy = Eager
    model, _ = rig.model(3)
    paged = model.forward.model
    paged.pin(model.layers[0].weight.aimdo_use).unpin()
    assert rig.pager.vbars[0].evict(3 * PAGE) == 3 * PAGE and not rig.driver.breaches


@pytest.mark.parametrize("streams", [(LATE, OTHER_LATE), (OTHER_LATE, LATE)])
def test_a_failed_wait_forgets_no_stream(rig, streams):
    model, reference = rig.model(2)
    (vbar,) = rig.pager.vbars
    for stream in streams:
        rig.launch_layers(model, reference, [0], stream)
    rig.driver.current_stream = streams[1]
    rig.driver.fail("cuCtxSynchronize")
    with pytest.raises(aimdo.DriverError):
        vbar.evict(2 * PAGE)
    rig.launch_layers(model, reference, [0], streams[1])
    assert vbar.evict(2 * PAGE) == PAGE and not rig.driver.breaches


def test_a_finaliser_that_frees_an_event_while_another_is_recorded_mixes_nothing_up(rig):
    model, reference = rig.model(3)
    (vbar,) = rig.pager.vbars
    rig.launch_layers(model, reference, range(3))
    vbar.evict(PAGE)
    rig.launch_layers(model, reference, range(3))
    rig.driver.drain()
    users, other, record = (
        rig.pager._device.users,
        model.layers[2].weight.aimdo_use.weight.region,
        rig.backend.record,
    )
    rig.patch.setattr(rig.backend, "record", lambda *args: (record(*args), users.forget(other)))
    rig.launch_layers(model, reference, [0])
    assert vbar.evict(3 * PAGE) == 3 * PAGE and not rig.driver.breaches


def test_another_thread_cannot_evict_a_prefetched_weight_before_its_upload(rig):
    rig.pager.policy = Eager
    model, reference = rig.model(2)
    source, freed = model.forward.model.streamer.source, []

    def upload(*args, real=source.upload):
        with ThreadPoolExecutor(1) as pool:
            freed.append(pool.submit(rig.pager.vbars[0].evict, 2 * PAGE).result() if freed else 0)
        real(*args)

    rig.patch.setattr(source, "upload", upload)
    rig.launch_layers(model, reference, [0])
    assert freed[:2] == [0, 0]
    rig.assert_at_rest()


def test_an_unpin_after_the_pager_has_closed_leaves_nothing(rig):
    model, _ = rig.model(1)
    model.forward.model.begin(0)
    access.hold(model.layers[0].weight.aimdo_use.weight)
    rig.pager.close()
    model.forward.model.end(0, completed=True)
    assert not rig.driver.leaks()


@torch.library.custom_op("aimdo_tests::read_elsewhere", mutates_args=())
def read_elsewhere(weight: torch.Tensor) -> torch.Tensor:
    read_elsewhere.launch(weight.data_ptr())
    return torch.zeros(1)


class ReadsElsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return read_elsewhere(args[1]) if type(args[1]) is torch.Tensor else NotImplemented


@pytest.mark.parametrize("way", ["data_ptr", "record_stream", "custom operator", "subclass"])
def test_a_weight_that_other_code_may_read_on_any_stream_waits_for_all_streams(rig, way):
    model, reference = rig.model(1)
    weight, data = model.layers[0].weight, reference.layers[0].weight.detach().numpy().tobytes()
    read_elsewhere.launch = launch = lambda address: rig.driver.expect(OTHER_LATE, address, data)
    rig.launch_layers(model, reference, [0], stream=0)
    if way == "data_ptr":
        model.forward.model.begin(0)
        launch(access.hold(weight.aimdo_use.weight))
        model.forward.model.end(0, completed=True)
    elif way == "record_stream":
        access.run([weight.aimdo_use], lambda at: launch(at[0]))
        torch.ops.aten.record_stream(weight, torch.Stream("cpu"))
    elif way == "subclass":
        torch.mm(ReadsElsewhere._make_wrapper_subclass(ReadsElsewhere, (1, 64)), weight)
    else:
        read_elsewhere(weight)
    assert rig.pager.vbars[0].evict(PAGE) == PAGE and not rig.driver.breaches


def use_by_hand(rig, regions, stream):
    for region in regions:
        with region.pinned():
            rig.driver.write(stream, region.address, bytes(PAGE))


def test_a_vbar_made_by_hand_does_not_wait_for_the_work_after_its_victim(rig):
    aimdo.init("cpu", policy="lru", budget=4 * PAGE)
    vbar = rig.pager.vbar(16 * PAGE)
    regions = [vbar.alloc(PAGE) for _ in range(16)]
    use_by_hand(rig, regions, LATE)
    with counting(rig.backend, "synchronize", "unmap") as calls:
        for region in regions:
            elsewhere, own = unrelated_kernel(rig, OTHER_LATE), unrelated_kernel(rig, LATE)
            use_by_hand(rig, [region], LATE)
            assert not (elsewhere or own)
    assert calls == {"unmap": 16}


def test_a_mark_does_not_count_for_a_region_that_was_pinned_or_protected_then(rig):
    vbars = [rig.pager.vbar(PAGE) for _ in range(4)]
    pinned, first, protected, second = (vbar.alloc(PAGE) for vbar in vbars)
    use_by_hand(rig, [first, protected, second], LATE)
    with pinned.pinned():
        vbars[1].evict(PAGE)
        rig.driver.write(LATE, pinned.address, bytes(PAGE))
    assert vbars[0].evict(PAGE) == PAGE and not rig.driver.breaches
    vbars[2].set_watermark_limit(PAGE)
    vbars[3].evict(PAGE)
    rig.driver.write(LATE, protected.address, bytes(PAGE))
    rig.pager.reset_watermark_limits()
    assert vbars[2].evict(PAGE) == PAGE and not rig.driver.breaches


def test_weights_that_other_code_reads_on_any_stream_do_not_wait_for_later_work(rig):
    aimdo.init("cpu", policy="lru", budget=4 * PAGE)
    model, reference = rig.model(16)
    for index in [*range(16)] * 2:
        elsewhere = unrelated_kernel(rig, LATE)
        weight, data = model.layers[index].weight, reference.layers[index].weight.detach().numpy().tobytes()
        read_elsewhere.launch = lambda address, data=data: rig.driver.expect(OTHER_LATE, address, data)
        read_elsewhere(weight)
        assert not elsewhere or index in (0, 4)  # the first eviction has no earlier mark


@pytest.mark.gpu
def test_with_the_card_to_itself_a_vbar_made_by_hand_waits_for_its_last_user_alone(cuda):
    vbars = [cuda.vbar(PAGE_ON_GPU) for _ in range(2)]
    side, sums = torch.cuda.Stream(), []
    for region in [vbar.alloc(PAGE_ON_GPU) for vbar in vbars]:
        with region.pinned(), torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            sums.append(region.tensor(torch.uint8, [PAGE_ON_GPU]).fill_(1).sum())
    assert vbars[0].evict(PAGE_ON_GPU) and side.query()
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000_000)
    assert vbars[1].evict(PAGE_ON_GPU) and not side.query()
    side.synchronize()
    assert [int(each) for each in sums] == [PAGE_ON_GPU] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_with_the_card_to_itself_evictions_overtake_another_stream(cuda, on_side_stream):
    model, x = Chain(12).cuda(), torch.randn(4096, 1024, device="cuda")
    expected, stream = model(x), torch.cuda.Stream() if on_side_stream else torch.cuda.current_stream()
    aimdo.offload(model.cpu(), policy="lru")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        model(x), model(x)
        cuda.budget = cuda.stats().used_bytes - cuda.stats().resident_bytes // 2
        model(x), model(x)
        with counting(cuda._device.backend, "synchronize", "unmap") as calls:
            outputs = [torch.equal(model(x), expected) for _ in range(3)]
            with torch.cuda.stream(elsewhere := torch.cuda.Stream()):
                torch.cuda._sleep(2_000_000_000)
            freed, is_overtaken = cuda.vbars[0].evict(1 << 30), not elsewhere.query()
    assert outputs == [True] * 3 and calls["unmap"] and not calls["synchronize"] and freed and is_overtaken
