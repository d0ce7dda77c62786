"""Every call to a policy goes through here, and every answer is checked before the pager acts on it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import TYPE_CHECKING, Any

from aimdo.errors import PolicyError
from aimdo.policy import ModelView, Page, Policy, RegionView, View, Watermark, WeightInfo

if TYPE_CHECKING:
    from aimdo.pager import Pager
    from aimdo.vbar import VBAR, Region


class Referee:
    def __init__(self, pager: Pager, policy: Policy) -> None:
        self.policy = policy
        self.observes = getattr(self._method("on_use"), "__func__", None) is not Policy.on_use
        self._pager = pager
        self._view = View(pager)

    def _method(self, name: str) -> Any:
        """An object that is no `Policy` gets the defaults too."""
        return getattr(self.policy, name, None) or MethodType(getattr(Policy, name), self.policy)

    @contextmanager
    def _asking(self, method: str) -> Iterator[Any]:
        try:
            yield self._method(method)
        except Exception as error:
            raise PolicyError(f"policy {type(self.policy).__name__}.{method} failed: {error!r}") from error

    def on_use(self, region: Region) -> None:
        with self._asking("on_use") as on_use:
            on_use(self._view, region._view)

    def admit(self, region: Region) -> bool:
        with self._asking("admit") as admit:
            return bool(admit(self._view, region._view))

    def room_wanted(self, region: Region) -> int:
        with self._asking("room_wanted") as room_wanted:
            return operator.index(room_wanted(self._view, region._view))

    def regrow(self, vbar: VBAR) -> int:
        with self._asking("regrow") as regrow:
            return operator.index(regrow(self._view, vbar._view))

    def layout(self, weights: Sequence[WeightInfo]) -> list[WeightInfo]:
        with self._asking("layout") as layout:
            order = [weight for weight, _ in zip(layout(list(weights)), [*weights, None], strict=False)]
            if len(order) != len(weights) or set(order) != set(weights):
                raise ValueError("a layout must name each of the weights exactly once")
            return order

    def evict(self, shortfall: Callable[[], int]) -> None:
        """Take the policy's victims until `shortfall` says that none is needed, or they run out."""
        if shortfall() <= 0:
            return
        # Enough to name everything several times over. More than that is a generator that never ends.
        most = 16 + 4 * sum(vbar._extent + len(vbar._regions) for vbar in self._pager.vbars)
        most += len(self._pager.vbars)
        with self._asking("victims") as method:
            victims = iter(method(self._view, shortfall()))
        while shortfall() > 0:
            with self._asking("victims"):
                try:
                    victim = next(victims)
                except StopIteration:
                    return
                most -= 1
                if most < 0:
                    raise ValueError("it names victims without end, and they free nothing")
                take = self._check(victim)
            take()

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
        region = victim._region
        if region._pins or region._pages.stop <= vbar._limit:
            raise ValueError(f"{victim!r} is pinned, or below the model's limit")
        return region._let_go
