"""Real checkpoints from the hub, on the host back end. Each is compared with its library's own loading."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import aimdo
from tests.support import MiB

SAMPLING = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def aligned(model):
    """As torch aligns, not as the file does: some CPUs' kernels round differently at odd addresses."""
    for tensor in model.parameters():
        tensor.data = tensor.clone()
    return model


def generate(model):
    return torch.stack(model.generate(torch.tensor([[464, 3139, 286, 4881, 318]]), **SAMPLING).logits)


def classify(model):
    pixels = torch.linspace(-1, 1, 3 * 224 * 224).view(1, 3, 224, 224).sin()
    return model(pixels.to(model.device, model.dtype))[0]


def transcribe(model):
    features = torch.linspace(0, 999, 80 * 3000).view(1, 80, 3000).sin()
    return torch.stack(model.generate(features, language="en", **SAMPLING).logits)


CASES = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", generate, None),
    "google-t5/t5-small": ("T5ForConditionalGeneration", generate, torch.float16),
    "facebook/dinov2-small": ("AutoModel", classify, None),
    "microsoft/resnet-50": ("AutoModelForImageClassification", classify, torch.bfloat16),
    "openai/whisper-tiny": ("WhisperForConditionalGeneration", transcribe, None),
}


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_in_two_thirds_of_its_size(name, tmp_path, caplog):
    class_name, run, dtype = CASES[name]
    kind = getattr(transformers, class_name)
    reference = aligned(kind.from_pretrained(name, dtype=dtype or "auto"))
    size = sum(parameter.nbytes for parameter in reference.parameters())
    model = aimdo.from_pretrained(kind, name, dtype=dtype, device="cpu", budget=size * 2 // 3, host_budget="16MiB")
    assert torch.equal(run(model), run(reference)) and "no use for" not in caplog.text
    stats = aimdo.init("cpu").stats()
    assert stats.peak_bytes <= size * 2 // 3 and stats.host_bytes <= 16 * MiB

    model.save_pretrained(tmp_path)
    again = kind.from_pretrained(tmp_path, dtype=dtype or "auto").state_dict()
    assert all(torch.equal(value, again[key]) for key, value in reference.state_dict().items())


def test_the_three_line_recipe():
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    aimdo.offload(model.eval(), weights=folder, device="cpu")
    assert torch.equal(generate(model), generate(aligned(type(model).from_pretrained(folder))))


def test_rotary_frequencies_are_in_no_file_and_are_computed(pager, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes)
    reference = transformers.LlamaForCausalLM(config).eval()
    reference.save_pretrained(tmp_path, max_shard_size="200KB")
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(copy.deepcopy(config))
    state = torch.get_rng_state()
    aimdo.offload(model.eval(), weights=tmp_path, device=pager.device)
    assert torch.equal(state, torch.get_rng_state()) and model.device == torch.device(pager.device)
    tokens = torch.randint(99, (1, 9)).to(model.device)
    assert torch.equal(model(tokens).logits, reference.to(pager.device)(tokens).logits)


def configure(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def small_gpt2():
    tokens = {"vocab_size": 99, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=192, **tokens))


def with_an_adapter(folder):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True)
    peft.get_peft_model(small_gpt2(), config).save_pretrained(folder)


def with_generation_settings_in_the_config(folder):
    (folder / "generation_config.json").unlink()
    configure(folder, max_length=7, num_beams=2, repetition_penalty=3.0)


def with_weights_that_the_config_names(folder):
    small_gpt2().save_pretrained(folder / "other")
    (folder / "other/model.safetensors").rename(folder / "other.safetensors")
    configure(folder, transformers_weights="other.safetensors")


@pytest.mark.parametrize(
    "change", [with_an_adapter, with_generation_settings_in_the_config, with_weights_that_the_config_names]
)
def test_a_folder_means_what_it_does_to_transformers(tmp_path, change):
    small_gpt2().save_pretrained(tmp_path)
    change(tmp_path)
    kind, tokens = transformers.AutoModelForCausalLM, torch.tensor([[1, 2, 3]])
    reference = kind.from_pretrained(tmp_path)
    model = aimdo.from_pretrained(kind, tmp_path, dtype="auto", subfolder=None, device="cpu")
    torch.testing.assert_close(model(tokens).logits, reference(tokens).logits)
    assert torch.equal(model.generate(tokens), reference.generate(tokens))


def test_a_dtype_can_be_named(tmp_path):
    small_gpt2().save_pretrained(tmp_path)
    assert aimdo.from_pretrained(transformers.AutoModel, tmp_path, dtype="half", device="cpu").dtype == torch.half


def test_code_in_a_checkpoint_is_not_run_and_nobody_is_asked(tmp_path, monkeypatch):
    small_gpt2().save_pretrained(tmp_path)
    (tmp_path / "mine.py").write_text("raise SystemExit('it ran')")
    configure(tmp_path, auto_map={"AutoModelForSeq2SeqLM": "mine.Model"})
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail(prompt))
    with pytest.raises(ValueError, match="custom code"):
        aimdo.from_pretrained(transformers.AutoModelForSeq2SeqLM, tmp_path, device="cpu")


def test_what_the_helper_cannot_load_is_named(tmp_path):
    kind = transformers.GPT2Model
    with pytest.raises(TypeError, match="takes a model or pipeline class"):
        aimdo.from_pretrained("gpt2", kind)
    with pytest.raises(TypeError, match="takes a model or pipeline class"):
        aimdo.from_pretrained(transformers.AutoTokenizer, tmp_path)
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        aimdo.from_pretrained(kind, tmp_path)
    with pytest.raises(FileNotFoundError, match="there is no folder 'absent'"):
        aimdo.from_pretrained(kind, Path("absent"))
    with pytest.raises(TypeError, match="`dtype` is"):
        aimdo.from_pretrained(kind, tmp_path, dtype="int8")
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        aimdo.from_pretrained(kind, tmp_path / "absent")
    kind(transformers.GPT2Config(n_layer=1, n_embd=12, n_positions=4)).save_pretrained(tmp_path)
    with pytest.raises(NotADirectoryError, match="is a file"):
        aimdo.from_pretrained(kind, tmp_path / "model.safetensors")
    configure(tmp_path, transformers_weights="../model.safetensors")
    with pytest.raises(ValueError, match="outside that folder"):
        aimdo.from_pretrained(kind, tmp_path)
    configure(tmp_path, quantization_config={"quant_method": "gptq"})
    with pytest.raises(ValueError, match="is quantized"):
        aimdo.from_pretrained(kind, tmp_path)


def deepseek():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 32, "q_lora_rank": 32}
    experts = {"n_routed_experts": 8, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    model = transformers.DeepseekV3ForCausalLM(
        transformers.DeepseekV3Config(vocab_size=99, **sizes, **heads, **experts)
    )
    model.model.layers[0].mlp.gate.e_score_correction_bias.normal_(5, 0.02)  # a buffer that stays in float32
    return model


def marian():
    """Its positions are parameters that are not saved."""
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    tokens = {"vocab_size": 99, "pad_token_id": 0, "decoder_start_token_id": 0}
    return transformers.MarianMTModel(transformers.MarianConfig(d_model=64, **sizes, **tokens))


def tied_in_name_only():
    config = transformers.GPT2Config(n_layer=1, n_embd=96, vocab_size=99, tie_word_embeddings=False)
    model = transformers.GPT2LMHeadModel(config)
    model.config.tie_word_embeddings = True
    return model


def qwen_vl():
    """Its experts are transposed as they are loaded, but only if their shape calls for it."""
    text = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
    text |= {"vocab_size": 99, "num_experts": 4, "moe_intermediate_size": 48}
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 128}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text, vision_config=vision | {"deepstack_visual_indexes": []}
    )
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def sd3():
    """Its positions are a buffer that is made in float32, and cast as it is loaded."""
    sizes = {"num_layers": 1, "attention_head_dim": 32, "num_attention_heads": 2, "caption_projection_dim": 64}
    return pytest.importorskip("diffusers").SD3Transformer2DModel(pos_embed_max_size=16, **sizes)


@pytest.mark.parametrize("make", [deepseek, marian, tied_in_name_only, qwen_vl, sd3])
def test_values_and_dtypes_are_those_that_the_library_loads(tmp_path, make):
    original = make()
    original.save_pretrained(tmp_path, save_original_format=False)
    reference = type(original).from_pretrained(tmp_path, dtype=torch.bfloat16)
    model = aimdo.from_pretrained(type(original), tmp_path, dtype=torch.bfloat16, device="cpu")
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert model.config._name_or_path == str(tmp_path)


def test_new_shards_beside_an_old_file_are_chosen_as_diffusers_does(tmp_path):
    old, new = sd3(), sd3()
    old.save_pretrained(tmp_path)
    new.save_pretrained(tmp_path, max_shard_size="200KB")
    model = aimdo.from_pretrained(type(new), tmp_path, device="cpu")
    assert torch.equal(model.proj_out.weight, new.proj_out.weight)


def test_transformers_does_not_initialize_loaded_weights_again(tmp_path):
    reference = transformers.GPT2Model(transformers.GPT2Config(vocab_size=99, n_embd=128, n_layer=1, n_head=4))
    reference.save_pretrained(tmp_path)
    model = aimdo.from_pretrained(transformers.AutoModel, tmp_path, device="cpu")
    model.apply(model._init_weights)
    assert all(map(torch.equal, model.parameters(), reference.parameters()))
