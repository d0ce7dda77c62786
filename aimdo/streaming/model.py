"""An offloaded model: its weights, their page table, and the calls in progress."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.core.page_table import PageTable, RegionState
from aimdo.device import Device
from aimdo.pager import fault
from aimdo.streaming.arranger import Arranger
from aimdo.streaming.call_times import CallTimes
from aimdo.streaming.captures import Captures
from aimdo.streaming.compressor import Compressor
from aimdo.streaming.events import listener_of
from aimdo.streaming.holdings import Holdings
from aimdo.streaming.plan import Plan
from aimdo.streaming.routing import Routing
from aimdo.streaming.slices import cut, is_new_slice
from aimdo.streaming.source import Source
from aimdo.streaming.streamer import Streamer
from aimdo.streaming.weight import Pins, Use, Weight

T = TypeVar("T")
W = TypeVar("W", bound=Weight)


class Models:
    """The offloaded models of one device, and the streamer that they share. They are closed with the device."""

    def __init__(self, device: Device, source: Source) -> None:
        self.streamer = Streamer(device, source)
        self.all: weakref.WeakSet[PagedModel] = weakref.WeakSet()
        self.outermost: dict[int, PagedModel] = {}  # by thread, the model whose step it is
        device.close_first, device.prefetch = self, self.streamer.prefetch

    def end_other_threads_calls(self) -> None:
        """End the calls of the threads that a forked child does not have."""
        for model in list(self.all):
            for thread in model.callers - {threading.get_ident()}:
                model.end(thread, completed=False)

    def close(self) -> None:
        with self.streamer.lock:
            if not self.streamer.closed:
                for model in list(self.all):
                    model.close()
                self.streamer.close()


class PagedModel:
    """All of it is guarded by the streamer's lock."""

    def __init__(self, models: Models, name: str) -> None:
        self.name, self.streamer, self.device = name, models.streamer, models.streamer.device
        self.closed = False
        self.is_learning = True  # until the first call is over
        self.callers: set[int] = set()
        self.cache = self.streamer.source.new_cache(name, self.callers)
        # Weights whose address has been given out, until the last call ends: that address, and what keeps it.
        self.held: dict[Weight, tuple[int, object]] = {}
        self._models, self._plan = models, Plan()
        self.note_use = self._plan.seen.append
        self.routing, self.captures = Routing(self.streamer), Captures()
        self._holdings = Holdings(self, self.streamer, self.cache)
        self.arranger = Arranger(self, self.device, self._holdings, self.captures)
        self.compressor = Compressor(self, self.streamer, self._holdings)
        # Each weight, in order, with weak references to its tokens. See `add`.
        self._weights: weakref.WeakKeyDictionary[Weight, list[object]] = weakref.WeakKeyDictionary()
        self._inner: weakref.WeakSet[PagedModel] = weakref.WeakSet()  # the models called within its steps
        self._nested_ranks = -1, math.inf  # at that count of moves, these were all the tables from that rank up
        self._lap: int | None = None  # the device's step at the latest refusal outside a call
        self._times = CallTimes(self.device.prices)
        models.all.add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> PagedModel:
        """Return an empty model. Each parameter that is copied with it adds its own weight."""
        with self.streamer.lock:
            self.check_open()
            return PagedModel(self._models, self.name)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an offloaded model cannot be pickled. Save its state_dict(), or aimdo.restore() it.")

    # Uses

    def pin(self, use: Use, as_layer: bool = False) -> RegionState | Pins | None:
        """Fault a weight. If it is granted, return its pins, and the current stream will find its bytes there.

        `as_layer` says that the model is running, and its weight is not just being looked at.
        """
        weight, device = use.weight, self.device
        stream = device.backend.current_stream()
        if stream and not self.callers:
            self._check_not_captured()
        if weight.encoding.is_doubted:
            self.check_encoding(weight)
        if device.listener and (listener := listener_of(device)):
            listener.used(use, as_layer)
        self.note_use(use)
        region = weight.region
        if region and (signature := fault(device, region)):  # as in `pin_places`, but this is the hot path
            if signature != weight.signature or stream != weight.stream or weight.edits() != weight.version:
                self.streamer.fill(weight, weight, signature, stream)
            if device.policy.prefetches:
                self.streamer.prefetch_after(use)
            return region
        pins = None if region else self.pin_places(use, stream)
        if pins is None and as_layer and not self.callers and self._begin_unannounced():
            pins = self.pin_places(use, stream)
        weight.streamed = pins is None
        self.arranger.has_streamed |= weight.streamed
        if device.policy.prefetches:
            self.streamer.prefetch_after(use, is_refused=pins is None)
        return pins

    def pin_for_graph(self, use: Use) -> RegionState | Pins | None:
        """Do as `pin`, but leave the use out of the plan. A replay's other order would look like a router's."""
        pins = self.pin(use)
        if self._plan.seen:  # a collection may have started a new plan
            self._plan.seen.pop()
        return pins

    def pin_places(self, use: Use, stream: int) -> Pins | None:
        self.check_encoding(use.weight)
        self.arranger.place(use.weight)
        return self.streamer.pin_places(use, stream)

    def stream(self, uses: Sequence[Use], work: Callable[[list[int]], T]) -> T:
        """Call `work` with the addresses of refused `uses`, the last of which is this model's."""
        return self.streamer.stream(uses, work, self._plan)

    def cut_if_sliced(self, use: Use) -> None:
        if is_new_slice(use):
            with self.streamer.lock:
                self.arranger.place(use.weight)
                if use.weight.region and not use.weight.region.pins:
                    cut(use.weight, use.stop - use.start)

    def note_table(self, weight: Weight) -> None:
        """Note that only embedding layers have a weight."""
        if not weight.is_looked_up:
            weight.is_looked_up = True
            self._holdings.exempt(weight)

    def can_lock(self, weights: Iterable[Weight]) -> bool:
        """Return whether these can be expected to be in page-locked RAM together."""
        return self.streamer.source.can_lock([weight.stored_copy() for weight in weights])

    # Weights

    @property
    def weights(self) -> list[Weight]:
        return list(self._weights)

    def prepare_to_adopt(self) -> None:
        """Before its first weight, free any dropped models that have run."""
        self.check_open()
        if not self._weights:
            if self.device.faults and len(self.device.ranking):
                self.device.garbage.collect_if_affordable()
            self.device.garbage.run_deferred()

    def add(self, weight: W, tokens: Iterable[object] = ()) -> W:
        """Add a weight. Once one of its `tokens` has been collected, the plan no longer keeps it alive."""
        model = weakref.ref(self)

        def forget_plan(token: object) -> None:
            if alive := model():
                alive.forget_plan()

        self._weights[weight] = [weakref.ref(token, forget_plan) for token in tokens]
        self._holdings.add(weight)
        return weight

    def forget_plan(self) -> None:
        """Start a new plan, because the old one keeps the weights in it alive."""
        self.arranger.uses_since_tidying += len(self._plan.seen) + 1
        self._plan = Plan()
        self.note_use = self._plan.seen.append

    def hand_over(self, old: Weight, new: Weight) -> None:
        """Put `new` in the place of `old`. If it is the same size, it gets the region too."""
        self.forget_plan()
        self.captures.outdate(f"{old.name!r} has been replaced", old)
        new.first_use, new.reuse = old.first_use, old.reuse
        if old.is_looked_up:
            self.note_table(new)
        layout, is_alike = self._holdings.layout, new.encoding.region_bytes == old.encoding.region_bytes
        if layout and old.region and not old.region.pins and is_alike:
            self.invalidate(old)
            with self.device.lock.changing():
                layout.hand_over(old, new)
                self.streamer.ring.hand_over(old.identity, new.identity)
        if listener := listener_of(self.device):
            listener.replaced(old, new)

    def invalidate(self, weight: Weight, *, is_edit: bool = True) -> None:
        """Wait for whatever reads a weight, and stop trusting its copies on the device."""
        weight.encoding.doubt()
        self.compressor.doubt(weight)
        self.streamer.invalidate(weight, is_edit=is_edit and not self.closed)

    def check_encoding(self, weight: Weight) -> None:
        """Give up the stored form of a weight if it has been edited."""
        if not weight.encoding.is_doubted or weight.encoding.still_holds(weight):
            return
        self.check_open()
        if self.compressor.keeps(weight):
            return
        kind = "compressed" if weight.encoding.is_compressed else "quantized"
        self.captures.outdate(f"the {kind} weight {weight.name!r} has been edited", weight)
        self.forget_plan()
        self.invalidate(weight, is_edit=False)
        with Uninterrupted():
            self.compressor.forget(weight)
            self._holdings.make_plain(weight)
        if listener := listener_of(self.device):
            listener.compressed(self) if kind == "compressed" else listener.resized(weight)

    # Calls

    @property
    def table(self) -> PageTable | None:
        return self.arranger.table

    def current_table(self) -> PageTable:
        return self.arranger.current_table(len(self._plan.seen))

    def begin(self, thread: int, *, is_replay: bool = False, keeps_layout: bool = False) -> None:
        """Start a call, which may be the replay of a graph. Whatever happens, `end` must follow."""
        with self.streamer.lock:
            self._check_not_captured()
            self._times.begin()
            if listener := listener_of(self.device):
                listener.began(self, thread)
            self.device.garbage.run_deferred()
            moves = self.device.ranking.moves
            if not (keeps_layout or self.callers):
                self.arranger.join_if_all_fits()
            table = (keeps_layout and self.table) or self.current_table()
            if not self.callers:
                self.compressor.before_call(may_change=not is_replay)
                table = self.table or table
            outer = self._models.outermost.setdefault(thread, self)
            if outer is self:
                self.streamer.ring.next_step()
                self.device.begin_step(table, thread)
            else:
                outer.include(self, table, moves)
            self.callers.add(thread)
            self.streamer.source.begin_call(self.cache)
            self._begin_plan()
            self._lap = None
            if listener:
                listener.resumed()

    def include(self, inner: PagedModel, table: PageTable, moves: int) -> None:
        """Make the call of another model a part of this one's step. `moves` was counted before it was laid out.

        The other rises above idle models only. If it rose above all, the two would evict each other.
        """
        self._inner.add(inner)
        ranking, (known_at, known_from) = self.device.ranking, self._nested_ranks
        with self.device.lock.changing():
            idle = ranking.top(
                below=known_from if known_at == moves else math.inf,
                skip=lambda other: other.owner() is self or other.owner() in self._inner,
            )
            table.check_open()
            highest = ranking.rank(idle) if idle else -math.inf
            if highest > ranking.rank(table):
                self.device.prioritize(table)
            self._nested_ranks = ranking.moves, highest + 1
            self.device.regrow(table)

    def end(self, thread: int, *, completed: bool) -> None:
        with self.streamer.lock:
            was_running = thread in self.callers
            if completed:
                self._learn()
                self.hear()
                if self.compressor.is_active and self.callers == {thread} and not self.closed:
                    self.compressor.after_call()
            if self._models.outermost.get(thread) is self:
                self.device.budget.end_call(thread)
                del self._models.outermost[thread]
            self.callers.discard(thread)
            self.streamer.source.end_call(self.cache)
            while self.held and not self.callers:
                self.let_go(next(reversed(self.held)))
            if was_running and (listener := listener_of(self.device)):
                listener.ended(self, thread, completed)
            elif was_running and completed:
                self._times.end(len(self._plan.seen))

    def is_in_step(self, thread: int) -> bool:
        """Return whether a thread is in the call of any model."""
        return thread in self._models.outermost

    def unrecorded_seconds(self) -> float | None:
        """Return the host's time for the latest call without a recording, if calls like it have been timed."""
        return self._times.expected_seconds(len(self._plan.seen))

    def let_go(self, weight: Weight) -> None:
        """Stop holding a weight at one address."""
        if weight.kept_pins:
            weight.kept_pins.unpin()
        weight.kept_pins = None
        self.held.pop(weight, None)

    def hear(self) -> None:
        """Tell the policy what kernels have picked, if that is due. It waits for a new layout that is due."""
        if self.routing.is_in_use and not (self.closed or (self.callers and self.arranger.is_due())):
            self.routing.hear_if_due(self)

    def _begin_plan(self) -> None:
        self.arranger.uses_since_tidying += len(self._plan.seen)
        self._plan.begin()

    def _learn(self) -> None:
        self._plan.complete()
        if not self.arranger.is_routed and self._plan.is_routed:
            self.arranger.note_routing()
        self.arranger.note_evictions()
        if self.is_learning:
            for index, use in reversed(list(enumerate(self._plan.order))):
                use.weight.first_use = index
            self.is_learning = False

    def _begin_unannounced(self) -> bool:
        """Treat a layer that was refused outside any step, as in `vae.decode`, as the start of a call.

        The pager sees when such a loop comes round, and each lap counts as a step. Return whether to fault again.
        """
        budget, before = self.device.budget, self.table
        if budget.callers:
            return False
        if self._lap != budget.step:
            if self._lap == budget.step - 1:
                self._learn()
            elif self.is_learning:
                for weight in self._weights:
                    weight.reuse = 0
            self._lap = budget.step
            self._begin_plan()
            self.streamer.ring.next_step()
            self.streamer.source.begin_call(self.cache)
        table = self.current_table()
        return self.device.bring_to_top(table) or table is not before

    def _check_not_captured(self) -> None:
        if not self.device.backend.can_wait():
            raise RuntimeError(
                f"{self.name} is offloaded, and cannot be captured except by `torch.cuda.CUDAGraph`: "
                "aimdo has to bring its weights back before each replay. Call it outside this capture."
            )

    # Giving memory back

    def release(self) -> None:
        """Give back the device memory, and the RAM that files can replace. The next call takes them again."""
        with self.streamer.lock:
            if not self.closed:
                if listener := listener_of(self.device):
                    listener.dismissed(self, "release")
                with Uninterrupted():
                    self.compressor.start_afresh()
                    table = self.arranger.empty("its model was released")
                self.streamer.source.release(self.cache)
                self.device.demote_and_trim(table)

    def close(self) -> None:
        """Free the device memory and unlock the host copies, which the weights keep."""
        with self.streamer.lock:
            if not self.closed and (listener := listener_of(self.device)):
                listener.dismissed(self, "close")
            self.closed, self.compressor.is_active = True, False
            self.captures.close("that has been restored or closed")
            self.arranger.give_up_table("its model was closed")
            self.routing.close()
            self._holdings.close()

    def check_open(self) -> None:
        if self.device.closed:
            raise RuntimeError(
                f"the pager of {self.name} is closed. Call aimdo.offload() or aimdo.restore() on the model."
            )
        if self.closed:
            raise RuntimeError(
                f"this tensor is a view of a weight of {self.name}, from before aimdo.restore(). Take it from "
                "the model again."
            )
