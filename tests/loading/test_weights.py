import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import aimdo
from aimdo.models.tensor import WeightTensor
from tests.support import LAYER, Chain, from_file, inputs, keep_resident, on_meta, saved


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(300, 64)
        self.conv = nn.Conv2d(64, 64, 3, padding=1).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(64)
        self.rnn = nn.GRU(64, 64)
        self.head = nn.Linear(64, 300, bias=False)
        self.head.weight = self.embedding.weight
        self.scalar, self.empty = nn.Parameter(torch.randn(())), nn.Parameter(torch.empty(0, 3))
        self.register_buffer("shift", torch.randn(64))
        self.register_buffer("ramp", torch.arange(64.0, device="cpu"), persistent=False)

    def forward(self, tokens):
        x = self.embedding(tokens).permute(0, 3, 1, 2)
        x = self.norm(self.conv(x)).flatten(2).transpose(1, 2) + self.shift + self.ramp
        return self.head(self.rnn(x)[0]) * self.scalar


def state_of(model, prefix="", without=()):
    state = {key: value for key, value in model.state_dict().items() if key not in without}
    return {prefix + key: value.clone(memory_format=torch.contiguous_format) for key, value in state.items()}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("absent", ["head.weight", "embedding.weight"])
@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_ties_buffers_layouts_and_another_dtype(pager, path, absent, stored, caplog):
    reference = Mixed().to(stored).eval()
    save_file(state_of(reference, without=[absent, "norm.num_batches_tracked"]), path)
    reference.to(pager.device, torch.float32)
    model = on_meta(Mixed).eval()
    before = list(model.parameters())
    aimdo.offload(model, weights=path, device=pager.device)
    tokens = torch.randint(300, (2, 4, 4), device=pager.device)
    for share in 0, 1:
        keep_resident(pager, share)
        assert torch.equal(model(tokens), reference(tokens))
    assert model.head.weight is model.embedding.weight and isinstance(model.head.weight, WeightTensor)
    assert all(one is other and one.requires_grad for one, other in zip(before, model.parameters(), strict=True))
    assert torch.equal(aimdo.restore(model)(tokens.cpu()), reference.cpu()(tokens.cpu())) and not caplog.records


@pytest.mark.parametrize("wanted", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("host_budget", ["100KiB", "1GiB"])
def test_a_narrower_dtype_rounds_as_torch_does_in_any_slice(pager, path, wanted, host_budget):
    reference = nn.Linear(1111, 777, bias=False)
    model = on_meta(nn.Linear, 1111, 777, bias=False).to(wanted)
    aimdo.offload(model, weights=saved(reference, path), device=pager.device, host_budget=host_budget)
    keep_resident(pager, 0)
    expected = reference.weight.to(pager.device).to(wanted).view(torch.uint8)
    for rows in slice(None), slice(3, 500):
        assert torch.equal(model.weight.view(torch.uint8)[rows, 1:-1].clone(), expected[rows, 1:-1])


@pytest.mark.parametrize("prefix", [None, "model.unet.", "model.unet"])
def test_a_key_prefix_is_found_or_given(host, path, prefix, caplog):
    reference = Chain(2)
    save_file(state_of(reference, "model.unet.") | state_of(Chain(1), "vae."), path)
    model, x = aimdo.offload(on_meta(Chain, 2), weights=path, prefix=prefix, device="cpu"), inputs(host)
    assert torch.equal(model(x), reference(x)) and not caplog.records


def test_a_prefix_that_is_ambiguous_or_wrong_is_refused(host, path):
    ema = Chain(1)
    save_file(state_of(Chain(1), "a.") | state_of(ema, "ema."), path)
    model, x = on_meta(Chain, 1), inputs(host)
    with pytest.raises(ValueError, match=r"under both 'a.' and 'ema.'"):
        aimdo.offload(model, weights=path, device="cpu")
    with pytest.raises(ValueError, match=r"missing the key 'b.layers.0.weight'.*look like 'a.layers"):
        aimdo.offload(model, weights=path, prefix="b.", device="cpu")
    with pytest.raises(TypeError, match="goes with `weights`"):
        aimdo.offload(ema, prefix="b.", device="cpu")
    assert torch.equal(aimdo.offload(model, weights=path, prefix="ema.", device="cpu")(x), ema(x))


def test_keys_that_the_model_does_not_use_are_reported(host, path, caplog):
    aimdo.offload(on_meta(Chain, 1), weights=saved(Chain(2), path), device="cpu")
    assert "no use for 'layers.1.bias' and 1 more" in caplog.text


def test_a_buffer_with_no_value_anywhere_is_refused(host, path):
    save_file(state_of(Mixed(), without=["shift"]), path)
    model = on_meta(Mixed)
    with pytest.raises(ValueError, match=r"buffer 'shift' is on the meta device, and .*model.safetensors"):
        aimdo.offload(model, weights=path, device="cpu")
    model.shift = torch.ones(64)
    assert aimdo.offload(model, weights=path, device="cpu").shift.sum() == 64


def test_a_model_with_values_gets_those_of_the_file_and_an_adapter_keeps_its_own(host, path):
    reference, x = Chain(2), inputs(host)
    model = aimdo.offload(Chain(2), weights=saved(reference, path), device="cpu")
    assert torch.equal(model(x), reference(x))
    with pytest.raises(ValueError, match="offloaded already"):
        aimdo.offload(model, weights=path)
    with pytest.raises(ValueError, match="missing the key"):
        aimdo.offload(Chain(3), weights=path, device="cpu")
    model = on_meta(Chain, 2)
    reference.layers.append(nn.Linear(1024, 1024))
    model.layers.append(copy.deepcopy(reference.layers[2]))
    assert torch.equal(aimdo.offload(model, weights=path, device="cpu")(x), reference(x))


@pytest.mark.parametrize("cause", ["budget", "interrupt"])
def test_a_failure_leaves_the_model_on_the_meta_device(fake, driver, path, monkeypatch, cause):
    reference, model, x = Chain(2), on_meta(Chain, 2), inputs(fake)
    with monkeypatch.context() as patch, pytest.raises((ValueError, KeyboardInterrupt)):
        if cause == "interrupt":
            patch.setattr(fake._device, "open_table", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        aimdo.offload(
            model, weights=saved(reference, path), device="cpu", budget=LAYER // 2 if cause == "budget" else None
        )
    assert all(type(p) is nn.Parameter and p.is_meta for p in model.parameters()) and "forward" not in vars(model)
    assert torch.equal(aimdo.offload(model, weights=path, device="cpu")(x), reference(x))


def test_a_deep_copy_shares_the_file_and_not_the_edits(pager, path):
    model, reference = from_file(pager, path, layers=3)
    twin, x = copy.deepcopy(model), inputs(pager)
    assert pager.stats().host_bytes == 0
    model.state_dict()["layers.0.weight"].zero_()
    model.layers[1].weight.zero_()
    assert torch.equal(twin(x), reference(x)) and not torch.equal(model(x), reference(x))


def test_a_model_stays_in_its_file_when_it_gets_a_new_pager(pager, path):
    model, reference = from_file(pager, path, layers=3)
    for each in model, reference:
        each.layers[1].weight.mul_(2)
    pager.close()
    aimdo.offload(model, device=pager.device)
    x = inputs(pager)
    assert aimdo.init(pager.device).stats().host_bytes == LAYER and torch.equal(model(x), reference(x))
    aimdo.init(pager.device).close()
    assert torch.equal(aimdo.restore(model)(x.cpu()), reference.cpu()(x.cpu()))


def test_tied_weights_that_are_stored_twice_must_agree(host, tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
        model[1].weight = model[0].weight
        return model

    state = {key: value.clone() for key, value in tied().state_dict().items()}
    save_file(state, tmp_path / "same")
    assert torch.equal(aimdo.offload(tied(), weights=tmp_path / "same", device="cpu")[1].weight, state["0.weight"])
    state["1.weight"][-1, -1] += 1
    save_file(state, tmp_path / "other")
    with pytest.raises(ValueError, match=r"'0.weight'.*'1.weight'.*differ, but the model ties them"):
        aimdo.offload(tied(), weights=tmp_path / "other", device="cpu")


def test_the_old_keys_of_weight_norm(host, tmp_path):
    state = {"0.weight_g": torch.rand(128, 1), "0.weight_v": torch.randn(128, 128), "0.bias": torch.randn(128)}
    save_file(state, tmp_path / "m")
    model, reference = (nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(128, 128))) for _ in "ab")
    reference.load_state_dict(state)
    assert torch.equal(aimdo.offload(model, weights=tmp_path / "m", device="cpu")[0].weight, reference[0].weight)


def test_a_layer_that_has_values_may_be_absent_from_the_files_and_is_named(host, path, caplog):
    model, head = on_meta(Chain, 2), Chain(1).layers[0]
    model.layers[1], values = head, head.weight.clone()
    aimdo.offload(model, weights=saved(Chain(1), path), device="cpu")
    assert torch.equal(model.layers[1].weight, values) and "lacks 'layers.1.weight' and 1 more" in caplog.text


def test_parameters_that_share_a_stored_weight_still_do_after_restore(pager, path):
    model, reference = from_file(pager, path, layers=2)
    model.layers[1].weight.data = model.layers[0].weight.data
    first, second = (layer.weight for layer in aimdo.restore(model).layers)
    assert first.data_ptr() == second.data_ptr() and torch.equal(second, reference.layers[0].weight.cpu())
