import csv
import io
import json
import math
import sys

import numpy
import pytest

import aimdo
from aimdo.lab.conformance import Script
from aimdo.lab.records import Hardware
from aimdo.policy import LRU, Random
from tests.lab.test_simulation import loop
from tests.support import PAGE


class Broken(LRU):
    def admit(self, view, region):
        raise KeyError("=oops")


def test_every_combination_is_run_and_is_what_simulate_gives():
    traces = {"long": loop(), "short": loop(layers=20)}
    comparison = aimdo.compare(
        traces, ["random", "lru"], "50%", link=["pcie3", "3GB"], seed=numpy.arange(2), speed=2
    )
    frame = comparison.to_frame()
    assert (
        len(frame) == 2 * 2 * (2 + 1) and frame[frame.policy == "lru"].seed.isna().all() and "speed" not in frame
    )
    row = frame.query("trace == 'short' and link == '3GB' and seed == 1").iloc[0]
    result = aimdo.simulate(traces["short"], Random(1), "50%", link="3GB", speed=2)
    assert (row.seconds, row.evictions, row.p99_seconds) == (
        result.seconds,
        result.evictions,
        result.percentile(99),
    )
    assert row.link_stall_seconds == result.stalls.link > 0
    figure = comparison.plot()
    assert [axes.get_title("left") for axes in figure.axes][:2] == ["long, link=pcie3", "long, link=3GB"]
    assert [text.get_text() for text in figure.legends[0].texts] == [
        "random, seed=0",
        "random, seed=1",
        "lru",
        "floor",
    ]


def test_a_cell_that_cannot_run_is_marked_and_the_rest_go_on():
    comparison = aimdo.compare(loop(), ["auto", Broken], ["1MiB", "50%"])
    small, _, good, broken = comparison.rows
    assert "too small" in small.error and "Broken.admit failed" in broken.error and math.isnan(broken.seconds)
    assert (
        good.seconds > 0
        and not good.error
        and "failed (2)" in str(comparison)
        and "(1) a budget" in str(comparison)
    )
    assert [row["seconds"] for row in json.loads(comparison.to_json())] == [None, None, good.seconds, None]
    assert [row["error"] for row in csv.DictReader(io.StringIO(comparison.to_csv()))][2:] == ["", broken.error]
    assert len(comparison.plot("misses").axes[0].lines) == 2


@pytest.mark.parametrize(
    ("policies", "options", "error", "message"),
    [
        ("auto", {"budgets": "1MiB"}, ValueError, "too small"),
        (Broken, {}, aimdo.PolicyError, "Broken.admit"),
        ("auto", {"link": ["pcie3", "usb"]}, ValueError, "unknown link 'usb'"),
        ("auto", {"link": []}, ValueError, "nothing to compare"),
        (Random(), {"seed": [1]}, TypeError, "'seed' is no option.*not an object"),
        ("random", {"seed": range(10**12)}, ValueError, "at most 100,000 runs"),
    ],
)
def test_what_is_raised(policies, options, error, message):
    with pytest.raises(error, match=message):
        aimdo.compare(loop(), policies, **options)


@pytest.mark.parametrize("progress", [True, False])
def test_progress_on_a_terminal(monkeypatch, progress):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    aimdo.compare(loop(), "auto", progress=progress)
    assert ("2/3" in screen.getvalue()) == progress


def test_the_figures_of_a_result():
    script = Script(Hardware("", PAGE * 1e3, 0, PAGE, map_us=100, unmap_us=10, miss_us=1, stream_us=0))
    small, large, other = script.model("model", [PAGE, 3 * PAGE, PAGE], by_hand=True)
    for weight in small, small, large, other:
        script.use(weight)
    script.trace.events = [event._replace(waits=True) for event in script.trace.events]
    result = aimdo.simulate(script.trace, "lru", 4 * PAGE)
    assert (result.hit_ratio, result.byte_hit_ratio, result.evictions) == (1 / 4, 1 / 6, 1)
    assert result.stalls == pytest.approx((5008.25e-6, 510.75e-6, 0, 3e-6, 0)) and "mapping 0.001" in str(result)


def test_the_wait_for_a_victims_last_user_is_a_cause():
    script = Script(Hardware(page_size=PAGE))
    script.steps(script.model("model", [PAGE] * 8), 3, device_us=5000)
    result = aimdo.simulate(script.trace, "mru", 4 * PAGE)
    assert result.stalls.waiting > result.stalls.link > 0
    seconds = sorted(step.seconds for step in result.steps)
    assert [result.percentile(percent) for percent in (0, 50, 100)] == seconds
