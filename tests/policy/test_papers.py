"""What a policy needs in order to do as the papers do, and the policies that do."""

import copy
import gc
import random

import pytest
import torch
import transformers

import aimdo
from aimdo.lab.conformance import Script
from aimdo.lab.records import Hardware
from aimdo.policy import LRU, Auto, Belady, MoEInfinity, Speculative, Spread
from aimdo.util.names import layer_and_expert
from tests.streaming.test_slices import EXPERT, D, Mixture
from tests.support import FUSED_EXPERTS, PAGE, Chain, MiB, allow, inputs, offloaded, paged, touch, uploads


class Diary(LRU):
    def __init__(self):
        self.entries, self.hints = [], []

    def on_admit(self, view, region):
        self.entries.append("+" + region.name[-1])

    def on_evict(self, view, region):
        self.entries.append("-" + region.name[-1])

    def on_hint(self, view, hint):
        self.hints.append(hint)


def test_a_policy_hears_every_admission_and_eviction(host):
    host.budget = 2 * PAGE
    vbar, regions = paged(host, 4)
    touch(regions[1], regions[0])
    host.policy = diary = Diary()
    touch(regions[0], regions[2])
    assert diary.entries == ["+1", "+0", "-1", "+2"]
    vbar.evict(PAGE)
    del vbar, regions
    gc.collect()
    host.stats(), host.hint()
    assert diary.entries[4:] == ["-2", "-0"]


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("model.layers.3.mlp.experts.down_proj[17]", (3, 17)),
        ("model.layers.3.block_sparse_moe.experts.7.w1.weight", (3, 7)),
        ("encoder.block.1.layer.1.mlp.experts.expert_5.wi.weight", (1, 5)),
        ("model.layers.3.mlp.shared_experts.up_proj.weight", (3, None)),
        ("2.weight", (2, None)),
        ("experts.4.weight", (None, 4)),
        ("fc1.weight", (None, None)),
    ],
)
def test_layer_and_expert(name, place):
    assert layer_and_expert(name) == place


def test_a_policy_sees_what_a_miss_costs():
    seen = set()

    class Asking(LRU):
        def on_use(self, view, region):
            seen.add((view.link, region.copy_seconds, round(region.admit_seconds, 9), region.stream_seconds))

    script = Script(Hardware("", 1e9, 0, PAGE, map_us=10, unmap_us=20, miss_us=300, stream_us=50))
    script.steps(script.model("model", [2 * PAGE] * 16))
    aimdo.simulate(script.trace, Asking)
    assert seen == {(1e9, 2 * PAGE / 1e9, 360e-6, 50e-6)}


def test_hints_are_recorded_saved_and_replayed(pager, tmp_path):
    pager.policy, replayed = Diary(), []
    with aimdo.record() as trace:
        pager.hint(Scores=torch.tensor([0.5, 2], device=pager.device), by_layer={3: (1, None)}, type="é")
    trace.save(tmp_path / "t")
    aimdo.simulate(
        tmp_path / "t", type("Mine", (LRU,), {"on_hint": lambda self, view, hint: replayed.append(hint)})
    )
    assert pager.policy.hints == replayed == [{"Scores": [0.5, 2], "by_layer": {"3": [1, None]}, "type": "é"}]


@pytest.mark.parametrize("value", [float("inf"), {1}, "x" * 10**6, torch.empty(10**9, device="meta")], ids=type)
def test_a_hint_that_a_trace_cannot_hold_is_refused(host, value):
    with pytest.raises(ValueError, match="a hint"):
        host.hint(value=value)


@pytest.mark.parametrize("base", [Auto, Spread])
def test_a_policy_can_build_on_auto_and_spread(pager, base):
    class Sparing(base):
        def __init__(self, spared="layers.0"):
            self.spared = spared

        def layout(self, weights):
            return sorted(super().layout(weights), key=lambda weight: self.spared not in weight.name)

    pager.policy = policy = Sparing("layers.8")
    (model, reference), x = offloaded(pager, Chain(), share=0.1), inputs(pager)
    with aimdo.record() as trace:
        assert all(torch.equal(model(x), reference(x)) for _ in range(3))
    assert "is resident" in pager.why("layers.8.weight")
    assert "streamed 0 times" in aimdo.simulate(trace, policy).why("layers.8.weight")
    aimdo.check_policy(policy)


class Guessing(LRU):
    """It copies the hinted experts into the ring, and admits them on their use if it `keeps`."""

    def __init__(self, keeps):
        self.keeps = keeps

    def on_hint(self, view, hint):
        return [region for expert in hint["experts"] for region in view.models[0].expert(None, expert)]

    def admit(self, view, region):
        return self.keeps and not view.is_prefetching


@pytest.mark.parametrize("how", ["modules", "integer", "index"])
@pytest.mark.parametrize("keeps", [False, True])
def test_a_guess_crosses_the_link_once_and_maps_nothing(pager, launches, how, keeps):
    pager.policy = Guessing(keeps=False)
    (model, reference), x = offloaded(pager, Mixture(how)), torch.randn(3, D, device=pager.device)
    model(x, [0]), model(x, [1])
    pager.policy.keeps = keeps
    with aimdo.record() as trace:
        assert uploads(pager, lambda: pager.hint(experts=[5, 2, 7])) == 3 * EXPERT
        assert not pager.stats().resident_bytes
        assert (
            uploads(
                pager, lambda: torch.testing.assert_close(model(x, [2, 5]), reference(x, [2, 5]), rtol=0, atol=0)
            )
            == 0
        )
    assert torch.equal(model(x, [5, 2]), reference(x, [5, 2])) and bool(pager.stats().resident_bytes) == keeps
    assert sum(each.kind == "prefetch" for each in trace.decisions) == 3


def test_an_edit_outdates_a_guess(pager):
    pager.policy = Guessing(keeps=False)
    (model, reference), x = offloaded(pager, Mixture("modules")), torch.randn(3, D, device=pager.device)
    model(x, [0])
    pager.hint(experts=[2, 3])
    for each in model, reference:
        each.experts[2].weight.neg_(), each.state_dict()["experts.3.weight"].neg_()
    assert torch.equal(model(x, [2, 3]), reference(x, [2, 3]))


def test_wasted_guesses_are_counted():
    builder = aimdo.TraceBuilder()
    stack = builder.weight(model := builder.model("m"), "experts", "2MiB", experts=64)
    for step in range(20):
        with builder.step(model):
            builder.use(stack, 0)
            builder.hint(experts=[step + 1, step + 31])
            builder.use(stack, step + 1)
    result = aimdo.simulate(builder.build(), Guessing(keeps=False))
    assert (result.prefetches, result.wasted_prefetches, result.uploaded_bytes) == (40, 20, 120 * MiB)


def test_perfect_prefetch_is_quicker_than_none_and_the_oracle_is_near_the_floor():
    class Ahead(Belady):
        def prefetch(self, view, region):
            return view.upcoming(8)

    trace = aimdo.Trace.load("moe")
    belady, ahead, oracle = (aimdo.simulate(trace, policy, "50%") for policy in (Belady, Ahead, "oracle"))
    assert oracle.seconds < 1.1 * oracle.floor_seconds < ahead.seconds
    assert ahead.seconds < 1.01 * belady.seconds  # the host bounds both
    belady_on_pcie3, ahead_on_pcie3 = (
        aimdo.simulate(trace, each, "50%", link="pcie3") for each in (Belady, Ahead)
    )
    assert ahead_on_pcie3.seconds < 1.01 * ahead.seconds < 0.95 * belady_on_pcie3.seconds
    assert (roomier := aimdo.simulate(trace, "oracle", "75%")).seconds < 1.04 * roomier.floor_seconds
    assert ahead.stalls.link < 0.01 < belady.stalls.link and oracle.stalls.mapping < ahead.stalls.mapping / 4


def test_gdsf_keeps_what_saves_most_for_its_size():
    script = Script(Hardware(page_size=PAGE, miss_us=1000))
    large, *small = script.model("model", [4 * PAGE, PAGE, PAGE, PAGE], by_hand=True)
    for weight in small[0], small[1], large, small[2]:
        script.use(weight)
    victims = [
        [d.weight for d in aimdo.simulate(script.trace, p, 6 * PAGE).decisions if d.kind == "evict"]
        for p in ("gdsf", "lru")
    ]
    assert victims == [[large], [small[0]]]


def test_moe_infinity_prefetches_from_a_similar_request():
    builder = aimdo.TraceBuilder(page_size="2MiB")
    model = builder.model("m")
    layers = [[builder.weight(model, f"layers.{n}.experts.{e}", "2MiB") for e in range(16)] for n in range(2)]
    for request, experts in enumerate([(11, 12, 13), (1, 2, 3), (4, 5, 6), (1, 2, 3)]):
        builder.hint(request=request)
        for expert in experts:
            with builder.step(model):
                builder.use(layers[0][expert]), builder.use(layers[1][expert])
    result = aimdo.simulate(builder.build(), MoEInfinity(guesses=3), "16MiB", skip=10)
    assert {d.weight for d in result.decisions if d.kind == "prefetch"} == set(layers[1][2:4])


@pytest.mark.parametrize("policy", [Speculative, MoEInfinity, "sieve", "gdsf"])
def test_each_runs_live_as_it_is_simulated(pager, launches, policy):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 3, "num_key_value_heads": 32}
    reference = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=64, **sizes))
    reference.set_experts_implementation(FUSED_EXPERTS)
    model, reference = copy.deepcopy(reference), reference.to(pager.device)
    for layer, (block, following) in enumerate(
        zip(model.model.layers, reference.model.layers[1:], strict=False), 1
    ):

        def hint(module, given, layer=layer, gate=following.mlp.gate):
            pager.hint(layer=layer, scores=gate.weight @ given[0][0, -1])

        block.mlp.register_forward_pre_hook(hint)
    tokens = torch.arange(12, device=pager.device).view(-1, 1, 1)
    expected, pager.policy = [reference(token).logits for token in tokens], policy
    allow(pager, 90 * MiB)
    with aimdo.record() as trace:
        aimdo.offload(model, device=pager.device)
        assert all(torch.equal(model(token).logits, each) for token, each in zip(tokens, expected, strict=True))
    result = aimdo.simulate(trace, policy, pager.budget)
    assert result.uploaded_bytes == pytest.approx(
        pager.stats().uploaded_bytes, rel=0.05 if pager.device == "cpu" else 0.2
    )
    assert result.evictions and (result.prefetches > result.wasted_prefetches) >= (policy is Speculative)


@pytest.mark.parametrize("policy", ["sieve", "gdsf", "speculative", "moe-infinity"])
def test_experts_get_small_pages_although_nothing_is_streamed(policy):
    draw = random.Random(0)
    routing = [[[draw.randrange(6), draw.randrange(64)] for _ in range(8)] for _ in range(80)]
    trace = aimdo.trace_from_routing(routing, "4MiB")
    large, small = (aimdo.simulate(trace, policy, "25%", page_size=size, skip=30) for size in ("32MiB", "4MiB"))
    assert large.hit_ratio == pytest.approx(small.hit_ratio, abs=0.1) and small.hit_ratio > 0.4


@pytest.mark.parametrize("policy", ["sieve", "gdsf"])
def test_a_region_that_stays_pinned_does_not_stop_the_rest_from_ageing(host, policy):
    host.policy, host.budget = policy, 5 * PAGE
    _, (held, *regions) = paged(host, 9)
    with held.pinned():
        touch(*regions[:4] * 5, *regions[4:] * 20)
        assert all("is resident" in host.why(region.name) for region in regions[4:])


def test_speculative_takes_scores_for_several_tokens_and_a_models_name():
    builder = aimdo.TraceBuilder()
    builder.hint(layer=0, scores=[1, 2])  # before any model has run
    stacks = [builder.weight(builder.model(name), "0.experts", "2MiB", experts=4) for name in "ab"]
    for model, stack in enumerate(stacks):
        with builder.step(model):
            builder.use(stack, 0)
    builder.hint(layer=0, scores=[[[0, 1, 0, 0], [0, 0, 0, 2]]], model="a")
    result = aimdo.simulate(builder.build(), "speculative")
    assert [(d.weight, d.offset // PAGE) for d in result.decisions if d.kind == "prefetch"] == [(0, 3), (0, 1)]
