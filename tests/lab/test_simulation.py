import json
import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

import pytest

import aimdo
from aimdo.lab.conformance import Script
from aimdo.lab.records import Hardware
from aimdo.policy import LRU, S3FIFO, Random
from aimdo.policy.naming import BUILT_IN
from tests.support import PAGE, ROOT, MiB, assert_clean, paged, run_child, touch

FREE = Hardware(link=PAGE * 1e3, page_size=PAGE, map_us=0, unmap_us=0, miss_us=0, stream_us=0)  # a page takes 1 ms


def loop(layers=40, steps=8, device_us=1000.0, host_waits=False):
    script = Script(FREE)
    script.steps(script.model("loop", [PAGE] * layers), steps, device_us)
    script.trace.events = [event._replace(waits=host_waits) for event in script.trace.events]
    return script.trace


def test_with_room_a_step_takes_its_compute_and_uploads_once():
    result = aimdo.simulate(loop(), budget="1GiB")
    assert result.step_seconds == pytest.approx(0.040) and result.uploaded_bytes == 40 * PAGE
    assert result.hit_ratio == 7 / 8 and [step.uploaded_bytes for step in result.steps[1:]] == [0] * 7


def test_the_same_hits_take_other_times():
    """About half is streamed. Spread out, its copies hide. In one piece, most do not. LRU copies all."""
    spread, watermark, lru = (aimdo.simulate(loop(), name, 24 * PAGE) for name in ("spread", "watermark", "lru"))
    assert spread.hit_ratio == pytest.approx(watermark.hit_ratio, abs=0.03) and lru.hit_ratio == 0
    assert spread.step_seconds == pytest.approx(0.040, rel=0.01)
    quick = [aimdo.simulate(loop(device_us=500), name, 24 * PAGE).step_seconds for name in ("spread", "watermark")]
    assert quick[0] * 1.2 < quick[1]
    assert aimdo.simulate(loop(device_us=500), "lru", 24 * PAGE).step_seconds == pytest.approx(0.040, rel=0.01)


def test_the_copy_of_a_miss_overlaps_earlier_kernels_unless_the_host_waits_for_those():
    ahead, waiting = (aimdo.simulate(loop(host_waits=waits), "lru", 24 * PAGE) for waits in (False, True))
    assert ahead.step_seconds == pytest.approx(0.040, rel=0.01)
    assert waiting.step_seconds == pytest.approx(0.080, rel=0.01) and waiting.stall_seconds > 0.25


@pytest.mark.parametrize(("host_us", "delay_us"), [(0, 0), (100, 50), (150, 75), (5000, 75)])
@pytest.mark.parametrize(("policy", "misses"), [("lru", 40), ("spread", 0)])
def test_the_programs_own_code_is_slower_after_a_miss(host_us, delay_us, policy, misses):
    trace = loop(device_us=0)
    trace.hardware = FREE._replace(link=1e15, miss_us=300)
    trace.events = [event._replace(host_us=host_us * (event.kind == "use")) for event in trace.events]
    step_us = aimdo.simulate(trace, policy, 24 * PAGE, skip=5).step_seconds * 1e6
    assert step_us == pytest.approx(40 * host_us + misses * (300 + delay_us), abs=200)


@pytest.mark.parametrize(
    ("cost", "policy", "count"),
    [("evict_us", "lru", 40), ("event_us", "lru", 0), ("event_us", "spread", 0), ("refuse_us", "spread", 0)],
)
def test_the_host_pays_for_evictions(cost, policy, count):
    trace = loop(host_waits=True)
    before = aimdo.simulate(trace, policy, 24 * PAGE, skip=5).step_seconds
    trace.hardware = FREE._replace(**{cost: 5000})
    more = aimdo.simulate(trace, policy, 24 * PAGE, skip=5).step_seconds - before
    assert more == pytest.approx(count * 0.005, rel=0.01, abs=1e-9)


@pytest.mark.parametrize(("policy", "count"), [("lru", 20), ("spread", 0)])
def test_the_host_pays_for_events_while_evictions_find_the_device_busy(policy, count):
    """The host waits for every other kernel. The event after that one is hidden by nothing."""
    trace = loop(device_us=6000)
    trace.events = [event._replace(waits=event.subject % 2 == 1) for event in trace.events]
    before = aimdo.simulate(trace, policy, 24 * PAGE, skip=5).step_seconds
    trace.hardware = FREE._replace(event_us=5000)
    more = aimdo.simulate(trace, policy, 24 * PAGE, skip=5).step_seconds - before
    assert more == pytest.approx(count * 0.005, rel=0.01, abs=1e-9)


def test_the_host_pays_for_a_refusal_that_the_policy_has_weighed():
    class Refuses(LRU):
        def admit(self, view, region):
            return False

    trace = loop(device_us=0)
    trace.hardware = FREE._replace(refuse_us=5000)
    assert aimdo.simulate(trace, Refuses(), 24 * PAGE).step_seconds == pytest.approx(40 * 0.005, rel=0.01)


def test_link_speed_and_page_size_can_be_changed():
    trace = loop(device_us=100)
    usual = aimdo.simulate(trace, budget="50%")
    assert aimdo.simulate(trace, budget="50%", link=PAGE * 500).seconds == pytest.approx(
        2 * usual.seconds, rel=0.02
    )
    assert len({aimdo.simulate(trace, link=link).seconds for link in ("pcie3", "PCIe 3.0", "12 GB/s")}) == 1
    assert aimdo.simulate(trace, speed=0.5).step_seconds == pytest.approx(0.008)
    small = aimdo.simulate(trace, page_size="512KiB")
    assert {each.nbytes for each in small.decisions if each.kind == "map"} == {MiB // 2}


def test_a_host_that_waits_cannot_run_ahead():
    trace = loop(device_us=100)
    trace.events = [
        event._replace(host_us=100.0 * (n % 2), device_us=100.0 * (1 - n % 2))
        for n, event in enumerate(trace.events)
    ]
    overlapped = aimdo.simulate(trace).step_seconds
    trace.events = [event._replace(waits=True) for event in trace.events]
    assert aimdo.simulate(trace).step_seconds == pytest.approx(2 * overlapped, rel=0.05)


def test_a_policy_that_prefetches_hides_copies_in_under_fifty_lines():
    path = ROOT / "examples" / "lookahead.py"
    ahead, plain = (aimdo.simulate(loop(host_waits=True), policy, 24 * PAGE) for policy in (path, "lru"))
    assert ahead.step_seconds < 0.55 * plain.step_seconds and len(path.read_text().splitlines()) < 50
    aimdo.check_policy(path)


def test_nothing_beats_the_floor_and_no_budget_is_broken():
    for policy in BUILT_IN:
        result = aimdo.simulate(loop(device_us=100), policy, 16 * PAGE)
        assert result.seconds >= result.floor_seconds == pytest.approx((40 + 7 * 24 + 0.1) / 1000)
        pages = list(result._mapped_pages())
        moments = {page.start_us for page in pages}
        assert max(sum(p.nbytes for p in pages if p.start_us <= at < p.stop_us) for at in moments) <= 16 * PAGE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "1MiB"}, "too small for this trace.*largest weight needs 2.0 MiB"),
        ({"budget": "lots"}, "cannot read budget"),
        ({"budget": -1}, "must be positive"),
        ({"policy": "best"}, "unknown policy 'best'.*'s3fifo'"),
        ({"link": "usb"}, "unknown link 'usb'.*pcie3"),
        ({"link": "16"}, "unknown link '16'.*bytes a second from 1 MB"),
        ({"link": "16Gb/s"}, "unknown link '16Gb/s'.*bytes a second"),
        ({"speed": 0}, "`speed` is a positive number"),
        ({"page_size": 1000}, "multiple of 4 KiB"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        aimdo.simulate(loop(), **options)


@pytest.mark.parametrize("asker", ["the ring", "torch"])
def test_a_budget_that_a_protected_model_fills_is_too_small(asker):
    script = Script(FREE)
    protected, other = (script.model(name, [PAGE] * 8) for name in ("protected", "other"))
    script.steps(protected)
    script.add("set_watermark_limit", protected[0], 8 * PAGE)
    script.add("memory", nbytes=PAGE) if asker == "torch" else script.steps(other)
    with pytest.raises(ValueError, match=r"too small for this trace.*16\.0 MiB protected"):
        aimdo.simulate(script.trace, "lru", 8 * PAGE)


@pytest.mark.parametrize("kind", [Random, S3FIFO])
def test_one_policy_object_gives_the_same_result_each_time(kind):
    policy = kind()
    first, second = (aimdo.simulate(loop(), policy, "50%").decisions for _ in range(2))
    assert first == second


def test_the_policy_of_a_live_pager_can_be_simulated_and_goes_on(host):
    host.policy, host.budget = "s3fifo", 3 * PAGE
    _, regions = paged(host, 5)
    assert all(touch(*regions))
    assert aimdo.simulate(loop(), host.policy, "50%").uploaded_bytes > 40 * PAGE
    aimdo.check_policy(host.policy)
    assert all(touch(*regions))


def test_a_policy_that_cannot_be_copied_is_named():
    policy = LRU()
    policy.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"cannot copy the policy lru.*Pass its class"):
        aimdo.simulate(loop(), policy)


def test_the_future_is_only_for_a_policy_that_asks_for_it():
    class Peeking(aimdo.policy.Belady):
        needs_future = False

    with pytest.raises(aimdo.PolicyError, match="needs_future = True"):
        aimdo.check_policy(Peeking)


def test_a_policy_is_labelled_by_its_name_and_not_by_a_key():
    policy = Random(7)
    policy.name = "seed 7"
    assert [row.policy for row in aimdo.compare(loop(), [policy, Random], "50%").rows] == ["seed 7", "random"]
    with pytest.raises(TypeError, match="set its `name`"):
        aimdo.compare(loop(), {"lru": policy})


def test_a_policy_file_imports_what_lies_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "beside_it.py").write_text("from aimdo.policy import LRU as Base")
    (tmp_path / "mine.py").write_text("import beside_it\nclass Mine(beside_it.Base): pass")
    assert aimdo.simulate(loop(), tmp_path / "mine.py").policy == "Mine"


def test_an_empty_trace():
    result = aimdo.simulate(aimdo.Trace())
    assert (result.seconds, result.uploaded_bytes, result.step_seconds) == (0, 0, 0) and "0.000 s" in str(result)


def test_a_simulation_needs_neither_torch_nor_a_pager():
    code = "import sys, aimdo; aimdo.simulate('llm'); print('torch' in sys.modules, aimdo.registry._devices)"
    assert_clean(run_child(code), "False {}")


@pytest.fixture(params=["processes", "dask"])
def executor(request):
    if request.param == "processes":
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            yield pool
    else:
        distributed = pytest.importorskip("distributed")
        with distributed.Client(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as client:
            yield client.get_executor()


def test_an_executor_gives_the_same_table(executor):
    policies = ["auto", LRU, Random(1), Random(2), ROOT / "examples" / "lookahead.py"]
    alone = aimdo.compare(loop(), policies, ["30%", "40MiB"])
    assert aimdo.compare(loop(), policies, ["30%", "40MiB"], executor=executor).rows == alone.rows
    assert [row.policy for row in alone.rows[:5]] == ["auto", "lru", "random #1", "random #2", "Lookahead"]
    assert alone.rows[7].seconds == aimdo.simulate(loop(), Random(1), "40MiB").seconds


def test_the_timeline_for_perfetto(tmp_path):
    result = aimdo.simulate(loop(steps=3), "watermark", 24 * PAGE)
    result.export(tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    lanes = {event["args"]["name"]: event["tid"] for event in events if event["ph"] == "M"}
    for lane in "compute", "copy":
        spans = sorted((e["ts"], e["dur"]) for e in events if e["ph"] == "X" and e["tid"] == lanes[lane])
        assert all(a + lasts <= b + 1e-6 for (a, lasts), (b, _) in pairwise(spans))
    assert sum(e["args"]["bytes"] for e in events if e.get("cat") in ("upload", "stream")) == result.uploaded_bytes
    assert sum(event["name"] == "compute layers.7.weight" for event in events) == 3
