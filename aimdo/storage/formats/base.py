"""What the readers of all formats share."""

import json
from collections import Counter
from typing import Any, NamedTuple

from aimdo.storage.files import File
from aimdo.storage.stored import Stored

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit, which is applied to an index of shards too


class Header(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, str]


def read_json(file: File, offset: int, nbytes: int, what: str) -> dict[str, Any]:
    """Read a JSON object from a part of a file. Errors call that part `what`."""
    if nbytes > MAX_HEADER_BYTES:
        raise ValueError(f"the {what} of {file.name} has {nbytes} bytes, and the limit is {MAX_HEADER_BYTES}.")
    text = bytearray(nbytes)
    file.read(what, offset, memoryview(text))
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)  # given bytes, it handles BOMs and UTF-16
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
