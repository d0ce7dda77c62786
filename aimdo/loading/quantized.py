"""Refuse a quantized or pruned checkpoint that the model would misread.

Such a weight has keys that neither `scales.py` nor the model takes, such as a mask. The model would take the
stored numbers for the weight itself. Only names, dtypes and metadata are looked at, in upper or lower case.
"""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from aimdo.loading.scales import json_object
from aimdo.storage.checkpoint import Checkpoint
from aimdo.storage.encoded import Encoded
from aimdo.storage.formats.base import Unreadable
from aimdo.storage.stored import Stored

# Joined to the name of a weight: "weight_scale_inv", "scale_weight", "weight.absmax", "down_proj_blocks".
_AFFIX = re.compile(
    r"scale|zero|quant|absmax|amax|g_idx|codebook|mask|packed|compressed"
    r"|(?<![a-z])(zp|scb|orig|original|shape|blocks|format|q?data|shift|offsets?|exponents?)(?![a-z])"
)
# Keys that change the "weight" of the same layer.
_SIBLING = re.compile(
    r"""
    (input|output|act|pre_quant|smooth)_(global_)?(scale|zero_point).* | scale_input  # ComfyUI, ModelOpt, quanto
    | (input|output)_quantizer\..* | comfy_quant
    | scb | (nested_)?(absmax|quant_map) | quant_state.*  # bitsandbytes
    | qweight | qzeros | g_idx | w?scales | w?zeros | zero_point | biases | w_q | codebooks  # GPTQ, AWQ, MLX, HQQ
    | mask | mask_scores | bitmask  # pruning
    """,
    re.VERBOSE,
)
# Tensors in their own right, whatever they lie beside.
_INDEPENDENT = re.compile(
    r"weight|(.*_)?bias|bias_[kv]|running_(mean|var)|num_batches_tracked|position_ids|inv_freq|logit_scale"
)
# These hold no values. They only say that there are scales, which is fine for a model that loads its scales.
_MARKERS = ("scaled_fp8", "scaled_int8")
_DESCRIPTIONS = (*_MARKERS, "comfy_quant")
_METADATA = re.compile(r"_?(quantization|quant)_(metadata|config|format|method|map).*")
_LONGEST_KEY = 1000


class _Weights:
    """The keys that a model takes, by layer. One is *narrow* if it is stored in 8 bits or fewer."""

    def __init__(self) -> None:
        self.layers: dict[str, dict[str, bool]] = {}
        self.narrow: dict[str, str] = {}  # for each layer that has a narrow weight, the name of one

    def add(self, key: str, is_narrow: bool) -> None:
        layer, name = _split(key)
        self.layers.setdefault(layer, {})[name] = is_narrow
        if is_narrow:
            self.narrow.setdefault(layer, name)

    def __contains__(self, key: str) -> bool:
        layer, name = _split(key)
        return name in self.layers.get(layer, ())

    def narrow_in(self, prefix: str) -> str | None:
        return next((layer + name for layer, name in self.narrow.items() if layer.startswith(prefix)), None)

    def changed_by(self, key: str, other_layers: set[str]) -> str | None:
        """Return the weight whose meaning `key` changes, if there is one."""
        own_layer, own_name = _split(key)
        if key in self or _INDEPENDENT.fullmatch(own_name):
            return None
        key = (own_layer + own_name)[:_LONGEST_KEY]
        for layer in [key[:at] for at in range(len(key)) if not at or key[at - 1] == "."]:
            if names := self.layers.get(layer):
                rest = key[len(layer) :].removeprefix("parametrizations.")
                for name, affix in _affixes(rest):
                    if name in names and (names[name] or _AFFIX.search(affix)):
                        return layer + name
                if "weight" in names and _SIBLING.fullmatch(rest):
                    return layer + "weight"
                if layer == own_layer and layer in self.narrow:
                    return layer + self.narrow[layer]
                if layer and names.get("weight") and own_layer not in other_layers:
                    return layer + "weight"
        return None


def refuse_unread(checkpoint: Checkpoint, table: Mapping[str, Stored], wanted: Mapping[str, Tensor]) -> None:
    """Raise if a key that the model does not load changes one of the `wanted` tensors that it does.

    `table` has the stored tensors by the model's names. Both those and the files' own names are checked, because
    renaming may drop a scale, and a packed weight has no key of its own in the files.
    """
    in_files, in_model = _Weights(), _Weights()
    for name, tensor in wanted.items():
        stored = table.get(name)
        if isinstance(stored, Unreadable):
            stored.to(tensor.dtype)  # which raises with the name of its scheme
        is_narrow = stored is not None and _is_narrow(name, stored, tensor)
        in_model.add(name, is_narrow)
        for extent in stored.extents if stored else ():
            in_files.add(extent.key, is_narrow)
    applied = {key for stored in table.values() if isinstance(stored, Encoded) for key in stored.side_keys}
    takes_scales = bool(applied) or any(_is_scale(name) and name in table for name in wanted)
    everything = [(each.extents[0].key, each) for each in (*checkpoint.tensors.values(), *checkpoint.unlisted)]
    everything = [(key, stored) for key, stored in everything if key not in applied]

    for weights, tensors in (in_files, everything), (in_model, list(table.items())):
        spare = [(key, stored) for key, stored in tensors if key not in weights]
        other_layers = {layer for layer, name in (_split(key) for key, _ in spare) if name == "weight"}
        for key, stored in spare:
            layer, name = _split(key)
            if takes_scales and name in _DESCRIPTIONS:
                continue
            if weight := weights.narrow_in(layer) if name in _MARKERS else weights.changed_by(key, other_layers):
                raise _refusal(str(stored), weight)

    if not takes_scales:
        layers = {_split(key)[0] for key, _ in everything}
        for (key, text), file in checkpoint.metadata.items():
            if weight := _described(key, text, in_files, layers):
                raise _refusal(f"{key!r} in the metadata of {file}", weight)


def _refusal(cause: str, weight: str) -> ValueError:
    return ValueError(
        f"{cause} changes what {weight!r} means, and the model has no place for it. aimdo cannot read such a "
        "quantized or pruned checkpoint. Load it with its own library, and offload the model without `weights`."
    )


def _split(key: str) -> tuple[str, str]:
    """Split a key into its layer, with the last dot, and the name within that."""
    layer, dot, name = key.lower().rpartition(".")
    return layer + dot, name


def _affixes(rest: str) -> Iterator[tuple[str, str]]:
    """Yield each way to split the end of a key into the name of a weight and a prefix or suffix."""
    first, _, below = rest.lstrip("_").partition(".")
    yield first, below
    for gap in re.finditer(r"[_:-]", first):
        yield first[: gap.start()], f"{first[gap.end() :]}.{below}"
        if not below:
            yield first[gap.end() :], first[: gap.start()]


def _is_narrow(name: str, stored: Stored, tensor: Tensor) -> bool:
    dtype = torch.int8 if isinstance(stored, Encoded) else stored.dtypes[0]
    if dtype.is_floating_point or dtype.is_complex:
        is_narrow = dtype.itemsize == 1
    else:  # wider integers for a float parameter are several values packed in one
        is_narrow = dtype in (torch.int8, torch.uint8) or tensor.is_floating_point()
    own_name = _split(name)[1]
    return is_narrow and (own_name == "weight" or (tensor.ndim > 1 and own_name != "bias"))


def _is_scale(key: str) -> bool:
    """Return whether a key is that of a weight's scale. A plain "scale" is not, since many norms have one."""
    return bool(re.fullmatch(r"_?weight_scale.*|scale_weight|.*_scale_inv|.*_proj_scales?|scales", _split(key)[1]))


def _described(key: str, text: str, weights: _Weights, layers: set[str]) -> str | None:
    """Return a weight that this entry of the metadata calls quantized. `layers` are all those in the files."""
    if key in weights:  # torchao describes each tensor under its own key
        return key if json_object(text).get("_type", "Tensor") not in ("Tensor", "Parameter") else None
    if not _METADATA.fullmatch(key.lower()):
        return None
    listed = json_object(text).get("layers")  # ComfyUI's way
    if isinstance(listed, dict):
        named = [f"{name.lower()}." for name in listed]
        if ours := next((layer for layer in named if layer in weights.layers), None):
            return ours + ("weight" if "weight" in weights.layers[ours] else next(iter(weights.layers[ours])))
        if layers.issuperset(named):
            return None
    return weights.narrow_in("")
