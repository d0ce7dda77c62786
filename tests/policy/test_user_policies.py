import gc
import itertools

import pytest
import torch

import aimdo
from aimdo.policy import Page, Watermark
from tests.support import LAYER, PAGE, Chain, allow, inputs, offloaded, paged, picture, touch


class LRU(aimdo.Policy):
    def victims(self, view, nbytes):
        return sorted(view.evictable(), key=lambda region: region.last_used)


def policy_with(**methods):
    return type("Mine", (LRU,), methods)()


def test_lru_evicts_the_least_recently_used(pager):
    pager.policy = LRU
    allow(pager, 3 * PAGE)
    vbar, (a, b, c, d) = paged(pager, 4)
    assert all(touch(a, b, c, a, d))
    assert picture(vbar) == "1011"


def test_a_page_goes_when_its_last_region_does(host):
    host.policy, host.budget = LRU(), 2 * PAGE
    vbar = host.vbar(3 * PAGE)
    a, b, c, d = (vbar.alloc(size) for size in (PAGE // 2, PAGE // 2, PAGE, PAGE))
    kept = a.fault()
    a.unpin()
    touch(c, b, d)  # `a` and then `c` are let go, but only `c` has a page to itself
    assert picture(vbar) == "101" and a.fault() == kept


def test_any_object_with_victims_is_a_policy(host):
    class HighestPageFirst:
        def victims(self, view, nbytes):
            return view.models[0].evictable_pages()

    host.policy, host.budget = HighestPageFirst(), 2 * PAGE
    vbar, regions = paged(host, 4)
    assert all(touch(*regions)) and picture(vbar) == "1001"


def test_a_policy_hears_every_use_by_name_and_can_bypass(host):
    heard = []
    host.policy = policy_with(
        on_use=lambda self, view, region: heard.append((region.model.name, region.name, region.resident)),
        admit=lambda self, view, region: region.name != "cold",
    )
    vbar = host.vbar(2 * PAGE, "unet")
    hot, cold = vbar.alloc(PAGE, "hot"), vbar.alloc(PAGE, "cold")
    assert touch(hot, hot, cold) == [True, True, False]
    assert heard == [("unet", "hot", False), ("unet", "hot", True), ("unet", "cold", False)]


@pytest.mark.parametrize("method", ["victims", "admit", "on_use"])
def test_a_model_is_not_collected_from_under_a_policy(host, method):
    host.policy, host.budget, sizes = LRU(), 2 * PAGE, []
    dropped = [paged(host, 2)[1]]
    touch(*dropped[0])

    def ask(self, view, argument):
        models = view.models
        dropped.clear()
        gc.collect()  # as another thread may at any time
        sizes.append([model.resident_bytes for model in models])
        return getattr(LRU, method)(self, view, argument)

    host.policy = policy_with(**{method: ask})
    vbar, regions = paged(host, 1)
    assert all(touch(*regions)) and sizes[0] == [0, 2 * PAGE]
    gc.collect()
    assert host.vbars == [vbar]


def test_a_region_that_can_never_fit_evicts_nothing(host):
    host.policy, host.budget = LRU(), 2 * PAGE
    vbar = host.vbar(4 * PAGE)
    assert touch(vbar.alloc(PAGE), vbar.alloc(3 * PAGE)) == [True, False] and picture(vbar) == "1000"


def test_the_policy_can_change_while_a_model_lives(pager):
    model, reference = offloaded(pager, Chain())
    x = inputs(pager)
    expected = reference(x)
    allow(pager, 7 * LAYER)
    layouts = []
    for policy in "auto", "watermark", LRU(), "spread":
        pager.policy = policy
        assert all(torch.equal(model(x), expected) for _ in range(3))
        layouts.append([region.name for region in pager.vbars[0]._pages.regions])
        assert pager.stats().used_bytes <= pager.budget
    assert layouts[0] == layouts[3] != layouts[1] == [f"layers.{i}.weight" for i in range(12)]


def set_last_used(view):
    view.models[0].regions[0].last_used = 0


HOSTILE = {
    "raises": lambda view: 1 / 0,
    "returns nothing": lambda view: None,
    "names nonsense": lambda view: ["layer 3"],
    "names a pinned region": lambda view: view.models[0].regions[:1],
    "names a pinned page": lambda view: [Page(view.models[0], 0)],
    "names a page past the end": lambda view: [Page(view.models[0], 99)],
    "names a negative page": lambda view: [Page(view.models[0], -3)],
    "raises a watermark": lambda view: [Watermark(view.models[0], 1 << 40)],
    "never ends": lambda view: itertools.repeat(Page(view.models[0], 2)),
    "writes to the view": set_last_used,
    "calls the pager": lambda view: aimdo.init("cpu").vbars[0].evict(PAGE),
}


@pytest.mark.parametrize("victims", HOSTILE.values(), ids=HOSTILE)
def test_a_wrong_policy_is_named_and_corrupts_nothing(host, caplog, victims):
    host.policy, host.budget = policy_with(victims=lambda self, view, nbytes: victims(view)), 2 * PAGE
    vbar, (pinned, idle, wanted) = paged(host, 3)
    pinned.fault()
    touch(idle)
    with pytest.raises(aimdo.PolicyError, match=r"policy Mine\.victims"):
        wanted.fault()
    assert picture(vbar) == "310"
    host.buffer(PAGE).get(PAGE)  # memory that cannot be refused is found all the same
    assert picture(vbar) == "300" and "Mine.victims" in caplog.text


def test_a_policy_cannot_evict_below_a_limit(host):
    host.policy = policy_with(victims=lambda self, view, nbytes: view.models[0].regions, admit=lambda *_: True)
    host.budget = PAGE
    vbar, (protected, wanted) = paged(host, 2)
    touch(protected)
    vbar.set_watermark_limit(PAGE)
    with pytest.raises(aimdo.PolicyError, match="below the model's limit"):
        wanted.fault()


def test_too_few_victims_refuse_a_fault(host):
    host.policy, host.budget = policy_with(victims=lambda self, view, nbytes: []), PAGE
    assert touch(*paged(host, 2)[1]) == [True, False]


@pytest.mark.parametrize("layout", [lambda weights: weights[1:], lambda weights: itertools.cycle(weights)])
def test_a_wrong_layout_leaves_the_model_as_it_was(layout):
    model = Chain(2)
    with pytest.raises(aimdo.PolicyError, match=r"Mine\.layout.*exactly once"):
        aimdo.offload(model, device="cpu", policy=policy_with(layout=lambda self, weights: layout(weights)))
    assert all(type(parameter) is torch.nn.Parameter for parameter in model.parameters())
