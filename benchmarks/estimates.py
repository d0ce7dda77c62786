"""Compare traces that are estimated on the meta device with recorded ones, and with measured runs. No GPU."""

import json
from pathlib import Path

import result_files
import routes
import torch
import workloads
from diffusers import FluxTransformer2DModel
from language_models import PICKS, config_of

import aimdo

SHARES = "110%", "75%", "50%", "25%"


def flux(card):
    with torch.device("meta"):
        model = FluxTransformer2DModel(num_layers=10, num_single_layers=19).bfloat16()
        inputs = {name: torch.empty(shape).bfloat16() for name, shape in workloads.FLUX_INPUTS.items()}
    return aimdo.estimate_trace(model, card, inputs=inputs)


def row(model, against, fits, theirs, trace, **options):
    ours = aimdo.simulate(trace, **options).step_seconds * 1e3
    return {
        "model": model,
        "against": against,
        "fits": fits,
        "ms": theirs,
        "estimated_ms": ours,
        "error": ours / theirs - 1,
    }


def measured(name):
    """The card of a benchmark's run, such as "H100", and its rows."""
    content = json.loads((result_files.FOLDER / f"{name}.json").read_bytes())
    return content["machine"]["gpu"].split()[1], content["figures"]["rows"]


def budget(trace, share, nbytes):
    """The benchmarks' shares count the vocabulary table, which a trace leaves out."""
    return trace.events[0].nbytes + int(share * nbytes)


def rows(routing):
    for name, trace in ("diffusion", flux("H100")), ("llm", aimdo.estimate_trace(config_of("dense"))):
        recorded = aimdo.Trace.load(name)
        for share in SHARES:
            theirs = aimdo.simulate(recorded, budget=share).step_seconds * 1e3
            yield row(name, "its recording, simulated", share, theirs, trace, budget=share, compress=False)
    card, runs = measured("compression")
    traces = {"flux": flux(card), "llama": aimdo.estimate_trace(config_of("large"), card)}
    for each in runs:
        trace, table = traces[each["model"]], (each["model"] == "llama") * 128256 * 4096 * 2
        nbytes = budget(trace, each["share"], sum(weight.nbytes for weight in trace.weights) + table)
        for against, key, compress in ("a run", "uncompressed_ms", False), ("a run, compressed", "ms", None):
            yield row(
                each["model"], against, f"{each['share']:.0%}", each[key], trace, budget=nbytes, compress=compress
            )
    if routing:
        picks = routes.read(routing)[:, :12, :PICKS]
        card, runs = measured("language")
        trace = aimdo.estimate_trace(config_of("mixture"), card, routing=picks, context=512)
        for each in runs:
            if (each["model"], each["cache"], each["routing"]) == ("mixture", "dynamic", "real"):
                nbytes = budget(trace, each["share"], sum(w.nbytes for w in trace.weights) + 151936 * 2048 * 2)
                options = {"budget": nbytes, "compress": False, "skip": len(picks) // 2}
                yield row("mixture", "a run", f"{each['share']:.0%}", each["token_ms"], trace, **options)


if __name__ == "__main__":
    parser = result_files.parser(__doc__)
    parser.add_argument("routing", nargs="?", type=Path, help="the route trace that language.py was given")
    options = parser.parse_args()
    result_files.save(options.out, "estimates", "estimates.py ROUTES", {"rows": list(rows(options.routing))})
