"""The tables of docs/benchmarks.md, from the contenders' results."""

import functools
import statistics

ALLOCATORS = ("native", "pluggable")
PEERS = ("comfy-aimdo", "diffusers", "mmgp", "accelerate")
SHARES = (0.9, 0.75, 0.65, 0.5, 0.25)


def select(results, measure, **wanted):
    return [each for each in results if each["measure"] == measure and wanted.items() <= each.items()]


def table(*rows):
    for row in rows[0], ["---"] * len(rows[0]), *rows[1:]:
        print("|", " | ".join(row), "|")
    print()


def describe(plain):
    print(
        f"{plain['gpu']}, torch {plain['torch']}, link {plain['link'] / 1e9:.1f} GB/s, "
        f"weights {plain['nbytes'] / 1e9:.1f} GB, plain step {plain['ms']:.1f} ms\n"
    )


def upload_ms(plain, share):
    return share * plain["nbytes"] / plain["link"] * 1e3


def floor(plain, share):
    return max(plain["ms"], upload_ms(plain, 1 - share))


def step_table(results, plain, heading, shares):
    """`shares` has the share of the weights that fits, by the title of its column."""
    floors = {share: floor(plain, share) for share in shares.values()}

    def steps(**wanted):
        """The best run at each share."""
        for share, least in floors.items():
            best = min(select(results, "step", share=share, **wanted), key=lambda run: run["ms"], default=None)
            wrong = "" if not best or best["same"] else ", output differs"
            yield f"{best['ms']:.0f} ms ({best['ms'] / least:.2f}{wrong})" if best else ""

    rows = [
        ["floor", *(f"{least:.0f} ms" for least in floors.values())],
        *([f"aimdo, {name}", *steps(contender=name)] for name in ALLOCATORS),
        ["comfy-aimdo", *steps(contender="comfy-aimdo", layout="call order")],
        *([name, *steps(contender=name)] for name in PEERS[1:]),
        ["control: comfy-aimdo with aimdo's layout", *steps(contender="comfy-aimdo", layout="spread")],
    ]
    table([heading, *shares], *(row for row in rows if any(row[1:])))


def shares_of_full_size(plain):
    """As at every share, 1 GiB of what is free is for the activations."""
    return {f"{free} GiB": ((free - 1) << 30) / plain["nbytes"] for free in (16, 12, 8)}


def full_size(results, plain):
    step_table(results, plain, "Free VRAM", shares_of_full_size(plain))


def from_memory(results, plain):
    find = functools.partial(select, results)
    step_table(results, plain, "Share of the weights that fits", {f"{share:.0%}": share for share in SHARES})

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


def from_files(results, plain):
    find = functools.partial(select, results)

    def first(name, share):
        return min((run["ms"] for run in find("first", way=f"with_{name}", share=share)), default=None)

    def firsts(name):
        for share in None, 0.5:
            ms, ours = first(name, share), first("aimdo", share)
            yield f"{ms / 1e3:.2f} s ({ms / ours:.1f})" if ms and ours else ""

    lines = [
        [name.replace("_", " "), *firsts(name)] for name in ("aimdo", "diffusers", "group_offload", "accelerate")
    ]
    table(["From the file to the first output", "All fits", "50% fits"], *lines)

    rows = [("Step, all streamed weights cached", run, floor(plain, run["share"])) for run in find("cached")]
    rows += [("Switch", run, upload_ms(plain, run["missing"]) + plain["ms"]) for run in find("switch")]
    lines = [
        [f"{name}, {run['share']:.0%} fits", f"{run['ms']:.0f} ms", f"{bound:.0f} ms", f"{run['ms'] / bound:.2f}"]
        for name, run, bound in rows
    ]
    for run in find("uncached"):
        rate, best = run["read"] / run["ms"] / 1e6, max(each["rate"] for each in find("threads")) / 1e9
        name = f"Reading with a `host_budget` of 1 GiB, {run['share']:.0%} fits"
        lines.append([name, f"{rate:.1f} GB/s", f"{best:.1f} GB/s", f"{rate / best:.2f}"])
    for run in find("four"):
        peak, budget = run["peak"] / 1e9, run["budget"] / 1e9
        lines.append(["Peak RAM with four models", f"{peak:.2f} GB", f"{budget:.2f} GB", f"{peak / budget:.2f}"])
    table(["Measure", "aimdo", "Yardstick", "Ratio"], *lines)
