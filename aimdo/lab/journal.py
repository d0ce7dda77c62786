"""The listener that writes a pager's decisions down."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from aimdo.core.page_table import PageTable, RegionState
from aimdo.device import Device
from aimdo.lab.records import Decision
from aimdo.streaming.events import ModelListener
from aimdo.streaming.model import PagedModel
from aimdo.streaming.weight import Use, Weight


def owner_of(table: PageTable) -> PagedModel | PageTable:
    """Return what counts as the model in a trace: an offloaded one, or a table that is managed by hand."""
    model: PagedModel | None = table.owner() if table.is_managed else None
    return model or table


class Journal(ModelListener[PagedModel], ABC):
    def __init__(self, device: Device) -> None:
        self.device = device
        self.decisions: list[Decision] = []
        self._watermarks: dict[int, int] = {}
        self._ring = 0

    @abstractmethod
    def now_us(self) -> float: ...

    @abstractmethod
    def model_number(self, owner: PagedModel | PageTable) -> int: ...

    @abstractmethod
    def weight_numbers(self, weight: Weight | RegionState) -> tuple[int, int]:
        """Its model's, and its own."""

    def mapped(self, region: RegionState, pages: Sequence[int]) -> None:
        table, now = region.table, self.now_us()
        model, size = self.note_state(table), table.page_size
        self.decisions += [Decision("map", now, model, -1, page * size, size) for page in pages]

    def unmapped(self, table: PageTable, page: int, evicted: Sequence[RegionState], cause: str) -> None:
        model, now = self.note_state(table), self.now_us()
        for region in evicted:
            weight = region.owner() if table.is_managed else region
            if weight:
                offset = self.offset_in_weight(region)
                self.decisions.append(
                    Decision("evict", now, *self.weight_numbers(weight), offset, region.nbytes, 0.0, cause)
                )
        self.decisions.append(Decision("unmap", now, model, -1, page * table.page_size, table.page_size))

    def copied(self, use: Use, *, streamed: bool) -> None:
        self.note_copy(use, streamed, self.now_us(), 0.0)

    def ended(self, model: PagedModel, thread: int, completed: bool) -> None:
        if model.table:
            self.note_state(model.table)

    def note_copy(self, use: Use, streamed: bool, at_us: float, lasts_us: float) -> None:
        weight, start, stop = use
        kind, (model, number) = "stream" if streamed else "upload", self.weight_numbers(weight)
        self.decisions.append(Decision(kind, at_us, model, number, start, stop - start, lasts_us))
        if streamed and not self._ring:
            self._note_ring()

    def note_state(self, table: PageTable) -> int:
        """Note what changes without a report. Return the model's number."""
        model, watermark = self.model_number(owner_of(table)), min(table.watermark * table.page_size, table.size)
        if self._watermarks.get(model) != watermark:
            self._watermarks[model] = watermark
            self.decisions.append(Decision("watermark", self.now_us(), model, -1, watermark))
        self._note_ring()
        return model

    def note_residency(self, table: PageTable) -> None:
        """The pages that are mapped at the start."""
        model, size = self.note_state(table), table.page_size
        pages = table.addresses.mapped_pages()
        self.decisions += [Decision("map", 0.0, model, -1, page * size, size) for page in pages]

    def _note_ring(self) -> None:
        if self._ring != self.device.staging.size:
            self._ring = self.device.staging.size
            self.decisions.append(Decision("ring", self.now_us(), nbytes=self._ring))

    @staticmethod
    def offset_in_weight(region: RegionState) -> int:
        weight = region.owner()
        place = weight.place_in(region) if weight else None
        return place.start if place else 0
