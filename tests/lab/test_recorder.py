import gc
import threading
import time
import weakref
from collections import Counter

import pytest
import torch
import transformers
from torch import nn

import aimdo
from aimdo.lab import calibration, stopwatch
from aimdo.lab.virtual_packer import LAUNCH_US
from aimdo.streaming.ring import Ring
from tests.backends.fake_kernels import give_gather_kernel
from tests.support import (
    FUSED_EXPERTS,
    LAYER,
    PAGE,
    WIDTH,
    Chain,
    allow,
    inputs,
    keep_resident,
    offloaded,
    paged,
    touch,
    uploads,
)


def kinds(records):
    return Counter(record.kind for record in records)


def copied(history):
    return sum(each.nbytes for each in history.decisions if each.kind in ("upload", "stream"))


def run(model, x, steps=6):
    for _ in range(steps):
        model(x)


def test_demand_is_the_same_at_any_budget_and_decisions_are_not(pager):
    traces = []
    for layers in 40, 8:
        (model, reference), x = offloaded(pager, Chain()), inputs(pager)
        allow(pager, layers * LAYER)
        before = pager.stats().uploaded_bytes
        with aimdo.record(note="mine") as trace:
            outputs = [model(x) for _ in range(3)]
        assert all(torch.equal(output, reference(x)) for output in outputs)
        assert copied(trace) == pager.stats().uploaded_bytes - before
        traces.append(trace)
        pager.budget = None
        aimdo.restore(model)
    roomy, tight = ([event[:4] for event in each.events if event.kind != "memory"] for each in traces)
    assert roomy == tight and Counter(event[0] for event in tight) == {"use": 36, "begin": 3, "end": 3}
    assert [weight.name for weight in trace.weights] == [f"layers.{i}.weight" for i in range(12)]
    assert not kinds(traces[0].decisions)["stream"] and kinds(traces[1].decisions)["stream"]
    assert trace.note == "mine" and trace.hardware.link > 1e8 and pager._device.listener is None


@pytest.mark.parametrize("use", [aimdo.Trace.save, aimdo.Trace.export, aimdo.simulate, aimdo.compare])
def test_a_trace_cannot_be_used_before_its_recording_ends(host, tmp_path, use):
    with aimdo.record() as trace, pytest.raises(RuntimeError, match="after the `with"):
        assert "empty until its recording ends" in str(trace)
        use(trace, tmp_path / "early")
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def recordings():
    return {}


@pytest.mark.parametrize("policy", ["auto", "spread", "watermark", "lru", "mru", "lfu", "random", "s3fifo"])
def test_a_replay_uploads_what_a_real_run_does_at_another_budget(pager, back_end, recordings, policy):
    x = inputs(pager)

    def program():
        first, second = (aimdo.offload(Chain(layers), device=pager.device) for layers in (14, 6))
        run(first, x, 4), run(second, x, 3), run(first, x, 2)
        aimdo.release(first)
        run(second, x, 2), run(first, x, 2)
        aimdo.restore(first), aimdo.restore(second)

    if pager.device != "cpu":
        program()  # torch takes what it needs
    if back_end not in recordings or back_end == "cuda":  # one serves for all, but for torch's memory on a GPU
        with aimdo.record() as trace:
            program()
        recordings[back_end] = trace
    trace = recordings[back_end]
    pager.policy = policy
    pager.budget = pager.stats().torch_bytes + 10 * LAYER
    predicted = aimdo.simulate(trace, policy, pager.budget).uploaded_bytes
    assert uploads(pager, program) == pytest.approx(predicted, rel=0 if pager.device == "cpu" else 0.1)


def test_a_recording_that_begins_late_is_replayed_warm(pager):
    model, x = aimdo.offload(Chain(), device=pager.device), inputs(pager)
    run(model, x)
    keep_resident(pager, 0.5)
    run(model, x)
    with aimdo.record() as trace:
        measured = uploads(pager, lambda: run(model, x, 2))
    assert aimdo.simulate(trace).uploaded_bytes == measured < aimdo.simulate(trace, warm=False).uploaded_bytes


def edit(model):
    for layer in model.layers[:3]:
        layer.weight.mul_(2)


def replace(model):
    model.layers[0].weight.data = model.layers[0].weight * 2


@pytest.mark.parametrize("change", [edit, replace, nn.Module.state_dict, nn.Module.double, aimdo.release])
def test_changes_to_the_weights_are_demand(pager, change):
    model, x = aimdo.offload(Chain(6), device=pager.device), inputs(pager)

    def program():
        run(model, x, 2)
        change(model)
        run(model, x.to(model.layers[0].weight.dtype), 2)

    with aimdo.record() as trace:
        measured = uploads(pager, program)
    assert aimdo.simulate(trace).uploaded_bytes == measured > 6 * LAYER


STARTS = {
    "ends with a release": (lambda a, b, x: a(x), lambda a, b, x: (run(a, x), aimdo.release(a))),
    "was released": (lambda a, b, x: (a(x), aimdo.release(a)), lambda a, b, x: run(a, x)),
    "only a part runs": (lambda a, b, x: a(x), lambda a, b, x: a.layers[2](x)),
    "displaced by an idle model": (lambda a, b, x: (a(x), b(x)), lambda a, b, x: run(a, x)),
    "in another order": (lambda a, b, x: (a(x), b(x)), lambda a, b, x: (b(x), a(x))),
}


@pytest.mark.parametrize(("before", "during"), STARTS.values(), ids=STARTS)
def test_a_replay_starts_as_the_recording_did(host, before, during):
    host.budget = 10 * LAYER
    arguments = *(aimdo.offload(Chain(8), device="cpu") for _ in range(2)), inputs(host)
    before(*arguments)
    with aimdo.record() as trace:
        measured = uploads(host, lambda: during(*arguments))
    assert aimdo.simulate(trace).uploaded_bytes == measured


def test_time_is_the_programs_own(host, monkeypatch):
    model, x = aimdo.offload(Chain(3, width=128), device="cpu"), torch.randn(1, 128)
    keep_resident(host, 0)
    clock, upload = [0.0], host._device.backend.upload
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: clock[0])

    def spend(seconds):
        clock[0] += seconds

    monkeypatch.setattr(host._device.backend, "upload", lambda *arguments: (upload(*arguments), spend(7)))
    with aimdo.record() as trace:
        for _ in range(3):
            model(x, between=lambda index: spend(index / 1000))
    times = [(event.host_us, event.device_us) for event in trace.events if event.kind == "use"]
    assert times == [(1000, 1000), (2000, 2000), (0, 0)] * 3


@pytest.fixture
def clock(monkeypatch):
    """A list of one time, which only the test advances."""
    clock = [0.0]
    for module in "aimdo.lab.stopwatch", "aimdo.streaming.call_times", "aimdo.core.page_table":
        monkeypatch.setattr(f"{module}.perf_counter", lambda: clock[0])
    monkeypatch.setattr(stopwatch.Stopwatch, "moment", lambda watch: stopwatch.Moment(watch.now(), watch.now()))
    return clock


@pytest.fixture
def steps(fake, clock):
    """Run steps whose layers take the given time."""
    model, x = aimdo.offload(Chain(3), device="cpu"), inputs(fake)

    def steps(count, seconds):
        for _ in range(count):
            model(x, between=lambda index: clock.__setitem__(0, clock[0] + seconds))

    return steps


@pytest.mark.parametrize(("seconds", "host_us"), [(0.00015, 100), (0.002, 1937.5)])
def test_a_recording_leaves_out_the_delay_after_a_miss_which_a_replay_adds(steps, monkeypatch, seconds, host_us):
    monkeypatch.setattr(calibration, "measure", lambda *arguments: (1e9, 100e-6, 100e-6))
    with aimdo.record() as trace:
        steps(2, seconds)
    times = [event.host_us for event in trace.events if event.kind == "use"]
    assert (times[:2], times[3:5]) == (pytest.approx([host_us] * 2), pytest.approx([seconds * 1e6] * 2))


@pytest.mark.parametrize(
    ("before", "last_seconds", "host_us"), [(4, 0.001, 800), (4, 0.005, 800), (1, 0.001, 1000)]
)
def test_the_calls_before_a_recording_show_how_much_it_slows_the_median_step(steps, before, last_seconds, host_us):
    steps(before, 0.0008)
    with aimdo.record() as trace:
        steps(2, 0.001)
        steps(1, last_seconds)
    times = [(event.host_us, event.device_us) for event in trace.events if event.kind == "use"]
    device_us = host_us / 5 + LAYER / 2.5e6  # the estimate for an idle device
    assert times[:2] == [pytest.approx((host_us, device_us), rel=0.01)] * 2


def test_the_misses_of_the_calls_before_a_recording_are_not_taken_for_the_programs_time(fake, clock, monkeypatch):
    model, x = aimdo.offload(Chain(3), device="cpu"), inputs(fake)
    device = fake._device
    map_page = device.backend.map

    def spend(seconds):
        clock[0] += seconds

    monkeypatch.setattr(device.backend, "map", lambda *arguments: (map_page(*arguments), spend(0.0002)))
    device.prices.miss = 0.0
    for _ in range(6):
        aimdo.release(model)
        model(x, between=lambda index: spend(0.0008))
    with aimdo.record() as trace:
        model(x, between=lambda index: spend(0.001))
    assert [event.host_us for event in trace.events if event.kind == "use"][:2] == pytest.approx([800] * 2)


def test_the_launches_of_unpacking_are_not_taken_to_be_slowed_by_the_recording(fake, clock):
    model, x = aimdo.offload(Chain(3, width=128), device="cpu"), torch.randn(1, 128)

    def unpack_and_compute(index):
        clock[0] += LAUNCH_US / 1e6
        if recorder := fake._device.listener:
            recorder.unpacked(None)
        clock[0] += 150e-6 if recorder else 100e-6

    for _ in range(4):
        model(x, between=unpack_and_compute)
    with aimdo.record() as trace:
        model(x, between=unpack_and_compute)
    assert [event.host_us for event in trace.events if event.kind == "use"][:2] == pytest.approx([100] * 2)


def test_the_policys_time_is_neither_the_programs_nor_that_of_a_streamed_use(fake, clock, monkeypatch):
    model, x = aimdo.offload(Chain(3, width=128), device="cpu"), torch.randn(1, 128)
    claim = Ring.claim

    def spend(seconds):
        clock[0] += seconds

    class Slow(aimdo.policy.LRU):
        def admit(self, view, region):
            return spend(0.003)

    fake.policy = Slow()
    monkeypatch.setattr(Ring, "claim", lambda *arguments: (spend(0.0002), claim(*arguments))[1])
    for _ in range(4):
        model(x, between=lambda index: spend(0.001))
    with aimdo.record() as trace:
        model(x, between=lambda index: spend(0.001))
    assert [event.host_us for event in trace.events if event.kind == "use"][:2] == pytest.approx([1000] * 2)
    assert (trace.hardware.stream_us, trace.hardware.miss_us) == pytest.approx((200, 500))


@pytest.mark.parametrize(("map_us", "pace"), [(20, 0.5), (75, 0.75), (150, 1.5), (3000, 2)])
def test_a_recording_that_streams_nothing_takes_the_hosts_pace_from_its_maps(fake, monkeypatch, map_us, pace):
    monkeypatch.setattr(calibration, "measure", lambda *arguments: (1e9, map_us / 1e6, map_us / 1e6))
    model = aimdo.offload(Chain(2), device="cpu")
    with aimdo.record() as trace:
        model(inputs(fake))
    assert not any(each.kind == "stream" for each in trace.decisions)
    assert (trace.hardware.stream_us, trace.hardware.miss_us) == pytest.approx((200 * pace, 250 * pace))


@pytest.mark.parametrize(("layers", "link"), [(12, 1e9), (2, 2e9)])
def test_the_link_is_timed_from_the_weights_own_memory_if_they_are_enough(fake, monkeypatch, layers, link):
    model, clock = aimdo.offload(Chain(layers), device="cpu"), [0.0]
    weights, upload = {each.data_ptr() for each in model.state_dict().values()}, fake._device.backend.upload

    def slowly(target, source, nbytes, stream):
        clock[0] += nbytes / (1e9 if source in weights else 2e9)
        upload(target, source, nbytes, stream)

    monkeypatch.setattr(calibration, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(fake._device.backend, "upload", slowly)
    with aimdo.record() as trace:
        model(inputs(fake))
    assert trace.hardware.link == link


@pytest.mark.parametrize(
    ("in_a_loop", "in_use", "map_and_unmap_us"),
    [
        (50e-6, [], (50, 40)),
        (50e-6, [150e-6], (150, 120)),
        (50e-6, [8e-3], (200, 160)),
        (8e-3, [150e-6], (150, 40)),
    ],
)
def test_a_map_costs_what_it_did_in_use_unless_it_was_held_up(
    fake, monkeypatch, in_a_loop, in_use, map_and_unmap_us
):
    monkeypatch.setattr(calibration, "_map_and_unmap", lambda page: (in_a_loop, 40e-6))
    with aimdo.record() as trace:
        fake._device.prices.timed_maps.extend(in_use * 8)
    assert (trace.hardware.map_us, trace.hardware.unmap_us) == map_and_unmap_us


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(8, WIDTH, WIDTH))

    def forward(self, x, picks):
        return sum(x @ self.stack[pick] for pick in picks)


def test_slices_are_uses_of_their_own(pager):
    model, x = aimdo.offload(Experts(), device=pager.device), inputs(pager)
    with aimdo.record() as trace:
        measured = uploads(pager, lambda: [model(x, picks) for picks in ([1, 5], [5, 2])])
    assert [event[2:4] for event in trace.events if event.kind == "use"] == [
        (i * LAYER, LAYER) for i in (1, 5, 5, 2)
    ]
    assert aimdo.simulate(trace).uploaded_bytes == measured == 3 * LAYER
    with pytest.raises(ValueError, match="no paged weight"):
        trace.why("stack[8]")
    assert "uploads 1" in trace.why("stack[5]") and "uploads 3" in trace.why("Experts/stack")


def test_a_vbar_by_hand_keeps_its_layout_and_its_commands(pager):
    allow(pager, 4 * PAGE)
    vbar, regions = paged(pager, 6, "mine")
    with aimdo.record() as trace:
        granted = touch(*regions, *regions)
        vbar.evict(PAGE)
        granted += touch(*regions)
        vbar.prioritize()
        granted += touch(*regions)
    replayed = aimdo.simulate(trace)
    assert kinds(replayed.decisions)["stream"] == granted.count(False) > 0
    assert "because evict() was called" in trace.why("region 2") + trace.why("region 3")
    real, virtual = ([each.offset for each in h.decisions if each.kind == "map"] for h in (trace, replayed))
    assert real == virtual


def test_torchs_memory_and_buffers_are_demand(pager):
    model, x = aimdo.offload(Chain(), device=pager.device), inputs(pager)
    allow(pager, 14 * LAYER)
    with aimdo.record() as trace:
        run(model, x, 2)
        pager.buffer(8 * LAYER).get(8 * LAYER).zero_()
        with pager.buffer(8 * LAYER) as buffer:
            buffer.get(8 * LAYER)
            run(model, x, 2)
    assert max(event.nbytes for event in trace.events if event.kind == "memory") >= 8 * LAYER
    evicted = [each for each in trace.decisions if each.kind == "evict"]
    assert evicted[0].why == "a buffer needed 32.0 MiB" and kinds(aimdo.simulate(trace).decisions)["evict"]


def test_it_keeps_no_model_alive_and_survives_an_exception(pager):
    x = inputs(pager)
    with pytest.raises(ZeroDivisionError), aimdo.record() as trace:
        model = aimdo.offload(Chain(2), device=pager.device)
        model(x)
        reference = weakref.ref(model.forward.model)
        del model
        gc.collect()
        assert reference() is None
        aimdo.offload(Chain(2), device=pager.device)(x, between=lambda index: 1 / (1 - index))
    demand = [event.kind for event in trace.events if event.kind != "memory"]
    assert demand == ["begin", "use", "use", "end", "close", "begin", "use", "fail"]
    assert aimdo.simulate(trace).uploaded_bytes == 3 * LAYER


def test_threads(pager):
    models, x = [aimdo.offload(Chain(4), device=pager.device) for _ in range(2)], inputs(pager)

    def work(model):
        for _ in range(5):
            model(x, between=lambda index: time.sleep(0.001))

    with aimdo.record() as trace:
        threads = [threading.Thread(target=work, args=[model]) for model in models]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert {event.thread for event in trace.events} == {0, 1}
    assert len(aimdo.simulate(trace, budget="50%").steps) == kinds(trace.events)["end"] == 10


def test_one_recording_at_a_time(host):
    with aimdo.record() as trace:
        with pytest.raises(RuntimeError, match="being recorded already"), aimdo.record():
            pass
        _, regions = paged(host, 2)
        touch(*regions)
    assert kinds(trace.events) == {"use": 2}


def test_timers_are_used_again_and_freed(driver, fake, monkeypatch):
    monkeypatch.setattr(stopwatch, "_MOST_TIMERS", 8)
    monkeypatch.setattr(stopwatch, "_BATCH", 2)
    _, regions = paged(fake, 2)
    with aimdo.record() as trace:
        for _ in range(50):
            touch(*regions)
        assert len(driver.events) <= 10
    assert len(trace.events) == 100 and not driver.events and not driver.locked


def test_a_dropped_vbar_is_closed_in_the_trace_at_once(host):
    with aimdo.record() as trace:
        vbar, regions = paged(host, 1)
        touch(*regions)
        del vbar, regions
        touch(*paged(host, 1)[1])
    assert [event.kind for event in trace.events][:3] == ["use", "close", "use"]


@pytest.mark.parametrize("implementation", sorted({"eager", "batched_mm", FUSED_EXPERTS}))
@pytest.mark.parametrize("has_kernel", [False, True])
def test_the_routing_of_resident_experts_is_recorded(
    pager, request, monkeypatch, back_end, implementation, has_kernel
):
    if has_kernel and back_end == "fake":
        give_gather_kernel(request.getfixturevalue("driver"), monkeypatch)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 512}
    model = transformers.MixtralForCausalLM(
        transformers.MixtralConfig(experts_implementation=implementation, **sizes)
    )
    aimdo.offload(model.bfloat16(), device=pager.device)(torch.arange(256, device=pager.device)[None])
    picks = []
    model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda module, given: picks.append(given[1]))
    with aimdo.record() as trace:
        for token in range(6):
            model(torch.tensor([[token]], device=pager.device))
    down = [
        e.offset // e.nbytes for e in trace.events if e.kind == "use" and "down" in trace.weights[e.subject].name
    ]
    assert [sorted(down[at : at + 2]) for at in range(0, len(down), 2)] == [
        sorted(each[0].tolist()) for each in picks
    ]
