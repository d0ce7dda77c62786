"""Join each quantized weight of a checkpoint with its scales, for a model that has no place for those.

Each spelling has the arithmetic of the library that writes it:

- ComfyUI has `scale_weight`, or `weight_scale` and a description. It computes fp8 in the model's dtype.
- compressed-tensors has `weight_scale` and `weight_zero_point`. It computes in the dtype of the scales.
- transformers has `weight_scale_inv`, and bitsandbytes has `weight.absmax` or `SCB`. They compute in float32.

A weight whose scheme is unknown or damaged becomes `Unreadable`, which is an error only if the model needs it.
"""

import json
import math
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from aimdo.backends.tensors import outside_inference_mode
from aimdo.kernels.scaled import Scaled
from aimdo.loading.deferred import read
from aimdo.storage.encoded import Encoded
from aimdo.storage.formats.base import Unreadable
from aimdo.storage.stored import Stored

_FP8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
_FLOATS = torch.float32, torch.float16, torch.bfloat16
_COMFY_FORMATS = {"float8_e4m3fn": _FP8, "float8_e5m2": _FP8, "int8_tensorwise": (torch.int8,)}
# These are about the matmul, and leave the weight as it is.
_COMFY_HINTS = {"format", "full_precision_matrix_mult", "per_row", "orig_dtype", "params"}
_OF_INPUTS = "input_scale", "scale_input", "input_zero_point", "activation_scale"
_USUAL_BLOCK = 128
_LONGEST_DESCRIPTION = 1 << 16


class _Unknown(Exception):
    """Its message says what a weight has that cannot be read."""


def apply(
    tensors: Mapping[str, Stored], names: Collection[str], descriptions: Mapping[str, Any]
) -> dict[str, Stored]:
    """Return `tensors` with the quantized weights joined with their other keys, unless `names` has those.

    `names` are the model's own, and `descriptions` are ComfyUI's from the metadata, by layer.
    """
    result, endings = dict(tensors), {name.rpartition(".")[2] for name in names}
    for key, stored in tensors.items():
        is_packed = key.endswith("_packed") and stored.dtype == torch.int32 and key not in names
        if type(stored) is not Stored or not (
            stored.dtype.itemsize == 1 or is_packed or f"{key}.absmax" in tensors
        ):
            continue
        stored_as, key = key, key.removesuffix("_packed") if is_packed else key
        layer = _Layer(key, stored, tensors, descriptions)
        try:
            encoded = layer.encoded()
        except _Unknown as unknown:
            encoded = Unreadable.of(stored.extents[0], stored.shape, str(unknown))
        # A model that renames its keys is known to take scales by the last part of its names.
        if any(each in names if key in names else each.rpartition(".")[2] in endings for each in layer.scale_keys):
            continue
        if encoded and (layer.scale_keys or not endings & {"weight_scale", "scale_weight"}):
            del result[stored_as]
            result[key] = encoded
            for each in layer.used:
                result.pop(each, None)
    return result


def comfy_descriptions(metadata: Collection[tuple[str, str]], prefix: str) -> dict[str, Any]:
    """Return ComfyUI's descriptions of layers. Their names are there with the keys' prefix, or without it."""
    layers = [json_object(text).get("layers") for key, text in metadata if key == "_quantization_metadata"]
    found = (each for each in layers if isinstance(each, dict))
    return {name.removeprefix(prefix): value for each in found for name, value in each.items()}


def json_object(text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


class _Layer:
    """One narrow weight, and the keys around it that have been used."""

    def __init__(
        self, key: str, weight: Stored, tensors: Mapping[str, Stored], descriptions: Mapping[str, Any]
    ) -> None:
        self._key, self._weight, self._tensors = key, weight, tensors
        path, dot, name = key.rpartition(".")
        self._beside = path + dot if name == "weight" else key + "_"
        self._description = descriptions.get(path) if name == "weight" else None
        self.used: dict[str, Stored] = {}
        self.scale_keys: list[str] = []

    def encoded(self) -> Stored | None:
        with outside_inference_mode():
            encoded = self._four_bits() or self._packed() or self._eight_bits()
        for name in _OF_INPUTS if encoded else ():
            self._take(self._beside + name)
        return encoded and replace(encoded, side_keys=tuple(each.extents[0].key for each in self.used.values()))

    def _take(self, key: str, *, is_scale: bool = False) -> Stored | None:
        if (stored := self._tensors.get(key)) is not None:
            self.used[key] = stored
            self.scale_keys += [key] * is_scale
        return stored

    def _eight_bits(self) -> Encoded | None:
        key, weight = self._key, self._weight
        spellings = f"{key}_scale", f"{key}_scale_inv", f"{self._beside}scale_weight", f"{self._beside}SCB"
        found = [stored for each in spellings if (stored := self._take(each, is_scale=True))]
        description = self._comfy_description()
        if not found and (description is None or weight.dtype in _FP8):  # ComfyUI too takes that fp8 as it is
            return None
        if len(found) != 1:
            raise _Unknown(f"{len(found)} kinds of scale")
        (scales,), (spelling,) = found, self.scale_keys
        if weight.dtype not in (*_FP8, torch.int8) or not weight.nbytes or not weight.shape:
            raise _Unknown(f"scales for {weight.dtype} of shape {list(weight.shape)}")

        is_comfy = description is not None or spelling.endswith("scale_weight")
        is_transformers, is_bitsandbytes = spelling.endswith("_inv"), spelling.endswith("SCB")
        if is_transformers and scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
            grid = torch.exp2(_read(scales).view(torch.uint8).float() - 127)
        elif scales.dtype in _FLOATS:
            grid = _read(scales).float()
        else:
            raise _Unknown(f"scales in {scales.dtype}")
        working = torch.float32 if is_comfy or is_transformers or is_bitsandbytes else scales.dtype
        zeros = None if is_comfy else self._zero_points(scales)
        codec = _scaled(weight, grid, zeros, _USUAL_BLOCK if is_transformers else None)
        if is_bitsandbytes:
            if (order := self._take(f"{key}_format")) and _read(order).any():
                raise _Unknown("a weight_format of bitsandbytes other than by rows")
            codec = replace(codec, factor=torch.tensor(1 / 127, dtype=torch.float32, device="cpu").item())
        if description and description.get("convrot"):
            codec = replace(codec, rotation=_rotation(description.get("convrot_groupsize", 256), weight))
        return Encoded(weight.extents, weight.shape, (working,), codec, is_comfy and weight.dtype in _FP8)

    def _packed(self) -> Encoded | None:
        """Read compressed-tensors' integers of 4 or 8 bits, which are packed in int32."""
        weight, sizes = self._weight, self._tensors.get(f"{self._key}_shape")
        if weight.dtype != torch.int32 or not sizes or not (scales := self._tensors.get(f"{self._key}_scale")):
            return None
        self._take(f"{self._key}_shape"), self._take(f"{self._key}_scale", is_scale=True)
        shape = tuple(_read(sizes).tolist()) if sizes.shape == (2,) else ()
        widths = {(weight.shape[0], 32 // n * weight.shape[1]): n for n in (4, 8) if len(weight.shape) == 2}
        if not (bits := widths.get(shape)) or not weight.nbytes:
            raise _Unknown("packed integers that are not of 4 or 8 bits, in whole words")
        if scales.dtype not in _FLOATS:
            raise _Unknown(f"packed integers with scales in {scales.dtype}")
        grid, zeros = _read(scales).float(), self._packed_zero_points(scales, bits)
        if bits == 8:  # a byte has its number plus 128
            zeros = torch.full_like(grid, 128) if zeros is None else zeros + 128
        codec = _scaled(replace(weight, shape=shape), grid, zeros, None)
        codec = replace(codec, kind=torch.uint8 if bits == 8 else tuple(range(-8, 8)), high_first=False)
        return Encoded(weight.extents, shape, (scales.dtype,), codec)

    def _packed_zero_points(self, scales: Stored, bits: int) -> Tensor | None:
        """Read zero points that may be packed as the weight is, but down the columns."""
        zeros, count = self._take(f"{self._key}_zero_point"), 32 // bits
        if not zeros or zeros.dtype != torch.int32 or len(scales.shape) != 2:
            return self._zero_points(scales)
        if zeros.shape != (-(-scales.shape[0] // count), scales.shape[1]):
            raise _Unknown(f"packed zero points of shape {list(zeros.shape)}")
        shifted = _read(zeros)[:, None] >> bits * torch.arange(count, device="cpu")[:, None]
        return (shifted & (1 << bits) - 1).flatten(0, 1)[: scales.shape[0]].float() - (1 << bits - 1)

    def _zero_points(self, scales: Stored) -> Tensor | None:
        zeros = self._take(f"{self._key}_zero_point")
        if zeros and (zeros.shape != scales.shape or zeros.dtype not in (*_FP8, *_FLOATS, torch.int8)):
            raise _Unknown(f"zero points in {zeros.dtype} of shape {list(zeros.shape)}")
        return _read(zeros).float() if zeros else None

    def _comfy_description(self) -> dict[str, Any] | None:
        stored = self._take(self._beside + "comfy_quant")
        description = _read_json(stored) if stored else self._description
        if description is None:
            return None
        description = description if isinstance(description, dict) else {}
        if isinstance(more := description.get("params"), dict):
            description = more | description
        name = description.get("format")
        if not isinstance(name, str) or self._weight.dtype not in _COMFY_FORMATS.get(name, ()):
            raise _Unknown(f"ComfyUI's format {reprlib.repr(name)} in {self._weight.dtype}")
        known = _COMFY_HINTS | ({"convrot", "convrot_groupsize"} if name == "int8_tensorwise" else set())
        if options := [option for option, value in description.items() if value and option not in known]:
            raise _Unknown(f"ComfyUI's format {name!r} with the option {reprlib.repr(options[0])}")
        return description  # type: ignore[no-any-return]

    def _four_bits(self) -> Encoded | None:
        """Read bitsandbytes' nf4 or fp4. It is a matrix with a row for each block, and a scale for each row."""
        kinds = (self._take(f"{self._key}.quant_state.bitsandbytes__{kind}") for kind in ("nf4", "fp4"))
        if not (packed_state := next(filter(None, kinds), None)):
            return None
        state = _read_json(packed_state)

        def part(name: str) -> Tensor:
            stored = self._take(f"{self._key}.{name}", is_scale=True)
            if stored is None:
                raise _Unknown(f"a state of bitsandbytes without its {name!r}")
            return _read(stored).flatten()

        try:
            scales, numbers = part("absmax"), tuple(part("quant_map").tolist())
            if "nested_blocksize" in state:
                outer = part("nested_absmax")[torch.arange(len(scales), device="cpu") // state["nested_blocksize"]]
                scales = part("nested_quant_map")[scales.long()] * outer + state["nested_offset"]
            shape, block, dtype = tuple(state["shape"]), state["blocksize"], getattr(torch, state["dtype"])
            is_whole = all(type(size) is int and size > 0 for size in (*shape, block)) and block % 2 == 0
            is_whole = is_whole and math.prod(shape) == len(scales) * block == 2 * self._weight.nbytes
            is_sound = len(numbers) == 16 and all(map(math.isfinite, numbers)) and dtype in _FLOATS
        except (KeyError, TypeError, IndexError, AttributeError, RuntimeError) as error:
            raise _Unknown(f"a damaged state of bitsandbytes ({error!r})") from None
        if not (is_whole and is_sound):
            raise _Unknown("a state of bitsandbytes that does not give it whole blocks of 16 kinds of number")
        if state.get("quant_type") == "fp4":  # its kernels take the fourth bit for a sign, and so have a -0
            numbers = (*numbers[:8], *(-each for each in numbers[:8]))
        codec = Scaled(numbers, block, (1, block), scales.float()[:, None])
        return Encoded(self._weight.extents, shape, tuple(dict.fromkeys([torch.float32, dtype])), codec)


def _read(stored: Stored) -> Tensor:
    if type(stored) is not Stored or not stored.nbytes:
        raise _Unknown(f"the key {stored.extents[0].key!r} in an unknown form")
    return read(stored)


def _read_json(stored: Stored) -> dict[str, Any]:
    if stored.dtype != torch.uint8 or stored.nbytes > _LONGEST_DESCRIPTION:
        raise _Unknown(f"a description in {stored.extents[0].key!r} that is no short text")
    return json_object(_read(stored).numpy().tobytes().rstrip(b"\0"))


def _rotation(size: Any, weight: Stored) -> int:
    if type(size) is not int or size not in (4, 16, 64, 256, 1024, 4096):
        raise _Unknown(f"a rotation in groups of {reprlib.repr(size)}")
    if len(weight.shape) != 2 or weight.shape[1] % size:
        raise _Unknown(f"a rotation in groups of {size} for the shape {list(weight.shape)}")
    return size


def _scaled(weight: Stored, scales: Tensor, zeros: Tensor | None, usual_block: int | None) -> Scaled:
    """Find from their shapes which values share a scale. The weight is taken for a stack of matrices."""
    shape, grid = weight.shape, tuple(scales.shape)
    what = f"the shape {list(shape)} and scales of shape {list(grid)}"
    if scales.numel() == 1 or scales.numel() == grid[0] == shape[0]:
        rows = math.prod(shape[:-1]) if len(shape) > 2 and shape[-1] % 8 == 0 else shape[0]  # short, if it can
        columns, count = math.prod(shape) // rows, scales.numel()
        zeros = None if zeros is None else zeros.reshape(count, 1)
        return Scaled(weight.dtype, columns, (rows // count, columns), scales.reshape(count, 1), zeros)
    if len(grid) != len(shape) or len(shape) < 2 or grid[:-2] != shape[:-2]:
        raise _Unknown(what)
    block = _block(shape[-2:], grid[-2:], usual_block, what)
    # A matrix's last block may be smaller. Then the stack gets blocks of fewer rows, which all matrices fill.
    rows = math.gcd(block[0], shape[-2]) if len(shape) > 2 else block[0]
    cells = torch.arange(0, shape[-2], rows, device="cpu") // block[0]
    zeros = None if zeros is None else zeros[..., cells, :].flatten(0, -2)
    return Scaled(weight.dtype, shape[-1], (rows, block[1]), scales[..., cells, :].flatten(0, -2), zeros)


def _block(sizes: tuple[int, ...], cells: tuple[int, ...], usual: int | None, what: str) -> tuple[int, int]:
    """Return the size of a block. It divides the matrix, or is a power of two that leaves a smaller last one.

    If both would fit, it is the `usual` size, or it is square, or it is a group within a row, which divides that.
    """
    even = [{size // count} if size % count == 0 else set() for size, count in zip(sizes, cells, strict=True)]
    choices = [
        each | {2**n for n in range(size.bit_length()) if -(-size // 2**n) == count}
        for each, size, count in zip(even, sizes, cells, strict=True)
    ]
    for at, other in (0, 1), (1, 0):
        if len(choices[at]) > 1:
            known = even[at] if choices[other] == {1} else choices[other] if cells[other] > 1 else set()
            choices[at] = choices[at] & {usual} or choices[at] & known or choices[at]
    if any(len(each) != 1 for each in choices):
        raise _Unknown(f"{what} (the size of a block is ambiguous)" if all(choices) else what)
    return min(choices[0]), min(choices[1])
