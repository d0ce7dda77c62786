"""A lookup fetches its rows, and not the table."""

import copy

import pytest
import torch
import transformers
from torch import nn

import aimdo
from tests.backends.fake_kernels import give_gather_kernel
from tests.kernels.files import random_blocks, write_gguf
from tests.support import Chain, MiB, allow, keep_resident, offloaded, on_meta, reads, saved, uploads

ROWS, WIDTH = 16384, 128
ROW = 4 * WIDTH


@pytest.fixture(params=[False, True], ids=["twin", "kernel"])
def either(request, back_end, monkeypatch):
    """Run a test with the gather kernel, and without."""
    if not request.param:
        monkeypatch.setattr("aimdo.kernels.gather.kernel", lambda *args: None)
    elif back_end == "fake":
        give_gather_kernel(request.getfixturevalue("driver"), monkeypatch)
    elif back_end == "host":
        pytest.skip("the host has no kernels")


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


class Lookup(nn.Module):
    def __init__(self, how="layer"):
        super().__init__()
        self.how, self.table, self.out = (
            how,
            (Scaled if how == "subclass" else nn.Embedding)(ROWS, WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )

    def forward(self, ids):
        if self.how == "index":
            return self.out(self.table.weight[ids - ROWS])
        if self.how == "index_select":
            return self.out(self.table.weight.index_select(0, ids.flatten()))
        return self.out(self.table(ids))


def some_ids(pager):
    return torch.tensor([[5, 900, ROWS - 1], [0, 6, 7]], device=pager.device)


@pytest.mark.parametrize("how", ["layer", "subclass", "index", "index_select"])
@pytest.mark.parametrize("source", ["ram", "file"])
def test_only_rows_cross_the_link(pager, either, tmp_path, how, source):
    reference, ids = Lookup(how), some_ids(pager)
    model = copy.deepcopy(reference) if source == "ram" else on_meta(Lookup, how)
    aimdo.offload(
        model, weights=saved(reference, tmp_path / "m") if source == "file" else None, device=pager.device
    )
    keep_resident(pager, 0.5)
    reference.to(pager.device)
    for each in (
        ids,
        ids.int(),
        ids.t() if how != "index" else ids,
        ids[0, 0] if how == "layer" else ids,
        ids[:, [0, 0]],
    ):
        assert torch.equal(model(each), reference(each))
    assert reads(pager, lambda: model(ids)) == (source == "file") * 6 * ROW
    assert uploads(pager, lambda: model(ids)) == 6 * ROW
    for each in model, reference:
        each.table.weight[900].add_(1)
        each.state_dict()["table.weight"][5] = 3
    assert torch.equal(model(ids), reference(ids))


@pytest.mark.parametrize("source", ["ram", "file"])
def test_a_table_larger_than_the_budget(host, tmp_path, source):
    reference = Lookup()
    model = copy.deepcopy(reference) if source == "ram" else on_meta(Lookup)
    aimdo.offload(
        model, weights=saved(reference, tmp_path / "m") if source == "file" else None, device="cpu", budget=4 * MiB
    )
    host.budget = 3 * MiB
    for ids in some_ids(host), torch.arange(ROWS), torch.zeros(0, dtype=torch.long):
        assert torch.equal(model(ids), reference(ids))
    assert host.stats().peak_bytes <= 3 * MiB


def test_a_table_comes_to_stay_only_in_spare_room_and_is_the_first_to_go(pager, either):
    model, _ = offloaded(pager, Lookup())
    ids = some_ids(pager)
    assert [uploads(pager, lambda: model(ids)) for _ in range(3)] == [6 * ROW + WIDTH * ROW, ROWS * ROW, 0]
    pager.vbars[0].evict(1)
    keep_resident(pager, 0.9)
    assert uploads(pager, lambda: model(ids)) == 6 * ROW


@pytest.mark.parametrize("wrong", [-1, ROWS])
def test_an_index_out_of_range_is_an_error(host, wrong):
    model, _ = offloaded(host, Lookup())
    with pytest.raises(IndexError, match="out of range"):
        model(torch.tensor([3, wrong]))


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize])
@pytest.mark.parametrize("how", ["layer", "subclass", "index"])
def test_under_a_transform(pager, either, transform, how):
    model, reference = offloaded(pager, Lookup(how), share=0)
    assert torch.equal(transform(model)(some_ids(pager)), transform(reference)(some_ids(pager)))


def test_gradients_are_those_of_the_table(pager, either):
    model, reference = offloaded(pager, Lookup(), share=0)
    with torch.enable_grad():
        for each in model, reference:
            each(some_ids(pager)).square().sum().backward()
    assert torch.equal(model.table.weight.grad, reference.table.weight.grad)


def test_a_quantized_table_decodes_only_its_rows(pager, tmp_path):
    values = write_gguf(tmp_path / "m.gguf", {"weight": random_blocks("Q8_0", ROWS, WIDTH)})["weight"]
    model = aimdo.offload(on_meta(nn.Embedding, ROWS, WIDTH), weights=tmp_path / "m.gguf", device=pager.device)
    for _ in range(3):
        assert torch.equal(model(some_ids(pager)).cpu(), values[some_ids(pager).cpu()])
    assert pager.stats().uploaded_bytes == 3 * 6 * ROW


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_token_takes_little_more_than_what_does_not_fit(host, is_tied):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 12, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=10240, tie_word_embeddings=is_tied, **sizes)
    model, reference = offloaded(host, transformers.LlamaForCausalLM(config).eval())
    head, layers, token = 10 * MiB, 30 * MiB, torch.ones(1, 1, dtype=torch.long)
    allow(host, head + layers // 2)
    for _ in range(5):
        assert torch.equal(model(token).logits, reference(token).logits)
    assert uploads(host, lambda: model(token)) <= layers // 2 + 4 * MiB and host.stats().staging_bytes < head


@pytest.mark.parametrize("policy", ["watermark", "spread", "auto"])
def test_a_simulation_uploads_what_the_model_does_besides_its_rows(host, tmp_path, policy):
    model, ids = nn.Sequential(nn.Embedding(2048, 1024), Chain(12)), torch.tensor([[5, 6]])
    aimdo.offload(model, device="cpu", policy=policy)
    model(ids), model(ids)
    with aimdo.record("cpu") as trace:
        host.budget = 30 * MiB
        live = [uploads(host, lambda: model(ids)) for _ in range(6)]
    trace.save(tmp_path / "trace.jsonl")
    result = aimdo.simulate(tmp_path / "trace.jsonl", policy)
    assert result.steps[-1].uploaded_bytes == live[-1] - 2 * 4096 and trace.plot()


@pytest.mark.parametrize("policy", ["auto", "spread"])
@pytest.mark.parametrize("spare", [0, 1, 5])
def test_the_ring_makes_way_once_all_but_the_table_would_fit(host, policy, spare):
    model = nn.Sequential(nn.Embedding(32768, 512), *(nn.Linear(512, 512, bias=False) for _ in range(32)))
    ids = torch.arange(8)
    aimdo.offload(model, device="cpu", policy=policy, budget=20 * MiB, page_size=MiB)
    for budget in 20, 32 + spare:
        host.budget = budget * MiB
        each_step = [uploads(host, lambda: model(ids)) for _ in range(8)]
    assert each_step[-1] == len(ids) * 512 * 4


@pytest.mark.parametrize("back_end", ["fake"])
def test_a_tied_table_that_fits_is_uploaded_once(pager, either):
    model = nn.Sequential(nn.Embedding(2048, 1024), Chain(4), nn.Linear(1024, 2048))
    model[2].weight, model[1].unused = model[0].weight, nn.Linear(1024, 1024)
    aimdo.offload(model, device=pager.device)
    assert [uploads(pager, lambda: model(torch.tensor([5]))) for _ in range(3)] == [24 * MiB + 4096, 0, 0]


def test_a_recording_does_not_take_a_lookup_for_a_use_of_the_whole_tied_table(pager, either):
    model = nn.Sequential(nn.Embedding(2048, 1024), Chain(4), nn.Linear(1024, 2048))
    model[2].weight = model[0].weight
    (model, reference), ids = offloaded(pager, model), torch.tensor([5], device=pager.device)
    model(ids), model(ids)
    with aimdo.record() as trace:
        assert torch.equal(model(ids), reference(ids))
    assert [event.nbytes // MiB for event in trace.events if event.kind == "use"] == [4, 4, 4, 4, 8]
