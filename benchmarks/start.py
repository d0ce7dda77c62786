"""Measure what compression costs a short run on GPU 0. That takes many rounds, because first steps vary widely."""

import json
import os
import sys
from statistics import quantiles

os.environ["CUDA_CACHE_DISABLE"] = "1"  # otherwise the first round would build the kernels for the others

import result_files
import torch
from compression import SHARES, worst_totals
from from_compression import WORKLOADS, in_turns, run, to_offload
from hog import hog
from workloads import empty_caches, machine

ROWS = {f"{name}-{share:.0%}": (name, share) for name, shares in SHARES.items() for share in shares}
ROUNDS = 20
STEPS = dict.fromkeys(ROWS, 10) | {"llama-75%": 16}  # the last comes after the resident weights are compressed


def measure(key, leave_free):
    name, share = ROWS[key]
    make, work = WORKLOADS[name]
    to_offload(workload := make(), leave_free)
    empty_caches()
    leave_free(int(share * workload.nbytes) + work)
    runs = {None: [], False: []}
    for number in range(ROUNDS):
        for compress in in_turns(number):
            runs[compress].append(result := run(workload, compress, STEPS[key]))
            print(name, compress, json.dumps(result), file=sys.stderr, flush=True)
    leave_free(None)
    return runs.values()


def row_of(name, share, *runs):
    ours, without = ([run["steps_ms"] for run in each] for each in runs)
    firsts = [one[0] / other[0] for one, other in zip(ours, without, strict=True)]
    row = {"model": name, "share": share, "first_ratios": quantiles(firsts), **worst_totals(ours, without)}
    same = all(run["same"] for each in runs for run in each)
    return row | {"same": same, "steps_ms": ours, "uncompressed_steps_ms": without}


def main():
    parser = result_files.parser(__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help="others are kept")
    options, card = parser.parse_args(), machine()
    earlier = json.loads((result_files.FOLDER / "start.json").read_text("utf-8"))
    about = {"commit": earlier["versions"]["commit"], "gpu": earlier["machine"]["gpu"]}
    kept = {(row["model"], row["share"]): about | row for row in earlier["figures"]["rows"]}
    with torch.no_grad(), hog() as leave_free:
        for key in options.rows:
            kept[ROWS[key]] = row_of(*ROWS[key], *measure(key, leave_free))
            rows = [kept[each] for each in ROWS.values() if each in kept]
            failures = [f"{row['model']} gave another output" for row in rows if not row["same"]]
            result_files.save(options.out, "start", "start.py", {"rows": rows}, **card, failures=failures)
    print(*failures, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
