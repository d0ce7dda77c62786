"""Real checkpoints from the hub, on the host back end. Each is compared with its library's own loading."""

import copy
import json

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import aimdo
from tests.support import MiB

SAMPLING = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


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
    reference = kind.from_pretrained(name, dtype=dtype or "auto")
    for tensor in reference.parameters():
        tensor.data = tensor.clone()  # aligned as torch aligns, not as the file does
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
    torch.testing.assert_close(generate(model), generate(type(model).from_pretrained(folder)))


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


def test_what_the_helper_cannot_load_is_named(tmp_path):
    kind = transformers.GPT2Model
    with pytest.raises(TypeError, match="takes a class of transformers or diffusers"):
        aimdo.from_pretrained("gpt2", kind)
    with pytest.raises(TypeError, match="`dtype` is"):
        aimdo.from_pretrained(kind, tmp_path, dtype="half")
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        aimdo.from_pretrained(kind, tmp_path / "absent")
    kind(transformers.GPT2Config(n_layer=1, n_embd=12, n_positions=4)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "gptq"}}))
    with pytest.raises(ValueError, match="is quantized"):
        aimdo.from_pretrained(kind, tmp_path)
