"""Measure how costs grow with ten times the size, and what a fault costs. It needs no GPU."""

import copy
import gc
import time
import timeit

import result_files
import torch
from growth import KINDS, POLICIES

import aimdo

PAGE, PAGES_IN_A_LAYER = 1 << 16, 3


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
    """Processor time. Python's collector is off, because its cost depends on everything else in the process."""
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
    return {"ms": [1e3 * small, 1e3 * large], "ratio": large / small}


def main():
    parser = result_files.parser(__doc__)
    parser.add_argument("--size", type=int, default=100, help="the smaller of the two sizes")
    options = parser.parse_args()
    seconds(KINDS["`.data` of another size, each with a step"], 20)  # torch imports a lot at first
    gc.freeze()
    figures = {"sizes": [options.size, 10 * options.size], "by_policy": [], "other_work": []}
    for name, kind in KINDS.items():
        work, _, policy = name.rpartition(", ")
        if policy in POLICIES:
            figures["by_policy"].append({"work": work, "policy": policy, **growth(kind, options.size)})
        else:
            figures["other_work"].append({"work": name, **growth(kind, options.size)})
    few, many = dict(costs(500)), dict(costs(5000))
    figures["faults"] = [{"fault": name, "us": [few[name], many[name]]} for name in few]
    figures["tiny_layer_us"] = dict(zip(["offloaded", "plain"], tiny_layers(), strict=True))
    result_files.save(options.out, "scaling", "scaling.py", figures)


if __name__ == "__main__":
    main()
