"""Measure quantized models on GPU 0 with half of their stored size fitting, beside the peers."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import result_files
from processes import Contender

PEERS = ("library", "comfy-aimdo")
# For each file, whose layers decode it under aimdo: the library's "own", or "plain" ones for which aimdo does.
CASES = {
    "FLUX-Q4_K": ["plain", "own"],
    "FLUX-Q8_0": ["plain"],
    "FLUX-nf4": ["own"],
    "Llama-fp8": ["plain"],
    "Llama-Q4_K": ["plain"],
    "Llama-Q8_0": ["plain"],
    "Llama-nf4": ["own"],
    "FLUX-fp8": ["plain"],
}


def measure(case, contenders, folder, saves):
    shape, kind = case.split("-")
    job, results = {"shape": shape, "kind": kind, "layers": CASES[case], "save": saves}, []
    for contender in contenders:
        results += (new := contender.ask(json.dumps(job)))
        print(case, *map(json.dumps, new), sep="\n", file=sys.stderr, flush=True)
        if results[0]["measure"] == "failure":
            break
        job |= {"resident": results[0], "nbytes": results[0]["nbytes"]}
    shutil.rmtree(folder / case, ignore_errors=True)
    return results


def summarize(case, results):
    """Return a row for each way in which aimdo ran the file, and what went wrong. A peer may fail to run it."""
    found = {(each["measure"], each["contender"], each.get("layers")): each for each in results}
    failures = [f"{case}: {x['error']}" for x in results if "error" in x and x["contender"] not in PEERS]
    rows, own = [], found.get(("resident", "plain", "own"))
    for layers in [each for each in CASES[case] if ("step", "aimdo", each) in found]:
        step, plain = found["step", "aimdo", layers], found.get(("resident", "aimdo", layers), own)
        floor = max(plain["ms"], own["nbytes"] / 2 / own["link"] * 1e3)
        row = {"case": case, "layers": layers, "stored_gb": own["nbytes"] / 1e9, "link_gbs": own["link"] / 1e9}
        row |= {"resident_ms": plain["ms"], "torch_ms": own["ms"], "floor_ms": floor, "ms": step["ms"]}
        row |= {"ratio": step["ms"] / floor, "streamed_gb": step["streamed"] / 1e9}
        for peer in PEERS:
            if result := found.get(("step", peer, "own")):
                row[peer] = result["ms"]
            elif result := found.get(("failure", peer, None)):
                row[f"{peer} error"] = result["error"].splitlines()[-1][:200]
        for stage in "load", "save":
            if result := found.get((stage, "aimdo", layers)):
                row |= {f"{stage}_gib": result["peak"] / 2**30, f"{stage}_s": result["ms"] / 1e3}
        rows.append(row)
        # The layers of "fp8" in plain torch have the arithmetic of ComfyUI's files, as aimdo does.
        if step["output"] != (own if case.endswith("fp8") else plain)["output"]:
            failures.append(f"{case}: aimdo gave another output than the resident model")
    return rows, failures


def main():
    parser = result_files.parser(__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), help="the other rows are kept")
    parser.add_argument("--save", nargs="*", choices=CASES, default=["FLUX-fp8"], help="the cases to save too")
    options, failures = parser.parse_args(), []
    earlier = json.loads((result_files.FOLDER / "quantized.json").read_text("utf-8"))
    setup = {"commit": earlier["versions"]["commit"], "gpu": earlier["machine"]["gpu"]}
    rows = [setup | row for row in earlier["figures"]["rows"] if row["case"] not in options.only]
    with tempfile.TemporaryDirectory() as folder:
        contenders = [Contender("from_quantized.py", name, folder) for name in ("plain", "aimdo", *options.peers)]
        for contender in contenders:
            failures += [each["error"] for each in contender.listen()]
        for case in options.only:
            results = measure(case, contenders, Path(folder), case in options.save)
            new_rows, new_failures = summarize(case, results)
            rows, failures = rows + new_rows, failures + new_failures
            rows.sort(key=lambda row: list(CASES).index(row["case"]))
            gpu = results[0].get("gpu") if results else None
            result_files.save(options.out, "quantized", "quantized.py", {"rows": rows}, gpu=gpu, failures=failures)
        for contender in contenders:
            contender.stop()
    print(*failures, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
