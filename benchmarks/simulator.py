"""Compare the simulator's predictions with runs on GPU 0, and measure what recording costs."""

import functools
import gc
import json
import os
from itertools import product
from pathlib import Path
from statistics import median

import result_files
import torch
import traces
from workloads import empty_caches, machine, timed

import aimdo

POLICIES = ("auto", "watermark", "lru")
SHARES, RECORDED_AT = (0.8, 0.5, 0.3), 0.65
WARM_UP = 6


def moe():
    return (*traces.moe()[:2], 48, "")


def fused_moe():
    return (*traces.moe(implementation="batched_mm")[:2], 48, "")


WORKLOADS = {each.__name__: each for each in (traces.diffusion, traces.llm, moe, fused_moe)}
ROUNDS = dict.fromkeys(WORKLOADS, 3) | {"fused_moe": 9}  # whose runs are short, and bound by the host


def steps(step, times):
    """The median time in milliseconds, and the mean bytes uploaded."""
    pager = aimdo.init()
    before = pager.stats().uploaded_bytes
    ms = median(timed(step)[0] for _ in range(times))
    return ms, (pager.stats().uploaded_bytes - before) / times


def measure(workload, folder):
    """Save a recording in each round. Return the cost of recording, and a row for each policy and budget."""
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

    def record(number):
        with start("auto", RECORDED_AT):
            if not number:
                with aimdo.record():  # the first recording of a process is slow
                    traces.run(step, 2)
            rewind()
            plain = steps(step, 8)[0]
            rewind()
            with aimdo.record() as trace:
                recorded = steps(step, times)[0]
        trace.save(folder / f"{workload.__name__}-{number}.jsonl.gz")
        return recorded / plain

    costs, rows = [], {}
    for number in range(ROUNDS[workload.__name__]):
        costs.append(record(number))
        for policy, share in product(POLICIES, SHARES):
            with start(policy, share) as pager:
                ms, uploaded = steps(step, times // 2 if policy == "lru" or is_mixture else times)
                row = {"workload": workload.__name__, "policy": policy, "share": share, "budget": pager.budget}
            row = rows.setdefault((policy, share), row | {"skip": times // 2 * is_mixture, "rounds": []})
            row["rounds"].append({"ms": round(ms, 2), "uploaded": uploaded})
            print(workload.__name__, policy, share, f"{ms:.1f} ms", flush=True)
    return median(costs), list(rows.values())


def predict(rows, folder):
    """Add to each round the prediction from its own recording, and to each row the error of the medians."""
    load = functools.cache(lambda name, number: aimdo.Trace.load(folder / f"{name}-{number}.jsonl.gz"))
    for row in rows:
        start = {"skip": row["skip"], "warm": not row["skip"]}  # a mixture's run has no other warm-up
        for number, each in enumerate(row["rounds"]):
            trace = load(row["workload"], number)
            result = aimdo.simulate(trace, row["policy"], row["budget"], compress=False, **start)
            each["simulated_ms"] = round(result.step_seconds * 1e3, 2)
            each["simulated_uploaded"] = result.uploaded_bytes / len(result.steps)
        middle = {key: median(each[key] for each in row["rounds"]) for key in row["rounds"][0]}
        row["measured_ms"], row["simulated_ms"] = middle["ms"], middle["simulated_ms"]
        row["time_error"] = middle["simulated_ms"] / middle["ms"] - 1
        row["byte_error"] = middle["simulated_uploaded"] / middle["uploaded"] - 1


def time_errors(rows):
    errors = [abs(row["time_error"]) for row in rows]
    of_one = max(abs(each["simulated_ms"] / each["ms"] - 1) for row in rows for each in row["rounds"])
    return {"median": median(errors), "worst": max(errors), "worst_of_one_round": of_one}


@torch.no_grad()
def run(names, folder, out):
    earlier = json.loads((result_files.FOLDER / "simulator.json").read_text("utf-8"))
    card, costs = machine(), earlier["figures"]["recording_cost"]
    runs = [{"commit": earlier["versions"]["commit"]} | row for row in earlier["figures"]["runs"]]
    runs = [row for row in runs if row["workload"] not in names]
    gc.freeze()  # or a collection walks through all of torch
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # cores differ by more than the errors
    for name in names:
        costs[name], rows = measure(WORKLOADS[name], folder)
        runs = sorted(runs + rows, key=lambda row: list(WORKLOADS).index(row["workload"]))
        figures = {"runs": runs, "recording_cost": costs}
        result_files.save(out, "simulator", "simulator.py TRACES", figures, **card)


def main():
    parser = result_files.parser(__doc__)
    parser.add_argument("traces", type=Path, help="a folder for the recordings")
    parser.add_argument("--only", choices=("run", "predict"), help="only the first needs a GPU")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="other rows are kept")
    options = parser.parse_args()
    if options.only != "predict":
        options.traces.mkdir(parents=True, exist_ok=True)
        run(options.workloads, options.traces, options.out)
    if options.only != "run":
        content = json.loads((path := options.out / "simulator.json").read_text("utf-8"))
        rows = content["figures"]["runs"]
        predict([row for row in rows if row["workload"] in options.workloads], options.traces)
        content["figures"]["time_error"] = time_errors(rows)
        content["versions"]["predicted by commit"] = result_files.installed_versions()["commit"]
        result_files.write(path, content)


if __name__ == "__main__":
    main()
