"""Work whose cost must grow no faster than its size. `scaling.py` times it, and a test counts its lines.

Each kind takes a size, prepares, and returns the work. It runs on the pager of "cpu", which the caller closes.
"""

import copy
import json
import random
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import nn

import aimdo

POLICIES = ["lru", "mru", "lfu", "random", "s3fifo", "watermark", "spread", "auto"]
LAYER = 16 << 10
X = torch.ones(1, 64)


def layers(count):
    return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(count)))


def offload(model, nbytes, policy="auto", page_size=LAYER):
    """With room for half of `nbytes`."""
    return aimdo.offload(model, device="cpu", budget=nbytes // 2, page_size=page_size, policy=policy)


def warm(count, policy="auto", page_size=LAYER):
    model = offload(layers(count), count * LAYER, policy, page_size)
    model(X), model(X)
    return model


def touch(regions):
    for region in regions:
        if region.fault():
            region.unpin()


# For each policy


def weights(count, policy):
    return partial(warm(count, policy), X)


def weights_on_a_page(count, policy):
    return partial(warm(count, policy, page_size=count // 20 * LAYER), X)


def pages(count, policy):
    """Of two VBARs that displace each other, with eight regions each."""
    pager = aimdo.init("cpu", budget=8 * count * LAYER, page_size=LAYER, policy=policy)
    vbars = [pager.vbar(8 * count * LAYER) for _ in range(2)]
    regions = [[vbar.alloc(count * LAYER) for _ in range(8)] for vbar in vbars]
    return lambda: [(vbar.prioritize(), touch(own)) for vbar, own in zip(vbars, regions, strict=True)]


def pinned_and_protected(count, policy):
    """A quarter of the regions are below the limit, and another quarter stay pinned."""
    pager = aimdo.init("cpu", budget=3 * count * LAYER // 4, page_size=LAYER, policy=policy)
    vbar = pager.vbar(count * LAYER)
    regions = [vbar.alloc(LAYER) for _ in range(count)]
    vbar.set_watermark_limit(count // 4 * LAYER)
    touch(regions[: count // 4])
    for region in regions[count // 4 : count // 2]:
        region.fault()
    return partial(touch, regions * 2)


class Mixture(nn.Module):
    """Layers of ten experts, of which a step uses two."""

    def __init__(self, experts, is_routed):
        super().__init__()
        self.stacks = nn.ParameterList(torch.ones(10, 64, 64) for _ in range(experts // 10))
        self.draw = random.Random(0).random if is_routed else lambda: 0.9

    def forward(self, x):
        return [x @ stack[int(10 * self.draw() ** power)] for stack in self.stacks for power in (2, 4)]


def experts(count, policy, is_routed=True):
    model = offload(Mixture(count, is_routed), count * LAYER, policy)
    if not is_routed:
        aimdo.init("cpu").vbars[0].set_watermark(count * LAYER // 4)
    for _ in range(8 if is_routed else 2):
        model(X)
    return lambda: [model(X) for _ in range(4)]


def models(count, policy):
    """Of two weights each, which take turns."""
    everyone = [offload(layers(2), count * LAYER, policy) for _ in range(count // 2)]
    work = lambda: [model(X) for model in everyone]  # noqa: E731
    work()
    return work


def simulation(count, policy):
    """Two steps of a model whose weights take a page each."""
    uses = [{"type": "use", "weight": index, "host_us": 10, "device_us": 100} for index in range(count)]
    lines = [
        {"type": "aimdo trace", "version": 1},
        {"type": "hardware", "page_size": 2 << 20},
        {"type": "model", "id": 0, "name": "model"},
        *({"type": "weight", "id": i, "model": 0, "name": f"{i}.weight", "nbytes": 2 << 20} for i in range(count)),
        *[{"type": "begin", "model": 0}, *uses, {"type": "end", "model": 0}] * 2,
        {"type": "finish"},
    ]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.jsonl"
        path.write_text("\n".join(map(json.dumps, lines)))
        trace = aimdo.Trace.load(path)
    return lambda: repr(aimdo.simulate(trace, policy, "50%"))


# With the default policy


def experts_that_never_change(count):
    return experts(count, "spread", is_routed=False)


def models_within_a_model(count):
    inner = [offload(layers(2), count * LAYER) for _ in range(count // 2)]
    outer = aimdo.offload(nn.Sequential(*inner), device="cpu")
    return lambda: [outer(X) for _ in range(2)]


class Walk(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(layers(count))
        self.numbers = {layer: number for number, layer in enumerate(self.layers)}
        self.by_number = list(self.layers)  # indexing a ModuleList is slow

    def forward(self, x, order):
        return [self.by_number[number](x) for number in order]


def uses_after_a_long_step(count):
    """The streamed weights came only at the start of a step that was twenty times as long."""
    model = offload(Walk(40), 40 * LAYER, "watermark")
    model(X, [*range(40), *[0] * (20 * count)])
    return partial(model, X, [39, 38] * (count // 2))


def uses_in_reverse(count):
    model = offload(Walk(count), count * LAYER)
    model(X, range(count)), model(X, range(count))
    return partial(model, X, range(count)[::-1])


def first_step(count):
    model = offload(layers(count), count * LAYER)
    return lambda: (model(X), model(X))


def assignments(count, dtype, then):
    model = offload(Walk(count), count * LAYER)
    model(X, range(count))

    def work():
        for layer in model.layers:
            layer.weight.data = layer.weight.data.to(dtype, copy=True)
            then(model, layer, X.to(dtype))

    return work


def each_weight(count, action):
    model = warm(count)
    return lambda: [action(model, layer) for layer in model]


def whole_model(count, action):
    return partial(action, warm(count))


def nested(count):
    """Each tenth layer begins a module within the one before."""
    return nn.Sequential(*layers(10), nested(count - 10)) if count > 10 else layers(count)


def converting_nested(count):
    return offload(nested(count), count * LAYER).double


def loading_plainly(count):
    """torch looks through all the keys for each child of a module."""
    model = layers(count)
    return partial(model.load_state_dict, model.state_dict())


def offloading(count):
    return partial(offload, layers(count), count * LAYER)


def offloading_models(count):
    everyone = [layers(2) for _ in range(count // 2)]
    return lambda: [offload(model, count * LAYER) for model in everyone]


def recording(count):
    model = offload(Mixture(count, is_routed=True), count * LAYER)

    def work():
        with aimdo.record("cpu"):
            model(X), model(X)

    return work


BY_POLICY = {
    "Weights": weights,
    "Weights on a page": weights_on_a_page,
    "Pages": pages,
    "Pinned and protected regions": pinned_and_protected,
    "Experts": experts,
    "Models": models,
    "Weights in a simulation": simulation,
}
_BETWEEN = {
    "alone": lambda model, layer, x: None,
    "each with a use": lambda model, layer, x: layer.weight.sum(),
    "each with a call of the layer": lambda model, layer, x: layer(x),
    "each with a step": lambda model, layer, x: model(x, [model.numbers[layer]]),
}
OTHERS = {
    "Experts that never change": experts_that_never_change,
    "Models within a model": models_within_a_model,
    "Uses after a long step": uses_after_a_long_step,
    "Uses in reverse": uses_in_reverse,
    "The first two steps": first_step,
    **{
        f"`.data` of {size} size, {name}": partial(assignments, dtype=dtype, then=then)
        for size, dtype in [("the same", torch.float32), ("another", torch.float64)]
        for name, then in _BETWEEN.items()
    },
    "An edit of each weight": partial(each_weight, action=lambda model, layer: layer.weight.mul_(2)),
    "`stats()` after each layer": partial(
        each_weight, action=lambda _, layer: (layer(X), aimdo.init("cpu").stats())
    ),
    "`double()`, and a step": partial(whole_model, action=lambda model: model.double()(X.double())),
    "`state_dict`": partial(whole_model, action=lambda model: model.state_dict()),
    "`load_state_dict`": partial(whole_model, action=lambda model: model.load_state_dict(model.state_dict())),
    "`deepcopy`": partial(whole_model, action=copy.deepcopy),
    "`release`": partial(whole_model, action=aimdo.release),
    "`restore`": partial(whole_model, action=aimdo.restore),
    "`double()` of nested modules": converting_nested,
    "`offload`": offloading,
    "`offload` of nested modules": lambda count: partial(offload, nested(count), count * LAYER),
    "`offload` of models": offloading_models,
    "`record`": recording,
}
KINDS = {
    **{
        f"{name}, {policy}": partial(kind, policy=policy)
        for name, kind in BY_POLICY.items()
        for policy in POLICIES
    },
    "Weights in a simulation, belady": partial(simulation, policy="belady"),
    **OTHERS,
    "`load_state_dict` without aimdo": loading_plainly,
}
