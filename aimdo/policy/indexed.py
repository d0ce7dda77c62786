"""Questions that the built-in policies ask at every miss, answered from the pager's indexes.

Each could be answered from the public view, in time that grows with the number of weights or models. And so it
is, if a policy is handed a stand-in for the view.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, TypeVar, cast

from aimdo.policy.view import ModelView, Page, RegionView, View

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
    """A `victims` method. A region's `key` may change only when the region is faulted."""

    @shortcut(lambda policy, view: (region for region in queue(view, key) if region.is_open))
    def victims(self: Any, view: View, nbytes: int) -> list[RegionView]:
        return sorted(view.evictable(), key=key)

    return victims


def queue(view: View, key: Key) -> Sequence[RegionView]:
    """`sorted(view.evictable(), key=key)`, without the regions whose key is `None`.

    The pager keeps it for as long as `key` lives. See `note_new_key`.
    """
    if type(view) is not View:
        return sorted((region for region in view.evictable() if key(region) is not None), key=key)
    return cast(Sequence[RegionView], view._pager._queues.sorted_by(key))


def note_new_key(region: RegionView) -> None:
    """Call this when the key of a region changes other than by a fault."""
    if region.is_open:
        region._region._note()


def next_use_at(region: RegionView) -> float:
    """`next_use`, counted from the start of the simulation, so that it stays the same until that use."""
    return region.next_use + region._region._pager._uses_so_far


def pages_by(model: ModelView, key: Callable[[int], Any]) -> Iterator[Page]:
    """`model.evictable_pages()`, sorted by a `key` that always gives an index the same value."""
    return (Page(model, index) for index in model._vbar._occupancy.pages_by(key))


def top_model(view: View) -> ModelView | None:
    vbar = view._pager._ranking.top()
    return vbar._view if vbar else None


def evictable_models(view: View, below: ModelView | None = None) -> Iterator[ModelView]:
    """Lowest priority first. Those with nothing to evict may be left out."""
    if type(view) is not View:
        return takewhile(lambda model: model is not below, reversed(view.models))
    return map(view._show, view._pager._ranking.evictable(below))


def unswept_models(view: View) -> Iterator[ModelView]:
    """Those whose watermark is above their limit, lowest priority first."""
    if type(view) is not View:
        return (model for model in reversed(view.models) if model.watermark > model.limit)
    return map(view._show, view._pager._ranking.unswept())


def faults_so_far(view: View) -> int:
    return view._pager._faults


def count_regions(model: ModelView) -> int:
    return len(model._vbar._regions)


def roster(view: View) -> object:
    """The same object for as long as no model comes or goes."""
    return view._pager._ranking.roster if type(view) is View else object()


def add_up(sizes: Iterable[int], enough: int) -> int:
    """The sum, or as much of it as is `enough`."""
    total = 0
    for size in sizes if enough > 0 else ():
        total += size
        if total >= enough:
            break
    return total
