"""Mixtures of experts upload what is routed to, and no more."""

import copy
import random

import pytest
import torch
import transformers
from torch import nn

import aimdo
from tests.support import MiB, keep_resident, offloaded, on_meta, saved, uploads

EXPERTS, D = 8, 512
EXPERT = 4 * D * D


class Mixture(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        if how == "modules":
            self.experts = nn.ModuleList(nn.Linear(D, D, bias=False) for _ in range(EXPERTS))
        else:
            shape = (EXPERTS * D, D) if how == "flat" else (EXPERTS, D, D)
            self.stack = nn.Parameter(torch.randn(shape) / D)

    def forward(self, x, route):
        picks = torch.tensor(route, device=x.device)
        if self.how == "modules":
            return sum(self.experts[e](x) for e in route)
        if self.how == "index":
            return (x @ self.stack[picks]).sum(0)
        if self.how == "index_select":
            return (x @ self.stack.index_select(0, picks)).sum(0)
        if self.how == "tensor":
            return sum(nn.functional.linear(x, self.stack[e]) for e in picks)
        return sum(x @ self.stack.view(EXPERTS, D, D)[e] for e in route)


HOWS = ["modules", "integer", "tensor", "flat", "index", "index_select"]


@pytest.mark.parametrize("how", HOWS)
@pytest.mark.parametrize("source", ["ram", "file"])
def test_only_routed_experts_become_resident(pager, tmp_path, how, source):
    reference = Mixture(how)
    if source == "ram":
        model = aimdo.offload(copy.deepcopy(reference), device=pager.device)
    else:
        model = aimdo.offload(on_meta(Mixture, how), weights=saved(reference, tmp_path / "m"), device=pager.device)
    x, seen = torch.randn(3, D, device=pager.device), set()
    if pager.device != "cpu" and how != "modules":  # a GPU with room for all takes a stack whole
        seen.update(range(EXPERTS))
    for route in [1, 6], [6, 6, 2], [1, 2], list(range(EXPERTS)), [7, 0]:
        assert torch.equal(model(x, route), reference.to(pager.device)(x, route))
        seen.update(route)
        assert pager.stats().uploaded_bytes == len(seen) * EXPERT


@pytest.mark.parametrize("how", HOWS)
def test_streamed_experts_are_not_guessed(pager, how):
    model, reference = offloaded(pager, Mixture(how), share=0)
    x, rng = torch.randn(3, D, device=pager.device), random.Random(0)
    for number in range(40):
        if number == 20:
            before = pager.stats().uploaded_bytes
        route = rng.sample(range(EXPERTS), 2)
        assert torch.equal(model(x, route), reference(x, route))
    most = 48 if pager.device != "cpu" else 44 if how == "modules" else 40  # a kernel's bytes are counted late
    assert pager.stats().uploaded_bytes - before <= most * EXPERT


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_sliced_weight_can_still_be_used_whole_edited_and_laid_out_anew(pager, share):
    model, reference = offloaded(pager, Mixture("integer"), share)
    x, route = torch.randn(3, D, device=pager.device), [0, 7]
    with aimdo.record(pager.device):  # or a GPU with room for all would not cut it
        model(x, route)
    assert [region.name for region in pager.vbars[0]._pages.regions[:2]] == ["stack[0]", "stack[1]"]
    for edit in lambda m: m.stack.mul_(2), lambda m: m.stack[7].add_(1), lambda m: m.stack[2:5, 3].zero_():
        edit(model), edit(reference)
        assert torch.equal(model(x, route), reference(x, route))
        assert torch.equal(model.stack + 0, reference.stack)
        aimdo.release(model)
    with torch.enable_grad():
        model(x, route).sum().backward(), reference(x, route).sum().backward()
    assert torch.equal(model.stack.grad, reference.stack.grad) and pager.stats().pinned_pages == 0


def test_a_pick_out_of_range_is_an_error(host):
    model, _ = offloaded(host, Mixture("index"))
    with pytest.raises(IndexError):
        model(torch.randn(3, D), [EXPERTS])


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_mixtral_from_its_original_checkpoint(pager, tmp_path, implementation):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.MixtralConfig(vocab_size=64, num_hidden_layers=2, num_local_experts=16, **sizes)
    reference = transformers.MixtralForCausalLM(config).bfloat16().eval()
    reference.save_pretrained(tmp_path)
    assert b"experts.15.w3.weight" in (tmp_path / "model.safetensors").read_bytes()[:20_000]
    reference = transformers.MixtralForCausalLM.from_pretrained(tmp_path).to(pager.device)
    model = aimdo.from_pretrained(transformers.MixtralForCausalLM, tmp_path, device=pager.device)
    for each in model, reference:
        each.set_experts_implementation(implementation)
    tokens = torch.randint(64, (1, 5), device=pager.device)
    expert, others = 3 * 256 * 512 * 2, MiB + 2 * 64 * 256 * 2
    if pager.device == "cpu" and (implementation != "grouped_mm" or torch.__version__ >= "2.11"):
        assert uploads(pager, lambda: model(tokens[:, :1])) == others + 2 * 2 * expert
    for share in 0, 0.5, 1:
        keep_resident(pager, share)
        assert torch.equal(model(tokens).logits, reference(tokens).logits)
        assert torch.equal(
            *(each.generate(tokens, max_new_tokens=3, do_sample=False) for each in (model, reference))
        )
