"""Real checkpoints from the hub, on the host back end. Each is compared with its library's own loading."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import aimdo
from tests.loading.support import configure
from tests.models.comparison import differences, generator_state, process_state, tensors
from tests.support import MiB, on_meta
from tests.sweeps import small_transformers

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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_adapters_tensors_are_those_that_transformers_loads(tmp_path, dtype):
    kind = saved_in(tmp_path, with_an_adapter)
    model = aimdo.from_pretrained(kind, tmp_path, dtype=dtype, device="cpu")
    assert not differences(tensors(model), tensors(kind.from_pretrained(tmp_path, dtype=dtype)))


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


def gptj():
    """Its constructor and its `_init_weights` compute the rotary table in different dtypes."""
    tokens = {"vocab_size": 99, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPTJForCausalLM(transformers.GPTJConfig(n_embd=256, n_layer=1, n_head=4, **tokens))


def xglm():
    """It casts its positions to `torch.get_default_dtype()`."""
    sizes = {"d_model": 64, "ffn_dim": 64, "num_layers": 1}
    return transformers.XGLMForCausalLM(transformers.XGLMConfig(vocab_size=99, **sizes))


def xlnet():
    """It makes parameters with `torch.FloatTensor`, which no default dtype reaches."""
    return transformers.XLNetModel(transformers.XLNetConfig(vocab_size=99, d_model=64, d_inner=64, n_layer=1))


def wav2vec2():
    """It makes one with `torch.Tensor`, which the default dtype does reach, and draws its values."""
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1, "conv_dim": [16] * 7}
    return transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes))


def t5gemma2():
    """Its innermost configs keep the dtype that they were saved with."""
    return next(small_transformers.builders("t5gemma2"))()


def chinese_clip():
    """Its `_init_weights` zeroes a row of a weight that is loaded."""
    model = next(small_transformers.builders("chinese_clip"))()
    model.text_model.embeddings.word_embeddings.weight.normal_()
    return model


def mamba():
    """Its `_init_weights` scales one."""
    sizes = {"hidden_size": 96, "num_hidden_layers": 2, "rescale_prenorm_residual": True}
    return transformers.MambaModel(transformers.MambaConfig(vocab_size=99, **sizes))


def granite_speech():
    """It keeps a norm in float32, and with it a count of batches."""
    return next(small_transformers.builders("granite_speech5_encoder"))()


def qwen_image():
    """Its rotary tables are plain attributes."""
    sizes = {"num_layers": 1, "num_attention_heads": 1, "joint_attention_dim": 32}
    return pytest.importorskip("diffusers").QwenImageTransformer2DModel(**sizes)


def dit_under_its_old_name():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "sample_size": 8}
    norm = {"norm_type": "ada_norm_zero", "num_embeds_ada_norm": 9}
    return pytest.importorskip("diffusers").Transformer2DModel(patch_size=2, **sizes, **norm)


MODELS = [deepseek, marian, tied_in_name_only, qwen_vl, gptj, xglm, xlnet, wav2vec2, t5gemma2]
MODELS += [chinese_clip, mamba, granite_speech, sd3, qwen_image, dit_under_its_old_name]


@pytest.mark.parametrize("make", MODELS)
def test_values_and_dtypes_are_those_that_the_library_loads(tmp_path, make):
    original = make().half()
    original.save_pretrained(tmp_path, save_original_format=False)
    for dtype in torch.float32, torch.float16, torch.bfloat16, None:
        reference = type(original).from_pretrained(tmp_path, dtype=dtype)
        model = aimdo.from_pretrained(type(original), tmp_path, dtype=dtype, device="cpu")
        assert type(model) is type(reference) and not differences(tensors(model), tensors(reference))
        assert [each.requires_grad for each in model.parameters()] == [
            each.requires_grad for each in reference.parameters()
        ]
    assert model.config._name_or_path == str(tmp_path)


@pytest.mark.parametrize("make", [gptj, xglm, qwen_image])
def test_a_model_from_the_meta_device_gets_the_librarys_values(tmp_path, make):
    original = make()
    original.save_pretrained(tmp_path)
    reference = type(original).from_pretrained(tmp_path, dtype=torch.bfloat16)
    with torch.device("meta"):
        if make is qwen_image:
            model = make().bfloat16()
        else:
            model = type(original)._from_config(original.config, dtype=torch.bfloat16)
    aimdo.offload(model, weights=tmp_path, device="cpu")
    assert not differences(tensors(model), tensors(reference))


class WithATable(transformers.GPT2Model):
    """Its `_init_weights` does not know of the table, so transformers loads it with no values."""

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("table", torch.arange(999) / 7, persistent=False)

    def _init_weights(self, module):
        if isinstance(module, torch.nn.LayerNorm):
            module.bias.data.fill_(7)  # in the style of older versions, which must not reach a loaded weight


def test_a_buffer_that_transformers_leaves_unset_keeps_the_constructors_values(tmp_path):
    small_gpt2().transformer.save_pretrained(tmp_path)
    model = aimdo.from_pretrained(WithATable, tmp_path, dtype=torch.bfloat16, device="cpu")
    assert not differences({"table": model.table}, {"table": torch.arange(999).bfloat16() / 7})
    assert not model.ln_f.bias.any()


def test_loading_in_inference_mode_and_on_a_default_device(tmp_path):
    gptj().save_pretrained(tmp_path)
    kind = transformers.GPTJForCausalLM
    with torch.inference_mode(), torch.device("meta"):
        model = aimdo.from_pretrained(kind, tmp_path, dtype=torch.float16, device="cpu")
    assert not differences(tensors(model), tensors(kind.from_pretrained(tmp_path, dtype=torch.float16)))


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


def test_a_submodel_gets_its_share_of_the_generation_settings(tmp_path):
    original = next(small_transformers.builders("csm"))()
    original.depth_decoder.generation_config.top_k = 7
    original.generation_config._from_model_config = False
    original.save_pretrained(tmp_path)
    model = aimdo.from_pretrained(type(original), tmp_path, device="cpu")
    assert type(model) is type(original) and model.depth_decoder.generation_config.top_k == 7
    assert model.generation_config == type(original).from_pretrained(tmp_path).generation_config


@contextmanager
def watched_at_every_call():
    """Yields a set, which gets the name of all that another thread could have seen change."""
    changed, before = set(), process_state() | generator_state()

    def look(frame, event, argument):
        if event == "return" and frame.f_code.co_name in ("__init__", "_init_weights", "reset_parameters"):
            changed.update(name for name, value in process_state().items() if value != before[name])
        elif event == "call" and frame.f_code.co_name in ("set_rng_state", "manual_seed", "set_default_dtype"):
            changed.add(frame.f_code.co_name)

    sys.setprofile(look)
    try:
        yield changed
    finally:
        sys.setprofile(None)
    changed.update(name for name, value in (process_state() | generator_state()).items() if value != before[name])


def saved_in(folder, make):
    """Returns the class that loads it."""
    if make is with_an_adapter:
        small_gpt2().save_pretrained(folder)
        with_an_adapter(folder)
        return transformers.AutoModelForCausalLM
    model = make()
    model.save_pretrained(folder, save_original_format=False)
    return type(model)


def with_a_table():
    return WithATable(small_gpt2().config)


@pytest.mark.parametrize("make", [gptj, wav2vec2, marian, qwen_vl, sd3, with_a_table, with_an_adapter])
def test_loading_changes_nothing_in_the_process(tmp_path, make):
    kind = saved_in(tmp_path, make)
    with watched_at_every_call() as changed:
        aimdo.from_pretrained(kind, tmp_path, dtype=torch.float16, device="cpu")
    assert not changed
    with watched_at_every_call() as changed:
        kind.from_pretrained(tmp_path, dtype=torch.float16)
    assert {"default dtype", "torch.nn.init"} <= changed  # so the watch does see such changes


def test_rebuilding_buffers_changes_nothing_in_the_process(tmp_path):
    saved_in(tmp_path, gptj)
    model = on_meta(gptj).half()
    model.config.dtype = torch.float16
    with watched_at_every_call() as changed:
        aimdo.offload(model, weights=tmp_path, device="cpu")
    assert not changed


def test_threads_load_at_once_beside_one_that_builds_layers(tmp_path):
    jobs = []
    for make, dtype in (gptj, torch.float16), (xglm, torch.bfloat16), (sd3, torch.float16), (wav2vec2, None):
        folder = tmp_path / make.__name__
        kind = saved_in(folder, make)
        jobs += [(kind, folder, dtype, kind.from_pretrained(folder, dtype=dtype))] * 2
    before, layers = process_state(), []
    torch.manual_seed(1)
    with ThreadPoolExecutor(4) as pool:
        loads = [
            pool.submit(aimdo.from_pretrained, kind, x, dtype=dtype, device="cpu") for kind, x, dtype, _ in jobs
        ]
        while wait(loads, timeout=0.005).not_done:
            layers.append(torch.nn.Linear(2, 2))
    for load, (*_, reference) in zip(loads, jobs, strict=True):
        assert not differences(tensors(load.result()), tensors(reference))
    torch.manual_seed(1)
    assert layers and not any(differences(tensors(each), tensors(torch.nn.Linear(2, 2))) for each in layers)
    assert process_state() == before
