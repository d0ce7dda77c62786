"""ComfyUI's CUDA graphs over aimdo and over comfy-aimdo, on GPU 0: `comfyui_graphs.py FOLDER`, as for comfyui.py.

A language model and an audio model generate with random weights, while memory is taken away between replays.
The exit status is 1 unless aimdo runs every case, with the hidden states that comfy-aimdo gives in its own.
"""

import dataclasses
import gc
import hashlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from itertools import pairwise, product
from pathlib import Path

import comfyui_drive as drive
import result_files
from hog import hog

MiB = 1 << 20
STEPS = 48
_POLL_SECONDS = 2.1  # comfy-aimdo takes this long to notice another program
CASES = "all fits", "memory is taken", "60% fits"


def gemma(ops, dtype, device):
    """Return the model, and a function that generates with it on a device."""
    import torch
    from comfy.text_encoders import gemma4

    sizes = {"vocab_size": 32768, "num_hidden_layers": 12, "num_kv_shared_layers": 0}

    class Text(gemma4.Gemma4Base):
        def get_dynamic_vram__units(self):
            return self.model.get_dynamic_vram__units()

    model = Text()
    model.model = gemma4.Gemma4Transformer(gemma4.Gemma4Config(**sizes), device=device, dtype=dtype, ops=ops)

    def generate(device):
        prompt = torch.arange(64, device=device)[None]
        model.generate(
            model.model.embed_tokens(prompt), max_length=STEPS, stop_tokens=[], initial_input_ids=prompt
        )

    return model, generate


def minimax_music(ops, dtype, device):
    import torch
    from comfy.text_encoders.minimax_music import MiniMaxMusic3TEModel

    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 12, "num_attention_heads": 16}
    model = MiniMaxMusic3TEModel(device, dtype, {"custom_operations": ops}, sizes)
    del model.model.embed_tokens, model.model.lm_head
    model.model.pruned_embedding = model.model.pruned_lm_head = True
    return model, lambda device: model.generate(torch.arange(64)[None], 0, STEPS, device)


def supply_attention():
    """comfy-kitchen's pure-Python wheel lacks the attention that the audio model's graphs need."""
    import comfy_kitchen
    import torch

    def decode(query, key, value, lengths):
        seen = torch.arange(key.shape[1], device=key.device)[None, :, None, None] < lengths[:, None, None, None]
        heads = [each.transpose(1, 2) for each in (query, key.where(seen, 0), value.where(seen, 0))]
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            output = torch.nn.functional.scaled_dot_product_attention(
                *heads, seen.permute(0, 2, 3, 1), enable_gqa=True
            )
        return output.transpose(1, 2).contiguous()

    if not comfy_kitchen.flash_attention_decode_is_available(0):
        comfy_kitchen.flash_attention_decode, comfy_kitchen.flash_attention_decode_is_available = (
            decode,
            lambda _: True,
        )


def count_graphs():
    import torch

    calls = Counter()
    for name in "capture_end", "replay":

        def counted(graph, name=name, usual=getattr(torch.cuda.CUDAGraph, name)):  # noqa: B008
            calls[name] += 1
            return usual(graph)

        setattr(torch.cuda.CUDAGraph, name, counted)
    return calls


@dataclasses.dataclass
class Watcher:
    """Stands around each step of the model's blocks, and takes memory away if the case says so."""

    patcher: object
    forward: object
    leave_free: object
    case: str
    hashed: object = dataclasses.field(default_factory=hashlib.sha256)
    times: list = dataclasses.field(default_factory=list)
    resident: list = dataclasses.field(default_factory=list)
    taken: object = None

    def __call__(self, *arguments, **keywords):
        if self.case == "memory is taken":
            self.disturb(len(self.times))
        output = self.forward(*arguments, **keywords)
        hidden = output[0].float().cpu()
        if not hidden.isfinite().all():
            raise ValueError("the hidden state is not finite")
        self.hashed.update(hidden.numpy().tobytes())
        self.times.append(time.perf_counter())
        self.resident.append(int(self.patcher.loaded_size()) // MiB)
        return output

    def disturb(self, step):
        import torch

        if step == 8:
            self.leave_free(384 * MiB)
        elif step in (16, 32):
            self.taken = torch.full([self.patcher.model_size() // 3], 255, dtype=torch.uint8, device="cuda")
        elif step in (24, 40):
            self.taken = None
            torch.cuda.empty_cache()
            self.patcher._vbar_get().prioritize()  # noqa: SLF001  (loading the model again would do more)


def measure(build, file, case, leave_free, calls):
    import comfy.model_management as mm
    import comfy.model_patcher
    import comfy.ops
    import comfy.utils
    import torch

    (model, generate), device = build(comfy.ops.manual_cast, torch.bfloat16, "cpu"), mm.get_torch_device()
    mm.archive_model_dtypes(model)
    patcher = comfy.model_patcher.CoreModelPatcher(model, load_device=device, offload_device=torch.device("cpu"))
    model.load_state_dict(comfy.utils.load_torch_file(str(file)), assign=True)
    leave_free(patcher.model_size() * 3 // 5 + 256 * MiB if case == "60% fits" else None)
    calls.clear()
    model.model.forward = watcher = Watcher(patcher, model.model.forward, leave_free, case)
    mm.load_models_gpu([patcher])
    generate(device)
    drive.node_done()
    mm.unload_all_models()
    return {
        "model": build.__name__,
        "case": case,
        "steps": len(watcher.times),
        "captures": calls["capture_end"],
        "replays": calls["replay"],
        "least_mib": min(watcher.resident[3:]),
        "most_mib": max(watcher.resident),
        "step_ms": 1e3 * statistics.median(after - before for before, after in pairwise(watcher.times)),
        "checksum": watcher.hashed.hexdigest()[:16],
    }


def in_child(folder, work, *flags):
    drive.HERE, work, out = Path(folder).resolve(), Path(work), {"faults": Counter()}
    sys.path.insert(0, str(drive.HERE / "ComfyUI"))
    sys.path.extend(drive.unpack("wheels", work))
    started = drive.before_torch(flags, out)
    import comfy.ops
    import comfyui_version
    import torch

    supply_attention()
    files, gpu = {}, torch.cuda.get_device_name()
    for build in gemma, minimax_music:
        weights = build(comfy.ops.manual_cast, torch.bfloat16, "meta")[0].state_dict()
        shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
        files[build] = drive.write_safetensors(work / f"{build.__name__}.safetensors", shapes, 0)
    drive.after_torch(*started, out)
    sys.stdin.readline()  # its turn has come
    calls, rows, failure = count_graphs(), [], None
    with hog() as take, torch.inference_mode():

        def leave_free(nbytes):
            take(nbytes)
            time.sleep(_POLL_SECONDS if nbytes else 0)

        for case, (build, file) in product(CASES, files.items()):
            gc.collect()  # now, or the last model's graphs could go during a capture
            try:
                rows.append(measure(build, file, case, leave_free, calls))
            except RuntimeError as error:  # CUDA is of no use after that
                traceback.print_exc()
                failure = f"{build.__name__}, {case}: {str(error).splitlines()[0]}"
                break
    result = {"rows": rows, "failure": failure, "gpu": gpu, "ComfyUI": comfyui_version.__version__}
    print(json.dumps(result), flush=True)


def main():
    parser = result_files.parser(__doc__)
    parser.add_argument("folder")
    options, rows, failed = parser.parse_args(), [], {}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as work:
        drive.HERE = Path(options.folder)
        list(drive.unpack("wheels", Path(work)))  # now, or the two would race to do it
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        arguments = options.folder, work, "--disable-cuda-malloc"  # so that both have the same allocator
        children = {
            who: subprocess.Popen([sys.executable, *runner, __file__, "child", *arguments], **pipes)
            for who, runner in {"comfy-aimdo": [], "aimdo": ["-m", "aimdo", "run"]}.items()
        }
        outputs = {who: child.communicate("\n", timeout=300)[0] for who, child in children.items()}
    for who, output in outputs.items():
        if '"rows"' not in output or (who == "aimdo" and children[who].returncode):
            sys.exit(f"the run under {who} crashed")
        last = json.loads(output.splitlines()[-1])
        rows += [row | {"contender": who} for row in last["rows"]]
        failed[who] = last["failure"]
    figures, failures = {"runs": rows, "peer_failure": failed["comfy-aimdo"]}, filter(None, [failed["aimdo"]])
    machine = {"gpu": last["gpu"], "versions": {"ComfyUI": last["ComfyUI"]}, "failures": failures}
    result_files.save(options.out, "comfyui-graphs", "comfyui_graphs.py FOLDER", figures, **machine)
    if len({(row["model"], row["checksum"]) for row in rows}) > len({row["model"] for row in rows}):
        sys.exit("the hidden states differ")
    if failed["aimdo"] or len({(row["model"], row["contender"]) for row in rows}) < 2 * len(children):
        sys.exit(f"these failed: {failed}")


if __name__ == "__main__":
    in_child(*sys.argv[2:]) if sys.argv[1:2] == ["child"] else main()
