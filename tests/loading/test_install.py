"""offload() and restore()."""

import copy
import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

import aimdo
from aimdo.loading import install
from tests.support import (
    LAYER,
    WIDTH,
    Chain,
    allow,
    assert_clean,
    counting,
    inputs,
    offloaded,
    run_child,
    uploads,
)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layers_that_fit", [1, 3, 8, 20])
def test_the_output_is_identical_within_any_budget(pager, mode, layers_that_fit):
    model, reference = offloaded(pager, Chain())
    x = inputs(pager)
    expected = reference(x)
    allow(pager, layers_that_fit * LAYER)
    with mode():
        for _ in range(4):
            uploaded = uploads(pager, lambda: torch.testing.assert_close(model(x), expected, rtol=0, atol=0))
            assert pager.stats().used_bytes <= pager.budget and pager.stats().pinned_pages == 0
    assert max(0, 12 - layers_that_fit) * LAYER <= uploaded <= max(0, 15 - layers_that_fit) * LAYER


def test_calling_a_model_raises_its_priority(pager):
    (first, _), (second, _) = offloaded(pager, Chain(8)), offloaded(pager, Chain(4))
    of_second, of_first = pager.vbars
    x = inputs(pager)
    allow(pager, 10 * LAYER)
    for model, resident in (first, (8, 0)), (second, (6, 4)), (first, (8, 2)):
        model(x)
        assert (of_first.resident_bytes // LAYER, of_second.resident_bytes // LAYER) == resident
    for layer in second.layers:  # as a method other than `forward` would
        layer(x)
    assert of_second.resident_bytes == 4 * LAYER


def test_a_model_called_inside_another_does_not_take_turns_with_it(pager):
    (inner, _), (outer, _) = offloaded(pager, Chain(6)), offloaded(pager, Chain(6))
    x = inputs(pager)
    allow(pager, 9 * LAYER)

    def step():
        outer(x, between=lambda index: inner(x) if index == 3 else None)

    for _ in range(4):
        step()
    with counting(pager._device.backend, "map", "unmap") as calls:
        step()
    assert not calls


def test_a_model_called_inside_another_displaces_an_idle_one(pager):
    (inner, _), (idle, _) = offloaded(pager, Chain(6)), offloaded(pager, Chain(6))
    of_idle, of_inner = pager.vbars
    outer, x = aimdo.offload(nn.Sequential(inner), device=pager.device), inputs(pager)
    allow(pager, 8 * LAYER)
    idle(x)
    outer(x)
    assert (of_inner.resident_bytes, of_idle.resident_bytes) == (6 * LAYER, 2 * LAYER)


@pytest.mark.parametrize("announced", [True, False], ids=["forward", "another method"])
def test_weights_that_are_not_used_claim_no_room(pager, announced):
    model, x = aimdo.offload(Chain(24), device=pager.device), inputs(pager)
    allow(pager, 14 * LAYER)
    call = model if announced else lambda *args: Chain.forward(model, *args)
    assert [uploads(pager, lambda: call(x, range(12))) for _ in range(6)][-1] == 0


def test_a_layer_refuses_a_graph_capture_outside_a_call_too(fake, driver):
    model, _ = offloaded(fake, Chain(1))
    driver.current_stream = 7
    model(inputs(fake))
    driver.capturing.add(7)
    for call in model, model.layers[0]:
        with pytest.raises(RuntimeError, match="cannot be captured"):
            call(inputs(fake))
    driver.capturing.clear()


def test_threads_call_their_own_models_and_a_shared_one(pager):
    pairs = [offloaded(pager, Chain(6)) for _ in range(2)]
    x = inputs(pager)
    expected = [reference(x) for _, reference in pairs]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: pairs[0][1](x), range(30)))  # each thread's cuBLAS takes its workspace
        allow(pager, 5 * LAYER + (0 if pager.device == "cpu" else 3 * 40 << 20))
        call = torch.no_grad()(lambda lap: torch.equal(pairs[lap % 2][0](x), expected[lap % 2]))
        assert all(pool.map(call, range(40)))


def test_restore_gives_the_same_ordinary_model_back(pager):
    model = Chain(4)
    model.layers[1].weight = model.layers[0].weight
    model.layers[2].weight.note = "mine"
    model.layers[3].weight.requires_grad = False
    parameters, addresses = list(model.parameters()), [p.data_ptr() for p in model.parameters() if p.ndim == 2]
    attributes, x = [set(vars(module)) for module in model.modules()], torch.randn(4, WIDTH)
    expected = model(x)

    assert aimdo.offload(model, device=pager.device) is model
    assert all(isinstance(p, nn.Parameter) and str(p.device) == pager.device for p in model.parameters())
    assert list(inspect.signature(model.forward).parameters) == ["x", "order", "between"]
    with torch.enable_grad():
        graph = model(x.to(pager.device))
    assert aimdo.restore(model) is model and graph.requires_grad

    assert all(
        a is b and type(a) is nn.Parameter and a.is_cpu
        for a, b in zip(parameters, model.parameters(), strict=True)
    )
    assert [p.data_ptr() for p in model.parameters() if p.ndim == 2] == addresses
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert vars(model.layers[2].weight) == {"note": "mine"} and not model.layers[3].weight.requires_grad
    assert not model.layers[0]._state_dict_hooks and torch.equal(model(x), expected)
    stats = pager.stats()
    assert (stats.resident_bytes, stats.host_bytes, stats.locked_bytes, pager.vbars) == (0, 0, 0, [])
    assert aimdo.restore(model) is model


def test_a_model_that_is_on_the_device_or_was_made_in_inference_mode(pager):
    with torch.inference_mode():
        made_there = Chain(2).requires_grad_(False)
    for model in Chain(2).to(pager.device), made_there:
        model, reference = offloaded(pager, model, share=0.5)
        x = inputs(pager)
        assert torch.equal(model(x), reference(x))


def test_offload_again_applies_keywords_and_takes_in_new_layers(pager):
    model, reference = offloaded(pager, Chain(2))
    model.layers.append(nn.Linear(WIDTH, WIDTH))
    reference.layers.append(copy.deepcopy(model.layers[2]).to(pager.device))
    aimdo.offload(model, policy="watermark")
    x = inputs(pager)
    assert torch.equal(model(x), reference(x))
    assert (pager.policy.name, len(pager.vbars), pager.stats().host_bytes) == ("watermark", 1, 3 * LAYER)


def test_a_parent_can_be_offloaded_after_its_child(pager):
    model = nn.Sequential(Chain(2), Chain(2))
    reference, x = copy.deepcopy(model).to(pager.device), inputs(pager)
    aimdo.offload(model[0], device=pager.device)
    aimdo.offload(model, device=pager.device)
    assert torch.equal(model(x), reference(x)) and pager.stats().host_bytes == 4 * LAYER
    aimdo.restore(model)
    assert not pager.vbars


def test_a_model_outlives_its_pager(pager):
    model, reference = offloaded(pager, Chain(2))
    x = inputs(pager)
    model(x)
    pager.close()
    for call in lambda: model(x), lambda: model.layers[0](x), model.layers[0].weight.sum:
        with pytest.raises(RuntimeError, match=r"pager of Chain is closed. Call aimdo.offload"):
            call()
    assert torch.equal(aimdo.offload(model, device=pager.device)(x), reference(x))


def test_a_budget_below_one_layer_is_refused_and_changes_nothing(pager):
    model = Chain(2)
    with pytest.raises(ValueError, match=r"budget of 2.0 MiB is too small.*largest layer needs 4.0 MiB.*Raise"):
        aimdo.offload(model, device=pager.device, budget="2MiB", policy="watermark")
    assert (pager.budget, pager.policy.name, pager.vbars) == (None, "auto", [])
    assert all(type(p) is nn.Parameter for p in model.parameters()) and "forward" not in vars(model)
    aimdo.offload(model, device=pager.device)
    with pytest.raises(ValueError, match="too small"):
        pager.budget = "2MiB"
    assert pager.budget is None


def test_the_sizes_of_weights_are_found_only_for_a_budget_even_one_set_before(pager):
    with mock.patch.object(install, "weight_sizes", wraps=install.weight_sizes) as sizes:
        aimdo.offload(Chain(2), device=pager.device)
        assert not sizes.called
        gc.collect()
        pager.budget = "2MiB"
        with pytest.raises(ValueError, match=r"largest layer needs 4.0 MiB"):
            aimdo.offload(model := Chain(2), device=pager.device)
    assert sizes.call_count == 1 and all(type(p) is nn.Parameter for p in model.parameters())


@pytest.mark.parametrize(
    ("make", "keywords", "message"),
    [
        (lambda: "model.safetensors", {}, "takes a torch.nn.Module or a diffusers pipeline, not str"),
        (lambda: nn.Linear(4, 4, device="meta"), {}, "'weight' is on the meta device"),
        (lambda: nn.LazyLinear(4), {}, "'weight' is not initialized"),
        (lambda: Chain(1), {"bugdet": 1}, "unknown keyword 'bugdet'"),
    ],
)
def test_what_cannot_be_offloaded_is_named(make, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        aimdo.offload(make(), device="cpu", **keywords)


def test_thousands_of_dropped_models_leave_nothing_behind(pager, back_end):
    """Free memory is the whole card's, so on a GPU nothing else may run meanwhile."""
    x = torch.randn(1, 64, device=pager.device)
    nn.Linear(64, 64).to(pager.device)(x)
    gc.collect()
    free = pager._device.backend.memory().free
    for lap in range(2000):
        model = aimdo.offload(nn.Linear(64, 64), device=pager.device)
        model(x)
        if lap % 2:
            model.itself = [model]
    last = weakref.ref(model)
    del model
    gc.collect()
    stats = pager.stats()
    assert (last(), stats.resident_bytes, stats.host_bytes, stats.locked_bytes) == (None, 0, 0, 0)
    assert not pager._device.budget.ranges
    if back_end in ("fake", "cuda"):
        torch.cuda.empty_cache()
        assert pager._device.backend.memory().free >= free - 2 * LAYER


def test_closing_the_pager_returns_everything_to_the_driver(fake, driver):
    model, _ = offloaded(fake, Chain(), share=0.5)
    for _ in range(3):
        model(inputs(fake))
    assert driver.locked and driver.events
    fake.close()
    assert not driver.leaks()


EXIT = """
    import atexit, gc, sys, threading, torch
    device, allocator, ending = sys.argv[1:]
    atexit.register(lambda: print(torch.ones(1 << 23, device=device)[-1].item()))
    import aimdo
    from tests.support import *
    pager = aimdo.init(device, allocator=allocator, page_size=PAGE)
    survivors = [torch.ones(1000, device=device), pager.buffer(PAGE).get(8)]
    pager.close()
    gc.collect()
    torch.cuda.empty_cache()
    assert survivors[0].sum().item() == 1000

    pager = aimdo.init(device, page_size=PAGE)
    model, _ = offloaded(pager, Chain(), share=0.5)
    model.itself = [model]
    region = pager.vbar(PAGE).alloc(1)
    region.fault()
    outputs = [model(inputs(pager)) for _ in range(3)]
    if ending == "raise":
        sys.excepthook = lambda *_: None
        model(inputs(pager), between=lambda index: 1 / (5 - index))
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("ending", "code"), [("return", 0), ("raise", 1)])
def test_exit_is_silent_whatever_is_alive(device, allocator, ending, code):
    assert_clean(run_child(EXIT, device, allocator, ending, timeout=60), "1.0", code)
