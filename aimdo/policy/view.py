"""What a policy sees: a live, read-only picture of the pager's state.

A model or region has one view for life, so views serve as dictionary keys. They keep nothing alive: when
the model is gone, only names and sizes can still be read. A copy of a view is closed in the same way, so
that a copy of a policy cannot reach the original's models.

Like other proxies, each has the object that it shows as `__wrapped__`. That is for aimdo's own use.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from aimdo.core.occupancy import Occupancy
from aimdo.core.page_table import PageTable, RegionState
from aimdo.core.ranking import Ranking
from aimdo.core.services import Future, Services
from aimdo.util.names import layer_and_expert


@dataclass(frozen=True, eq=False)
class WeightInfo:
    """A weight that has no place in a VBAR yet."""

    name: str
    nbytes: int
    first_use: int | None = None
    """Its place in the order of the model's first call. `None` before that call, or if it was not used."""
    reuse: float = 0
    """How often that call multiplied by each of its elements: for a Linear, the number of input rows."""
    compressed_bytes: int | None = None
    """Its size if it is compressed, or `None` if it cannot be. The last three are for `choose_compressed`."""
    unpack_seconds: float = 0
    """What it then adds to each use."""
    is_compressed: bool = False


@dataclass(frozen=True)
class Costs:
    """What is known of a model's steps, for the choice of the weights to compress."""

    room: int
    """The bytes of the model that could be resident, beside the ring."""
    link: float
    """Bytes a second."""
    link_seconds: float
    """How long a step would keep the link busy, with nothing compressed."""
    step_seconds: float
    """The time of the quickest recent step on the device. 0 if that is not known."""
    wait_seconds: float
    """How long a step with nothing compressed waited for streamed weights. If unknown, it is `link_seconds`."""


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

    __slots__ = ("__wrapped__",)

    def __init__(self, ranking: Ranking) -> None:
        self.__wrapped__ = ranking

    @property
    def models(self) -> list[ModelView]:
        """Every VBAR, from the highest priority to the lowest."""
        return [table.view for table in self.__wrapped__.open()]

    @property
    def room(self) -> int:
        """Bytes that weights can take without evicting anything."""
        return self.__wrapped__.services.budget.room_for_weights

    @property
    def staging_bytes(self) -> int:
        """The size of the ring that refused weights go through. It is returned when none is refused."""
        return self.__wrapped__.services.budget.staging.nbytes

    @property
    def link(self) -> float:
        """The bytes a second that cross to the device. It is 25 GB/s until an upload has been timed."""
        return self.__wrapped__.services.prices.link

    @property
    def is_prefetching(self) -> bool:
        """Whether the region that is being admitted has been named by the policy, and is not in use yet."""
        return self.__wrapped__.services.is_prefetching

    def upcoming(self, count: int) -> list[RegionView]:
        """The regions of the next `count` uses on the device. See `Policy.needs_future`."""
        return [view_of(region) for region in future_of(self.__wrapped__.services).upcoming(count)]

    def evictable(self) -> Iterator[RegionView]:
        """The regions that may be named as victims, lowest priority first."""
        for occupancy in self.__wrapped__.evictable():
            evictable = occupancy.evictable_regions()
            yield from [view_of(region) for region in occupancy.table.regions if region in evictable]


def future_of(services: Services) -> Future:
    if services.future is None:
        raise RuntimeError("the future is known only in aimdo.simulate(), and with `needs_future = True`")
    return services.future


def _gone() -> None:
    """A dead reference that can be copied."""


def _closed_state(view: ModelView | RegionView) -> tuple[None, dict[str, object]]:
    slots = {name: getattr(view, name) for name in view.__slots__ if name != "__weakref__"}
    return None, slots | {"_reference": _gone}


class ModelView:
    """One VBAR. Sizes are in bytes."""

    __slots__ = ("__weakref__", "_name", "_reference")
    __getstate__ = _closed_state

    def __init__(self, occupancy: Occupancy) -> None:
        self._name = occupancy.table.name
        self._reference = weakref.ref(occupancy)

    def __repr__(self) -> str:
        return f"<model {self._name!r}>"

    @property
    def __wrapped__(self) -> Occupancy:
        occupancy = self._reference()
        if occupancy is None or occupancy.table.closed:
            raise ReferenceError(f"model {self._name!r} is gone")
        return occupancy

    @property
    def _table(self) -> PageTable:
        return self.__wrapped__.table

    @property
    def name(self) -> str:
        return self._name

    @property
    def is_open(self) -> bool:
        """False once the model is gone, or has a new layout and with it a new view."""
        occupancy = self._reference()
        return occupancy is not None and not occupancy.table.closed

    @property
    def resident_bytes(self) -> int:
        return self._table.addresses.mapped_bytes

    @property
    def size(self) -> int:
        return self._table.addresses.size

    @property
    def page_size(self) -> int:
        return self._table.page_size

    @property
    def extent(self) -> int:
        """The end of the last page that has a region on it."""
        return self._table.extent * self.page_size

    @property
    def needed(self) -> int:
        """As `extent`, without the vocabulary tables at the end, of which a step fetches only rows."""
        return self._table.needed * self.page_size

    @property
    def watermark(self) -> int:
        return self._table.watermark * self.page_size

    @property
    def limit(self) -> int:
        """Nothing below this may be evicted."""
        return self._table.limit * self.page_size

    @property
    def evictable_bytes(self) -> int:
        return self.__wrapped__.evictable_bytes()

    @property
    def regions(self) -> list[RegionView]:
        return [view_of(region) for region in self._table.regions]

    def expert(self, layer: int | None, number: int) -> list[RegionView]:
        """The regions of one expert. Experts that are fused into one weight have theirs once one has been used."""
        table = self._table
        if table.experts is None:
            table.experts = {}
            for region in table.regions:
                view = view_of(region)
                table.experts.setdefault((view.layer, view.expert), []).append(view)
        return list(table.experts.get((layer, number), ()))

    def evictable_pages(self) -> list[Page]:
        """The pages that may be named as victims, highest address first."""
        return [Page(self, index) for index in self.__wrapped__.evictable_pages()]

    def absent_bytes(self, start: int, stop: int) -> int:
        """The size of the unmapped pages among those that the bytes from `start` to `stop` touch."""
        addresses = self._table.addresses
        return addresses.absent_bytes(addresses.pages(start, stop))


class RegionView:
    """One region, which is one weight. As a victim: evict it. A page is unmapped with its last region."""

    __slots__ = ("__weakref__", "_model", "_name", "_nbytes", "_offset", "_place", "_reference")
    __getstate__ = _closed_state

    def __init__(self, region: RegionState) -> None:
        self._model: ModelView = region.table.view
        self._name, self._offset, self._nbytes = region.name, region.offset, region.nbytes
        self._reference = weakref.ref(region)
        self._place: tuple[int | None, int | None] | None = None

    def __repr__(self) -> str:
        return f"<region {self._name!r} of {self._model.name!r}>"

    @property
    def __wrapped__(self) -> RegionState:
        region = self._reference()
        if region is None or region.table.closed:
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
    def layer(self) -> int | None:
        """The number of its block, which is the first number in its name. `None` if it is in no block."""
        self._place = self._place or layer_and_expert(self._name)
        return self._place[0]

    @property
    def expert(self) -> int | None:
        """The number of its expert, or of its slice of a weight. `None` for any other weight."""
        self._place = self._place or layer_and_expert(self._name)
        return self._place[1]

    @property
    def copy_seconds(self) -> float:
        """The link's time for a miss, which other work can hide."""
        return self._nbytes / self.__wrapped__.table.services.prices.link

    @property
    def admit_seconds(self) -> float:
        """The host's time for a miss that is admitted, with that of mapping its pages and unmapping as many."""
        region = self.__wrapped__
        prices = region.table.services.prices
        pages = self._nbytes / region.table.page_size
        return prices.miss + prices.eviction + pages * (prices.map_page + prices.unmap_page)

    @property
    def stream_seconds(self) -> float:
        """The host's time for a miss that is refused."""
        return self.__wrapped__.table.services.prices.streamed_use

    @property
    def absent_bytes(self) -> int:
        return self._model.absent_bytes(self._offset, self._offset + self._nbytes)

    @property
    def resident(self) -> bool:
        return self.__wrapped__.resident

    @property
    def pinned(self) -> bool:
        return self.__wrapped__.pins > 0

    @property
    def is_open(self) -> bool:
        """False once its model's view is closed, or it has been cut into slices with views of their own."""
        region = self._reference()
        return region is not None and not region.is_split and self._model.is_open

    @property
    def evictable(self) -> bool:
        """Whether it may be named as a victim now."""
        return self.is_open and self._model.__wrapped__.is_evictable(self.__wrapped__)

    @property
    def uses(self) -> int:
        """How many faults it has had."""
        return self.__wrapped__.uses

    @property
    def next_use(self) -> float:
        """How many uses on the device come before its next one; infinity if it has none. See `needs_future`."""
        region = self.__wrapped__
        future = future_of(region.table.services)
        return next((at - future.now - 1 for at in future.uses_of(region, 1)), math.inf)

    @property
    def last_used(self) -> int:
        """The number of faults on the device up to this region's latest; 0 if it has had none."""
        return self.__wrapped__.last_used


def view_of(region: RegionState) -> RegionView:
    """Return a region's view, which is made when it is first needed."""
    view: RegionView = region.view or RegionView(region)
    region.view = view
    return view


def absent_regions(views: Iterable[object]) -> Iterator[RegionState]:
    """Yield the regions of those views that are open, and not resident."""
    for view in views:
        if not isinstance(view, RegionView):
            raise TypeError(f"it must name regions of the view, not {view!r}")
        if (region := view._reference()) and not region.resident and view.is_open:  # noqa: SLF001
            yield region
