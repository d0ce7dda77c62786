"""Large tensors that are no parameters, and the warning about what is not paged."""

import copy
import dataclasses
import weakref
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import aimdo
from tests.support import MiB, keep_resident, on_meta, saved, uploads

WIDTH = 512
Pair = namedtuple("Pair", "name matrix")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    matrix: torch.Tensor


class Hoard(nn.Module):
    """Seven matrices of 1 MiB each."""

    def __init__(self, device="cpu"):
        super().__init__()
        torch.manual_seed(0)
        matrices = [(torch.randn(WIDTH, WIDTH) / 20).to(device) for _ in range(7)]
        self.register_buffer("buffer", matrices.pop())
        self.attribute, self.transposed = matrices[-1], matrices.pop().t()
        self.listed, self.named = [matrices.pop()], {"key": (1, Pair("pair", matrices.pop()))}
        self.helper = SimpleNamespace(matrix=matrices.pop(), inner=Frozen(matrices.pop()))
        self.helper.itself, self.unregistered = self.helper, [nn.Parameter(matrices.pop())]
        self.bias = torch.randn(WIDTH).to(device)

    def matrices(self):
        yield from (self.buffer, self.attribute, self.transposed, self.listed[0], self.named["key"][1].matrix)
        yield from (self.helper.matrix, self.helper.inner.matrix, self.unregistered[0])

    def forward(self, x):
        for matrix in self.matrices():
            x = x @ matrix.to(x.dtype) + self.bias
        return x


@pytest.fixture
def x(pager):
    return torch.randn(3, WIDTH, device=pager.device)


def test_they_are_paged_wherever_a_module_keeps_them(pager, x):
    model, reference = aimdo.offload(Hoard(pager.device), device=pager.device), Hoard(pager.device)
    keep_resident(pager, 0.5)
    assert pager.stats().host_bytes == 7 * MiB and all(torch.equal(model(x), reference(x)) for _ in range(2))
    twin = copy.deepcopy(model)
    assert pager.stats().host_bytes == 14 * MiB
    for each in model, twin, reference:
        each.attribute[0] = 1  # which its transposed view must see
        each.half()
    assert pager.stats().host_bytes == 13 * MiB and model.state_dict()["buffer"].is_cpu
    assert torch.equal(model(x), reference(x)) and torch.equal(twin(x), reference(x))
    aimdo.restore(model)
    assert all(
        type(each) in (torch.Tensor, nn.Parameter) and each.is_cpu for each in [*model.matrices(), model.bias]
    )
    assert all(torch.equal(a, b.cpu()) for a, b in zip(model.matrices(), reference.matrices(), strict=True))


@pytest.mark.gpu
def test_attributes_on_the_cpu_stay_there_as_they_do_without_aimdo(cuda):
    model = aimdo.offload(Hoard(), device=cuda.device)
    assert [each.is_cuda for each in model.matrices()] == [True] + 7 * [False]
    assert cuda.stats().host_bytes == MiB and model.attribute.numpy().any()


def test_a_buffer_that_another_model_has_too_stays_as_it_is_there(pager):
    one, other, table = nn.Module(), nn.Module(), torch.randn(WIDTH, WIDTH)
    one.register_buffer("table", table), other.register_buffer("table", table)
    aimdo.offload(one, device=pager.device)
    assert type(other.table) is torch.Tensor and pager.stats().host_bytes == MiB


class Cached(nn.Module):
    def __init__(self, fill, write):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("cache", fill(WIDTH, WIDTH))
        self.write = write

    def forward(self, x):
        self.write(self, x.sum(0))
        return x @ self.cache


WRITES = {
    "item": lambda layer, row: layer.cache[3:5].copy_(layer.cache[2:4] + row),
    "in place": lambda layer, row: layer.cache.data.add_(row),
    "replaced": lambda layer, row: setattr(layer, "cache", layer.cache + row),
    "data": lambda layer, row: setattr(layer.cache, "data", layer.cache + row),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_buffer_that_each_call_writes_stops_being_paged(pager, x, write):
    model, reference = (Cached(torch.randn, WRITES[write]) for _ in range(2))
    aimdo.offload(model, device=pager.device), reference.to(pager.device)
    views = [each.cache[4] for each in (model, reference)]
    keep_resident(pager, 0)
    assert all(torch.equal(model(x), reference(x)) for _ in range(4))
    assert uploads(pager, lambda: (model(x), reference(x))) == 0 and type(model.cache) is torch.Tensor
    assert torch.equal(*views)


def test_a_buffer_of_zeros_is_taken_for_a_cache_at_once(host):
    model = aimdo.offload(Cached(torch.zeros, WRITES["item"]), device="cpu")
    assert type(model.cache) is torch.Tensor


def test_loading_a_state_dict_does_not_make_a_cache(pager):
    model = aimdo.offload(Hoard(pager.device), device=pager.device)
    for _ in range(3):
        model.load_state_dict(Hoard().state_dict())
        model(torch.ones(1, WIDTH, device=pager.device))
    assert type(model.buffer) is not torch.Tensor


def test_one_warning_says_what_is_not_paged_and_why(host, caplog):
    model = nn.ModuleDict({"linear": nn.Linear(1024, 1024), "memory": nn.LSTM(256, 256)})
    model.register_buffer("graph", torch.ones(256, 256).to_sparse())
    aimdo.offload(aimdo.offload(model, device="cpu"))
    (record,) = caplog.records
    assert record.name == "aimdo" and record.levelname == "WARNING"
    for words in "3.3 MiB of 7.3 MiB", "recurrent", "'memory.weight_ih_l0'", "sparse", "'graph'":
        assert words in record.getMessage()


@pytest.mark.parametrize("widths", [(1536, 256), (8, 32)])
def test_less_than_a_tenth_or_a_tiny_model_gets_no_warning(host, caplog, widths):
    aimdo.offload(nn.Sequential(nn.Linear(widths[0], widths[0]), nn.RNN(widths[1], widths[1])), device="cpu")
    assert not caplog.records


def test_an_attribute_that_the_program_holds_too_is_left_to_it(pager, x, caplog):
    model, reference = Hoard(pager.device), Hoard(pager.device)
    held = model.listed[0]
    aimdo.offload(model, device=pager.device)(x)
    assert model.listed[0] is held and pager.stats().host_bytes == 6 * MiB
    assert "also holds outside the model ('listed.0')" in caplog.text
    held.data.mul_(2), reference.listed[0].mul_(2)
    assert torch.equal(model(x), reference(x))


@pytest.mark.parametrize("reshape", [lambda cache: cache.t_(), lambda cache: cache.resize_(WIDTH, WIDTH // 2)])
def test_a_buffer_can_change_its_shape_in_place(pager, x, reshape):
    model, reference = (Cached(torch.randn, lambda layer, _: reshape(layer.cache)) for _ in range(2))
    aimdo.offload(model, device=pager.device), reference.to(pager.device)
    assert all(torch.equal(model(x), reference(x)) for _ in range(2))


def test_attributes_that_cannot_be_searched_or_paged_are_left_alone(host):
    class Strict:
        __slots__ = ("unset",)

        def __getattr__(self, name):
            raise KeyError(name)

    model, jagged = nn.Linear(WIDTH, WIDTH), [torch.randn(WIDTH, WIDTH)] * 2
    model.others = [
        weakref.proxy(nn.Identity()),
        Strict(),
        torch.nested.nested_tensor(jagged, layout=torch.jagged),
    ]
    aimdo.offload(model, device="cpu")
    assert host.stats().host_bytes == MiB


def test_a_large_buffer_stays_in_its_file(pager, x, tmp_path):
    reference = Cached(torch.randn, lambda layer, row: None)
    path = saved(reference, tmp_path / "model.safetensors")
    model = aimdo.offload(on_meta(Cached, torch.randn, reference.write), weights=path, device=pager.device)
    assert (pager.stats().read_bytes, pager.stats().host_bytes) == (0, 0)
    assert torch.equal(model(x), reference.to(pager.device)(x)) and not list(model.parameters())
    assert torch.equal(aimdo.restore(model).cache, reference.cache.cpu()) and type(model.cache) is torch.Tensor


def test_trainable_weights_of_a_quantized_model_are_not_taken_for_adapters(host):
    model = nn.ModuleDict({"table": nn.Embedding(1024, 64), "attention": nn.Linear(512, 512)})
    model["lora"], model["experts"] = nn.Linear(512, 16), nn.Linear(2048, 2048).requires_grad_(False)
    aimdo.offload(model, device="cpu")
    assert [name for name, layer in model.items() if type(layer.weight) is nn.Parameter] == ["lora"]


def test_a_buffer_that_is_larger_than_the_budget_stays(caplog):
    model = Cached(torch.randn, lambda layer, row: None)
    expected = model(x := torch.randn(3, WIDTH))
    aimdo.offload(model, device="cpu", budget="512KiB", page_size="64KiB")
    assert torch.equal(model(x), expected) and "larger than the budget" in caplog.text
