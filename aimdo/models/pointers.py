"""The ways in which a program could get an address for a weight that has none."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from aimdo.backends.dynamo import never_compiled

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
    """C++ that takes a tensor without the dispatcher, as an extension may, would read from a null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # type: ignore[attr-defined]
    if hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):  # for read-only pointers too, in GPU builds
        torch._C._set_storage_data_ptr_access_error_msg(
            torch._C._storage_address(tensor),  # type: ignore[attr-defined]
            f"{name!r} is offloaded, and code that bypasses torch's dispatcher cannot read it. Pass a clone of "
            "it, or register that code with torch.library.",
        )


def refuse_as_data(kind: type[torch.Tensor]) -> None:
    """`ordinary.data = weight` would copy a null pointer, and the next read would crash.

    torch tells the weight nothing of this. But it first asks the dispatcher whether the two are compatible,
    and only tensors with a `__torch_dispatch__` have the key under which this answers.
    """
    question = torch.ops.aten._has_compatible_shallow_copy_type.default

    @never_compiled
    def answer(target: torch.Tensor, value: Any) -> Any:
        if type(value) is kind and type(target) is not kind:
            raise RuntimeError(
                "an offloaded weight cannot become the `.data` of an ordinary tensor. Assign its `.clone()`, or "
                "assign the parameter itself to the layer."
            )
        return question._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, target, value)

    _library.impl(question, answer, "PythonTLSSnapshot")
