"""Simulate the default policy and the other built-in ones on the traces that come with aimdo. It needs no GPU."""

from concurrent.futures import ProcessPoolExecutor

import result_files

import aimdo

TRACES = ("diffusion", "llm", "moe", "pipeline")
BUDGETS = ("90%", "75%", "50%", "25%")
OTHERS = ("spread", "watermark", "lru", "mru", "lfu", "random", "s3fifo")


def measure(trace, budget, executor=None):
    rows = aimdo.compare(trace, ["auto", *OTHERS], budget, executor=executor).rows
    seconds = {row.policy: row.seconds for row in rows}
    ratio = seconds["auto"] / min(seconds[name] for name in OTHERS)
    return {"trace": trace, "budget": budget, "seconds": seconds, "ratio": ratio}


if __name__ == "__main__":
    options = result_files.parser(__doc__).parse_args()
    with ProcessPoolExecutor() as pool:
        rows = [measure(trace, budget, pool) for trace in TRACES for budget in BUDGETS]
    result_files.save(options.out, "policies", "policies.py", {"runs": rows})
