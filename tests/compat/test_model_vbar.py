"""VBARs and buffers, called as ComfyUI calls them."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import aimdo
from tests.compat.sequences import Calls
from tests.support import ROOT, Activations, GiB, MiB, counting

PAGE = 32 * MiB
RECORDED = [json.loads(line) for line in (ROOT / "tests/data/watermark_calls.jsonl").read_text().splitlines()]
only_fake = pytest.mark.parametrize("back_end", ["fake"])


def model(comfy, *pages, **keywords):
    vbar = comfy.model_vbar.ModelVBAR(int(sum(pages) * PAGE), 0, **keywords)
    return vbar, [vbar.alloc(each * PAGE) for each in pages]


def use(comfy, *weights):
    signatures = [(comfy.model_vbar.vbar_fault(each), each) for each in weights]
    for signature, each in signatures:
        comfy.model_vbar.vbar_unpin(each if signature else None)
    return [signature for signature, _ in signatures]


def test_a_recording_has_each_fault_once_whether_it_hits_misses_or_is_refused(comfy):
    comfy.allow(6)  # the watermark rule counts a request twice
    vbar, weights = model(comfy, 2, 2, 2)
    with aimdo.record(comfy.device) as trace:
        granted = [bool(signature) for signature in use(comfy, *weights) + use(comfy, *weights)]
    assert granted == [True, True, False] * 2
    assert [event.subject for event in trace.events if event.kind == "use"] == [*range(6)] * 2
    assert [region.uses for region in vbar._table.regions] == [2] * 6


@pytest.mark.parametrize("back_end", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("sequence", RECORDED, ids=lambda sequence: f"seed {sequence['seed']}")
def test_calls_recorded_from_comfy_aimdo(comfy, sequence):
    comfy.allow(sequence["budget_mib"] / 32)
    calls = Calls(comfy.model_vbar, comfy.vram_buffer)
    for number, call in enumerate(sequence["calls"]):
        assert calls.make(call) == (call.get("result"), call["after"]), f"call {number}: {call['op']}"
        comfy.pager.check()


def test_a_layer_loop_loads_reuses_and_streams(comfy):
    comfy.allow(6)
    vbar, weights = model(comfy, *[1.5] * 6)
    cast_buffer, saved, log = comfy.vram_buffer.VRAMBuffer(16 * GiB, 0), {}, []
    for _ in range(3):
        log.append("")
        for number, weight in enumerate(weights):
            signature = comfy.model_vbar.vbar_fault(weight)
            if comfy.model_vbar.vbar_signature_compare(signature, saved.get(weight, (None,))[0]):
                tensor, log[-1] = saved[weight][1], log[-1] + "="
            else:
                place = weight if signature else cast_buffer.get(weight[2])
                tensor = comfy.torch.aimdo_to_tensor(place, torch.device(comfy.device)).fill_(number)
                saved[weight], log[-1] = (signature, tensor), log[-1] + ("+" if signature else "-")
            assert tensor[0] == tensor[-1] == number
            comfy.model_vbar.vbar_unpin(weight if signature else None)
    assert log == ["++----", "==----", "==----"]
    assert comfy.model_vbar.vbars_analyze(0) == vbar.loaded_size() == 3 * PAGE


def test_a_range_over_several_allocations_nests_with_them(comfy):
    vbar, (first, second, _) = model(comfy, 0.5, 1, 1.5)
    block = vbar, first[1], second[1] + second[2] - first[1]
    signature = comfy.model_vbar.vbar_fault(block)
    assert len(signature) == 3 and use(comfy, first, second) and vbar.get_residency() == [3, 3, 0]
    assert vbar.free_memory(1e32) == 0 and vbar.get_watermark() == 0
    comfy.model_vbar.vbar_unpin(block)
    assert vbar.loaded_size() == 0 and use(comfy, first) == [None]
    vbar.prioritize()
    assert not comfy.model_vbar.vbar_signature_compare(*use(comfy, block), signature)
    with pytest.raises(ValueError, match="not of the same range"):
        comfy.model_vbar.vbar_signature_compare(*use(comfy, block, first))


def test_leniencies_and_limits(comfy):
    total = comfy.pager._device.budget.total
    vbar = comfy.model_vbar.ModelVBAR(10.0 * total, 0, None)
    first, beyond = vbar.alloc(1000.0), vbar.alloc(total)
    assert (beyond[1] - first[1], vbar.get_nr_pages()) == (1024, total // PAGE)
    comfy.model_vbar.vbar_unpin(first)
    assert use(comfy, beyond) == [None] and use(comfy, first, vbar.alloc(0))[0]
    comfy.model_vbar.vbar_unpin(first)
    assert vbar.get_residency()[:2] == [1, 0] and vbar.free_memory(0.5) == PAGE
    with pytest.raises(MemoryError, match="past the end"):
        vbar.alloc(10 * total)
    with pytest.raises(RuntimeError, match="not in this VBAR"):
        vbar.fault(vbar.base_addr - 1, 1)
    buffer = comfy.vram_buffer.VRAMBuffer(PAGE, 0)
    assert buffer.get(5, offset=MiB)[1:] == (buffer.base_addr + MiB, 5) and buffer.size() == 16 * MiB
    with pytest.raises(RuntimeError, match="past its max_size"):
        buffer.get(PAGE, 1)


def test_memory_goes_with_the_last_reference_or_with_close_pinned_or_not(comfy):
    before = comfy.control.get_total_vram_usage()
    gc.disable()
    try:
        for closes in False, True:
            vbar, weights = model(comfy, 1, 1, pageout_callback=pytest.fail)
            buffer = comfy.vram_buffer.VRAMBuffer(GiB, 0)
            assert comfy.model_vbar.vbar_fault(weights[0]) and use(comfy, weights[1]) and buffer.get(1)
            if closes:
                vbar.close(), vbar.close(), comfy.model_vbar.vbar_unpin(weights[0])
            else:
                del vbar, weights
            del buffer
            assert comfy.control.get_total_vram_usage() == before
    finally:
        gc.enable()


def test_a_page_is_saved_before_it_goes(comfy, tmp_path):
    def save(offset, length):
        comfy.host_buffer.write_device_to_file(file, offset, length, 0, vbar.base_addr + offset, 0)
        comfy.host_buffer.HostBuffer(MiB).truncate(0)
        assert comfy.control.get_total_vram_usage()
        calls.append((offset, length))

    calls, (vbar, (weight,)) = [], model(comfy, 1.5, pageout_callback=save)
    values = torch.randint(256, [weight[2]], dtype=torch.uint8)
    assert comfy.model_vbar.vbar_fault(weight)
    comfy.allow(0)
    comfy.torch.aimdo_to_tensor(weight, comfy.device).copy_(values)
    comfy.model_vbar.vbar_unpin(weight)
    with open(tmp_path / "saved", "wb") as file:
        comfy.vram_buffer.VRAMBuffer(GiB, 0).get(2 * PAGE)
    assert calls == [(PAGE, PAGE // 2), (0, PAGE)]
    assert (tmp_path / "saved").read_bytes() == values.numpy().tobytes()


@pytest.mark.parametrize("trigger", ["free_memory", "fault", "unpin"])
def test_a_callback_that_fails_keeps_its_page_and_fails_the_call(comfy, trigger):
    errors = [OSError("disk full")]

    def save(offset, length):
        if errors:
            raise errors.pop()

    comfy.allow(2)
    (vbar, (weight,)), (other, (rival,)) = model(comfy, 1, pageout_callback=save), model(comfy, 1)
    (signature,) = use(comfy, weight)
    with pytest.raises(RuntimeError, match=r"page-out callback failed.*disk full"):
        if trigger == "unpin":
            comfy.model_vbar.vbar_fault(weight)
        use(comfy, rival) if trigger == "fault" else vbar.free_memory(1)
        comfy.model_vbar.vbar_unpin(weight)
    comfy.pager.check()
    assert vbar.get_residency() == [1] and use(comfy, weight) == [signature]
    assert vbar.free_memory(1) == PAGE and other.loaded_size() == 0


@only_fake
def test_eviction_waits_for_the_callbacks_own_copies(comfy, driver):
    seen = []
    driver.late.add(7)
    vbar, weights = model(
        comfy, 1, pageout_callback=lambda *_: driver.launch(7, lambda: seen.append(driver.read(vbar.base_addr, 1)))
    )
    use(comfy, *weights)
    assert vbar.free_memory(1) == PAGE and len(seen) == 1


@only_fake
def test_a_pause_lets_an_allocation_in_a_capture_evict_without_waiting(comfy, driver):
    activations, graph = (
        Activations(comfy.pager),
        comfy.control.record(SimpleNamespace(device=torch.device("cuda:0"))),
    )
    comfy.allow(5)
    vbar, weights = model(comfy, 1, 1, 1, 1)
    use(comfy, *weights)
    graph.anything = graph.push("block") or graph.iterate("step") or graph.pop() or graph.rogue_count
    with graph.use_stream(None), counting(comfy.pager._device.backend, "synchronize") as calls:
        graph.pause(sync=True)
        driver.current_stream, driver.capturing = 9, {9}
        activations.allocate(3 * PAGE, 9)
        assert vbar.loaded_size() == 2 * PAGE and not calls
        driver.current_stream, driver.capturing = 0, set()
        graph.resume(sync=True)
        assert vbar.free_memory(1) == PAGE and calls


@only_fake
def test_a_loop_with_activations_settles_and_leaves_nothing_to_the_next_model(comfy):
    activations = Activations(comfy.pager)
    comfy.allow(12)
    vbar, weights = model(comfy, *[1] * 16)

    def step():
        for weight in weights:
            use(comfy, weight)
            activations.spike(4 * PAGE)

    step(), step(), step()
    with counting(comfy.pager._device.backend, "map", "unmap") as calls:
        step(), step()
    assert not calls and vbar.loaded_size() == 8 * PAGE
    vbar.free_memory(1e32)
    vbar.prioritize()
    assert sum(bool(*use(comfy, weight)) for weight in weights) == 11


def test_a_worker_thread_with_torch_allocating_and_another_polling(comfy):
    def poll():
        while not done.wait(0.001):
            comfy.model_vbar.vbars_analyze(), comfy.control.get_total_vram_usage()
            comfy.device == "cpu" or torch.cuda.memory_stats()

    @torch.inference_mode()
    def prompt():
        vbar, weights = model(comfy, *[1] * 8)
        for _ in range(10):
            vbar.prioritize()
            assert sum(bool(*use(comfy, weight)) for weight in weights) == 5
            if comfy.device == "cpu":
                comfy.vram_buffer.VRAMBuffer(GiB, 0).get(4 * PAGE)
            else:
                torch.ones(4 * PAGE, dtype=torch.uint8, device="cuda")
            assert vbar.loaded_size() == 2 * PAGE

    comfy.allow(6)
    done = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        poller = pool.submit(poll)
        try:
            pool.submit(prompt).result()
        finally:
            done.set()
        poller.result()
