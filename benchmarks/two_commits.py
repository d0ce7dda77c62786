"""Compare this checkout with another one, on GPU 0.

Each has a process of its own. They take turns at every measure, so that drift cancels.
"""

import os
import statistics
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import result_files
from processes import Contender, report, say_ready
from run import in_turn

ROUNDS = {
    "A hit, us": 15,
    "A tiny resident layer, us": 15,
    "A tiny layer in plain torch, us": 15,
    "`F.linear` on a resident weight, us": 15,
    "A call of a model of one tiny layer, us": 15,
    "A token of the resident decoder, ms": 60,
    "The resident FLUX step, ms": 7,
    "The FLUX step with a budget of half its weights and 1 GiB, ms": 7,
    "From `offload` to the first output, with that budget, ms": 7,
    "From the FLUX file to the first output, with that budget, ms": 7,
}


def measures(folder):
    """For each entry of `ROUNDS` in turn, a function that measures it once."""
    import torch
    from diffusers import FluxTransformer2DModel
    from workloads import Decoder, Flux, GiB, empty_caches, timed, to_host

    import aimdo

    def microseconds(work, number, count=1):
        return lambda: 1e6 * min(timeit.repeat(work, number=number, repeat=5)) / number / count

    def layers(count):
        return torch.nn.Sequential(*(torch.nn.Linear(64, 64, device="cuda") for _ in range(count)))

    torch.set_grad_enabled(False)
    pager, x = aimdo.init("cuda"), torch.ones(1, 64, device="cuda")
    region = pager.vbar("1GiB").alloc("100MiB")
    yield microseconds(lambda: (region.fault(), region.unpin()), 20_000)
    many, plain, one = aimdo.offload(layers(1000)), layers(1000), aimdo.offload(layers(1))
    yield microseconds(lambda: many(x), 1, 1000)
    yield microseconds(lambda: plain(x), 1, 1000)
    weight = one[0].weight
    yield microseconds(lambda: torch.nn.functional.linear(x, weight), 300)
    yield microseconds(lambda: one(x), 300)
    decoder = Decoder()
    aimdo.offload(decoder.model)
    yield decoder.turn
    pager.close()

    flux = Flux()
    if not folder.exists():
        flux.save(folder)
        os.sync()
    aimdo.offload(flux.model)

    def step():
        result = flux.steady(warm_up=3, steps=3)
        assert result["same"]
        return result["ms"]

    yield step
    aimdo.init(budget=(budget := flux.nbytes // 2 + GiB))
    yield step
    os.sched_setaffinity(0, range(os.cpu_count()))

    def first_output(load):
        def work():
            flux.model = load()
            return flux.step()

        ms, output = timed(work)
        assert torch.equal(output.cpu(), flux.expected)
        if flux.model is in_ram:
            aimdo.restore(in_ram)
        aimdo.init().close()
        flux.model = None
        empty_caches()
        return ms

    aimdo.restore(in_ram := flux.model)
    aimdo.init().close()
    to_host(in_ram)
    yield partial(first_output, partial(aimdo.offload, in_ram, budget=budget))
    keywords = {"dtype": torch.bfloat16, "budget": budget}
    yield partial(first_output, partial(aimdo.from_pretrained, FluxTransformer2DModel, folder, **keywords))


def serve(checkout, folder):
    sys.path.insert(0, checkout)
    from workloads import machine

    say_ready()
    sys.stdin.readline()  # the two would share the link if they measured it at once
    report("machine", **machine())
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # cores differ in speed, so both use the same one
    remaining = measures(Path(folder))
    say_ready()
    for line in sys.stdin:
        if line.strip() == "next":
            measure = next(remaining)
        report("turn", value=measure())
        say_ready()


def main():
    parser = result_files.parser(__doc__)
    parser.add_argument("other", type=Path, help="the folder of the other checkout")
    parser.add_argument("--name", help="what the table calls it, such as its commit (default: the folder's name)")
    options = parser.parse_args()
    checkouts = {"this": Path(__file__).resolve().parents[1], "other": options.other.resolve()}
    if not (checkouts["other"] / "aimdo" / "__init__.py").exists():
        parser.error(f"{options.other} is not a checkout of aimdo")
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        pair = [Contender(Path(__file__).name, "serve", each, f"{folder}/flux") for each in checkouts.values()]
        machine, _ = in_turn(pair)
        if machine["measure"] == "failure":
            sys.exit(machine["error"])
        for name, rounds in ROUNDS.items():
            turns = [[each.ask("again" if lap else "next") for each in pair] for lap in range(rounds + 1)]
            if failures := [each for turn in turns for (each,) in turn if each["measure"] == "failure"]:
                sys.exit(failures[0]["error"])
            values = zip(*([each["value"] for (each,) in turn] for turn in turns[1:]), strict=True)
            quartiles = ([round(value, 3) for value in statistics.quantiles(each)] for each in values)
            rows.append({"measure": name, **dict(zip(checkouts, quartiles, strict=True))})
            print(rows[-1], flush=True)
        for each in pair:
            each.stop()
    figures = {"other": options.name or checkouts["other"].name, "quartiles": rows}
    command = "two_commits.py OTHER_CHECKOUT"
    result_files.save(options.out, "two_commits", command, figures, gpu=machine["gpu"], link=machine["link"])


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["serve"] else main()
