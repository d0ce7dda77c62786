"""Parameters of a subclass that holds its own data: bitsandbytes', diffusers' GGUF, and a program's own."""

import copy
import io

import pytest
import torch
import transformers
from torch import nn

import aimdo
from aimdo.models import dispatch
from aimdo.models.kinds import CAN_REWRAP
from tests.support import keep_resident, uploads

WIDTH, LAYERS = 512, 4
on_real_devices = pytest.mark.parametrize("back_end", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])


class Scaled(nn.Parameter):
    def __new__(cls, data, scale):
        parameter = torch.Tensor._make_subclass(cls, data, False)
        parameter.scale = scale
        return parameter

    def dequantized(self):
        return self.data.float() * self.scale


class Tagged(torch.Tensor):
    """It has torch's own `__torch_function__`, so the results of operations on it are `Tagged` too."""


class ScaledLinear(nn.Module):
    def __init__(self, values, device):
        super().__init__()
        self.weight = Scaled((values * 900).round().char().to(device), (torch.rand(WIDTH, 1) / 900).to(device))

    def forward(self, x):
        return x @ self.weight.dequantized().t()


class TaggedLinear(nn.Module):
    def __init__(self, values, device):
        super().__init__()
        self.register_buffer("weight", values.to(device).as_subclass(Tagged))

    def forward(self, x):
        product = x @ self.weight.t()
        assert type(product) is Tagged
        return product.as_subclass(torch.Tensor)


def nf4(values, device, nested=False):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear4bit(WIDTH, WIDTH, False, torch.float32, compress_statistics=nested, quant_type="nf4")
    layer.weight.data = values
    return layer if device is None else layer.to(device)


def nested_nf4(values, device):
    return nf4(values, device, nested=True)


def int8(values, device):
    bnb = pytest.importorskip("bitsandbytes")
    layer = bnb.nn.Linear8bitLt(WIDTH, WIDTH, False, has_fp16_weights=False, threshold=3.0)
    layer.weight.data = values
    return layer if device is None else layer.to(device)


def q8(values, device):
    gguf = pytest.importorskip("gguf")
    if not CAN_REWRAP:
        pytest.skip("needs torch 2.10")
    utils = pytest.importorskip("diffusers.quantizers.gguf.utils")
    kind, layer = gguf.GGMLQuantizationType.Q8_0, utils.GGUFLinear(WIDTH, WIDTH, compute_dtype=torch.float32)
    layer.weight = utils.GGUFParameter(
        torch.from_numpy(gguf.quants.quantize(values.numpy(), kind)), quant_type=kind
    )
    return layer.to(device)


def build(make, device, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(make(torch.randn(WIDTH, WIDTH) / 30, device) for _ in range(LAYERS)))


@pytest.fixture(params=[ScaledLinear, TaggedLinear, nf4, nested_nf4, int8, q8])
def make(request):
    return request.param


@pytest.fixture
def x(pager):
    return torch.randn(3, WIDTH, device=pager.device)


def on_device(make):
    """Where a model is built to be compared with: bitsandbytes rounds otherwise on a GPU than on the CPU."""
    return make in (nf4, nested_nf4, int8)


@pytest.fixture
def pair(pager, make):
    model = build(make, pager.device if on_device(make) else "cpu")
    return aimdo.offload(model, device=pager.device), build(make, pager.device)


def test_class_attributes_and_output_survive_eviction(pager, pair, x):
    model, reference = pair
    weight, theirs = model[0].weight, reference[0].weight
    assert isinstance(weight, type(theirs)) and type(weight).__name__ == type(theirs).__name__
    assert vars(theirs).keys() <= vars(weight).keys() and weight.device == x.device
    for share in 1, 0.5, 0:
        keep_resident(pager, share)
        for mode in torch.no_grad, torch.no_grad, torch.inference_mode, torch.enable_grad:
            with mode():
                assert torch.equal(model(x), reference(x))
    model(x), model(x)
    size = pager.stats().host_bytes  # the ring may be up to a step ahead, before or after
    assert size >= LAYERS * theirs.nbytes and 7 <= uploads(pager, lambda: [model(x) for _ in range(8)]) / size <= 9
    assert model.to(pager.device)[0].weight is weight and torch.equal(model(x), reference(x))
    assert torch.equal(aimdo.release(model)(x), reference(x)) and pager.stats().pinned_pages == 0


@on_real_devices
def test_after_the_first_call_no_operation_is_dispatched(pager, pair, x, monkeypatch):
    model, reference = pair
    model(x)
    keep_resident(pager, 0.5)
    monkeypatch.delattr(dispatch.Operation, "dispatch")
    assert torch.equal(model(x), reference(x))


@on_real_devices
def test_the_gradient_of_the_input_is_the_same(pager, pair, x):
    keep_resident(pager, 0.5)
    pair[0](x), pair[0](x)
    with torch.enable_grad():
        ours, theirs = (torch.autograd.grad(each(x.requires_grad_()).square().sum(), x)[0] for each in pair)
    assert torch.equal(ours, theirs)


@on_real_devices
def test_state_dict_deep_copy_and_restore(pager, pair, make, x):
    (model, reference), paged = pair, pager.stats().host_bytes
    model(x), reference(x)
    state, expected = model.state_dict(), reference.state_dict()
    torch.save({key: value.as_subclass(torch.Tensor) for key, value in state.items()}, io.BytesIO())
    assert list(state) == list(expected) and type(state["0.weight"]) is type(expected["0.weight"])
    assert state["0.weight"].is_cpu and all(torch.equal(state[key].cpu(), expected[key].cpu()) for key in state)

    twin = copy.deepcopy(model)
    assert pager.stats().host_bytes == 2 * paged
    aimdo.restore(model)
    assert all(torch.equal(twin(x), reference(x)) for _ in range(2))
    assert type(model[0].weight) is type(reference[0].weight) and pager.stats().host_bytes == paged
    assert model(x.cpu()).is_cpu and not {"forward", "register_parameter"} & vars(model[0]).keys()
    assert torch.equal(aimdo.offload(model, device=pager.device)(x), reference(x))


@pytest.mark.parametrize("make", [nf4, int8])
@on_real_devices
def test_a_parameter_that_quantizes_when_it_is_moved_does_so(pager, make, x):
    model, reference = aimdo.offload(build(make, None), device=pager.device), build(make, pager.device)
    assert all(torch.equal(model(x), reference(x)) for _ in range(2))
    assert LAYERS * WIDTH**2 / 2 <= pager.stats().host_bytes <= LAYERS * WIDTH**2


@pytest.mark.parametrize("make", [nf4, q8])
@on_real_devices
@pytest.mark.skipif(not CAN_REWRAP, reason="needs torch 2.10")
def test_the_librarys_own_code_can_wrap_a_paged_parameter_again(pager, pair, x):
    model, reference = pair
    keep_resident(pager, 0)
    for each in pair:
        each[0].weight = each[0].weight.to(pager.device)
    model[1].weight = copy.copy(model[1].weight)
    assert isinstance(model[0].weight, type(reference[0].weight)) and torch.equal(model(x), reference(x))


def test_a_float_parameter_keeps_its_class_through_a_conversion_and_learns(pager, x):
    class Noted(nn.Parameter):
        pass

    layer = nn.Linear(WIDTH, WIDTH)
    reference = copy.deepcopy(layer).to(pager.device, torch.float64)
    layer.weight = Noted(layer.weight.data)
    layer.weight.note = "kept"
    aimdo.offload(layer, device=pager.device).double()
    for each in layer, reference:
        with torch.enable_grad():
            each(x.double()).square().sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert isinstance(layer.weight, Noted) and layer.weight.note == "kept"
    assert torch.equal(layer(x.double()), reference(x.double())) and pager.stats().host_bytes == 8 * WIDTH**2


def llama():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes))


@on_real_devices
@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_qlora_trains_merges_and_saves(pager, bits, tmp_path):
    peft, _ = pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    llama().save_pretrained(tmp_path)
    tokens, results = torch.randint(99, (2, 6), device=pager.device), []

    def load(path, **options):
        return transformers.LlamaForCausalLM.from_pretrained(path, device_map=pager.device, **options)

    for is_offloaded in False, True:
        model = load(tmp_path, quantization_config=transformers.BitsAndBytesConfig(**{bits: True})).train()
        if is_offloaded:
            aimdo.offload(model, device=pager.device)
            keep_resident(pager, 0.5)
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        with torch.enable_grad():
            model(tokens).logits.square().mean().backward()
        gradients = [each.grad for each in model.parameters() if each.requires_grad]
        paged = pager.stats().host_bytes
        merged = model.merge_and_unload()
        merged.save_pretrained(tmp_path / "merged")
        results.append([*gradients, merged(tokens).logits, load(tmp_path / "merged").train()(tokens).logits])
    assert all(map(torch.equal, *results)) and pager.stats().host_bytes >= paged > 0


@pytest.mark.parametrize(("make", "fullgraph"), [(q8, True), (int8, False)])
def test_it_can_be_compiled(host, make, fullgraph):
    model, reference, x = build(make, "cpu")[:1], build(make, "cpu")[:1], torch.randn(3, WIDTH)
    aimdo.offload(model, device="cpu")(x)
    keep_resident(host, 0)
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=fullgraph)(x), reference(x))


@on_real_devices
def test_what_compressed_tensors_decompresses_in_the_first_call_is_paged_too(pager, tmp_path):
    library = pytest.importorskip("compressed_tensors")
    schemes, model = library.quantization, llama()
    groups = {"all": schemes.preset_name_to_scheme("W4A16", ["Linear"])}
    schemes.apply_quantization_config(model, schemes.QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, parameter in model.named_parameters():
        if name.endswith(("scale", "zero_point")):
            parameter.fill_(0.01 * name.endswith("scale"))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model), model.save_pretrained(tmp_path), compressor.update_config(tmp_path)

    model, reference = (type(model).from_pretrained(tmp_path, device_map=each) for each in ("cpu", pager.device))
    aimdo.offload(model, device=pager.device)
    keep_resident(pager, 0.5)
    tokens = torch.randint(99, (1, 5), device=pager.device)
    assert all(torch.equal(model(tokens).logits, reference(tokens).logits) for _ in range(3))
    assert pager.stats().host_bytes > 0.9 * sum(each.nbytes for each in reference.parameters())
