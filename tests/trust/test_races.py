"""A thread converts, restores, closes or forks beside a call: the plain result, or an error with its cause."""

import copy
import os
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import aimdo
from aimdo.models.tensor import WeightTensor
from tests.support import ROOT, Chain, assert_clean, run_child

PACKAGE = str(ROOT / "aimdo")


def at_every_moment(make, first, second, stride=1):
    """Stop `first` at each of aimdo's calls in turn, and run `second` on another thread for as long as it can go.

    Yields what `make` gave, and the result or the error of each.
    """

    def outcome(action, subject):
        try:
            with torch.no_grad():
                return action(subject)
        except Exception as error:
            return error

    with ThreadPoolExecutor(1) as pool:
        for moment in range(0, 100_000, stride):
            subject, others, left = make(), [], [moment]

            def profile(frame, event, argument, subject=subject, others=others, left=left):
                if frame.f_code.co_filename.startswith(PACKAGE) and event in ("call", "c_return"):
                    left[0] -= 1
                    if left[0] == -1:
                        others.append(pool.submit(outcome, second, subject))
                        done = threading.Event()
                        others[0].add_done_callback(lambda _: done.set())
                        done.wait(0.01)  # after that, it is taken to wait for a lock

            sys.setprofile(profile)
            try:
                result = outcome(first, subject)
            finally:
                sys.setprofile(None)
            if not others:
                assert moment > 20
                return
            yield subject, result, others[0].result(60)


class Mixed(nn.Module):
    """Its weights are used by the fast path and by dispatch, and one bias is paged."""

    def __init__(self):
        super().__init__()
        self.inner, self.head = nn.Linear(64, 64), nn.Linear(1, 1 << 16)

    def forward(self, x):
        return self.head((self.inner(x) @ self.inner.weight.T)[:1])


CHANGES = {
    "to its own device": lambda model: model.to("cpu"),
    "double": nn.Module.double,
    "release": aimdo.release,
    "restore": aimdo.restore,
    "offload again": lambda model: aimdo.offload(model, device="cpu"),
    "assign data": lambda model: setattr(model.inner.weight, "data", model.inner.weight.clone()),
}
CAUSES = {"double": "type", "restore": "from before aimdo.restore()"}  # the first is plain torch's error too


@pytest.mark.parametrize("stopped", ["the call", "the change"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_beside_a_call(name, stopped):
    reference, x = Mixed().requires_grad_(False), torch.randn(64)
    expected, outcomes = reference(x), Counter()

    def make():
        return aimdo.offload(copy.deepcopy(reference), device="cpu")

    actions, order = [lambda model: model(x), CHANGES[name]], 1 if stopped == "the call" else -1
    for model, *results in at_every_moment(make, *actions[::order], stride=67):
        output, changed = results[::order]
        assert not isinstance(changed, Exception)
        if name in CAUSES and isinstance(output, RuntimeError):
            assert CAUSES[name] in str(output)
        else:
            assert isinstance(output, torch.Tensor) and torch.equal(output, expected), output
        outcomes[type(output)] += 1
        assert all((type(each.weight) is WeightTensor) == (name != "restore") for each in model.children())
        assert torch.equal(aimdo.restore(model).float()(x), expected)
    assert outcomes and aimdo.init("cpu").stats().pinned_pages == 0


@pytest.mark.parametrize("stopped", ["offload", "close"])
def test_close_beside_offload_happens_before_or_after_it(stopped):
    reference, x, order = Chain(2, 64), torch.randn(64), 1 if stopped == "offload" else -1
    actions = [lambda pair: aimdo.offload(pair[1], device="cpu"), lambda pair: pair[0].close()]

    def make():
        return aimdo.init("cpu"), copy.deepcopy(reference)

    for (pager, model), *results in at_every_moment(make, *actions[::order], stride=67 if order == 1 else 31):
        assert results[::order] == [model, None] and not pager.vbars and pager.stats().host_bytes == 0
        assert torch.equal(aimdo.offload(model, device="cpu")(x), reference(x))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("source", ["RAM", "file"])
def test_a_child_that_is_forked_beside_a_call_can_use_every_model(tmp_path, source):
    child = run_child(
        """
        import copy, gc, os, signal, sys, threading, aimdo, torch
        from tests.support import Chain, on_meta, saved
        torch.set_num_threads(1), torch.set_grad_enabled(False), sys.setswitchinterval(1e-4)
        reference, x, stop = Chain(8, 128), torch.randn(128), threading.Event()
        expected, path = reference(x), saved(reference, sys.argv[2])
        pager = aimdo.init("cpu", budget="384KiB", page_size="64KiB", host_budget="128KiB")
        served, idle = (
            aimdo.offload(copy.deepcopy(reference), device="cpu") if sys.argv[1] == "RAM"
            else aimdo.offload(on_meta(Chain, 8, 128), weights=path, device="cpu") for _ in "12"
        )
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def fork():
            for _ in range(12):
                if not os.fork():
                    signal.alarm(20)
                    right = all(torch.equal(model(x), expected) for model in (idle, served))
                    at_rest = not (pager.check() or pager.stats().pinned_pages or pager._device.budget.callers)
                    as_ever = gc.isenabled() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
                    os._exit(0 if right and at_rest and as_ever else 1)
                assert os.wait()[1] == 0
            stop.set()

        def serve():
            while not stop.is_set() and thread.is_alive():
                served(x, between=lambda _: served.layers[0].weight.data_ptr()), idle(x)

        for main, other in (fork, serve), (serve, fork):
            stop.clear()
            thread = threading.Thread(target=other, daemon=True)
            thread.start(), main(), thread.join()
        print("done")
        """,
        source,
        tmp_path / "model.safetensors",
        PYTHONWARNINGS="ignore",
    )
    child.stderr = "".join(line for line in child.stderr.splitlines() if "only speed is affected" not in line)
    assert_clean(child, "done")
