import io
import re
import sys

import pytest
import torch

from aimdo.cli import demo, main
from tests.support import run_python


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_second_model_displaces_part_of_the_first_which_then_comes_back(device):
    child = run_python("-m", "aimdo", "demo", *(["--device", "cpu"] if device == "cpu" else []))
    output = child.stdout
    assert (child.returncode, child.stderr) == (0, "") and f"Two models on {device}" in output
    rows = [tuple(map(int, row)) for row in re.findall(r"(\d+)%.*?(\d+)%.*same", output)]
    (alone, _), (displaced, small), (back, _) = rows[2::3]
    assert 0 < displaced < alone == back < 67 and small == 100
    assert "Every output is identical" in output


def test_a_wrong_output_fails_the_demo(capsys, monkeypatch):
    monkeypatch.setattr(demo.Small, "forward", lambda self, x: torch.rand_like(x))
    assert main(["demo", "--device", "cpu", "--budget", "128MiB"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_a_narrow_console_need_not_know_the_ellipsis(monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "cp437"))
    assert main(["demo", "--device", "cpu", "--budget", "128MiB"]) == 0
    assert b"?" in shown.getvalue() and b"Every output is identical" in shown.getvalue()


@pytest.mark.parametrize(
    "option", [["--budget", "1MiB"], ["--budget", "9t"], ["--policy", "x"], ["--device", "x"]]
)
def test_a_bad_option_gets_one_line(capsys, option):
    assert main(["demo", *option]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
