"""Measure what compression costs a short run on GPU 0. That takes many rounds, because first steps vary widely."""

import json
import os
import sys
from statistics import quantiles

os.environ["CUDA_CACHE_DISABLE"] = "1"  # otherwise the first round would build the kernels for the others

import result_files
import torch
from compression import worst_totals
from from_compression import WORKLOADS, in_turns, run, to_offload
from hog import hog
from workloads import empty_caches, machine

ROUNDS, STEPS, SHARE = 20, 10, 0.5  # the last step comes after the resident weights have been compressed


def measure(name, leave_free):
    make, work = WORKLOADS[name]
    to_offload(workload := make(), leave_free)
    empty_caches()
    leave_free(int(SHARE * workload.nbytes) + work)
    runs = {None: [], False: []}
    for number in range(ROUNDS):
        for compress in in_turns(number):
            runs[compress].append(result := run(workload, compress, STEPS))
            print(name, compress, json.dumps(result), file=sys.stderr, flush=True)
    leave_free(None)
    return runs.values()


def row_of(name, *runs):
    ours, without = ([run["steps_ms"] for run in each] for each in runs)
    firsts = [one[0] / other[0] for one, other in zip(ours, without, strict=True)]
    row = {"model": name, "share": SHARE, "first_ratios": quantiles(firsts), **worst_totals(ours, without)}
    same = all(run["same"] for each in runs for run in each)
    return row | {"same": same, "steps_ms": ours, "uncompressed_steps_ms": without}


def main():
    options, rows = result_files.parser(__doc__).parse_args(), []
    card = machine()
    with torch.no_grad(), hog() as leave_free:
        for name in WORKLOADS:
            rows.append(row_of(name, *measure(name, leave_free)))
            failures = [f"{row['model']} gave another output" for row in rows if not row["same"]]
            result_files.save(options.out, "start", "start.py", {"rows": rows}, **card, failures=failures)
    print(*failures, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
