"""Quantized parameters: fp8, and tensor subclasses."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import aimdo
from tests.support import LAYER, Chain, inputs, keep_resident, uploads


class Int8(torch.Tensor):
    """A wrapper as people write them by hand: it cannot be pinned, and does not say what its parts are."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, integers, scale, note):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, integers.shape, dtype=scale.dtype, device=integers.device
        )
        tensor.integers, tensor.scale, tensor.note = integers, scale, note
        return tensor

    def __repr__(self):
        return "Int8"

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        assert "pin_memory" not in str(func)
        if func.overloadpacket.__name__ in ("detach", "clone", "_to_copy"):
            parts = (
                func(part, **{"device": kwargs["device"]} if kwargs and "device" in kwargs else {})
                for part in (args[0].integers, args[0].scale)
            )
            return cls(*parts, args[0].note)
        return func(*tree_map_only(cls, lambda x: x.integers * x.scale, args), **kwargs or {})


def by_hand(model):
    for layer in model.layers:
        scale = layer.weight.abs().amax(1, keepdim=True) / 127
        layer.weight = nn.Parameter(Int8((layer.weight / scale).round().to(torch.int8), scale, "kept"), False)


def with_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())


def with_quanto(model):
    quanto = pytest.importorskip("optimum.quanto")
    quanto.quantize(model, weights=quanto.qint8)
    quanto.freeze(model)


def quantized(quantize, device, seed=0):
    torch.manual_seed(seed)
    model = Chain(8)
    quantize(model)
    if quantize is by_hand:  # `Module.to` would move the wrapper, and not its parts
        for layer in model.layers:
            layer.weight = nn.Parameter(layer.weight.to(device), False)
    return model.to(device)


@pytest.fixture(params=[by_hand, with_torchao, with_quanto])
def quantize(request):
    return request.param


def test_type_and_output_survive_eviction_at_the_packed_size(pager, quantize):
    model, reference = quantized(quantize, "cpu"), quantized(quantize, pager.device)
    weight, x = model.layers[0].weight, inputs(pager)
    aimdo.offload(model, device=pager.device)
    assert pager.stats().host_bytes == pager.vbars[0].size == 8 * LAYER // 4
    for share in 1, 0.5, 0:
        keep_resident(pager, share)
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                assert torch.equal(model(x), reference(x))
    assert uploads(pager, lambda: model(x)) == 8 * LAYER // 4
    assert model.layers[0].weight is weight and type(weight) is type(reference.layers[0].weight)
    assert (
        weight.device == x.device
        and isinstance(weight, nn.Parameter)
        and getattr(weight, "note", "kept") == "kept"
    )
    assert model.to(pager.device) is model and torch.equal(model(x), reference(x))

    aimdo.restore(model)
    assert torch.equal(model(x.cpu()), quantized(quantize, "cpu")(x.cpu())) and pager.stats().host_bytes == 0


@pytest.mark.parametrize("quantize", [with_torchao, with_quanto])
def test_state_dict_and_load_state_dict(pager, quantize):
    model, x = aimdo.offload(quantized(quantize, "cpu"), device=pager.device), inputs(pager)
    plain = quantized(quantize, "cpu", seed=1)
    assert uploads(pager, lambda: plain.load_state_dict(model.state_dict())) == 0
    assert torch.equal(plain.to(pager.device)(x), model(x))
    model.load_state_dict(quantized(quantize, pager.device, seed=2).state_dict())
    assert torch.equal(model(x), quantized(quantize, pager.device, seed=2)(x))


@pytest.mark.parametrize("quantize", [by_hand, with_torchao])
def test_a_deep_copy_is_offloaded_too(pager, quantize):
    model, x = aimdo.offload(quantized(quantize, "cpu"), device=pager.device), inputs(pager)
    twin = copy.deepcopy(model)
    assert pager.stats().host_bytes == 2 * 8 * LAYER // 4 and torch.equal(twin(x), model(x))


class Fp8(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1024, 1024).to(torch.float8_e4m3fn), False)

    def forward(self, x):
        if x.is_cuda and torch.cuda.get_device_capability() >= (8, 9):
            one = torch.ones((), device=x.device)
            return torch._scaled_mm(x.to(self.weight.dtype), self.weight.t(), one, one / 32, out_dtype=x.dtype)
        return x @ self.weight.to(x.dtype).t() / 32


def test_fp8_costs_a_byte_an_element(pager):
    model = nn.Sequential(*(Fp8() for _ in range(8)))
    reference, x = copy.deepcopy(model).to(pager.device), inputs(pager, rows=16)
    aimdo.offload(model, device=pager.device)
    keep_resident(pager, 0.5)
    assert all(torch.equal(model(x), reference(x)) for _ in range(3))
    assert uploads(pager, lambda: model(x)) == LAYER and pager.stats().host_bytes == 2 * LAYER
