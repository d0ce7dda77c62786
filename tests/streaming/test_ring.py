"""Streaming: ahead of the compute, within bounds, and right whatever the order or the timing."""

import gc
import random
import sys
from unittest import mock

import pytest
import torch

import aimdo
from aimdo.models import access, view
from aimdo.models.patches import run_step
from aimdo.streaming.weight import Use
from tests.support import LAYER, ROOT, Chain, allow, inputs, offloaded, streamer_of, uploads


def test_copies_run_ahead_of_use_and_across_the_end_of_a_step(pager):
    model, _ = offloaded(pager, Chain(), share=0)
    x, leads = inputs(pager), []
    for _ in range(2):
        model(x)
    assert pager.stats().uploaded_bytes == (2 * 12 + 4) * LAYER
    model(x, between=lambda index: leads.append(pager.stats().uploaded_bytes // LAYER - 2 * 12 - index))
    assert leads == [4] * 12 and pager.stats().staging_bytes == 4 * LAYER


def test_a_steady_step_neither_checks_its_copies_again_nor_makes_views(pager):
    model, reference = offloaded(pager, Chain(14), share=0)
    x = inputs(pager)
    for _ in range(6):
        model(x)
    with (
        mock.patch.object(Use, "will_be_streamed", autospec=True, side_effect=Use.will_be_streamed) as asked,
        mock.patch.object(view, "tensor_at", side_effect=view.tensor_at) as viewed,
    ):
        assert torch.equal(model(x), reference(x))
    assert not viewed.called and 14 <= asked.call_count < 3 * 14


def test_copies_ahead_are_planned_anew_as_soon_as_a_weight_is_evicted(host):
    host.policy = "watermark"
    (model, reference), x = offloaded(host, Chain(), share=0.7), inputs(host)
    for _ in range(3):
        model(x)

    def evict(index):
        if index == 10:
            host.vbars[0].set_watermark(0)

    assert torch.equal(model(x, between=evict), reference(x))
    ahead = [slot.contents[0] for slot in streamer_of(host).ring._ahead]
    assert ahead == [layer.weight.aimdo_use.weight.identity for layer in model.layers[:4]]


def test_the_order_of_a_method_other_than_forward_is_learned_too(pager):
    model, _ = offloaded(pager, Chain(), share=0)
    for _ in range(3):
        Chain.forward(model, inputs(pager))
    assert pager.stats().uploaded_bytes == (3 * 12 + 4) * LAYER


def test_any_order_is_right_and_an_order_that_cannot_be_learned_wastes_little(pager):
    model, reference = offloaded(pager, Chain(16), share=0.25)
    x, rng = inputs(pager), random.Random(0)
    orders = [range(16)] * 3 + [range(0, 16, 2), range(15, -1, -1), [3, 3, 9, 3], [], range(16)]
    for order in orders:
        assert torch.equal(model(x, order), reference(x, order))
    orders = [rng.sample(range(16), 16) for _ in range(20)]
    assert uploads(pager, lambda: [model(x, order) for order in orders]) < 1.3 * 20 * 12 * LAYER


def test_the_ring_grows_for_one_large_use_and_shrinks_again(pager):
    model, _ = offloaded(pager, Chain(), share=0)
    x, weights = inputs(pager), [layer.weight for layer in model.layers]
    model(x)
    assert torch.cat(weights).shape[0] == 12 * 1024 and pager.stats().staging_bytes >= 12 * LAYER
    for _ in range(5):
        model(x)
    assert pager.stats().staging_bytes == 4 * LAYER
    pager.vbars[0].prioritize()
    for _ in range(5):
        model(x)
    assert pager.stats().staging_bytes == 0


@pytest.mark.parametrize("late", ["copies", "kernels", "both"])
def test_every_kernel_reads_its_own_weight_whichever_stream_is_late(fake, driver, late):
    driver.new_streams_are_late = late != "kernels"
    driver.late |= set() if late == "copies" else {101, 102}
    model, _ = offloaded(fake, Chain(10), share=0.3)
    for index, layer in enumerate(model.layers):
        layer.weight.data.view(torch.uint8).copy_(torch.tensor(index))
    paged, seen, wanted = model.forward.model, [], []

    def step(order):
        for index in order:
            wanted.append(index)

            def work(addresses, index=index):
                driver.launch(driver.current_stream, lambda: seen.append((index, driver.read(addresses[0], 1)[0])))

            access.run([model.layers[index].weight.aimdo_use], work)

    for lap in range(8):
        driver.current_stream = 102 - lap % 2
        run_step(paged, step, (range(10) if lap != 5 else [9, 2, 7, 7, 0],), {})
    fake._device.backend.synchronize()
    assert sorted(seen) == [(index, index) for index in sorted(wanted)]


@pytest.mark.gpu
@pytest.mark.parametrize("late", ["copies", "kernels"])
def test_slow_copies_slow_kernels_changing_streams_and_changing_order_on_the_gpu(cuda, late):
    model, reference = offloaded(cuda, Chain(), share=0.25)
    x, streams = inputs(cuda), [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    copies = torch.cuda.ExternalStream(streamer_of(cuda).ring.stream)
    orders = [range(12)] * 4 + [range(0, 12, 3), range(11, -1, -1), range(12), range(12)]
    expected, outputs = [reference(x, order) for order in orders], []
    torch.cuda.synchronize()

    def delay(index):
        with torch.cuda.stream(copies if late == "copies" else None):
            torch.cuda._sleep(3_000_000)

    for lap, order in enumerate(orders):
        with torch.cuda.stream(streams[lap % 3]):
            outputs.append(model(x, order, between=delay))
    torch.cuda.synchronize()
    assert all(map(torch.equal, outputs, expected))


def assert_sound(pager, model, x, expected):
    pager.check()
    assert (
        pager.stats().pinned_pages == 0 and not pager._device.staging.pinned and not pager._device.budget.callers
    )
    assert not torch.is_grad_enabled()
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("grad", [False, True], ids=["fast path", "dispatch"])
def test_an_exception_in_any_layer_leaves_nothing_behind(pager, monkeypatch, error, grad):
    model, reference = offloaded(pager, Chain(8))
    x = inputs(pager)
    expected = reference(x)
    allow(pager, 6 * LAYER)
    for layer in model.layers:

        def fail(address, error=error):
            raise error

        model(x)
        layer.weight.drop_device_tensors()
        with monkeypatch.context() as patch, pytest.raises(error), torch.set_grad_enabled(grad):
            patch.setattr(type(layer.weight), "device_tensor_at", failing_for(layer.weight, fail))
            model(x)
        assert_sound(pager, model, x, expected)
    pager.vbars[0].evict("1TiB")
    assert pager.stats().resident_bytes == 0


def failing_for(weight, fail):
    """`device_tensor_at` runs while the weight is pinned, or has its slot."""
    real = type(weight).device_tensor_at
    return lambda self, address: (
        fail(address) if self.aimdo_use.weight is weight.aimdo_use.weight else real(self, address)
    )


def test_ctrl_c_at_the_start_or_end_of_any_function_leaves_nothing_behind(fake):
    model, reference = offloaded(fake, Chain(3, width=128))
    fake.vbars[0].set_watermark(0)
    other, _ = offloaded(fake, Chain(1, width=128))
    x = torch.randn(1, 128)
    expected = reference(x)

    def interrupt_at(moment):
        def profile(frame, event, argument):
            nonlocal moment
            ours = frame.f_code.co_filename.startswith(str(ROOT / "aimdo"))
            held_off = not gc.isenabled() or "interrupts" in frame.f_code.co_filename
            if ours and not held_off and event in ("call", "c_return"):
                moment -= 1
                if moment < 0:
                    raise KeyboardInterrupt

        return profile

    for moment in range(100_000):
        fake.vbars[-1].prioritize()
        fake.vbars[0].set_watermark(0 if moment % 2 else "1GiB")
        sys.setprofile(interrupt_at(moment // 2))
        try:
            model(x), other(x)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert_sound(fake, model, x, expected)
    assert moment > 200


def test_a_weight_whose_pages_cannot_be_mapped_is_streamed(fake, driver):
    model, reference = offloaded(fake, Chain(4))
    x = inputs(fake)
    driver.fail("cuMemSetAccess", after=3, times=2)
    assert torch.equal(model(x), reference(x)) and fake.stats().staging_bytes


@pytest.mark.parametrize("after", range(6))
def test_a_failed_upload_is_named_and_never_taken_for_done(fake, driver, after):
    model, reference = offloaded(fake, Chain(6), share=0.5)
    x = inputs(fake)
    driver.fail("cuMemcpyHtoDAsync", after=after)
    with pytest.raises(aimdo.DriverError, match="cuMemcpyHtoDAsync"):
        model(x)
    assert_sound(fake, model, x, reference(x))


def test_a_failed_operation_leaves_no_pin_in_a_layout_that_it_has_replaced(host):
    model = aimdo.offload(Chain(2), device="cpu")
    first, second = (layer.weight for layer in model.layers)
    second.data = torch.randn(512, 1024)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        first @ second
    aimdo.release(model)
    assert (host.stats().resident_bytes, host.stats().pinned_pages) == (0, 0)
