"""The operators of torch.distributed go on working after they return, and a weight has memory for one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def is_point_to_point(func: Any) -> bool:
    return str(func._schema.name).startswith(("c10d::send", "c10d::recv"))


def point_to_point(func: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> Any:
    """These cannot be waited for here: the peer may first need something that the program does next."""
    if func._schema.name == "c10d::send":
        return func([tensor.clone() for tensor in args[0]], *args[1:], **kwargs)
    raise RuntimeError(
        f"{name!r} is offloaded, and has memory for one operation only. Receive into an ordinary tensor, and "
        "copy_() that."
    )


def complete(result: Any) -> None:
    """Wait for the collective that gave `result`."""
    if result is not None:
        torch.distributed.Work.unbox(result[-1] if type(result) is tuple else result).wait()
