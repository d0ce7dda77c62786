import copy
import gc

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import aimdo
from aimdo.models.tensor import WeightTensor
from tests.support import LAYER, Chain, allow, from_file, inputs, keep_resident, offloaded


@pytest.fixture(params=["ram", "file"])
def pair(request, pager, tmp_path):
    if request.param == "ram":
        return offloaded(pager, Chain(4), share=0.5)
    return from_file(pager, tmp_path / "model.safetensors", layers=4, share=0.5)


def test_another_dtype_is_right_and_stays_offloaded(pager, pair):
    model, reference = pair
    weight, x = model.layers[0].weight, inputs(pager)
    model(x)
    for dtype in torch.float16, torch.float32, torch.bfloat16, torch.float64:
        assert model.to(dtype) is model and reference.to(dtype)
        assert torch.equal(model(x.to(dtype)), reference(x.to(dtype)))
        gc.collect()
        assert model.layers[0].weight is weight and isinstance(weight, WeightTensor)
        assert pager.stats().host_bytes in (0, LAYER * dtype.itemsize)


def test_a_conversion_leaves_weights_in_their_file(pager, tmp_path):
    model, _ = from_file(pager, tmp_path / "model.safetensors", layers=2)
    before = pager.stats()
    model.half().float()
    assert (pager.stats().host_bytes, pager.stats().read_bytes) == (0, before.read_bytes)


def test_a_conversion_keeps_ties_gradients_and_takes_a_memory_format(pager):
    model = nn.Sequential(nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 3))
    model[1].weight = model[0].weight
    model, reference = offloaded(pager, model)
    x = torch.randn(2, 32, 8, 8, device=pager.device)
    for each in model, reference:
        each[0].weight.grad = torch.ones_like(each[0].weight)
        each.to(memory_format=torch.channels_last).double()
    assert model[1].weight is model[0].weight and isinstance(model[0].weight, WeightTensor)
    assert model[0].weight.stride() == reference[0].weight.stride()
    assert torch.equal(model[0].weight.grad, reference[0].weight.grad)
    assert torch.equal(model(x.double()), reference(x.double()))


def test_a_conversion_that_cannot_work_changes_nothing(fake):
    model, reference = offloaded(fake, Chain(2))
    fake.budget = LAYER + LAYER // 2
    with pytest.raises(ValueError, match=r"the largest layer needs 8\.0 MiB"):
        model.double()
    x = inputs(fake)
    assert torch.equal(model(x), reference(x))


def test_inputs_can_be_built_from_the_device_that_the_model_reports(pager, pair):
    model, reference = pair
    x = torch.randn(2, 1024).to(next(model.parameters()).device)
    assert model.to(x.device) is model and torch.equal(model(x), reference(x))
    if pager.device != "cpu":
        with pytest.raises(RuntimeError, match="cannot move the offloaded Chain to cpu"):
            model.to("cpu", torch.float16)
        assert torch.equal(model.cuda()(x), reference(x))


@pytest.mark.parametrize("share", [0, 1])
def test_every_kind_of_edit_survives_eviction(pager, pair, share):
    model, reference = pair
    x, other = inputs(pager), Chain(4).state_dict()
    for edit in [
        lambda m: m.layers[0].weight.mul_(0.5),
        lambda m: m.layers[1].weight.data[3:5].add_(1),
        lambda m: setattr(m.layers[2].weight, "data", m.layers[2].weight.data * 3),
        lambda m: m.load_state_dict(other),
        lambda m: m.load_state_dict({k: v.to(pager.device) * 2 for k, v in other.items()}, assign=True),
    ]:
        keep_resident(pager, share)
        model(x)
        edit(model), edit(reference)
        assert torch.equal(model(x), reference(x))
        aimdo.release(model)
        assert torch.equal(model(x), reference(x))


@pytest.mark.parametrize("by", ["assigning data", "a new parameter"])
def test_patches_that_change_shapes_are_applied_once_and_can_be_undone(pager, pair, by):
    """Base, patched, patched, base, as a client does it: it keeps the old weights, and puts them back."""
    (model, base), x = pair, inputs(pager)
    wide, low_rank = torch.cat([x, x[:, :64]], 1), (x.T @ inputs(pager)) / 100
    patches = {0: lambda w: torch.cat([w, low_rank[:, :64]], 1), 2: lambda w: w + low_rank}
    patched = copy.deepcopy(base)
    for index, patch in patches.items():
        patched.layers[index].weight = nn.Parameter(patch(base.layers[index].weight))

    def run(each, x):
        return each(each.layers[0](x), order=[1, 2, 3])

    def put(index, value):
        if by == "assigning data":
            model.layers[index].weight.data = value
        else:
            model.layers[index].weight = value if isinstance(value, nn.Parameter) else nn.Parameter(value)
            aimdo.offload(model)

    expected = {False: run(base, x), True: run(patched, wide)}
    for is_patched, evicts in (False, True), (True, False), (True, True), (False, True), (False, False):
        kept = {index: model.layers[index].weight for index in patches if is_patched}
        kept = {index: each.data if by == "assigning data" else each for index, each in kept.items()}
        for index, weight in kept.items():
            put(index, patches[index](weight))
        assert torch.equal(run(model, wide if is_patched else x), expected[is_patched])
        assert all(isinstance(layer.weight, WeightTensor) for layer in model.layers)
        for index, weight in kept.items():
            put(index, weight)
        if evicts:
            pager.vbars[0].evict("1GiB")


def test_a_half_evicted_model_is_saved_whole_without_device_memory(pager, pair, tmp_path):
    (model, reference), x = pair, inputs(pager)
    for each in pair:
        each.register_buffer("saved", x[0].clone())
        each.register_buffer("unsaved", x[1].clone(), persistent=False)
    model(x)
    assert 0 < pager.stats().resident_bytes < 4 * LAYER
    before, state, twin = pager.stats(), model.state_dict(), copy.deepcopy(model)
    assert pager.stats().resident_bytes == before.resident_bytes
    for vbar in pager.vbars:
        vbar.evict(vbar.size)
    torch.save(state, tmp_path / "model.pt")
    save_file(twin.state_dict(), tmp_path / "twin.safetensors")
    after = pager.stats()
    assert (after.resident_bytes, after.uploaded_bytes) == (0, before.uploaded_bytes)
    assert after.peak_bytes == before.peak_bytes
    pickled = torch.load(tmp_path / "model.pt", weights_only=True, mmap=True)
    for loaded in pickled, load_file(tmp_path / "twin.safetensors"):
        plain = Chain(4)
        plain.register_buffer("saved", torch.empty(1024))
        plain.load_state_dict(loaded)  # which refuses a key too many
        assert torch.equal(plain.to(pager.device)(x), reference(x)) and torch.equal(plain.saved, x[0])
    assert torch.equal(twin.unsaved, x[1]) and torch.equal(twin(x), reference(x))


def test_modules_added_or_replaced_later(pager, pair):
    model, reference = pair
    x = inputs(pager)
    model(x), model(x)
    for change in lambda m, new: m.layers.append(new), lambda m, new: m.layers.__setitem__(1, new):
        new = nn.Linear(1024, 1024)
        for each in model, reference:
            change(each, copy.deepcopy(new))
            each.to(pager.device)
        assert torch.equal(model(x), reference(x))
    aimdo.offload(model)
    assert all(isinstance(layer.weight, WeightTensor) for layer in model.layers)
    assert all(torch.equal(model(x), reference(x)) for _ in range(3))
    gc.collect()
    assert pager.stats().host_bytes <= 5 * LAYER


def test_layers_kept_in_fp8_and_cast_for_each_use_stay_packed(pager):
    hooks = pytest.importorskip("diffusers.hooks")
    model, reference = Chain(6).bfloat16(), Chain(6).bfloat16()
    reference.load_state_dict(model.state_dict())
    for each in model, reference:
        hooks.apply_layerwise_casting(each, torch.float8_e4m3fn, torch.bfloat16, skip_modules_pattern=None)
    aimdo.offload(model, device=pager.device)
    x, vbar = inputs(pager).bfloat16(), pager.vbars[0]
    assert all(torch.equal(model(x), reference.to(pager.device)(x)) for _ in range(3))
    assert pager.vbars == [vbar] and pager.stats().uploaded_bytes == pager.stats().host_bytes == 6 * LAYER // 4


@pytest.mark.gpu
def test_autocasts_copies_stay_within_the_budget(cuda):
    model, reference = offloaded(cuda, Chain(40))
    x = inputs(cuda)
    with torch.autocast("cuda"):
        expected = reference(x)
    del reference
    allow(cuda, 10 * LAYER)
    with torch.autocast("cuda"):
        assert all(torch.equal(model(x), expected) for _ in range(3))
        assert cuda.stats().used_bytes <= cuda.budget
