"""The whole command. On the stand-in, a `sitecustomize` makes its child process see AMD cards."""

import json
import sys
import time

import pytest

from aimdo import doctor
from aimdo.cli import main
from tests.support import run_python

PRETEND = """
import sys
import time
if "aimdo.doctor" in " ".join(sys.orig_argv):
    from pathlib import Path
    from aimdo.backends import probe
    from aimdo.backends.platforms import sysfs
    from tests.backends.hip import standin
    standin.pretend()
    probe.SECONDS_TO_MAP, sysfs.TOPOLOGY = 0.5, Path(__file__).parent
"""


@pytest.fixture
def examine(capsys, monkeypatch):
    def examine(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        status, report = main(["doctor", "--json"]), json.loads(capsys.readouterr().out)
        findings = report["findings"]
        assert status == (not report["ok"]) == any(each["level"] == "problem" for each in findings)
        assert report["complete"] == all(each["topic"] != "time" for each in findings)
        assert all(each["remedy"] for each in findings if each["level"] != "ok")
        return {(each["device"], each["topic"]): (each["level"], each["detail"]) for each in findings}

    monkeypatch.setattr(doctor, "SECONDS", 100)
    return examine


@pytest.fixture
def on_amd(rocm, examine, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(PRETEND)
    monkeypatch.setenv("PYTHONPATH", ":".join([str(tmp_path), *sys.path]))
    return examine


def not_ok(findings):
    return {key: level for key, (level, detail) in findings.items() if level != "ok" and key[1] != "copies"}


def test_without_a_gpu_all_is_well():
    child = run_python("-m", "aimdo", "doctor", CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="", COLUMNS="200")
    assert (child.returncode, child.stderr) == (0, "") and child.stdout.endswith("No problem was found.\n")
    assert "torch sees no GPU" in child.stdout and "gave the right results" in child.stdout


@pytest.mark.gpu
def test_on_the_gpu_all_is_well(examine):
    findings = examine()
    assert not not_ok(findings) and "evicted weights" in findings["cuda:0", "allocator"][1]
    assert findings["cuda:0", "model"][0] == "ok" and "NVRTC builds" in findings["cuda:0", "kernels"][1]


def test_two_sound_cards(on_amd, rocm):
    findings = on_amd()
    assert not not_ok(findings)
    for device in "cuda:0", "cuda:1":
        topics = {topic for where, topic in findings if where == device}
        assert topics == {
            "card",
            "driver",
            "architecture",
            "workaround",
            "mapping",
            "copies",
            "allocator",
            "kernels",
            "model",
        }
        assert f"HIP 7.14.0: {rocm.path}" in findings[device, "driver"][1]


def test_a_card_that_torch_has_no_kernels_for_is_not_given_any(on_amd):
    findings = on_amd(STANDIN="gfx=0x1010")
    assert findings["cuda:0", "architecture"][0] == "problem" and ("cuda:0", "model") not in findings


def test_a_card_that_poses_as_another_generation(on_amd, tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "properties").write_text("gfx_target_version 100100\nlocation_id 2560\n")
    level, detail = on_amd(STANDIN="gfx=0x1030", HSA_OVERRIDE_GFX_VERSION="10.3.0")["cuda:0", "override"]
    assert level == "problem" and "makes a gfx1010 pose as a gfx1030" in detail


@pytest.mark.parametrize(("defect", "level"), [("hang=1", "problem"), ("no_virtual_memory=1", "warning")])
def test_without_working_virtual_memory_the_rest_is_still_checked(on_amd, defect, level):
    findings = on_amd(STANDIN=defect)
    assert not_ok(findings) == {("cuda:0", "mapping"): level, ("cuda:1", "mapping"): level}
    assert findings["cuda:1", "model"][0] == "ok"


def test_a_driver_that_hangs_is_named_at_the_deadline(on_amd, monkeypatch):
    def next_message(child, deadline, real=doctor.Child.next):
        """Bring the deadline forward once the driver is starting, however long the steps before have taken."""
        is_starting = "starting the driver on" in str(messages[-1:])
        messages.append(real(child, time.monotonic() + 1 if is_starting else deadline))
        return messages[-1]

    messages = []
    monkeypatch.setattr(doctor.Child, "next", next_message)
    monkeypatch.setattr(doctor, "SECONDS_TO_HANG", 1)
    level, detail = on_amd(STANDIN="hang_at_start=1")["", "hang"]
    assert level == "problem" and "starting the driver on cuda:0 did not end" in detail


@pytest.mark.parametrize(
    ("code", "topic", "level", "detail"),
    [
        ("raise OSError('no libcudnn')", "torch", "problem", "no libcudnn"),
        ("import os; print('last words', flush=True); os._exit(9)", "crash", "problem", "status 9: last words"),
        ("import time; time.sleep(100)", "time", "warning", "ran out while importing torch"),
    ],
)
def test_a_torch_that_does_not_import(examine, tmp_path, monkeypatch, code, topic, level, detail):
    (tmp_path / "torch.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(doctor, "SECONDS", 2 if topic == "time" else 100)
    found = examine()["", topic]
    assert found[0] == level and detail in found[1]
