"""Put weights on the device for one operation: in their regions if they are granted, else in the ring."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, TypeVar

from aimdo.region import Region
from aimdo.streaming.plan import Use
from aimdo.streaming.ring import Ring
from aimdo.streaming.slices import Pins, slices_under
from aimdo.streaming.weight import Place, Weight
from aimdo.util.interrupts import Uninterrupted

if TYPE_CHECKING:
    import torch

    from aimdo.pager import Pager
    from aimdo.storage.store import Store
    from aimdo.streaming.model import PagedModel

T = TypeVar("T")


class Streamer:
    """One for each pager, shared by its models.

    The lock is held while an operation is queued, so that only one operation's weights are pinned at a
    time. It is taken before the pager's lock. torch's allocations never take it.
    """

    def __init__(self, pager: Pager, store: Store) -> None:
        self.pager = pager
        self.lock = threading.RLock()
        self.models: weakref.WeakSet[PagedModel] = weakref.WeakSet()
        self.outermost: dict[int, PagedModel] = {}  # by thread, the model whose step it is
        self.keyed: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()  # for compiled code
        self.store = store
        self.ring = Ring(pager, self.store)
        self._backend = pager._backend
        try:
            self._filled = self._backend.create_event()  # the latest upload into a region
        except BaseException:
            self._backend.destroy_stream(self.ring.stream)
            raise
        self._closed = False

    @classmethod
    def of(cls, pager: Pager, make_store: Callable[[Pager], Store]) -> Streamer:
        with pager._guard.changing():
            pager._streamer = pager._streamer or cls(pager, make_store(pager))
            return pager._streamer

    def pin(self, use: Use, as_layer: bool = False) -> Region | Pins | None:
        """Fault a weight. If it is granted, the current stream will find its bytes in the region returned.

        `as_layer` says that the model is running, and its weight is not just being looked at.
        """
        weight = use.weight
        model, stream = weight.model, self._backend.current_stream()
        if stream and not model.callers:
            model.check_not_captured()
        pager = self.pager
        if pager._listener:
            pager._listener.used(use, as_layer)
        model.plan.seen.append(use)
        region = weight.region
        if region and (signature := region.fault()):  # as in `_pin_places`, but this is the hot path
            if signature != weight.signature or stream != weight.stream or weight.host._version != weight.version:
                self._fill(weight, weight, region.address + weight.skew, signature, stream)
            if pager._referee.prefetches:
                self._prefetch(use)
            return region
        pins = None if region else self._pin_places(use, stream)
        if pins is None and as_layer and not model.callers and model.runs_unannounced():
            pins = self._pin_places(use, stream)
        weight.streamed = pins is None
        model.has_streamed |= weight.streamed
        if pager._referee.prefetches:
            self._prefetch(use)
        return pins

    def _pin_places(self, use: Use, stream: int) -> Pins | None:
        weight = use.weight
        pins, signatures = Pins(0, []), {}
        weight.model.place(weight)
        for place in reversed(slices_under(use) if weight.slices else [weight]):  # the last is refused first
            assert place.region is not None
            if not (signature := place.region.fault()):
                pins.unpin()
                return None
            pins.regions.append(place.region)
            signatures[place] = signature
        pins.address = weight.model.place(weight)  # without virtual memory, it has one only now
        for place, signature in signatures.items():
            if signature != place.signature or stream != place.stream or weight.host._version != place.version:
                self._fill(weight, place, pins.address + weight.skew + place.start, signature, stream)
        return pins

    def _fill(self, weight: Weight, place: Place, address: int, signature: int, stream: int) -> None:
        self._upload(weight, place, address, signature)
        self._backend.wait(stream, self._filled)
        place.stream = stream
        if listener := self.pager._listener:
            listener.resumed()

    def _upload(self, weight: Weight, place: Place, address: int, signature: int) -> None:
        backend, version = self._backend, weight.host._version
        if signature != place.signature or version != place.version:
            if signature == place.signature:
                backend.synchronize()  # queued kernels may still read the old values
            place.signature, nbytes = None, place.stop - place.start
            self.store.upload(weight.host_copy(), place.start, nbytes, address, self.ring.stream, False)
            backend.record(self._filled, self.ring.stream)
            place.stream, weight.streamed = None, False
            place.signature, place.version = signature, version
            if listener := self.pager._listener:
                listener.copied(Use(weight, place.start, place.stop), streamed=False)

    def _prefetch(self, use: Use) -> None:
        """Before the work on `use` is queued, so that what the policy expects next is copied beside it."""
        places = slices_under(use) if use.weight.slices else [use.weight]
        if places and places[-1].region:
            for region in self.pager._regions_to_prefetch(places[-1].region):
                weight = region._weight()
                if weight and (signature := self.pager._prefetch(region)):
                    place = next(place for place in weight.places if place.region is region)
                    self._upload(weight, place, weight.model.place(weight) + weight.skew + place.start, signature)
        if listener := self.pager._listener:
            listener.resumed()

    def stream(self, uses: Sequence[Use], work: Callable[[list[int]], T]) -> T:
        """Call `work` with the addresses of refused `uses`. After an exception, call `recover`."""
        if self.ring.is_busy:  # an operation within an operation
            copies = [self.private_copy(use) for use in uses]
            return work([copy.data_ptr() for copy in copies])
        stream = self._backend.current_stream()
        addresses, listener = self.ring.claim(uses, stream), self.pager._listener
        if listener:
            listener.resumed()
        result = work(addresses)
        if listener:
            listener.paused()
        self.ring.finish(stream, uses[-1])
        if listener:
            listener.resumed()
        return result

    def private_copy(self, use: Use) -> torch.Tensor:
        """The bytes of `use` in memory of torch's own."""
        import torch

        nbytes, lead = use.stop - use.start, use.lead
        copy = torch.empty(lead + nbytes, dtype=torch.uint8, device=self.pager.device)[lead:]
        stream = self._backend.current_stream()
        self.store.upload(use.weight.host_copy(), use.start, nbytes, copy.data_ptr(), stream, True)
        if listener := self.pager._listener:
            listener.copied(use, streamed=True)
            listener.resumed()
        return copy

    def run(
        self,
        uses: Sequence[Use],
        work: Callable[[list[int]], T],
        written: Collection[Weight] = (),
        as_layer: bool = False,
    ) -> T:
        """Call `work` with the device address of each use, and copy the `written` weights back to the host.

        No weight may be in `uses` twice. `work` may add to `written`, after a `before_edit`.
        """
        has_begun = False

        def work_and_write_back(streamed: list[int]) -> T:
            nonlocal has_begun
            has_begun = True
            addresses = [
                pins.address + use.weight.skew + use.start if pins else streamed.pop(0)
                for use, pins in zip(uses, granted, strict=True)
            ]
            for weight in written:
                self.before_edit(weight)
            result = work(addresses)
            for (weight, start, stop), address in zip(uses, addresses, strict=True) if written else ():
                if weight in written:
                    self.store.download(weight.host_copy(), start, stop - start, address)
            return result

        with self.lock:
            try:
                granted = [self.pin(use, as_layer) for use in uses]
                if all(granted):
                    result = work_and_write_back([])
                else:
                    import torch

                    refused = [use for use, pins in zip(uses, granted, strict=True) if not pins]
                    try:
                        result = self.stream(refused, work_and_write_back)
                    except torch.OutOfMemoryError:
                        if has_begun or not any(granted):
                            raise
                        # The pinned pages left no room for the ring. Packed in it, all the weights may still fit.
                        self.recover(uses)
                        granted = [None] * len(uses)
                        return self.stream(uses, work_and_write_back)
                for pins in granted:
                    if pins:
                        pins.unpin()
                return result
            except BaseException:
                self.recover(uses)
                for weight in written:  # a kernel that writes it may be queued, and must not overtake its upload
                    self.forget(weight, is_edit=False)
                raise

    def recover(self, uses: Sequence[Use]) -> None:
        """Clean up after an exception, wherever it struck.

        Ctrl-C can come between a fault and the line that would remember it. So do not try to remember: with
        the lock held, any pin on these weights is the failed operation's, or is on record in `held`.
        """
        for weight, _, _ in uses:
            _, holder = weight.model.held.get(weight, (0, None))
            kept = holder.regions if isinstance(holder, Pins) else []
            for place in weight.places:
                while place.region and place.region._pins > (place.region in kept):
                    place.region.unpin()
        if self.ring.is_busy:
            self.ring.abandon()

    def forget(self, weight: Weight, *, is_edit: bool = True) -> None:
        """Wait for whatever reads a weight, and stop trusting its copies on the device."""
        with self.lock:
            if not self._closed:
                if self.pager._listener and is_edit and not weight.model.closed:
                    self.pager._listener.edited(weight)
                self._backend.synchronize()
                self.ring.forget_copies()
            for place in weight.places:
                place.signature = None

    def before_edit(self, weight: Weight) -> None:
        import torch

        self.forget(weight)
        if not weight.copy.loan:  # which takes the edit itself, so that the borrower sees it
            self.store.own(weight.copy)
        torch.autograd.graph.increment_version(weight.host)  # another model may share these bytes

    def hold(self, weight: Weight) -> int:
        """Keep a weight at one address until its model's call ends, and return that address."""
        model, use = weight.model, Use(weight, 0, weight.copy.nbytes)
        with self.lock:
            if weight not in model.held:
                try:
                    if region := self.pin(use):
                        pins = region if isinstance(region, Pins) else Pins(region.address, [region])
                        model.held[weight] = pins.address + weight.skew, pins
                    else:
                        copy = self.private_copy(use)
                        model.held[weight] = copy.data_ptr(), copy
                except BaseException:
                    self.recover([use])
                    raise
            return model.held[weight][0]

    def end_other_threads_calls(self) -> None:
        """In a forked child, where those threads are gone."""
        for model in list(self.models):
            for thread in model.callers - {threading.get_ident()}:
                model.end(thread, completed=False)

    def settle(self) -> None:
        """The pager's settings have changed."""
        with self.lock:
            self.store.settle()

    def close(self) -> None:
        with self.lock:
            if not self._closed:
                for model in list(self.models):
                    model.close()
                self.store.close()
                with Uninterrupted():
                    self.ring.close()
                    self._backend.destroy_event(self._filled)
                    self._closed = True
