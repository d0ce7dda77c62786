"""Sorted lists of victims that are kept from one eviction to the next. Only what has changed is sorted again."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from aimdo.util.interrupts import Uninterrupted

if TYPE_CHECKING:
    from aimdo.core.ranking import Ranking
    from aimdo.policy import ModelView, RegionView

T = TypeVar("T")
Key = Callable[["RegionView"], Any]


class Queue(Generic[T]):
    """Items in the order of their keys, as those were at the last `refresh`. No two keys may be equal."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._sorted: list[tuple[Any, ...]] = []  # each is a key with its item at the end
        self._entries: dict[T, tuple[Any, ...]] = {}
        self._stale = set(items)

    def __len__(self) -> int:
        return len(self._sorted)

    def __getitem__(self, index: int) -> T:
        item: T = self._sorted[index][-1]
        return item

    def __iter__(self) -> Iterator[T]:
        return (entry[-1] for entry in self._sorted)

    def note(self, items: Iterable[T]) -> None:
        """They may have come or gone, or have other keys."""
        self._stale.update(items)

    def discard(self, item: T) -> None:
        self._stale.discard(item)
        if entry := self._entries.pop(item, None):
            del self._sorted[bisect_left(self._sorted, entry)]

    def refresh(self, key_of: Callable[[T], tuple[Any, ...] | None]) -> Queue[T]:
        """`key_of` gives `None` for an item that does not belong here."""
        if self._stale:
            with Uninterrupted():
                keys = {item: key_of(item) for item in list(self._stale)}
                self._stale = set()  # an emptied one would take as long to go through as at its fullest
                for item in keys:
                    self.discard(item)
                for item, key in keys.items():
                    if key is not None:
                        self._entries[item] = entry = (*key, item)
                        insort(self._sorted, entry)
        return self


class RegionQueues:
    """The evictable regions of a device, in each order that its policy uses. The caller holds the pager's lock."""

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self._queues: WeakKeyDictionary[Key, Queue[RegionView]] = WeakKeyDictionary()
        self._regions: dict[ModelView, set[RegionView]] = {}
        self._moved: set[ModelView] = set()

    def sorted_by(self, key: Key) -> Queue[RegionView]:
        """`sorted(view.evictable(), key=key)`, without the regions whose key is `None`.

        A region's key may change only with a fault, or with a note to its VBAR's `Occupancy`.
        """

        def key_of(region: RegionView) -> tuple[Any, int, int] | None:
            value = key(region) if region.evictable else None
            return None if value is None else (value, self._ranking.rank(region.model), region.offset)

        self._ranking.refresh()
        for model in self._moved:
            self.note(model, self._regions.get(model, ()))
        self._moved.clear()
        if key not in self._queues:
            self._queues[key] = Queue(region for regions in self._regions.values() for region in regions)
        return self._queues[key].refresh(key_of)

    def note(self, model: ModelView, regions: Iterable[RegionView]) -> None:
        self._regions.setdefault(model, set()).update(regions)
        for queue in self._queues.values() if self._queues else ():
            queue.note(regions)

    def note_new_rank(self, model: ModelView) -> None:
        self._moved.add(model)

    def forget(self, model: ModelView) -> None:
        self._moved.discard(model)
        regions = self._regions.pop(model, ())
        for queue in self._queues.values():
            for region in regions:
                queue.discard(region)

    def clear(self) -> None:
        """Another policy will want other orders."""
        self._queues.clear()

    def check(self, evictable: set[RegionView]) -> None:
        for key in list(self._queues):
            queued = list(self.sorted_by(key))
            wanted = {region for region in evictable if key(region) is not None}
            assert {region for region in queued if region.is_open} == wanted, "a queue of victims is incomplete"
