"""The VBARs of a device in their order of priority, with shortlists so that a miss need not look at them all."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aimdo.policy import ModelView
    from aimdo.vbar import VBAR


class _Ranks(list[int]):
    """A sorted set."""

    def add(self, rank: int) -> None:
        self[bisect_left(self, rank) : bisect_right(self, rank)] = [rank]

    def discard(self, rank: int) -> None:
        del self[bisect_left(self, rank) : bisect_right(self, rank)]


class Ranking:
    """It keeps no VBAR alive. A higher rank is a higher priority. All but `all` needs the pager's lock.

    A VBAR joins every shortlist when it is noted, and leaves one when it is found not to belong there.
    """

    def __init__(self) -> None:
        self.roster = object()  # another object whenever a VBAR has come or gone
        self.moves = 0
        self.held: list[VBAR] | None = None  # while a policy runs, the VBARs that it has been shown
        self._ranks: dict[ModelView, int] = {}
        self._models: dict[int, ModelView] = {}
        self._noted: set[int] = set()
        self._all = _Ranks()
        self._shortlists = self._stale, self._evictable, self._unswept, self._pinned = [_Ranks() for _ in range(4)]

    def __len__(self) -> int:
        return len(self._all)

    def rank(self, model: ModelView) -> int:
        return self._ranks[model]

    def put(self, vbar: VBAR, *, top: bool) -> None:
        """Above all the others, or below."""
        if vbar._view not in self._ranks:
            self.roster = object()
        self._take_out(vbar._view)
        self.moves += 1
        rank = self._ranks[vbar._view] = self.moves if top else -self.moves
        self._models[rank] = vbar._view
        self._all.add(rank)
        self._noted.add(rank)

    def remove(self, model: ModelView) -> None:
        self._take_out(model)
        self.note_closed()

    def note(self, vbar: VBAR) -> None:
        """It may belong on a shortlist now."""
        if rank := self._ranks.get(vbar._view):
            self._noted.add(rank)

    def note_closed(self) -> None:
        self.roster = object()

    def hold(self, vbar: VBAR) -> None:
        """See that no collection takes `vbar` from under the policy that is running."""
        if (held := self.held) is not None:
            held.append(vbar)

    def all(self) -> list[VBAR]:
        """Highest first, with those that are closed and still have a pinned page."""
        return [vbar for rank in self._all[::-1] if (vbar := self._at(rank))]

    def top(self, below: float = math.inf, skip: Callable[[VBAR], bool] = lambda vbar: False) -> VBAR | None:
        """The highest open one."""
        while index := bisect_left(self._all, below):
            below = self._all[index - 1]
            if (vbar := self._at(below)) and not vbar._closed and not skip(vbar):
                return vbar
        return None

    def evictable(self, below: ModelView | None = None) -> Iterator[VBAR]:
        """The open ones that have an evictable region, lowest first."""
        stop = self._ranks[below] if below else math.inf
        return self._upwards(self._evictable, lambda v: not v._closed and bool(v._occupancy.regions()), stop)

    def unswept(self) -> Iterator[VBAR]:
        """The open ones whose watermark is above their limit, lowest first."""
        return self._upwards(self._unswept, lambda vbar: not vbar._closed and vbar._watermark > vbar._limit)

    def pinned(self) -> Iterator[VBAR]:
        return self._upwards(self._pinned, lambda vbar: bool(vbar._occupancy.pinned_pages()))

    def refresh(self) -> None:
        """Bring the `Occupancy` of each up to date."""
        list(self._upwards(self._stale, lambda vbar: not vbar._occupancy.refresh()))

    def check(self) -> None:
        everyone = self.all()[::-1]
        vbars = [vbar for vbar in everyone if not vbar._closed]
        assert sorted(self._ranks.values()) == sorted(self._models) == self._all, "the ranks are in disorder"
        assert [*self.evictable()] == [v for v in vbars if v._occupancy.regions()], "a victim would be missed"
        assert [*self.unswept()] == [v for v in vbars if v._watermark > v._limit], "a sweep would miss a VBAR"
        assert [*self.pinned()] == [v for v in everyone if v._occupancy.pinned_pages()], "a pin would be missed"

    def _upwards(self, ranks: _Ranks, belongs: Callable[[VBAR], bool], stop: float = math.inf) -> Iterator[VBAR]:
        passed = -math.inf
        while True:
            self._list_noted()
            index = bisect_right(ranks, passed)
            if index == len(ranks) or (rank := ranks[index]) >= stop:
                return
            if (vbar := self._at(rank)) and belongs(vbar):
                yield vbar
            else:
                ranks.discard(rank)
            passed = rank

    def _list_noted(self) -> None:
        if self._noted:
            for rank in list(self._noted):
                for ranks in self._shortlists:
                    ranks.add(rank)
            self._noted = set()

    def _at(self, rank: int) -> VBAR | None:
        model = self._models.get(rank)
        return model._reference() if model else None

    def _take_out(self, model: ModelView) -> None:
        if rank := self._ranks.pop(model, None):
            del self._models[rank]
            self._noted.discard(rank)
            for ranks in self._all, *self._shortlists:
                ranks.discard(rank)
