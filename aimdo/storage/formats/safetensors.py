"""The header of a safetensors file: eight bytes of length, then JSON that says where each tensor is.

The safetensors library does not give the offsets, which are the whole point here.
"""

from __future__ import annotations

import json
import reprlib
from collections import Counter
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from aimdo.storage.files import File
from aimdo.storage.stored import Extent, Stored

MAX_HEADER_BYTES = 100_000_000
"""The format's own limit. It holds for an index too."""

_MOST_DIMENSIONS = 64
_DTYPES = {
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}

PICKLE = "a pickle checkpoint. aimdo never unpickles: convert it to safetensors"
_LOOKALIKES = {
    (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): PICKLE,
    (b"version https://git-lfs",): "a Git LFS pointer, not the weights. Run `git lfs pull`",
    (b"GGUF",): "a GGUF file. Only safetensors files can be read",
}


class Header(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, str]


def parse_json(file: File, offset: int, nbytes: int, what: str) -> dict[str, Any]:
    if nbytes > MAX_HEADER_BYTES:
        raise ValueError(f"the {what} of {file.name} has {nbytes} bytes, and the limit is {MAX_HEADER_BYTES}.")
    text = bytearray(nbytes)
    file.read(what, offset, memoryview(text))
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)  # this knows BOMs and UTF-16
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the {what} of {file.name} is malformed: {error}.") from None
    if not isinstance(value, dict):
        raise ValueError(f"the {what} of {file.name} is malformed: it is not a JSON object.")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{key!r} is there twice")
    return result


def read_header(file: File) -> Header:
    first = bytearray(min(file.size, 32))
    file.read("header", 0, memoryview(first))
    length = int.from_bytes(first[:8], "little")
    if first[8:9] != b"{" or length > MAX_HEADER_BYTES:
        for beginnings, what in _LOOKALIKES.items():
            if first.startswith(beginnings):
                raise ValueError(f"{file.name} is {what}.")
    if file.size < 10:
        raise ValueError(f"{file.name} is truncated: it has only {file.size} bytes. Download it again.")
    if first[8:9] != b"{":
        raise ValueError(f"{file.name} is not a safetensors file: it does not begin with a header.")
    if file.size - 8 < length <= MAX_HEADER_BYTES:
        raise ValueError(f"{file.name} is truncated within its header of {length} bytes. Download it again.")

    header = parse_json(file, 8, length, "header")
    metadata = header.pop("__metadata__", None)
    table = {key: _read_entry(file, 8 + length, key, entry) for key, entry in header.items()}
    extents = sorted((stored.extents[0] for stored in table.values()), key=lambda extent: extent.offset)
    for one, other in pairwise(extent for extent in extents if extent.nbytes):
        if one.offset + one.nbytes > other.offset:
            raise ValueError(f"{file.name} is malformed: {one.key!r} and {other.key!r} overlap.")
    entries = metadata.items() if isinstance(metadata, dict) else ()
    return Header(table, {key: value if isinstance(value, str) else json.dumps(value) for key, value in entries})


def _are_counts(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int and 0 <= item < 1 << 63 for item in value)


def _read_entry(file: File, data: int, key: str, entry: Any) -> Stored:
    def malformed(cause: str) -> ValueError:
        return ValueError(f"{key!r} in {file.name} is malformed: {cause}.")

    if not isinstance(entry, dict):
        raise malformed("its entry is not a JSON object")
    name, shape, offsets = (entry.get(field, "") for field in ("dtype", "shape", "data_offsets"))
    if not isinstance(name, str) or name not in _DTYPES:
        raise ValueError(f"{key!r} in {file.name} has the dtype {reprlib.repr(name)}, which aimdo cannot read.")
    if not _are_counts(shape) or len(shape) > _MOST_DIMENSIONS:
        raise malformed(f"its shape is {reprlib.repr(shape)}")
    if not _are_counts(offsets) or len(offsets) != 2:
        raise malformed(f"its data_offsets are {reprlib.repr(offsets)}")
    extent = Extent(file, key, data + offsets[0], offsets[1] - offsets[0])
    stored = Stored((extent,), tuple(shape), (_DTYPES[name],))
    if stored.nbytes != extent.nbytes:
        raise malformed(f"it has {extent.nbytes} bytes, and {name} of shape {shape} takes {stored.nbytes}")
    if extent.offset + extent.nbytes > file.size:
        raise ValueError(
            f"{file.name} is truncated: it has {file.size} bytes, and {key!r} ends at "
            f"{extent.offset + extent.nbytes}. Download it again."
        )
    return stored
