"""A quantized weight stays small everywhere, and otherwise behaves as its values would."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import aimdo
from tests.kernels.files import quantized_chain
from tests.support import LAYER, WIDTH, Chain, inputs, keep_resident, on_meta, reads, uploads

LAYERS = 6
STORED = {"fp8": WIDTH**2, "Q4_0": WIDTH**2 * 18 // 32, "Q8_0": WIDTH**2 * 34 // 32}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, references = tmp_path_factory.mktemp("quantized"), {kind: Chain(LAYERS) for kind in STORED}
    return {kind: (quantized_chain(folder / kind, model, kind), model) for kind, model in references.items()}


@pytest.fixture
def load(pager, files):
    def load(kind="Q8_0", share=0.5, **settings):
        path, reference = files[kind]
        model = aimdo.offload(on_meta(Chain, LAYERS), weights=path, device=pager.device, **settings)
        keep_resident(pager, share)
        return model, copy.deepcopy(reference).to(pager.device), inputs(pager)

    return load


@pytest.mark.parametrize("kind", STORED)
@pytest.mark.parametrize("share", [0, 0.4, None])
def test_it_stays_small_in_ram_on_the_link_and_on_the_device(pager, load, kind, share):
    model, reference, x = load(kind, share, host_budget="64MiB")
    for _ in range(3):
        assert torch.equal(model(x), reference(x))
    stats, total = pager.stats(), LAYERS * STORED[kind]
    assert stats.host_bytes <= total and stats.read_bytes <= total + LAYERS * 4 * WIDTH
    assert pager.vbars[0].size < total + (2 << 20)
    moved = uploads(pager, lambda: model(x))
    assert moved == 0 if share is None else 0 < moved <= total and moved % STORED[kind] == 0


def test_from_disk_at_every_step(pager, load):
    model, reference, x = load(share=0, host_budget="512KiB")
    assert all(torch.equal(model(x), reference(x)) for _ in range(3))
    assert reads(pager, lambda: model(x)) == LAYERS * STORED["Q8_0"]


def test_the_budget_need_only_hold_the_stored_form(host, files):
    path, reference = files["Q4_0"]
    model, x = aimdo.offload(on_meta(Chain, LAYERS), weights=path, budget=LAYER // 2), inputs(host)
    state = model.state_dict()
    assert torch.equal(model(x), reference(x)) and host.stats().peak_bytes <= LAYER // 2 and state


@pytest.mark.parametrize("share", [0, None])
def test_gradients_and_two_weights_in_one_operation(load, share):
    results = []
    *models, x = load(share=share)
    for model in models:
        with torch.enable_grad():
            first, second = (layer.weight for layer in model.layers[:2])
            (model(x).sum() + (first @ second).sum()).backward()
        results.append([each.grad for each in model.parameters()])
    assert all(map(torch.equal, *results))


EDITS = {
    "in place": lambda model: model.layers[1].weight.mul_(2),
    "a part": lambda model: model.layers[4].weight[5:9].zero_(),
    "data": lambda model: setattr(model.layers[1].weight, "data", model.layers[2].weight.data + 1),
    "load": lambda model: model.load_state_dict({key: x / 2 for key, x in model.state_dict().items()}),
    "state dict": lambda model: model.state_dict()["layers.1.weight"].add_(1),
    "its data": lambda model: model.state_dict()["layers.5.weight"].data.add_(1),
    "dtypes": lambda model: model.bfloat16().half().float(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_and_conversions(pager, load, edit):
    model, reference, x = load()
    model(x), model(x)
    EDITS[edit](model), EDITS[edit](reference)
    for _ in range(2):
        assert torch.equal(model(x), reference(x))
    untouched = model.layers[0].weight.aimdo_use.weight.encoding.stored_bytes
    assert untouched == (LAYER if edit == "load" else STORED["Q8_0"])
    assert torch.equal(aimdo.restore(model).to(pager.device)(x), reference(x))


def test_a_state_dict_that_is_kept_and_edited_later(load, tmp_path):
    model, reference, x = load()
    states = model.state_dict(), reference.state_dict()
    save_file(states[0], tmp_path / "saved")
    assert all(torch.equal(value, states[1][key].cpu()) for key, value in load_file(tmp_path / "saved").items())
    assert torch.equal(model(x), reference(x))
    assert all(layer.weight.aimdo_use.weight.encoding.copy for layer in model.layers)
    for state in states:
        state["layers.0.weight"].neg_(), state["layers.5.weight"].neg_()
    assert torch.equal(model(x), reference(x))


def test_a_copy_a_release_and_a_new_pager(pager, load):
    model, reference, x = load()
    assert torch.equal(copy.deepcopy(model)(x), reference(x))
    assert torch.equal(aimdo.release(model)(x), reference(x))
    pager.close()
    assert torch.equal(aimdo.offload(model, device=pager.device)(x), reference(x))
    assert aimdo.init(pager.device).stats().uploaded_bytes == LAYERS * STORED["Q8_0"]


@pytest.mark.parametrize("kind", ["fp8", "Q4_0"])
def test_only_the_experts_that_are_used_are_uploaded(pager, tmp_path, kind):
    def make():
        return nn.ParameterDict({"experts": torch.randn(8, 512, WIDTH)})

    path = quantized_chain(tmp_path / "experts", reference := make(), kind)
    model, x = aimdo.offload(on_meta(make), weights=path, device=pager.device), inputs(pager)
    for number in 5, 2:
        assert torch.equal(x @ model.experts[number].T, x @ reference.experts.to(pager.device)[number].T)
    assert pager.stats().uploaded_bytes == STORED[kind] * (1 if pager.device == "cpu" else 4)  # it takes all 8


def test_a_trace_counts_the_stored_bytes_and_replays(pager, load):
    model, _, x = load(policy="watermark", share=None)
    with aimdo.record(pager.device) as trace:
        model(x), model(x)
        model.layers[1].weight.mul_(2)
        model(x)
    assert {weight.nbytes for weight in trace.weights} == {STORED["Q8_0"], LAYER}
    assert aimdo.simulate(trace, "watermark", "1GiB").uploaded_bytes >= LAYERS * STORED["Q8_0"] + LAYER


def test_verification_compares_the_stored_bytes(monkeypatch, files):
    monkeypatch.setenv("AIMDO_VERIFY", "1")
    (path, reference), x = files["fp8"], torch.randn(2, WIDTH)
    model = aimdo.offload(on_meta(Chain, LAYERS), weights=path, device="cpu", budget="4MiB")
    assert torch.equal(model(x), reference(x))


def test_a_wider_dtype_needs_no_larger_budget(host, files):
    path, reference = files["Q8_0"]
    model, x = aimdo.offload(on_meta(Chain, LAYERS), weights=path, device="cpu", budget=LAYER), inputs(host)
    assert torch.equal(model.double()(x.double()), copy.deepcopy(reference).double()(x.double()))
