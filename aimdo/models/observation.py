"""What one call of a layer does with paged tensors. layers.py decides from it how the next calls can run."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import torch

from aimdo.models.weight import TensorUse, TensorWeight


class Observation:
    def __init__(self) -> None:
        self.widest: dict[TensorWeight, int] = {}  # the most bytes of each weight that one operation has needed
        self.has_edits = False
        self.has_grad = False  # the layer has switched it on
        self.takes_addresses = False
        self.views: list[weakref.ref[Any]] = []
        self.on_view: Callable[[Any], None] | None = None

    def note_uses(self, uses: Iterable[TensorUse]) -> None:
        self.has_grad |= torch.is_grad_enabled()
        for weight, start, stop in uses:
            self.widest[weight] = max(self.widest.get(weight, 0), stop - start)

    def note_view(self, view: Any) -> None:
        self.views.append(weakref.ref(view))
        if self.on_view:
            self.on_view(view)

    def living_views(self) -> list[Any]:
        return [view for reference in self.views if (view := reference()) is not None]


observed: ContextVar[Observation | None] = ContextVar("observed", default=None)
