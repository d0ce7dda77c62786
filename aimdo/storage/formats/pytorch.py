"""A file that `torch.save` wrote: a zip archive with a pickle, and a record for each storage.

Only `torch.load(weights_only=True, mmap=True)` unpickles it. That runs no code and touches no weight. Where its
storages lie in the mapping says where they are in the file, and then the mapping is dropped.
"""

import os
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from aimdo.backends.platforms.base import MAP_SHARED
from aimdo.backends.platforms.interrupts import raise_if_from_handler
from aimdo.storage.files import File
from aimdo.storage.formats.archive import SAVE_AGAIN, SIGNATURE, Record, storage_records
from aimdo.storage.formats.base import Header, Unreadable
from aimdo.storage.formats.strided import Strided, span_of
from aimdo.storage.stored import Extent, Stored

_ROOTS = ("state_dict", "model_state_dict", "model", "module")  # where trainers put the weights
_DEEPEST = 16
_MOST_ENTRIES = 1_000_000  # a small pickle can name one dict many times over


def recognizes(start: bytearray) -> bool:
    """Return whether a file that begins with these bytes is a zip archive or a bare pickle."""
    return start.startswith((SIGNATURE, b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"))


def read_header(file: File, start: bytearray) -> Header:
    """Return where each tensor is, or raise a `ValueError` that names the file.

    The keys of nested dicts are joined with dots. Those under "state_dict" or the like come without it.
    """
    if not start.startswith(SIGNATURE):
        raise ValueError(
            f"{file.name} is a pickle in torch's legacy format, whose weights cannot stay on disk. Save it again: "
            f"{SAVE_AGAIN}."
        )
    if file.path.name.endswith(".safetensors"):  # torch would go by the name
        raise ValueError(f"{file.name} is a pickle from torch.save, not a safetensors file. Rename it to .pt.")
    records = storage_records(file)
    contents, storages = _load(file)
    places = _places(file, storages, records)
    root, named = _tensors(file, contents)
    return Header({key: _stored(file, key, tensor, places) for key, tensor in named.items()}, {}, root)


def _load(file: File) -> tuple[object, list[torch.UntypedStorage]]:
    """Return what was saved, and all its storages."""
    storages = []

    def keep(storage: torch.UntypedStorage, device: str) -> torch.UntypedStorage:
        storages.append(storage)
        return storage

    def load() -> object:
        return torch.load(file.path, keep, weights_only=True, mmap=True)  # type: ignore[arg-type]

    try:
        try:
            contents = load()
        except RuntimeError as error:
            if "unable to mmap" not in str(error):
                raise
            # Linux refuses a private mapping that is larger than RAM. Nothing is written to this one either.
            with torch.serialization.set_default_mmap_options(MAP_SHARED):
                contents = load()
    except Exception as error:  # a damaged pickle can raise anything
        raise_if_from_handler(error)
        raise ValueError(f"{file.name} {_cause(error)}.") from None
    file.check("header", 0)
    opened = file.opened("header", 0)
    if not os.path.samestat(os.fstat(opened.number), file.path.stat()):
        raise ValueError(f"{file.name} was replaced while it was being opened. Try again.")
    return contents, storages


def _cause(error: Exception) -> str:
    """Say why torch refused. Its own message advises `weights_only=False`, which aimdo does not offer."""
    text = str(error)
    if wanted := re.search(r"GLOBAL (\S+)", text):
        return (
            f"is a pickle that asks for the code {wanted[1]!r}, and aimdo runs none. If you trust that, allow it "
            "with torch.serialization.add_safe_globals(). Or save only the tensors, as a state dict"
        )
    if "map_location not supported" in text:
        return (
            "holds a tensor subclass that wraps other tensors, as torchao's do, and such a file cannot stay on "
            "disk. Load it into the model, and call aimdo.offload(model) without `weights`"
        )
    text = text.rpartition("WeightsUnpickler error:")[2].partition("Check the documentation")[0].strip()
    return f"is damaged, or more than torch.load(weights_only=True) can map: {type(error).__name__} {text[:300]!r}"


def _places(file: File, storages: list[torch.UntypedStorage], records: list[Record]) -> dict[int, Record]:
    """Return the record of each storage, by its address. They lie in the same order, and as far apart."""
    addresses = sorted({storage.data_ptr() for storage in storages if storage.nbytes()})
    places = dict(zip(addresses, records, strict=False))
    if len(addresses) != len(records) or len({at - record.offset for at, record in places.items()}) > 1:
        raise ValueError(
            f"{file.name} is damaged: the {len(addresses)} storages of its pickle do not match its "
            f"{len(records)} records. Download it again."
        )
    return places


def _tensors(file: File, contents: object) -> tuple[str, dict[str, Tensor]]:
    """Return the prefix under which the weights were saved, and all tensors by name, those without it."""
    entries = list(islice(_entries(contents, ()), _MOST_ENTRIES + 1))
    if len(entries) > _MOST_ENTRIES:
        raise ValueError(f"{file.name} is malformed: its dicts have over {_MOST_ENTRIES} entries.")
    paths = [(path, value) for path, value in entries if isinstance(value, Tensor)]
    if not paths:
        raise ValueError(f"{file.name} has no state dict: it holds a {type(contents).__name__} without one.")
    root: tuple[str, ...] = ()
    while True:
        below = {path[len(root)] for path, _ in paths if path[: len(root)] == root and len(path) > len(root) + 1}
        if not (name := next((name for name in _ROOTS if name in below), None)):
            break
        root += (name,)
    weights = {".".join(path[len(root) :]): x for path, x in paths if path[: len(root)] == root}
    others = {".".join(path): x for path, x in paths if path[: len(root)] != root}
    return "".join(f"{name}." for name in root), weights | {k: x for k, x in others.items() if k not in weights}


def _entries(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(value, dict) and len(path) < _DEEPEST:
        for key, item in dict.items(value):  # a pickle can set an attribute that hides the method
            is_named = isinstance(key, str)  # an optimizer's state has numbers
            yield (*path, key), item if is_named else None
            yield from _entries(item, (*path, key)) if is_named else ()


def _stored(file: File, key: str, tensor: Tensor, places: dict[int, Record]) -> Stored:
    if kind := _unreadable_kind(tensor):
        return Unreadable.of(Extent(file, key, 0, 0), () if tensor.is_nested else tensor.shape, kind)
    if not tensor.numel():
        return Stored((Extent(file, key, 0, 0),), tuple(tensor.shape), (tensor.dtype,))
    record = places.get(tensor.untyped_storage().data_ptr())
    start = int(tensor.storage_offset()) * tensor.itemsize
    nbytes = span_of(tensor.shape, tensor.stride()) * tensor.itemsize
    if record is None or start + nbytes > record.nbytes:
        raise ValueError(
            f"{key!r} in {file.name} is damaged: it needs {start + nbytes} bytes, and its record has "
            f"{record.nbytes if record else 0}. Download it again."
        )
    extent = Extent(file, key, record.offset + start, nbytes)
    if not tensor.is_contiguous():
        return Strided.of(extent, tensor)
    return Stored((extent,), tuple(tensor.shape), (tensor.dtype,))


def _unreadable_kind(tensor: Tensor) -> str | None:
    """Say what a tensor is, if its bytes are not simply its values."""
    kinds = {
        f"the class {type(tensor).__name__}": type(tensor) not in (Tensor, nn.Parameter),
        f"the layout {tensor.layout}": tensor.layout is not torch.strided,
        "a nested shape": tensor.is_nested,
        f"the dtype {tensor.dtype}": tensor.is_quantized,
        "the meta device": tensor.is_meta,
        "a pending conjugation or negation": tensor.is_conj() or tensor.is_neg(),
    }
    return next((kind for kind, applies in kinds.items() if applies), None)
