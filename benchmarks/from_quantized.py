"""One contender on quantized models: `from_quantized.py NAME FOLDER`. `quantized.py` starts these.

Each line on its input is a job in JSON. It measures that, prints each result as a line of JSON, and waits again.
"""

import json
import shutil
import statistics
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NAME, FOLDER = sys.argv[1], Path(sys.argv[2])

if NAME == "comfy-aimdo":  # it has to start before torch
    from comfy_aimdo import control

    control.init()

import accelerate  # noqa: E402
import torch  # noqa: E402
import xxhash  # noqa: E402
from diffusers.hooks import apply_group_offloading  # noqa: E402
from hog import hog  # noqa: E402
from processes import report, say_ready  # noqa: E402
from quantized_models import Workload, dequantize_blocks  # noqa: E402
from workloads import GiB, empty_caches, machine, timed  # noqa: E402

import aimdo  # noqa: E402
from aimdo import registry  # noqa: E402
from aimdo.storage.store import Store  # noqa: E402

SPARE = GiB // 2  # beyond what a resident step allocates: for the headroom, and for a ring
HOST_BUDGET, SHARD = 2 * GiB, GiB


def steady(workload, warm_up, steps):
    times, outputs = zip(*(timed(workload.step) for _ in range(warm_up + steps)), strict=True)
    assert outputs[0].isfinite().all()
    digests = {xxhash.xxh64_hexdigest(each.cpu().contiguous().view(torch.uint8).numpy()) for each in outputs}
    return {"ms": statistics.median(times[warm_up:]), "output": " ".join(sorted(digests))}


def resident(workload):
    """Time the steps of a model that fits, and find how much memory torch takes for one."""
    workload.step()
    empty_caches()
    before = torch.cuda.memory_reserved()
    return steady(workload, 2, 5) | {"working": torch.cuda.memory_reserved() - before}


def prepare(workload, leave_free, job):
    workload.model = workload.in_torch()
    report("resident", layers="own", **resident(workload), nbytes=workload.write(workload.model), **machine())


def ours(workload, leave_free, job):
    for layers in job["layers"]:
        if layers == "own":
            plain = job["resident"]
        else:
            workload.model = workload.with_aimdo(False)
            report("resident", layers=layers, **(plain := resident(workload)))
        start_afresh(workload)
        squeeze(leave_free, job | {"resident": plain})
        workload.model = workload.with_aimdo(layers == "own", host_budget=None)
        step, before = steady(workload, 5, 7), aimdo.init().stats().uploaded_bytes
        workload.step()
        report("step", layers=layers, streamed=aimdo.init().stats().uploaded_bytes - before, **step)
        start_afresh(workload)
        memory(workload, layers, job["save"] and layers == job["layers"][0])
        start_afresh(workload)
        leave_free(None)


def start_afresh(workload):
    workload.model = None
    aimdo.init().close()
    empty_caches()


def memory(workload, layers, saves):
    def load():
        workload.model = workload.with_aimdo(layers == "own", host_budget=HOST_BUDGET)
        workload.step()

    def save():
        workload.model.save_pretrained(FOLDER / "saved", max_shard_size=SHARD)
        shutil.rmtree(FOLDER / "saved")

    cache = registry.in_use(aimdo.init().device).models(Store).streamer.source.host_cache
    before = held_in_ram(cache)
    for stage in [load, save][: 1 + saves]:
        done = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            watcher = pool.submit(peak, cache, done)
            try:
                ms, _ = timed(stage)
            finally:
                done.set()
        figures = {"peak": watcher.result() - before, "budget": HOST_BUDGET, "shard": SHARD, "ms": ms}
        report(stage.__name__, layers=layers, **figures)


def held_in_ram(cache):
    """Anonymous memory, and the pages of files that are page-locked."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    files = sum(copy.nbytes for copy in list(cache.copies) if copy.locked and copy.is_mapped_file)
    return int(line.split()[1]) * 1024 + files


def peak(cache, done):
    most = 0
    while not done.wait(0.005):
        most = max(most, held_in_ram(cache))
    return max(most, held_in_ram(cache))


def squeeze(leave_free, job):
    """What stays on the card, such as the scales of bitsandbytes, is not counted against a peer."""
    empty_caches()
    idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()  # cuBLAS can keep a large segment alive
    leave_free(job["nbytes"] // 2 + job["resident"]["working"] + SPARE - idle)


def comfy(workload, leave_free, job):
    from comfy_driver import Driver, take_layers

    workload.model = workload.in_torch()
    layers = take_layers(workload, runs_own_forward=True)
    squeeze(leave_free, job)
    time.sleep(2.1)  # it reads free memory every two seconds
    driver = Driver(layers, layers, max(GiB // 2, *(layer.host.nbytes for layer in layers)))
    try:
        report("step", layers="own", **steady(workload, 3, 3))
    finally:
        driver.close()
        for layer in layers:
            torch.cuda.cudart().cudaHostUnregister(layer.host.data_ptr())


def library(workload, leave_free, job):
    """diffusers' group offload for FLUX, and for Llama accelerate, which runs transformers' `device_map`."""
    model = workload.model = workload.in_torch()
    if workload.shape == "Llama":
        dequantize_blocks(model)  # as transformers does when it loads a GGUF file of this architecture
    for parameter in model.parameters():
        parameter.data = parameter.data.cpu()
    squeeze(leave_free, job)
    if workload.shape == "FLUX":
        how = {"offload_type": "block_level", "num_blocks_per_group": 1, "use_stream": True, "record_stream": True}
        if workload.kind == "nf4":  # by blocks, it leaves the scales of the layers outside those on the CPU
            how = {"offload_type": "leaf_level", "use_stream": True, "record_stream": True}
        apply_group_offloading(model, torch.device("cuda"), **how)
    else:
        sizes = {0: job["nbytes"] // 2, "cpu": 64 * GiB}
        places = accelerate.infer_auto_device_map(model, max_memory=sizes, no_split_module_classes=workload.blocks)
        accelerate.dispatch_model(model, places, main_device=0)
    report("step", layers="own", **steady(workload, 1, 2))


if __name__ == "__main__":
    measure = {"plain": prepare, "aimdo": ours, "comfy-aimdo": comfy, "library": library}[NAME]
    with torch.no_grad(), hog() as leave_free:
        square = torch.ones(64, 64, dtype=torch.bfloat16, device="cuda")
        torch.addmm(square[0], square, square @ square)  # so that cuBLAS takes its workspaces first
        if NAME == "comfy-aimdo":
            control.init_device(0)
        say_ready()
        for line in sys.stdin:
            job = json.loads(line)
            workload = Workload(job["shape"], job["kind"], FOLDER)
            try:
                measure(workload, leave_free, job)
            except Exception:
                report("failure", error=traceback.format_exc()[-1500:])
            if NAME == "aimdo":
                start_afresh(workload)
            workload = None
            empty_caches()
            leave_free(None)
            say_ready()
