"""An offloaded weight is safe to read, edit and save between calls."""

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
    "an empty sum": lambda w: w[:0].sum(),
    "format": lambda w: torch.tensor(float(f"{w[0, 0]:.3f}")),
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


def test_the_device_tensor_follows_requires_grad(pager, pair):
    layer = pair[0].layers[0]
    for frozen in True, False:
        layer.weight.requires_grad = not frozen
        layer(inputs(pager))
        (plain,) = layer.weight._device_tensors.values()
        assert layer.weight.requires_grad == plain.requires_grad != frozen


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
        (lambda: int(weight.data_ptr()), "has an address only during a call"),
        (lambda: weight.const_data_ptr() + 4, "has an address only during a call"),
        (lambda: setattr(inputs(pager), "data", weight.data), "cannot become the `.data` of an ordinary tensor"),
        (lambda: pickle.dumps(model.layers[0]), "layer cannot be pickled"),
        (lambda: torch.utils.dlpack.to_dlpack(weight.data), "bypasses torch's dispatcher|data pointer"),
        (weight.untyped_storage, "has no storage"),
        (weight.share_memory_, "has no storage"),
        (weight.t_, "Assign to its .data instead"),
        (lambda: weight.as_strided([WIDTH**2 + 1], [1]), "out of bounds|outside"),
        (lambda: model.to("meta"), r"cannot move the offloaded Chain to meta. Call aimdo.release\(\)"),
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


def test_addresses_can_be_compared_outside_a_call(pair):
    first, second = (layer.weight for layer in pair[0].layers[:2])
    assert first.data_ptr() == first.T.data_ptr()
    assert len({first.data_ptr(), first[1].data_ptr(), second.data_ptr(), second.data.data_ptr()}) == 3


@pytest.mark.parametrize(("owner", "name"), [(nn.Linear, "forward"), (nn.functional, "linear")])
def test_a_patch_of_torch_itself_counts(pager, pair, monkeypatch, owner, name):
    (model, reference), x, original = pair, inputs(pager), getattr(owner, name)
    with torch.no_grad():
        before = model(x)
        monkeypatch.setattr(owner, name, lambda *arguments: original(*arguments) + 1)
        assert torch.equal(model(x), reference(x)) and not torch.equal(model(x), before)


def test_an_address_holds_until_the_call_ends(pager, pair):
    model, reference = pair
    addresses, seen = [], torch.empty(WIDTH)

    def between(index):
        addresses.append(model.layers[0].weight[7].data_ptr())
        evict_everything(pager)
        pager._device.backend.download(seen.data_ptr(), addresses[0], seen.nbytes, 0)
        assert torch.equal(seen, reference.layers[0].weight[7].cpu())

    model(inputs(pager), between=between)
    assert len(set(addresses)) == 1 and pager.stats().pinned_pages == 0


def test_a_sparse_tensor_made_of_a_weight_keeps_its_values(pager, pair):
    indices = torch.arange(WIDTH, device=pager.device)[None]
    ours, theirs = (
        torch.sparse_coo_tensor(indices, model.layers[0].weight, check_invariants=False) for model in pair
    )
    pair[0](inputs(pager))
    evict_everything(pager)
    assert torch.equal(ours.to_dense(), theirs.to_dense())


def test_sharing_a_state_dict_with_another_process_leaves_the_weights_in_place(pager, pair):
    for value in pair[0].state_dict().values():
        value.share_memory_()
    x = inputs(pager)
    assert torch.equal(pair[0](x), pair[1](x))


def test_memory_that_is_moved_behind_the_models_back_is_an_error_that_can_be_mended(host):
    model, x = Chain(1), inputs(host)
    state, expected = model.state_dict(), model(x)
    aimdo.offload(model, device="cpu")
    with pytest.raises(RuntimeError, match="cannot be put in shared memory"):
        model.share_memory()
    state["layers.0.weight"].share_memory_()
    with pytest.raises(RuntimeError, match=r"memory of 'layers.0.weight' was moved"):
        model(x)
    assert torch.equal(aimdo.offload(aimdo.restore(model), device="cpu")(x), expected)


def test_two_models_that_share_memory_see_each_others_edits(host):
    first, second, x = Chain(1), Chain(1), inputs(host)
    second.load_state_dict(first.state_dict(), assign=True)
    for model in first, second:
        before = aimdo.offload(model, device="cpu")(x)
    first.layers[0].weight.mul_(2)
    assert torch.equal(first(x), second(x)) and not torch.equal(second(x), before)


def test_assigning_data_uploads_one_weight_and_keeps_autograds_records(pager):
    model, x, fired = Chain(3), inputs(pager), []
    weight = model.layers[0].weight
    weight.register_post_accumulate_grad_hook(fired.append)
    aimdo.offload(model, device=pager.device)
    with torch.enable_grad():
        loss = model(x).sum()
    weight.data = weight.data.clone()
    assert uploads(pager, lambda: model(x)) == LAYER
    loss.backward()
    assert weight.grad is not None and len(fired) == 1


def test_a_new_layout_in_the_middle_of_a_layer_is_harmless(pager):
    model, reference = offloaded(pager, nn.Sequential(nn.Linear(16, 70000)))
    x = torch.randn(16, device=pager.device)
    model(x)
    for each in model, reference:
        each[0].bias.data = torch.ones(2, 70000, device=pager.device)
    assert torch.equal(model(x.expand(2, -1)), reference(x.expand(2, -1)))


def test_a_parametrization_can_be_added_later(pager, pair):
    for model in pair:
        torch.manual_seed(0)
        nn.utils.parametrizations.spectral_norm(model.layers[0])
    x = inputs(pager)
    assert torch.equal(pair[0](x), pair[1](x))


def test_a_slice_of_a_refused_weight_uploads_only_its_own_bytes(pager):
    model, _ = offloaded(pager, Chain(1), share=0)
    assert uploads(pager, model.layers[0].weight[4:6].sum) == 2 * WIDTH * 4
