"""Compare the simulator's predictions with runs on GPU 0, and measure what recording costs."""

import gc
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
WARM_UP = 6


def moe():
    return (*traces.moe()[:2], 48, "")


def fused_moe():
    return (*traces.moe(implementation="batched_mm")[:2], 48, "")


def steps(step, times):
    """The median time in milliseconds, and the mean bytes uploaded."""
    pager = aimdo.init()
    before = pager.stats().uploaded_bytes
    ms = statistics.median(timed(step)[0] for _ in range(times))
    return ms, (pager.stats().uploaded_bytes - before) / times


def cost_of_recording(step, times):
    ratios = []
    for _ in range(3):
        plain, _ = steps(step, times)
        with aimdo.record():
            ratios.append(steps(step, times)[0] / plain)
    return statistics.median(ratios)


def measure(workload, folder):
    """Return the cost of recording, and a row for each policy and budget."""
    (model,), step, times, _ = workload()
    weights, others = traces.offload([model], step)
    is_mixture = workload in (moe, fused_moe)
    settings = {"compress": False, "page_size": "4MiB" if is_mixture else "32MiB"}

    def start(policy, share):
        """With a new pager, which knows nothing of the runs before it."""
        aimdo.init().close()
        empty_caches()
        aimdo.offload(model, policy=policy, budget=others + int(share * weights), **settings)
        traces.run(step, times // 2 if is_mixture else WARM_UP)
        return aimdo.init()

    with start("auto", RECORDED_AT):
        cost = cost_of_recording(step, times // 2)
        with aimdo.record() as trace:
            traces.run(step, times)
    if folder:
        trace.save(folder / f"{workload.__name__}.jsonl.gz")
    rows, skip = [], times // 2 * is_mixture
    for policy in POLICIES:
        for share in SHARES:
            with start(policy, share) as pager:
                ms, uploaded = steps(step, times // 2 if policy == "lru" or is_mixture else times)
                held = next((event.nbytes for event in trace.events[::-1] if event.kind == "memory"), 0)
                cache = pager.stats().torch_bytes - held
                result, informed = (
                    aimdo.simulate(trace, policy, pager.budget - less, compress=False, skip=skip)
                    for less in (0, cache)
                )
                errors = [each.uploaded_bytes / len(each.steps) / uploaded - 1 for each in (result, informed)]
                row = {
                    "workload": workload.__name__,
                    "policy": policy,
                    "share": share,
                    "budget": pager.budget,
                    "measured_ms": ms,
                    "simulated_ms": result.step_seconds * 1e3,
                    "time_error": result.step_seconds * 1e3 / ms - 1,
                    "byte_error": errors[0],
                    "cache_mib": cache / 2**20,
                    "corrected_byte_error": errors[1],
                }
                print(row, flush=True)
                rows.append(row)
    return cost, rows


@torch.no_grad()
def main():
    parser = result_files.parser(__doc__)
    parser.add_argument("--traces", type=Path, help="a folder in which to keep the recordings")
    options, card = parser.parse_args(), machine()
    gc.freeze()  # or a collection walks through all of torch
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # cores differ by more than the errors
    costs, runs = {}, []
    for workload in traces.diffusion, traces.llm, moe, fused_moe:
        costs[workload.__name__], rows = measure(workload, options.traces)
        runs += rows
    errors = [abs(row["time_error"]) for row in runs]
    summary = {"median": statistics.median(errors), "worst": max(errors)}
    figures = {"runs": runs, "time_error": summary, "recording_cost": costs}
    result_files.save(options.out, "simulator", "simulator.py", figures, **card)


if __name__ == "__main__":
    main()
