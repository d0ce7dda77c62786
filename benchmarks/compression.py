"""Measure lossless compression on GPU 0, beside aimdo without it, its peers and the simulator."""

import json
import os
import sys
import tempfile
from itertools import accumulate
from operator import truediv
from pathlib import Path
from statistics import median

import result_files
from processes import Contender
from run import in_turn, start_peers
from summaries import select

import aimdo

SHARES = {"flux": (0.75, 0.5, 0.25), "llama": (0.75, 0.5)}
PEERS = ("comfy-aimdo", "mmgp", "cache-dit", "flextensor")
PEER_SHARES, RECORDED_AT = (0.5, 0.25), (0.75, 0.5)
STEADY = 8  # the last steps of a run, which come after every packed copy has been made


def medians(runs):
    """For each step, over the rounds."""
    return [median(each) for each in zip(*runs, strict=True)]


def worst_total(ours, without):
    """The largest ratio of the time so far, after any step. Each is the median of the rounds' own ratios."""
    pairs = zip(ours, without, strict=True)
    return max(medians(map(truediv, accumulate(one), accumulate(other)) for one, other in pairs))


def times_of(ours, without):
    """Compare the rounds with compression and without. Each is a list of the times of its steps."""
    ms, uncompressed_ms = (median(each for run in runs for each in run[-STEADY:]) for runs in (ours, without))
    same_start = [[other[0], *one[1:]] for one, other in zip(ours, without, strict=True)]
    return {
        "ms": ms,
        "uncompressed_ms": uncompressed_ms,
        "first_ms": medians(ours)[0],
        "uncompressed_first_ms": medians(without)[0],
        "worst_total": worst_total(ours, without),
        "worst_later_total": worst_total(same_start, without),
        "steady_from": next(at for at, each in enumerate(medians(ours), 1) if each < 1.03 * ms),
        "steps_ms": ours,
        "uncompressed_steps_ms": without,
    }


def row_of(model, share, results, folder):
    """Join the results for one model and share."""

    def traces(share):
        return map(aimdo.Trace.load, sorted(folder.glob(f"{model}-{share}-*.jsonl.gz")))

    (plain,) = select(results, "plain", model=model)
    link = median(each["link"] for each in select(results, "link", model=model, share=share))
    ours, without = (select(results, "run", model=model, share=share, compressed=each) for each in (True, False))
    own = next(traces(share))
    row = {"model": model, "share": share, "link": link, "streamed": median(run["streamed"] for run in ours)}
    row["plain_ms"], smallest = plain["ms"], sum(each.compressed_bytes or each.nbytes for each in own.weights)
    for name, nbytes in ("raw_floor_ms", plain["nbytes"]), ("floor_ms", smallest):
        row[name] = max(plain["ms"], (nbytes - share * plain["nbytes"]) / link * 1e3)
    row["simulated_ms"] = {  # by the share of the recording
        f"{each:.0%}": median(
            aimdo.simulate(trace, budget=own.hardware.budget, link=int(link)).step_seconds * 1e3
            for trace in traces(each)
        )
        for each in RECORDED_AT
    }
    steps = select(results, "step", share=share) if model == "flux" else []
    row["peers"] = {each["contender"]: each for each in sorted(steps, key=lambda each: -each["ms"])}
    return row | times_of(*([run["steps_ms"] for run in runs] for runs in (ours, without)))


def main():
    parser = result_files.parser(__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    parser.add_argument("--traces", type=Path, help="a folder in which to keep the recordings")
    options, results = parser.parse_args(), []
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # otherwise the first round would build the kernels for the others
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.traces or Path(temporary)
        ours = [Contender("from_compression.py", "aimdo", model, folder, *SHARES[model]) for model in SHARES]
        for result in in_turn(ours + start_peers(options.peers, PEER_SHARES)):
            print(json.dumps(result), file=sys.stderr, flush=True)
            results.append(result)
        rows = [
            row_of(model, share, results, folder)
            for model, shares in SHARES.items()
            for share in shares
            if select(results, "link", model=model, share=share)
        ]
    failures = [f"{each['contender']} failed:\n{each['error']}" for each in select(results, "failure")]
    failures += [f"{each['contender']} gave another output" for each in results if not each.get("same", True)]
    card = {key: select(results, "plain")[0][key] for key in ("gpu", "link")}
    result_files.save(options.out, "compression", "compression.py", {"rows": rows}, **card, failures=failures)
    print(*failures, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
