"""Ten times the size takes at most twelve times the work. Work is counted in lines of aimdo, and never timed."""

import sys

import pytest

from aimdo.backends.base import Memory
from aimdo.backends.host import HostBackend
from aimdo.streaming.weight import Weight
from benchmarks.growth import KINDS, OTHERS, POLICIES
from tests.conftest import close_pagers
from tests.support import ROOT


def lines_run(work):
    count, package = 0, str(ROOT / "aimdo")

    def on_line(frame, event, argument):
        nonlocal count
        count += 1
        return on_line

    def on_call(frame, event, argument):
        return on_line if frame.f_code.co_filename.startswith(package) or frame.f_code is same.__code__ else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def same(weight, other):
    return weight is other


CHOSEN = [
    *(f"Weights, {policy}" for policy in POLICIES),
    *(f"Pinned and protected regions, {policy}" for policy in ["lru", "s3fifo"]),
    *(f"Models, {policy}" for policy in ["auto", "random"]),
    "Weights on a page, lru",
    "Pages, spread",
    "Experts, auto",
    "Weights in a simulation, belady",
    "`.data` of the same size, alone",
    "`.data` of another size, each with a use",
    "`.data` of another size, each with a step",
    *(kind for kind in OTHERS if not kind.startswith("`.data`")),
]


@pytest.mark.parametrize("kind", CHOSEN)
def test_work_grows_no_faster_than_the_size(kind, monkeypatch):
    monkeypatch.setattr(Weight, "__eq__", same)  # so that a search in a list of uses counts too
    monkeypatch.setattr(HostBackend, "memory", lambda self: Memory(1 << 40, 1 << 40))
    counts = []
    for size in 20, 200:
        counts.append(lines_run(KINDS[kind](size)))
        close_pagers()
    assert 0 < counts[1] <= 12 * counts[0]
