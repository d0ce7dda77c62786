"""Where virtual memory is missing, fails its self-test or is switched off."""

import pytest
import torch
from torch import nn

import aimdo
from tests.backends.fake_cuda import FakeBackend, Status
from tests.support import LAYER, PAGE, WIDTH, Chain, allow, from_file, inputs, offloaded, paged, touch, uploads

pytestmark = pytest.mark.hip_too


@pytest.fixture
def switched_off(monkeypatch):
    monkeypatch.setenv("AIMDO_VIRTUAL_MEMORY", "0")


def runs_and_says_once(driver, caplog, reason):
    pager = aimdo.init("cpu", page_size=PAGE, budget=8 * LAYER)
    driver.new_streams_are_late = False
    for _ in range(2):
        (model, reference), x = offloaded(pager, Chain()), inputs(pager)
        assert all(torch.equal(model(x), reference(x)) for _ in range(3)) and pager.stats().resident_bytes
    (message,) = caplog.messages
    assert reason in message and "ordinary allocations" in message
    pager.close()
    assert not driver.leaks()


@pytest.mark.parametrize("status", [Status.CUDA_ERROR_NOT_SUPPORTED, Status.CUDA_ERROR_OUT_OF_MEMORY])
@pytest.mark.parametrize("call", ["cuMemAddressReserve", "cuMemCreate", "cuMemMap", "cuMemSetAccess"])
def test_a_step_that_the_driver_refuses_is_named(driver, caplog, call, status):
    driver.fail(call, times=1000, status=status)
    runs_and_says_once(driver, caplog, f"{call} failed on cpu: {status.name}")


def test_a_driver_that_reserves_a_page_but_not_a_model(driver, caplog):
    driver.fail("cuMemAddressReserve", after=1, times=1000, status=Status.CUDA_ERROR_OUT_OF_MEMORY)
    runs_and_says_once(driver, caplog, "cuMemAddressReserve failed")


def test_a_driver_that_claims_none(driver, caplog):
    driver.attributes["VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED"] = 0
    driver.fail("cuMemGetAllocationGranularity")
    runs_and_says_once(driver, caplog, "the driver says that it has none")


def test_a_write_that_is_lost_at_start_up(driver, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(FakeBackend, "upload", lambda *args: None)
        aimdo.init("cpu")
    runs_and_says_once(driver, caplog, "did not keep what was written")


def test_the_variable_forces_it(switched_off, driver, caplog):
    runs_and_says_once(driver, caplog, "AIMDO_VIRTUAL_MEMORY is off")
    assert not driver.calls["cuMemAddressReserve"]


def test_an_unreadable_variable_is_named(monkeypatch):
    monkeypatch.setenv("AIMDO_VIRTUAL_MEMORY", "maybe")
    with pytest.raises(ValueError, match=r"AIMDO_VIRTUAL_MEMORY is 'maybe'\. Set it to 1 or 0"):
        aimdo.init("cpu")


def test_a_full_card_is_not_taken_for_one_without_virtual_memory(driver):
    driver.taken = driver.total
    with pytest.raises(torch.OutOfMemoryError, match="no room for one page"):
        aimdo.init("cpu")


@pytest.mark.parametrize("policy", ["auto", "watermark", "lru"])
def test_models_stay_resident_displace_each_other_and_keep_the_budget(switched_off, pager, policy, tmp_path):
    pairs, x = [offloaded(pager, Chain()), from_file(pager, tmp_path / "a.safetensors")], inputs(pager)
    expected = [reference(x) for _, reference in pairs]
    allow(pager, 16 * LAYER)
    pager.policy = policy
    for index in 0, 1, 0, 1:
        model = pairs[index][0]
        assert all(torch.equal(model(x), expected[index]) for _ in range(6))
        assert uploads(pager, lambda model=model: model(x)) == 0 and pager.stats().used_bytes <= pager.budget
    allow(pager, 8 * LAYER)
    assert all(torch.equal(model(x), expected[1]) for _ in range(4))
    assert uploads(pager, lambda: model(x)) > 0 and not pager._device.has_virtual_memory


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.Parameter(torch.randn(4, WIDTH, WIDTH))

    def forward(self, x):
        return x @ self.experts[1] + x @ self.experts[3] + self.experts.sum(0)[0]


@pytest.mark.parametrize("share", [0, 1])
def test_slices_and_edits(switched_off, pager, share):
    (model, reference), x = offloaded(pager, Experts(), share), inputs(pager)
    for _ in range(3):
        assert torch.equal(model(x), reference(x))
        for each in model, reference:
            each.experts[1].mul_(2)


def test_the_drivers_rounding_counts_against_the_budget(switched_off, fake):
    aimdo.offload(Chain(4, width=730), device="cpu")
    assert PAGE < 4 * 730**2 and fake.vbars[0].size == 4 * 2 * PAGE


def test_an_allocation_that_fails_is_a_refusal(switched_off, fake, driver):
    driver.new_streams_are_late = False
    (model, reference), x = offloaded(fake, Chain()), inputs(fake)
    driver.fail("cuMemAlloc", after=3, status=Status.CUDA_ERROR_OUT_OF_MEMORY)
    assert all(torch.equal(model(x), reference(x)) for _ in range(3))


def test_a_vbar_by_hand_refuses_every_fault_and_a_buffer_is_allocated_whole(switched_off, pager):
    assert touch(*paged(pager, 2)[1]) == [False, False]
    buffer = pager.buffer(3 * PAGE)
    small = buffer.get(10).fill_(7)
    assert buffer.size == 3 * PAGE and torch.equal(buffer.get(2 * PAGE)[:10], small)
    with pytest.raises(torch.OutOfMemoryError, match="takes its whole max_size"):
        pager.buffer(2 * pager._device.budget.total).get(1)
