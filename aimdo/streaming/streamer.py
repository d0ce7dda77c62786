"""Move the bytes of weights to the device: into their regions if those are granted, else through the ring."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.core.event_pool import EventPool
from aimdo.core.page_table import RegionState
from aimdo.device import Device
from aimdo.errors import DriverError
from aimdo.pager import fault_all, prefetch
from aimdo.streaming.events import listener_of
from aimdo.streaming.plan import Plan
from aimdo.streaming.ring import Ring
from aimdo.streaming.source import Source, upload
from aimdo.streaming.weight import Pins, Place, Use, Weight

T = TypeVar("T")


class Streamer:
    """One for each device. Its callers hold `lock`, so only one operation's weights are pinned at a time."""

    def __init__(self, device: Device, source: Source) -> None:
        self.device, self.source, self.lock = device, source, device.lock.operations
        self.ring = Ring(device, source)
        self.closed = False
        self._backend, self._verifies = device.backend, device.settings.verify
        self.events = EventPool(self._backend)  # for its models, which may be dropped without a close
        try:
            self._filled = self._backend.create_event()  # follows the latest upload into a region
        except BaseException:
            self._backend.destroy_stream(self.ring.stream)
            raise

    def address(self, use: Use, base: int) -> int:
        """Return the address at which an operation reads a use. Every address of a weight comes from here.

        `base` is that of the weight's pins, or comes from `Use.base_of_copy`.
        """
        if self._verifies:
            self._verify(use, base)
        return use.weight.encoding.decode(base, use.start, use.stop)

    def pin_places(self, use: Use, stream: int) -> Pins | None:
        """Fault the regions under a use. If they are granted, `stream` will find the weight's bytes there."""
        weight, places = use.weight, use.places()[::-1]  # the last is the first to be refused
        regions = [place.region for place in places if place.region]
        if (signatures := fault_all(self.device, regions)) is None:
            return None
        for place, signature in zip(places, signatures, strict=True):
            if signature != place.signature or stream != place.stream or weight.edits() != place.version:
                self.fill(weight, place, signature, stream)
        return Pins(weight.base(), regions)

    def fill(self, weight: Weight, place: Place, signature: int, stream: int) -> None:
        """Upload a granted place if its contents are not right, and have `stream` wait for them."""
        assert place.region is not None
        self._upload(weight, place, signature)
        with self.device.mutex:
            self.device.users.add(place.region, stream)
            self.await_uploads(stream)
            self.device.users.remove(place.region, self.ring.stream)
        place.stream = stream
        if listener := listener_of(self.device):
            listener.resumed()

    def await_uploads(self, stream: int) -> None:
        """Have `stream` wait for all uploads into regions so far."""
        self._backend.wait(stream, self._filled)

    def _upload(self, weight: Weight, place: Place, signature: int) -> bool:
        """Return whether an upload was needed."""
        backend, version, use = self._backend, weight.edits(), Use(weight, place.start, place.stop)
        if signature == place.signature:
            if version == place.version:
                return False
            backend.synchronize()  # queued kernels may still read the old values
        assert place.region is not None
        with self.device.mutex:
            self.device.users.add(place.region, self.ring.stream)
        place.signature = None
        weight.changes += 1
        upload(self.source, use, weight.base(), self.ring.stream, streamed=False)
        backend.record(self._filled, self.ring.stream)
        place.stream, weight.streamed = None, False
        place.signature, place.version = signature, version
        if listener := listener_of(self.device):
            listener.copied(use, streamed=False)
        return True

    def prefetch_after(self, use: Use) -> None:
        """Upload what the policy expects next. The work on `use` is not queued yet, so the two will overlap."""
        device, places = self.device, use.places()
        if places and places[-1].region:
            with device.mutex:
                regions = device.lock.while_reading(device.policy.prefetch, places[-1].region)
            for region in regions:
                if (weight := region.owner()) and (place := weight.place_in(region)):
                    self._prefetch(weight, place, region)
        if listener := listener_of(device):
            listener.resumed()

    def _prefetch(self, weight: Weight, place: Place, region: RegionState) -> None:
        pins = region.pins
        try:
            if (signature := prefetch(self.device, region)) and self._upload(weight, place, signature):
                with self.device.mutex:
                    self.device.users.record(region, self.ring.stream)
        finally:
            if region.pins > pins:
                region.unpin()

    def stream(self, uses: Sequence[Use], work: Callable[[list[int]], T], plan: Plan) -> T:
        """Call `work` with the addresses of refused `uses` in the ring, and copy ahead by `plan`.

        After an exception, call `recover`.
        """
        stream = self._backend.current_stream()
        bases, listener = self.ring.claim(uses, stream), listener_of(self.device)
        if listener:
            listener.resumed()
        result = work(list(map(self.address, uses, bases)))
        if listener:
            listener.paused()
        self.ring.finish(stream, uses[-1], plan)
        if listener:
            listener.resumed()
        return result

    def recover(self, uses: Sequence[Use]) -> None:
        """Clean up after an exception, wherever it struck.

        Ctrl-C can come between a fault and the line that would remember it. So do not try to remember: with
        the lock held, any pin on these weights is the failed operation's, or is among their `kept_pins`.
        """
        for weight, _, _ in uses:
            kept = weight.kept_pins.regions if weight.kept_pins else []
            for region in weight.regions():
                while region.pins > (region in kept):
                    region.unpin()
        if self.ring.is_busy:
            self.ring.abandon()

    def invalidate(self, weight: Weight, *, is_edit: bool) -> None:
        """Wait for whatever reads a weight, and stop trusting its copies on the device."""
        with self.lock:
            if not self.closed:
                if is_edit and (listener := listener_of(self.device)):
                    listener.edited(weight)
                self._backend.synchronize()
                self.ring.forget_copies()
            weight.changes += 1
            for place in weight.places:
                place.signature = None

    def _verify(self, use: Use, base: int) -> None:
        """Compare the bytes on the device with their source, for AIMDO_VERIFY=1."""
        weight, start, stop = use
        address = weight.encoding.stored_at(base, start, stop)
        if (at := self.source.first_difference(weight.stored_copy(), *use.stored_span(), address)) is not None:
            self.invalidate(weight, is_edit=True)
            raise DriverError(
                f"{weight.name!r} of {weight.model.name} differs on {self.device.name} from its source, first at "
                f"byte {at}. The next call uploads it again. If the program does not write to it through a raw "
                "pointer, suspect the driver: try AIMDO_VIRTUAL_MEMORY=0."
            )

    def close(self) -> None:
        self.source.close()
        with Uninterrupted():
            self.ring.close()
            self.events.close()
            self._backend.destroy_event(self._filled)
            self.closed = True
