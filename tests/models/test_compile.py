"""torch.compile and CUDA graphs."""

import copy
import shutil

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import aimdo
from tests.models.test_capture import small_language_model
from tests.support import (
    Chain,
    allow,
    assert_clean,
    keep_resident,
    offloaded,
    on_meta,
    run_child,
    saved,
    streamer_of,
    uploads,
)

D = 128


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.conv = nn.Linear(D, 2 * D), nn.Conv1d(D, D, 3, padding=1)
        self.down = nn.Parameter(torch.randn(2 * D, D) / D)

    def forward(self, x):
        x = x + self.up(x.to(self.up.weight.dtype)).relu() @ self.down
        return self.conv(x.transpose(1, 2)).transpose(1, 2).contiguous()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(100, D), nn.Parameter(torch.randn(64, D))
        self.blocks = nn.ModuleList(Block() for _ in range(10))

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return x @ self.embedding.weight.t()


@pytest.fixture(autouse=True)
def counter():
    torch._dynamo.reset()
    yield CompileCounterWithBackend("aot_eager")
    torch._dynamo.reset()


def compiled(model, how, **options):
    if how == "whole":
        return torch.compile(model, **options)
    if how == "within a function":
        return torch.compile(lambda *args: model(*args) + 0, **options)
    for each in model.blocks if how == "per block" else [model]:
        each.compile(**options)
    return model


@pytest.mark.parametrize("how", ["whole", "in place", "per block", "within a function"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_one_graph_whatever_is_evicted(pager, counter, how, when):
    model = Net()
    model.blocks = model.blocks[: 10 if how == "per block" else 2]
    reference, tokens = copy.deepcopy(model).to(pager.device), torch.randint(100, (2, 7), device=pager.device)
    if when == "before":
        run = compiled(model, how, backend=counter, fullgraph=True)
        run(tokens.cpu())
        counter.clear()
    aimdo.offload(model, device=pager.device)
    if when == "after":
        run = compiled(model, how, backend=counter, fullgraph=True)
    for share in 1, 0, 0, 0.5, 1:
        keep_resident(pager, share)
        assert torch.equal(run(tokens), reference(tokens))
        aimdo.release(model)
    assert counter.frame_count == 1 and pager.stats().pinned_pages == 0
    aimdo.restore(model)
    assert torch.equal(run(tokens.cpu()), reference.cpu()(tokens.cpu()))


def test_changing_shapes_edits_and_files(pager, counter, tmp_path):
    reference = Net()
    del reference.blocks[1:]
    model = on_meta(Net)
    del model.blocks[1:]
    aimdo.offload(model, weights=saved(reference, tmp_path / "m"), device=pager.device)
    run = torch.compile(model, backend=counter)
    for length in range(3, 12):
        tokens = torch.randint(100, (2, length), device=pager.device)
        for each in model, reference.to(pager.device):
            each.blocks[0].down.mul_(0.9)
            each.blocks[0].up.weight.data = each.blocks[0].up.weight * 1.1
        assert torch.equal(run(tokens), reference(tokens))
    assert counter.frame_count == 2


def test_a_sequential_is_compiled_and_copies_run_ahead(pager, counter):
    model, reference = offloaded(pager, nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6))), share=0)
    run, x = torch.compile(model, backend=counter, fullgraph=True), torch.randn(2, 1024, device=pager.device)
    assert all(torch.equal(run(x), reference(x)) for _ in range(3))
    assert counter.frame_count == 1 and streamer_of(pager).ring._ahead


def test_a_graph_break_with_a_view_of_a_weight_across_it(pager, counter):
    class Broken(Block):
        def forward(self, x):
            view = self.down.t()[1:]
            x = self.up(x)
            torch._dynamo.graph_break()
            return nn.functional.linear(x, view) * self.down.abs().max().item()

    model, reference = offloaded(pager, Broken().requires_grad_(torch.__version__ >= "2.13"), share=0)
    run, x = torch.compile(model, backend=counter), torch.randn(2, D, device=pager.device)
    assert all(torch.equal(run(x), reference(x)) for _ in range(3))


def test_gradients_through_a_compiled_model(pager, counter):
    model, reference = offloaded(pager, Chain(3, width=D), share=0)
    for each in model, reference:
        each.layers[1].weight.requires_grad_(False)
    x = torch.randn(2, D, device=pager.device)
    with torch.enable_grad():
        torch.compile(model, backend=counter, fullgraph=True)(x).sum().backward()
        reference(x).sum().backward()
    for one, other in zip(model.parameters(), reference.parameters(), strict=True):
        assert one.grad is other.grad is None or torch.equal(one.grad, other.grad)


def test_what_cannot_be_traced_is_refused(host):
    model, reference = offloaded(host, Chain(2, width=D))
    x = torch.randn(2, D)
    with pytest.raises(Exception, match="edits an offloaded weight"):
        torch.compile(lambda: model.layers[0].weight.mul_(2), backend="aot_eager", fullgraph=True)()
    for strict in False, True:
        with pytest.raises(Exception, match=r"offloaded.*aimdo\.restore\(\)"):
            torch.export.export(model, (x,), strict=strict)
    assert torch.equal(model(x), reference(x))


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler")
@pytest.mark.parametrize("back_end", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["tied", "mixture"])
def test_a_language_model_under_inductor_has_the_bits_of_the_plain_compiled_one(pager, kind, monkeypatch):
    model = small_language_model(kind, layers=1)
    if kind == "mixture":
        model.set_experts_implementation("batched_mm")
    model, reference = offloaded(pager, model)
    tokens, counts = torch.randint(4096, (1, 3), device=pager.device), torch._dynamo.utils.counters["stats"]
    untimed = {"shape_padding": False}  # inductor decides that by timing, and some reductions too
    untimed |= {"deterministic": True} if torch.__version__ >= "2.11" else {}
    expected = torch.compile(reference, fullgraph=True, options=untimed)(tokens, use_cache=False).logits
    assert not torch.equal(expected, reference(tokens).logits)  # so the fusions show
    run, graphs = torch.compile(model, fullgraph=True, options=untimed), counts["unique_graphs"]
    for share in 1, 0, 1:
        keep_resident(pager, share)
        assert torch.equal(run(tokens, use_cache=False).logits, expected)
        model.forward.model.captures.generation += 1  # as when its CUDA graphs are outdated, so it gets new keys
    keep_resident(pager, 0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        streamed = uploads(pager, lambda: run(tokens, use_cache=False))
    if torch.__version__ >= "2.11":  # no weight is taken apart
        monkeypatch.setattr("aimdo.models.tensor.WeightTensor.__tensor_flatten__", None)
    assert torch.equal(run(tokens, use_cache=False).logits, expected)
    assert not any("aimdo::fetch" in event.name for event in profiler.events())
    assert (
        counts["unique_graphs"] == graphs + 1 and streamed < (2 if kind == "tied" else 0.7) * pager.vbars[0].size
    )


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler")
def test_under_inductor_blocks_share_a_graph_and_follow_their_weights(host):
    model, reference = offloaded(host, nn.Sequential(*(Chain(1, width=D) for _ in range(3))), share=0.5)
    x, counts = torch.randn(2, D), torch._dynamo.utils.counters["stats"]
    graphs = counts["unique_graphs"]
    for block in *model, *reference:
        block.compile(fullgraph=True)
    assert torch.equal(model(x), reference(x)) and counts["unique_graphs"] == graphs + 2
    for each in model, reference:
        each[0].layers[0].weight.data = each[0].layers[0].weight * 2
        each[1].layers[0].weight = each[2].layers[0].weight
        each[2].layers[0].weight = nn.Parameter(torch.eye(D))
    assert torch.equal(model(x), reference(x))


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler")
@pytest.mark.filterwarnings("ignore:An output with one or more")
def test_under_inductor_a_weight_may_be_resized_in_place_or_hidden(host):
    model, reference = offloaded(host, nn.Sequential(nn.Linear(D, D, bias=False)))
    x, larger, other, run = torch.randn(2, D), torch.randn(2 * D, D), torch.randn(3, D), torch.compile(model)
    changes = [lambda layer: None, lambda layer: torch.add(larger, 1, out=layer.weight)]
    for change in *changes, lambda layer: (vars(layer).update(weight=other), torch._dynamo.reset()):
        change(model[0]), change(reference[0])
        assert torch.equal(run(x), reference(x)) and torch.equal(model(x), reference(x))


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler")
def test_under_inductor_tied_weights_may_get_new_keys_or_be_untied(host):
    model, reference = offloaded(host, nn.Sequential(*(nn.Linear(D, D, bias=False) for _ in range(2))))
    x, counts = torch.randn(2, D), torch._dynamo.utils.counters["stats"]
    run, graphs = torch.compile(lambda x: model[1](model[0](x)), fullgraph=True), counts["unique_graphs"]
    untied, expected, model[1].weight = model[1].weight, reference(x), model[0].weight
    for _ in range(3):
        assert torch.equal(run(x), reference[0](reference[0](x)))
        model.forward.model.captures.generation += 1
    assert counts["unique_graphs"] == graphs + 1
    model[1].weight = untied
    assert torch.equal(run(x), expected)


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler")
def test_a_graph_that_was_traced_on_one_model_renews_the_keys_of_another(host):
    (a, _), (b, _) = (offloaded(host, Chain(2, width=D)) for _ in range(2))
    run, x = torch.compile(lambda first, second, x: second(first(x))), torch.randn(2, D)
    run(a.layers[0], a.layers[1], x), run(a.layers[0], b.layers[1], x)
    aimdo.release(b), run(a.layers[0], b.layers[1], x)
    before = b.layers[1].weight.aimdo_key
    b.forward.model.captures.generation += 1
    aimdo.release(b), run(a.layers[0], b.layers[1], x)
    assert b.layers[1].weight.aimdo_key is not before


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler")
def test_the_compilers_cache_serves_another_model_without_a_warning(host, recwarn, caplog):
    x, counters = torch.randn(2, D), torch._dynamo.utils.counters["aot_autograd"]
    for _ in range(2):
        torch._dynamo.reset()
        hits, (model, reference) = counters["autograd_cache_hit"], offloaded(host, nn.Sequential(nn.Linear(D, D)))
        assert torch.equal(torch.compile(model)(x), reference(x))
    assert counters["autograd_cache_hit"] == hits + 1
    assert "WeightTensor" not in caplog.text + "".join(str(each.message) for each in recwarn)


@pytest.mark.gpu
def test_inductor_stays_within_the_budget_and_so_do_its_cuda_graphs(cuda, allocator):
    model, reference = offloaded(cuda, Chain(24))
    x = torch.randn(4, 1024, device="cuda")
    expected = reference(x)
    del reference

    def check(run, times):
        for _ in range(times):
            torch.testing.assert_close(run(x), expected, rtol=1e-4, atol=1e-4)
            aimdo.release(model)

    run = torch.compile(model)
    check(run, 4)
    allow(cuda, 32 << 20)
    check(run, 1)
    cuda.budget = None
    graphed = torch.compile(model, mode="reduce-overhead")
    if allocator == "pluggable":
        with pytest.raises(RuntimeError, match="cannot make CUDA graphs under aimdo's allocator='pluggable'"):
            graphed(x)
    check(model if allocator == "pluggable" else graphed, 4)


def test_inductors_first_question_to_a_pluggable_allocator_gets_a_refusal_with_a_remedy():
    child = run_child("""
        import pytest
        from torch._inductor.cudagraph_trees import check_memory_pool
        from aimdo.allocator.pluggable import refuse_graph_trees
        refuse_graph_trees()
        with pytest.raises(RuntimeError, match="Use allocator='native'"):
            check_memory_pool(0, (0, 1), [])
    """)
    assert_clean(child)


def test_a_layer_that_swaps_its_weights_data_between_two_graphs(host):
    """compressed-tensors' layers do this."""

    class Swapping(nn.Linear):
        @torch.compiler.disable(recursive=False)
        def forward(self, x):
            self.weight.data = self.weight.data
            return super().forward(x)

    reference, x = nn.Sequential(Swapping(D, D)), torch.randn(2, D)
    model = aimdo.offload(copy.deepcopy(reference), device="cpu")
    assert torch.equal(torch.compile(model, backend="aot_eager")(x), reference(x))
