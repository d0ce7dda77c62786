"""Measure lossless compression on GPU 0, beside aimdo without it, its peers and the simulator."""

import compileall
import json
import os
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

import result_files
from processes import Contender
from run import in_turn, start_peers
from summaries import select

import aimdo

# The first share is run in a new process, which builds the kernels.
SHARES = {"flux": (0.5, 0.25, 0.75), "llama": (0.5, 0.75)}
PEERS = ("comfy-aimdo", "mmgp", "cache-dit", "flextensor")
PEER_SHARES = (0.5, 0.25)


def row_of(ours, results, folder):
    """Join the results for one model and share."""
    model, share, link, ms = ours["model"], ours["share"], ours["link"], ours["steps_ms"]
    (plain,) = select(results, "plain", contender="compressed", model=model)
    (without,) = select(results, "step", contender="uncompressed", model=model, share=share)
    traces = {each: aimdo.Trace.load(folder / f"{model}-{each}.jsonl.gz") for each in SHARES[model]}
    own = traces[share]
    smallest = sum(weight.compressed_bytes or weight.nbytes for weight in own.weights)
    row = {key: ours[key] for key in ours.keys() - {"measure", "contender"}} | {"plain_ms": plain["ms"]}
    for name, nbytes in ("raw_floor_ms", plain["nbytes"]), ("floor_ms", smallest):
        row[name] = max(plain["ms"], (nbytes - share * plain["nbytes"]) / link * 1e3)
    totals = list(zip(accumulate(ms), accumulate(without["steps_ms"]), strict=True))
    first = without["steps_ms"][0]
    row |= {
        "uncompressed_ms": without["ms"],
        "uncompressed_steps_ms": without["steps_ms"],
        "worst_total": max(one / other for one, other in totals),
        "worst_later_total": max((one - ms[0] + first) / other for one, other in totals),
        "steady_from": 1 + max(at for at, each in enumerate(ms, 1) if each >= 1.03 * ours["ms"]),
        "simulated_ms": {  # by the share of the recording
            f"{each:.0%}": aimdo.simulate(trace, budget=own.hardware.budget, link=int(link)).step_seconds * 1e3
            for each, trace in traces.items()
        },
    }
    steps = [
        each for each in select(results, "step", share=share) if each["contender"] in PEERS and model == "flux"
    ]
    best = {each["contender"]: each for each in sorted(steps, key=lambda each: -each["ms"])}
    return dict(sorted(row.items())) | {"peers": best}


def main():
    parser = result_files.parser(__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    parser.add_argument("--traces", type=Path, help="a folder in which to keep the recordings")
    options, results = parser.parse_args(), []
    # Otherwise the first process would compile aimdo's modules and its kernels for those after it.
    compileall.compile_dir(Path(aimdo.__file__).parent, quiet=1)
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.traces or Path(temporary)
        ours = [
            Contender("from_compression.py", name, model, folder, *shares)
            for model, shares in SHARES.items()
            for name in ("compressed", "uncompressed")
        ]
        for result in in_turn(ours + start_peers(options.peers, PEER_SHARES)):
            print(json.dumps(result), file=sys.stderr, flush=True)
            results.append(result)
        rows = [row_of(each, results, folder) for each in select(results, "step", contender="compressed")]
    failures = [f"{each['contender']} failed:\n{each['error']}" for each in select(results, "failure")]
    failures += [f"{each['contender']} gave another output" for each in results if not each.get("same", True)]
    card = {key: select(results, "plain")[0][key] for key in ("gpu", "link")}
    rows.sort(key=lambda row: (row["model"], -row["share"]))
    result_files.save(options.out, "compression", "compression.py", {"rows": rows}, **card, failures=failures)
    print(*failures, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
