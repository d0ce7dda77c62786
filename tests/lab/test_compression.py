"""What "auto" compresses, and when, on a simulated device."""

import itertools
import json
import random
from functools import cache

import pytest

import aimdo
from aimdo.core.budget import Budget
from aimdo.lab.conformance import Script
from aimdo.lab.records import Hardware
from aimdo.policy import auto
from aimdo.streaming import delays
from aimdo.streaming.compressor import Compressor
from tests.streaming.test_compression import Pair
from tests.support import MiB

RATIO, KERNELS = 0.672, 1.5e12


def compressible(trace):
    weights = [each._replace(compressed_bytes=int(RATIO * each.nbytes)) for each in trace.weights]
    hardware = trace.hardware._replace(unpack=KERNELS)
    return aimdo.Trace(models=trace.models, weights=weights, events=trace.events, hardware=hardware)


@cache
def diffusion(budget, link="pcie5", **options):
    """Return the time and the bytes of each of 16 steps from a cold start."""
    trace = compressible(aimdo.Trace.load("diffusion"))
    trace.events = trace.events * 2
    steps = aimdo.simulate(trace, budget=budget, link=link, warm=False, **options).steps
    return [step.seconds for step in steps], [step.uploaded_bytes for step in steps]


@pytest.mark.parametrize(("budget", "link"), [("50%", "pcie5"), ("25%", "pcie5"), ("75%", "pcie3")])
def test_it_is_steady_within_ten_steps_and_never_far_behind(budget, link):
    (ours, sent), (plain, plain_sent) = diffusion(budget, link), diffusion(budget, link, compress=False)
    assert ours[0] == plain[0] and ours[9] == pytest.approx(ours[-1], rel=0.02) and ours[-1] < 0.85 * plain[-1]
    assert sent[-1] < 0.6 * plain_sent[-1]
    assert all(a < 1.03 * b for a, b in zip(itertools.accumulate(ours), itertools.accumulate(plain), strict=True))


@pytest.mark.parametrize("budget", ["50%", "25%"])
def test_slow_page_locking_keeps_each_step_near_an_uncompressed_one(monkeypatch, budget):
    monkeypatch.setattr("aimdo.lab.virtual._LOCKED_IN_A_MICROSECOND", 5e3)
    (ours, _), (plain, _) = diffusion.__wrapped__(budget), diffusion(budget, compress=False)
    assert max(ours[4:]) < 1.05 * plain[-1] and ours[-1] < 0.85 * plain[-1]
    assert all(a < 1.03 * b for a, b in zip(itertools.accumulate(ours), itertools.accumulate(plain), strict=True))


def slowed(slow_steps, kind, host_us):
    """Return the steps of a loop that the link bounds. In some the host is slow after each event of a kind."""
    script, weights = loop(layers=96)
    script.steps(weights, 20)
    step = -1
    for at, event in enumerate(script.trace.events):
        step += event.kind == "begin"
        is_slow = event.kind == kind and step in slow_steps
        script.trace.events[at] = event._replace(host_us=host_us * is_slow, waits=True)
    return aimdo.simulate(compressible(script.trace), budget="800MiB", link="pcie3", warm=False).steps


def test_a_host_that_is_never_ahead_makes_the_copies_with_the_time_that_they_save():
    steps = slowed([], "begin", 0)
    assert steps[9].uploaded_bytes / steps[2].uploaded_bytes == pytest.approx(0.6, abs=0.03)
    assert max(step.seconds for step in steps[4:]) < 1.03 * steps[2].seconds


def test_slow_first_calls_do_not_lengthen_those_that_lock_copies(monkeypatch):
    monkeypatch.setattr("aimdo.lab.virtual._LOCKED_IN_A_MICROSECOND", 5e3)
    plain, steps = slowed([], "begin", 0)[2].seconds, slowed([1, 2], "begin", 60_000)
    assert steps[2].seconds > 1.15 * plain and max(step.seconds for step in steps[4:]) < 1.05 * plain


def test_a_host_that_was_slow_while_the_waits_were_timed_gets_a_second_look():
    steps = slowed(range(8), "use", 2400)
    assert steps[10].uploaded_bytes == steps[2].uploaded_bytes > steps[-1].uploaded_bytes / 0.7


@pytest.mark.parametrize("layers", [96, 384])
def test_many_small_weights_wait_for_their_price_and_the_policy_is_left_alone_meanwhile(monkeypatch, layers):
    asked, choose = [], auto.fewest_that_fit
    monkeypatch.setattr(auto, "fewest_that_fit", lambda *arguments: (asked.append(1), choose(*arguments))[1])
    monkeypatch.setattr(delays, "_PLACE", 200e-6)
    script = Script(Hardware(page_size=2 * MiB))
    script.steps(script.model("model", [3072 * MiB // layers] * layers), 60)
    steps = aimdo.simulate(compressible(script.trace), budget="800MiB", link="pcie4", warm=False).steps
    changed = next(at for at, step in enumerate(steps) if step.uploaded_bytes < 0.9 * steps[2].uploaded_bytes)
    price, seconds = layers * 200e-6, sum(step.seconds for step in steps[:changed])
    assert 0.01 * seconds < price < 0.03 * seconds and len(asked) <= 13


def test_a_survey_is_read_before_a_call_only_if_the_change_can_follow_at_once(monkeypatch):
    within_a_call, take = [], Compressor._take_survey
    monkeypatch.setattr(
        Compressor, "_take_survey", lambda self: (within_a_call.append(bool(self._model().callers)), take(self))
    )
    monkeypatch.setattr("aimdo.lab.replay._ADOPTING_RATE", 24e9)
    for budget in "25%", "50%", "80%":
        diffusion.__wrapped__(budget)
    assert within_a_call == [False, True, True]


@pytest.mark.parametrize("host_waits", [False, True])
def test_copies_are_made_within_a_call_only_while_the_device_has_work_queued(monkeypatch, host_waits):
    monkeypatch.setattr("aimdo.streaming.packed_copies.PackedCopies.prepare", lambda *arguments: None)
    script, weights = loop(layers=96)
    script.steps(weights, 8)
    script.trace.events = [event._replace(waits=host_waits) for event in script.trace.events]
    steps = aimdo.simulate(compressible(script.trace), budget="800MiB", link="pcie3", warm=False).steps
    ratio = steps[-1].uploaded_bytes / steps[2].uploaded_bytes
    assert ratio == pytest.approx(0.85 if host_waits else 0.6, abs=0.03)


def test_no_copies_are_made_if_the_link_hides_the_plain_bytes_that_are_left():
    trace = compressible(aimdo.Trace.load("diffusion"))
    for budget, has_copies in ("52%", False), ("25%", True):
        decisions = aimdo.simulate(trace, budget=budget).decisions
        assert any(each.kind == "unpack" for each in decisions)
        assert any(each.kind == "stream" and each.why == "compressed" for each in decisions) == has_copies


@pytest.mark.parametrize(("budget", "times"), [("52%", 1), ("25%", 0), ("80%", 0)])
def test_torch_keeps_its_cache_after_a_change_if_the_link_has_time_to_spare(monkeypatch, budget, times):
    calls = []
    monkeypatch.setattr(Budget, "expect_growth", lambda budget: calls.append(budget.step))
    diffusion.__wrapped__(budget)
    assert len(calls) == times


@pytest.mark.parametrize("budget", ["62%", "65%", "72%", "80%", "110%"])
def test_nothing_is_compressed_if_the_link_hides_the_copies_or_all_fits(budget):
    assert diffusion(budget)[1] == diffusion(budget, compress=False)[1]


def test_other_policies_move_what_they_did():
    assert diffusion("50%", policy="spread") == diffusion("50%", policy="spread", compress=False)


def loop(layers=24, slices=0):
    script = Script(Hardware(page_size=2 * MiB))
    return script, script.model("model", [32 * MiB] * layers, slices=slices)


def test_it_follows_the_memory():
    script, weights = loop()
    for held in 0, 400 * MiB, 600 * MiB, 0:
        script.add("memory", nbytes=held)
        script.steps(weights, 16)
    steps = aimdo.simulate(compressible(script.trace), budget="800MiB", warm=False).steps
    plain = aimdo.simulate(script.trace, budget="800MiB", warm=False).steps
    ratios = [steps[at].uploaded_bytes / max(plain[at].uploaded_bytes, 1) for at in (15, 31, 47, 63)]
    assert ratios[0] == ratios[3] == 0 and 0.2 < ratios[1] < 0.5 < ratios[2] < RATIO


@pytest.mark.parametrize("compress", [True, None])
@pytest.mark.parametrize("budget", ["78%", "87%", "90%", "99%"])
def test_the_room_that_the_ring_leaves_does_not_unsettle_the_choice(budget, compress):
    builder = aimdo.TraceBuilder("H100")
    net = builder.model("net")
    weights = [builder.weight(net, f"layers.{number}", 64 * MiB) for number in range(8)]
    for _ in range(300):
        with builder.step(net):
            for weight in weights:
                builder.use(weight, device_us=200, host_us=30)
    result = aimdo.simulate(compressible(builder.build()), budget=budget, compress=compress, warm=False)
    assert sum(each.kind == "compress" and each.weight < 0 for each in result.decisions) == 1
    assert not sum(step.uploaded_bytes for step in result.steps[-100:])


def test_a_mixture_is_compressed_once_that_is_a_small_share_of_the_time():
    script, weights = loop(layers=8, slices=8)
    draw = random.Random(0)
    for _ in range(1400):
        script.add("begin")
        for weight in weights:
            for expert in draw.sample(range(8), 3):
                script.use(weight, expert, device_us=5)
        script.add("end")
    ours, plain = (
        [step.seconds for step in aimdo.simulate(trace, budget="96MiB", link="5GB", warm=False).steps]
        for trace in (compressible(script.trace), script.trace)
    )
    assert sum(ours[-100:]) < 0.75 * sum(plain[-100:])
    assert all(a < 1.03 * b for a, b in zip(itertools.accumulate(ours), itertools.accumulate(plain), strict=True))


def test_the_floor_counts_compressed_bytes_and_the_result_shows_the_three_places(tmp_path):
    script, weights = loop()
    script.steps(weights, 12)
    ours, plain = (aimdo.simulate(compressible(script.trace), budget="40%", compress=how) for how in (None, False))
    assert ours.floor_seconds < ours.seconds < plain.floor_seconds < plain.seconds
    answers = [ours.why(weight.name) for weight in ours.weights]
    assert all("compressed from 32.0 MiB to 21.5 MiB" in each for each in answers)
    assert 8 < sum("crossed the link compressed" in each for each in answers) < 20
    legends = [
        {text.get_text() for text in ours.plot(kind).legends[0].texts} for kind in ("residency", "timeline")
    ]
    assert "resident, compressed" in legends[0] and {"unpacking", "copy, compressed"} < legends[1]
    ours.export(tmp_path / "timeline.json")
    assert "unpack" in {
        event.get("cat") for event in json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    }


def test_a_recording_has_plain_demand_and_replays_to_the_same_bytes(host, tmp_path):
    aimdo.init("cpu", compress=True, host_budget="1GiB", budget="320KiB")
    pair = Pair(host, share=None, steps=6)
    before = host.stats().uploaded_bytes
    with aimdo.record() as trace:
        pair.agree(4)
    uploaded = host.stats().uploaded_bytes - before
    trace.save(tmp_path / "t.jsonl")
    trace = aimdo.Trace.load(tmp_path / "t.jsonl")
    assert {event.nbytes for event in trace.events if event.kind == "use"} == {32768}
    assert all(weight.compressed_bytes < 0.67 * weight.nbytes for weight in trace.weights)
    assert sum(each.nbytes for each in trace.decisions if each.why == "compressed") == uploaded > 0
    assert aimdo.simulate(trace, compress=True, page_size="32KiB").uploaded_bytes == pytest.approx(
        uploaded, rel=0.15
    )
    assert aimdo.simulate(trace, page_size="32KiB").uploaded_bytes > 1.5 * uploaded
