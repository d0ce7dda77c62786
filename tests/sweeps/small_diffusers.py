"""A small model of each architecture in diffusers, and inputs that it may accept."""

import inspect
import itertools
import re
from functools import partial

import diffusers
import torch

LENGTH = 8
WIDTH = re.compile(r"(dim|dim\d|dim_t5|_size|channels?|features|^ch|^d_model|^d_ff)$")
NOT_WIDTH = re.compile(r"head_dim|sample_size|patch|kernel|target_size|image_size|vocab|^(in|out)_channels")
DEPTH = re.compile(r"layers$|layers_per_block$|depths?$|_blocks$|blocks_per_stage$")
UNSET = {"in_channels": 4, "patch_size": 2, "sample_size": 16, "cross_attention_dim": 64, "caption_channels": 64}
HUNYUAN = {"attention_head_dim": 32, "hidden_size": 64, "num_layers": 4, "text_len": LENGTH, "text_len_t5": LENGTH}
OVERRIDES = {
    "AudioLDM2ProjectionModel": {"text_encoder_dim": 64, "text_encoder_1_dim": 64, "langauge_model_dim": 64},
    "AuraFlowTransformer2DModel": {"attention_head_dim": 32, "caption_projection_dim": 64, "sample_size": 8},
    "AutoencoderKLHunyuanImage": {"in_channels": 3, "out_channels": 3, "latent_channels": 4, "layers_per_block": 1}
    | {"block_out_channels": (32, 32), "spatial_compression_ratio": 2, "sample_size": 16},
    "AutoencoderKLMochi": {"latent_channels": 12, "in_channels": 15},
    "ControlNetUnionModel": {"addition_time_embed_dim": 8},
    "EasyAnimateTransformer3DModel": {"out_channels": 4},
    "HiDreamImageTransformer2DModel": {"caption_channels": [64, 64], "llama_layers": [0, 1, 2, 3]},
    "HunyuanDiT2DControlNetModel": HUNYUAN | {"transformer_num_layers": 4},
    "HunyuanDiT2DModel": HUNYUAN,
    "LatteTransformer3DModel": {"norm_type": "ada_norm_single", "out_channels": 4},
    "LuminaNextDiT2DModel": {"num_kv_heads": 2},
    "OmniGenTransformer2DModel": {"vocab_size": 64, "pad_token_id": 0},
}


def names():
    found = (getattr(diffusers.models, name, None) for name in dir(diffusers.models))
    kinds = [kind for kind in found if isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)]
    return sorted({kind.__name__ for kind in kinds} - {"ModelMixin"})


def builders(name):
    """Functions that build the model, the likeliest first. Heads keep their width, which rotary tables divide."""
    kind = getattr(diffusers.models, name)
    parameters = inspect.signature(kind.__init__).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    head = next((defaults[key] for key in ("attention_head_dim", "head_dim") if defaults.get(key)), None)
    first = 2 * head if isinstance(head, int) and head > 8 else 32
    filled = {key: value for key, value in UNSET.items() if key in defaults and defaults[key] is None}
    for width in dict.fromkeys([first, 64, 256, None]):
        settings = {key: smaller(key, value, width) for key, value in defaults.items()}
        for more in [{}, filled] if filled else [{}]:
            yield partial(kind, **settings | more | OVERRIDES.get(name, {}))


def smaller(key, value, width):
    if isinstance(value, list | tuple):
        is_size = re.search("channels$|heads$|per_block$|depths$|mult(s|iples)?$", key)
        return type(value)(smaller(key, each, width) for each in value) if is_size else value
    if type(value) is not int:
        return value
    if DEPTH.search(key):
        return min(value, 1 if "per_" in key else 2)
    if width and re.search("(heads|mult|mults|multiples)$", key):
        return min(value, 2)
    if width and WIDTH.search(key) and not NOT_WIDTH.search(key):
        return min(value, width)
    return min(value, 16) if re.search("sample_(size|height|width)|pos_embed_max_size", key) else value


def guesses(model):
    """For each name of an argument, the values to try."""

    def get(pattern, *others):
        sizes = [size for key, size in model.config.items() if re.search(pattern, key) and type(size) is int]
        return list(dict.fromkeys(sizes)) or list(others)

    channels = [*get(r"^(in|input|io|audio|encoder_in)_channels$|^in_(visual_)?dim$"), 3][:2]
    text = get(r"(cross_attention|joint_attention|text\w*|cap_feat|context_in|hid)_dim$|caption_channels", 64)
    pooled, side = get("pooled|in_text_dim2", *text), get("^sample_(size|height)$", 16)[0]
    forms = [(side, side), (1, 16, 16), (9, 32, 32), (64,), (4096,), (64, 64), (1, 64, 64), (9, 64, 64)]
    samples = [(1, 16, channels[0]), (1, 2, channels[0], side, side)]
    samples += [(1, each, *form) for each in channels for form in forms]
    shapes = {
        "hidden_states sample x latents": samples,
        "encoder_hidden_states": [(1, LENGTH, each) for each in text],
        "pooled_projections": [(1, each) for each in pooled],
        "controlnet_cond": [(1, 3, 8 * side, 8 * side), *samples[:3]],
        "inputs_embeds": [(1, LENGTH, each) for each in get("^hidden_size$")],
        "original_size target_size crop_coords": [(1, 2)],
        "img_ids": [(16, 3), (16, 4)],
        "txt_ids": [(LENGTH, 3), (LENGTH, 4)],
    }
    found = {key: list(map(torch.randn, listed)) for keys, listed in shapes.items() for key in keys.split()}
    mask = [torch.ones(1, LENGTH, dtype=torch.bool)]
    found |= {key: [torch.tensor([1.0])] for key in ("timestep", "t", "r_timestep", "guidance")}
    found |= dict.fromkeys(["encoder_attention_mask", "encoder_hidden_states_mask", "attention_mask"], mask)
    found |= {"class_labels": [torch.tensor([1])], "num_frames": [1], "height": [4], "width": [4]}
    return found | {"conditioning_scale": [1.0], "img_shapes": [[(1, 4, 4)]]}


def inputs(model, method="forward"):
    """Keyword arguments to try: the required ones, with more and more of the others."""
    found, parameters = guesses(model), inspect.signature(getattr(model, method)).parameters
    keys = [key for key in parameters if key in found]
    required = [key for key, each in parameters.items() if each.default is each.empty and "args" not in key]
    usual = [key for key in keys if key in required or not re.search("mask|guidance|class_labels", key)]
    choices = [usual, required, [key for key in keys if "mask" not in key], keys]
    for chosen in dict.fromkeys(map(tuple, choices)) if set(required) <= set(keys) else ():
        for values in itertools.islice(itertools.product(*map(found.get, chosen)), 40):
            yield dict(zip(chosen, values, strict=True))
