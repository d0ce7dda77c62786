"""Give the tensors of a GGUF file from llama.cpp the names and the order of rows that transformers has."""

from collections.abc import Collection
from typing import Any

from aimdo.kernels.blocks import Blocks, Unpaired
from aimdo.storage.encoded import Encoded
from aimdo.storage.stored import Stored

ARCHITECTURES = {"llama": ("llama", "mistral"), "qwen2": ("qwen2",), "qwen3": ("qwen3",)}
"""llama.cpp's architectures whose values it stores unchanged, each with transformers' types of model."""


def translate(module: Any, tensors: dict[str, Stored], metadata: Collection[tuple[str, str]]) -> dict[str, Stored]:
    """Return `tensors` under the names of a transformers model. Other files and models are left alone."""
    architecture = dict(list(metadata)).get("general.architecture")
    kind = getattr(getattr(module, "config", None), "model_type", None)
    if not (architecture and kind and "token_embd.weight" in tensors):
        return tensors
    if kind not in ARCHITECTURES.get(architecture, ()):
        raise ValueError(
            f"{tensors['token_embd.weight']} is of llama.cpp's architecture {architecture!r}, which `weights` "
            f"cannot give to a model of type {kind!r}. Use aimdo.from_pretrained() with `gguf_file`."
        )
    import gguf

    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, config = gguf.get_tensor_name_map(number, module.config.num_hidden_layers), module.config
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    lead, result = "" if hasattr(module, "model") else "model.", dict(tensors)
    for name, _ in module.named_parameters(remove_duplicate=False):
        if (key := names.get_name(lead + name, try_suffixes=(".weight", ".bias"))) in result:
            count = heads.get(name.split(".")[-2]) if architecture == "llama" else None
            result[name] = _unpaired(result.pop(key), count) if count else result.pop(key)
    return result


def _unpaired(stored: Stored, heads: int) -> Stored:
    blocks = stored.codec if isinstance(stored, Encoded) and isinstance(stored.codec, Blocks) else None
    if not (blocks or type(stored) is Stored) or not stored.nbytes or stored.shape[0] % (2 * heads):
        return stored  # loading names its unknown type or its wrong shape
    values = stored.nbytes // stored.dtype.itemsize // heads
    codec = Unpaired(blocks, stored.shape[0] // heads, values, stored.file_bytes // heads)
    return Encoded(stored.extents, stored.shape, stored.dtypes, codec)
