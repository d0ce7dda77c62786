"""`aimdo.record`: listen to a pager, and make a `Trace`."""

from __future__ import annotations

import statistics
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

from aimdo import registry
from aimdo.core.page_table import PageTable, RegionState
from aimdo.device import Device
from aimdo.lab import calibration, records
from aimdo.lab.journal import Journal, owner_of
from aimdo.lab.records import USES, Decision, Event
from aimdo.lab.stopwatch import Mark, Stopwatch, intervals
from aimdo.lab.trace import Trace
from aimdo.streaming.model import PagedModel
from aimdo.streaming.weight import Use, Weight

_SHORTEST_STALL = 20e-6
_MISS_OVER_STREAM = 2.5  # a recording seldom has misses that are typical, but both are Python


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
        with _between_uses(target):
            recorder.start()
        trace._is_recording = True
        yield trace
    finally:
        trace._is_recording = False
        with _between_uses(target):
            if target.listener is recorder:
                recorder.finish()


@contextmanager
def _between_uses(device: Device) -> Iterator[None]:
    with device.lock.operations, device.lock.changing():
        yield


class Recorder(Journal):
    """It keeps no model alive."""

    def __init__(self, device: Device, trace: Trace) -> None:
        super().__init__(device)
        self._trace, self._watch = trace, Stopwatch(device.backend)
        self._lock = threading.RLock()  # the last of all: nothing else is taken under it
        self._models: weakref.WeakKeyDictionary[PagedModel | PageTable, int] = weakref.WeakKeyDictionary()
        self._weights: weakref.WeakKeyDictionary[Weight | RegionState, tuple[int, int]] = (
            weakref.WeakKeyDictionary()
        )
        self._dead: weakref.WeakSet[Weight] = weakref.WeakSet()  # replaced, and not collected yet
        self._learning: set[int] = set()  # models whose weights do not know their reuse yet
        self._threads: dict[int, int] = {}
        self._demands: list[tuple[str, int, int, int, int]] = []
        self._marks: list[Mark] = []
        self._paging = 0.0  # the host's time for the latest demand, without the recording's own
        self._streamed: list[float] = []  # the same for each streamed use
        self._paused_at: float | None = None
        self._held = 0
        self._mourners: list[weakref.finalize[..., Any]] = []
        self._gone: list[int] = []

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
        for table in reversed(tables):
            if table.addresses.mapped_bytes:
                self.note_residency(table)
        device.listen(self)

    def finish(self) -> None:
        device, trace = self.device, self._trace
        device.listen(None)
        for mourner in self._mourners:
            mourner.detach()
        try:
            self._demand("")
        finally:
            self._watch.close()
        for model in list(self._models):
            self._update_weights(model)
        kinds = [demand[:2] for demand in self._demands]
        for (kind, subject, offset, nbytes, thread), mark, (host, on_device, waits) in zip(
            self._demands, self._marks, intervals(self._marks, kinds), strict=False
        ):
            trace.events.append(Event(kind, subject, offset, nbytes, _us(host), _us(on_device), waits, thread))
            if kind in USES and (stall := mark.resumes.device - mark.arrives.device) > _SHORTEST_STALL:
                at = _us(mark.arrives.device - self._marks[0].arrives.device + self._marks[0].arrives.host)
                model_number = trace.weights[subject].model
                self.decisions.append(Decision("stall", at, model_number, subject, offset, nbytes, _us(stall)))
        trace.decisions = sorted(self.decisions, key=lambda decision: decision.at_us)
        trace.hardware = self._hardware()

    def _hardware(self) -> records.Hardware:
        device = self.device
        hardware = calibration.hardware(device)
        if self._streamed and hardware.overlaps:
            stream_us = _us(statistics.median(self._streamed))
            hardware = hardware._replace(stream_us=stream_us, miss_us=round(_MISS_OVER_STREAM * stream_us, 1))
        budget = max(device.budget.room + device.budget.used, 0)
        return hardware._replace(budget=budget, page_size=device.settings.page_size)

    # Demand

    def used(self, use: Use, as_layer: bool) -> None:
        entered, (weight, start, stop) = self._watch.now(), use
        number = self.weight_numbers(weight)[1]
        if weight.slices and not self._trace.weights[number].slice_bytes:
            self._update_weights(weight.model, weight)
        self._demand(
            "use" if as_layer or weight.model.callers else "look", number, start, stop - start, 0, entered
        )

    def faulted(self, region: RegionState) -> None:
        self._demand("use", self.weight_numbers(region)[1], 0, region.nbytes)

    def began(self, model: PagedModel, thread: int) -> None:
        self._demand("begin", self.model_number(model), thread=thread)

    def ended(self, model: PagedModel, thread: int, completed: bool) -> None:
        super().ended(model, thread, completed)
        number = self.model_number(model)
        if number in self._learning and not model.is_learning:
            self._learning.remove(number)
            self._update_weights(model)
        self._demand("end" if completed else "fail", number, thread=thread)

    def commanded(self, table: PageTable, command: str, nbytes: int = 0) -> None:
        self._demand(command, self.model_number(owner_of(table)), nbytes=nbytes)

    def dismissed(self, model: PagedModel, command: str) -> None:
        self._demand(command, self.model_number(model))

    def edited(self, weight: Weight) -> None:
        self._demand("edit", self.weight_numbers(weight)[1])
        self.resumed()

    def replaced(self, old: Weight, new: Weight) -> None:
        """With a weight of another size, the model counts as a new one."""
        with self._lock:
            self._dead.add(old)
            if new.region and old in self._weights:
                self._weights[new] = self._weights[old]
            elif (number := self._models.pop(old.model, None)) is not None:
                self._gone.append(number)
                for weight in old.model.weights:
                    self._weights.pop(weight, None)

    def paused(self) -> None:
        self._paused_at = self._watch.now()

    def resumed(self) -> None:
        with self._lock:
            if self._marks and self._paused_at is not None:
                pause = self._watch.now() - self._paused_at
                self._marks[-1].aside += pause
                self._streamed.append(self._paging + pause)
            elif self._marks:
                mark, moment = self._marks[-1], self._watch.moment()
                self._paging = moment.host - mark.resumes.host - mark.aside
                mark.resumes, mark.aside = moment, self._watch.now() - moment.host
            self._paused_at = None

    def mapped(self, region: RegionState, pages: Sequence[int]) -> None:
        super().mapped(region, pages)
        if not region.table.is_managed:
            self.resumed()

    def unmapped(self, table: PageTable, page: int, evicted: Sequence[RegionState], cause: str) -> None:
        with self._lock:
            if owner_of(table) in self._models:  # or it is on record as closed
                super().unmapped(table, page, evicted, cause)

    def copied(self, use: Use, *, streamed: bool) -> None:
        entered = self._watch.now()
        super().copied(use, streamed=streamed)
        if self._paused_at is not None:
            self._paging -= self._watch.now() - entered

    def _demand(
        self, kind: str, subject: int = 0, offset: int = 0, nbytes: int = 0, thread: int = 0, entered: float = 0
    ) -> None:
        """`entered` is when the recording's own work for it began."""
        device = self.device
        with self._lock:
            moment, demands = self._watch.moment(), []
            if entered and self._marks:
                self._marks[-1].aside += moment.host - entered
            while self._gone:
                demands.append(("close", self._gone.pop(), 0, 0, 0))
                self.decisions.append(Decision("unmap", self.now_us(), demands[-1][1]))
            held = device.budget.torch.held + device.budget.buffers.nbytes
            if held != self._held:
                self._held = held
                demands.append(("memory", 0, 0, held, 0))
                self.decisions.append(Decision("torch", self.now_us(), nbytes=held))
            thread = self._threads.setdefault(thread, len(self._threads)) if thread else 0
            for demand in *demands, (kind, subject, offset, nbytes, thread):
                self._marks.append(Mark(moment, moment))
                self._demands.append(demand)
            self._paused_at = None
            self._marks[-1].aside = self._watch.now() - moment.host

    # Names

    def now_us(self) -> float:
        return _us(self._watch.now())

    def model_number(self, owner: PagedModel | PageTable) -> int:
        with self._lock:
            if owner not in self._models:
                self._declare(owner)
            return self._models[owner]

    def weight_numbers(self, weight: Weight | RegionState) -> tuple[int, int]:
        if (numbers := self._weights.get(weight)) is None:
            with self._lock:
                owner = weight.table if isinstance(weight, RegionState) else weight.model
                self.model_number(owner)
                self._update_weights(owner, weight)
                numbers = self._weights[weight]
        return numbers

    def _declare(self, owner: PagedModel | PageTable) -> None:
        number = self._models[owner] = len(self._trace.models)
        was_resident = self.device.listener is not self  # those are declared at the start
        if isinstance(owner, PageTable):
            self._trace.models.append(records.Model(owner.name, owner.size, owner.page_size, was_resident))
        else:
            warm = not owner.is_learning
            self._trace.models.append(records.Model(owner.name, warm=warm, absent=warm and not was_resident))
            self._learning.add(number)
        self._mourners.append(weakref.finalize(owner, self._gone.append, number))
        self._update_weights(owner)
        table = owner if isinstance(owner, PageTable) else owner.table
        if table and table.limit:
            self._demand("set_watermark_limit", number, nbytes=table.limit * table.page_size)
        if table and table.ceiling < len(table.addresses.mapped):
            self._demand("set_watermark", number, nbytes=table.ceiling * table.page_size)

    def _update_weights(self, owner: PagedModel | PageTable, wanted: Weight | RegionState | None = None) -> None:
        model, entries = self._models[owner], self._trace.weights
        weights: Sequence[Weight | RegionState]
        if wanted and wanted in self._weights:
            weights = [wanted]
        elif isinstance(owner, PageTable):  # the new ones are at the end
            weights = [*takewhile(lambda region: region not in self._weights, reversed(owner.regions))][::-1]
        else:
            weights = owner.weights
        with self._lock:
            for each in weights:
                if each in self._dead and each is not wanted:
                    continue
                if isinstance(each, RegionState):
                    entry = records.Weight(model, each.name, each.nbytes)
                else:
                    size = each.slices[0].stop if each.slices else 0
                    entry = records.Weight(model, each.name, each.stop, each.encoding.skew, each.reuse, size)
                _, number = self._weights.setdefault(each, (model, len(entries)))
                entries[number : number + 1] = [entry]


def _us(seconds: float) -> float:
    return max(round(seconds * 1e6, 1), 0.0)
