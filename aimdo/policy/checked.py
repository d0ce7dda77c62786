"""Every call to a policy goes through here, and every answer is checked before the pager acts on it."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Sequence
from itertools import islice
from types import MethodType
from typing import TYPE_CHECKING, Any

from aimdo.errors import PolicyError
from aimdo.policy import ModelView, Page, Policy, RegionView, View, Watermark, WeightInfo
from aimdo.policy.indexed import SHORTCUTS
from aimdo.policy.naming import name_of
from aimdo.util.interrupts import is_from_handler

if TYPE_CHECKING:
    from aimdo.pager import Pager
    from aimdo.region import Region
    from aimdo.vbar import VBAR

_METHODS = ("victims", "admit", "room_wanted", "regrow", "layout", "prefetch", "on_use", "on_step")
_MOST_PREFETCHED = 1024

log = logging.getLogger("aimdo")


class _Asking:
    """A context that puts the policy's name on any error.

    It gives the method, and a list that holds each VBAR that the policy is shown, against a collection.
    """

    def __init__(self, pager: Pager, policy: Policy, name: str) -> None:
        self._pager = pager
        # An object that is no `Policy` gets the defaults too.
        self.method = getattr(policy, name, None) or MethodType(getattr(Policy, name), policy)
        self.is_default = getattr(self.method, "__func__", None) is getattr(Policy, name)
        self._what = f"policy {type(policy).__name__}.{name}"

    def __enter__(self) -> tuple[Any, list[VBAR]]:
        self._pager._ranking.held = held = list["VBAR"]()
        return self.method, held

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._pager._ranking.held = None
        if isinstance(error, Exception) and not is_from_handler(error):
            raise PolicyError(f"{self._what} failed: {error!r}") from error


class Referee:
    def __init__(self, pager: Pager, policy: Policy) -> None:
        self.policy, self.name = policy, f"the policy {name_of(policy)!r}"
        self.is_strict = False  # whether an error is raised even where the pager could do without the policy
        self._pager = pager
        self._view = View(pager)
        self._asking = {name: _Asking(pager, policy, name) for name in _METHODS}
        victims = self._asking["victims"].method
        self._shortcut = SHORTCUTS.get(victims.__func__) if isinstance(victims, MethodType) else None
        self.observes = not self._asking["on_use"].is_default
        self.prefetches = not self._asking["prefetch"].is_default

    def overrule(self, error: PolicyError) -> None:
        if self.is_strict:
            raise error
        log.error("%s. Evicting without it.", error)

    def on_use(self, region: Region) -> None:
        with self._asking["on_use"] as (on_use, _held):
            on_use(self._view, region._view)

    def on_step(self, vbar: VBAR) -> None:
        with self._asking["on_step"] as (on_step, _held):
            on_step(self._view, vbar._view)

    def admit(self, region: Region) -> bool:
        with self._asking["admit"] as (admit, _held):
            return bool(admit(self._view, region._view))

    def room_wanted(self, region: Region) -> int:
        with self._asking["room_wanted"] as (room_wanted, _held):
            return operator.index(room_wanted(self._view, region._view))

    def regrow(self, vbar: VBAR) -> int:
        with self._asking["regrow"] as (regrow, _held):
            return operator.index(regrow(self._view, vbar._view))

    def prefetch(self, region: Region) -> list[Region]:
        """The absent ones among those that the policy names."""
        with self._asking["prefetch"] as (prefetch, _held):
            named = list(islice(prefetch(self._view, region._view), _MOST_PREFETCHED))
            if not all(isinstance(each, RegionView) for each in named):
                raise TypeError(f"it must name regions of the view, not {named!r}")
            regions = [each._region for each in named if each.is_open]
            return [each for each in regions if each._pager is self._pager and not each._resident]

    def layout(self, weights: Sequence[WeightInfo]) -> list[WeightInfo]:
        with self._asking["layout"] as (layout, _held):
            order = list(islice(layout(list(weights)), len(weights) + 1))
            if len(order) != len(weights) or set(order) != set(weights):
                raise ValueError("a layout must name each of the weights exactly once")
            return order

    def evict(self, shortfall: Callable[[], int]) -> None:
        """Take the policy's victims until `shortfall` says that none is needed, or they run out."""
        if shortfall() <= 0:
            return
        kept: list[VBAR] = []
        with self._asking["victims"] as (method, held):
            nbytes, quick = shortfall(), self._shortcut
            self._pager._ranking.held = held  # `shortfall` may have asked the policy too
            victims = iter(quick(method.__self__, self._view) if quick else method(self._view, nbytes))
        named, most = 0, 16 + len(self._pager._ranking)
        while shortfall() > 0:
            kept += held
            with self._asking["victims"] as (_, held):
                try:
                    victim = next(victims)
                except StopIteration:
                    return
                named += 1
                if named > most and named > (most := self._most_victims()):
                    raise ValueError("it names victims without end, and they free nothing")
                take = self._check(victim)
            take()

    def _most_victims(self) -> int:
        """Enough to name everything several times over. More than that is a generator that never ends."""
        return 16 + sum(1 + 4 * (vbar._extent + len(vbar._regions)) for vbar in self._pager.vbars)

    def _check(self, victim: object) -> Callable[[], object]:
        """Return the action that evicts `victim`, if it may be evicted."""
        if not isinstance(victim, RegionView | Page | Watermark) or not isinstance(victim.model, ModelView):
            raise TypeError(f"a victim is a region of the view, a Page or a Watermark, not {victim!r}")
        vbar = victim.model._vbar
        if vbar._pager is not self._pager or vbar._closed:
            raise ValueError(f"{victim!r} is not on {self._pager.device}")
        if isinstance(victim, Watermark):
            page = operator.index(victim.nbytes) // vbar.page_size
            if not vbar._limit <= page <= vbar._watermark:
                raise ValueError(f"{victim!r} is not between the model's limit and its watermark")
            return lambda: vbar._lower_watermark(page)
        if isinstance(victim, Page):
            page = operator.index(victim.index)
            if not vbar._limit <= page < len(vbar._addresses.mapped) or vbar._is_pinned(page):
                raise ValueError(f"{victim!r} is pinned, below the model's limit or past its end")
            return lambda: vbar._unmap(page)
        if not victim.is_open:
            raise ValueError(f"{victim!r} has been cut into slices")
        region = victim._region
        if region._pins or region._pages.stop <= vbar._limit:
            raise ValueError(f"{victim!r} is pinned, or below the model's limit")
        return region._let_go
