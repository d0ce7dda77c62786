"""An offloaded model: its weights, their VBAR, and the calls in progress."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from aimdo.policy import WeightInfo
from aimdo.policy.checked import Referee
from aimdo.storage.shelves import Shelf
from aimdo.streaming.holdings import Holdings
from aimdo.streaming.layout import Layout
from aimdo.streaming.plan import Plan
from aimdo.streaming.slices import Pins
from aimdo.streaming.weight import Weight
from aimdo.util.interrupts import Uninterrupted
from aimdo.vbar import VBAR

if TYPE_CHECKING:
    import torch

    from aimdo.streaming.streamer import Streamer


class PagedModel:
    """All of it is guarded by the streamer's lock."""

    def __init__(self, streamer: Streamer, name: str) -> None:
        self.streamer = streamer
        self.pager = streamer.pager
        self.name = name
        self.plan = Plan()
        self.layout: Layout | None = None
        self.closed = False
        self.is_learning = True  # until the first call is over
        self.has_streamed = False
        self.callers: set[int] = set()
        self.shelf = Shelf(name, self.callers)
        # Weights whose address has been given out, until the last call ends: its pins, or a copy.
        self.held: dict[Weight, tuple[int, Pins | torch.Tensor]] = {}
        self._holdings = Holdings(self)
        # Each weight, in order, with weak references to its outlines. Tensors keep a weight alive.
        self._weights: weakref.WeakKeyDictionary[Weight, list[object]] = weakref.WeakKeyDictionary()
        self._uses_since_tidying = math.inf
        self._is_makeshift = False  # the layout was made for a weight that had no region
        self._laid_out_for: tuple[Referee, bool] | None = None
        self._inner: weakref.WeakSet[PagedModel] = weakref.WeakSet()  # the models called within its steps
        self._family_from = -1, math.inf  # at that count of moves, these were all the VBARs from that rank up
        self._lap: int | None = None  # the pager's step at the latest refusal outside a call
        streamer.models.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> PagedModel:
        """It starts empty: each parameter that is copied with it adds its own weight."""
        with self.streamer.lock:
            self.check_open()
            return PagedModel(self.streamer, self.name)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an offloaded model cannot be pickled. Save its state_dict(), or aimdo.restore() it.")

    @property
    def vbar(self) -> VBAR | None:
        return self.layout.vbar if self.layout else None

    def prepare_to_adopt(self) -> None:
        self.check_open()
        if not self._weights:
            self.pager._leftovers.collect_for_new_model()

    def add(self, weight: Weight, outlines: Iterable[torch.Tensor] = ()) -> Weight:
        """Its tensors have views of `outlines`. When those are gone, nothing else may keep the weight alive."""
        model = weakref.ref(self)

        def forget_plan(storage: object) -> None:
            if alive := model():
                alive._forget_plan()

        self._weights[weight] = [weakref.ref(outline.untyped_storage(), forget_plan) for outline in outlines]
        self._holdings.add(weight)
        return weight

    def _forget_plan(self) -> None:
        """It keeps the weights in it alive."""
        self._uses_since_tidying += len(self.plan.seen) + 1
        self.plan = Plan()

    def lay_out(self, why: str = "its model got a new layout", *, anew: bool = False, roomy: bool = False) -> VBAR:
        """Give every weight a region, in the policy's order. A new order means a new VBAR."""
        self.check_open()
        pager, layout = self.pager, self.layout
        weights = {WeightInfo(w.name, w.nbytes, w.first_use, w.reuse): w for w in self._weights}
        with pager._guard.changing():
            occasion = self._occasion()
            order = [weights[info] for info in pager._referee.layout(list(weights))]
        if anew or layout is None or not layout.is_in(order):
            with Uninterrupted():
                layout = self.layout = self._move_to_new_vbar(order, why, roomy)
                self._is_makeshift = False
        self._laid_out_for = occasion
        return layout.vbar

    def _move_to_new_vbar(self, order: list[Weight], why: str, roomy: bool) -> Layout:
        old = self.vbar if self.vbar and not self.vbar._closed else None
        layout = Layout(self.pager, self.name, order, roomy=roomy)
        layout.vbar._model, layout.vbar._owner = weakref.ref(self), self._holdings
        if old:
            layout.vbar._succeed(old)
        self._give_up_vbar(why)
        for weight in order:
            layout.add(weight)
        if old:
            layout.vbar._inherit_reasons(old)
        return layout

    def _current_vbar(self) -> VBAR:
        """To tidy a layout takes time for each weight, so it waits until about as many uses have paid for it."""
        layout = self.layout
        if layout is None or layout.vbar._closed or self._laid_out_for != self._occasion():
            return self.lay_out()
        if not layout.is_tidy and 2 * (self._uses_since_tidying + len(self.plan.seen)) >= layout.count:
            self._uses_since_tidying = -len(self.plan.seen)
            return self.lay_out()
        return layout.vbar

    def place(self, weight: Weight) -> int:
        """See that a weight has its regions, and return the address of the first.

        The first to lack them gets the model a new layout. The second gets it one with room for more.
        """
        if weight.places[-1].region is None:
            if self.layout and self.layout.has_room_for(weight):
                with Uninterrupted():
                    self.layout.is_tidy = False
                    self.layout.add(weight)
            else:
                self.lay_out(anew=True, roomy=self._is_makeshift)
                self._is_makeshift = True
        region = weight.places[0].region
        assert region is not None
        return region.address

    def hand_over(self, old: Weight, new: Weight) -> None:
        """`new` takes the place of `old`. If it is the same size, it gets the region too."""
        self._forget_plan()
        old.traced.clear()
        new.is_packed = old.is_packed
        new.first_use, new.reuse = old.first_use, old.reuse
        if self.layout and old.region and not old.region._pins and new.nbytes == old.nbytes:
            self.streamer.forget(old)
            with self.pager._guard.changing():
                self.layout.hand_over(old, new)
                self.streamer.ring.hand_over(old.identity, new.identity)
        if listener := self.pager._listener:
            listener.replaced(old, new)

    def release(self) -> None:
        """Give back the device memory, and the RAM that files can replace. The next call takes them again."""
        with self.streamer.lock:
            if not self.closed:
                if listener := self.pager._listener:
                    listener.commanded(self, "release")
                vbar = self.lay_out("its model was released", anew=True)
                self.streamer.store.release(self.shelf)
                with self.pager._guard.changing():
                    self.pager._rank(vbar, top=False)
                    self.pager._staging.drop()
                    self.pager._ledger.measure()
                    self.pager._ledger.trim()

    def _occasion(self) -> tuple[Referee, bool]:
        """When this changes, the policy is asked for a layout again."""
        return self.pager._referee, self.has_streamed and not self.is_learning

    def _give_up_vbar(self, why: str) -> None:
        vbar, self.layout = self.vbar, None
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
            self.pager._leftovers.do_deferred()
            moves = self.pager._ranking.moves
            vbar = self._current_vbar()
            outer = self.streamer.outermost.setdefault(thread, self)
            if outer is self:
                self.streamer.ring.next_step()
                self.pager._begin_step(vbar, thread)
            else:
                self._join(outer, vbar, moves)
            self.callers.add(thread)
            self.streamer.store.begin_call(self.shelf)
            self._begin_plan()
            self._lap = None
            if listener:
                listener.resumed()

    def _begin_plan(self) -> None:
        self._uses_since_tidying += len(self.plan.seen)
        self.plan.begin()

    def _join(self, outer: PagedModel, vbar: VBAR, moves: int) -> None:
        """Within the step of `outer`, rise above idle models only. Rising above all would mean taking turns."""
        outer._inner.add(self)
        ranking, (known_at, known_from) = self.pager._ranking, outer._family_from
        with self.pager._lock:
            idle = ranking.top(
                below=known_from if known_at == moves else math.inf,
                skip=lambda other: other._model() is outer or other._model() in outer._inner,
            )
            highest = ranking.rank(idle._view) if idle else -math.inf
            if highest > ranking.rank(vbar._view):
                vbar._prioritize()
            outer._family_from = ranking.moves, highest + 1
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
            self._begin_plan()
            self.streamer.ring.next_step()
            self.streamer.store.begin_call(self.shelf)
        vbar = self._current_vbar()
        if not self.pager._is_on_top(vbar):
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
                self._holdings.close()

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
