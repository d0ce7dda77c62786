"""An offloaded model: its weights, their VBAR, and the calls in progress."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from aimdo.errors import DriverError
from aimdo.interrupts import Uninterrupted
from aimdo.models.plan import Plan
from aimdo.models.slices import Pins, cut
from aimdo.models.weight import Weight
from aimdo.policy import WeightInfo
from aimdo.referee import Referee
from aimdo.sizes import round_up
from aimdo.storage.shelves import Shelf
from aimdo.vbar import ALIGNMENT, VBAR

if TYPE_CHECKING:
    import torch

    from aimdo.models.streamer import Streamer

_FEWEST_PAGES = 16


class PagedModel:
    """All of it is guarded by the streamer's lock."""

    def __init__(self, streamer: Streamer, name: str) -> None:
        self.streamer = streamer
        self.pager = streamer.pager
        self.name = name
        self.plan = Plan()
        self.vbar: VBAR | None = None
        self.closed = False
        self.is_learning = True  # until the first call is over
        self.has_streamed = False
        self.callers: set[int] = set()
        self.shelf = Shelf(name, self.callers)
        # Weights whose address has been given out, until the last call ends: its pins, or a copy.
        self.held: dict[Weight, tuple[int, Pins | torch.Tensor]] = {}
        # Each weight, in order, with the function that frees its host copy. Tensors keep a weight alive.
        self._weights: weakref.WeakKeyDictionary[Weight, Callable[[], None]] = weakref.WeakKeyDictionary()
        self._layout: list[object] = []
        self._laid_out_for: tuple[Referee, bool] | None = None
        self._inner: weakref.WeakSet[PagedModel] = weakref.WeakSet()  # the models called within its steps
        self._lap: int | None = None  # the pager's step at the latest refusal outside a call
        streamer.models.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> PagedModel:
        """It starts empty: each parameter that is copied with it adds its own weight."""
        with self.streamer.lock:
            self.check_open()
            return PagedModel(self.streamer, self.name)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an offloaded model cannot be pickled. Save its state_dict(), or aimdo.restore() it.")

    def add(self, weight: Weight) -> Weight:
        store, copy = self.streamer.store, weight.copy
        self._weights[weight] = self.pager._guard.after_death(weight, lambda: store.ram.remove(copy))
        store.add(copy)
        return weight

    def lay_out(self, why: str = "its model got a new layout") -> VBAR:
        """Give every weight a region, in the policy's order. A new order means a new VBAR."""
        self.check_open()
        pager = self.pager
        weights = {WeightInfo(w.name, w.nbytes, w.first_use, w.reuse): w for w in self._weights}
        with pager._guard.changing():
            occasion = self._occasion()
            order = [weights[info] for info in pager._referee.layout(list(weights))]
        layout = [weight.identity for weight in order]
        if self.vbar is None or self.vbar._closed or layout != self._layout:
            with Uninterrupted():
                self.vbar, self._layout = self._move_to_new_vbar(order, why), layout
        self._laid_out_for = occasion
        return self.vbar

    def _move_to_new_vbar(self, order: list[Weight], why: str) -> VBAR:
        old = self.vbar if self.vbar and not self.vbar._closed else None
        try:
            vbar = self._new_vbar(order)
        except DriverError as error:  # a driver may reserve a page for the self-test, and yet not a model
            self.pager._do_without_virtual_memory(str(error.__cause__ or error))
            vbar = self._new_vbar(order)
        vbar._model = weakref.ref(self)
        if old:
            vbar._succeed(old)
        self._give_up_vbar(why)
        vbar._least_budget = max((weight.nbytes for weight in order), default=0)
        for weight in order:
            weight.settle_in(weight, vbar.alloc(self._footprint(weight), weight.name))
            if weight.slices:
                cut(weight, weight.slices[0].stop)
        if old:
            vbar._inherit_reasons(old)
        return vbar

    def _new_vbar(self, weights: list[Weight]) -> VBAR:
        size = sum(round_up(self._footprint(weight), ALIGNMENT) for weight in weights) or ALIGNMENT
        return self.pager.vbar(size, self.name, self._page_size(size))

    def _footprint(self, weight: Weight) -> int:
        """A driver rounds an ordinary allocation up, unless it is small."""
        granularity = self.pager._backend.granularity
        is_exact = self.pager._has_virtual_memory or 2 * weight.nbytes <= granularity
        return weight.nbytes if is_exact else round_up(weight.nbytes, granularity)

    def _current_vbar(self) -> VBAR:
        if self.vbar is None or self.vbar._closed or self._laid_out_for != self._occasion():
            return self.lay_out()
        return self.vbar

    def place(self, weight: Weight) -> int:
        """See that a weight has its regions, and return the address of the first."""
        if weight.places[-1].region is None:
            self._layout = []
            self.lay_out()
        region = weight.places[0].region
        assert region is not None
        return region.address

    def hand_over(self, old: Weight, new: Weight) -> None:
        """`new` takes the place of `old`. If it is the same size, it gets the region too."""
        self.plan = Plan()  # these would keep `old` alive
        old.traced.clear()
        new.is_packed = old.is_packed
        new.first_use, new.reuse = old.first_use, old.reuse
        if old.region and not old.region._pins and new.nbytes == old.nbytes:
            self.streamer.forget(old)
            new.settle_in(new, old.region)
            old.region = None
            if self._layout:  # a new layout that has failed leaves it empty
                self._layout[self._layout.index(old.identity)] = new.identity
        if listener := self.pager._listener:
            listener.replaced(old, new)

    def release(self) -> None:
        """Give back the device memory, and the RAM that files can replace. The next call takes them again."""
        with self.streamer.lock:
            if not self.closed:
                if listener := self.pager._listener:
                    listener.commanded(self, "release")
                self._layout = []
                vbar = self.lay_out("its model was released")
                self.streamer.store.release(self.shelf)
                with self.pager._guard.changing():
                    self.pager._rank(vbar, top=False)
                    self.pager._staging.drop()
                    self.pager._ledger.measure()
                    self.pager._ledger.trim()

    def _occasion(self) -> tuple[Referee, bool]:
        """When this changes, the policy is asked for a layout again."""
        return self.pager._referee, self.has_streamed and not self.is_learning

    def _page_size(self, nbytes: int) -> int:
        """A small model gets smaller pages, so that it can be partly resident."""
        page_size, granularity = self.pager._settings.page_size, self.pager._backend.granularity
        while page_size * _FEWEST_PAGES > nbytes and page_size % (2 * granularity) == 0:
            page_size //= 2
        return page_size

    def _give_up_vbar(self, why: str) -> None:
        vbar, self.vbar = self.vbar, None
        for weight in self._weights:
            weight.region, weight.streamed = None, False
            for place in weight.slices:
                place.region = None
        if vbar:
            with self.pager._guard.changing():
                self.pager._guard.now_or_later(lambda: vbar._shut(why))

    def begin(self, thread: int) -> None:
        """A call starts. Whatever happens, `end` must follow."""
        with self.streamer.lock:
            self.check_not_captured()
            if listener := self.pager._listener:
                listener.began(self, thread)
            vbar = self._current_vbar()
            outer = self.streamer.outermost.setdefault(thread, self)
            if outer is self:
                self.streamer.ring.next_step()
                self.pager._begin_step(vbar, thread)
            else:
                self._join(outer, vbar)
            self.callers.add(thread)
            self.streamer.store.begin_call(self.shelf)
            self.plan.begin()
            self._lap = None
            if listener:
                listener.resumed()

    def _join(self, outer: PagedModel, vbar: VBAR) -> None:
        """Within the step of `outer`, rise above idle models only. Rising above all would mean taking turns."""
        outer._inner.add(self)
        family, vbars = [model.vbar for model in (outer, *outer._inner)], self.pager.vbars
        if any(higher not in family for higher in vbars[: vbars.index(vbar)]):
            vbar._prioritize()
        with self.pager._guard.changing():
            self.pager._regrow(vbar)

    def end(self, thread: int, *, completed: bool) -> None:
        with self.streamer.lock:
            was_running = thread in self.callers
            if self.streamer.outermost.get(thread) is self:
                self.pager._ledger.callers.discard(thread)
                del self.streamer.outermost[thread]
            self.callers.discard(thread)
            self.shelf.progress.stop()
            if completed:
                self._learn()
            while self.held and not self.callers:
                _, (_, holder) = self.held.popitem()
                if isinstance(holder, Pins):
                    holder.unpin()
            if was_running and (listener := self.pager._listener):
                listener.ended(self, thread, completed)

    def _learn(self) -> None:
        self.plan.complete()
        if self.is_learning:
            for index, use in reversed(list(enumerate(self.plan.order))):
                use.weight.first_use = index
            self.is_learning = False

    def runs_unannounced(self) -> bool:
        """A layer was refused outside any step, as in `vae.decode`. Return whether to ask again.

        That counts as a call. The pager sees when such a loop comes round, and each lap counts as a step.
        """
        ledger, before = self.pager._ledger, self.vbar
        if ledger.callers:
            return False
        if self._lap != ledger.step:
            if self._lap == ledger.step - 1:
                self._learn()
            elif self.is_learning:
                for weight in self._weights:
                    weight.reuse = 0
            self._lap = ledger.step
            self.plan.begin()
            self.streamer.ring.next_step()
            self.streamer.store.begin_call(self.shelf)
        vbar = self._current_vbar()
        if self.pager.vbars[0] is not vbar:
            vbar._prioritize()
            return True
        return vbar is not before

    def check_not_captured(self) -> None:
        if not self.pager._backend.can_wait():
            raise RuntimeError(
                f"{self.name} is offloaded, and cannot be captured in a CUDA graph: its weights may be "
                "evicted before a replay. Call it outside the capture."
            )

    def close(self) -> None:
        """Free the device memory and unlock the host copies, which the tensors keep."""
        with self.streamer.lock:
            if not self.closed and (listener := self.pager._listener):
                listener.commanded(self, "close")
            self.closed = True
            self._give_up_vbar("its model was closed")
            with self.pager._guard.changing():
                for free_host_copy in list(self._weights.values()):
                    self.pager._guard.now_or_later(free_host_copy)

    def check_open(self) -> None:
        if self.pager._closed:
            raise RuntimeError(
                f"the pager of {self.name} is closed. Call aimdo.offload() or aimdo.restore() on the model."
            )
        if self.closed:
            raise RuntimeError(
                f"this tensor is a view of a weight of {self.name}, from before aimdo.restore(). Take it from "
                "the model again."
            )
