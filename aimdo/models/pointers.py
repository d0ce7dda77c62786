"""Raise a clear error where a program would get the address of a weight that has none."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from aimdo.backends.dynamo import never_compiled
from aimdo.models import internals

_library = torch.library.Library("aten", "IMPL")  # what it registers lasts as long as it does


@dataclass(frozen=True)
class OffloadedAddress:
    """What `data_ptr()` gives outside a call. It can be compared, as libraries do to find ties, but not used."""

    weight: object
    start: int
    name: str = field(compare=False)

    def __index__(self, *other: object) -> NoReturn:
        raise RuntimeError(
            f"{self.name!r} is offloaded, and has an address only during a call of its model. "
            "Use torch operations on it, clone it, or aimdo.restore() the model."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mod__ = __and__ = __index__


def refuse_pointer(tensor: torch.Tensor, name: str) -> None:
    """Make C++ raise if it bypasses the dispatcher, as an extension may. It would read from a null pointer."""
    internals.forbid_mutable_pointer(tensor)
    if internals.set_pointer_error:
        internals.set_pointer_error(
            internals.storage_id(tensor),
            f"{name!r} is offloaded, and code that bypasses torch's dispatcher cannot read it. Pass a clone of "
            "it, or register that code with torch.library.",
        )


def refuse_as_data(kind: type[torch.Tensor]) -> None:
    """Make `ordinary.data = weight` raise. It would copy a null pointer, and the next read would crash.

    torch tells the weight nothing of this. But it first asks the dispatcher whether the two are compatible,
    and only tensors with a `__torch_dispatch__` have the key under which this answers.
    """

    @never_compiled
    def answer(target: torch.Tensor, value: Any) -> Any:
        if type(value) is kind and type(target) is not kind:
            raise RuntimeError(
                "an offloaded weight cannot become the `.data` of an ordinary tensor. Assign its `.clone()`, or "
                "assign the parameter itself to the layer."
            )
        return internals.run_composite(internals.can_assign_data, target, value)

    _library.impl(internals.can_assign_data, answer, "PythonTLSSnapshot")
