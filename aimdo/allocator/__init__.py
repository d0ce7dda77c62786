"""How torch's allocations reach the pager: one trampoline, and two ways to attach it.

Both end in `Evictor.make_room`. There is one attachment for the process, and it is never detached.
"""

from __future__ import annotations

import logging
import os
import sys
from typing import Protocol

from aimdo.allocator import options
from aimdo.device import Device

log = logging.getLogger("aimdo")

KINDS = ("native", "pluggable", "off")


class Attachment(Protocol):
    kind: str
    obstacle: str
    """Why torch's allocations do not reach the pager, if they do not."""
    place: str
    """Where they are heard, if they are."""

    def serve(self, index: int, device: Device) -> None:
        """From now on, make room with `device` for what torch allocates on GPU `index`."""


_attachment: Attachment | None = None


def check(kind: str | None, *, on_gpu: bool) -> None:
    """Raise if `kind` cannot be attached. `None` stands for the one in use, or else the default."""
    if kind is not None and kind not in KINDS:
        raise ValueError(f"unknown allocator {kind!r}. Choose one of {', '.join(map(repr, KINDS))}.")
    if not on_gpu or kind is None or (_attachment and _attachment.kind == kind):
        return
    if _attachment and _attachment.kind != "off":
        raise RuntimeError(
            f"allocator {_attachment.kind!r} is attached to this process, and cannot be changed to {kind!r}. "
            "Leave `allocator` out, or start a new process."
        )
    if kind == "pluggable" and sys.modules["torch"].cuda.is_initialized():
        raise RuntimeError(
            "allocator='pluggable' must be attached before torch starts CUDA, and CUDA is already up. Call "
            "aimdo.init(allocator='pluggable') before the first CUDA call, or use allocator='native'."
        )


def before_torch(kind: str | None) -> None:
    """Adjust the environment, from which torch picks its allocator when it is imported."""
    if kind in (None, "native") and "torch" not in sys.modules:
        options.drop_async_backend(os.environ)


def attach(kind: str | None, index: int, device: Device) -> None:
    """Have `device` make room on GPU `index`. Attach now if need be. Call `check` first."""
    global _attachment
    if _attachment is None or kind not in (None, _attachment.kind):
        _attachment = _new(kind, index, device)
    _attachment.serve(index, device)


def obstacle() -> str:
    """Return why torch's allocations cannot evict weights, or "" if they can."""
    return _attachment.obstacle if _attachment else "nothing is attached"


def place() -> str:
    return _attachment.place if _attachment else ""


def _new(kind: str | None, index: int, device: Device) -> Attachment:
    from aimdo.allocator import trampoline
    from aimdo.allocator.native import Native, Unattached
    from aimdo.allocator.pluggable import Pluggable

    if kind != "pluggable":
        return Unattached() if kind == "off" else Native(index)
    if not device.has_virtual_memory:
        lack = "needs virtual memory"
    elif not trampoline.can_throw():
        lack = "cannot raise torch.OutOfMemoryError here"
    elif lack := (pluggable := Pluggable(index)).obstacle:
        lack = f"was plugged in, but {lack}"
    else:
        return pluggable
    log.warning("allocator='pluggable' %s, so 'native' takes its place.", lack)
    return Native(index, kind)
