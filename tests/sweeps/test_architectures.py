"""A seeded slice of the architecture sweep. It forks, so it runs in a process of its own."""

import json
import multiprocessing

import pytest

from tests.support import run_child, run_python

pytestmark = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="the sweep forks")


def test_a_slice_is_identical(tmp_path):
    file = tmp_path / "tally.json"
    names = "mixtral", "codegen", "WanTransformer3DModel"
    child = run_python("-m", "tests.sweeps.architectures", *names, "--sample", 6, "--json", file, timeout=280)
    assert child.returncode == 0, child.stdout + child.stderr
    tally = json.loads(file.read_text())
    assert tally["architectures"] == 9 and tally["total"]["wrong"] == tally["total"]["crashed"] == 0
    assert all(counts["identical"] >= 2 for counts in tally["checks"].values())


SABOTAGED = """
    import os, sys, threading
    import torch, aimdo
    from tests.sweeps import architectures as sweep

    offload, receive = aimdo.offload, sweep.receive

    def flipping_a_bit(model, **options):
        if "weights" in options:
            return offload(model, **options | {"prefix": 0})
        model.lm_head.weight.data.view(torch.int32)[:, 0] ^= 1 << 20
        return offload(model, **options)

    def loading_badly(kind, folder, dtype, **options):
        if dtype is torch.float16:
            raise KeyError("a defect")
        torch.rand(1)
        return kind.from_pretrained(folder)

    aimdo.offload, aimdo.from_pretrained = flipping_a_bit, loading_badly
    print(sweep.main(["gpt2", "--json", sys.argv[1]]))

    class Dying(sweep.Subject):
        def __init__(self, library, name, folder):
            self.forward = {"exits": lambda: os._exit(9), "hangs": threading.Event().wait}[name]

    def impatient(child, pipe):
        message = receive(child, pipe)
        sweep.SECONDS = 0 if name == "hangs" else 120
        return message

    sweep.Subject, sweep.receive = Dying, impatient
    for name in "exits", "hangs":
        first = list(sweep.examine(None, name))[0]
        print(first.outcome, first.detail)
"""


def test_the_sweep_can_fail(tmp_path):
    child = run_child(SABOTAGED, tmp_path / "tally.json", timeout=280)
    assert child.stdout.splitlines()[-3:] == [
        "1",
        "crashed its process ended with status 9",
        "crashed it took over 0 s",
    ], child.stdout + child.stderr
    failures = json.loads((tmp_path / "tally.json").read_text())["failures"]
    assert {check: outcome for _, check, outcome, _ in failures} == {
        **dict.fromkeys(["forward", "generate", "backward", "save", "load"], "wrong"),
        "load_half": "crashed",
        "weights": "refused",
    }
