"""Give compressed weights that are streamed a packed copy in RAM, so that fewer bytes cross the link.

This is done behind the running calls. The host maps and page-locks the memory whenever it is ahead of the device,
and at the end of a call also in the time that compression has saved it. When the weight next passes through the
ring it is packed there, and goes back on a stream of its own, in the direction in which the link is idle.

Threads give the memory its pages before it is locked. The system holds up new mappings while they work, so copies
are mapped many at a time, and the threads begin after the last.
"""

import weakref
from collections.abc import Iterable

from aimdo.streaming.compressed import Compressed
from aimdo.streaming.holdings import Holdings
from aimdo.streaming.meter import SHARE_OF_TIME, Meter
from aimdo.streaming.streamer import Streamer
from aimdo.streaming.turns import Turns
from aimdo.streaming.weight import Use, Weight

_MAPPING = 120e-6  # seconds, to map a copy and hand it to a thread
_LEAST_LEAD = 3e-3  # seconds of queued work that the device is left with
_CALLS_TO_FILL = 8  # if a weight has not been streamed for that many, it needs no copy after all


class PackedCopies:
    """Those of one model that are on their way. It keeps no weight alive. Its callers hold the streamer's lock."""

    def __init__(self, streamer: Streamer, holdings: Holdings, meter: Meter, turns: Turns) -> None:
        self._streamer, self._holdings, self._source = streamer, holdings, streamer.source
        self._backend, self._meter, self._turns = streamer.device.backend, meter, turns
        self._former_seconds = 0.0  # of a call before the weights were compressed
        self._seconds_left = 0.0  # of the latest allowance. An overdraft is carried over
        # A weight is wanted, with the call that last streamed it, until it is arriving, with an event.
        self._wanted: weakref.WeakKeyDictionary[Weight, int] = weakref.WeakKeyDictionary()
        self._arriving: weakref.WeakKeyDictionary[Weight, int] = weakref.WeakKeyDictionary()
        self._refused_until = 0  # a call. The driver has refused to page-lock a copy
        self._are_expected = False  # copies have been wanted ahead of this call, and are not mapped yet

    def expect(self, compressed: Iterable[Weight], link_seconds: float) -> None:
        """Note weights that have just been compressed. Those that end beyond the mapped pages will be streamed.

        While they were plain, a call needed the link for `link_seconds`.
        """
        meter = self._meter  # it may have timed only calls that a new layout or the survey has slowed
        self._former_seconds = min(meter.step_seconds, max(link_seconds, meter.compute_seconds))
        if (layout := self._holdings.layout) and (end := layout.table.addresses.mapped_bytes):
            left = [each for each in compressed if each.region and each.region.offset + each.region.nbytes > end]
            self._wanted.update(
                dict.fromkeys(sorted(left, key=lambda each: each.first_use or 0), self._turns.calls)
            )
            self._are_expected = True

    def make_from_slot(self, use: Use, slot: int, stream: int, spare_seconds: float | None) -> int:
        """Note a streamed use, whose plain bytes are at `slot`, and whose work is queued on `stream`.

        The device has work for `spare_seconds`. With `None`, the copy is made however long that takes.
        Return the stream that is the slot's last user.
        """
        weight, encoding, streamer = use.weight, use.weight.encoding, self._streamer
        assert isinstance(encoding, Compressed)
        if use.stop - use.start < weight.stop or encoding.copy or weight in self._arriving:
            return stream
        if encoding.is_doubted:  # the use may have been an edit, in the slot
            return stream
        self._wanted[weight] = self._turns.calls
        if spare_seconds is None:
            self._prepare_now(weight, encoding)
        elif not _is_locked(encoding):
            self._prepare_within(spare_seconds, weight, encoding)
        if not _is_locked(encoding):
            return stream
        packer, nbytes, backend = self._source.packer, encoding.stored_bytes, self._backend
        try:
            packed = packer.temporary(nbytes)
            encoding.pack(use, slot, packed)
        except packer.OutOfMemory:
            return stream
        back = streamer.stream_to_host()
        packer.move(slot, packed, nbytes)  # so torch's memory is free at once, and only the slot has to wait
        backend.record(event := streamer.events.take(), stream)
        backend.wait(back, event)
        backend.download(encoding.packed_copy.address, slot, nbytes, back, waits=False)
        backend.record(event, back)
        del self._wanted[weight]
        self._arriving[weight] = event
        return back

    def make_now(self, weight: Weight, encoding: Compressed) -> None:
        """Upload a weight just to pack it, and wait for its copy."""
        self._wanted[weight] = self._turns.calls
        self._prepare_now(weight, encoding)
        if _is_locked(encoding):
            packer, copy, stream = self._source.packer, encoding.packed_copy, self._backend.current_stream()
            for use, plain in self._streamer.in_pieces(weight, encoding.parts):
                start, nbytes = encoding.stored_span(use.start, use.stop)
                encoding.pack(use, plain, packed := packer.temporary(nbytes))
                self._backend.download(copy.address + start, packed, nbytes, stream)
            self._source.note_packed(copy, weight.copy)
            del self._wanted[weight]

    def prepare(self) -> None:
        """Make memory ready for the wanted copies, while the device is busy, and then within an allowance."""
        if not self._wanted or self._is_locking_refused:
            return
        backend, events, is_idle, mapped = self._backend, self._streamer.events, False, []
        backend.record(end := events.take(), backend.current_stream())
        for weight, encoding in self._all_wanted():
            if _is_locked(encoding) or (_has_memory(encoding) and not encoding.packed_copy.is_ready):
                continue
            if not is_idle and (is_idle := backend.is_done(end)):
                self._seconds_left = min(self._seconds_left, 0.0) + self._allowance()
            if is_idle and self._seconds_left <= 0:
                break
            if _has_memory(encoding):
                self._seconds_left -= is_idle * self._locking_seconds(encoding)
                self._lock(weight, encoding)
            elif self._map(weight, encoding):
                self._seconds_left -= is_idle * _MAPPING
                mapped.append(encoding.packed_copy)
        for copy in mapped:
            self._source.warm_packed(copy)
        events.give_back(end)

    def next_call(self) -> None:
        """Put the copies that have arrived to use, and give up those that were never filled."""
        self._are_expected = False
        for weight, event in list(self._arriving.items()) if self._arriving else ():
            if self._backend.is_done(event):
                del self._arriving[weight]
                self._streamer.events.give_back(event)
                if isinstance(encoding := weight.encoding, Compressed):
                    self._source.note_packed(encoding.packed_copy, weight.copy)
        for weight, call in list(self._wanted.items()) if self._wanted else ():
            if self._turns.calls > call + _CALLS_TO_FILL:
                self.drop(weight)

    def drop(self, weight: Weight) -> None:
        self._wanted.pop(weight, None)
        self._arriving.pop(weight, None)
        self._holdings.drop_packed_copy(weight)

    @property
    def _is_locking_refused(self) -> bool:
        return self._turns.calls < self._refused_until

    def _prepare_now(self, weight: Weight, encoding: Compressed) -> None:
        """Map and page-lock a copy, unless RAM or the driver refuses."""
        self._map_all([(weight, encoding)])
        if _has_memory(encoding) and not _is_locked(encoding):
            self._lock(weight, encoding)

    def _prepare_within(self, seconds: float, weight: Weight, encoding: Compressed) -> None:
        """Take a copy as far as there is time for."""
        hidden = seconds - _LEAST_LEAD
        if self._are_expected and hidden > _MAPPING * len(self._wanted):
            self._are_expected = False
            self._map_all(self._all_wanted())
        elif _has_memory(encoding) and encoding.packed_copy.is_ready and hidden > self._locking_seconds(encoding):
            self._lock(weight, encoding)

    def _allowance(self) -> float:
        """Return for how long a call that the device has finished may be held up."""
        (meter := self._meter).read_timers()
        return max(self._former_seconds - meter.latest_seconds, SHARE_OF_TIME * meter.step_seconds)

    def _locking_seconds(self, encoding: Compressed) -> float:
        return encoding.stored_bytes / self._source.locking_rate

    def _all_wanted(self) -> list[tuple[Weight, Compressed]]:
        return [(each, each.encoding) for each in self._wanted if isinstance(each.encoding, Compressed)]

    def _map_all(self, wanted: list[tuple[Weight, Compressed]]) -> None:
        mapped = [each for weight, each in wanted if not _has_memory(each) and self._map(weight, each)]
        for encoding in mapped:
            self._source.warm_packed(encoding.packed_copy)

    def _map(self, weight: Weight, encoding: Compressed) -> bool:
        if self._is_locking_refused or not self._source.has_room_to_pack(weight.copy, encoding.stored_bytes):
            return False
        encoding.packed_copy = self._holdings.new_packed_copy(weight, encoding.stored_bytes)
        return True

    def _lock(self, weight: Weight, encoding: Compressed) -> None:
        """A copy that cannot be page-locked would be no gain."""
        if not self._source.lock_packed(encoding.packed_copy):
            self._refused_until = 2 * self._turns.calls + _CALLS_TO_FILL
            self._holdings.drop_packed_copy(weight)


def _has_memory(encoding: Compressed) -> bool:
    """The RAM cache may have taken it back."""
    return encoding.packed_copy is not None and encoding.packed_copy.memory is not None


def _is_locked(encoding: Compressed) -> bool:
    return encoding.packed_copy is not None and bool(encoding.packed_copy.locked)
