"""Replay a trace's events through the real pager, policy, plan and ring, on a simulated device."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from aimdo import hints
from aimdo.core.page_table import PageTable, RegionState
from aimdo.device import Device
from aimdo.lab import gathers
from aimdo.lab.cards import when_cold
from aimdo.lab.future import TraceFuture
from aimdo.lab.journal import AnyModel, AnyWeight, Journal
from aimdo.lab.records import USES, Decision, Event, Hardware
from aimdo.lab.tally import Tally
from aimdo.lab.trace import Trace
from aimdo.lab.virtual import COMPUTE, VirtualBackend, VirtualStore, VirtualTorch
from aimdo.lab.virtual_packer import VirtualPacker
from aimdo.pager import fault
from aimdo.settings import Settings
from aimdo.streaming.encoding import Plain
from aimdo.streaming.model import Models, PagedModel
from aimdo.streaming.weight import Use, Weight
from aimdo.util.sizes import touched
from aimdo.vbar import VBAR

_SHORTEST_STALL_US = 1.0
_GUESS, _CLAIM = 1.0, 0.63  # the host's time to copy a guess into the ring, and to use it, over a streamed use's
_HEARD = 0.25  # the host's time to fault an expert that a kernel has gathered, over a refusal's
_ADOPTING_RATE = 12e9  # bytes a second. A real first call page-locks the weights, which pays for compression


class Step(NamedTuple):
    """One call of a model, counted from the end of the call before it."""

    model: str
    seconds: float
    uploaded_bytes: int


class Replay(Journal):
    def __init__(
        self, trace: Trace, hardware: Hardware, settings: Settings, speed: float, own_pages: bool
    ) -> None:
        """With `own_pages`, VBARs that were allocated by hand keep their page size."""
        pages = [settings.page_size, *(model.page_size for model in trace.models if own_pages)]
        self._backend = VirtualBackend(hardware, pages)
        self._future = None
        if getattr(settings.policy, "needs_future", False):
            self._future = TraceFuture(
                trace.weights, lambda region: self.weight_numbers(region.owner() or region)[1], self._regions_of
            )
        super().__init__(Device(self._backend, settings, self._future))
        self.device.policy.is_strict = True
        prices = self.device.prices
        prices.timed_link, prices.streamed_use = hardware.link, hardware.stream_us / 1e6
        prices.miss, prices.eviction = hardware.miss_us / 1e6, hardware.evict_us / 1e6
        prices.map_page, prices.unmap_page = hardware.map_us / 1e6, hardware.unmap_us / 1e6
        self.device.budget.tenant = self._torch = VirtualTorch()
        self.device.listen(self)
        self._store = VirtualStore(self.device, VirtualPacker(self._backend, speed))
        self._models = Models(self.device, self._store)
        self._trace, self._speed, self._own_pages = trace, speed, own_pages
        self._owners: dict[int, AnyModel] = {}
        self._weights: dict[int, AnyWeight] = {}
        self._weights_of: dict[int, list[int]] = {}  # the numbers of each model's weights
        for number, weight in enumerate(trace.weights):
            self._weights_of.setdefault(weight.model, []).append(number)
        self._uses: dict[tuple[int, int, int], Use | RegionState] = {}  # by weight, offset and size
        self._signatures: dict[RegionState, int] = {}
        self._event = Event("")
        self._missed = self._has_mapped = False
        self._ready_us = 0.0  # when the device could have begun the work of the current event
        self._begin_counting()

    def run(self, warm_up: Sequence[Event], events: Sequence[Event]) -> None:
        if self._future:
            self._future.add([*warm_up, *events])
        if warm_up:
            self._store.is_warming_up = True
            self._play(warm_up)
            self._store.is_warming_up = False
            self._backend.synchronize()
            self._begin_counting()
        self._play(events)

    def _begin_counting(self) -> None:
        self.start_us = self._backend.host
        self.tally = Tally()
        self.steps: list[Step] = []
        self.computed: list[tuple[float, float, Event]] = []  # the start and the duration of each use's work
        self._store.uploaded_bytes = 0
        self._step_began = self.start_us, 0
        self.decisions = [Decision("torch", 0.0, nbytes=self._torch.held)]
        self.note_start(self.device.ranking.open())

    @property
    def uploaded_bytes(self) -> int:
        """The pager's own count has gathered bytes only once the policy has heard of them."""
        return self._store.uploaded_bytes

    @property
    def elapsed_us(self) -> float:
        """The time since counting began, without the copies ahead for a step that never comes."""
        return max(self._backend.host, self._backend.streams[COMPUTE]) - self.start_us

    def _play(self, events: Sequence[Event]) -> None:
        backend, uses, compute = self._backend, self._uses, self._compute
        tally, streams, stream_us = self.tally, backend.streams, backend.hardware.stream_us
        picked: list[Event] = []
        for event, following in zip_longest(events, events[1:]):
            self._event, self._missed = event, False
            self._ready_us = max(backend.host, streams[COMPUTE])
            backend.spent.clear()
            if event.kind not in USES:
                self._play_other(event)
                continue
            use = uses.get(event[1:4]) or self._first_use(event)  # type: ignore[arg-type]
            if event.gathered and not isinstance(use, RegionState) and use.weight.slices:
                picked.append(event)
                if not gathers.share_a_launch(event, following):
                    self._gather(picked)
                    picked = []
                continue
            if self._future:
                self._future.advance()
            if isinstance(use, RegionState):
                self._use_by_hand(use)
            elif pins := use.weight.model.pin(use, event.kind == "use"):
                if use.weight.encoding.is_compressed:
                    self._models.streamer.address(use, pins.address)
                compute()
                pins.unpin()
                if self.device.users.is_recording:
                    backend.spend("paging", backend.hardware.event_us)
            else:
                self._missed = True
                is_guessed = tally.unused and event[1:3] in tally.unused
                backend.spend("paging", stream_us * (_CLAIM if is_guessed else 1))
                use.weight.model.stream([use], compute)
            tally.count(event.nbytes, is_hit=not self._missed)
            if tally.unused:
                self._count_useful(event)

    def _gather(self, events: list[Event]) -> None:
        uses: Any = {event.offset: self._uses[event.subject, event.offset, event.nbytes] for event in events}
        weight, ring = uses[events[0].offset].weight, self._models.streamer.ring
        if events[0].grouped:
            ring.lend(weight.identity, weight.stop, COMPUTE)
        missed = gathers.launch(self._backend, list(uses.values()), self._speed)
        for use, start, lasts in missed:
            self.note_copy(use, True, start - self.start_us, lasts)
            self._store.uploaded_bytes += use.sent_span()[1]
        absent = {use.start for use, _, _ in missed}
        for self._event in events:
            self.tally.count(self._event.nbytes, is_hit=self._event.offset not in absent)
            self._compute()
            self._ready_us = max(self._backend.host, self._backend.streams[COMPUTE])
        if events[0].grouped:
            ring.take_back(COMPUTE)

    def _count_useful(self, event: Event) -> None:
        size = self._trace.weights[event.subject].slice_bytes or self._trace.weights[event.subject].nbytes
        used = {(event.subject, at * size) for at in touched(event.offset, event.offset + event.nbytes, size)}
        self.tally.useful_prefetches += len(used & self.tally.unused)
        self.tally.unused -= used

    def _compute(self, addresses: object = None) -> None:
        """Advance the clocks by the program's own work, up to its next event."""
        backend, event = self._backend, self._event
        if self._has_mapped:
            backend.spend("mapping", when_cold(backend.hardware, event.host_us) - event.host_us)
            self._has_mapped = False
        start, lasts = max(backend.host, backend.streams[COMPUTE]), event.device_us / self._speed
        if event.kind in USES:
            self.computed.append((start - self.start_us, lasts, event))
        if event.kind in USES or event.kind == "hint":
            self._note_stall(start)
        backend.streams[COMPUTE] = start + lasts
        backend.host = max(backend.host + event.host_us, start + lasts if event.waits else 0.0)

    def _note_stall(self, until: float) -> None:
        if until > self._ready_us + _SHORTEST_STALL_US:
            event, lasts, backend = self._event, until - self._ready_us, self._backend
            model, weight = (
                (self._trace.weights[event.subject].model, event.subject) if event.kind in USES else (-1, -1)
            )
            self.decisions.append(
                Decision("stall", self._ready_us - self.start_us, model, weight, *event[2:4], lasts)
            )
            self.tally.note_stall(lasts, backend.host - self._ready_us, backend.spent)

    def _use_by_hand(self, region: RegionState) -> None:
        """Use a region as a simple client would: on a miss, it copies on the compute stream."""
        signature = fault(self.device, region)
        if signature is None or signature != self._signatures.get(region):
            self._missed = True
            self._backend.upload(0, 0, region.nbytes, COMPUTE)
            self._store.uploaded_bytes += region.nbytes
            (start, lasts), kind = self._backend.latest_copy, "upload" if signature else "stream"
            numbers = self.weight_numbers(region)
            at_us = start - self.start_us
            self.decisions.append(Decision(kind, at_us, *numbers, 0, region.nbytes, lasts, address=region.offset))
        self._compute()
        if signature:
            self._signatures[region] = signature
            region.unpin()

    def _play_other(self, event: Event) -> None:
        if event.kind == "memory":
            self._set_torch_memory(event.nbytes)
        elif event.kind == "hint":
            hints.give(self.device, event.hint)
        elif event.kind == "edit":
            self._owner(self._trace.weights[event.subject].model)
            weight = self._weights[event.subject]
            weight.model.invalidate(weight) if isinstance(weight, Weight) else self._signatures.pop(weight, None)
        elif event.kind == "close":
            self._close(event.subject)
        elif isinstance(owner := self._owner(event.subject), PageTable):
            self._command(owner, event)
        elif event.kind == "begin" and event.thread not in owner.callers:
            self._backend.recent.clear()
            owner.begin(event.thread)
        elif event.kind in ("end", "fail") and event.thread in owner.callers:
            owner.end(event.thread, completed=event.kind == "end")
            if event.thread not in self._models.outermost:
                self._end_step(owner.name)
        elif event.kind == "release":
            owner.release()
        else:
            self._command(owner.table or owner.arranger.lay_out(), event)
        self._compute()

    def _end_step(self, name: str) -> None:
        now, uploaded = self.start_us + self.elapsed_us, self.uploaded_bytes
        self.steps.append(Step(name, (now - self._step_began[0]) / 1e6, uploaded - self._step_began[1]))
        self._step_began = now, uploaded

    def _command(self, table: PageTable, event: Event) -> None:
        vbar = VBAR(self.device, table, fault)
        if event.kind in ("prioritize", "deprioritize"):
            getattr(vbar, event.kind)()
        elif event.kind in ("set_watermark", "set_watermark_limit", "evict"):
            getattr(vbar, event.kind)(event.nbytes)

    def _set_torch_memory(self, nbytes: int) -> None:
        def take() -> None:
            self._torch.held = nbytes

        if nbytes > self._torch.held:
            self.device.evictor.make_room(nbytes - self._torch.held, take, "torch")
        take()
        self.device.budget.measure()
        self.decisions.append(Decision("torch", self.now_us(), nbytes=nbytes))

    def _close(self, number: int) -> None:
        if owner := self._owners.pop(number, None):
            if isinstance(owner, PageTable):
                self.device.close_table(owner)
            else:
                for thread in list(owner.callers):
                    owner.end(thread, completed=False)
                owner.close()
            self._uses.clear()

    # Each model is made when an event first mentions it

    def _owner(self, number: int) -> AnyModel:
        if number not in self._owners:
            name, size, page_size, *_ = self._trace.models[number]
            owner = self._open_table(size, name, page_size) if size else PagedModel(self._models, name)
            self._owners[number], self._model_numbers[owner] = owner, number
            for index in self._weights_of.get(number, ()):
                self._weights[index] = weight = self._new_weight(owner, index)
                self._weight_numbers[weight] = number, index
            if isinstance(owner, PagedModel):
                if self._trace.models[number].routed:
                    owner.arranger.note_routing()
                owner.arranger.lay_out()
                owner.compressor.meter.total_seconds += sum(each.stop for each in owner.weights) / _ADOPTING_RATE
        return self._owners[number]

    def _open_table(self, size: int, name: str, page_size: int) -> PageTable:
        with self.device.lock.changing():
            table = self.device.open_table(size, name, page_size if self._own_pages and page_size else None)
            table.belong_to(self)
            return table

    def _new_weight(self, owner: AnyModel, number: int) -> AnyWeight:
        entry = self._trace.weights[number]
        if isinstance(owner, PageTable):
            return owner.alloc(entry.nbytes, entry.name)
        weight = Weight(owner, entry.name, Plain(entry.nbytes, entry.skew), copy=None)
        weight.dtype = entry.compressed_bytes
        return owner.add(weight)

    def _first_use(self, event: Event) -> Use | RegionState:
        entry = self._trace.weights[event.subject]
        self._owner(entry.model)
        use: Use | AnyWeight = self._weights[event.subject]
        if isinstance(use, Weight):
            use.reuse = entry.reuse
            use = Use(use, event.offset, event.offset + event.nbytes)
            if event.nbytes == entry.slice_bytes:
                use.weight.model.cut_if_sliced(use)
        self._uses[event.subject, event.offset, event.nbytes] = use
        return use

    def _regions_of(self, event: Event) -> list[RegionState]:
        """Return the regions of a use, as far as it has any yet."""
        weight = self._weights.get(event.subject)
        if not isinstance(weight, Weight):
            return [weight] if weight and not weight.table.closed else []
        places = Use(weight, event.offset, event.offset + event.nbytes).places()
        return [place.region for place in places if place.region]

    # The methods of `Journal`

    def now_us(self) -> float:
        return self._backend.host - self.start_us

    def mapped(self, region: RegionState, pages: Sequence[int]) -> None:
        self._backend.spend("paging", self._backend.hardware.miss_us)
        self._has_mapped = True
        super().mapped(region, pages)

    def unmapped(self, table: PageTable, page: int, evicted: Sequence[RegionState], cause: str) -> None:
        self._backend.spend("paging", len(evicted) * self._backend.hardware.evict_us)
        super().unmapped(table, page, evicted, cause)

    def refused(self, region: RegionState) -> None:
        hardware = self._backend.hardware
        if not (region.is_above_watermark() or self.device.policy.has_put_off(region)):
            self._backend.spend("paging", hardware.refuse_us)
        if self._event.kind == "end":
            self._backend.spend("paging", _HEARD * hardware.refuse_us)

    def packed(self, use: Use) -> None:
        super().packed(use)
        self._missed = True

    def unpacked(self, use: Use) -> None:
        start, lasts = self._backend.latest_kernel
        self._backend.spent["packing"] -= lasts
        self._note_stall(start)
        self._backend.spent.clear()
        self._ready_us = start + lasts
        self.note_work("unpack", use, start - self.start_us, lasts)

    def prefetched(self, use: Use, *, streamed: bool) -> None:
        super().prefetched(use, streamed=streamed)
        self._backend.spend("paging", streamed * _GUESS * self._backend.hardware.stream_us)
        self.tally.prefetches += 1
        self.tally.unused.add((self._weight_numbers[use.weight][1], use.start))

    def copied(self, use: Use, *, streamed: bool) -> None:
        self.tally.unused.discard((self._weight_numbers[use.weight][1], use.start))
        start, lasts = self._backend.latest_copy
        self.note_copy(use, streamed, start - self.start_us, lasts)
        if not streamed:  # unless it is a prefetch, it is this use's miss
            event = self._event
            overlaps = use.start < event.offset + event.nbytes and event.offset < use.stop
            self._missed |= overlaps and self._weight_numbers[use.weight][1] == event.subject
