"""`aimdo.record`: listen to a pager, and make a `Trace`."""

import functools
import statistics
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise, takewhile
from typing import Any

from aimdo import registry
from aimdo.core.page_table import PageTable, RegionState
from aimdo.core.prices import Prices
from aimdo.device import Device
from aimdo.errors import DriverError
from aimdo.lab import calibration, records
from aimdo.lab.cards import when_warm, with_host, with_host_by_maps
from aimdo.lab.journal import AnyModel, AnyWeight, Journal, model_of
from aimdo.lab.launches import Launches
from aimdo.lab.records import USES, Decision, Event
from aimdo.lab.stopwatch import BEFORE_A_WAIT, Interval, Mark, Stopwatch, intervals
from aimdo.lab.trace import PendingEvents, Trace
from aimdo.lab.virtual_packer import LAUNCH_US
from aimdo.streaming.model import PagedModel
from aimdo.streaming.source import Packer
from aimdo.streaming.weight import Use, Weight
from aimdo.util.names import layer_and_expert

_SHORTEST_STALL = 20e-6
_LEAST_SCALE = 0.6  # a recording does not slow the host by more than this makes up for
_MEMORY_RATE, _KERNEL_SHARE = 2.5e12, 0.2  # bytes a second, and a small kernel's time over that of its launch


@contextmanager
def record(device: Any = None, *, note: str = "") -> Iterator[Trace]:
    """Record the uses of weights on a device. The trace is filled in when the block ends, however it ends.

    Args:
        device: As in `init`. `None` is the one that is in use.
        note: Text to keep in the trace.
    """
    target, trace = registry.in_use(device).device, Trace(note=str(note))
    recorder = Recorder(target, trace)
    try:
        with target.lock.operations, target.lock.changing():  # so that no use is half recorded
            recorder.start()
        trace.events = PendingEvents()
        yield trace
    finally:
        trace.events = []
        with target.lock.operations, target.lock.changing():
            if target.listener is recorder:
                recorder.finish()


class Recorder(Journal):
    """Fills in a trace from a live pager. It keeps no model alive."""

    def __init__(self, device: Device, trace: Trace) -> None:
        super().__init__(device)
        self._model_numbers, self._weight_numbers = weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()
        self._trace, self._watch = trace, Stopwatch(device.backend)
        self._lock = threading.RLock()  # the innermost lock: no other is taken under it
        self._replaced: weakref.WeakSet[Weight] = weakref.WeakSet()  # replaced weights that are still alive
        self._learning: set[int] = set()  # models whose weights do not know their reuse yet
        self._threads: dict[int, int] = {}  # the trace's number for each thread
        self._events: list[Event] = []  # without their times, which `finish` works out from the marks
        self._marks: list[Mark] = []
        self._paging = 0.0  # the host's seconds of paging for the latest event, without the recording's own
        self._streamed: list[float] = []  # the same for each streamed use, without the policy's part
        self._weighing = 0.0  # that part, for the latest event
        self._other_paging = 0.0  # all those parts, the misses that were granted, and the events after uses
        self._is_miss = False  # the latest event has queued an upload into a region
        self._paused_at: float | None = None
        self._unpacks = 0
        self._unrecorded: dict[int, float | None] = {}  # each step's host time without a recording, by its end
        self._mapped_for: set[int] = set()  # the positions of the events that have had pages mapped
        self._packer: Packer | None = None
        self._launches = Launches()
        self._held = 0  # by torch and buffers, as last recorded
        self._finalizers: list[weakref.finalize[..., Any]] = []
        self._gone: list[int] = []  # models that were collected or replaced, and need a "close" event

    def start(self) -> None:
        device = self.device
        if device.listener:
            raise RuntimeError(f"{device.name} is being recorded already. Use that recording's trace.")
        device.backend.synchronize()
        device.budget.measure()
        tables = device.ranking.open()
        if not device.staging.size and all(table.watermark >= table.extent for table in tables):
            device.budget.trim()  # with room to spare, torch's cache may hold far more than it needs
        self._watch.moment()
        self.note_start(table for table in reversed(tables) if table.addresses.mapped_bytes)
        device.listen(self)

    def finish(self) -> None:
        device, trace = self.device, self._trace
        device.listen(None)
        for finalizer in self._finalizers:
            finalizer.detach()
        try:
            self._demand(Event(""))  # its mark ends the last interval
        finally:
            self._watch.close()
        for model in list(self._model_numbers):
            self._update_weights(model)
        expected = () if device.backend.is_ram else set(_expected_waits(self._events, trace.weights))
        times = list(intervals(self._marks, [(event.kind, event.subject) for event in self._events], expected))
        origin, scale = self._marks[0].arrives, self._host_scale(times)
        trace.hardware = self._hardware(scale)
        for at, (event, mark, (host, gpu, waits, is_idle)) in enumerate(
            zip(self._events, self._marks, times, strict=False)
        ):
            host *= scale
            if at in self._mapped_for:  # a replay adds this delay after its own misses
                host = when_warm(trace.hardware, host * 1e6) / 1e6
            if is_idle and not device.backend.is_ram:  # then the kernels' time can only be estimated
                share = 1 - BEFORE_A_WAIT if waits else _KERNEL_SHARE
                gpu = min(gpu, host, share * host + (event.kind in USES) * event.nbytes / _MEMORY_RATE)
            events = self._launches.uses(at, event) if event.gathered else [event]
            self.decisions += self._launches.copies(at, event.nbytes) if event.gathered else []
            trace.events += events
            if events:
                trace.events[-1] = events[-1]._replace(host_us=_us(host), device_us=_us(gpu), waits=waits)
            if event.kind in USES and (stall := mark.resumes.device - mark.arrives.device) > _SHORTEST_STALL:
                at_us = _us(mark.arrives.device - origin.device + origin.host)
                number = trace.weights[event.subject].model
                self.decisions.append(Decision("stall", at_us, number, *event[1:4], _us(stall)))
        trace.decisions = sorted(self.decisions, key=lambda decision: decision.at_us)

    def _host_scale(self, times: Sequence[Interval]) -> float:
        """Return the share of its time that the host needs without a recording, which also slows it indirectly.

        That is known if the same steps were run before the recording. The median step counts, as it does there.
        """
        unrecorded = [seconds for seconds in self._unrecorded.values() if seconds]
        if self.device.backend.is_ram or not unrecorded or len(unrecorded) < len(self._unrecorded):
            return 1.0
        paging = len(self._streamed) * statistics.median(self._streamed or [0]) + self._other_paging
        launches = (self._unpacks + len(self._launches)) * LAUNCH_US / 1e6  # which a replay does not scale
        depth, program = 0, []
        for event, interval in zip(self._events, times, strict=False):
            depth = max(depth + (event.kind == "begin") - (event.kind in ("end", "fail")), 0)
            program.append(interval.host * bool(depth))
        steps = zip(pairwise([0, *self._unrecorded]), unrecorded, strict=True)
        slowdown = statistics.median(sum(program[start:end]) / seconds for (start, end), seconds in steps)
        scale = (sum(unrecorded) - launches) / max(slowdown * sum(unrecorded) + paging, 1e-9)
        return min(max(scale, _LEAST_SCALE), 1.0)

    def _hardware(self, scale: float) -> records.Hardware:
        device, backend = self.device, self.device.backend
        hardware = records.Hardware(backend.product(), overlaps=not backend.is_ram)
        with suppress(DriverError):  # without the memory to measure them, these keep their defaults
            copies = [] if backend.is_ram else [w.copy for w in self._weight_numbers if isinstance(w, Weight)]
            locked = [(copy.address, copy.nbytes) for copy in copies if copy.locked]
            link, mapping, unmapping = calibration.measure(device, locked)
            hardware = hardware._replace(link=link, map_us=_us(mapping), unmap_us=_us(unmapping))
        if hardware.overlaps and self._streamed:  # these give the host's pace, for a recording has few misses
            hardware = with_host(hardware, scale * statistics.median(self._streamed) / Prices.streamed_use)
        elif hardware.overlaps:
            hardware = with_host_by_maps(hardware)
        if (packer := self._packer) and packer.is_quick:
            hardware = hardware._replace(unpack=packer.rate)
        budget = max(device.budget.room + device.budget.used, 0)
        return hardware._replace(budget=budget, page_size=device.settings.page_size)

    def now_us(self) -> float:
        return _us(self._watch.now())

    # What the program asks for

    def used(self, use: Use, as_layer: bool) -> None:
        entered, weight = self._watch.now(), use.weight
        number = self.weight_numbers(weight)[1]
        if weight.slices and not self._trace.weights[number].slice_bytes:
            self._update_weights(weight.model, weight)
        self._other_paging += self.device.users.is_recording * Prices.event
        kind = "use" if as_layer or weight.model.callers else "look"
        self._demand(Event(kind, number, *use.uncompressed_span()), entered=entered)

    def faulted(self, region: RegionState) -> None:
        self._demand(Event("use", self.weight_numbers(region)[1], 0, region.nbytes))

    def gathers(self, weight: Weight, picks: Callable[[], Iterable[int]], *, grouped: bool) -> None:
        entered, (model, number) = self._watch.now(), self.weight_numbers(weight)
        if not self._trace.weights[number].slice_bytes:
            self._update_weights(weight.model, weight)
        size = self._trace.weights[number].slice_bytes
        with self._lock:
            self._demand(Event("use", number, 0, size, gathered=True, grouped=grouped), entered)
            position = len(self._events) - 1
        self._launches.add(position, weight, picks, Decision("stream", self.now_us(), model, number))

    def did_not_gather(self) -> None:
        self._launches.cancel_last()

    def hinted(self, text: str) -> None:
        self._demand(Event("hint", hint=text))

    def began(self, model: PagedModel, thread: int) -> None:
        self._demand(Event("begin", self.model_number(model), thread=thread))

    def ended(self, model: PagedModel, thread: int, completed: bool) -> None:
        super().ended(model, thread, completed)
        number = self.model_number(model)
        if number in self._learning and not model.is_learning:
            self._learning.remove(number)
            self._trace.models[number] = self._trace.models[number]._replace(routed=model.arranger.is_routed)
            self._update_weights(model)
        if not model.is_in_step(thread):
            self._unrecorded[len(self._events)] = model.unrecorded_seconds()
        self._demand(Event("end" if completed else "fail", number, thread=thread))

    def commanded(self, table: PageTable, command: str, nbytes: int = 0) -> None:
        self._demand(Event(command, self.model_number(model_of(table)), nbytes=nbytes))

    def dismissed(self, model: PagedModel, command: str) -> None:
        self._demand(Event(command, self.model_number(model)))

    def edited(self, weight: Weight) -> None:
        self._demand(Event("edit", self.weight_numbers(weight)[1]))
        self.resumed()

    def replaced(self, old: Weight, new: Weight) -> None:
        """Give the new weight the old one's number. If its size differs, record the model as a new one."""
        with self._lock:
            self._replaced.add(old)
            if new.region and old in self._weight_numbers:
                self._weight_numbers[new] = self._weight_numbers[old]
            else:
                self.resized(old)

    def resized(self, weight: Weight) -> None:
        with self._lock:
            if (number := self._model_numbers.pop(weight.model, None)) is not None:
                self._gone.append(number)
                for each in weight.model.weights:
                    self._weight_numbers.pop(each, None)

    def unpacked(self, use: Use) -> None:
        self._unpacks += 1
        self.resumed()  # so it counts as paging, which a replay may do without

    def refused(self, region: RegionState) -> None:
        with self._lock:
            if self._marks and not region.is_above_watermark():
                mark = self._marks[-1]
                self._weighing = self._watch.now() - mark.resumes.host - mark.overhead

    def paused(self) -> None:
        self._paused_at = self._watch.now()

    def resumed(self) -> None:
        with self._lock:
            if self._marks and self._paused_at is not None:
                pause = self._watch.now() - self._paused_at
                self._marks[-1].overhead += pause
                self._streamed.append(self._paging + pause - self._weighing)
                self._other_paging += self._weighing
            elif self._marks:
                mark, moment = self._marks[-1], self._watch.moment()
                self._paging = moment.host - mark.resumes.host - mark.overhead
                self._other_paging += self._paging * self._is_miss
                self._is_miss = False
                mark.resumes, mark.overhead = moment, self._watch.now() - moment.host
            self._paused_at = None

    def mapped(self, region: RegionState, pages: Sequence[int]) -> None:
        super().mapped(region, pages)
        self._mapped_for.add(len(self._events) - 1)
        if not region.table.is_managed:
            self.resumed()

    def unmapped(self, table: PageTable, page: int, evicted: Sequence[RegionState], cause: str) -> None:
        with self._lock:
            if model_of(table) in self._model_numbers:  # otherwise it is recorded as closed
                super().unmapped(table, page, evicted, cause)

    def copied(self, use: Use, *, streamed: bool) -> None:
        entered = self._watch.now()
        super().copied(use, streamed=streamed)
        self._is_miss |= not streamed
        if self._paused_at is not None:
            self._paging -= self._watch.now() - entered

    def _demand(self, event: Event, entered: float = 0) -> None:
        """Record an event, after any that are overdue. `entered` is when the recording's own work for it began."""
        with self._lock:
            moment, overdue = self._watch.moment(), []
            if entered and self._marks:
                self._marks[-1].overhead += moment.host - entered
            while self._gone:
                overdue.append(Event("close", self._gone.pop()))
                self.decisions.append(Decision("unmap", self.now_us(), overdue[-1].subject))
            held = self.device.budget.torch.held + self.device.budget.buffers.nbytes
            if held != self._held:
                self._held = held
                overdue.append(Event("memory", nbytes=held))
                self.decisions.append(Decision("torch", self.now_us(), nbytes=held))
            if event.thread:
                event = event._replace(thread=self._threads.setdefault(event.thread, len(self._threads)))
            for each in *overdue, event:
                self._marks.append(Mark(moment, moment))
                self._events.append(each)
            self._paused_at, self._weighing = None, 0.0
            self._marks[-1].overhead = self._watch.now() - moment.host

    # The trace's numbers for models and weights, which are declared when they are first seen

    def model_number(self, model: AnyModel) -> int:
        with self._lock:
            if model not in self._model_numbers:
                self._declare(model)
            return self._model_numbers[model]

    def weight_numbers(self, weight: AnyWeight) -> tuple[int, int]:
        if (numbers := self._weight_numbers.get(weight)) is None:
            with self._lock:
                owner = weight.table if isinstance(weight, RegionState) else weight.model
                self.model_number(owner)
                self._update_weights(owner, weight)
                numbers = self._weight_numbers[weight]
        return numbers

    def _declare(self, owner: AnyModel) -> None:
        number = self._model_numbers[owner] = len(self._trace.models)
        was_resident = self.device.listener is not self  # `start` declares the resident models before it listens
        if isinstance(owner, PageTable):
            self._trace.models.append(records.Model(owner.name, owner.size, owner.page_size, was_resident))
        else:
            warm, self._packer = not owner.is_learning, owner.streamer.source.packer
            self._trace.models.append(records.Model(owner.name, warm=warm, absent=warm and not was_resident))
            self._learning.add(number)
        watched = (owner.owner() if isinstance(owner, PageTable) else None) or owner  # a table outlives its VBAR
        self._finalizers.append(weakref.finalize(watched, self._gone.append, number))
        self._update_weights(owner)
        table = owner if isinstance(owner, PageTable) else owner.table
        if table and table.limit:
            self._demand(Event("set_watermark_limit", number, nbytes=table.limit * table.page_size))
        if table and table.max_watermark < len(table.addresses.mapped):
            self._demand(Event("set_watermark", number, nbytes=table.max_watermark * table.page_size))

    def _update_weights(self, owner: AnyModel, wanted: AnyWeight | None = None) -> None:
        """Write the trace's entries for a model's weights, or only that of `wanted` if it has one already."""
        model, entries = self._model_numbers[owner], self._trace.weights
        weights: Sequence[AnyWeight]
        if wanted and wanted in self._weight_numbers:
            weights = [wanted]
        elif isinstance(owner, PageTable):  # the new ones are at the end
            weights = [*takewhile(lambda each: each not in self._weight_numbers, reversed(owner.regions))][::-1]
        else:
            weights = [each for each in owner.weights if each is wanted or not each.is_table]  # they take no room
        with self._lock:
            for each in weights:
                if each in self._replaced and each is not wanted:
                    continue
                if isinstance(each, RegionState):
                    entry = records.Weight(model, each.name, each.nbytes)
                else:
                    form = each.encoding.uncompressed  # a trace counts the bytes that are paged
                    size = form.stored_span(0, each.slices[0].stop)[1] if each.slices else 0
                    packed = each.model.compressor.known_bytes(each) or 0
                    entry = records.Weight(
                        model, each.name, form.stored_bytes, form.skew, each.reuse, size, packed
                    )
                _, number = self._weight_numbers.setdefault(each, (model, len(entries)))
                entries[number : number + 1] = [entry]


def _expected_waits(events: Sequence[Event], weights: Sequence[records.Weight]) -> Iterator[int]:
    """Yield the positions of the ends of steps, and of the events before an expert that the host has chosen."""
    place_of, latest = functools.cache(layer_and_expert), None
    for position, event in enumerate(events):
        is_faulted = event.kind in USES and not event.gathered
        place = place_of(weights[event.subject].part(event.offset, event.nbytes)) if is_faulted else None
        if event.kind == "end":
            yield position
        elif place and place[1] is not None and place != latest:
            yield position - 1
        latest = place


def _us(seconds: float) -> float:
    return max(round(seconds * 1e6, 1), 0.0)
