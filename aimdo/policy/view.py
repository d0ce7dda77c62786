"""What a policy sees: a live, read-only picture of the pager's books.

A model or region has one view for life, so views serve as dictionary keys. They keep nothing alive: when
the model is gone, only names and sizes can still be read. A copy of a view is closed in the same way, so
that a copy of a policy cannot reach the original's models.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aimdo.pager import Pager
    from aimdo.region import Region
    from aimdo.vbar import VBAR


@dataclass(frozen=True, eq=False)
class WeightInfo:
    """A weight that has no place in a VBAR yet."""

    name: str
    nbytes: int
    first_use: int | None = None
    """Its place in the order of the model's first call. `None` before that call, or if it was not used."""
    reuse: float = 0
    """How often that call multiplied by each of its elements: for a Linear, the number of input rows."""


@dataclass(frozen=True)
class Page:
    """As a victim: unmap this page of this model."""

    model: ModelView
    index: int


@dataclass(frozen=True)
class Watermark:
    """As a victim: lower this model's watermark to `nbytes`, and unmap the pages above it."""

    model: ModelView
    nbytes: int


class View:
    """One device."""

    __slots__ = ("_pager",)

    def __init__(self, pager: Pager) -> None:
        self._pager = pager

    @property
    def models(self) -> list[ModelView]:
        """Every VBAR, from the highest priority to the lowest."""
        return [self._show(vbar) for vbar in self._pager.vbars]

    @property
    def room(self) -> int:
        """Bytes that weights can take without evicting anything."""
        return self._pager._ledger.room_for_weights

    @property
    def staging_bytes(self) -> int:
        """The size of the ring that refused weights go through. It is returned when none is refused."""
        return self._pager._staging.size

    def evictable(self) -> Iterator[RegionView]:
        """The regions that may be named as victims, lowest priority first."""
        for model in map(self._show, self._pager._ranking.evictable()):
            yield from [region._view for region in model._vbar._evictable_regions()]

    @staticmethod
    def _show(vbar: VBAR) -> ModelView:
        vbar._pager._ranking.hold(vbar)
        return vbar._view


def _gone() -> None:
    """A dead reference that can be copied."""


def _closed_state(view: ModelView | RegionView) -> tuple[None, dict[str, object]]:
    slots = {name: getattr(view, name) for name in view.__slots__ if name != "__weakref__"}
    return None, slots | {"_reference": _gone}


class ModelView:
    """One VBAR. Sizes are in bytes."""

    __slots__ = ("__weakref__", "_name", "_reference")
    __getstate__ = _closed_state

    def __init__(self, vbar: VBAR) -> None:
        self._name = vbar.name
        self._reference = weakref.ref(vbar)

    def __repr__(self) -> str:
        return f"<model {self._name!r}>"

    @property
    def _vbar(self) -> VBAR:
        vbar = self._reference()
        if vbar is None or vbar._closed:
            raise ReferenceError(f"model {self._name!r} is gone")
        return vbar

    @property
    def name(self) -> str:
        return self._name

    @property
    def is_open(self) -> bool:
        """False once the model is gone, or has a new layout and with it a new view."""
        vbar = self._reference()
        if vbar is None or vbar._closed:
            return False
        vbar._pager._ranking.hold(vbar)
        return True

    @property
    def resident_bytes(self) -> int:
        return self._vbar.resident_bytes

    @property
    def size(self) -> int:
        return self._vbar._addresses.size

    @property
    def page_size(self) -> int:
        return self._vbar.page_size

    @property
    def extent(self) -> int:
        """The end of the last page that has a region on it."""
        return self._vbar._extent * self.page_size

    @property
    def watermark(self) -> int:
        return self._vbar._watermark * self.page_size

    @property
    def limit(self) -> int:
        """Nothing below this may be evicted."""
        return self._vbar._limit * self.page_size

    @property
    def evictable_bytes(self) -> int:
        return self._vbar._evictable_bytes()

    @property
    def regions(self) -> list[RegionView]:
        return [region._view for region in self._vbar._regions]

    def evictable_pages(self) -> list[Page]:
        """The pages that may be named as victims, highest address first."""
        return [Page(self, index) for index in self._vbar._evictable_pages()]

    def absent_bytes(self, start: int, stop: int) -> int:
        """The size of the unmapped pages among those that the bytes from `start` to `stop` touch."""
        addresses = self._vbar._addresses
        return addresses.absent_bytes(addresses.pages(start, stop))


class RegionView:
    """One region, which is one weight. As a victim: let it go. A page goes when its last region does."""

    __slots__ = ("__weakref__", "_model", "_name", "_nbytes", "_offset", "_reference")
    __getstate__ = _closed_state

    def __init__(self, region: Region, offset: int) -> None:
        self._model, self._name, self._offset, self._nbytes = (
            region._vbar._view,
            region.name,
            offset,
            region.nbytes,
        )
        self._reference = weakref.ref(region)

    def __repr__(self) -> str:
        return f"<region {self._name!r} of {self._model.name!r}>"

    @property
    def _region(self) -> Region:
        region = self._reference()
        if region is None or region._vbar._closed:
            raise ReferenceError(
                f"region {self._name!r} is gone. Check `is_open` before you use a view that you have kept"
            )
        return region

    @property
    def model(self) -> ModelView:
        return self._model

    @property
    def name(self) -> str:
        return self._name

    @property
    def offset(self) -> int:
        return self._offset

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def absent_bytes(self) -> int:
        return self._model.absent_bytes(self._offset, self._offset + self._nbytes)

    @property
    def resident(self) -> bool:
        return self._region._resident

    @property
    def pinned(self) -> bool:
        return self._region._pins > 0

    @property
    def is_open(self) -> bool:
        """False once its model's view is closed, or it has been cut into slices with views of their own."""
        region = self._reference()
        return region is not None and not region._is_cut and self._model.is_open

    @property
    def evictable(self) -> bool:
        """Whether it may be named as a victim now."""
        return self.is_open and self._region._evictable()

    @property
    def uses(self) -> int:
        """How many faults it has had."""
        return self._region._uses

    @property
    def next_use(self) -> float:
        """How many uses on the device come before its next one; infinity if it has none. See `needs_future`."""
        region = self._region
        if region._pager._next_use is None:
            raise RuntimeError("the future is known only in aimdo.simulate(), and with `needs_future = True`")
        return region._pager._next_use(region)

    @property
    def last_used(self) -> int:
        """The number of faults on the device up to this region's latest; 0 if it has had none."""
        return self._region._last_used
