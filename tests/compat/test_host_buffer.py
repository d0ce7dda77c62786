"""Host memory and files."""

import ctypes
import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.support import MiB

only_fake = pytest.mark.parametrize("back_end", ["fake"])


@pytest.fixture
def values():
    return torch.randint(256, [70 * MiB + 3], dtype=torch.uint8)


@pytest.fixture
def mapped(comfy, values, tmp_path):
    values.numpy().tofile(tmp_path / "weights")
    return comfy.model_mmap.ModelMMAP(tmp_path / "weights")


def on_device(comfy, nbytes):
    place = comfy.vram_buffer.VRAMBuffer(nbytes, 0).get(nbytes)
    return place, comfy.torch.aimdo_to_tensor(place, comfy.device)


def test_a_mapped_file_keeps_its_contents_through_a_bounce_and_closes_with_its_object(comfy, values, tmp_path):
    values.numpy().tofile(path := tmp_path / "weights")
    mapped = comfy.model_mmap.ModelMMAP(str(path))
    descriptor, address = mapped.get_file_handle(), mapped.get()
    for _ in range(2):
        assert ctypes.string_at(address + 5, 100) == values[5:105].numpy().tobytes()
        assert isinstance(mapped.bounce(), bool) and mapped in {mapped}
    del mapped
    with pytest.raises(OSError):
        os.fstat(descriptor)
    (tmp_path / "empty").touch()
    for name, cause in ("empty", "it is empty"), ("missing", "missing"):
        with pytest.raises(RuntimeError, match=f"cannot map.*{cause}"):
            comfy.model_mmap.ModelMMAP(tmp_path / name)


def test_a_slice_is_read_into_a_chunk_and_on_to_the_device(comfy, mapped, values):
    buffer, nbytes = comfy.host_buffer.HostBuffer(0, 8 * MiB, 100 * MiB), len(values) - 1
    first, second = buffer.extend(1024, register=False), buffer.extend(size=nbytes)
    assert (first, second, buffer.size) == (buffer.get_raw_address(), first + 1024, 1024 + nbytes)
    place, tensor = on_device(comfy, nbytes)
    buffer.read_file_slice(
        mapped.get_file_handle(), 1, nbytes, offset=1024, stream=0, device_ptr=place[1], device=0
    )
    assert torch.equal(comfy.torch.hostbuf_to_tensor(buffer)[1024:], values[1:])
    assert torch.equal(tensor.cpu(), values[1:])
    buffer.read_file_slice(mapped.get_file_handle(), 0, 0, device=None)
    for offset, size, cause in (
        (len(values) - 5, 6, "the file ends"),
        (0, 1024 + nbytes + 1, "not in a host buffer"),
    ):
        with pytest.raises(RuntimeError, match=cause):
            buffer.read_file_slice(mapped.get_file_handle(), offset, size)


def test_files_are_read_to_the_device_and_written_from_it_and_from_the_host(comfy, mapped, values, tmp_path):
    place, tensor = on_device(comfy, len(values))
    with pytest.raises(RuntimeError, match="the file ends"):
        comfy.host_buffer.read_file_to_device(mapped.get_file_handle(), 1, len(values), 0, place[1], 0)
    for _ in range(3):
        tensor.zero_()
        comfy.host_buffer.read_file_to_device(mapped.get_file_handle(), 0, len(values), 0, place[1], 0, False)
        assert torch.equal(tensor.cpu(), values)
    with open(tmp_path / "copy", "wb") as file:
        comfy.host_buffer.write_device_to_file(file, 7, len(values), 0, place[1], 0)
        comfy.host_buffer.write_host_to_file(file, 0, 7, values.data_ptr())
    assert (tmp_path / "copy").read_bytes() == torch.cat([values[:7], values]).numpy().tobytes()
    with open(tmp_path / "copy", "rb") as file, pytest.raises(RuntimeError, match="cannot write"):
        comfy.host_buffer.write_host_to_file(file, 0, 7, values.data_ptr())


def test_it_is_a_stack(comfy):
    buffer = comfy.host_buffer.HostBuffer(100, 0, 1000)
    comfy.torch.hostbuf_to_tensor(buffer).fill_(5)
    buffer.extend(300, register=False)
    assert buffer.extend(500, reallocate=True, register=False) == buffer.get_raw_address() + 100
    for call in lambda: buffer.extend(401), lambda: buffer.truncate(600):
        with pytest.raises(RuntimeError, match="cannot"):
            call()
    buffer.truncate(100, do_unregister=False)
    assert comfy.torch.hostbuf_to_tensor(buffer).tolist() == [5] * 100
    buffer.truncate(0)
    assert buffer.get_raw_address() == len(comfy.torch.hostbuf_to_tensor(buffer)) == 0


@only_fake
def test_truncating_gives_back_ram_and_the_callers_own_page_locks(comfy, driver, mapped):
    buffer, process = comfy.host_buffer.HostBuffer(0, 0, 200 * MiB), psutil.Process()
    for _ in range(3):
        comfy.pager._device.backend.lock_host(buffer.extend(50 * MiB + 1024, register=False), 50 * MiB + 1024)
    comfy.torch.hostbuf_to_tensor(buffer).fill_(1)
    before = process.memory_info().rss
    buffer.truncate(100 * MiB + 2048)
    assert len(driver.locked) == 2 and before - process.memory_info().rss > 45 * MiB
    buffer.unregister(0), buffer.register(1024, 1024)
    place, _ = on_device(comfy, MiB)
    comfy.host_buffer.read_file_to_device(mapped.get_file_handle(), 0, MiB, 0, place[1], 0)
    del buffer, place
    comfy.host_buffer.cleanup_file_reader()
    assert not driver.leaks()


@pytest.mark.parametrize("back_end", ["hip"])
def test_a_buffer_that_dies_in_a_capture_is_unlocked_afterwards(comfy, rocm):
    before, buffer = rocm.state.locked_bytes, comfy.host_buffer.HostBuffer(4096)
    graph = comfy.control.record(SimpleNamespace(device=torch.device("cuda:0")))
    graph.pause(sync=True), rocm.set(capturing=1)
    del buffer
    assert rocm.state.locked_bytes == before + 4096
    graph.resume(sync=True), rocm.set(capturing=0)
    comfy.model_vbar.vbars_reset_watermark_limits()
    assert rocm.state.locked_bytes == before


@pytest.mark.parametrize("back_end", ["hip"])
def test_a_chunk_that_the_caller_has_unlocked_can_be_locked_again(comfy, rocm):
    before, buffer = rocm.state.locked_bytes, comfy.host_buffer.HostBuffer(4096)
    rocm.library.hipHostUnregister(ctypes.c_void_p(buffer.get_raw_address()))
    buffer.truncate(0, do_unregister=False)
    buffer.extend(4096)
    assert rocm.state.locked_bytes == before + 4096
