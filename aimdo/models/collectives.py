"""The operators of torch.distributed go on working after they return, but a weight has memory for one call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def run_point_to_point(func: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> Any:
    """Send a copy, or refuse to receive. Neither can be waited for: the peer may need the program's next step."""
    if func.overloadpacket.__name__ == "send":
        return func([tensor.clone() for tensor in args[0]], *args[1:], **kwargs)
    raise RuntimeError(
        f"{name!r} is offloaded, and has memory for one operation only. Receive into an ordinary tensor, and "
        "copy_() that."
    )


def wait_for(result: Any) -> None:
    """Wait for the collective that gave `result`."""
    if result is not None:
        torch.distributed.Work.unbox(result[-1] if type(result) is tuple else result).wait()
