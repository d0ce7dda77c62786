"""Any module, with no hints, bit for bit."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.nn import functional

import aimdo
from aimdo.models.tensor import WeightTensor
from tests.support import counting, keep_resident, offloaded

D = 128


class Reaching(nn.Module):
    """Uses its children's weights without calling them."""

    def __init__(self):
        super().__init__()
        self.table, self.inner, self.conv = nn.Embedding(D, D), nn.Linear(D, D), nn.Conv1d(D, D, 3)
        self.query = nn.Parameter(torch.randn(D, D))

    def forward(self, x):
        x = functional.linear(x, self.inner.weight) + self.table.weight[: x.shape[1]]
        x = x @ self.inner(self.query)
        return functional.conv1d(x.transpose(1, 2), self.conv.weight.flip(2))

    def encode(self, x):
        return x @ self.table.weight[torch.arange(D, device=x.device).flip(0)] + self.inner(x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.twice, self.head = nn.Embedding(D, D), nn.Linear(D, D), nn.Linear(D, D)
        self.head.weight = self.table.weight
        flat = torch.randn(4 * D, D)
        self.top, self.overlapping = nn.Parameter(flat[: 2 * D]), nn.Parameter(flat[D : 2 * D].T)
        self.apart = nn.Parameter(flat[3 * D :])
        self.nothing, self.nothing_either = nn.Parameter(torch.empty(0, D)), nn.Parameter(torch.empty(0, D))

    def forward(self, x):
        x = self.twice(self.twice(self.table(x.argmax(-1))))
        return self.head(x @ self.top[:D] @ self.overlapping @ self.apart)


class Transposing(nn.Module):
    """matmul folds a batch that is not contiguous only if the weight requires grad."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(D, D)

    def forward(self, x):
        return self.layer(x.transpose(0, 1)) + functional.linear(x.transpose(0, 1), self.layer.weight)


def encoder(**options):
    return nn.TransformerEncoderLayer(D, 4, 2 * D, batch_first=True, **options)


def convolutions():
    return nn.Sequential(
        nn.Unflatten(1, (1, 16)),
        nn.Conv2d(1, 64, 3),
        nn.BatchNorm2d(64),
        nn.Conv2d(64, 64, 3, padding=1, padding_mode="reflect"),
        nn.ConvTranspose2d(64, 32, 2),
    )


def causal_lm():
    import transformers

    sizes = {"hidden_size": D, "intermediate_size": 2 * D, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=D, tie_word_embeddings=True, **sizes))


def call(model, x):
    return model(x)


def padded(model, x):
    return model(
        x, src_key_padding_mask=torch.arange(16, device=x.device) >= torch.tensor([[9], [16], [12]]).to(x)
    )


CASES = {
    "attention": (lambda: nn.MultiheadAttention(D, 4, batch_first=True), lambda model, x: model(x, x, x)[0]),
    "cross attention": (lambda: nn.MultiheadAttention(D, 4), lambda model, x: model(x, x + 1, x + 2)[0]),
    "encoder layer": (encoder, call),
    "encoder with padding": (lambda: nn.TransformerEncoder(encoder(), 2), padded),
    "reaching": (Reaching, call),
    "another method": (Reaching, lambda model, x: model.encode(x)),
    "tied": (Tied, call),
    "transposing": (Transposing, call),
    "convolutions": (convolutions, call),
    "channels last": (lambda: convolutions().to(memory_format=torch.channels_last), call),
    "bfloat16": (lambda: encoder().bfloat16(), lambda model, x: model(x.bfloat16())),
    "recurrent": (lambda: nn.LSTM(D, D), lambda model, x: model(x)[0]),
    "parametrized": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(D, D)), call),
    "max_norm": (lambda: nn.Embedding(D, D, max_norm=1.0), lambda model, x: model(x.argmax(-1))),
    "a large bias": (lambda: nn.Sequential(nn.Linear(D, 4), nn.Linear(4, 1 << 16)), call),
    "no weights": (nn.GELU, call),
    "generate": (causal_lm, lambda model, x: model.generate(x.argmax(-1), max_new_tokens=3, do_sample=False)),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(("make", "run"), CASES.values(), ids=CASES)
def test_identical_when_evicted_half_resident_and_resident(pager, make, run):
    model, reference = offloaded(pager, make().eval())
    x = torch.randn(3, 16, D, device=pager.device)
    for share in 0, 0.5, 1:
        pager.vbars[0].set_watermark(int(share * pager.vbars[0].size))
        for mode in torch.inference_mode, torch.no_grad, torch.enable_grad:
            with mode():
                assert torch.equal(run(model, x), run(reference, x)), (share, mode)
    assert pager.stats().pinned_pages == 0


@pytest.mark.parametrize("fast_path", [True, False])
def test_torchs_fused_encoder_runs_exactly_when_it_would_have(pager, monkeypatch, fast_path):
    model, reference = offloaded(pager, encoder().eval(), share=0)
    fused, calls = torch._transformer_encoder_layer_fwd, []
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda *args: calls.append(1) or fused(*args))
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", fast_path)
    x = torch.randn(3, 16, D, device=pager.device)
    assert torch.equal(model(x), reference(x)) and len(calls) == 2 * fast_path


@pytest.mark.parametrize("mib", [12, 13, 14, 15, 16])
def test_a_fused_operation_runs_whenever_its_weights_fit(host, mib):
    layer = nn.TransformerEncoderLayer(512, 4, 2048, batch_first=True)
    model, reference = offloaded(host, nn.TransformerEncoder(layer, 3).eval())
    host.budget, x = mib << 20, torch.randn(1, 4, 512)
    assert all(torch.equal(model(x), reference(x)) for _ in range(3))


def test_shared_bytes_are_stored_once_and_stay_shared_and_nothing_else_does(pager):
    model = aimdo.offload(Tied(), device=pager.device)
    assert pager.stats().host_bytes == 5 * D * D * 4
    model.top[D].fill_(7)
    model.table.weight.fill_(2)
    assert model.overlapping[:, 0].eq(7).all() and model.head.weight.eq(2).all()
    aimdo.restore(model)
    assert model.head.weight is model.table.weight and model.nothing is not model.nothing_either
    assert model.overlapping.data_ptr() == model.top[D].data_ptr() and model.overlapping.stride() == (1, D)


def test_a_weight_keeps_its_alignment(host):
    layer = nn.Linear(D, D)
    layer.weight = nn.Parameter(torch.randn(D * D + 3)[3:].view(D, D))
    seen = []
    model = aimdo.offload(nn.Sequential(layer), device="cpu")
    layer.register_forward_pre_hook(lambda *_: seen.append(layer.weight.data_ptr() % 64))
    for watermark in 1 << 30, 0:
        host.vbars[0].set_watermark(watermark)
        model(torch.ones(D))
        seen.append(layer.weight._device_tensors.popitem()[0] % 64)
    assert seen == [12] * 4


def test_a_thousand_tiny_resident_layers_never_wait_or_dispatch(pager, monkeypatch):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(1000)))
    reference, x = copy.deepcopy(model).to(pager.device), torch.randn(1, 64, device=pager.device)
    with counting(pager._device.backend, "map") as calls:
        aimdo.offload(model, device=pager.device)
    assert not calls  # nothing is mapped, and so nothing touched, until it is used
    model(x)
    monkeypatch.setattr(WeightTensor, "__torch_dispatch__", None)
    transfers = "synchronize", "finish", "download", "wait", "upload", "map"
    with counting(pager._device.backend, *transfers) as calls, torch.profiler.profile() as profile:
        output = model(x)
    layers = [event.time_range.start for event in profile.events() if event.name == "aten::linear"]
    names = {event.name for event in profile.events() if event.time_range.start < max(layers)}
    assert len(layers) == 1000 and not re.search("Synchronize|HtoD|DtoH|item", " ".join(names))  # torch's waits
    assert not calls and torch.equal(output, reference(x))


def test_no_tensor_is_built_over_addresses_that_have_no_memory(fake, driver, monkeypatch):
    """On Windows the driver rejects that."""
    wrap = torch._C._construct_storage_from_data_pointer

    def checked(address, device, nbytes):
        driver._check_mapped(address, nbytes)
        return wrap(address, device, nbytes)

    monkeypatch.setattr(torch._C, "_construct_storage_from_data_pointer", checked)
    with pytest.raises(AssertionError, match="unmapped"):
        fake.vbar(1).alloc(1).tensor(torch.uint8, [1])
    model, reference = offloaded(fake, Reaching())
    x = torch.randn(3, 16, D)
    for share in 0, 1, 0:
        keep_resident(fake, share)
        assert torch.equal(model(x), reference(x)) and model.state_dict()
