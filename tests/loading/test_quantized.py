"""Keys and metadata that change what a weight means are refused. Others are not."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import aimdo
from tests.support import on_meta

FP8 = torch.float8_e4m3fn
LAYERS = json.dumps({"format_version": "1.0", "layers": {"1": {"format": "float8_e4m3fn"}}})


def make():
    return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(2)))


def weights(dtype=FP8, prefix=""):
    return {prefix + key: value.to(dtype) for key, value in make().state_dict().items()}


def ones(*keys):
    return {key: torch.ones(1) for key in keys}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_refused(weights, file, key, model=None):
    model = on_meta(make) if model is None else model
    before = [(type(each), each.device, each.dtype) for each in model.parameters()]
    with pytest.raises(ValueError, match="changes what") as caught:
        aimdo.offload(model, weights=weights, device="cpu")
    assert repr(key) in str(caught.value) and repr(str(file)) in str(caught.value)
    assert before == [(type(each), each.device, each.dtype) for each in model.parameters()]
    assert "forward" not in vars(model)


def assert_loads(path, prefix="", model=None):
    model = aimdo.offload(on_meta(make) if model is None else model, weights=path, device="cpu")
    stored = load_file(path)
    assert all(torch.equal(value, stored[prefix + key].float()) for key, value in model.state_dict().items())


KNOWN = """
    scale_input weight_scale_2 input_scale pre_quant_scale
    weight_zero_point weight_g_idx weight_global_scale weight_shape weight.absmax weight.nested_quant_map
    weight_format weight._scale _weight_scale weight:scale scales biases
    qzeros g_idx weight_mask parametrizations.weight.0.mask weight_quantizer._amax Weight_Scale
"""
APPLIED = ["scale_weight", "weight_scale", "weight_scale_inv", "SCB", "comfy_quant"]  # to a narrow weight


@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16])
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_known_scales_and_masks_are_refused_beside_any_weight(path, dtype, prefix):
    for name in KNOWN.split() + (APPLIED if dtype != FP8 else []):
        save_file(weights(dtype, prefix) | ones(key := f"{prefix}1.{name}"), path)
        assert_refused(path, path, key)


@pytest.mark.parametrize("name", ["scale", "alpha", "weight_s_rel", "codec.step"])
def test_an_unknown_key_is_refused_only_beside_a_narrow_weight(path, name):
    for dtype in FP8, torch.float8_e5m2, torch.int8, torch.uint32:
        save_file(weights(dtype) | ones(f"1.{name}"), path)
        assert_refused(path, path, f"1.{name}")
        assert_refused(path, path, f"1.{name}", on_meta(make).to(FP8))
    save_file(weights(torch.float16) | ones(f"1.{name}"), path)
    assert_loads(path)


@pytest.mark.parametrize("name", ["qweight", "weight_packed", "weight._data", "_weight_qdata", "weight_orig"])
def test_a_packed_weight_is_not_taken_for_one_that_is_left_out(path, name):
    save_file({"0.weight": torch.ones(64, 64), f"1.{name}": torch.ones(64, 8, dtype=torch.int32)}, path)
    assert_refused(path, path, f"1.{name}")
    assert_refused(path, path, f"1.{name}", nn.Sequential(on_meta(make)[0], make()[1]))


@pytest.mark.parametrize("ending", ["_scale_inv", "_scales", "_blocks"])
def test_fused_experts(path, ending):
    save_file({"gate_up_proj": torch.ones(2, 64, 64)} | ones(f"gate_up_proj{ending}"), path)
    model = nn.ParameterDict({"gate_up_proj": torch.empty(2, 64, 64, device="meta")})
    assert_refused(path, path, f"gate_up_proj{ending}", model)


def test_a_scale_that_is_left_out_of_the_index(path):
    other, index = path.with_name("other.safetensors"), path.with_name("index.json")
    save_file(weights(), path), save_file(ones("0.weight_scale", "unused"), other)
    index.write_text(json.dumps({"weight_map": dict.fromkeys(weights(), path.name) | {"unused": other.name}}))
    assert_refused(index, other, "0.weight_scale")


@pytest.mark.parametrize("prefix", ["", "unet."])
def test_markers_and_metadata(path, prefix):
    save_file(weights(prefix=prefix) | ones(f"{prefix}scaled_fp8"), path)
    assert_refused(path, path, f"{prefix}scaled_fp8")
    for key, text in {
        "_quantization_metadata": LAYERS,
        "_QUANTIZATION_METADATA": "not JSON",
        "quantization_map_base64": "e30=",
        f"{prefix}1.weight": json.dumps({"_type": "Float8Tensor"}),
    }.items():
        save_file(weights(prefix=prefix), path, {key: text})
        assert_refused(path, path, key)


@pytest.mark.parametrize("dtype", [FP8, torch.float32])
def test_what_is_harmless_loads(path, dtype):
    others = ones("0.bias", "1.lora_A.weight", "2.weight", "2.weight_scale", "10.scale_weight", "step")
    metadata = {"format": "pt", "modelspec.title": "quantized", "0.weight": json.dumps({"_type": "Tensor"})}
    save_file(weights(dtype) | others, path, metadata)
    assert_loads(path)
    quantized = {"t5.1.weight": torch.ones(2, 2).to(FP8)} | ones("t5.1.weight_scale", "t5.scaled_fp8")
    save_file(
        weights(dtype, "vae.") | quantized, path, {"_quantization_metadata": LAYERS.replace('"1"', '"t5.1"')}
    )
    assert_loads(path, "vae.")


def test_a_model_that_has_the_scales_takes_them(path):
    def scaled(persistent=True):
        model = on_meta(make)
        model[1].register_buffer("weight_scale", torch.zeros(1), persistent)
        return model

    save_file(weights() | ones("1.weight_scale", "scaled_fp8"), path, {"_quantization_metadata": LAYERS})
    assert_loads(path, model=scaled())
    assert_refused(path, path, "1.weight_scale", scaled(persistent=False))
    save_file(weights() | ones("0.weight_scale", "1.weight_scale"), path)
    model = aimdo.offload(scaled(), weights=path, device="cpu")
    assert [bool(layer.weight.aimdo_use.weight.encoding.copy) for layer in model] == [True, False]


@pytest.mark.parametrize("weight", ["block_sparse_moe.experts.1.w1.weight", "self_attn.q_proj.weight"])
def test_from_pretrained_refuses_under_keys_that_are_renamed_and_fused(tmp_path, path, weight):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_local_experts": 2}
    config = transformers.MixtralConfig(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, **sizes)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    state, key = load_file(path), f"model.layers.0.{weight}"
    save_file(state | {key: state[key]} | ones(f"{key}_scale_inv"), path)
    with pytest.raises(ValueError, match=rf"'{key}_scale_inv' in .*model.safetensors' changes what"):
        aimdo.from_pretrained(transformers.AutoModelForCausalLM, tmp_path, device="cpu")
