import re

from tests.support import run_python


def test_gpt2_in_half_its_size_writes_the_same_tokens():
    child = run_python("examples/gpt2.py", "--device", "cpu", "--tokens", "12", timeout=280)
    assert child.returncode == 0, child.stderr
    weights, budget, used = map(int, re.findall(r"(\d+) MiB", child.stdout))
    assert 0 < used <= budget == weights // 2
    assert "the same tokens as without aimdo: True" in child.stdout


def test_a_mixture_in_half_its_size_answers():
    child = run_python(
        "examples/chat.py", "What is the capital of France?", "--device", "cpu", "--tokens", "10", timeout=280
    )
    assert child.returncode == 0, child.stderr
    weights, budget, used = map(int, re.findall(r"(\d+) MiB", child.stdout))
    assert 0 < used <= budget == weights // 2 and "Paris" in child.stdout
