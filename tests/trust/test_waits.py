"""Every wait in the package has a scenario, which passes with it and fails without it."""

import ctypes
import importlib
import itertools
import sys
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic
from types import SimpleNamespace

import pytest
import torch

import aimdo
from aimdo import VBAR
from aimdo.backends import hip
from aimdo.backends.child import Child
from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms import glibc_aio
from aimdo.compat.pages import SavedPages
from aimdo.lab import calibration
from aimdo.lab.conformance import Script
from aimdo.lab.records import Hardware
from aimdo.lab.replay import Replay
from aimdo.models import access
from aimdo.pager import fault
from aimdo.settings import Settings
from aimdo.storage import aio, reader
from aimdo.storage.checkpoint import Checkpoint
from aimdo.storage.copies import InMemory
from aimdo.streaming.weight import Use
from tests.backends.fake_cuda import Refused, Status
from tests.backends.fake_kernels import give_gather_kernel
from tests.streaming.test_compression import Everything
from tests.streaming.test_graphs import by_the_compiler
from tests.streaming.test_routing import gathering_late
from tests.support import Activations, Chain, MiB, saved, streamer_of
from tests.trust import waits
from tests.trust.rig import LATE, OTHER_LATE, PAGE, READ_RING, WIDTH, rigged

DATA = bytes(range(128)) * (PAGE // 128)
SCENARIOS = {}

# These end a routine of machine code and a recording, or wait for other processes and not for the device.
NO_WAITS = ("aarch64.", "x86_64.", "recorder.record: finish", "dispatch.Operation._call: wait", "watch.")
NO_WAITS += ("takeover.Takeover._fill_groups: synchronize",)  # for a stream of diffusers', which needs a GPU


def needs(*sites):
    def register(scenario):
        SCENARIOS.update(dict.fromkeys(sites, scenario))
        return scenario

    return register


def written_late(rig):
    vbar = rig.pager.vbar(PAGE)
    region = vbar.alloc(PAGE)
    with region.pinned():
        rig.driver.write(LATE, region.address, DATA)
    return vbar, region


# Device memory


@needs("page_table.PageTable.unmap: wait", "last_users.LastUsers._wait_for_mark: finish")
def a_page_is_evicted_under_a_kernel(rig):
    vbar, _ = written_late(rig)
    vbar.evict(PAGE)


@needs("last_users.LastUsers.wait_for_device: synchronize", "last_users.LastUsers._wait_for_mark: wait_for_device")
def a_page_is_evicted_under_a_kernel_on_an_old_driver(rig):
    rig.backend.records_device = False
    a_page_is_evicted_under_a_kernel(rig)


def evict_under_a_layer(rig, current_stream, is_first):
    model, reference = rig.model(2)
    (vbar,) = rig.pager.vbars
    if not is_first:
        rig.launch_layers(model, reference, [0, 1])
        vbar.evict(PAGE), vbar.prioritize()
    rig.launch_layers(model, reference, [0, 1])
    rig.driver.current_stream = current_stream
    vbar.evict(2 * PAGE)


@needs("last_users.LastUsers._wait_on: finish")
def a_weight_is_evicted_under_a_kernel_whose_end_was_recorded(rig):
    evict_under_a_layer(rig, 0, is_first=False)


@needs("last_users.LastUsers._wait_on: finish 2")
def the_first_weight_is_evicted_under_a_kernel_on_this_stream(rig):
    evict_under_a_layer(rig, LATE, is_first=True)


@needs("last_users.LastUsers._wait_on: wait_for_device")
def the_first_weight_is_evicted_under_a_kernel_on_another_stream(rig):
    evict_under_a_layer(rig, 0, is_first=True)


def with_page_out(rig, save):
    device = rig.pager._device
    with device.lock.changing():
        table = device.open_table(PAGE, None, PAGE, SavedPages)
        table.belong_to(rig)
        table.save, region = save, table.alloc(PAGE, "page")
    fault(device, region), region.unpin()
    return VBAR(device, table, fault), region.address


@needs("pages.SavedPages.unmap: wait_for_device")
def a_client_saves_a_page_that_a_kernel_writes(rig):
    saved = []
    vbar, address = with_page_out(rig, lambda page: saved.append(rig.driver.read(address, PAGE)))
    rig.driver.write(LATE, address, DATA)
    vbar.evict(PAGE)
    assert saved == [DATA]


@needs("pages.SavedPages.unmap: wait_for_device 2")
def a_client_saves_a_page_with_a_late_copy(rig):
    vbar, address = with_page_out(rig, lambda page: rig.driver.expect(LATE, address, DATA))
    rig.driver.write(LATE, address, DATA)
    vbar.evict(PAGE)


@needs("pages.SavedPages.unmap: wait_for_device 3")
def a_client_uses_a_page_long_after_its_unpin(rig):
    vbar, address = with_page_out(rig, None)
    a_page_is_evicted_under_a_kernel(rig)
    rig.driver.write(LATE, address, DATA)
    vbar.evict(PAGE)


@needs("address_table.AddressTable._free: synchronize")
def an_address_table_is_freed_under_a_gather(rig):
    model, gather, _ = gathering_late(rig)
    gather([1, 2])
    model.forward.model.routing.close()


@needs("address_table.AddressTable._write: synchronize")
def an_address_table_is_written_on_two_streams(rig):
    model, gather, _ = gathering_late(rig)
    gather([1, 2], OTHER_LATE)
    weight = model.stack.aimdo_use.weight
    table = model.forward.model.routing.table(weight, 8)
    access.run([Use(weight, 0, PAGE)], lambda at: None)
    gather([0, 2], LATE)
    rig.driver.drain()
    assert rig.driver.read(table.address, 8) == weight.base().to_bytes(8, "little")


@needs("ring.Ring.lend: wait")
def the_ring_is_lent_under_a_copy_ahead(rig):
    model, reference = rig.model(4, resident=0)
    for _ in range(3):
        rig.launch_layers(model, reference, range(4), OTHER_LATE)
    ring = model.forward.model.streamer.ring
    address = ring.lend(object(), PAGE, LATE)
    rig.driver.write(LATE, address, DATA)
    rig.driver._run(LATE), rig.driver._run(ring.stream)
    rig.driver.expect(LATE, address, DATA)
    ring.take_back(LATE)
    rig.launch_layers(model, reference, range(4), OTHER_LATE)


@needs("ring.Ring.lend: wait 2")
def an_upload_follows_a_loan_of_a_part_of_the_ring_under_late_kernels(rig):
    rig.driver.new_streams_are_late = False
    model, reference = rig.model(4, resident=0)
    rig.launch_layers(model, reference, range(4))
    ring = model.forward.model.streamer.ring
    ring.lend(object(), PAGE, LATE), ring.take_back(LATE)
    rig.launch_layers(model, reference, [3])


@needs("addresses.AddressRange.release: synchronize")
def a_buffer_is_closed_under_a_kernel(rig):
    with rig.pager.buffer(PAGE) as buffer:
        rig.driver.write(LATE, buffer.get(PAGE).data_ptr(), DATA)


@needs("heap.Heap.trim: synchronize")
def the_heap_is_trimmed_under_a_kernel(rig):
    activations = Activations(rig.pager)
    address = activations.allocate(PAGE, LATE)
    rig.driver.write(LATE, address, DATA)
    activations.free(address)
    activations.heap.empty_cache()


# Weights


@needs("streamer.Streamer.await_uploads: wait")
def a_kernel_follows_a_late_upload(rig):
    rig.launch_layers(*rig.model(2), [0, 1], stream=0)


@needs("ring.Ring.claim: wait")
def a_kernel_follows_a_late_copy_into_the_ring(rig):
    rig.launch_layers(*rig.model(2, resident=0), [0, 1], stream=0)


@needs("ring.Ring._push: wait")
def the_ring_comes_round_to_a_late_kernel(rig):
    rig.driver.new_streams_are_late = False
    rig.launch_layers(*rig.model(8, resident=0), range(8))


@needs("streamer.Streamer.stream: finish")
def the_ring_is_free_after_a_use(rig):
    rig.launch_layers(*rig.model(1, resident=0), [0])
    rig.assert_at_rest()


@needs("ring.Ring._start_afresh: synchronize")
def the_ring_starts_afresh_under_a_late_kernel(rig):
    rig.driver.new_streams_are_late = False
    model, reference = rig.model(3, resident=0)
    rig.launch_layers(model, reference, [0])
    with suppress(ZeroDivisionError):
        access.run([model.layers[1].weight.aimdo_use], lambda at: 1 / 0)
    access.run([model.layers[2].weight.aimdo_use], lambda at: None)


@needs("streamer.Streamer._upload: synchronize")
def a_weight_is_edited_through_its_state_dict_under_a_late_kernel(rig):
    rig.driver.new_streams_are_late = False
    model, reference = rig.model(1)
    alias = model.state_dict()["layers.0.weight"]
    rig.launch_layers(model, reference, [0])
    alias.add_(1), reference.layers[0].weight.add_(1)
    rig.launch_layers(model, reference, [0])


@needs("streamer.Streamer.invalidate: synchronize")
def a_weight_is_edited_in_place_under_a_late_kernel(rig):
    model, reference = rig.model(1)
    rig.launch_layers(model, reference, [0])
    model.layers[0].weight.add_(1)


# Host memory


@needs("host_cache.HostCache.unlock: synchronize")
def the_cache_shrinks_under_a_late_upload(rig):
    model, reference = rig.model(2, "cached file")
    rig.launch_layers(model, reference, [0, 1])
    aimdo.init("cpu", host_budget=1)


def host_buffer(rig):
    rig.patch.setattr("aimdo.compat.state.devices", lambda: [rig.pager._device])
    return importlib.import_module("comfy_aimdo.host_buffer")


@needs("host_buffer._Memory.unlock_from: synchronize")
def a_host_buffer_is_unlocked_under_a_late_upload(rig):
    memory, buffer = host_buffer(rig)._Memory(PAGE), rig.pager.buffer(PAGE)
    memory.grow(PAGE, 0)
    rig.backend.lock_host(memory.address, PAGE)
    memory.starts.add(0)
    rig.backend.upload(buffer.get(PAGE).data_ptr(), memory.address, PAGE, LATE)
    memory.unlock_from(0)


def through_a_read_ring(rig, between):
    """Upload twice what the ring holds, in two halves."""
    ring, buffer = reader.ReadRing(rig.backend, reader.Threads(), READ_RING), rig.pager.buffer(2 * READ_RING)
    source = torch.arange(2 * READ_RING // 4, dtype=torch.int32)
    target = buffer.get(source.nbytes)
    rig.patch.setattr(reader.Threads, "submit", LateThreads(rig).submit)
    try:
        for start in 0, READ_RING:
            piece = reader.Piece(InMemory(source.data_ptr(), source), start, READ_RING)
            ring.upload(piece, target.data_ptr() + start, LATE)
            between(ring)
    finally:
        rig.driver.drain()
    assert torch.equal(target.view(torch.int32), source)


@needs("reader.ReadRing.upload: finish")
def the_read_ring_comes_round_to_a_late_copy(rig):
    through_a_read_ring(rig, lambda ring: None)


@needs("reader.ReadRing.reset: synchronize")
def the_read_ring_starts_afresh_under_a_late_copy(rig):
    through_a_read_ring(rig, reader.ReadRing.reset)


# Threads and processes


class LateThreads:
    """Threads that have begun each task, so that it cannot be cancelled, and end it only when it is waited for."""

    def __init__(self, rig, module=reader):
        self.at_work = {}
        rig.patch.setattr(module, "wait", lambda futures: [self._end(future) for future in futures])

    def submit(self, work, *args):
        future = Future()
        future.set_running_or_notify_cancel()
        future.result = lambda: self._end(future)
        self.at_work[future] = work, args
        return future

    def _end(self, future):
        work, args = self.at_work.pop(future, (lambda: None, ()))
        return work(*args)


@needs("reader.Threads.spread: wait")
def one_of_several_reads_fails(rig):
    threads = LateThreads(rig)
    with suppress(ZeroDivisionError):
        reader.Threads.spread(threads, lambda start, count: 1 / start, 3, chunk=1)
    assert not threads.at_work


@needs("reader.ReadRing._cancel: wait")
def a_read_ahead_is_given_up(rig):
    threads, source = LateThreads(rig), Mapping(PAGE)
    ring = reader.ReadRing(rig.backend, threads, READ_RING)
    ring.expect([reader.Piece(InMemory(source.address, source), 0, PAGE)])
    ring.close()
    assert not threads.at_work


@needs("host_buffer._Memory.shrink: wait")
def a_host_buffer_shrinks_while_it_is_warmed(rig):
    module = host_buffer(rig)
    threads, memory = LateThreads(rig, module), module._Memory(8 * MiB)
    rig.patch.setattr(module.transfers, "threads", threads)
    memory.grow(PAGE, prewarm=6 * MiB)
    memory.shrink(0)
    assert not threads.at_work


@needs("aio.Read.cancel: _wait", "aio.Read.result: _wait")
def reads_on_glibcs_threads_end(rig):
    if not glibc_aio.library():
        pytest.skip("needs glibc")
    stored = Checkpoint(saved(Chain(1, WIDTH), rig.folder / "one.safetensors")).tensors["layers.0.weight"]
    requests, target = aio.Aio(2, 2), Mapping(2 * PAGE)
    first, second = (requests.start(stored, 0, PAGE, target.address + at) for at in (0, PAGE))
    first.result(), second.cancel()
    unfinished = len(requests._descriptors)
    first._wait(), second._wait()
    assert not unfinished


@needs("child.Child.next: wait")
def a_child_ends_without_a_report(rig):
    with Child("sys", "exit", "no", lifetime=60) as child, suppress(ChildProcessError):
        child.next(monotonic() + 60)
    assert child.status == 1


@needs("child.Child.__exit__: wait")
def a_child_is_killed(rig):
    with Child("threading", "Event().wait", lifetime=60) as child:
        pass
    status = child._process.returncode
    child._process.wait()
    assert status is not None


# Back ends


def both_back_ends(rig):
    """The calls that matter here differ between the two drivers only in their prefix."""
    amd = object.__new__(hip.HipBackend)
    amd._call = lambda name, *args: rig.backend._call(getattr(rig.driver, name.replace("hip", "cu")), *args)
    return rig.backend, amd


@needs("cuda.CudaBackend.download: StreamSynchronize", "hip.HipBackend.download: StreamSynchronize")
def a_download_follows_a_late_kernel(rig):
    for backend in both_back_ends(rig):
        (_, region), target = written_late(rig), ctypes.create_string_buffer(PAGE)
        rig.backend.lock_host(ctypes.addressof(target), PAGE)
        backend.download(ctypes.addressof(target), region.address, PAGE, LATE)
        found = target.raw
        rig.backend.synchronize(), rig.backend.unlock_host(ctypes.addressof(target))
        rig.driver.drain()
        assert found == DATA


@needs(
    *(f"{kind}.seconds_between: finish{n}" for kind in ("cuda.CudaBackend", "hip.HipBackend") for n in ("", " 2"))
)
def timers_on_two_late_streams_are_read(rig):
    for backend in both_back_ends(rig):
        first, second = (rig.backend.create_event(timed=True) for _ in range(2))
        rig.backend.record(first, LATE), rig.backend.record(second, OTHER_LATE)
        assert backend.seconds_between(first, second) >= 0


@needs("hip.try_mapping: synchronize")
def the_probe_starts_the_device_before_its_short_time_limit_begins(rig):
    happened = []
    backend = SimpleNamespace(
        **dict.fromkeys(["synchronize", "self_test_in_process"], lambda: happened.append("device"))
    )
    rig.patch.setattr(hip, "HipBackend", lambda index, binding: backend)
    rig.patch.setattr(hip, "Binding", str)
    rig.patch.setattr(hip, "report", happened.append)
    hip.try_mapping(str(rig.folder / "absent"), "0")
    assert happened.index("device") < happened.index(True)


# Measurements


@needs("calibration.measure: synchronize", "calibration._copy: synchronize")
def the_link_is_measured_behind_a_long_kernel(rig):
    ticks, delays = itertools.count(), []
    rig.patch.setattr(calibration, "perf_counter", lambda: next(ticks) + sum(delays))
    for name, value in ("_BYTES", PAGE), ("_ROUNDS", 1), ("_COPIES", 1):
        rig.patch.setattr(calibration, name, value)
    rig.driver.late.add(0)
    rig.driver.launch(0, lambda: delays.append(1000))
    assert calibration.measure(rig.pager._device) == (PAGE, 1, 1)


@needs("recorder.Recorder.start: synchronize")
def a_recording_starts_on_an_idle_device(rig):
    """Its first timer must have no lag, because all later lags count from that one."""
    rig.patch.setattr(calibration, "measure", lambda *arguments: (1e9, 0, 0))
    rig.driver.late.add(0)
    earlier = [object()]
    rig.driver.launch(0, earlier.clear)
    with aimdo.record():
        assert not earlier


@needs("lane.Lane.upload: wait", "lane.Lane.upload: wait 2")
def an_upload_in_a_graph_comes_between_the_last_user_of_its_buffer_and_its_own(rig):
    give_gather_kernel(rig.driver, rig.patch)
    assert by_the_compiler(rig, room=10).is_right()


# Compression


def compressing(rig, resident, steps):
    rig.allow_compression()
    model, reference = rig.model(12, resident=resident)
    for _ in range(steps):
        rig.launch_layers(model, reference, range(12))
    return model, reference


@needs("survey.Survey.results: finish", "packed_copies.PackedCopies.make_from_slot: wait")
def counts_and_packed_bytes_go_to_the_host_after_their_kernels(rig):
    model, reference = compressing(rig, resident=0, steps=1)
    aimdo.init("cpu", policy=Everything)
    rig.launch_layers(model, reference, range(12))
    assert model.layers[0].weight.aimdo_use.weight.encoding.is_compressed
    rig.driver._run(streamer_of(rig.pager).stream_to_host())
    rig.launch_layers(model, reference, range(12))
    assert rig.pager.stats().compressed_host_bytes


@needs("repacking.compress_in_place: synchronize", "repacking.compress_in_place: wait_for_device")
def weights_move_after_their_last_users_and_before_their_next(rig):
    rig.pager.policy = Everything()
    model, reference = compressing(rig, resident=None, steps=0)
    for order, stream in (range(12), OTHER_LATE), ([], LATE), (range(12), OTHER_LATE):
        rig.launch_layers(model, reference, order, stream)
    rig.driver._run(OTHER_LATE)
    assert rig.pager.stats().compressed_bytes


@needs("streamer.Streamer._await_packing: wait")
def another_stream_waits_for_a_weight_to_be_packed(rig):
    model, reference = compressing(rig, resident=11, steps=4)
    rig.pager.vbars[0].evict(12 * PAGE)
    for stream in OTHER_LATE, LATE:
        rig.launch_layers(model, reference, range(12), stream)


@needs("cuda.CudaBackend._set_access: synchronize")
def queued_work_keeps_a_page_from_becoming_resident(rig):
    real = rig.driver._cuMemSetAccess

    def as_wsl_does(*arguments):
        if rig.driver._queues[LATE]:
            raise Refused(Status.CUDA_ERROR_NOT_READY)
        real(*arguments)

    vars(rig.driver).pop("cuMemSetAccess", None)
    rig.driver._cuMemSetAccess = as_wsl_does
    rig.driver.launch(LATE, lambda: None)
    assert rig.pager.vbar(PAGE).alloc(PAGE).fault()


def replayed(hardware, warm_up, device_us):
    script = Script(hardware)
    script.steps(script.model("model", [2 * MiB]), device_us=device_us)
    replay = Replay(script.trace, hardware, Settings().updated(budget=64 * MiB, headroom=0), 1.0, own_pages=True)
    replay.run(script.trace.events if warm_up else [], script.trace.events)
    return replay


@needs("replay.Replay.run: synchronize")
def a_simulation_counts_from_the_end_of_its_warm_up(rig):
    assert replayed(Hardware(), warm_up=True, device_us=1e6).start_us >= 1e6


def test_a_simulated_copy_without_overlap_holds_up_the_host():
    assert replayed(Hardware(link=2 * MiB, overlaps=False), warm_up=False, device_us=0)._backend.host >= 1e6


@pytest.fixture(autouse=True)
def comfy_aimdo(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    aimdo.compat.install()


def play(scenario, folder, without=None):
    with rigged(folder) as rig, pytest.MonkeyPatch.context() as patch:
        if without:
            waits.take_out(without, patch)
        scenario(rig)
        rig.driver.drain()


def test_every_wait_has_a_scenario():
    assert {name for name in waits.sites() if not name.startswith(NO_WAITS)} == set(SCENARIOS)


@pytest.mark.parametrize("site", SCENARIOS)
def test_a_scenario_passes_with_its_wait_and_fails_without(tmp_path, site):
    play(SCENARIOS[site], tmp_path)
    # With no slot to read into, the read ring finds its queue empty. A timer that is not reached cannot be read.
    symptoms = {"reader.ReadRing.upload": IndexError, "seconds_between": aimdo.DriverError}
    with pytest.raises(next((error for place, error in symptoms.items() if place in site), AssertionError)):
        play(SCENARIOS[site], tmp_path, without=waits.sites()[site])
