import ctypes

import pytest
import torch

import aimdo
from tests.support import LAYER, Chain, allow, from_file, inputs, offloaded


@pytest.fixture(autouse=True)
def verifying(monkeypatch):
    monkeypatch.setenv("AIMDO_VERIFY", "1")


@pytest.mark.hip_too
def test_two_models_that_evict_each_other_keep_their_bytes(pager, tmp_path):
    pairs, x = [offloaded(pager, Chain(4)), from_file(pager, tmp_path / "a.safetensors", 4)], inputs(pager)
    expected = [reference(x) for _, reference in pairs]
    allow(pager, 6 * LAYER)
    pager.policy = "spread"
    for _ in range(25):
        assert all(torch.equal(model(x), right) for (model, _), right in zip(pairs, expected, strict=True))
    assert pager.stats().uploaded_bytes > 50 * LAYER


@pytest.mark.parametrize("share", [0, 1], ids=["streamed", "resident"])
def test_a_first_write_that_the_driver_drops_is_noticed_and_made_good(hip, rocm, share):
    (model, reference), x = offloaded(hip, Chain(2), share), inputs(hip)
    rocm.set(lost_writes=1)
    with pytest.raises(aimdo.DriverError, match=r"'layers\.0\.weight' of Chain differs on cpu from its source"):
        model(x)
    assert not hip.stats().pinned_pages and torch.equal(model(x), reference(x))


def test_without_the_variable_the_same_goes_unnoticed(rocm, monkeypatch):
    monkeypatch.delenv("AIMDO_VERIFY")
    pager = aimdo.init("cpu")
    (model, reference), x = offloaded(pager, Chain(2)), inputs(pager)
    rocm.set(lost_writes=1)
    assert not torch.equal(model(x), reference(x))


def test_memory_that_changes_later_is_noticed_with_the_place(pager):
    (model, reference), x = offloaded(pager, Chain(2)), inputs(pager)
    model(x)
    junk, region = ctypes.create_string_buffer(b"\xff" * 8), model.layers[1].weight.aimdo_use.weight.region
    pager._device.backend.upload(region.address + 4002, ctypes.addressof(junk), 8, 0)
    pager._device.backend.synchronize()
    with pytest.raises(aimdo.DriverError, match=r"layers\.1\.weight.*first at byte 4002"):
        model(x)
    assert torch.equal(model(x), reference(x))
