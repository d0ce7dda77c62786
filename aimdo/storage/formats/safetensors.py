"""The header of a safetensors file: eight bytes of length, then JSON that says where each tensor is.

The safetensors library does not give the offsets, which aimdo needs to read and map the bytes itself.
"""

import json
import reprlib
from itertools import pairwise
from typing import Any

import torch

from aimdo.storage.files import File
from aimdo.storage.formats.base import MAX_DIMENSIONS, MAX_HEADER_BYTES, Header, Unreadable, read_json
from aimdo.storage.stored import Extent, Stored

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


def recognizes(start: bytearray) -> bool:
    """Return whether a file that begins with these bytes has this format."""
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= MAX_HEADER_BYTES


def read_header(file: File, start: bytearray) -> Header:
    """Return where each tensor is, or raise a `ValueError` that names the file. `start` is its first bytes."""
    length = int.from_bytes(start[:8], "little")
    if file.size < 10:
        raise ValueError(f"{file.name} is truncated: it has only {file.size} bytes. Download it again.")
    if start[8:9] != b"{":
        raise ValueError(f"{file.name} is not a safetensors file: it does not begin with a header.")
    if file.size - 8 < length <= MAX_HEADER_BYTES:
        raise ValueError(f"{file.name} is truncated within its header of {length} bytes. Download it again.")

    header = read_json(file, 8, length, "header")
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


def _read_entry(file: File, data_start: int, key: str, entry: Any) -> Stored:
    def malformed(cause: str) -> ValueError:
        return ValueError(f"{key!r} in {file.name} is malformed: {cause}.")

    if not isinstance(entry, dict):
        raise malformed("its entry is not a JSON object")
    name, shape, offsets = (entry.get(field, "") for field in ("dtype", "shape", "data_offsets"))
    if not name or not isinstance(name, str):
        raise malformed(f"it has the dtype {reprlib.repr(name)}")
    if not _are_counts(shape) or len(shape) > MAX_DIMENSIONS:
        raise malformed(f"its shape is {reprlib.repr(shape)}")
    if not _are_counts(offsets) or len(offsets) != 2:
        raise malformed(f"its data_offsets are {reprlib.repr(offsets)}")
    extent = Extent(file, key, data_start + offsets[0], offsets[1] - offsets[0])
    if name in _DTYPES:
        stored = Stored((extent,), tuple(shape), (_DTYPES[name],))
        if stored.nbytes != extent.nbytes:
            raise malformed(f"it has {extent.nbytes} bytes, and {name} of shape {shape} takes {stored.nbytes}")
    elif extent.nbytes < 0:
        raise malformed(f"its data_offsets are {offsets}")
    else:
        stored = Unreadable.of(extent, shape, f"the dtype {reprlib.repr(name)}")
    if extent.offset + extent.nbytes > file.size:
        raise ValueError(
            f"{file.name} is truncated: it has {file.size} bytes, and {key!r} ends at "
            f"{extent.offset + extent.nbytes}. Download it again."
        )
    return stored
