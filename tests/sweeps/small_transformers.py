"""A small model of each architecture in transformers, and inputs that it may accept."""

import copy
import dataclasses
import inspect
import itertools
import re
from functools import cache, partial

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, LENGTH = 320, 8
HEADS = [  # the first that an architecture has is used
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
    "OBJECT_DETECTION",
    "CTC",
]
WIDTH = re.compile(
    r"(hidden|intermediate|embedding|embed|proj|projection|ffn|mlp|output|codebook|feedforward)_(size|dim)s?(_\w+)?$"
    r"|^(d_model|d_ff|d_inner|d_embed|n_embd|n_inner|dim|dff|emb_dim|conv_dim|tdnn_dim|width|dim_feedforward)$"
    r"|lora_rank$|lru_width"
)
DEPTH = re.compile(r"(^|_)(layers|n_layer|depth|num_blocks)$")
HEAD_COUNT = re.compile(r"heads$|^n_head$")
HEAD_WIDTH = re.compile(r"^(\w+_)?head_dim$|^(d_kv|d_head|kv_channels)$")
CAPS = {
    r"vocab(ulary)?_size(_per_layer_input)?$": VOCABULARY,
    r"^(moe_)?(n|num)_(routed_|local_)?experts$": 4,
    r"experts_per_tok(en)?$|^moe_(k|topk|top_k)$|^top_k_experts$": 2,
    r"^(n_group|topk_group|first_k_dense_replace|n_groups|mamba_n_groups)$": 1,
    r"^(max_position_embeddings|n_positions)$": 2048,
    r"^(mamba_)?chunk_size$": 16,
    r"^(num_queries|num_denoising)$": 10,
    r"^rotary_dim$": 16,
    r"^(base_channels|num_filters|upsample_initial_channel|codebook_size|num_embeddings)$": 64,
}
UNSET = r"^(head_dim|vocab_size|num_experts_per_tok|n_routed_experts)$"  # None, and yet no model derives them
RESNET = {"model_type": "resnet", "embedding_size": 16, "hidden_sizes": [16, 32, 32, 64], "depths": [1] * 4}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16}
HALF_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]}
OVERRIDES = {  # by the model types of configs and sub-configs
    "autoformer informer time_series_transformer": {"prediction_length": 4},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 31, "IMGIMGAZ": 32}},
    "conditional_detr dab-detr deformable_detr detr table-transformer": {"backbone_config": RESNET},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 64}},
    "dots1": {"n_shared_experts": 1},
    "efficientnet align_vision_model": {"depth_coefficient": 0.1, "width_coefficient": 0.05, "hidden_dim": 64},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "glm4v_text glm_image_text glm_ocr_text": {"rope_parameters": HALF_ROTARY},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4, "head_dim": 32},
    "mimi": {"upsample_groups": 64, "num_filters": 4},
}


def overrides(model_type):
    return next((copy.deepcopy(value) for key, value in OVERRIDES.items() if model_type in key.split()), {})


@cache
def class_names():
    """For each model type that an auto class loads, the classes to try."""
    first = [*(f"MODEL_FOR_{head}_MAPPING_NAMES" for head in HEADS), "MODEL_MAPPING_NAMES"]
    found = {}
    for table in first + [name for name in vars(modeling_auto) if re.fullmatch(r"MODEL_\w+_NAMES", name)]:
        for model_type, kinds in getattr(modeling_auto, table).items():
            found.setdefault(model_type, []).append(kinds if isinstance(kinds, str) else kinds[0])
    return found


def names():
    return sorted(class_names())


def model_class(name):
    kinds = (getattr(transformers, each, None) for each in class_names()[name])
    return next((kind for kind in kinds if kind and kind.config_class.model_type == name), None)


def builders(name):
    """Functions that build the model, the smallest first. Narrow models break more of their configs' rules."""
    if kind := model_class(name):
        for width, depth in (64, 2), (256, 2), (64, None), (None, 2), (None, None):
            yield partial(build, kind, width, depth)


def build(kind, width, depth):
    given = overrides(kind.config_class.model_type)
    whole = {key: value for key, value in given.items() if key in ("backbone_config", "prediction_length")}
    return kind(shrunk(kind.config_class(**whole), width, depth))


def shrunk(config, width, depth):
    kind, settings = type(config), {}
    usual, layers = usual_settings(kind), vars(config).get("num_hidden_layers")
    for field in dataclasses.fields(kind):
        key, value = field.name, vars(config).get(field.name, field.default)
        is_derived = field.default is None and value == usual.get(key)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[key] = shrunk(value, width, depth)
        elif depth and isinstance(value, list) and len(value) == layers and layers > 4:
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            settings[key] = smaller(key, [*kinds, *value][:depth], width, depth)  # one layer of each kind
        elif value is None and width and re.search(UNSET, key):
            settings[key] = smaller(key, 1 << 20, width, depth)
        elif field.init and not is_derived and value is not dataclasses.MISSING:
            settings[key] = smaller(key, value, width, depth)
    side, patch = settings.get("image_size"), settings.get("patch_size")
    if width and depth and isinstance(side, int) and isinstance(patch, int) and side > 256:
        settings["image_size"] = 16 * patch
    return kind(**settings | overrides(kind.model_type) | {"dtype": torch.float32})


@cache
def usual_settings(kind):
    try:
        return vars(kind())
    except Exception:  # it has a setting without a default
        return {}


def smaller(key, value, width, depth):
    if isinstance(value, list | tuple):
        is_size = WIDTH.search(key) or re.search("^depths$|heads$|token_id", key)
        return [smaller(key.replace("depths", "depth"), x, width, depth) for x in value] if is_size else value
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)$|_id$", key):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 199
    caps = [cap for pattern, cap in CAPS.items() if re.search(pattern, key)]
    if depth and DEPTH.search(key):
        caps.append(depth)
    if width and WIDTH.search(key):
        caps.append(width)
    if width and HEAD_COUNT.search(key):
        caps.append(2)
    if width and HEAD_WIDTH.search(key) and not re.match("qk_|index", key):
        caps.append(width // 2)
    return min([value, *caps])


def setting(config, keys, default):
    """The first of `keys` that the config or a sub-config has."""
    configs = [config]
    for each in configs:
        configs += [value for value in vars(each).values() if isinstance(value, transformers.PreTrainedConfig)]
    values = (vars(each).get(key) for key in keys.split() for each in configs)
    return next((value for value in values if value), default)


def guesses(model):
    """For each name of an argument, the values to try."""
    get = partial(setting, model.config)
    side = get("image_size", 64)
    sides = [side, side] if isinstance(side, int) else list(side)[-2:]
    image = get("num_channels", 3), *sides
    bins, frames = get("num_mel_bins input_feat_per_channel feature_size", 80), get("num_frames", 2)
    tokens = torch.randint(3, 30, (1, LENGTH))
    patch, merged = get("patch_size", 14), get("temporal_patch_size", 1)
    patches = [(16, 3 * merged * patch**2), (16, 3, patch, patch)] if isinstance(patch, int) else []
    steps, channels = get("context_length", 32), get("num_input_channels", 1)
    shapes = {
        "pixel_values": [(1, *image), (1, frames, *image), (1, 3, 64, 64), *patches],
        "pixel_values_videos": [(1, 2, *image)],
        "input_values": [(1, 4000), (1, 1, 4000), (1, get("max_length", 64), bins)],
        "input_features": [(1, 64, bins), (1, bins, 2 * get("max_source_positions", 32)), (1, 64, 160)],
        "inputs_embeds": [(1, LENGTH, get("hidden_size", 64))],
        "hidden_states": [(1, LENGTH, get("hidden_size", 64)), *patches],
        "past_values": [(1, steps, channels), (1, steps)],
    }
    found = {key: [torch.randn(shape) for shape in each] for key, each in shapes.items()}
    grid = [torch.tensor([[1, 4, 4]])]
    found |= {key: [tokens] for key in ("input_ids", "decoder_input_ids", "qformer_input_ids")}
    return found | {"grid_thw": grid, "image_grid_thw": grid}


def inputs(model, method="forward"):
    """Keyword arguments to try, those that reach the most of the model first."""
    found, parameters = guesses(model), inspect.signature(getattr(model, method)).parameters
    keys = [key for key in found if key in parameters]
    required = {key for key in keys if parameters[key].default is inspect.Parameter.empty}
    if method == "forward" and "input_ids" in keys and hasattr(model.base_model, "get_placeholder_mask"):
        keys = [
            key for key in keys if key.endswith("input_ids") or key in required
        ]  # a text has no place for more
    for count in range(min(len(keys), 3), 0, -1):
        for chosen in itertools.combinations(keys, count):
            if not required <= set(chosen) or (count > 1 and "inputs_embeds" in chosen):
                continue
            for values in itertools.product(*map(found.get, chosen)):
                yield dict(zip(chosen, values, strict=True))
