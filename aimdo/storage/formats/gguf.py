"""The header of a GGUF file, which the `gguf` package parses. A quantized tensor is an `Encoded`."""

import functools
import math
import struct
from typing import Any

import numpy
import torch

from aimdo.backends.platforms.interrupts import raise_if_from_handler
from aimdo.kernels.blocks import FORMULAS, Blocks
from aimdo.storage.encoded import Encoded
from aimdo.storage.files import File
from aimdo.storage.formats.base import MAX_DIMENSIONS, MAX_HEADER_BYTES, Header, Unreadable
from aimdo.storage.stored import Extent, Stored

_MOST_ENTRIES = 100_000  # tensors and keys of metadata, together
_KEPT = "general.architecture", "comfy.gguf.orig_shape."  # of the metadata
_DTYPES = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
}


def recognizes(start: bytearray) -> bool:
    return start.startswith(b"GGUF")


def read_header(file: File, start: bytearray) -> Header:
    """Return where each tensor is, or raise a `ValueError` that names the file."""
    try:
        parse = _parser()
    except ImportError as error:
        raise ImportError(f"{file.name} is a GGUF file. Run `pip install gguf`.") from error
    if start[4:6] == b"\0\0" and any(start[6:8]):
        raise ValueError(f"{file.name} is big-endian. Convert it with gguf-convert-endian.")
    if len(start) >= 24 and (entries := sum(struct.unpack_from("<QQ", start, 8))) > _MOST_ENTRIES:
        raise ValueError(f"the header of {file.name} has {entries} entries, and the limit is {_MOST_ENTRIES}.")
    descriptor = file.opened("header", 0)
    try:
        with open(descriptor.number, "rb", closefd=False) as stream, numpy.errstate(over="ignore"):
            reader = parse(stream)
        metadata = {key: field.contents() for key, field in reader.fields.items() if key.startswith(_KEPT)}
    except EOFError:
        raise ValueError(f"{file.name} is truncated or malformed: its header does not end.") from None
    except (ValueError, KeyError, IndexError, RecursionError) as error:
        raise_if_from_handler(error)
        raise ValueError(f"the header of {file.name} is malformed: {error}.") from None

    tensors: dict[str, Stored] = {}
    for entry in reader.entries:
        if entry.name in tensors:
            raise ValueError(f"{file.name} is malformed: {entry.name!r} is there twice.")
        tensors[entry.name] = _read_entry(file, int(reader.data_offset), entry, metadata)
    return Header(tensors, {key: value for key, value in metadata.items() if isinstance(value, str)})


def _read_entry(file: File, data_start: int, entry: Any, metadata: dict[str, Any]) -> Stored:
    import gguf

    key, (*_, dimensions, (number,), (offset,)) = entry.name, entry.parts
    shape, offset = tuple(reversed(dimensions[: MAX_DIMENSIONS + 1].tolist())), data_start + int(offset)
    if len(shape) > MAX_DIMENSIONS or max(shape, default=0) >= 1 << 63:
        raise ValueError(f"{key!r} in {file.name} is malformed: its shape is too large.")
    kind = next((kind for kind in gguf.GGML_QUANT_SIZES if kind == number), None)
    if kind is None:
        return Unreadable.of(Extent(file, key, offset, 0), shape, f"the GGUF type {number}")
    values, nbytes = gguf.GGML_QUANT_SIZES[kind]
    if math.prod(shape[-1:]) % values:
        raise ValueError(f"{key!r} in {file.name} is malformed: {list(shape)} is no shape for {kind.name}.")
    extent = Extent(file, key, offset, math.prod(shape) // values * nbytes)
    if (end := offset + extent.nbytes) > file.size:
        raise ValueError(
            f"{file.name} is truncated: it has {file.size} bytes, and {key!r} ends at {end}. Download it again."
        )

    original = metadata.get(f"comfy.gguf.orig_shape.{key}")  # a tensor that was reshaped to fit the blocks
    is_shape = isinstance(original, list) and all(type(size) is int and size > 0 for size in original)
    if original and is_shape and math.prod(original) == math.prod(shape):
        shape = tuple(original)
    if kind.name in _DTYPES:
        return Stored((extent,), shape, (_DTYPES[kind.name],))
    if kind.name not in FORMULAS:
        return Unreadable.of(extent, shape, f"the GGUF type {kind.name}")
    return Encoded((extent,), shape, (torch.float32,), Blocks(kind.name, values, nbytes))


@functools.cache
def _parser() -> Any:
    import gguf

    class Parser(gguf.GGUFReader):  # type: ignore[misc]
        """Stops at the end of the file, skips long arrays, and leaves the tensors' entries as they are.

        The library's own would refuse a whole file for one unknown type, and take seconds over a vocabulary.
        """

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            if offset + numpy.dtype(dtype).itemsize * int(count) > min(len(self.data), MAX_HEADER_BYTES):
                raise EOFError
            return numpy.frombuffer(self.data, dtype, int(count), offset)

        def _get_field_parts(self, offset: int, raw_type: int) -> Any:
            if raw_type != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(offset, raw_type)
            kind, count = int(self._get(offset, "<u4")[0]), int(self._get(offset + 4, "<u8")[0])
            end, limit = offset + 12, min(len(self.data), MAX_HEADER_BYTES)
            if count <= MAX_DIMENSIONS or kind == gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(offset, raw_type)
            if kind != gguf.GGUFValueType.STRING:
                end += self._get(end, self.gguf_scalar_to_np[kind], count).nbytes
            else:
                self._get(end, "<u8", count)
                for _ in range(count):
                    if end + 8 > limit:
                        raise EOFError
                    end += 8 + struct.unpack_from("<Q", self.data, end)[0]
            return end - offset, [], [], []

        def _build_tensors(self, start: int, fields: Any) -> None:
            self.entries = fields

    return Parser
