"""Measure language models through generate() on GPU 0, beside the same models without aimdo, and accelerate."""

import json
import sys
from pathlib import Path

import result_files
from processes import Contender

MODELS = ("mixture", "dense", "large")


def save(results, folder):
    rows = [each for each in results if each["measure"] == "row"]
    failures = [each["error"] for each in results if "error" in each]
    failures += [f"{row} has other logits than plain torch" for row in rows if not row["same"]]
    card = next(({key: each[key] for key in ("gpu", "link")} for each in results if "gpu" in each), {})
    result_files.save(folder, "language", "language.py ROUTING", {"rows": rows}, **card, failures=failures)
    return failures


def main():
    parser = result_files.parser(__doc__)
    parser.add_argument("routing", type=Path, help="a route trace of Qwen3-30B-A3B. See docs/benchmarks.md")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    options, results = parser.parse_args(), []
    contenders = [Contender("from_language.py", name, options.routing.resolve()) for name in options.only]
    for contender in contenders:  # they compile at the same time, and measure in turn
        results += contender.listen()
    for contender in contenders:
        results += (new := contender.ask())
        print(*map(json.dumps, new), sep="\n", file=sys.stderr, flush=True)
        failures = save(results, options.out)
    print(*failures, sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
