"""aimdo on one model, with compression and without: `from_compression.py aimdo flux|llama FOLDER SHARE ...`.

`compression.py` starts these. Each waits for a line on its input, measures, and prints lines of JSON.
"""

import sys
from pathlib import Path

import torch
from hog import hog
from processes import report, say_ready
from workloads import Flux, GiB, Token, empty_caches, machine, timed, to_host

import aimdo
from aimdo.kernels import build

ROUNDS, STEPS = 5, 20
WORKLOADS = {"flux": (Flux, GiB), "llama": (Token, GiB // 2)}  # each with the room that it gets beside its weights


def run(workload, compress, steps=STEPS, trace_path=None):
    """Time each step from the offload on, with a new pager that has to build its kernels."""

    def first_step():
        aimdo.offload(workload.model, compress=compress)
        return workload.step()

    build.compile_source.cache_clear()
    build._loaded.clear()  # noqa: SLF001
    empty_caches()
    times, outputs = [], []
    for step in first_step, *[workload.step] * (steps - 1):
        ms, output = timed(step)
        times.append(round(ms, 2))
        outputs.append(output.cpu())
    row = {"steps_ms": times, "same": all(torch.equal(output, workload.expected) for output in outputs)}
    pager = aimdo.init()
    if trace_path:
        before = pager.stats().uploaded_bytes
        timed(workload.step)
        row["streamed"] = pager.stats().uploaded_bytes - before
        with aimdo.record() as trace:
            for _ in range(3):
                timed(workload.step)
        trace.save(trace_path)
    aimdo.restore(workload.model)
    pager.close()
    return row


def link_from(model):
    """Bytes a second from the weights' own memory, without aimdo. Where memory lies can change that by a fifth."""
    runtime = torch.cuda.cudart()
    weights = [
        each.data.flatten().view(torch.uint8) for each in model.parameters() if 1 / 64 < each.nbytes / GiB < 1 / 4
    ]
    weights = weights[::5]
    target = torch.empty(GiB // 4, dtype=torch.uint8, device="cuda")
    for each in weights:
        torch.cuda.check_error(runtime.cudaHostRegister(each.data_ptr(), each.nbytes, 0))
    times = [timed(lambda: [target[: len(x)].copy_(x, non_blocking=True) for x in weights])[0] for _ in range(3)]
    for each in weights:
        runtime.cudaHostUnregister(each.data_ptr())
    return sum(map(len, weights)) / min(times) * 1e3


def to_offload(workload, leave_free):
    """Move its model to the host, and offload it once, because the first time takes a process longer."""
    to_host(workload.model)
    empty_caches()
    leave_free(workload.nbytes // 2)
    run(workload, False, steps=3)


def in_turns(number):
    """The values of `compress` for a round. Each goes first in every other one."""
    return (None, False) if number % 2 else (False, None)


def main(leave_free, _, name, folder, *shares):
    make, work = WORKLOADS[name]
    workload = make()
    report("plain", model=name, nbytes=workload.nbytes, **machine(), **workload.steady(steps=16))
    to_offload(workload, leave_free)
    for share in map(float, shares):
        empty_caches()
        leave_free(int(share * workload.nbytes) + work)
        for number in range(ROUNDS):
            path = Path(folder) / f"{name}-{share}-{number}.jsonl.gz"
            for compress in in_turns(number):
                row = run(workload, compress, trace_path=path if compress is None else None)
                report("run", model=name, share=share, compressed=compress is None, **row)
            report("link", model=name, share=share, link=link_from(workload.model))


if __name__ == "__main__":
    with torch.no_grad(), hog() as leave_free:
        say_ready()
        sys.stdin.readline()
        main(leave_free, *sys.argv[1:])
