import csv
import io
import json

import pytest

import aimdo
from aimdo.cli import main
from tests.support import ROOT

ARGUMENTS = ["simulate", "diffusion", "--policy", "auto,watermark", "--budget", "75%", "--budget", "6 GB"]


def test_a_table_json_and_csv_hold_the_same_figures(capsys):
    outputs = []
    for more in [], ["--format", "JSON", "--jobs", "2"], ["--format", "csv"]:
        assert main([*ARGUMENTS, "--link", "pcie4", *more]) == 0
        outputs.append(capsys.readouterr().out)
    table, rows, cells = outputs[0].splitlines(), json.loads(outputs[1]), csv.DictReader(io.StringIO(outputs[2]))
    assert [{name: str(value) for name, value in row.items()} for row in rows] == list(cells)
    assert rows[3]["seconds"] == aimdo.simulate("diffusion", "watermark", "6GB", link="pcie4").seconds
    assert "floor" in table[0] and f"{rows[3]['seconds']:.3f}  {rows[3]['floor_seconds']:.3f}" in table[4]


def test_a_policy_in_a_file(capsys):
    assert main(["simulate", "llm", "--policy", str(ROOT / "examples" / "lookahead.py"), "--budget", "2g"]) == 0
    assert capsys.readouterr().out.splitlines()[1].startswith("Lookahead  2.0 GiB")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.jsonl"], "there is no file 'absent.jsonl'"),
        ([__file__], "line 1: this is cut off, or not JSON"),
        ([str(ROOT)], "Is a directory"),
        (["llm", "--budget", "1,5g"], "cannot read budget '1,5g'"),
        (["llm", "--policy", "json:JSONDecoder"], "is not a policy"),
        (["llm", "--jobs", "0"], "--jobs is from 1"),
    ],
)
def test_bad_input_is_one_line(capsys, arguments, message):
    assert main(["simulate", *arguments]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out
