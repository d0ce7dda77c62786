"""The built-in policies find their victims in indexes. They must decide as their plain definitions do."""

import copy
import pickle
import random

import pytest

import aimdo
from aimdo.core.page_table import RegionState
from aimdo.lab.conformance import Script
from aimdo.policy import LFU, LRU, MRU, S3FIFO, Belady, Random

PAGE = 64 << 10


class Plain(aimdo.Policy):
    def __init__(self, key):
        self.key = key

    def victims(self, view, nbytes):
        return sorted(view.evictable(), key=self.key)

    def admit(self, view, region):
        return region.absent_bytes <= view.room + sum(model.evictable_bytes for model in view.models)


class PlainBelady(Plain):
    needs_future = True

    def admit(self, view, region):
        later = [other.nbytes for other in view.evictable() if other.next_use > region.next_use]
        return region.absent_bytes <= view.room + sum(later)


class StandIn:
    """A view that has no indexes."""

    def __init__(self, view):
        self.models, self.evictable = view.models, view.evictable


class PlainS3FIFO(S3FIFO):
    def victims(self, view, nbytes):
        return super().victims(StandIn(view), nbytes)


def plain(name):
    draw = random.Random(0).random
    keys = {
        "lru": lambda region: region.last_used,
        "mru": lambda region: -region.last_used,
        "lfu": lambda region: (region.uses, region.last_used),
        "random": lambda region: draw(),
    }
    return PlainS3FIFO() if name == "s3fifo" else Plain(keys[name])


def by_hand(policy, seed):
    """What is mapped after each of many random calls, with shared pages, pins, limits and several VBARs."""
    draw, pinned, history = random.Random(seed), [], []
    with aimdo.init("cpu", page_size=PAGE, budget=12 * PAGE, policy="watermark") as pager:

        def new():
            vbar = pager.vbar(40 * PAGE)
            return vbar, [vbar.alloc(draw.choice([PAGE // 4, PAGE, 5 * PAGE // 2])) for _ in range(12)]

        models = [new() for _ in range(3)]
        for moment in range(250):
            if moment == 20:
                pager.policy = policy
            index, chance = draw.randrange(3), draw.random()
            vbar, regions = models[index]
            if chance < 0.8:
                region = draw.choice(regions)
                if region.fault():
                    pinned.append(region) if chance < 0.1 else region.unpin()
            elif chance < 0.9 and pinned:
                pinned.pop(0).unpin()
            elif chance < 0.95:
                draw.choice([vbar.prioritize, vbar.deprioritize])()
            elif chance < 0.99:
                draw.choice([vbar.set_watermark_limit, vbar.evict])(draw.randrange(4) * PAGE)
                pager.check()
            else:
                vbar.close()
                models[index] = new()
            history.append([bytes(vbar._pages.addresses.mapped) for vbar, _ in models])
    return history


@pytest.mark.parametrize("name", ["lru", "mru", "lfu", "random", "s3fifo"])
def test_a_live_policy_decides_as_its_definition(name):
    history = by_hand(name, seed=1)
    assert history == by_hand(plain(name), seed=1) and len(set(map(tuple, history))) > 50


def with_ties():
    """Slices that have not been used alone are equal in every way, and so are regions with no next use."""
    draw, script = random.Random(0), Script()
    models = [script.model(name, [8 << 20] * 4, slices=8) for name in "abc"]
    for layers in models:
        script.add("begin", layers[0])
        for layer in layers:
            script.trace.events.append(script.trace.events[-1]._replace(kind="use", subject=layer, nbytes=8 << 20))
        script.add("end", layers[0])
    for _ in range(25):
        layers = draw.choice(models)
        script.add("begin", layers[0])
        for layer in layers:
            script.use(layer, draw.choice([None, *range(8)]))
        script.add("end", layers[0])
    return script.trace


def decisions(trace, policy, budget="70%"):
    return [each._replace(why="") for each in aimdo.simulate(trace, policy, budget).decisions]


@pytest.mark.parametrize("name", ["lru", "mru", "lfu", "s3fifo", "belady"])
def test_ties_fall_as_in_a_stable_sort(name):
    trace = with_ties()
    definition = PlainBelady(lambda region: -region.next_use) if name == "belady" else plain(name)
    found = decisions(trace, name)
    assert found == decisions(trace, definition) and sum(each.kind == "evict" for each in found) > 20


def test_random_keeps_its_order_past_the_first_few_victims():
    class PlainRandom(aimdo.Policy):
        def __init__(self):
            self.random = random.Random("a seed")

        def victims(self, view, nbytes):
            return sorted(view.evictable(), key=lambda region: self.random.random())

    script = Script()
    script.steps(script.model("model", [2 << 20] * 150 + [200 << 20]), 2)
    expected = decisions(script.trace, PlainRandom)
    for policy in Random("a seed"), pickle.loads(pickle.dumps(copy.deepcopy(Random("a seed")))):
        assert decisions(script.trace, policy) == expected


@pytest.mark.parametrize("base", [LRU, MRU, LFU, Random, Belady])
def test_a_subclass_gets_the_whole_list(base):
    class Backwards(base):
        def victims(self, view, nbytes):
            victims = super().victims(view, nbytes)
            assert type(victims) is list and set(victims) == set(view.evictable())
            return victims[::-1]

    trace = with_ties()
    assert decisions(trace, Backwards) != decisions(trace, base)


def test_a_subclass_need_not_call_its_base():
    class Aloof(MRU):
        def __init__(self):
            pass

        def on_use(self, view, region):
            pass

        on_step = on_use

    trace = with_ties()
    assert decisions(trace, Aloof) == decisions(trace, MRU)


def test_hits_report_to_the_indexes_once(host, monkeypatch):
    region = host.vbar(2 << 20).alloc(1 << 20)
    region.fault(), region.unpin(), host.stats()
    notes, note = [], RegionState.mark_stale
    monkeypatch.setattr(RegionState, "mark_stale", lambda state: notes.append(note(state)))
    for _ in range(100):
        region.fault(), region.unpin()
    assert len(notes) == 1
