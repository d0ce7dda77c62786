"""Questions that the built-in policies ask at every miss, answered from the pager's indexes.

Each could be answered from the public view, in time that grows with the number of weights or models. And so it
is, if a policy is handed a stand-in for the view.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Any, TypeVar

from aimdo.core.page_table import RegionState
from aimdo.core.sorted_queue import SortedQueue
from aimdo.policy.view import ModelView, RegionView, View, future_of, view_of

Key = Callable[[RegionView], Any]
Shortcut = Callable[[Any, View], Iterable[RegionView]]
F = TypeVar("F", bound=Callable[..., object])

SHORTCUTS: dict[object, Shortcut] = {}
"""For a `victims` function, what the pager calls in its place: the same victims, found as they are needed.

So a subclass that calls `super().victims()` gets the whole list, and may do with it as it likes.
"""


def shortcut(quick: Shortcut) -> Callable[[F], F]:
    def register(victims: F) -> F:
        SHORTCUTS[victims] = quick
        return victims

    return register


def sorted_by(key: Key) -> Callable[..., list[RegionView]]:
    """Return a `victims` method that sorts by `key`. A region's key may change only when it is faulted."""

    @shortcut(lambda policy, view: queue(view, key))
    def victims(self: Any, view: View, nbytes: int) -> list[RegionView]:
        return sorted(view.evictable(), key=key)

    return victims


class _Views:
    """The views of the regions in a queue."""

    def __init__(self, regions: SortedQueue[RegionState]) -> None:
        self._regions = regions

    def __len__(self) -> int:
        return len(self._regions)

    def __getitem__(self, index: int) -> RegionView:
        return view_of(self._regions[index])

    def __iter__(self) -> Iterator[RegionView]:
        return map(view_of, self._regions)


def queue(view: View, key: Key) -> list[RegionView] | _Views:
    """Return `sorted(view.evictable(), key=key)`, without the regions whose key is `None`.

    The pager keeps it for as long as `key` lives. See `note_new_key`.
    """
    if type(view) is not View:
        return sorted((region for region in view.evictable() if key(region) is not None), key=key)
    return _Views(view.__wrapped__.sorted_by(key, lambda region: key(view_of(region))))


def note_new_key(region: RegionView) -> None:
    """Call this when the key of a region changes other than by a fault."""
    if region.is_open:
        region.__wrapped__.mark_stale()


def next_use_at(region: RegionView) -> float:
    """Return `next_use` counted from the start of the simulation, which stays the same until that use."""
    return next(iter(next_uses_at(region, 1)), math.inf)


def next_uses_at(region: RegionView, count: int) -> list[int]:
    state = region.__wrapped__
    return future_of(state.table.services).uses_of(state, count)


def would_free(regions: Iterable[RegionView], nbytes: int) -> bool:
    """Return whether evicting some of the first `regions` would unmap `nbytes`, which takes whole pages."""
    gone, pages = set(), set()
    for state in (region.__wrapped__ for region in regions):
        gone.add(state)
        table = state.table
        for page in state.pages:
            is_held = (other not in gone and (other.resident or other.pins) for other in table.regions_on(page))
            if table.addresses.mapped[page] and page >= table.limit and not any(is_held):
                pages.add(page)
        if len(pages) * table.page_size >= nbytes:
            return True
    return False


def put_off(region: RegionView, uses: int) -> None:
    """Have the pager refuse that many more misses of a region without asking, unless there is free room."""
    state = region.__wrapped__
    state.put_off = range(state.uses + 1, state.uses + 1 + uses)


def was_put_off(region: RegionView, use: int) -> bool:
    return use in region.__wrapped__.put_off


def is_routed(model: ModelView) -> bool:
    """Return whether a router has been seen to choose among a model's weights."""
    return model.__wrapped__.table.is_routed


def is_gathered(model: ModelView) -> bool:
    """Return whether a model's misses cost the host nothing, and admitting one takes a second transfer."""
    return model.__wrapped__.table.is_gathered


def top_model(view: View) -> ModelView | None:
    table = view.__wrapped__.top()
    return table.view if table else None


def evictable_models(view: View, below: ModelView | None = None) -> Iterator[ModelView]:
    """Yield the models, lowest priority first. Those with nothing to evict may be left out."""
    if type(view) is not View:
        return takewhile(lambda model: model is not below, reversed(view.models))
    return (each.table.view for each in view.__wrapped__.evictable(below.__wrapped__.table if below else None))


def unswept_models(view: View) -> Iterator[ModelView]:
    """Yield the models whose watermark is above their limit, lowest priority first."""
    if type(view) is not View:
        return (model for model in reversed(view.models) if model.watermark > model.limit)
    return (each.table.view for each in view.__wrapped__.unswept())


def faults_so_far(view: View) -> int:
    return view.__wrapped__.services.faults


def steps_so_far(view: View) -> int:
    return view.__wrapped__.services.budget.step


def count_regions(model: ModelView) -> int:
    return len(model.__wrapped__.table.regions)


def membership(view: View) -> object:
    """Return the same object for as long as no model comes or goes."""
    return view.__wrapped__.membership if type(view) is View else object()


def add_up(sizes: Iterable[int], enough: int) -> int:
    """Return the sum of `sizes`, but stop adding once it is `enough`."""
    total = 0
    for size in sizes if enough > 0 else ():
        total += size
        if total >= enough:
            break
    return total
