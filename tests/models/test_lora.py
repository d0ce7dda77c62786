import copy

import pytest
import torch
import transformers

import aimdo
from tests.support import LAYER, Chain, allow, inputs, keep_resident, offloaded

peft = pytest.importorskip("peft")


def lora(seed, targets=("q_proj", "down_proj"), **options):
    torch.manual_seed(seed)
    return peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False, **options)


@pytest.fixture(params=["ram", "file"])
def llamas(request, pager, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, num_hidden_layers=3, **sizes))
    if request.param == "ram":
        return offloaded(pager, model.eval(), share=0.5)
    model.save_pretrained(tmp_path)
    from_disk = aimdo.from_pretrained(type(model), tmp_path, device=pager.device)
    keep_resident(pager, 0.5)
    return from_disk, model.eval().to(pager.device)


def rescale(model):
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("default", 0.3)


def test_add_rescale_swap_merge_and_delete(pager, llamas, tmp_path):
    tokens, outputs = torch.randint(99, (2, 6), device=pager.device), []
    for each in llamas:
        each(tokens), each(tokens)
    model, reference = (peft.get_peft_model(each, lora(1)).eval() for each in llamas)
    reference.save_pretrained(tmp_path / "adapter")
    for change in [
        lambda m: None,
        rescale,
        lambda m: (m.add_adapter("second", lora(2, ["v_proj", "embed_tokens"])), m.set_adapter("second")),
        lambda m: (m.load_adapter(tmp_path / "adapter", "loaded"), m.set_adapter("loaded")),
        lambda m: (m.add_adapter("dora", lora(3, use_dora=True)), m.set_adapter("dora")),
        lambda m: m.set_adapter("second"),
        lambda m: m.merge_adapter(),
        lambda m: m.unmerge_adapter(),
        lambda m: (m.set_adapter("default"), m.delete_adapter("second")),
        lambda m: m.merge_and_unload(safe_merge=True),
    ]:
        change(model), change(reference)
        outputs.append(reference(tokens).logits)
        assert torch.equal(model(tokens).logits, outputs[-1])
        aimdo.release(model)
        assert torch.equal(model(tokens).logits, outputs[-1])
    assert not any(torch.equal(outputs[0], other) for other in outputs[1:3])
    assert all(torch.equal(v.cpu(), llamas[1].state_dict()[k].cpu()) for k, v in llamas[0].state_dict().items())


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_gives_the_references_gradients(pager, llamas, checkpointing):
    tokens, results = torch.randint(99, (2, 6), device=pager.device), []
    for each in llamas:
        each.set_attn_implementation("eager")  # the others are not deterministic backwards
        if checkpointing:
            each.gradient_checkpointing_enable({"use_reentrant": False})
        model = peft.get_peft_model(each, lora(1)).train()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained)
        with torch.enable_grad():
            for _ in range(3):
                optimizer.zero_grad()
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
        results.append([parameter.grad for parameter in trained])
    assert all(torch.equal(*pair) and pair[0].any() for pair in zip(*results, strict=True))


@pytest.mark.parametrize("order", ["offload first", "adapter first"])
def test_training_stays_within_the_budget_and_the_backward_pass_is_learned(pager, order):
    base, x = Chain(24), inputs(pager)
    reference = peft.get_peft_model(copy.deepcopy(base).to(pager.device), lora(1, r"layers\.\d+"))
    with torch.enable_grad():
        reference(x).sum().backward()
    expected = [parameter.grad for parameter in reference.parameters() if parameter.requires_grad]
    del reference
    if order == "offload first":
        model = peft.get_peft_model(aimdo.offload(base, device=pager.device), lora(1, r"layers\.\d+"))
    else:
        model = peft.get_peft_model(base, lora(1, r"layers\.\d+"))
        aimdo.offload(base, device=pager.device)
    allow(pager, 12 * LAYER)
    pager._device.budget.peak = 0
    for _ in range(5):
        model.zero_grad()
        with torch.enable_grad():
            model(x).sum().backward()
    grads = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]
    assert all(torch.equal(*pair) for pair in zip(grads, expected, strict=True))
    assert pager.stats().peak_bytes <= pager.budget and len(base.forward.model._plan._tail) >= 23


def test_a_model_with_tied_embeddings_is_merged_and_unloaded(pager):
    config = transformers.GPT2Config(vocab_size=99, n_embd=128, n_layer=2, n_head=4)
    tokens = torch.randint(99, (2, 6), device=pager.device)
    model, reference = (
        peft.get_peft_model(each, lora(1, ["c_attn"], fan_in_fan_out=True)).merge_and_unload()
        for each in offloaded(pager, transformers.GPT2LMHeadModel(config).eval(), share=0.5)
    )
    assert model.lm_head.weight is model.transformer.wte.weight and model.config.tie_word_embeddings
    assert torch.equal(model(tokens).logits, reference(tokens).logits)


def test_an_adapter_that_was_added_before_is_not_paged(pager):
    model = aimdo.offload(peft.get_peft_model(Chain(4), lora(1, r"layers\.\d")), device=pager.device)
    trainable = [each for each in model.parameters() if each.requires_grad]
    assert {type(each) for each in trainable} == {torch.nn.Parameter} and pager.stats().host_bytes == 4 * LAYER


@pytest.mark.parametrize("way", ["fused", "foreach"])
def test_an_optimizer_steps_weights_that_do_not_fit_at_once(host, way):
    pair = offloaded(host, Chain(4))
    allow(host, 3 * LAYER)
    for model in pair:
        for each in model.parameters():
            each.grad = each * 0 + 0.5
        torch.optim.AdamW(model.parameters(), **{way: True}).step()
    assert all(map(torch.equal, *(model.parameters() for model in pair)))
