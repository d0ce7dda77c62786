"""An offloaded model: its weights, their VBAR, and the calls in progress."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from aimdo.backends.dynamo import never_compiled, passed_through
from aimdo.backends.tensors import outside_inference_mode
from aimdo.models.autocast import without_cast_cache
from aimdo.models.plan import Plan
from aimdo.models.slices import Pins, cut
from aimdo.models.weight import Weight, joint_span, on_host, outline, skew_of
from aimdo.policy import WeightInfo
from aimdo.referee import Referee
from aimdo.sizes import round_up
from aimdo.storage.copies import HostCopy
from aimdo.storage.shelves import Shelf
from aimdo.storage.stored import Stored
from aimdo.vbar import ALIGNMENT, VBAR

if TYPE_CHECKING:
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

    def adopt(self, name: str, tensors: Sequence[torch.Tensor]) -> tuple[Weight, list[torch.Tensor]]:
        """Make one weight of overlapping `tensors`. Return it, and their outlines."""
        self.check_open()
        hosts = on_host(tensors)
        whole = joint_span(hosts)
        copy = HostCopy(self.shelf, len(whole), memory=hosts[0].untyped_storage(), address=whole.start)
        # `.to(device)` aligns a tensor that it moves, and leaves one that is already there as it is.
        in_place = str(tensors[0].device) == self.pager.device
        weight = Weight(self, name, copy, hosts[0], skew=skew_of(tensors) if in_place else 0)
        return self._add(weight), [outline(host) for host in hosts]

    def adopt_stored(self, name: str, stored: Stored) -> tuple[Weight, torch.Tensor]:
        self.check_open()
        with outside_inference_mode():
            counter = torch.empty(0, device="cpu")
            view = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
        return self._add(Weight(self, name, HostCopy(self.shelf, stored.nbytes, stored), counter)), view

    def _add(self, weight: Weight) -> Weight:
        store, copy = self.streamer.store, weight.copy
        self._weights[weight] = self.pager._guard.after_death(weight, lambda: store.ram.remove(copy))
        store.add(copy)
        return weight

    def lay_out(self) -> VBAR:
        """Give every weight a region, in the policy's order. A new order means a new VBAR."""
        self.check_open()
        pager = self.pager
        weights = {WeightInfo(w.name, w.nbytes, w.first_use, w.reuse): w for w in self._weights}
        with pager._guard.changing():
            occasion = self._occasion()
            order = [weights[info] for info in pager._referee.layout(list(weights))]
        layout = [weight.identity for weight in order]
        if self.vbar is None or self.vbar._closed or layout != self._layout:
            old = self.vbar if self.vbar and not self.vbar._closed else None
            size = sum(round_up(weight.nbytes, ALIGNMENT) for weight in order) or ALIGNMENT
            vbar = pager.vbar(size, self.name, self._page_size(size))
            if old:
                vbar._succeed(old)
            self._give_up_vbar()
            vbar._least_budget = max((weight.nbytes for weight in order), default=0)
            for weight in order:
                weight.region = vbar.alloc(weight.nbytes, weight.name)
                if weight.slices:
                    cut(weight, weight.slices[0].stop)
            self.vbar, self._layout = vbar, layout
        self._laid_out_for = occasion
        return self.vbar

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

    def replace(self, old: Weight, value: torch.Tensor | Stored) -> tuple[Weight, torch.Tensor]:
        """Adopt `value` in the place of `old`. If it is the same size, it gets the region too."""
        if isinstance(value, Stored):
            new, view = self.adopt_stored(old.name, value)
        else:
            new, (view,) = self.adopt(old.name, [value])
        self.plan = Plan()  # these would keep `old` alive
        old.traced.clear()
        new.is_packed = old.is_packed
        new.first_use, new.reuse = old.first_use, old.reuse
        if old.region and not old.region._pins and new.nbytes == old.nbytes:
            self.streamer.forget(old)
            new.region, old.region = old.region, None
            self._layout[self._layout.index(old.identity)] = new.identity
        return new, view

    def release(self) -> None:
        """Give back the device memory, and the RAM that files can replace. The next call takes them again."""
        with self.streamer.lock:
            if not self.closed:
                self._layout = []
                self.lay_out().deprioritize()
                self.streamer.store.release(self.shelf)
                with self.pager._guard.changing():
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

    def _give_up_vbar(self) -> None:
        vbar, self.vbar = self.vbar, None
        for weight in self._weights:
            weight.region, weight.streamed = None, False
            for place in weight.slices:
                place.region = None
        if vbar:
            vbar.close()

    @passed_through
    def call(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one step."""
        thread = threading.get_ident()
        if thread in self.callers:
            return forward(*args, **kwargs)
        try:
            self._begin(thread)
            result = without_cast_cache(forward, *args, **kwargs)
            self._end(thread, completed=True)
            return result
        except BaseException:  # not `finally`, which would be cut short by a Ctrl-C in `_end` itself
            self._end(thread, completed=False)
            raise

    @never_compiled
    def _begin(self, thread: int) -> None:
        with self.streamer.lock:
            self.check_not_captured()
            vbar = self._current_vbar()
            outer = self.streamer.outermost.setdefault(thread, self)
            if outer is self:
                self.streamer.ring.next_step()
                self.pager._begin_step(vbar)
            else:
                self._join(outer, vbar)
            self.callers.add(thread)
            self.streamer.store.begin_call(self.shelf)
            self.plan.begin()
            self._lap = None

    def _join(self, outer: PagedModel, vbar: VBAR) -> None:
        """Within the step of `outer`, rise above idle models only. Rising above all would mean taking turns."""
        outer._inner.add(self)
        family, vbars = [model.vbar for model in (outer, *outer._inner)], self.pager.vbars
        if any(higher not in family for higher in vbars[: vbars.index(vbar)]):
            vbar.prioritize()
        with self.pager._guard.changing():
            self.pager._regrow(vbar)

    @never_compiled
    def _end(self, thread: int, *, completed: bool) -> None:
        with self.streamer.lock:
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
        is_backward = torch._C._current_graph_task_id() >= 0  # which is the tail of the call before it
        if self._lap != ledger.step and not is_backward:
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
            vbar.prioritize()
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
            self.closed = True
            self._give_up_vbar()
            with self.pager._guard.changing():
                for free_host_copy in list(self._weights.values()):
                    free_host_copy()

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
