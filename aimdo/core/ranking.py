"""The page tables of a device by priority, and their regions by a policy's keys, kept sorted between misses."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from aimdo.core.occupancy import Occupancy
from aimdo.core.page_table import PageTable, RegionState
from aimdo.core.services import Services
from aimdo.core.sorted_queue import SortedQueue


class _Ranks(list[int]):
    """A sorted set."""

    def add(self, rank: int) -> None:
        self[bisect_left(self, rank) : bisect_right(self, rank)] = [rank]

    def discard(self, rank: int) -> None:
        del self[bisect_left(self, rank) : bisect_right(self, rank)]


class Ranking:
    """A higher rank is a higher priority. All methods but `all` and `open` need the pager's lock.

    A table joins every shortlist when it is noted, and leaves one when it is found not to belong there.
    """

    def __init__(self, services: Services) -> None:
        self.services = services
        self.membership = object()  # another object whenever a table has come or gone
        self.moves = 0
        self.occupancy: dict[PageTable, Occupancy] = {}
        self._ranks: dict[PageTable, int] = {}
        self._tables: dict[int, PageTable] = {}
        self._noted: set[int] = set()
        self._all = _Ranks()
        self._shortlists = self._stale, self._evictable, self._unswept, self._pinned = [_Ranks() for _ in range(4)]
        self.queues: WeakKeyDictionary[Any, SortedQueue[RegionState]] = WeakKeyDictionary()
        self._queued: dict[PageTable, set[RegionState]] = {}  # all that a queue may have
        self._moved: set[PageTable] = set()

    def __len__(self) -> int:
        return len(self._all)

    def add(self, table: PageTable) -> None:
        self.occupancy[table], self.membership = Occupancy(table, self._requeue), object()
        self.move(table, to_top=True)

    def move(self, table: PageTable, *, to_top: bool) -> None:
        """Put a table above all the others, or below."""
        self._take_out(table)
        self.moves += 1
        rank = self._ranks[table] = self.moves if to_top else -self.moves
        self._tables[rank] = table
        self._all.add(rank)
        self._noted.add(rank)
        self._moved.add(table)

    def note(self, table: PageTable) -> None:
        """Note that a table may belong on a shortlist now."""
        if rank := self._ranks.get(table):
            self._noted.add(rank)

    def note_closed(self, table: PageTable) -> None:
        self.membership = object()
        self._moved.discard(table)
        regions = self._queued.pop(table, ())
        for queue in self.queues.values():
            for region in regions:
                queue.discard(region)

    def remove(self, table: PageTable) -> None:
        self._take_out(table)
        self.occupancy.pop(table, None)

    # Tables

    def rank(self, table: PageTable) -> int:
        return self._ranks[table]

    def all(self) -> list[PageTable]:
        """Return the tables, highest first, with those that are closed and still have a pinned page."""
        return [table for rank in self._all[::-1] if (table := self._tables.get(rank))]

    def open(self) -> list[PageTable]:
        return [table for table in self.all() if not table.closed]

    def top(self, below: float = math.inf, skip: Callable[[PageTable], bool] | None = None) -> PageTable | None:
        """Return the highest open table."""
        while index := bisect_left(self._all, below):
            below = self._all[index - 1]
            if (table := self._tables.get(below)) and not table.closed and not (skip and skip(table)):
                return table
        return None

    def evictable(self, below: PageTable | None = None) -> Iterator[Occupancy]:
        """Yield the open tables that have an evictable region, lowest first."""
        stop = self._ranks[below] if below else math.inf
        return self._upwards(self._evictable, lambda o: not o.table.closed and bool(o.evictable_regions()), stop)

    def unswept(self) -> Iterator[Occupancy]:
        """Yield the open tables whose watermark is above their limit, lowest first."""
        return self._upwards(self._unswept, lambda o: not o.table.closed and o.table.watermark > o.table.limit)

    def count_pinned_pages(self) -> int:
        return sum(map(Occupancy.count_pinned_pages, self._upwards(self._pinned, Occupancy.count_pinned_pages)))

    # Regions

    def sorted_by(self, name: object, key: Callable[[RegionState], Any]) -> SortedQueue[RegionState]:
        """Return the evictable regions whose key is not `None`, sorted. The order is kept while `name` lives.

        A region's key may change only when the region is marked stale, as each fault does.
        """

        def key_of(region: RegionState) -> tuple[Any, int, int] | None:
            table = region.table
            is_wanted = not (table.closed or region.is_split) and self.occupancy[table].is_evictable(region)
            value = key(region) if is_wanted else None
            return None if value is None else (value, self._ranks[table], region.offset)

        list(self._upwards(self._stale, Occupancy.refresh))
        for table in self._moved:
            self._requeue(table, self._queued.get(table, ()))
        self._moved.clear()
        if name not in self.queues:
            self.queues[name] = SortedQueue(region for regions in self._queued.values() for region in regions)
        return self.queues[name].refresh(key_of)

    def check(self) -> None:
        everyone = [self.occupancy[table] for table in self.all()[::-1]]
        for occupancy in everyone:
            occupancy.check()
        opened = [each for each in everyone if not each.table.closed]
        assert sorted(self._ranks.values()) == sorted(self._tables) == self._all, "the ranks are in disorder"
        assert [*self.evictable()] == [o for o in opened if o.evictable_regions()], "a victim would be missed"
        assert [*self.unswept()] == [o for o in opened if o.table.watermark > o.table.limit], "a sweep would skip"
        assert self.count_pinned_pages() == sum(o.count_pinned_pages() for o in everyone), "a pin would be missed"

    def _requeue(self, table: PageTable, regions: Iterable[RegionState]) -> None:
        self._queued.setdefault(table, set()).update(regions)
        for queue in self.queues.values() if self.queues else ():
            queue.mark_stale(regions)

    def _upwards(
        self, ranks: _Ranks, belongs: Callable[[Occupancy], object], stop: float = math.inf
    ) -> Iterator[Occupancy]:
        passed = -math.inf
        while True:
            self._list_noted()
            index = bisect_right(ranks, passed)
            if index == len(ranks) or (rank := ranks[index]) >= stop:
                return
            if belongs(occupancy := self.occupancy[self._tables[rank]]):
                yield occupancy
            else:
                ranks.discard(rank)
            passed = rank

    def _list_noted(self) -> None:
        if self._noted:
            for rank in list(self._noted):
                for ranks in self._shortlists:
                    ranks.add(rank)
            self._noted = set()

    def _take_out(self, table: PageTable) -> None:
        if rank := self._ranks.pop(table, None):
            del self._tables[rank]
            self._noted.discard(rank)
            for ranks in self._all, *self._shortlists:
                ranks.discard(rank)
