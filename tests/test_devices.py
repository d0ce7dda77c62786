import pytest

import aimdo
from tests.support import PAGE, MiB, assert_clean, run_child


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
    settings = pager._settings
    with pytest.raises((ValueError, TypeError), match=message):
        aimdo.init(**{"device": "cpu", "budget": "32MiB", "policy": "watermark"} | keywords)
    assert aimdo.init("cpu") is pager and pager._settings == settings
