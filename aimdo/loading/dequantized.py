"""Recognize a weight that a library has dequantized, so that it can stay small in its files after all.

compressed-tensors dequantizes a whole model in its first call, and transformers does so with fp8 where it has no
kernel. Such a weight is found by its first values, and is accepted only if all of them are those of aimdo's codec.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from aimdo.loading import huggingface, scales
from aimdo.storage.checkpoint import Checkpoint
from aimdo.storage.encoded import Encoded
from aimdo.storage.stored import Stored

_FIRST_BYTES = 256
_SCALES = "_scale", "_scale_inv"


class Dequantized:
    def __init__(self, checkpoints: Iterable[Checkpoint], modules: Iterable[nn.Module]) -> None:
        self._checkpoints = [each for each in checkpoints if any(key.endswith(_SCALES) for key in each.tensors)]
        self._modules = list(modules)
        self._by_shape: dict[tuple[int, ...], list[Encoded]] | None = None  # made when needed: it reads the scales
        self._by_start: dict[object, dict[bytes, list[Encoded]]] = {}

    def _with_shape(self, shape: tuple[int, ...]) -> list[Encoded]:
        if self._by_shape is None:
            tables = [scales.apply(checkpoint.tensors, (), {}) for checkpoint in self._checkpoints]
            for table, module in [(table, module) for module in self._modules for table in tables]:
                with suppress(ValueError):  # it is another model's, or only its library can rearrange it
                    tables.append(huggingface.translate(module, dict(table)))  # which fuses experts
            self._by_shape = {}
            for stored in {id(each): each for table in tables for each in table.values()}.values():
                if isinstance(stored, Encoded):
                    self._by_shape.setdefault(stored.shape, []).append(stored)
        return self._by_shape.get(shape, [])

    def locate(self, tensor: Tensor) -> Stored | None:
        """Return the quantized tensor whose values a contiguous one has, if there is one."""
        shape, dtype = tuple(tensor.shape), tensor.dtype
        if not dtype.is_floating_point or dtype.itemsize == 1 or not (alike := self._with_shape(shape)):
            return None
        if (shape, dtype) not in self._by_start:
            known = self._by_start[shape, dtype] = {}
            for each in alike:  # the library may have cast the scales to the model's dtype
                for candidate in dict.fromkeys([each.to(dtype), replace(each, dtypes=(dtype,))]):
                    known.setdefault(_start_of(candidate), []).append(candidate)
        values = tensor.detach().as_subclass(Tensor).flatten()
        start = values.view(torch.uint8)[:_FIRST_BYTES].cpu().numpy().tobytes()
        return next(
            (each for each in self._by_start[shape, dtype].get(start, []) if each.has_values(values)), None
        )


def _start_of(stored: Stored) -> bytes:
    start = bytearray(min(_FIRST_BYTES, stored.nbytes))
    stored.read(0, memoryview(start))
    return bytes(start)
