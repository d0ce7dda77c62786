import re

import pytest
import torch

from aimdo.cli import demo, main
from tests.support import run_python


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_second_model_displaces_part_of_the_first_which_then_comes_back(capsys, request, device):
    if device == "cuda":
        request.getfixturevalue("cuda")
    assert main(["demo", "--device", device, *(["--budget", "128MiB"] if device == "cpu" else [])]) == 0
    output = capsys.readouterr().out
    rows = [tuple(map(int, row)) for row in re.findall(r"(\d+)%.*?(\d+)%.*same", output)]
    (alone, _), (displaced, small), (back, _) = rows[2::3]
    assert 0 < displaced < alone == back < 67 and small == 100
    assert "Every output is identical" in output


def test_a_wrong_output_fails_the_demo(capsys, monkeypatch):
    monkeypatch.setattr(demo.Small, "forward", lambda self, x: torch.rand_like(x))
    assert main(["demo", "--device", "cpu", "--budget", "128MiB"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    "option", [["--budget", "1MiB"], ["--budget", "9t"], ["--policy", "x"], ["--device", "x"]]
)
def test_a_bad_option_gets_one_line(capsys, option):
    assert main(["demo", *option]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_python_dash_m_is_the_same_command():
    assert run_python("-m", "aimdo", "--version").stdout.startswith("aimdo 0.")
