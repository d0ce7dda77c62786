"""Compare the simulator's predictions with runs on GPU 0, and measure what recording costs."""

import dataclasses
import functools
import gc
import json
import os
import statistics
from pathlib import Path

import result_files
import torch
import traces
from workloads import empty_caches, machine, timed

import aimdo

POLICIES = ("auto", "watermark", "lru")
SHARES, RECORDED_AT = (0.8, 0.5, 0.3), 0.65
WARM_UP, MiB = 6, 1 << 20


def moe():
    return (*traces.moe()[:2], 48, "")


def fused_moe():
    return (*traces.moe(implementation="batched_mm")[:2], 48, "")


@functools.cache
def small_network():
    layers = (layer for _ in range(40) for layer in (torch.nn.Linear(64, 64), torch.nn.SiLU()))
    return functools.partial(torch.nn.Sequential(*layers).cuda(), torch.ones(1, 64, device="cuda"))


def steps(step, times):
    """The median time in milliseconds, the mean bytes uploaded, and the host's pace meanwhile.

    The pace is the time of a small network without aimdo. On a shared host it changes from second to second.
    """
    pager, ms, paces = aimdo.init(), [], []
    before = pager.stats().uploaded_bytes
    for number in range(times):
        ms.append(timed(step)[0])
        if number % 4 == 3:  # seldom, for the copies ahead gain by the pause
            paces.append(statistics.median(timed(small_network())[0] for _ in range(3)))
    return statistics.median(ms), (pager.stats().uploaded_bytes - before) / times, statistics.median(paces)


def at_pace(trace, ratio):
    """The trace of a host that takes `ratio` times as long."""
    events = [event._replace(host_us=event.host_us * ratio) for event in trace.events]
    costs = {name: each * ratio for name, each in trace.hardware._asdict().items() if name.endswith("_us")}
    return dataclasses.replace(trace, events=events, hardware=trace.hardware._replace(**costs))


def measure(workload, folder):
    """Save a recording. Return the cost of recording, and a row for each policy and budget."""
    (model,), step, times, _ = workload()
    weights, others = traces.offload([model], step)
    is_mixture = workload in (moe, fused_moe)
    settings = {"compress": False, "page_size": "4MiB" if is_mixture else "32MiB"}

    def rewind():
        """A mixture's recording and its runs get the same routing. Other draws can miss a sixth more."""
        if is_mixture:
            step.__self__.steps = 0

    def start(policy, share):
        """With a new pager, which knows nothing of the runs before it."""
        aimdo.init().close()
        empty_caches()
        aimdo.offload(model, policy=policy, budget=others + int(share * weights), **settings)
        rewind()
        traces.run(step, times // 2 if is_mixture else WARM_UP)
        return aimdo.init()

    with start("auto", RECORDED_AT):
        with aimdo.record():  # the first recording of a process is slow
            traces.run(step, 2)
        plain, _, recorded_pace = steps(step, 8)
        rewind()
        with aimdo.record() as trace:
            cost = statistics.median(timed(step)[0] for _ in range(times)) / plain
    trace.save(folder / f"{workload.__name__}.jsonl.gz")
    rows, held = [], next((event.nbytes for event in trace.events[::-1] if event.kind == "memory"), 0)
    for policy in POLICIES:
        for share in SHARES:
            with start(policy, share) as pager:
                ms, uploaded, pace = steps(step, times // 2 if policy == "lru" or is_mixture else times)
                row = {"workload": workload.__name__, "policy": policy, "share": share, "budget": pager.budget}
                row |= {"skip": times // 2 * is_mixture, "cache_mib": (pager.stats().torch_bytes - held) / MiB}
            rows.append(row | {"measured_ms": ms, "uploaded": uploaded, "pace": pace / recorded_pace})
            print(json.dumps(rows[-1]), flush=True)
    return cost, rows


def predict(rows, folder):
    """Add the simulator's predictions to each row. Return the median and the worst of their errors."""
    load = functools.cache(lambda name: aimdo.Trace.load(folder / f"{name}.jsonl.gz"))
    for row in rows:
        trace, cache = load(row["workload"]), int(row["cache_mib"] * MiB)
        for prefix, each, less in ("", trace, 0), ("corrected_", at_pace(trace, row["pace"]), cache):
            start = {"skip": row["skip"], "warm": not row["skip"]}  # a mixture's run has no other warm-up
            result = aimdo.simulate(each, row["policy"], row["budget"] - less, compress=False, **start)
            row[f"{prefix}simulated_ms"] = result.step_seconds * 1e3
            row[f"{prefix}time_error"] = result.step_seconds * 1e3 / row["measured_ms"] - 1
            row[f"{prefix}byte_error"] = result.uploaded_bytes / len(result.steps) / row["uploaded"] - 1
    errors = {name: [abs(row[name]) for row in rows] for name in ("time_error", "corrected_time_error")}
    return {name: {"median": statistics.median(each), "worst": max(each)} for name, each in errors.items()}


@torch.no_grad()
def run(folder, out):
    card, costs, runs = machine(), {}, []
    small_network()()
    gc.freeze()  # or a collection walks through all of torch
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # cores differ by more than the errors
    for workload in traces.diffusion, traces.llm, moe, fused_moe:
        costs[workload.__name__], rows = measure(workload, folder)
        runs += rows
        figures = {"runs": runs, "recording_cost": costs}
        result_files.save(out, "simulator", "simulator.py TRACES", figures, **card)


def main():
    parser = result_files.parser(__doc__)
    parser.add_argument("traces", type=Path, help="a folder for the recordings")
    parser.add_argument("--only", choices=("run", "predict"), help="only the first needs a GPU")
    options = parser.parse_args()
    if options.only != "predict":
        options.traces.mkdir(parents=True, exist_ok=True)
        run(options.traces, options.out)
    if options.only != "run":
        content = json.loads((path := options.out / "simulator.json").read_text("utf-8"))
        content["figures"] |= predict(content["figures"]["runs"], options.traces)
        content["versions"]["predicted by commit"] = result_files.installed_versions()["commit"]
        result_files.write(path, content)


if __name__ == "__main__":
    main()
