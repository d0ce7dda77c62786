"""A torch from the future, which has lost a private name."""

import json
import shutil

import pytest

from aimdo.backends.torch_version import NEWEST
from tests.support import run_child, run_python

RUN = """
    import copy, sys, torch, aimdo
    torch.__version__ = type(torch.__version__)(sys.argv[1])
    torch.set_grad_enabled(False)
    exec(sys.argv[2])
    plain, x = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 256)), torch.randn(2, 256)
    models = [aimdo.offload(copy.deepcopy(plain), device="cpu") for _ in range(2)]
    wrap = torch.compile if sys.argv[3:] else lambda model: model
    print(all(torch.equal(wrap(model)(x), plain(x)) for model in models))
"""
NEWER = f"{NEWEST[0]}.{NEWEST[1] + 1}.0.dev1+cpu"
WITHOUT_A_NAME = "del torch._C._swap_tensor_impl"


@pytest.mark.parametrize(("version", "warnings"), [("{}.{}.9".format(*NEWEST), 0), (NEWER, 1), ("10.0.0a0", 1)])
def test_a_newer_torch_runs_with_one_warning(version, warnings):
    child = run_child(RUN, version, "")
    assert child.stdout == "True\n" and child.stderr.count(f"torch {version} is newer") == warnings, child.stderr


@pytest.mark.parametrize(
    "name", ["_C._swap_tensor_impl", "_C._DisableFuncTorch", "autograd.forward_ad._current_level"]
)
def test_a_name_that_aimdo_needs_gives_the_cause(name):
    said = run_child(RUN, NEWER, f"del torch.{name}").stderr.splitlines()[-1]
    assert said.startswith(f"ImportError: torch {NEWER} is newer")
    assert name.rpartition(".")[2] in said and "Update aimdo" in said


def test_names_that_torch_is_dropping_are_not_needed():
    change = """if True:
        vars(torch.jit).pop("ScriptModule", None)
        vars(torch.compiler).pop("_is_exporting_flag", None)
        torch.compiler.is_exporting = lambda: False
    """
    child = run_child(RUN, NEWER, change)
    assert child.stdout == "True\n", child.stderr


def test_a_tested_torch_is_not_blamed():
    said = run_child(RUN, "2.13.0", WITHOUT_A_NAME).stderr
    assert "_swap_tensor_impl" in said and "newer" not in said


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler")
def test_without_the_compilers_private_names_graphs_are_only_slower():
    change = """if True:
        torch.compile(torch.nn.Linear(256, 256))(torch.ones(256))  # torch imports what it needs itself
        del torch._dynamo.guards.make_dupe_guard
        from torch._inductor.fx_passes import post_grad
        post_grad.pass_patterns = tuple(post_grad.pass_patterns)
    """
    child = run_child(RUN, NEWER, change, "compiled", TORCHINDUCTOR_FORCE_DISABLE_CACHES="1")
    assert child.stdout == "True\n", child.stderr
    assert child.stderr.count("check each weight in Python") == child.stderr.count("copy each weight") == 1


def test_the_doctor_warns(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import aimdo; aimdo.backends.torch_version.NEWEST = 2, 7")
    child = run_python("-m", "aimdo", "doctor", "--json", PYTHONPATH=f"{tmp_path}:.", CUDA_VISIBLE_DEVICES="")
    levels = {each["topic"]: each["level"] for each in json.loads(child.stdout)["findings"]}
    assert (levels["support"], levels["model"]) == ("warning", "ok")
