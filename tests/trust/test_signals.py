"""Any signal handler that raises is as safe as Ctrl-C."""

import gc
import itertools
import signal
import sys

import pytest
import torch

import aimdo
from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.core.lock import setting_up
from tests.support import ROOT, assert_clean, run_child, streamer_of
from tests.trust.rig import PAGE, WIDTH, rigged

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX's signals")

PACKAGE = str(ROOT / "aimdo")
STRIDE = 53  # between the moments that are tried


class Listening(aimdo.policy.LRU):
    def on_use(self, view, region):
        assert region.is_open


def time_is_up(number, frame):
    raise TimeoutError("time is up")  # an `OSError`, which code that reads files is apt to catch


@pytest.fixture
def handlers():
    numbers = signal.SIGUSR1, signal.SIGUSR2
    before = [signal.signal(number, time_is_up) for number in numbers]
    yield
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


def raises_with_a_signal_at(moment, action):
    """Whether the signal came. It comes at one of the points where Python looks for one, in aimdo's own code."""
    left, dropped, hook = moment, [], sys.unraisablehook

    def profile(frame, event, argument):
        nonlocal left
        if frame.f_code.co_filename.startswith(PACKAGE) and event in ("call", "c_return"):
            left -= 1
            if left == -1:
                signal.raise_signal(signal.SIGUSR1)

    sys.unraisablehook = lambda details: dropped.append(details.exc_type)  # as Python does in a finaliser
    sys.setprofile(profile)
    try:
        action()
    except TimeoutError as error:
        assert error.args == ("time is up",)
        return True
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
    assert dropped == [TimeoutError] * (left < 0), "the handler's exception was lost"
    return left < 0


def assert_all_is_switched_on():
    found = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)]
    assert found == [signal.default_int_handler, time_is_up, time_is_up] and gc.isenabled()


def call(model, other, x):
    model(x), other(x)


def save(model, other, x):
    model.state_dict(), model(x)


def edit(model, other, x):
    model.layers[0].weight.mul_(1), model.to("cpu"), aimdo.release(model)


@pytest.mark.parametrize(
    ("source", "policy", "action"),
    [
        ("RAM", "auto", call),
        ("RAM", Listening, call),
        ("uncached file", "auto", call),
        ("uncached file", "auto", save),
        ("cached file", "auto", save),
        ("mapped file", "auto", edit),
    ],
)
def test_a_handler_may_raise_at_any_moment(tmp_path, handlers, source, policy, action):
    x = torch.ones(WIDTH)
    with rigged(tmp_path) as rig:
        aimdo.init("cpu", budget=3 * PAGE, policy=policy)
        (model, reference), (other, _) = rig.model(3, source), rig.model(1)
        for moment in itertools.count(0, STRIDE):
            if not raises_with_a_signal_at(moment, lambda: action(model, other, x)):
                break
            assert_all_is_switched_on()
            assert not any(
                lock._is_owned() for lock in (setting_up, streamer_of(rig.pager).lock, rig.pager._device.mutex)
            )
            rig.assert_at_rest()
            assert torch.equal(model(x), reference(x)) and torch.is_autocast_cache_enabled()
            other(x)
        assert moment > 300
        rig.assert_all_comes_back()


def test_a_handler_may_raise_while_the_handlers_are_exchanged(handlers):
    def nested():
        with Uninterrupted(), Uninterrupted():
            pass

    for moment in itertools.count():
        if not raises_with_a_signal_at(moment, nested):
            break
        assert_all_is_switched_on()
    assert moment > 20


def test_every_signal_that_has_waited_is_handled_even_if_the_first_raises(handlers):
    seen = []
    signal.signal(signal.SIGUSR2, lambda number, frame: seen.append(number))
    with pytest.raises(TimeoutError), Uninterrupted():
        signal.raise_signal(signal.SIGUSR1), signal.raise_signal(signal.SIGUSR2)
        seen.append("the end")
    assert seen == ["the end", signal.SIGUSR2]


def test_a_signal_during_aimdos_own_collection_is_not_lost(handlers, host):
    class Cycle:
        def __del__(self):
            signal.raise_signal(signal.SIGUSR1)

    cycle = Cycle()
    cycle.itself = cycle
    with pytest.raises(TimeoutError):
        del cycle
        host._device.garbage.collect()


def test_a_handler_in_c_stays_in_place():
    child = run_child("""
        import faulthandler, signal, sys, aimdo
        signal.signal(signal.SIGUSR1, lambda *_: None)
        faulthandler.register(signal.SIGUSR1, sys.stdout, all_threads=False, chain=True)
        aimdo.init("cpu").stats()
        signal.raise_signal(signal.SIGUSR1)
    """)
    assert "most recent call first" in child.stdout


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_time_limit_that_strikes_at_random(device, allocator):
    child = run_child(
        """
        import gc, random, signal, sys, torch, aimdo
        from tests.support import *
        width = 128 if sys.argv[1] == "cpu" else WIDTH
        pager = aimdo.init(sys.argv[1], allocator=sys.argv[2], page_size=4 * width**2)
        torch.set_num_threads(1), torch.set_grad_enabled(False), random.seed(0)
        (model, reference), (other, _) = (offloaded(pager, Chain(4, width)) for _ in "12")
        x = torch.randn(width, device=pager.device)
        expected, armed = reference(x), []
        allow(pager, 6 * 4 * width**2)
        sys.unraisablehook = lambda _: armed.clear()  # Python drops what is raised in a finaliser

        def time_is_up(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, time_is_up), signal.signal(signal.SIGINT, signal.default_int_handler)
        for _ in range(600):
            try:
                armed.append(1), signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 3e-3))
                while armed:
                    model(x), other(x)
            except TimeoutError:
                pass
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and gc.isenabled()
            assert torch.equal(model(x), expected) and not (pager.check() or pager.stats().pinned_pages)
        """,
        device,
        allocator,
    )
    assert_clean(child)
