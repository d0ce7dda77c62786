"""The cost of a fault with ten times the layers and pages, and of a tiny resident layer. It needs no GPU."""

import copy
import time
import timeit

import torch
from tables import table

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
    turns = [[timeit.timeit(lambda m=model: m(x), number=1) for model in models] for _ in range(50)]
    return [1e6 * min(times) / layers for times in zip(*turns, strict=True)]


if __name__ == "__main__":
    few, many = dict(costs(500)), dict(costs(5000))
    rows = ([name, f"{few[name]:.1f} us", f"{many[name]:.1f} us", f"{many[name] / few[name]:.2f}"] for name in few)
    table(["Fault", "500 layers", "5,000 layers", "Ratio"], *rows)
    print("A tiny resident layer: {:.1f} us, and {:.1f} us in plain torch".format(*tiny_layers()))
