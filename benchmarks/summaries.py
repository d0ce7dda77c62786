"""Reduce what the contenders of `run.py` report to the figures that it saves."""

import statistics

ALLOCATORS = ("native", "pluggable")
SHARES = {f"{share:.0%}": share for share in (0.9, 0.75, 0.65, 0.5, 0.25)}


def select(reports, measure, **wanted):
    return [each for each in reports if each["measure"] == measure and wanted.items() <= each.items()]


def upload_ms(plain, share):
    return share * plain["nbytes"] / plain["link"] * 1e3


def floor_ms(plain, share):
    return max(plain["ms"], upload_ms(plain, 1 - share))


def shares_of_full_size(plain):
    """As at every share, 1 GiB of the free memory is for the activations."""
    return {f"{free} GiB": ((free - 1) << 30) / plain["nbytes"] for free in (16, 12, 8)}


def steps(reports, plain, shares):
    """Each contender's best run at each share. comfy-aimdo with aimdo's layout counts as its own contender."""
    rows = []
    for fits, share in shares.items():
        floor, times = floor_ms(plain, share), {}
        for run in select(reports, "step", share=share):
            name = run["contender"] + (", spread" if run.get("layout") == "spread" else "")
            times.setdefault(name, []).append(run["ms"])
        rows.append({"contender": "floor", "fits": fits, "ms": floor})
        rows += [
            {"contender": name, "fits": fits, "ms": min(ms), "ratio": min(ms) / floor}
            for name, ms in times.items()
        ]
    return rows


def overheads(reports, name):
    """Quartiles of the paired turns, and the worst value of each other measure."""
    row = {"contender": name}
    for workload in "flux", "decoder":
        ours, plain = (select(reports, "turn", contender=each, workload=workload) for each in (name, "baseline"))
        ratios = [a["ms"] / b["ms"] for a, b in zip(ours, plain, strict=False)]
        if len(ratios) > 1:
            row[workload] = statistics.quantiles(ratios)
    for measure, key in ("hit", "hit_us"), ("step", "first_ms"), ("step", "second_ms"), ("host", "host_ratio"):
        if values := [each[key] for each in select(reports, measure, contender=name) if key in each]:
            row[key] = max(values)
    return row


def from_memory(reports, plain):
    return {
        "steps": steps(reports, plain, SHARES),
        "overheads": [overheads(reports, name) for name in (*ALLOCATORS, "comfy-aimdo", "control")],
    }


def full_size(reports, plain):
    return {"steps": steps(reports, plain, shares_of_full_size(plain))}


def from_files(reports, plain):
    def pair(measure, ours, reference, unit, **more):
        return {"measure": measure, "aimdo": ours, "reference": reference, "unit": unit, **more}

    loads = [
        {"way": run["way"], "fits": f"{run['share']:.0%}" if run["share"] else "All", "seconds": run["ms"] / 1e3}
        for run in select(reports, "first")
    ]
    rows = [
        pair("cached", run["ms"], floor_ms(plain, run["share"]), "ms", share=run["share"])
        for run in select(reports, "cached")
    ]
    for run in select(reports, "uncached"):
        best = max(each["rate"] for each in select(reports, "threads"))
        rows.append(pair("uncached", run["read"] / run["ms"] / 1e6, best / 1e9, "GB/s", share=run["share"]))
    for run in select(reports, "switch"):
        rows.append(pair("switch", run["ms"], upload_ms(plain, run["missing"]) + plain["ms"], "ms"))
    for run in select(reports, "four"):
        rows.append(pair("four", run["peak"] / 1e9, run["budget"] / 1e9, "GB"))
    return {"loads": loads, "steady": [row | {"ratio": row["aimdo"] / row["reference"]} for row in rows]}
