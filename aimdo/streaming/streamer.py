"""Move the bytes of weights to the device: into their regions if those are granted, else through the ring."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.core.event_pool import EventPool
from aimdo.core.page_table import RegionState
from aimdo.device import Device
from aimdo.errors import DriverError, NoRoom
from aimdo.pager import fault_all, guess
from aimdo.streaming.compressed import Compressed
from aimdo.streaming.encoding import Encoding
from aimdo.streaming.events import listener_of
from aimdo.streaming.plan import Plan
from aimdo.streaming.ring import Ring
from aimdo.streaming.source import Source, upload
from aimdo.streaming.weight import Pins, Place, Use, Weight
from aimdo.util.sizes import MiB

T = TypeVar("T")
_PIECE = 32 * MiB


class Streamer:
    """One for each device. Its callers hold `lock`, so only one operation's weights are pinned at a time."""

    def __init__(self, device: Device, source: Source) -> None:
        self.device, self.source, self.lock = device, source, device.lock.operations
        self.ring = Ring(device, source)
        self.closed = False
        self._backend, self._verifies = device.backend, device.settings.verify
        self.events = EventPool(self._backend)  # for its models, which may be dropped without a close
        self.timers = EventPool(self._backend, timed=True)
        self._stream_to_host: int | None = None
        self._packed: tuple[int, int] | None = None  # the event and stream of the latest kernel to fill a region
        try:
            self._filled = self._backend.create_event()  # follows the latest upload into a region
        except BaseException:
            self._backend.destroy_stream(self.ring.stream)
            raise

    def address(self, use: Use, base: int, form: Encoding | None = None) -> int:
        """Return the address at which an operation reads a use. Every address of a weight comes from here.

        `base` is that of the weight's pins, or of a copy in some `form`.
        """
        form = form or use.weight.encoding
        address = form.decode(base, use.start, use.stop)
        if self._verifies:
            self._verify(use, form, base, address)
        if form.is_compressed and (listener := listener_of(self.device)):
            listener.unpacked(use)
        return address

    def private_copy(self, use: Use, form: Encoding) -> tuple[int, object]:
        """Copy a use into memory of torch's own, on the current stream. Return its base and its owner."""
        memory = self.source.packer.temporary(form.copy_bytes(use.start, use.stop))
        base = form.base_of_copy(memory, use.start, use.stop)
        upload(self.source, use, form, base, self._backend.current_stream(), streamed=True)
        if listener := listener_of(self.device):
            listener.copied(use, streamed=True)
            listener.resumed()
        return base, memory

    def in_pieces(self, weight: Weight, parts: int) -> Iterator[tuple[Use, int]]:
        """Yield a few of a weight's equal parts at a time, each with the address of their plain bytes."""
        form, size = weight.encoding.uncompressed, weight.stop // parts
        step = max(_PIECE // size, 1) * size
        for start in range(0, weight.stop, step):
            base, memory = self.private_copy(use := Use(weight, start, min(start + step, weight.stop)), form)
            yield use, form.stored_at(base, use.start, use.stop)
            del memory

    def stream_to_host(self) -> int:
        if self._stream_to_host is None:
            with Uninterrupted():
                self._stream_to_host = self._backend.create_stream()
        return self._stream_to_host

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
        if signature != place.signature and self._comes_through_ring(Use(weight, place.start, place.stop)):
            self._fill_through_ring(weight, place, signature, stream)
        else:
            self._upload(weight, place, signature)
            with self.device.mutex:
                self.device.users.add(place.region, stream)
                self.await_uploads(stream)
                self.device.users.remove(place.region, self.ring.stream)
            if place is weight and weight.model.compressor.is_active:
                weight.model.compressor.after_upload(weight)
        place.stream = stream
        if listener := listener_of(self.device):
            listener.resumed()

    def await_uploads(self, stream: int) -> None:
        """Have `stream` wait for all uploads into regions so far."""
        self._backend.wait(stream, self._filled)
        self._await_packing(stream)

    def _await_packing(self, stream: int) -> None:
        if self._packed and self._packed[1] != stream:
            self._backend.wait(stream, self._packed[0])

    def _comes_through_ring(self, use: Use) -> bool:
        """Return whether a use has to be packed on its way to its region, or a guess has put it in the ring."""
        if (encoding := use.weight.encoding).sent is not encoding:
            return True
        is_there = encoding.is_plain and self.ring.holds(use)
        return is_there and self.ring.can_take(use) and self.source.packer.can_work()

    def _fill_through_ring(self, weight: Weight, place: Place, signature: int, stream: int) -> None:
        """Stream a place's plain bytes, and move them to its region. A compressed weight is packed on the way."""
        encoding, backend, use = weight.encoding, self._backend, Use(weight, place.start, place.stop)
        assert place.region is not None
        with self.device.mutex:
            self.device.users.add(place.region, stream)
        place.signature, weight.streamed = None, False
        weight.changes += 1

        def pack(plain: list[int]) -> None:
            target = encoding.stored_at(weight.base(), use.start, use.stop)
            if isinstance(encoding, Compressed):
                encoding.pack(use, plain[0], target)
            else:
                self.source.packer.move(target, plain[0], use.stop - use.start)

        if self.ring.can_take(use):
            weight.model.stream([use], pack)
        else:  # a new ring would take the room that lets the model do without one
            base, _memory = self.private_copy(use, encoding.uncompressed)
            pack([self.address(use, base, encoding.uncompressed)])
        self._await_packing(stream)
        backend.record(event := self._packed[0] if self._packed else self.events.take(), stream)
        self._packed = event, stream
        place.signature, place.version = signature, weight.edits()
        if listener := listener_of(self.device):
            listener.packed(use)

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
        upload(self.source, use, weight.encoding, weight.base(), self.ring.stream, streamed=False)
        backend.record(self._filled, self.ring.stream)
        place.stream, weight.streamed = None, False
        place.signature, place.version = signature, version
        if listener := listener_of(self.device):
            listener.copied(use, streamed=False)
        return True

    def prefetch_after(self, use: Use, *, is_refused: bool = False) -> None:
        """Upload what the policy expects next. The work on `use` is not queued yet, so the two will overlap."""
        device, places = self.device, use.places()
        if places and places[-1].region:
            with device.mutex:
                regions = device.lock.while_reading(device.policy.prefetch, places[-1].region)
            if regions:
                self.prefetch(regions, use if is_refused else None)
        if listener := listener_of(device):
            listener.resumed()

    def prefetch(self, regions: Sequence[RegionState], first: Use | None = None) -> None:
        """Upload regions, or copy them into the ring if they are refused. The copy of `first` precedes those."""
        kept, refused = self.ring.guessed(regions), dict[object, Use]()
        for region in regions:
            if region not in kept and (weight := region.owner()) and (place := weight.place_in(region)):
                use = Use(weight, place.start, place.stop)
                if self.ring.holds(use) or (self._is_refused(use, place, region) and not use.will_be_streamed()):
                    refused[region] = use
        if refused and not self.ring.is_busy:
            try:
                copied = self.ring.guess({None: first} | refused if first else refused, kept)
            except BaseException as error:
                self.recover([])
                if isinstance(error, NoRoom):
                    return
                raise
            for use in copied:
                if use is not first and (listener := listener_of(self.device)):
                    listener.prefetched(use, streamed=True)

    def _is_refused(self, use: Use, place: Place, region: RegionState) -> bool:
        """Prefetch a place into its region, if the policy admits it."""
        pins, encoding = region.pins, use.weight.encoding
        if encoding.is_doubted and not encoding.is_plain:
            return False
        if encoding.sent is not encoding:
            return True  # packing it would hold up the current stream
        try:
            if (signature := guess(self.device, region)) and self._upload(use.weight, place, signature):
                with self.device.mutex:
                    self.device.users.record(region, self.ring.stream)
                if listener := listener_of(self.device):
                    listener.prefetched(use, streamed=False)
            return not signature
        finally:
            if region.pins > pins:
                region.unpin()

    def stream(self, uses: Sequence[Use], work: Callable[[list[int]], T], plan: Plan) -> T:
        """Call `work` with the addresses of refused `uses` in the ring, and copy ahead by `plan`.

        After an exception, call `recover`.
        """
        stream = user = self._backend.current_stream()  # the latter is the last to use the slots
        slots = self.ring.claim(uses, stream, uses[-1].weight.model.compressor.meter.mark)
        if listener := listener_of(self.device):
            listener.resumed()
        result = work(
            [self.address(use, slot.base, slot.form(use)) for use, slot in zip(uses, slots, strict=True)]
        )
        if listener:
            listener.paused()
        for use, slot in zip(uses, slots, strict=True):
            if (compressor := use.weight.model.compressor).is_active:
                form = slot.form(use)
                plain = form.stored_at(slot.base, use.start, use.stop) if form.is_plain else None
                last = compressor.after_streaming(use, plain, stream)
                user = last if last != stream else user
        self.ring.finish(user, uses[-1], plan)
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

    def _verify(self, use: Use, form: Encoding, base: int, decoded: int) -> None:
        """Compare the bytes on the device with their source, for AIMDO_VERIFY=1. Packed ones count as unpacked."""
        weight, start, stop = use
        address, source = decoded if form.is_compressed else form.stored_at(base, start, stop), form.uncompressed
        copy = source.copy or weight.host_copy()
        if (at := self.source.first_difference(copy, *source.stored_span(start, stop), address)) is not None:
            weight.encoding.doubt()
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
            self.timers.close()
            if self._stream_to_host is not None:
                self._backend.destroy_stream(self._stream_to_host)
                self._stream_to_host = None
            self._backend.destroy_event(self._filled)
            self.closed = True
