import random
from itertools import product
from unittest import mock

import pytest
import torch
from torch import nn

import aimdo
from aimdo.lab.conformance import Script
from aimdo.lab.records import Event
from aimdo.policy import WeightInfo
from aimdo.policy.auto import AutoPolicy
from aimdo.policy.heat import Heat
from aimdo.policy.spread import SpreadPolicy
from tests.support import LAYER, PAGE, Chain, allow, counting, inputs, offloaded, uploads


def test_streamed_bytes_are_even_over_time_and_unused_weights_go_first():
    quick = [WeightInfo("quick", 1, index, reuse=1000) for index in range(300)]
    slow = [WeightInfo("slow", 1, 300 + index, reuse=6000) for index in range(50)]
    unused = WeightInfo("unused", 1)
    *layout, last = AutoPolicy().layout([unused, *slow, *quick])
    assert last is unused
    for cut in 20, 60, 90:
        assert abs(sum(weight.name == "slow" for weight in layout[-cut:]) - cut / 2) <= 1


@pytest.mark.parametrize("known", [False, True])
def test_an_even_model_keeps_the_layout_of_spread(known):
    weights = [WeightInfo(str(index), 1 + index % 3, 49 - index if known else None, 4096) for index in range(50)]
    assert AutoPolicy().layout(weights) == SpreadPolicy().layout(weights)


def test_vocabulary_tables_are_the_last_to_go_if_they_are_used():
    layers = [WeightInfo("layer", 30 << 20, 1 + index, reuse=1) for index in range(100)]
    tables = [WeightInfo(name, 1 << 30, at) for name, at in (("in", 0), ("unused", None), ("out", 101))]
    names = [weight.name for weight in AutoPolicy().layout([*layers, *tables])]
    assert set(names[:2]) == {"in", "out"} and names[-1] == "unused"
    experts = [WeightInfo(str(index), 1 << (30 - index % 2 * 4)) for index in range(20)]
    assert AutoPolicy().layout(experts) == SpreadPolicy().layout(experts)


def test_small_weights_stay_if_they_are_a_small_share():
    large = [WeightInfo("large", 30 << 20) for _ in range(30)]
    for count, stays in (40, True), (400, False):
        layout = AutoPolicy().layout([*large, *(WeightInfo("small", 2 << 20) for _ in range(count))])
        assert all(weight.name == "small" for weight in layout[:count]) == stays


class Uneven(nn.Module):
    def __init__(self):
        super().__init__()
        self.quick, self.slow = Chain(12, width=128), Chain(4, width=128)

    def forward(self, x):
        return self.slow(x + self.quick(x[:1]))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_an_uneven_model_is_laid_out_anew_once(pager, mode):
    model, reference = offloaded(pager, Uneven(), share=0)
    x, vbars = torch.randn(4096, 128, device=pager.device), []
    with mode():
        for _ in range(4):
            assert torch.equal(model(x), reference(x))
            vbars += pager.vbars
    assert vbars[0] is not vbars[1] is vbars[3] and vbars[3].watermark == 0
    assert sum(region.name.startswith("slow") for region in vbars[3]._pages.regions[-4:]) >= 3


def test_an_even_model_is_not_laid_out_anew(pager):
    model, _ = offloaded(pager, Chain(), share=0.5)
    with counting(pager, "vbar") as calls:
        for _ in range(3):
            model(inputs(pager))
    assert not calls


def shifting_favourites():
    script, draw = Script(), random.Random(0)
    stacks = script.model("experts", [16 * PAGE] * 4, slices=16)
    for step in range(400):
        favourites = range(12, 16) if step < 100 else range(4, 8)
        script.add("begin")
        for stack in stacks:
            for expert in {*draw.sample(favourites, 2), draw.randrange(16)}:
                script.use(stack, expert)
        script.add("end")
    return script.trace


def test_the_popular_experts_come_to_stay_wherever_they_lie():
    auto, spread = (aimdo.simulate(shifting_favourites(), name, 24 * PAGE) for name in ("auto", "spread"))
    assert auto.hit_ratio > 0.65 > 0.4 > spread.hit_ratio
    assert sum(each.kind == "map" for each in auto.decisions) < 100


def test_few_misses_of_cold_experts_are_weighed_unless_a_subclass_wants_to_hear_them():
    class Hears(AutoPolicy):
        def admit(self, view, region):
            return super().admit(view, region)

    weighed, hits = [], []
    for policy in AutoPolicy(), Hears():
        with mock.patch.object(Heat, "displaces", autospec=True, side_effect=Heat.displaces) as displaces:
            hits.append(aimdo.simulate(shifting_favourites(), policy, 24 * PAGE).hit_ratio)
        weighed.append(displaces.call_count)
    assert weighed[1] >= 400 * 4 * 2 * (1 - hits[1]) > 1.5 * weighed[0]
    assert hits[0] == pytest.approx(hits[1], abs=0.02)


def test_experts_that_were_put_off_take_free_room_at_once():
    trace = shifting_favourites()
    script = Script()
    script.trace, trace.events = trace, [Event("memory", nbytes=60 * PAGE), *trace.events, Event("memory")]
    for experts in [[4]] * 4 + [range(16)] * 2:  # for a few steps the room is still kept for torch
        script.add("begin")
        for stack, expert in product(range(4), experts):
            script.use(stack, expert)
        script.add("end")
    *_, before, last = aimdo.simulate(trace, "auto", 84 * PAGE).steps
    assert before.uploaded_bytes >= 40 * PAGE and last.uploaded_bytes == 0


def test_a_model_that_only_visits_leaves_the_other_in_place(pager):
    x = inputs(pager)
    encoder, denoiser = (aimdo.offload(Chain(10), device=pager.device) for _ in range(2))
    allow(pager, 15 * LAYER)

    def image(prompts):
        for _ in range(prompts):
            encoder(x)
        return uploads(pager, lambda: [denoiser(x) for _ in range(4)])

    assert [image(1) for _ in range(4)][-1] == 0 < image(6)


def served(order, sizes=(10,) * 4):
    script = Script()
    models = [script.model(f"model {number}", [PAGE] * size) for number, size in enumerate(sizes)]
    for number in order:
        script.steps(models[number])
    return aimdo.simulate(script.trace, "auto", 24 * PAGE).steps


def test_the_popular_among_served_models_stay():
    order = random.Random(0).choices(range(4), [8, 5, 1, 1], k=200)
    assert not any(step.uploaded_bytes for step in served(order)[60:] if step.model == "model 0")


def test_models_that_go_round_do_not_evict_each_other():
    assert sum(not step.uploaded_bytes for step in served([0, 1, 2, 3] * 20)[40:]) == 20


@pytest.mark.parametrize(("later", "calls"), [([3], 8), ([2, 3], 20)])
def test_served_models_give_way_when_they_fall_idle(later, calls):
    assert not any(step.uploaded_bytes for step in served([0, 1] * 100 + later * 30)[200 + calls :])


def test_a_longer_turn_is_no_visit():
    script = Script()
    short, long = (script.model(name, [PAGE] * 10) for name in ("short", "long"))
    for _ in range(3):
        script.steps(short, 5), script.steps(long, 20)
    auto, spread = (aimdo.simulate(script.trace, name, 12 * PAGE) for name in ("auto", "spread"))
    assert auto.uploaded_bytes == spread.uploaded_bytes
