"""A kernel gathers the routed experts from wherever they lie, and the policy hears of them afterwards."""

import copy
import gc
import itertools
import random
from contextlib import suppress

import pytest
import torch

import aimdo
from aimdo.kernels.gather import How
from tests.backends.fake_kernels import give_gather_kernel
from tests.streaming.test_slices import EXPERT, EXPERTS, D, Mixture
from tests.support import allow, counting, keep_resident, offloaded, on_meta, saved, uploads
from tests.trust.rig import LATE, OTHER_LATE, PAGE, Outage, rigged

with_a_kernel = pytest.mark.parametrize("back_end", ["fake", pytest.param("cuda", marks=pytest.mark.gpu)])
pytestmark = pytest.mark.usefixtures("launches")


class Listening(aimdo.policy.LRU):
    def __init__(self):
        self.heard = []

    def on_use(self, view, region):
        self.heard.append(region.name)


def settle(model, x, route):
    """Call the model until the policy has heard of a route, which "auto" does every eighth step."""
    for _ in range(8):
        output = model(x, route).cpu()
    return output


@with_a_kernel
@pytest.mark.parametrize("how", ["index", "index_select"])
@pytest.mark.parametrize("source", ["ram", "file"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_the_host_never_reads_the_picks(pager, tmp_path, monkeypatch, how, source, share):
    reference = Mixture(how)
    model = copy.deepcopy(reference) if source == "ram" else on_meta(Mixture, how)
    aimdo.offload(
        model, weights=saved(reference, tmp_path / "m") if source == "file" else None, device=pager.device
    )
    keep_resident(pager, share)
    reference, x, rng = reference.to(pager.device), torch.randn(3, D, device=pager.device), random.Random(0)
    monkeypatch.setattr("aimdo.kernels.gather.Gather.routes", None)
    for _ in range(30):
        route = rng.choices(range(-EXPERTS * (how == "index"), EXPERTS), k=3)
        assert torch.equal(model(x, route), reference(x, route))
    assert pager.stats().resident_bytes == share * EXPERTS * EXPERT and not pager.stats().pinned_pages


@with_a_kernel
def test_the_policy_hears_the_routing_even_if_all_fits(pager):
    pager.policy = policy = Listening()
    model, _ = offloaded(pager, Mixture("index"))
    x = torch.randn(3, D, device=pager.device)
    settle(model, x, list(range(EXPERTS))), settle(model, x, [1, 6])
    policy.heard.clear()
    assert uploads(pager, lambda: settle(model, x, [1, 6])) == 0
    assert set(policy.heard) == {"stack[1]", "stack[6]"}


@with_a_kernel
def test_experts_that_are_picked_again_come_to_stay_and_displace_others(pager):
    model, reference = offloaded(pager, Mixture("index"))
    x = torch.randn(3, D, device=pager.device)
    expected = {route: reference(x, route).cpu() for route in [(0, 1, 1), (6, 7, 7)]}
    allow(pager, 8 * EXPERT + (pager.device != "cpu") * 24 * EXPERT)
    model(x, [0]).cpu(), aimdo.release(model)
    with pager.buffer(64 * EXPERT) as taken:
        taken.get(pager.budget - pager.stats().used_bytes - 2 * EXPERT)
        check_that_routes_come_to_stay(pager, model, x, expected)


def check_that_routes_come_to_stay(pager, model, x, expected):
    for route, output in expected.items():
        for _ in range(12):
            assert torch.equal(settle(model, x, route), output)
        assert uploads(pager, lambda route=route: settle(model, x, route)) == 0


@with_a_kernel
def test_an_absent_expert_crosses_the_link_once_however_often_it_is_picked(pager):
    model, _ = offloaded(pager, Mixture("index"), share=0)
    x = torch.randn(3, D, device=pager.device)
    settle(model, x, [2, 5, 2, 2])
    assert abs(uploads(pager, lambda: [settle(model, x, [2, 5, 2, 2]) for _ in range(4)]) / EXPERT - 64) <= 2


@with_a_kernel
def test_a_mixture_that_fits_is_used_as_a_dense_model_is(pager, launches):
    model, reference = offloaded(pager, Mixture("index"))
    x = torch.randn(3, D, device=pager.device)
    for route in [1, 2], [3, 7], [0, 0]:
        assert torch.equal(model(x, route), reference(x, route))
    assert pager.stats().uploaded_bytes == EXPERTS * EXPERT and not launches
    keep_resident(pager, 0.5)
    assert torch.equal(model(x, [0, 7]), reference(x, [0, 7])) and launches in (None, [How.PICKS])


@with_a_kernel
def test_a_mixture_that_fits_again_stops_gathering(pager, launches):
    model, reference = offloaded(pager, Mixture("index"))
    x = torch.randn(3, D, device=pager.device)
    for _ in range(2):
        keep_resident(pager, 0.5)
        settle(model, x, [0, 7]), settle(model, x, [0, 7])
        assert "stack[7]" in pager.why("stack")
        pager.vbars[0].set_watermark(pager.vbars[0].size)
        assert torch.equal(settle(model, x, [1, 7]), reference(x, [1, 7]).cpu())
        assert pager.why("stack") == "stack of Mixture is resident."
        before = len(launches or ())
        settle(model, x, [1, 7])  # the bytes of the last gathers are counted late
        assert uploads(pager, lambda: settle(model, x, [2, 3])) == 0 and len(launches or ()) == before


@with_a_kernel
@pytest.mark.parametrize("source", ["ram", "file"])
def test_edits_releases_and_new_budgets_between_gathers(pager, tmp_path, source):
    reference = Mixture("index")
    model = copy.deepcopy(reference) if source == "ram" else on_meta(Mixture, "index")
    aimdo.offload(
        model, weights=saved(reference, tmp_path / "m") if source == "file" else None, device=pager.device
    )
    keep_resident(pager, 0.5)
    reference, x = reference.to(pager.device), torch.randn(3, D, device=pager.device)
    kept = []

    def through_the_state_dict(each):
        kept.append(each.state_dict())
        kept[-1]["stack"].mul_(1.5)

    def assign(each):
        each.stack.data = each.stack * 3

    changes = [lambda m: m is model and aimdo.release(m), through_the_state_dict, through_the_state_dict]
    changes += [lambda m: kept.clear(), lambda m: m.stack[7].add_(1), lambda m: m.stack.mul_(2), assign]
    changes += [lambda m, size=size: aimdo.init(pager.device, host_budget=size) for size in (EXPERT, None)]
    for change in changes:
        settle(model, x, [0, 7])
        change(model), change(reference)
        assert torch.equal(model(x, [0, 7]), reference(x, [0, 7]))


@with_a_kernel
def test_experts_beyond_the_host_budget_are_read_from_their_file(pager, tmp_path, launches):
    reference = Mixture("index")
    weights, x = saved(reference, tmp_path / "m"), torch.randn(3, D, device=pager.device)
    model = aimdo.offload(on_meta(Mixture, "index"), weights=weights, device=pager.device, host_budget=4 * EXPERT)
    keep_resident(pager, 0)
    for route in [1, 6], [2, 2], [7, 0]:
        assert torch.equal(model(x, route), reference.to(pager.device)(x, route))
    assert not launches and pager.stats().host_bytes <= 4 * EXPERT and pager.stats().uploaded_bytes == 5 * EXPERT


@with_a_kernel
def test_a_recording_has_the_routing_of_resident_experts(pager):
    model, _ = offloaded(pager, Mixture("index"))
    x = torch.randn(3, D, device=pager.device)
    settle(model, x, list(range(EXPERTS)))
    with aimdo.record(pager.device) as trace:
        model(x, [5, 2]), model(x, [0, 0])
    uses = [(event.offset, event.nbytes) for event in trace.events if event.kind == "use"]
    assert uses == [(number * EXPERT, EXPERT) for number in (5, 2, 0)]


class Stack(torch.nn.Module):
    def __init__(self, experts=8):
        super().__init__()
        self.stack = torch.nn.Parameter(torch.randn(experts, 64, 64))

    def forward(self, picks):
        return self.stack[torch.tensor(picks)]


@with_a_kernel
@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch 2.8 has no grouped matmul on the CPU")
def test_a_prompt_gathers_the_busy_experts_into_the_ring_which_then_stays(pager, launches):
    class Grouped(Mixture):
        def forward(self, x, ends):
            ends = torch.tensor(ends, dtype=torch.int32, device=x.device)
            return torch.ops.aten._grouped_mm(x, self.stack.transpose(1, 2), ends)

    model, reference = offloaded(pager, Grouped("index").bfloat16(), share=0.5)
    x, ends = torch.randn(16, D, device=pager.device).bfloat16(), [0, 4, 4, 4, 4, 8, 8, 16]
    for _ in range(20):
        assert torch.equal(model(x, ends), reference(x, ends))
    with counting(pager._device.backend, "map", "unmap") as calls:
        for _ in range(12):
            model.forward.model.begin(0), model.forward.model.end(0, completed=True)
        assert torch.equal(model(x, ends), reference(x, ends))
    assert not calls and launches in (None, [How.ENDS] * 21) and pager.stats().staging_bytes >= 4 * EXPERT


@pytest.mark.parametrize("keeps_up", [True, False])
def test_few_experts_are_exchanged_while_the_device_keeps_up_with_the_host(tmp_path, keeps_up):
    with rigged(tmp_path) as rig:
        give_gather_kernel(rig.driver, rig.patch)
        reference = Stack(experts=32)
        model = aimdo.offload(copy.deepcopy(reference), device="cpu")
        rig.driver.taken, rig.driver.current_stream = rig.driver.total - 12 * PAGE - 1024, 0 if keeps_up else LATE

        def steps(count, picks):
            for _ in range(count):
                output = model(picks)
                rig.driver.drain()
                assert torch.equal(output, reference(picks))

        steps(16, list(range(12)))
        with counting(rig.backend, "unmap") as calls:
            steps(80, list(range(20, 32)))
            early = calls["unmap"]
            steps(200, list(range(20, 32)))
        assert (0 < early < 12) if keeps_up else early == 12
        assert calls["unmap"] == 12  # in the end they all come to stay
        rig.driver.current_stream = 0


@with_a_kernel
def test_the_weights_that_every_step_needs_lie_before_the_experts_which_begin_on_a_page(pager):
    model = torch.nn.ModuleDict(
        {f"{n}": Mixture("index") if n % 2 else torch.nn.Linear(D, D - 1) for n in range(6)}
    )
    model.forward = lambda x: [layer(x, [1, 2]) if int(n) % 2 else layer(x) for n, layer in model.items()]
    aimdo.offload(model, device=pager.device)
    keep_resident(pager, 0.5)
    for _ in range(3):
        model(torch.randn(3, D, device=pager.device))
    are_experts = ["stack" in region.name for region in model.forward.model.table.regions]
    assert are_experts == sorted(are_experts) and are_experts.count(False) == 3
    table = model.forward.model.table
    assert not any(region.offset % table.page_size for region in table.regions if region.name.endswith("[0]"))


def with_room_for_three(rig, reference, policy):
    model = aimdo.offload(copy.deepcopy(reference), device="cpu", policy=policy)
    rig.driver.taken = rig.driver.total - 3 * PAGE - 1024
    return model


def gathering_late(rig):
    """Return a model, and a function that queues a gather. That returns a function that checks the result."""
    give_gather_kernel(rig.driver, rig.patch)
    reference = Stack()
    model, outputs = with_room_for_three(rig, reference, "lru"), []

    def gather(picks, stream=LATE):
        rig.driver.current_stream = stream
        outputs.append((model(picks), reference(picks)))
        rig.driver.current_stream = 0

    return model, gather, lambda: all(torch.equal(*pair) for pair in outputs)


@pytest.mark.parametrize("lasts", [False, True])
def test_any_driver_call_of_a_gather_may_fail(tmp_path, lasts):
    for position in itertools.count():
        with rigged(tmp_path) as rig:
            _, gather, is_right = gathering_late(rig)
            rig.driver.outage = outage = Outage(position, lasts)
            with suppress(aimdo.DriverError):
                gather([1, 2], stream=0)
            outage.end()
            gather([1, 5], stream=0)
            rig.assert_at_rest()
            assert is_right(), outage.struck
            rig.assert_all_comes_back()
        if not outage.struck:
            return


def test_without_page_locked_memory_the_host_reads_the_picks(tmp_path):
    with rigged(tmp_path) as rig:
        _, gather, is_right = gathering_late(rig)
        rig.driver.lockable = 0
        gather([1, 2], stream=0)
        assert is_right()


def test_queued_gathers_survive_evictions_and_changes_of_stream(tmp_path):
    with rigged(tmp_path) as rig:
        model, gather, is_right = gathering_late(rig)
        rng = random.Random(0)
        with counting(rig.backend, "unmap") as calls:
            for step in range(60):
                gather(rng.sample(range(8), 2), LATE if step % 20 < 15 else OTHER_LATE)
                if step % 3 == 0:
                    rig.driver.drain()
        rig.driver.drain()
        assert is_right() and calls["unmap"] > 30
        del model, gather
        gc.collect()
        rig.assert_all_comes_back()


@with_a_kernel
@pytest.mark.parametrize("policy", ["auto", "lru"])
def test_a_recording_keeps_the_kernel_and_its_replay_gathers_too(pager, launches, monkeypatch, tmp_path, policy):
    monkeypatch.setattr("aimdo.lab.launches._MOST_UNREAD", 16)
    pager.policy, rng = policy, random.Random(0)
    layers = torch.nn.ModuleList(Mixture("index") for _ in range(4))
    layers.forward = lambda x, routes: [layer(x, route) for layer, route in zip(layers, routes, strict=True)]
    steps = [[sorted({rng.randrange(3), rng.randrange(EXPERTS)}) for _ in layers] for _ in range(64)]
    x = torch.randn(3, D, device=pager.device)
    _kept = torch.empty(EXPERT, device=pager.device)  # or torch's segment for the picks would take all the room
    allow(pager, 20 * EXPERT)
    with aimdo.record() as trace:
        aimdo.offload(layers, device=pager.device, compress=False)
        for routes in steps:
            layers(x, routes)[-1].cpu()
    uses = [event for event in trace.events if event.kind == "use"]
    assert [use.offset // EXPERT for use in uses] == [pick for step in steps for route in step for pick in route]
    assert all(use.gathered for use in uses) and (launches is None or len(launches) == 4 * 64)
    trace.save(tmp_path / "t")
    late, waiting = (aimdo.simulate(tmp_path / "t", policy, pager.budget, gather=each) for each in (True, False))
    copied = sum(each.nbytes for each in trace.decisions if each.kind in ("upload", "stream"))
    assert copied == pytest.approx(pager.stats().uploaded_bytes, rel=0.1)
    assert late.uploaded_bytes == pytest.approx(copied, rel=0.1 if pager.device == "cpu" else 0.4)
    assert late.stalls.packing > 0 == waiting.stalls.packing and late.used_bytes == waiting.used_bytes
