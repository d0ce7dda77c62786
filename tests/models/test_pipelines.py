"""Real architectures from diffusers, with random weights."""

import copy
import functools

import accelerate
import pytest
import torch
import transformers

import aimdo
from aimdo.models.patches import step_forward
from aimdo.models.subclasses import offloaded_weights
from tests.models.comparison import differences, tensors, watching_the_process
from tests.support import allow

diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")


def wan():
    def transformer():
        sizes = {"num_attention_heads": 2, "attention_head_dim": 96, "text_dim": 128, "ffn_dim": 512}
        return diffusers.WanTransformer3DModel(num_layers=2, rope_max_seq_len=32, **sizes)

    text = transformers.UMT5Config(vocab_size=99, d_model=128, d_ff=256, num_layers=2, num_heads=2)
    vae = diffusers.AutoencoderKLWan(base_dim=16, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    return diffusers.WanPipeline(
        tokenizer=tokenizer(),
        text_encoder=transformers.UMT5EncoderModel(text),
        transformer=transformer(),
        transformer_2=transformer(),
        boundary_ratio=0.6,
        vae=vae,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    ), {"height": 16, "width": 16, "num_frames": 5, "max_sequence_length": 8}


def sdxl():
    """In float16 it converts its VAE to float32 for each image, and back."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "projection_dim": 64, "num_attention_heads": 2}
    text = transformers.CLIPTextConfig(vocab_size=99, num_hidden_layers=2, bos_token_id=0, eos_token_id=2, **sizes)
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + 64,
        cross_attention_dim=128,
        sample_size=8,
    )
    return diffusers.StableDiffusionXLPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(64,)),
        text_encoder=transformers.CLIPTextModel(text),
        text_encoder_2=transformers.CLIPTextModelWithProjection(text),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        unet=unet,
        scheduler=diffusers.EulerDiscreteScheduler(),
    ), {"height": 8, "width": 8}


def tokenizer():
    vocabulary = {word: n for n, word in enumerate(["<|startoftext|>", "!", "<|endoftext|>", "a</w>", "b</w>"])}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=8)


def picture(pipeline, options):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline("a b", num_inference_steps=3, generator=torch.manual_seed(0), output_type="pt", **options)[0]


@pytest.mark.parametrize(("make", "dtype"), [(wan, torch.bfloat16), (sdxl, torch.float16)])
@pytest.mark.parametrize("source", ["ram", "files"])
def test_a_whole_pipeline(pager, tmp_path, make, dtype, source):
    original, options = make()
    original.save_pretrained(tmp_path, max_shard_size="1MB")
    kind = type(original)
    reference = kind.from_pretrained(tmp_path, dtype=dtype).to(pager.device)
    expected = picture(reference, options)
    assert expected.isfinite().all() and expected.std() > 0
    if source == "ram":
        pipeline = aimdo.offload(kind.from_pretrained(tmp_path, dtype=dtype), device=pager.device)
    else:
        pipeline = aimdo.from_pretrained(kind, tmp_path, dtype=dtype, device=pager.device, host_budget="2MiB")
    models = {name: each for name, each in pipeline.components.items() if isinstance(each, torch.nn.Module)}
    assert {vbar.name for vbar in pager.vbars} <= {*models, *(type(each).__name__ for each in models.values())}
    assert len(pager.vbars) == len(models) == 4 and pipeline.device == torch.device(pager.device)
    if pager.device == "cpu":
        allow(pager, 4 << 20)
    for _ in range(2):
        assert torch.equal(picture(pipeline.to(pager.device), options), expected)
    assert all(map(offloaded_weights, models.values()))
    aimdo.release(pipeline)
    assert pager.stats().resident_bytes == 0 and torch.equal(picture(pipeline, options), expected)

    pipeline.save_pretrained(tmp_path / "again")
    again = kind.from_pretrained(tmp_path / "again", dtype=dtype)
    for each in again, aimdo.restore(pipeline):
        assert torch.equal(picture(each.to(pager.device), options), expected)


@pytest.mark.parametrize(("make", "dtype"), [(wan, torch.bfloat16), (sdxl, None), (sdxl, "auto")])
def test_a_pipelines_models_are_the_librarys_and_the_process_is_left_alone(tmp_path, make, dtype):
    original, _ = make()
    original.to(torch.float16).save_pretrained(tmp_path)
    reference = type(original).from_pretrained(tmp_path, dtype=dtype)
    with watching_the_process() as changed:
        pipeline = aimdo.from_pretrained(type(original), tmp_path, dtype=dtype, device="cpu")
    assert not changed
    for name, model in reference.components.items():
        if isinstance(model, torch.nn.Module):
            assert not differences(tensors(pipeline.components[name]), tensors(model))


def test_a_pipelines_own_lora_methods(pager, tmp_path):
    original, options = sdxl()
    original.save_pretrained(tmp_path)
    original.unet.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False))
    original.save_lora_weights(tmp_path / "lora", unet_lora_layers=peft.get_peft_model_state_dict(original.unet))
    reference = type(original).from_pretrained(tmp_path).to(pager.device)
    pipeline = aimdo.from_pretrained(type(original), tmp_path, device=pager.device)
    plain = picture(pipeline, options)
    for change in [
        lambda p: p.load_lora_weights(
            tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors", adapter_name="a"
        ),
        lambda p: p.set_adapters("a", 0.5),
        lambda p: (p.fuse_lora(), p.unload_lora_weights()),
    ]:
        change(pipeline), change(reference)
        result = picture(pipeline, options)
        assert torch.equal(result, picture(reference, options)) and not torch.equal(result, plain)


def test_a_model_built_on_the_meta_device_gets_its_buffers(pager, tmp_path):
    reference = wan()[0].transformer.eval()
    reference.save_pretrained(tmp_path, variant="fp16", max_shard_size="1MB")
    kind = type(reference)
    with torch.device("meta"):
        model = kind.from_config(kind.load_config(tmp_path))
    assert any(buffer.is_meta for buffer in model.buffers())
    shapes = (1, 16, 1, 4, 4), (1,), (1, 3, 128)
    arguments = [torch.rand(shape, device=pager.device) for shape in shapes]
    for each in (
        aimdo.offload(model.eval(), weights=tmp_path, device=pager.device),
        aimdo.from_pretrained(kind, tmp_path.parent, subfolder=tmp_path.name, variant="fp16", device=pager.device),
        aimdo.from_pretrained(diffusers.AutoModel, tmp_path, variant="fp16", device=pager.device),
    ):
        assert torch.equal(each(*arguments)[0], reference.to(pager.device)(*arguments)[0])


def test_a_pipeline_that_cannot_be_offloaded_is_left_as_it_was(host):
    pipeline, _ = sdxl()
    pipeline.unet.conv_out.to("meta")
    with pytest.raises(ValueError, match=r"'conv_out.weight' is on the meta device"):
        aimdo.offload(pipeline, device="cpu")
    assert not host.vbars and not offloaded_weights(pipeline.vae)


def test_a_pipeline_that_cannot_be_loaded_leaves_the_settings_as_they_were(host, tmp_path):
    original, _ = sdxl()
    original.save_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="has the variant 'fp16'"):
        aimdo.from_pretrained(type(original), tmp_path, variant="fp16", device="cpu")
    (tmp_path / "scheduler/scheduler_config.json").unlink()
    with pytest.raises(OSError, match="scheduler_config"):
        aimdo.from_pretrained(type(original), tmp_path, device="cpu", budget="64MiB", policy="lru")
    assert (host.budget, host.policy.name) == (None, "auto")


OFFLOADING = {
    "model": lambda pipeline, device: pipeline.enable_model_cpu_offload(device=device),
    "sequential": lambda pipeline, device: pipeline.enable_sequential_cpu_offload(device=device),
    "group": lambda pipeline, device: pipeline.enable_group_offload(
        torch.device(device), offload_type="leaf_level"
    ),
}


@pytest.mark.parametrize("back_end", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", OFFLOADING)
@pytest.mark.parametrize("order", ["before", "after", "before one model", "after one model"])
def test_a_script_that_still_has_diffusers_offloading(pager, pictured, kind, order, caplog):
    if (kind, order, pager.device) == ("sequential", "before one model", "cpu"):
        pytest.skip("diffusers' sequential offloading does not run on the CPU")
    original, options, lora, expected = pictured(pager.device)
    pipeline = copy.deepcopy(original)
    target = pipeline.unet if "one model" in order else pipeline
    steps = [lambda: OFFLOADING[kind](pipeline, pager.device), lambda: aimdo.offload(target, device=pager.device)]
    for step in steps if "before" in order else reversed(steps):
        step()
    if order == "before one model":  # the others are still diffusers'
        assert torch.equal(picture(pipeline, options), expected[0]) and offloaded_weights(pipeline.unet)
        return
    assert sum("is skipped" in line for line in caplog.messages) == ("after" in order)
    pipeline.maybe_free_model_hooks()
    pipeline.remove_all_hooks()
    pipeline.to(pager.device).load_lora_weights(dict(lora))
    assert torch.equal(picture(pipeline, options), expected[1])
    models = [each for each in pipeline.components.values() if isinstance(each, torch.nn.Module)]
    assert len(pager.vbars) == 4 and all(offloaded_weights(each) and step_forward(each) for each in models)


@pytest.fixture(scope="module")
def pictured():
    """A pipeline, its options, a LoRA, and its pictures on a device without and with that."""

    @functools.cache
    def on(device):
        original, options = sdxl()
        for each in original.unet, original.vae, original.text_encoder, original.text_encoder_2:
            each.eval()
        name = "unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
        lora = {f"{name}.lora_A.weight": torch.randn(4, 64), f"{name}.lora_B.weight": torch.randn(64, 4)}
        reference = copy.deepcopy(original).to(device)
        plain = picture(reference, options)
        reference.load_lora_weights(dict(lora))
        expected = plain, picture(reference, options)
        assert not torch.equal(*expected)
        return original, options, lora, expected

    return on


@pytest.mark.parametrize("back_end", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_pipeline_with_a_device_map(pager, pictured):
    original, options, _, expected = pictured(pager.device)
    pipeline = copy.deepcopy(original)
    pipeline.hf_device_map = {"unet": pager.device, "vae": "cpu"}
    for name, place in pipeline.hf_device_map.items():  # as `device_map="balanced"` does, which needs a GPU
        model = pipeline.components[name]
        accelerate.dispatch_model(model, {"": place}, pager.device, model.state_dict(), force_hooks=True)
    aimdo.offload(pipeline, device=pager.device)
    assert torch.equal(picture(pipeline.to(pager.device), options), expected[0])
