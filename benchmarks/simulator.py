"""Compare the simulator with GPU 0, and measure what recording costs and how quick a replay is."""

import gc
import os
import statistics
import time

import torch
import traces
from tables import table
from workloads import empty_caches, timed

import aimdo

POLICIES = ("auto", "watermark", "lru")
SHARES, RECORDED_AT = (0.8, 0.5, 0.3), 0.65
WARM_UP = 6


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


def measure(workload):
    """Yield a row for each policy and budget."""
    (model,), step, times, _ = workload()
    weights, others = traces.offload([model], step)

    def start(policy, share):
        """With a new pager, which knows nothing of the runs before it."""
        aimdo.init().close()
        empty_caches()
        aimdo.offload(model, policy=policy, budget=others + int(share * weights))
        traces.run(step, WARM_UP)
        return aimdo.init()

    with start("auto", RECORDED_AT):
        print(
            f"{workload.__name__}: a recorded step takes {cost_of_recording(step, times // 2):.3f} of a plain one"
        )
        with aimdo.record() as trace:
            traces.run(step, times)
    for policy in POLICIES:
        for share in SHARES:
            with start(policy, share) as pager:
                ms, uploaded = steps(step, times // 2 if policy == "lru" else times)
                held = [event.nbytes for event in trace.events if event.kind == "memory"][-1]
                cache = pager.stats().torch_bytes - held
                result, informed = (aimdo.simulate(trace, policy, pager.budget - less) for less in (0, cache))
                errors = [each.uploaded_bytes / len(each.steps) / uploaded - 1 for each in (result, informed)]
                yield workload.__name__, policy, share, ms, result.step_seconds * 1e3, cache, *errors


def accuracy():
    rows = [row for workload in (traces.diffusion, traces.llm) for row in measure(workload)]
    lines, errors = [], []
    for name, policy, share, ms, our_ms, cache, *in_bytes in rows:
        errors.append((our_ms / ms - 1, *in_bytes))
        figures = f"{ms:.1f} ms", f"{our_ms:.1f} ms", *(f"{error:+.1%}" for error in errors[-1])
        lines.append([name, policy, f"{share:.0%}", *figures, f"{cache / 2**20:+.0f} MiB"])
    print()
    kinds = "Error in time", "Error in bytes", "The same, told of torch's cache"
    table(["Workload", "Policy", "Fits", "Measured", "Simulated", *kinds, "That cache, over the trace's"], *lines)
    for what, column in zip(kinds, zip(*errors, strict=True), strict=True):
        print(f"{what}: median {statistics.median(map(abs, column)):.1%}, worst {max(map(abs, column)):.1%}")


def replay_speed():
    def rate(name, policy, budget, times):
        trace = aimdo.Trace.load(name)
        trace.events *= times
        start = time.perf_counter()
        aimdo.simulate(trace, policy, budget, warm=False)
        return f"{sum(event.kind == 'use' for event in trace.events) / (time.perf_counter() - start):,.0f}"

    cases = [("diffusion", "auto", "110%"), ("diffusion", "auto", "75%"), ("diffusion", "auto", "25%")]
    cases += [("moe", "auto", "50%"), ("diffusion", "lru", "75%")]
    rows = ([*case, rate(*case, 3), rate(*case, 30)] for case in cases)
    table(["Trace", "Policy", "Budget", "Uses a second", "With ten times the trace"], *rows)


if __name__ == "__main__":
    gc.freeze()  # or a collection walks through all of torch
    if torch.cuda.is_available():
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # cores differ by more than the errors
        with torch.no_grad():
            accuracy()
    replay_speed()
