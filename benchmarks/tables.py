"""Rewrite the tables in the README and the docs from benchmarks/results: `python benchmarks/tables.py`.

A table stands between the lines `<!-- table: NAME -->` and `<!-- end -->`. NAME is a function in this file.
"""

import json
import re
from pathlib import Path
from statistics import mean

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)
TABLES = {}

CONTENDERS = {
    "floor": "floor",
    "native": "aimdo, native",
    "pluggable": "aimdo, pluggable",
    "comfy-aimdo": "comfy-aimdo",
    "diffusers": "diffusers",
    "mmgp": "mmgp",
    "accelerate": "accelerate",
    "comfy-aimdo, spread": "control: comfy-aimdo with aimdo's layout",
    "control": "control: plain torch",
}
PEERS = {"flextensor": "FlexTensor", "comfy-aimdo": "comfy-aimdo", "cache-dit": "cache-dit", "mmgp": "mmgp"}
OUTCOMES = {name.title(): f"{{{name}:,}}" for name in ("identical", "wrong", "crashed", "refused", "skipped")}


def load(name):
    return json.loads((RESULTS / f"{name}.json").read_text("utf-8"))


def cell(template, row):
    """Fill in the template. A figure that was not measured leaves the cell empty."""
    try:
        return template.format(**row)
    except KeyError:
        return ""


def markdown(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def listing(rows, columns):
    """A line for each row. `columns` has a template for each heading."""
    return markdown(list(columns), [[cell(template, row) for template in columns.values()] for row in rows])


def grid(rows, corner, down, across, text, labels=None):
    """A line for each value of the field `down`, and a column for each value of the field `across`."""
    cells = {(row[down], row[across]): text(row) for row in rows}
    columns = list(dict.fromkeys(row[across] for row in rows))
    labels = labels or {row[down]: row[down] for row in rows}
    lines = [[label, *(cells.get((key, column), "") for column in columns)] for key, label in labels.items()]
    return markdown([corner, *columns], [line for line in lines if any(line[1:])])


def caption(name, root):
    """Say where a file's figures come from. `root` leads from the page to the repository's root."""
    content = load(name)
    machine = content["machine"]
    parts = [machine["gpu"] or machine["cpu"], machine["link"] and f"link {machine['link']}"]
    link = f"[{name}.json]({root}benchmarks/results/{name}.json)"
    return f"\n*{', '.join(filter(None, [link, *parts]))}.*\n"


def table(*names, root="../"):
    """Register a function that makes a table from the figures in the files `names`."""

    def register(make):
        def text():
            return make(*(load(name)["figures"] for name in names)) + "".join(caption(n, root) for n in names)

        TABLES[make.__name__] = text
        return make

    return register


def step_cell(row):
    return f"{row['ms']:.0f} ms" + cell(" ({ratio:.2f})", row)


def beside_peers(figures, labels, text):
    cells = []
    for row in figures["rows"]:
        times = {name: each["ms"] for name, each in row["peers"].items()}
        cells += [
            {"of": name, "fits": f"{row['share']:.0%}", "ms": ms, "ratio": ms / row["ms"]}
            for name, ms in (row | times).items()
            if times and name in labels
        ]
    return grid(cells, "Share of the weights that fits", "of", "fits", text, labels)


@table("compression", root="")
def headline(figures):
    labels = {
        "plain_ms": "plain torch, with room for all",
        "ms": "**aimdo**",
        "raw_floor_ms": "floor for plain bytes",
    }
    return beside_peers(figures, labels | PEERS, lambda row: f"{row['ms']:.0f} ms")


@table("compression")
def compression_peers(figures):
    return beside_peers(figures, {"ms": "aimdo", "uncompressed_ms": "aimdo, `compress=False`"} | PEERS, step_cell)


@table("compression")
def compression(figures):
    rows = [
        row
        | {"of_plain": row["ms"] / row["plain_ms"], "of_raw": row["ms"] / row["raw_floor_ms"]}
        | {"gb": row["streamed"] / 1e9, "rate": row["link"] / 1e9}
        for row in figures["rows"]
    ]
    columns = {"Model": "{model}", "Fits": "{share:.0%}", "Step": "{ms:.1f} ms"}
    columns |= {
        "Plain torch": "{plain_ms:.1f} ms ({of_plain:.2f})",
        "Raw floor": "{raw_floor_ms:.0f} ms ({of_raw:.2f})",
    }
    columns |= {"Compressed floor": "{floor_ms:.0f} ms", "`compress=False`": "{uncompressed_ms:.1f} ms"}
    return listing(rows, columns | {"Streamed": "{gb:.2f} GB at {rate:.0f} GB/s"})


@table("compression")
def compression_start(figures):
    rows = [
        row | {"error": {share: ms / row["ms"] - 1 for share, ms in row["simulated_ms"].items()}}
        for row in figures["rows"]
    ]
    columns = {"Model": "{model}", "Fits": "{share:.0%}", "First step": "{first_ms:,.0f} ms"}
    columns |= {"With `compress=False`": "{uncompressed_first_ms:,.0f} ms", "Worst total": "{worst_total:.3f}"}
    columns |= {"With equal first steps": "{worst_later_total:.3f}"}
    columns |= {"Steady from step": "{steady_from}"}
    columns |= {f"Simulator's error, from {share}": f"{{error[{share}]:+.1%}}" for share in ("75%", "50%")}
    firsts = [
        one[0] / other[0] - 1
        for row in rows
        for one, other in zip(row["steps_ms"], row["uncompressed_steps_ms"], strict=True)
    ]
    spread = f"by {mean(firsts):+.1%} on average, and by {min(firsts):+.1%} to {max(firsts):+.1%} in single rounds"
    return f"{listing(rows, columns)}\nOver all rows, the first steps differ {spread}.\n"


@table("ratios")
def ratios(figures):
    columns = {name: f"{{{name}:.3f}}" for name in ("bfloat16", "float16", "float32")}
    return listing(figures["rows"], {"Checkpoint": "{model}", "Stored as": "{stored}"} | columns)


@table("memory")
def steps(figures):
    return grid(figures["steps"], "Share of the weights that fits", "contender", "fits", step_cell, CONTENDERS)


@table("full")
def full_size(figures):
    return grid(figures["steps"], "Free VRAM", "contender", "fits", step_cell, CONTENDERS)


@table("timeline")
def timeline(figures):
    columns = {"Weights": "{weights}"}
    columns |= {name.title(): f"{{{name}_ms:.0f}} ms" for name in ("step", "host", "kernels", "uploads")}
    return listing(figures["steps"], columns | {"Uploaded": "{uploaded_gb:.2f} GB at {gb_per_second:.1f} GB/s"})


@table("memory")
def overheads(figures):
    measures = {
        "Resident FLUX step, relative to plain torch": "{flux[1]:.3f} ({flux[0]:.2f} to {flux[2]:.2f})",
        "Resident decoder, relative to plain torch": "{decoder[1]:.2f} ({decoder[0]:.2f} to {decoder[2]:.2f})",
        "A hit: fault, compare the signature, unpin": "{hit_us:.3g} us",
        "`offload()` and the first step": "{first_ms:,.0f} ms",
        "The second step, which changes the layout": "{second_ms:,.0f} ms",
        "Peak host memory, relative to the weights": "{host_ratio:.2f}",
    }
    rows = figures["overheads"]
    lines = [[label, *(cell(template, row) for row in rows)] for label, template in measures.items()]
    return markdown(["Measure", *(CONTENDERS[row["contender"]] for row in rows)], lines)


@table("scaling")
def scaling_by_policy(figures):
    return grid(figures["by_policy"], "Ten times the", "work", "policy", lambda row: f"{row['ratio']:.1f}")


@table("scaling")
def scaling(figures):
    small, large = figures["sizes"]
    columns = {"Work": "{work}", f"Size {small:,}": "{ms[0]:,.0f} ms", f"Size {large:,}": "{ms[1]:,.0f} ms"}
    return listing(figures["other_work"], columns | {"Ratio": "{ratio:.1f}"})


@table("scaling")
def faults(figures):
    columns = {"Fault": "{fault}", "500 layers": "{us[0]:.1f} us", "5,000 layers": "{us[1]:.1f} us"}
    layer = "A resident `Linear(64, 64)` takes {offloaded:.1f} us on the CPU, and {plain:.1f} us in plain torch."
    return f"{listing(figures['faults'], columns)}\n{layer.format(**figures['tiny_layer_us'])}\n"


@table("two_commits")
def two_commits(figures):
    def quartiles(side):
        return f"{{{side}[1]:.4g}} ({{{side}[0]:.4g}} to {{{side}[2]:.4g}})"

    rows = [row | {"ratio": row["this"][1] / row["other"][1]} for row in figures["quartiles"]]
    columns = {"Measure": "{measure}", "This code": quartiles("this"), figures["other"]: quartiles("other")}
    return listing(rows, columns | {"Ratio": "{ratio:.2f}"})


@table("quantized")
def quantized(figures):
    columns = {"Model": "{case}, {stored_gb:.1f} GB", "Layers": "{layers}", "Floor": "{floor_ms:.0f} ms"}
    columns |= {"aimdo": "{ms:.0f} ms ({ratio:.2f})", "The library": "{library:,.0f} ms"}
    columns |= {"comfy-aimdo": "{comfy-aimdo:.0f} ms", "Resident in torch": "{torch_ms:.0f} ms"}
    columns |= {"Streamed": "{streamed_gb:.1f} GB at {link_gbs:.0f} GB/s"}
    if any("commit" in row for row in figures["rows"]):
        columns["Setup, if not that below"] = "{gpu}, commit {commit}"
    return listing(sorted(figures["rows"], key=lambda row: row["case"]), columns)


@table("quantized")
def quantized_ram(figures):
    columns = {
        "Model": "{case}",
        "Layers": "{layers}",
        "To the first output": "{load_gib:.2f} GiB, {load_s:.1f} s",
    }
    rows = sorted(figures["rows"], key=lambda row: row["case"])
    return listing(rows, columns | {"Through a save": "{save_gib:.2f} GiB, {save_s:.0f} s"})


@table("language", root="")
def language_headline(figures):
    rows = [row | {"fits": f"{row['share']:.0%}"} for row in figures["rows"] if row["routing"] == "real"]
    rows.sort(key=lambda row: -row["share"])
    rows = [row | {"ratio": row["token_ms"] / row["plain_token_ms"]} for row in rows]
    labels = {"dynamic": "Dynamic cache", "static": "Static cache, in a CUDA graph"}
    return grid(rows, "Share that fits", "cache", "fits", "{token_ms:.1f} ms ({ratio:.2f})".format_map, labels)


@table("language")
def language(figures):
    columns = {"Model": "{model}", "Cache": "{cache}", "Routing": "{routing}", "Fits": "{share:.0%}"}
    for stage in "token", "prompt":
        columns[stage.title()] = f"{{{stage}_ms:.1f}} ms ({{{stage}_ratio:.2f}})"
        columns[f"{stage.title()}'s floor"] = f"{{{stage}_floor_ms:.1f}} ms"
    columns |= {"Uploaded for a token": "{uploaded_gb:.2f} GB", "Same logits": "{same}"}
    columns |= {"accelerate: token, prompt": "{accelerate_token_ms:,.0f}, {accelerate_prompt_ms:,.0f} ms"}
    order = ["mixture", "dense", "large"]
    rows = sorted(figures["rows"], key=lambda x: (order.index(x["model"]), x["cache"], x["routing"], -x["share"]))
    return listing([row | {"same": "yes" if row["same"] else "no"} for row in rows], columns)


@table("routing")
def routing(figures):
    columns = {"Routing": "{routing}", "Fits": "{share:.0%}", "Experts used": "{uses}"}
    return listing(
        figures["rows"], columns | {'`"auto"`': "{auto:.1f}", "LRU": "{lru:.1f}", "Ratio": "{ratio:.2f}"}
    )


@table("files")
def loads(figures):
    labels = {
        "with_aimdo": "`aimdo.from_pretrained`",
        "with_group_offload": "diffusers, group offload with streams and `low_cpu_mem_usage`",
        "with_diffusers": "diffusers, `from_pretrained(...).cuda()`",
        "with_accelerate": "accelerate, `load_checkpoint_and_dispatch`",
    }
    corner = "Share of the weights that fits"
    return grid(figures["loads"], corner, "way", "fits", lambda row: f"{row['seconds']:.2f} s", labels)


@table("files")
def steps_from_files(figures):
    labels = {
        "cached": ("A step at {share:.0%}, with the streamed weights cached", "the floor"),
        "uncached": ("Read rate at {share:.0%}, with a `host_budget` of 1 GiB", "threads that only read"),
        "switch": ("A step when two models alternate, and 1.25 of one fits", "the missing uploads plus a step"),
        "four": ("Peak RAM growth, with four models that total three times `host_budget`", "`host_budget`"),
    }
    rows = [
        row | {"label": labels[row["measure"]][0].format(**row), "against": labels[row["measure"]][1]}
        for row in figures["steady"]
    ]
    columns = {"Measure": "{label}", "aimdo": "{aimdo:.3g} {unit}"}
    return listing(rows, columns | {"Reference": "{against}: {reference:.3g} {unit}", "Ratio": "{ratio:.2f}"})


@table("comfyui")
def comfyui(figures):
    columns = {"Model": "{model}", "Measure": "{measure}", "aimdo": "{aimdo:,.0f} {unit}"}
    return listing(figures["medians"], columns | {"comfy-aimdo": "{peer:,.0f} {unit}", "Ratio": "{ratio:.2f}"})


@table("comfyui-graphs")
def comfyui_graphs(figures):
    columns = {"Model": "{model}", "Case": "{case}", "Under": "{contender}"}
    columns |= {"Resident": "{least_mib:,} to {most_mib:,} MiB", "Captures": "{captures}", "Replays": "{replays}"}
    rows = sorted(figures["runs"], key=lambda row: row["model"])
    return listing(rows, columns | {"Step": "{step_ms:.1f} ms", "Hidden states": "`{checksum}`"})


@table("simulator")
def simulator(figures):
    columns = {
        "Workload": "{workload}",
        "Policy": "{policy}",
        "Fits": "{share:.0%}",
        "Measured": "{measured_ms:.1f} ms",
        "Simulated": "{simulated_ms:.1f} ms",
        "Time error": "{time_error:+.1%}",
        "Byte error": "{byte_error:+.1%}",
    }
    errors = (
        "The time error has a median of {time_error[median]:.1%}, and is {time_error[worst]:.1%} at worst. "
        "In a single round it reaches {time_error[worst_of_one_round]:.1%}."
    )
    costs = ", ".join(f"{ratio:.2f} for `{name}`" for name, ratio in figures["recording_cost"].items())
    summary = f"{errors.format(**figures)} Recording multiplies a step's time by {costs}."
    return f"{listing(figures['runs'], columns)}\n{summary}\n"


@table("replay")
def replay(figures):
    columns = {"Trace": "{trace}", "Policy": "{policy}", "Budget": "{budget}", "Uses a second": "{short:,.0f}"}
    rates = listing(figures["uses_per_second"], columns | {"With ten times the trace": "{long:,.0f}"})
    peak = "Replaying `{trace}` at {budget} peaks at {short:.1f} MB, and at {long:.1f} MB for ten times the trace."
    return f"{rates}\n{peak.format(**figures['peak_mb'][0])}\n"


@table("policies")
def default_policy(figures):
    return grid(figures["runs"], "Trace", "trace", "budget", lambda row: f"{row['ratio']:.2f}")


@table("policies")
def above_the_floor(figures):
    def both(row):
        return ", ".join(f"{row['seconds'][name] / row['floor']:.2f}" for name in ("auto", "oracle"))

    return grid(figures["runs"], "Trace", "trace", "budget", both)


@table("estimates")
def estimates(figures):
    columns = {"Model": "{model}", "Against": "{against}", "Fits": "{fits}", "Step": "{ms:.1f} ms"}
    return listing(figures["rows"], columns | {"Estimated": "{estimated_ms:.1f} ms", "Error": "{error:+.0%}"})


@table("operators-cpu", "operators-cuda")
def operators(cpu, gpu):
    rows = [{"device": device, **each, **each["checks"]} for device, each in [("CPU", cpu), ("GPU", gpu)]]
    return listing(rows, {"Device": "{device}", "Samples": "{samples}", "Operators": "{names}", **OUTCOMES})


@table("architectures")
def architectures(figures):
    labels = {
        "forward": "The forward pass",
        "generate": "`generate`",
        "backward": "Gradients",
        "save": "`save_pretrained`, loaded by the library",
        "load": "`from_pretrained` in float32: every parameter and buffer",
        "load_half": "The same in float16",
        "weights": "`offload(weights=...)` in bfloat16",
    }
    rows = [counts | {"check": labels.get(check, check)} for check, counts in figures["checks"].items()]
    built = "Of {architectures} architectures, {checked} could be built.".format(**figures)
    return f"{built}\n\n{listing(rows, {'Check': '{check}', **OUTCOMES})}"


@table()
def setups():
    lines = []
    for path in sorted(RESULTS.glob("*.json")):
        content = load(path.stem)
        known = content["versions"] | {"driver": content["machine"]["driver"]}
        versions = ", ".join(f"{name} {version}" for name, version in known.items() if version)
        lines.append([path.name, f"`{content['command']}`", content["source"], versions])
    return markdown(["File", "Command", "Source", "Versions"], lines)


def updated(text):
    return MARKED.sub(lambda match: match[1] + TABLES[match[2]]() + match[3], text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(updated(page.read_text("utf-8")), "utf-8", newline="\n")
