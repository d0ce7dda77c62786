"""What the readers of all formats share."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch

from aimdo.storage.files import File
from aimdo.storage.stored import Extent, Stored

MAX_DIMENSIONS = 64
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit, which is applied to an index of shards too


class Header(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, str]
    root: str = ""  # a prefix that the keys have in the file, but not in `tensors`


@dataclass(frozen=True)
class Unreadable(Stored):
    """A tensor of a kind that aimdo does not know. It is an error only for a model that needs it."""

    kind: str  # such as "the dtype 'F4'"

    @staticmethod
    def of(extent: Extent, shape: Sequence[int], kind: str) -> Stored:
        """It passes for a narrow float, which is never taken for a model's dtype."""
        return Unreadable((extent,), tuple(shape), (torch.float4_e2m1fn_x2,), kind)

    def __str__(self) -> str:
        return f"{super().__str__()}, stored with {self.kind},"

    @property
    def verbatim(self) -> None:
        return None

    def to(self, dtype: torch.dtype) -> NoReturn:
        self._refuse()

    def join(self, parts: Sequence[Stored], shape: Sequence[int]) -> NoReturn:  # type: ignore[override]
        self._refuse()

    def read(self, start: int, target: memoryview) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise ValueError(
            f"{super().__str__()} has {self.kind}, which aimdo cannot read. If it is a model of transformers or "
            "diffusers, aimdo.from_pretrained() has that library load it."
        )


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
