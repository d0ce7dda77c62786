"""Measure aimdo beside its peers on GPU 0, and print the tables of docs/benchmarks.md."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ALLOCATORS = ("native", "pluggable")
PEERS = ("comfy-aimdo", "diffusers", "mmgp", "accelerate")
SHARES, PEER_SHARES = (0.9, 0.75, 0.5, 0.25), (0.75, 0.5)
ROUNDS = {"flux": 7, "decoder": 100}


class Contender:
    """All start at once, so that their imports overlap. Only one at a time is told to measure."""

    def __init__(self, name, *shares):
        self.name = name
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, str(Path(__file__).with_name("contenders.py")), name, *map(str, shares)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen(command, text=True, **pipes)

    def ask(self, line="go", until="READY"):
        """Send a line, and return the results up to a line that starts with `until`, or the end."""
        if self._process.poll() is None:
            print(line, file=self._process.stdin, flush=True)
        return self.listen(until)

    def listen(self, until="READY"):
        results = []
        for answer in self._process.stdout:
            if answer.startswith("RESULT"):
                results.append(json.loads(answer.removeprefix("RESULT")))
            if answer.startswith(until):
                return results
        if self._process.wait():
            self._errors.seek(0)
            results.append({"measure": "failure", "contender": self.name, "error": self._errors.read()[-1500:]})
        return results

    def stop(self):
        self._process.communicate()


def measure(peers):
    plain, others = Contender("plain"), []
    for name in peers:
        groups = [PEER_SHARES] if name == "comfy-aimdo" else [[share] for share in PEER_SHARES]
        others += [Contender(name, *shares) for shares in groups]
    staying = [*(Contender(name, *SHARES) for name in ALLOCATORS), Contender("baseline"), Contender("control")]
    for contender in plain, *staying, *others:
        contender.listen()
    for contender in plain, *staying:
        yield from contender.ask()
    for workload, rounds in ROUNDS.items():
        for lap in range(rounds + 1):
            for contender in staying:
                for result in contender.ask(workload, until="RESULT"):
                    if lap and result["measure"] == "turn":
                        yield result | {"workload": workload}
    for contender in staying:
        contender.stop()
    for contender in others:
        yield from contender.ask()


def table(*rows):
    for row in rows[0], ["---"] * len(rows[0]), *rows[1:]:
        print("|", " | ".join(row), "|")
    print()


def show(results):
    def find(measure, **wanted):
        return [each for each in results if each["measure"] == measure and wanted.items() <= each.items()]

    (machine,), (plain,) = find("machine"), find("plain")
    print(
        f"{machine['gpu']}, torch {machine['torch']}, link {machine['link'] / 1e9:.1f} GB/s, "
        f"weights {plain['nbytes'] / 1e9:.1f} GB, plain step {plain['ms']:.1f} ms\n"
    )
    floors = {share: max(plain["ms"], (1 - share) * plain["nbytes"] / machine["link"] * 1e3) for share in SHARES}

    def steps(**wanted):
        """The best run at each share."""
        for share in SHARES:
            best = min(find("step", share=share, **wanted), key=lambda run: run["ms"], default=None)
            wrong = "" if not best or best["same"] else ", output differs"
            yield f"{best['ms']:.0f} ms ({best['ms'] / floors[share]:.2f}{wrong})" if best else ""

    table(
        ["Share of the weights that fits", *(f"{share:.0%}" for share in SHARES)],
        ["floor", *(f"{floors[share]:.0f} ms" for share in SHARES)],
        *([f"aimdo, {name}", *steps(contender=name)] for name in ALLOCATORS),
        ["comfy-aimdo", *steps(contender="comfy-aimdo", layout="call order")],
        *([name, *steps(contender=name)] for name in PEERS[1:]),
        ["control: comfy-aimdo with aimdo's layout", *steps(contender="comfy-aimdo", layout="spread")],
    )

    def over_plain(name, workload):
        ours, theirs = (
            [t["ms"] for t in find("turn", contender=c, workload=workload)] for c in (name, "baseline")
        )
        if len(ours) < 2:
            return ""
        low, median, high = statistics.quantiles(a / b for a, b in zip(ours, theirs, strict=False))
        return f"{median:.3f} ({low:.2f} to {high:.2f})"

    def worst(measure, name, key, scale=1):
        values = [each[key] * scale for each in find(measure, contender=name) if key in each]
        return f"{max(values):.3g}" if values else ""

    names = [*ALLOCATORS, "comfy-aimdo", "control"]
    table(
        ["Measure", *(f"aimdo, {name}" for name in ALLOCATORS), "comfy-aimdo", "control: plain torch"],
        ["Step with everything resident, over plain torch", *(over_plain(name, "flux") for name in names)],
        ["The same for launch-bound decoding", *(over_plain(name, "decoder") for name in names)],
        ["fault + compare + unpin on a hit, us", *(worst("hit", name, "us") for name in names)],
        ["offload() and the first step, s", *(worst("step", name, "first_ms", 1e-3) for name in names)],
        ["The second step, s", *(worst("step", name, "second_ms", 1e-3) for name in names)],
        ["Peak host memory, over the weights' size", *(worst("host", name, "ratio") for name in names)],
    )
    for failure in find("failure"):
        print(f"{failure['contender']} failed:\n{failure['error']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    options = parser.parse_args()
    results = []
    for result in measure(options.peers):
        print(json.dumps(result), file=sys.stderr, flush=True)
        results.append(result)
    if not any(result["measure"] == "plain" for result in results):
        return f"the plain run failed, so there is nothing to compare with:\n{results[0].get('error')}"
    show(results)
    return int(any(result["measure"] == "failure" or not result.get("same", True) for result in results))


if __name__ == "__main__":
    sys.exit(main())
