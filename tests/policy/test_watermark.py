import json

import pytest

from tests.support import ROOT, MiB, allow, picture

SEQUENCES = [json.loads(line) for line in (ROOT / "tests/data/watermark_calls.jsonl").read_text().splitlines()]


class Replay:
    """One method for each kind of recorded call."""

    def __init__(self, pager, page_size):
        self.pager, self.page_size = pager, page_size
        self.vbars, self.regions, self.signatures, self.buffer = {}, {}, {}, None

    def create(self, vbar, regions):
        self.vbars[vbar] = self.pager.vbar(sum(regions) * MiB, vbar, self.page_size)
        self.regions[vbar] = [self.vbars[vbar].alloc(size * MiB) for size in regions]

    def fault(self, vbar, region):
        signature = self.regions[vbar][region].fault()
        if signature is None:
            return "refused"
        earlier, self.signatures[vbar, region] = self.signatures.get((vbar, region)), signature
        return "kept" if signature == earlier else "fresh"

    def unpin(self, vbar, region):
        self.regions[vbar][region].unpin()

    def prioritize(self, vbar):
        self.vbars[vbar].prioritize()

    def deprioritize(self, vbar):
        self.vbars[vbar].deprioritize()

    def set_watermark(self, vbar, mib):
        self.vbars[vbar].set_watermark(mib * MiB)

    def set_watermark_limit(self, vbar, mib):
        self.vbars[vbar].set_watermark_limit(mib * MiB)

    def reset_limits(self):
        self.pager.reset_watermark_limits()

    def free_memory(self, vbar, mib):
        return self.vbars[vbar].evict(mib * MiB) // MiB

    def grow(self, mib):
        self.buffer = self.buffer or self.pager.buffer("4GiB")
        self.buffer.get(mib * MiB)

    def drop_buffer(self):
        self.buffer = None


def test_every_recorded_call_is_here():
    assert sum(len(sequence["calls"]) for sequence in SEQUENCES) == 3333


@pytest.mark.parametrize("backend", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("sequence", SEQUENCES, ids=lambda sequence: f"seed {sequence['seed']}")
def test_watermark_reproduces_comfy_aimdo(request, backend, sequence):
    pager = request.getfixturevalue(backend)
    pager.policy = "watermark"
    allow(pager, sequence["budget_mib"] * MiB)
    replay = Replay(pager, sequence["page_mib"] * MiB)
    for number, call in enumerate(sequence["calls"]):
        arguments = {key: value for key, value in call.items() if key not in ("op", "result", "after")}
        result = getattr(replay, call["op"])(**arguments)
        after = {name: [vbar.watermark // vbar.page_size, picture(vbar)] for name, vbar in replay.vbars.items()}
        assert (result, after) == (call.get("result"), call["after"]), f"call {number}: {call['op']}"
        pager.check()
