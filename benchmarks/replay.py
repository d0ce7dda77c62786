"""Measure the simulator's speed and memory on the traces that come with aimdo. It needs no GPU."""

import gc
import time
import tracemalloc

import result_files

import aimdo

CASES = [
    ("diffusion", "auto", "110%"),
    ("diffusion", "auto", "75%"),
    ("diffusion", "auto", "25%"),
    ("moe", "auto", "50%"),
    ("diffusion", "lru", "75%"),
]


def repeated(name, times):
    trace = aimdo.Trace.load(name)
    trace.events *= times
    return trace


def uses_per_second(trace, policy, budget):
    start = time.perf_counter()
    aimdo.simulate(trace, policy, budget, warm=False)
    return sum(event.kind == "use" for event in trace.events) / (time.perf_counter() - start)


def peak_mb(trace, policy, budget):
    tracemalloc.start()
    aimdo.simulate(trace, policy, budget, warm=False)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def measure(function, name, policy, budget, times):
    """Apply `function` to the trace repeated `times` times, and to one that is ten times as long."""
    short, long = (function(repeated(name, count), policy, budget) for count in (times, 10 * times))
    return {"trace": name, "policy": policy, "budget": budget, "short": short, "long": long}


if __name__ == "__main__":
    options = result_files.parser(__doc__).parse_args()
    gc.freeze()
    figures = {
        "uses_per_second": [measure(uses_per_second, *case, times=3) for case in CASES],
        "peak_mb": [measure(peak_mb, "diffusion", "auto", "50%", times=1)],
    }
    result_files.save(options.out, "replay", "replay.py", figures)
