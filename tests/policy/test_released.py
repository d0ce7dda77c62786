"""A released trace still loads, and the named policies still decide on it as they did."""

import json
import zlib

import pytest

import aimdo
from tests.support import ROOT

DATA = ROOT / "tests" / "data"
RELEASED = json.loads((DATA / "released_decisions.json").read_bytes())


@pytest.mark.parametrize("policy", RELEASED)
@pytest.mark.parametrize("budget", ["30%", "60%"])
def test_a_named_policy_decides_as_it_did(policy, budget):
    result = aimdo.simulate(DATA / "released.jsonl.gz", policy, budget)
    decisions = [[d.kind, d.model, d.weight, d.offset, d.nbytes] for d in result.decisions if d.kind != "stall"]
    found = {"uploaded_bytes": result.uploaded_bytes, "crc32": zlib.crc32(json.dumps(decisions).encode())}
    assert found == RELEASED[policy][budget]
