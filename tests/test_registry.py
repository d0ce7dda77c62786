import copy
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aimdo
from aimdo import registry
from aimdo.backends.cuda import CudaBackend
from tests.backends.fake_cuda import FakeDriver
from tests.support import LAYER, PAGE, WIDTH, Chain, MiB, assert_clean, run_child


def test_importing_aimdo_and_paging_on_the_host_need_no_torch_and_no_driver():
    child = run_child("""
        import sys, aimdo
        assert aimdo.init("cpu").vbar("1g").alloc(1).fault()
        print([name for name in ("torch", "cuda") if name in sys.modules])
    """)
    assert_clean(child, "[]")


def test_init_again_returns_the_same_pager_and_keeps_what_is_left_out():
    pager = aimdo.init("cpu", budget="64MiB", policy="watermark")
    assert aimdo.init("CPU", page_size=PAGE) is pager
    assert (pager.budget, pager.policy.name, pager.vbar(1).page_size) == (64 * MiB, "watermark", PAGE)
    assert aimdo.init("cpu", budget=None).budget is None


@pytest.mark.parametrize("name", ["headroom", "allocator", "page_size", "host_budget"])
def test_assigning_a_setting_that_only_init_takes_says_so(name):
    with pytest.raises(AttributeError, match=rf"aimdo.init\('cpu', {name}=\.\.\.\)"):
        setattr(aimdo.init("cpu"), name, "1GiB")


def test_init_after_close_makes_a_new_pager_with_the_defaults():
    with aimdo.init("cpu", budget="64MiB") as first:
        pass
    second = aimdo.init("cpu")
    assert second is not first
    assert (second.budget, second.policy.name, second.vbar(1).page_size) == (None, "auto", 32 * MiB)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"budget": 0}, "budget must be positive"),
        ({"headroom": -1}, "headroom must be zero or more"),
        ({"headroom": None}, "headroom must be a size"),
        ({"host_budget": "plenty"}, "cannot read host_budget"),
        ({"page_size": 1000}, "Make `page_size` a multiple of"),
        ({"policy": "fifo"}, "unknown policy 'fifo'. Choose one of 'auto', 'spread', 'watermark'"),
        ({"policy": object()}, "no `victims` method"),
        ({"policy": type("Mine", (aimdo.policy.LRU,), {"__init__": lambda self: 1 / 0})}, "Mine: ZeroDivision"),
        ({"allocator": "jemalloc"}, "unknown allocator 'jemalloc'. Choose one of"),
        ({"device": "tpu"}, "unknown device 'tpu'. Give"),
        ({"device": "cuda:99"}, "there is no device 'cuda:99'"),
        ({"device": -1}, "unknown device -1"),
    ],
)
def test_a_bad_keyword_is_named_and_changes_nothing(keywords, message):
    pager = aimdo.init("cpu", budget="64MiB")
    settings = pager._device.settings
    with pytest.raises((ValueError, TypeError), match=message):
        aimdo.init(**{"device": "cpu", "budget": "32MiB", "policy": "watermark"} | keywords)
    assert aimdo.init("cpu") is pager and pager._device.settings == settings


class TwoCards:
    """Two fake drivers as one, which lists them in swapped order. A call goes to the thread's current context."""

    def __init__(self):
        self.cards, self.thread = [FakeDriver(), FakeDriver()], threading.local()

    @property
    def contexts(self):
        return vars(self.thread).setdefault("contexts", [])

    def cuDevicePrimaryCtxRetain(self, index):
        return 0, self.cards[1 - index]

    def cuCtxPushCurrent(self, card):
        self.contexts.append(card)
        card.cuCtxPushCurrent(1)

    def cuCtxPopCurrent(self):
        self.contexts.pop().cuCtxPopCurrent()

    def __getattr__(self, name):
        def call(*args):  # an event knows its context
            owners = [card for card in self.cards if "Event" in name and set(args) & set(card.events)]
            return getattr([*owners, *self.contexts[::-1], self.cards[0]][0], name)(*args)

        call.__name__ = name
        return call if name.startswith("cu") else getattr(self.cards[0], name)


def test_the_second_gpu_can_be_used_first_from_a_worker_thread(monkeypatch):
    def backend(index):
        made = CudaBackend(index, both)
        made.name, made.current_stream = "cpu", lambda: 0  # its tensors are CPU tensors
        return made

    both, reference, x = TwoCards(), Chain(6), torch.randn(WIDTH)
    both.cards[1]._ids = itertools.count(1 << 20)
    monkeypatch.setattr(registry, "gpu_backend", backend)
    monkeypatch.setattr(registry.attachment, "attach", lambda *_: None)
    monkeypatch.setattr(registry, "_gpu_index", lambda device: device)

    @torch.no_grad()
    def run(index, layers, callers_card=None):
        if callers_card:
            both.cuCtxPushCurrent(callers_card)
        model = aimdo.offload(copy.deepcopy(reference), device=index, budget=layers * LAYER, page_size=PAGE)
        assert all(torch.equal(model(x), reference(x)) for _ in range(3))
        assert both.contexts == [callers_card] * bool(callers_card)
        return model

    def used():
        return [(card.total - card.free) // LAYER for card in both.cards]

    with ThreadPoolExecutor(1) as pool:
        models = [pool.submit(run, 1, 3).result()]
    assert used() == [3, 0]
    models.append(run(0, 5, callers_card=both.cards[0]))
    assert used() == [3, 5]
    aimdo.init(1, budget=2 * LAYER)
    assert used()[0] <= 2 and used()[1] == 5 and all(torch.equal(model(x), reference(x)) for model in models)
