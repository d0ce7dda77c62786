"""The listener that writes a pager's decisions down."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from aimdo.core.events import Listener
from aimdo.lab.records import Decision

if TYPE_CHECKING:
    from aimdo.pager import Pager
    from aimdo.region import Region
    from aimdo.streaming.model import PagedModel
    from aimdo.streaming.plan import Use
    from aimdo.streaming.weight import Weight
    from aimdo.vbar import VBAR


class Journal(Listener, ABC):
    def __init__(self, pager: Pager) -> None:
        self.pager = pager
        self.decisions: list[Decision] = []
        self._watermarks: dict[int, int] = {}
        self._ring = 0

    @abstractmethod
    def now_us(self) -> float: ...

    @abstractmethod
    def model_number(self, owner: PagedModel | VBAR) -> int: ...

    @abstractmethod
    def weight_numbers(self, weight: Weight | Region) -> tuple[int, int]:
        """Its model's, and its own."""

    def mapped(self, region: Region, pages: Sequence[int]) -> None:
        vbar, now = region._vbar, self.now_us()
        model, size = self.note_state(vbar), vbar.page_size
        self.decisions += [Decision("map", now, model, -1, page * size, size) for page in pages]

    def unmapped(self, vbar: VBAR, page: int, losers: Sequence[Region], why: str) -> None:
        model, now = self.note_state(vbar), self.now_us()
        for region in losers:
            weight = region._weight() if vbar._model() else region
            if weight:
                offset = self.offset_in_weight(region)
                self.decisions.append(
                    Decision("evict", now, *self.weight_numbers(weight), offset, region.nbytes, 0.0, why)
                )
        self.decisions.append(Decision("unmap", now, model, -1, page * vbar.page_size, vbar.page_size))

    def copied(self, use: Use, *, streamed: bool) -> None:
        self.note_copy(use, streamed, self.now_us(), 0.0)

    def ended(self, model: PagedModel, thread: int, completed: bool) -> None:
        if model.vbar:
            self.note_state(model.vbar)

    def note_copy(self, use: Use, streamed: bool, at_us: float, lasts_us: float) -> None:
        weight, start, stop = use
        kind, (model, number) = "stream" if streamed else "upload", self.weight_numbers(weight)
        self.decisions.append(Decision(kind, at_us, model, number, start, stop - start, lasts_us))
        if streamed and not self._ring:
            self._note_ring()

    def note_state(self, vbar: VBAR) -> int:
        """Note what changes without a report. Return the model's number."""
        model, watermark = self.model_number(vbar._model() or vbar), min(vbar.watermark, vbar.size)
        if self._watermarks.get(model) != watermark:
            self._watermarks[model] = watermark
            self.decisions.append(Decision("watermark", self.now_us(), model, -1, watermark))
        self._note_ring()
        return model

    def note_residency(self, vbar: VBAR) -> None:
        """The pages that are mapped at the start."""
        model, size = self.note_state(vbar), vbar.page_size
        self.decisions += [Decision("map", 0.0, model, -1, p * size, size) for p in vbar._addresses.mapped_pages()]

    def _note_ring(self) -> None:
        if self._ring != self.pager._staging.size:
            self._ring = self.pager._staging.size
            self.decisions.append(Decision("ring", self.now_us(), nbytes=self._ring))

    @staticmethod
    def offset_in_weight(region: Region) -> int:
        weight = region._weight()
        slices = weight.slices if weight else []
        first = slices[0].region if slices else None
        if not (weight and first and first._vbar is region._vbar):
            return 0
        return max(region._view.offset - first._view.offset - weight.skew, 0)
