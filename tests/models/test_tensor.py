"""A weight at rest is safe to touch."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

import aimdo
from aimdo.models.tensor import WeightTensor
from tests.support import LAYER, WIDTH, Chain, inputs, offloaded, uploads


@pytest.fixture(params=[0, 1], ids=["evicted", "resident"])
def pair(request, pager):
    model, reference = offloaded(pager, Chain(3), share=request.param)
    for _ in range(2):
        model(inputs(pager))
    return model, reference


def evict_everything(pager):
    for vbar in pager.vbars:
        vbar.evict(vbar.size)


READS = {
    "sum": lambda w: w.sum(),
    "a row": lambda w: w[5],
    "a transposed slice": lambda w: w[3:9, 1::2].T,
    "chunks": lambda w: w.chunk(4)[2],
    "reshape that views": lambda w: w.reshape(-1)[7:99],
    "reshape that copies": lambda w: w.T.reshape(-1),
    "einsum that views": lambda w: torch.einsum("ij->ji", w),
    "dropout that does nothing": lambda w: torch.dropout(w, 0.5, False),
    "_unsafe_view": lambda w: torch.ops.aten._unsafe_view(w, [-1]),
    "type_as": lambda w: w.type_as(w),
    "bits": lambda w: w.detach().view(torch.int32),
    "complex": lambda w: torch.view_as_complex(w.view(-1, 2)).conj().imag,
    "data": lambda w: w.data,
    "itself twice": lambda w: torch.cat([w[:2], w[-2:]]) @ w,
    "an empty slice": lambda w: w[:0] + 1,
    "to the CPU": lambda w: w.to("cpu", torch.bfloat16),
    "item": lambda w: torch.tensor(w[1, 2].item()),
    "tolist": lambda w: torch.tensor(w[:2].tolist()),
    "numpy": lambda w: torch.tensor(w.detach().cpu().numpy()),
    "as a keyword": lambda w: torch.add(w.new_ones(WIDTH), other=w),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_reading_gives_the_right_values_even_after_eviction(pager, pair, mode):
    model, reference = pair
    with mode():
        results = {name: read(model.layers[1].weight) for name, read in READS.items()}
        model(inputs(pager))
        evict_everything(pager)
        for name, read in READS.items():
            assert torch.equal(results[name], read(reference.layers[1].weight)), name
    assert pager.stats().pinned_pages == 0


def assign_data(layer):
    layer.weight.data = layer.weight.data * 2


def assign_and_put_back(layer):
    old = layer.weight.data
    layer.weight.data = torch.zeros_like(old)
    layer(torch.ones(WIDTH, device=old.device))
    layer.weight.data = old.neg_()


def add_to_data(layer):
    layer.weight.data += 1


EDITS = {
    "in place": lambda layer: layer.weight.mul_(0.5),
    "through a view": lambda layer: layer.weight[5:9, ::2].zero_(),
    "by index": lambda layer: layer.weight.__setitem__(3, 1.0),
    "from itself": lambda layer: layer.weight[0].add_(layer.weight[-1]),
    "as out": lambda layer: torch.tanh(layer.weight * 40, out=layer.weight.data),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight, layer.bias], 3),
    "init": lambda layer: nn.init.eye_(layer.weight),
    "load_state_dict": lambda layer: layer.load_state_dict(
        {k: v.cpu() * 3 for k, v in layer.state_dict().items()}
    ),
    "through a state dict": lambda layer: layer.state_dict()["weight"].data.neg_(),
    "a new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight * 2)),
    "data =": assign_data,
    "data = and back": assign_and_put_back,
    "data +=": add_to_data,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_no_edit_is_lost(pager, pair, edit):
    (model, reference), x = pair, inputs(pager)
    before = reference(x)
    for each in pair:
        edit(each.layers[0])
    assert not torch.equal(reference(x), before)
    assert torch.equal(model(x), reference(x))
    evict_everything(pager)
    assert torch.equal(model(x), reference(x))
    assert torch.equal(aimdo.restore(model).layers[0].weight, reference.layers[0].weight.cpu())


def test_the_real_tensor_follows_requires_grad(pager, pair):
    layer = pair[0].layers[0]
    for frozen in True, False:
        layer.weight.requires_grad = not frozen
        layer(inputs(pager))
        assert layer.weight.requires_grad == layer.weight._real.requires_grad != frozen


def test_an_edit_through_an_old_state_dict_is_seen(pager, pair):
    states, x = [each.state_dict() for each in pair], inputs(pager)
    for _ in range(2):
        pair[0](x)
    for state in states:
        state["layers.0.weight"][:8].zero_()
    assert torch.equal(pair[0](x), pair[1](x))


def test_training_gives_the_references_gradients_and_weights(pager, pair):
    x = inputs(pager)
    for model in pair:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.enable_grad():
                model(x).square().mean().backward()
            optimizer.step()
    for ours, theirs in zip(pair[0].parameters(), pair[1].parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad) and torch.equal(ours, theirs)


def test_a_state_dict_is_plain_costs_no_upload_and_can_be_saved(pager, pair):
    model, reference = pair
    assert uploads(pager, model.state_dict) == 0
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    assert b"aimdo" not in file.getvalue()
    loaded = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    assert all(torch.equal(loaded[name], value.cpu()) for name, value in reference.state_dict().items())
    assert model.state_dict(keep_vars=True)["layers.0.weight"] is model.layers[0].weight


def test_a_deep_copy_is_an_offloaded_model_of_its_own(pager, pair):
    (model, reference), x = pair, inputs(pager)
    twin = copy.deepcopy(model)
    model.layers[0].weight.zero_()
    aimdo.restore(model)
    assert torch.equal(twin(x), reference(x)) and pager.stats().host_bytes == 3 * LAYER
    assert type(aimdo.restore(twin).layers[0].weight) is nn.Parameter and not pager.vbars


def test_what_cannot_be_right_is_refused_without_damage(pager, pair):
    (model, reference), x = pair, inputs(pager)
    weight = model.layers[0].weight
    for call, message in [
        (weight.data_ptr, "has an address only during a call"),
        (weight.t_, "Assign to its .data instead"),
        (lambda: weight.as_strided([WIDTH**2 + 1], [1]), "out of bounds|outside"),
        (model.half, r"Call aimdo.restore\(\), convert it"),
        (model.layers[1].double, r"Call aimdo.restore\(\), convert it"),
        (lambda: pickle.dumps(model), "Save its state_dict"),
        (lambda: weight.detach().numpy(force=True).fill(0), "read-only"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            call()
    assert model.to(pager.device) is model and "offloaded" in repr(weight)
    assert type(weight) is WeightTensor and torch.equal(model(x), reference(x))
    view = weight[0]
    aimdo.restore(model)
    with pytest.raises(RuntimeError, match=r"from before aimdo.restore"):
        view.sum()


def test_an_address_holds_until_the_call_ends(pager, pair):
    model, reference = pair
    addresses, seen = [], torch.empty(WIDTH)

    def between(index):
        addresses.append(model.layers[0].weight[7].data_ptr())
        evict_everything(pager)
        pager._backend.download(seen.data_ptr(), addresses[0], seen.nbytes, 0)
        assert torch.equal(seen, reference.layers[0].weight[7].cpu())

    model(inputs(pager), between=between)
    assert len(set(addresses)) == 1 and pager.stats().pinned_pages == 0


def test_a_slice_of_a_refused_weight_uploads_only_its_own_bytes(pager):
    model, _ = offloaded(pager, Chain(1), share=0)
    assert uploads(pager, model.layers[0].weight[4:6].sum) == 2 * WIDTH * 4
