"""A sorted list in which only what has changed is sorted again."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from aimdo.backends.platforms.interrupts import Uninterrupted

T = TypeVar("T")


class SortedQueue(Generic[T]):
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

    def mark_stale(self, items: Iterable[T]) -> None:
        """Note that these items may have come or gone, or have other keys."""
        self._stale.update(items)

    def discard(self, item: T) -> None:
        self._stale.discard(item)
        if entry := self._entries.pop(item, None):
            del self._sorted[bisect_left(self._sorted, entry)]

    def refresh(self, key_of: Callable[[T], tuple[Any, ...] | None]) -> SortedQueue[T]:
        """Sort the stale items in. `key_of` gives `None` for an item that does not belong here."""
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
