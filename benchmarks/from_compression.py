"""aimdo on one model: `from_compression.py compressed|uncompressed flux|llama FOLDER SHARE ...`.

`compression.py` starts these. Each waits for a line on its input, measures, and prints lines of JSON.
"""

import statistics
import sys
from functools import partial
from pathlib import Path

import torch
from hog import hog
from processes import report, say_ready
from workloads import Flux, GiB, Token, empty_caches, machine, timed, to_host

import aimdo

STEPS, STEADY = 28, 8  # the steady steps come after every packed copy has been made
WORKLOADS = {"flux": (Flux, GiB), "llama": (Token, GiB // 2)}  # each with the room that it gets beside its weights


def first_step(workload, compress):
    aimdo.offload(workload.model, compress=compress)
    return workload.step()


def run(workload, compress):
    """Return the time of each step from the offload on, and whether all had the plain model's output."""
    first = timed(partial(first_step, workload, compress))
    ms, is_same = [first[0]], torch.equal(first[1].cpu(), workload.expected)
    outputs = []
    for _ in range(STEPS - 1):
        ms.append((result := timed(workload.step))[0])
        outputs.append(result[1].cpu())
    return ms, is_same and all(torch.equal(output, workload.expected) for output in outputs)


def first_steps(workload):
    """Return the quickest first step with compression, and without. They take turns, since processes differ."""
    ms = {None: [], False: []}
    for compress in None, False, False, None, None, False:
        empty_caches()
        ms[compress].append(timed(partial(first_step, workload, compress))[0])
        aimdo.restore(workload.model)
        aimdo.init().close()
    return [min(each) for each in ms.values()]


def link_from(model):
    """Bytes a second from the weights' own memory, without aimdo. Where memory lies can change that by a fifth."""
    runtime = torch.cuda.cudart()
    weights = [
        each.data.flatten().view(torch.uint8) for each in model.parameters() if 1 / 64 < each.nbytes / GiB < 1 / 4
    ]
    weights = weights[::3]
    target = torch.empty(GiB // 4, dtype=torch.uint8, device="cuda")
    for each in weights:
        torch.cuda.check_error(runtime.cudaHostRegister(each.data_ptr(), each.nbytes, 0))
    times = [timed(lambda: [target[: len(x)].copy_(x, non_blocking=True) for x in weights])[0] for _ in range(3)]
    for each in weights:
        runtime.cudaHostUnregister(each.data_ptr())
    return sum(map(len, weights)) / min(times) * 1e3


def main(leave_free, contender, name, folder, *shares):
    make, work = WORKLOADS[name]
    workload = make()
    report("plain", model=name, nbytes=workload.nbytes, **machine(), **workload.steady(steps=16))
    to_host(workload.model)
    for share in map(float, shares):
        empty_caches()
        leave_free(int(share * workload.nbytes) + work)
        ms, is_same = run(workload, None if contender == "compressed" else False)
        pager = aimdo.init()
        before = pager.stats()
        timed(workload.step)
        row = {
            "model": name,
            "share": share,
            "ms": statistics.median(ms[-STEADY:]),
            "steps_ms": ms,
            "same": is_same,
        }
        row |= {"streamed": pager.stats().uploaded_bytes - before.uploaded_bytes, "torch": before.torch_bytes}
        row |= {"compressed_resident": before.compressed_bytes, "compressed_host": before.compressed_host_bytes}
        if contender == "compressed":
            with aimdo.record() as trace:
                for _ in range(4):
                    timed(workload.step)
            trace.save(Path(folder) / f"{name}-{share}.jsonl.gz")
        aimdo.restore(workload.model)
        pager.close()
        if contender == "compressed":
            row["first_ms"], row["uncompressed_first_ms"] = first_steps(workload)
        report("step", **row, link=link_from(workload.model))


if __name__ == "__main__":
    with torch.no_grad(), hog() as leave_free:
        say_ready()
        sys.stdin.readline()
        main(leave_free, *sys.argv[1:])
