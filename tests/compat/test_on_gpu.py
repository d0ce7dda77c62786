"""Beside an installed comfy-aimdo, and under real torch."""

import importlib.metadata
from collections import Counter

import pytest

from tests.support import ROOT, assert_clean, run_python

pytestmark = pytest.mark.gpu


def test_seeded_calls_give_what_comfy_aimdo_gives():
    if not any(importlib.metadata.distributions(name="comfy-aimdo")):
        pytest.skip("needs comfy-aimdo")
    script = ROOT / "tests/compat/sequences.py"
    theirs = run_python(script, 10)
    ours = run_python("-m", "aimdo", "run", script, 10)
    assert (theirs.returncode, ours.returncode, ours.stderr) == (0, 0, ""), theirs.stderr
    (their_name, *expected), (our_name, *found) = theirs.stdout.splitlines(), ours.stdout.splitlines()
    assert their_name.endswith('.so"') and our_name == '"aimdo"'
    for number, (line, right) in enumerate(zip(found, expected, strict=True)):
        assert line == right, f"call {number}, after {expected[number - 1]}"
    results = Counter(word for line in found for word in ("kept", "fresh", "refused") if word in line)
    assert min(results.values()) > 100 and len(results) == 3


def test_the_async_allocator_a_capture_and_a_silent_exit(tmp_path):
    (tmp_path / "main.py").write_text("""if True:
        import os
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
        import comfy_aimdo.control as control
        control.set_log_error()
        control.init()
        import torch
        from comfy_aimdo import host_buffer, model_vbar
        MiB, total = 1 << 20, torch.cuda.mem_get_info()[1]
        control.init_devices([(0, 0)])
        control.set_simple_vram_headroom(total - 1056 * MiB)
        vbar = model_vbar.ModelVBAR(2048 * MiB, 0)
        for weight in [vbar.alloc(32 * MiB) for _ in range(64)]:
            model_vbar.vbar_unpin(weight if model_vbar.vbar_fault(weight) else None)
        kept = torch.ones(256 * MiB, dtype=torch.uint8, device="cuda")
        print(vbar.loaded_size() // MiB)
        graph, captured = control.record(torch.cuda.current_stream()), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        graph.pause(sync=True)
        with torch.cuda.graph(captured, capture_error_mode="thread_local"):
            doubled = kept * 2
        graph.resume(sync=True)
        captured.replay()
        print(vbar.loaded_size() // MiB <= 544, doubled[-1].item())
        host = host_buffer.HostBuffer(0, MiB, 64 * MiB)
        for _ in range(2):
            address = host.extend(5 * MiB + 1024, register=False)
            print(int(torch.cuda.cudart().cudaHostRegister(address, host.size, 1)))
            host.truncate(0)
        host.extend(MiB)
    """)
    assert_clean(run_python("-m", "aimdo", "run", tmp_path / "main.py"), "800\nTrue 2\n0\n0")
