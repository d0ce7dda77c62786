"""Every call to a policy goes through here, and every answer is checked before the pager acts on it."""

import logging
import operator
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from types import MethodType
from typing import Any

from aimdo.backends.platforms.interrupts import is_from_handler
from aimdo.core.eviction import Shortfall
from aimdo.core.page_table import PageTable, RegionState
from aimdo.core.ranking import Ranking
from aimdo.errors import PolicyError
from aimdo.policy.auto import AutoPolicy
from aimdo.policy.base import Policy
from aimdo.policy.indexed import SHORTCUTS, queue
from aimdo.policy.naming import name_of
from aimdo.policy.view import (
    Costs,
    ModelView,
    Page,
    RegionView,
    View,
    Watermark,
    WeightInfo,
    absent_regions,
    view_of,
)

_METHODS = (
    "victims",
    "admit",
    "room_wanted",
    "regrow",
    "layout",
    "prefetch",
    "on_use",
    "on_step",
    "on_admit",
    "on_evict",
    "on_hint",
    "choose_compressed",
)
_MOST_PREFETCHED = 1024

log = logging.getLogger("aimdo")


class _Method:
    """A context that gives one method of a policy, and turns any error into a `PolicyError` that names it."""

    def __init__(self, policy: Policy, name: str) -> None:
        # An object that is no `Policy` gets the defaults too.
        self.bound = getattr(policy, name, None) or MethodType(getattr(Policy, name), policy)
        self.is_default = getattr(self.bound, "__func__", None) is getattr(Policy, name)
        self._what = f"policy {type(policy).__name__}.{name}"

    def __enter__(self) -> Any:
        return self.bound

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not is_from_handler(error):
            raise PolicyError(f"{self._what} failed: {error!r}") from error


class CheckedPolicy:
    def __init__(self, ranking: Ranking, policy: Policy) -> None:
        self.policy, self.name = policy, f"the policy {name_of(policy)!r}"
        self.is_strict = False  # whether an error is raised even where the pager could do without the policy
        self._ranking, self._view = ranking, View(ranking)
        self._methods = {name: _Method(policy, name) for name in _METHODS}
        victims = self._methods["victims"].bound
        self._shortcut = SHORTCUTS.get(victims.__func__) if isinstance(victims, MethodType) else None
        self.observes = not self._methods["on_use"].is_default
        self.wants_small_pages = bool(getattr(policy, "small_pages", False))
        is_auto = isinstance(policy, AutoPolicy)
        self.trims_sparingly = is_auto  # it changes decisions, and other policies keep theirs
        self.hears_every = 8 if is_auto and not self.observes else 1  # steps. Heat is in no hurry
        self._puts_off = getattr(self._methods["admit"].bound, "__func__", None) is AutoPolicy.admit
        self.prefetches = not (self._methods["prefetch"].is_default and self._methods["on_hint"].is_default)
        self.compresses = not self._methods["choose_compressed"].is_default
        self.paces_compression = is_auto  # nobody has asked for it, so nobody may wait for it
        # A page table cannot stop in the middle of a change for the policy. So it is told before it is next asked.
        self._untold: deque[tuple[RegionView, bool]] = deque()
        ranking.services.on_residency = None
        if not (self._methods["on_admit"].is_default and self._methods["on_evict"].is_default):
            untold = self._untold
            ranking.services.on_residency = lambda region, resident: untold.append((view_of(region), resident))
            regions = [region for table in ranking.open() for region in table.regions if region.resident]
            untold += [(view_of(each), True) for each in sorted(regions, key=lambda region: region.last_used)]

    def _asking(self, name: str) -> _Method:
        if self._untold:
            self.tell()
        return self._methods[name]

    def tell(self) -> None:
        """Tell the policy of admissions and evictions. A region that has gone before it is told is left out."""
        untold = self._untold
        while untold:
            view, resident = untold.popleft()
            if resident and not view.is_open and (view, False) in untold:
                untold.remove((view, False))
            else:
                with self._methods["on_admit" if resident else "on_evict"] as hear:
                    hear(self._view, view)

    def on_use(self, region: RegionState) -> None:
        with self._asking("on_use") as on_use:
            on_use(self._view, view_of(region))

    def on_step(self, table: PageTable) -> None:
        with self._asking("on_step") as on_step:
            on_step(self._view, table.view)

    def has_put_off(self, region: RegionState) -> bool:
        """Return whether "auto" has refused this miss in advance. A subclass with its own `admit` is asked."""
        budget = self._ranking.services.budget
        return region.uses in region.put_off and self._puts_off and budget.room_for_weights < region.absent_bytes()

    def admit(self, region: RegionState) -> bool:
        with self._asking("admit") as admit:
            return bool(admit(self._view, view_of(region)))

    def room_wanted(self, region: RegionState) -> int:
        with self._asking("room_wanted") as room_wanted:
            return operator.index(room_wanted(self._view, view_of(region)))

    def regrow(self, table: PageTable) -> int:
        with self._asking("regrow") as regrow:
            return operator.index(regrow(self._view, table.view))

    def prefetch(self, region: RegionState) -> list[RegionState]:
        """Return the absent regions among those that the policy names."""
        with self._asking("prefetch") as prefetch:
            return self._absent(prefetch(self._view, view_of(region)))

    def on_hint(self, hint: Mapping[str, Any]) -> list[RegionState]:
        with self._asking("on_hint") as on_hint:
            return self._absent(on_hint(self._view, hint) or ())

    def _absent(self, answer: Iterable[object]) -> list[RegionState]:
        return [
            each for each in absent_regions(islice(answer, _MOST_PREFETCHED)) if each.table.index is self._ranking
        ]

    def layout(self, weights: Sequence[WeightInfo]) -> list[WeightInfo]:
        with self._methods["layout"] as layout:
            order = list(islice(layout(list(weights)), len(weights) + 1))
            if len(order) != len(weights) or set(order) != set(weights):
                raise ValueError("a layout must name each of the weights exactly once")
            return order

    def choose_compressed(self, weights: Sequence[WeightInfo], costs: Costs) -> list[WeightInfo]:
        """Return those of the named weights that can be compressed."""
        with self._ranking.services.lock.changing(), self._methods["choose_compressed"] as choose:
            named = list(islice(choose(list(weights), costs), len(weights) + 1))
            if len(set(named)) != len(named) or not set(named) <= set(weights):
                raise ValueError("it must name some of the weights that it was given, each once")
            return [weight for weight in named if weight.compressed_bytes]

    def evict(self, shortfall: Shortfall, cause: str) -> None:
        """Evict the policy's victims until there is no `shortfall`, or they run out."""
        if shortfall() <= 0:
            return
        with self._asking("victims") as method:
            nbytes, quick = shortfall(), self._shortcut
            victims = iter(quick(method.__self__, self._view) if quick else method(self._view, nbytes))
        named, most = 0, 16 + len(self._ranking)
        while shortfall() > 0:
            with self._asking("victims"):
                try:
                    victim = next(victims)
                except StopIteration:
                    return
                named += 1
                if named > most and named > (most := self._most_victims()):
                    raise ValueError("it names victims without end, and they free nothing")
                evict = self._check(victim)
            evict(cause)

    def evict_or_log(self, shortfall: Shortfall, cause: str) -> None:
        """Like `evict`, for a caller that can go on without the policy."""
        try:
            self.evict(shortfall, cause)
        except PolicyError as error:
            if self.is_strict:
                raise
            log.error("%s. Evicting without it.", error)

    def check_queues(self) -> None:
        for key in list(self._ranking.queues):
            wanted = {region for region in self._view.evictable() if key(region) is not None}
            assert set(queue(self._view, key)) == wanted, "a queue of victims is incomplete"

    def _most_victims(self) -> int:
        """Return enough to name everything several times over. More is a generator that never ends."""
        return 16 + sum(1 + 4 * (table.extent + len(table.regions)) for table in self._ranking.open())

    def _check(self, victim: object) -> Callable[[str], object]:
        """Return the function that evicts `victim` for a cause, if it may be evicted."""
        if not isinstance(victim, RegionView | Page | Watermark) or not isinstance(victim.model, ModelView):
            raise TypeError(f"a victim is a region of the view, a Page or a Watermark, not {victim!r}")
        occupancy = victim.model.__wrapped__
        table = occupancy.table
        if table.index is not self._ranking:
            raise ValueError(f"{victim!r} is not on {self._ranking.services.name}")
        if isinstance(victim, Watermark):
            page = operator.index(victim.nbytes) // table.page_size
            if not table.limit <= page <= table.watermark:
                raise ValueError(f"{victim!r} is not between the model's limit and its watermark")
            return lambda cause: table.lower_watermark(page, cause)
        if isinstance(victim, Page):
            page = operator.index(victim.index)
            if not table.limit <= page < len(table.addresses.mapped) or table.is_pinned(page):
                raise ValueError(f"{victim!r} is pinned, below the model's limit or past its end")
            return lambda cause: table.unmap(page, cause)
        if not victim.is_open:
            raise ValueError(f"{victim!r} has been cut into slices, or has moved")
        region = victim.__wrapped__
        if region.pins or region.pages.stop <= table.limit:
            raise ValueError(f"{victim!r} is pinned, or below the model's limit")
        return lambda cause: occupancy.evict(region, cause)
