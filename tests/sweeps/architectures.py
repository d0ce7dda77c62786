"""Every architecture of transformers and diffusers that a small config can build, against its plain self.

    python -m tests.sweeps.architectures [names...] [--json FILE]

Each runs in a forked process with a limit on time and memory. The checks are in `architecture_checks.py`.
"""

import argparse
import gc
import importlib.metadata
import json
import logging
import multiprocessing
import os
import platform
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from unittest import mock

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a model on the hub

import diffusers
import psutil
import torch
import transformers

import aimdo
from tests.sweeps import small_diffusers, small_transformers
from tests.sweeps.architecture_checks import Skipped, Subject, Wrong

OUTCOMES = ("identical", "wrong", "crashed", "refused", "skipped")
REFUSALS = {  # a part of the message, and the reason
    "is missing the key": "the library computes a parameter instead of saving it, which `weights=` does not do",
    "must be rearranged": "`weights=` does not split weights, join them by columns or permute them",
}
SECONDS, MEMORY = 120, 4 << 30  # for one check
SMALLEST_PAGED = 256  # bytes, so that the matrices of a small model are paged


class Result(NamedTuple):
    name: str
    check: str
    outcome: str
    detail: str = ""

    @property
    def fails(self):
        return self.outcome in ("wrong", "crashed") or (self.outcome == "refused" and not self.listed)

    @property
    def listed(self):
        return next((part for part in REFUSALS if part in self.detail), None)


def attempt(action):
    """Its outcome, and what there is to say. A refusal is a ValueError or TypeError that aimdo itself raises."""
    try:
        action()
    except (Skipped, Wrong) as error:
        return type(error).__name__.lower(), str(error)
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        is_ours = Path(aimdo.__file__).parent in Path(last.filename).parents and last.line.startswith("raise ")
        outcome = "refused" if is_ours and isinstance(error, ValueError | TypeError) else "crashed"
        return outcome, f"{type(error).__name__}: {error} ({Path(last.filename).name}:{last.lineno})"
    return "identical", ""


def in_child(library, name, folder, pipe):
    with torch.no_grad(), mock.patch("aimdo.models.pageable._SMALL_MATRIX", SMALLEST_PAGED):
        try:
            subject = Subject(library, name, folder)
        except Skipped as error:
            return pipe.send(("skipped", str(error)))
        pipe.send(("built", ""))
        for check in Subject.CHECKS:
            pipe.send(attempt(getattr(subject, check)))


def receive(child, pipe):
    """The child's next message. If it dies, hangs or grows too large, that is a crash."""
    deadline = time.monotonic() + SECONDS
    try:
        while not pipe.poll(0.1):
            if time.monotonic() > deadline:
                return "died", f"it took over {SECONDS} s"
            if psutil.Process(child.pid).memory_info().rss > MEMORY:
                return "died", f"it took over {MEMORY >> 20} MiB"
        return pipe.recv()
    except (EOFError, psutil.NoSuchProcess):
        child.join()
        return "died", f"its process ended with status {child.exitcode}"


def examine(library, name):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, reader:
        child = context.Process(target=in_child, args=(library, name, folder, writer))
        child.start()
        writer.close()
        try:
            state, detail = receive(child, reader)
            for check in Subject.CHECKS:
                if state != "built":
                    yield Result(name, check, "skipped", detail)
                    continue
                outcome, said = receive(child, reader)
                if outcome == "died":
                    outcome, state, detail = "crashed", "died", f"{check} crashed before it"
                yield Result(name, check, outcome, " ".join(said.split()))
        finally:
            child.kill()
            child.join()


def results_of(module, name):
    return list(examine(sys.modules[module], name))


def prepare():
    """Make the libraries quiet, and do once what each child would otherwise import for itself."""
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    for library in transformers, diffusers:
        library.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        next(small_transformers.builders("llama"))().save_pretrained(folder)
        transformers.AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([[1]]), max_new_tokens=1)
    importlib.import_module("aimdo.loading.pretrained")
    gc.freeze()


def tally(results):
    counts = Counter((each.check, each.outcome) for each in results)
    ran = {each.name for each in results if each.outcome != "skipped"}
    refused = [each for each in results if each.outcome == "refused" and each.listed]
    packages = "torch", "transformers", "diffusers"
    return {
        "versions": {"python": platform.python_version(), "aimdo": aimdo.__version__}
        | {name: importlib.metadata.version(name) for name in packages},
        "architectures": len({each.name for each in results}),
        "checked": len(ran),
        "total": {outcome: sum(counts[check, outcome] for check in Subject.CHECKS) for outcome in OUTCOMES},
        "checks": {check: {outcome: counts[check, outcome] for outcome in OUTCOMES} for check in Subject.CHECKS},
        "refused": {
            reason: sorted({each.name for each in refused if each.listed == part})
            for part, reason in REFUSALS.items()
        },
        "failures": [list(each) for each in results if each.fails],
    }


def show(summary):
    print(f"{summary['checked']} of {summary['architectures']} architectures could be built and checked")
    print(" " * 14, *(f"{outcome:>9}" for outcome in OUTCOMES))
    for check, counts in (summary["checks"] | {"total": summary["total"]}).items():
        print(f"{check:14}", *(f"{count:9}" for count in counts.values()))
    for reason, names in summary["refused"].items():
        if names:
            print(f"refused, because {reason}: {', '.join(names)}")


def main(argv):
    parser = argparse.ArgumentParser("python -m tests.sweeps.architectures", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="model types of transformers, or model classes of diffusers")
    parser.add_argument("--sample", type=int, metavar="N", help="also N others, chosen by --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="how many at once")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the tally there")
    parser.add_argument("--verbose", action="store_true", help="print every result, and not only the failures")
    options = parser.parse_args(argv)
    libraries = {name: library for library in (small_transformers, small_diffusers) for name in library.names()}
    if unknown := [name for name in options.names if name not in libraries]:
        parser.error(f"there is no architecture {unknown[0]!r}")
    others = sorted(libraries.keys() - options.names)
    names = [*options.names, *random.Random(options.seed).sample(others, options.sample or 0)] or libraries

    prepare()
    results = []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for result in chain.from_iterable(pool.map(results_of, [libraries[n].__name__ for n in names], names)):
            results.append(result)
            if result.fails or options.verbose:
                print(f"{result.name} {result.check}: {result.outcome}. {result.detail[:400]}", flush=True)
    summary = tally(results)
    show(summary)
    if options.json:
        lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in summary.items())
        options.json.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return int(bool(summary["failures"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
