"""Small checkpoints, and what it means that a model from one is right."""

import json

import torch
import transformers

from aimdo.models.subclasses import offloaded_weights
from tests.models.comparison import differences, tensors

TOKENS = torch.arange(3, 11)[None]
SIZES = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}


def llama(**changes):
    config = transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 1, "pad_token_id": 0} | changes)
    return transformers.LlamaForCausalLM(config)


def mixtral():
    config = transformers.MixtralConfig(num_hidden_layers=1, num_key_value_heads=4, num_local_experts=4, **SIZES)
    return transformers.MixtralForCausalLM(config)


def configure(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def in_ram(model):
    """The names of the paged weights that are not in the checkpoint's files."""
    weights = [tensor.aimdo_use.weight for tensor in offloaded_weights(model)]
    assert weights
    return [weight.name for weight in weights if not weight.copy.stored]


def assert_same(model, reference):
    assert type(model) is type(reference) and not differences(tensors(model), tensors(reference))


def logits(model, device="cpu"):
    with torch.no_grad():
        return model(TOKENS.to(device)).logits


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "aimdo"]
