"""How costs grow with ten times the size, and what a fault and a tiny resident layer cost. It needs no GPU.

python benchmarks/scaling.py [SIZE]
"""

import copy
import gc
import json
import platform
import sys
import time
import timeit
from pathlib import Path

import torch
from growth import BY_POLICY, KINDS, POLICIES
from tables import table

import aimdo

PAGE, PAGES_IN_A_LAYER = 1 << 16, 3
RESULTS = Path(__file__).parent / "results" / "scaling.json"


def microseconds(regions, before=lambda: None):
    """For each region, the best of several laps."""
    laps = []
    for _ in range(7):
        before()
        start = time.process_time()
        for region in regions:
            if region.fault():
                region.unpin()
        laps.append(time.process_time() - start)
    return 1e6 * min(laps) / len(regions)


def costs(layers):
    size = layers * PAGES_IN_A_LAYER * PAGE
    with aimdo.init("cpu", page_size=PAGE, policy="spread", budget=size + 8 * PAGE) as pager:
        ours, theirs = vbars = pager.vbar(size), pager.vbar(size)
        regions, rivals = ([vbar.alloc(size // layers) for _ in range(layers)] for vbar in vbars)
        yield "A hit", microseconds(regions * 10, ours.prioritize)
        yield "A miss, with room", microseconds(regions, lambda: (ours.evict(size), ours.prioritize()))
        displace = lambda: (theirs.prioritize(), microseconds(rivals), ours.prioritize())  # noqa: E731
        yield "A miss that evicts", microseconds(regions, displace)
        yield "A refusal", microseconds(regions, lambda: ours.set_watermark(0))


@torch.no_grad()
def tiny_layers(layers=1000):
    """Microseconds for each layer, offloaded and plain: the best of several turns."""
    plain = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(layers)))
    models, x = (aimdo.offload(copy.deepcopy(plain), device="cpu"), plain), torch.ones(1, 64)
    turns = [
        [timeit.timeit(lambda m=model: m(x), timer=time.process_time, number=1) for model in models]
        for _ in range(50)
    ]
    return [1e6 * min(times) / layers for times in zip(*turns, strict=True)]


@torch.no_grad()
def seconds(kind, size):
    """Of the processor. Python's collector is off, for its cost depends on all else in the process."""
    work = kind(size)
    gc.disable()
    start = time.process_time()
    work()
    took = time.process_time() - start
    gc.enable()
    aimdo.init("cpu").close()
    return took


def growth(kind, size):
    """The least of each size's times. Noise only adds time, so a ratio above 12 gets up to two more rounds."""
    small = large = float("inf")
    for _ in range(3):
        small, large = min(small, seconds(kind, size)), min(large, seconds(kind, 10 * size))
        if large <= 12 * small:
            break
    return {"seconds": [round(small, 4), round(large, 4)], "ratio": round(large / small, 1)}


def main(size=100):
    seconds(KINDS["`.data` of another size, each with a step"], 20)  # torch imports much at first
    gc.freeze()
    kinds = {name: growth(kind, size) for name, kind in KINDS.items()}
    ratios = ([name, *(str(kinds[f"{name}, {policy}"]["ratio"]) for policy in POLICIES)] for name in BY_POLICY)
    table(["Ten times the", *POLICIES], *ratios)
    others = {name: kinds[name] for name in kinds if name.rpartition(", ")[2] not in POLICIES}
    rows = (
        [name, *(f"{1e3 * s:.0f} ms" for s in each["seconds"]), str(each["ratio"])]
        for name, each in others.items()
    )
    table(["Work", f"{size:,}", f"{10 * size:,}", "Ratio"], *rows)

    few, many = dict(costs(500)), dict(costs(5000))
    rows = ([name, f"{few[name]:.1f} us", f"{many[name]:.1f} us", f"{many[name] / few[name]:.2f}"] for name in few)
    table(["Fault", "500 layers", "5,000 layers", "Ratio"], *rows)
    tiny = tiny_layers()
    print("A tiny resident layer: {:.1f} us, and {:.1f} us in plain torch".format(*tiny))

    results = {
        "python": platform.python_version(),
        "torch": torch.__version__,
        "sizes": [size, 10 * size],
        "kinds": kinds,
        "fault_us_at_500_and_5000_layers": {name: [round(few[name], 2), round(many[name], 2)] for name in few},
        "tiny_layer_us_offloaded_and_plain": [round(each, 2) for each in tiny],
    }
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
