"""How weights and torch's memory share a device. The real heap plays torch, on the fake driver."""

import contextlib
import functools

import pytest
import torch

import aimdo
from aimdo.errors import NoRoom
from tests.support import LAYER, Activations, Chain, MiB, counting, inputs, offloaded, paged, touch, uploads


@pytest.fixture
def activations(fake):
    return Activations(fake)


def test_idle_cache_goes_before_weights_do(fake, activations):
    fake.budget = 128 * MiB
    vbar, regions = paged(fake, 16)
    touch(*regions)
    activations.spike(96 * MiB)
    activations.allocate(80 * MiB, stream=5)
    assert vbar.resident_bytes == 32 * MiB


def test_idle_cache_goes_before_a_fault_is_refused(fake, activations):
    fake.budget = 128 * MiB
    activations.spike(128 * MiB)
    assert all(touch(*paged(fake, 16)[1]))


def test_a_hopeless_request_spares_the_weights(fake, activations):
    fake.budget = 64 * MiB
    vbar, regions = paged(fake, 16)
    touch(*regions)
    with pytest.raises(NoRoom, match=r"room for 80.0 MiB on cpu: budget 64.0 MiB"):
        activations.allocate(80 * MiB)
    assert vbar.resident_bytes == 32 * MiB


@pytest.mark.parametrize("streams", [[0], [0, 5]])
@pytest.mark.parametrize("announced", [True, False], ids=["forward", "another method"])
def test_a_steady_loop_with_activations_neither_maps_nor_trims(fake, activations, streams, announced):
    chain, _ = offloaded(fake, Chain(24))
    model = chain if announced else functools.partial(Chain.forward, chain)
    fake.budget = 144 * MiB

    def between(index):
        activations.free(activations.allocate((5 + 2 * index) * MiB, streams[index % len(streams)]))

    for _ in range(5 if announced else 10):  # laps are noticed only once weights are refused
        model(inputs(fake), between=between)
    with counting(fake._device.backend, "map", "unmap", "synchronize") as calls:
        streamed = [uploads(fake, lambda: model(inputs(fake), between=between)) for _ in range(12)]
    assert not calls and min(streamed) > 0
    assert fake.stats().peak_bytes <= fake.budget


def test_what_torch_did_before_the_first_step_causes_no_trim_later(fake, activations):
    for _ in range(20):
        activations.spike(32 * MiB)
    model, _ = offloaded(fake, Chain(24))
    fake.budget = 96 * MiB
    model(inputs(fake), between=lambda index: activations.spike(32 * MiB))
    with counting(activations.account, "trim") as calls:
        for _ in range(8):
            model(inputs(fake), between=lambda index: activations.spike(32 * MiB))
    assert not calls


@pytest.mark.parametrize("policy", ["auto", "spread", "watermark"])
@pytest.mark.parametrize("later", [16 * MiB, 32 * MiB])
def test_only_auto_leaves_torch_a_cache_that_has_grown_back_smaller(fake, activations, policy, later):
    aimdo.init(fake.device, policy=policy)
    model, reference = offloaded(fake, Chain(24))
    fake.budget, x = 64 * MiB, inputs(fake)
    with counting(activations.account, "trim") as calls:
        output = model(x, between=lambda index: activations.spike(later if calls["trim"] else 32 * MiB))
    assert torch.equal(output, reference(x))
    assert calls["trim"] == 1 if (policy, later) == ("auto", 16 * MiB) else calls["trim"] > 2
    assert fake.stats().peak_bytes <= fake.budget


def test_a_trim_between_steps_does_not_stop_the_next_step_from_trimming(fake, activations):
    model, _ = offloaded(fake, Chain(12))
    activations.spike(128 * MiB)
    fake.budget = 64 * MiB
    activations.spike(48 * MiB)
    model(inputs(fake))
    assert fake.stats().resident_bytes == 12 * LAYER


@pytest.mark.parametrize("is_expected", [False, True])
def test_growth_that_is_expected_costs_weights_and_no_trim(fake, activations, is_expected):
    model, _ = offloaded(fake, Chain(24))
    fake.budget = 96 * MiB

    def step(*sizes):
        model(inputs(fake), between=lambda index: [activations.spike(each * MiB) for each in sizes])

    for _ in range(8):
        step(16)
    if is_expected:
        fake._device.budget.expect_growth()
    with counting(activations.account, "trim") as calls:
        step(16, 24)
    assert bool(calls) != is_expected and fake.stats().peak_bytes <= fake.budget


def test_a_cache_from_before_the_first_step_goes_once_weights_need_the_room(fake, activations):
    activations.spike(48 * MiB)
    (first, _), (second, _) = offloaded(fake, Chain(2)), offloaded(fake, Chain(12))
    fake.budget = 64 * MiB
    first(inputs(fake))
    assert [uploads(fake, lambda: second(inputs(fake))) for _ in range(8)][-1] == 0


def test_room_is_kept_for_activations_when_the_user_empties_the_cache_between_steps(fake, activations):
    model, _ = offloaded(fake, Chain(16))
    fake.budget = 96 * MiB
    signatures = []
    for _ in range(8):
        model(inputs(fake), between=lambda index: activations.spike(48 * MiB) if index == 15 else None)
        activations.heap.empty_cache()
        signatures.append(next(fake._device.signatures))
    assert signatures[-1] - signatures[3] == 4  # no weight got a new one in between


@pytest.mark.parametrize("within_a_step", [True, False])
def test_uploads_return_to_zero_after_a_spike(fake, activations, within_a_step):
    model, _ = offloaded(fake, Chain(12))
    fake.budget = 12 * LAYER + 16 * MiB

    def step(nbytes=MiB * 8):
        return uploads(fake, lambda: model(inputs(fake), between=lambda index: activations.spike(nbytes)))

    assert [step() for _ in range(3)] == [12 * LAYER, 0, 0]
    step(48 * MiB) if within_a_step else activations.spike(48 * MiB)
    later = [step() for _ in range(10)]
    assert later[0] > 0 and later[-3:] == [0, 0, 0]


def test_one_layer_can_have_nearly_everything_and_the_model_survives_asking_for_more(fake, activations):
    model, reference = offloaded(fake, Chain(24))
    fake.budget, x = 64 * MiB, inputs(fake)
    for _ in range(2):
        model(x)
    assert fake.stats().staging_bytes > 0

    def asking(nbytes):
        return lambda index: activations.spike(nbytes) if index == 12 else None

    assert torch.equal(model(x, between=asking(64 * MiB)), reference(x))
    with pytest.raises(NoRoom):
        model(x, between=asking(65 * MiB))
    assert torch.equal(model(x), reference(x))


def test_what_was_in_use_during_a_trim_is_given_back_later(fake, activations):
    model, _ = offloaded(fake, Chain(32))
    fake.budget = 96 * MiB

    def tune(index):
        """As when cuDNN tries an algorithm that needs too much, while a large input is alive."""
        if index == 5:
            image = activations.allocate(40 * MiB)
            activations.spike(8 * MiB)
            with contextlib.suppress(NoRoom):
                activations.spike(90 * MiB)
            activations.free(image)

    for between in None, None, None, None, tune, *[None] * 12:
        model(inputs(fake), between=between)
    assert fake.stats().torch_bytes == 0


def test_a_prompts_cache_is_kept_for_the_next_for_a_while(fake, activations):
    model, _ = offloaded(fake, Chain(32))
    budget, fake.budget = fake._device.budget, 128 * MiB

    def prompt():
        model(inputs(fake), between=lambda index: (budget.expect_again(40), activations.spike(48 * MiB)))

    prompt(), prompt(), prompt()
    with counting(fake._device.backend, "unmap") as calls:
        for _ in range(30):
            model(inputs(fake), between=lambda index: activations.spike(MiB // 2))
        assert fake.stats().torch_bytes >= 48 * MiB and 0 < budget.slack < 2 * MiB
        calls.clear(), prompt()
    assert not calls
    for _ in range(50):
        model(inputs(fake))
    assert fake.stats().torch_bytes < 16 * MiB and not budget.slack
