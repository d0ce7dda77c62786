"""What a CUDA graph needs of a model's weights.

A weight is *direct* if the graph has the address of its region. It must then be resident for every replay. Any
other weight is copied by a kernel in the graph, through an address table, from wherever it lies at the time.
Where that is sure to be RAM, and the graph can be captured again, it is *uploaded* from its host copy instead.
"""

from __future__ import annotations

import math
import weakref
from contextlib import suppress
from typing import Any

from aimdo.core.last_users import Readers
from aimdo.errors import NoRoom
from aimdo.pager import count_use
from aimdo.streaming.address_table import AddressTable
from aimdo.streaming.weight import Use, Weight

_DIRECT_SHARE = 7 / 8  # of the room. The rest can go to activations without any harm to a graph
_MOST_GAINS = 3  # how often graphs are captured again only to be faster


class Capture:
    """The needs of one graph. It is *renewable* if torch.compile has made it, and will capture it again."""

    def __init__(self, model: Any, is_renewable: bool) -> None:
        self.is_renewable, self.outdated_because = is_renewable, ""
        self.is_partial, self.settings = not model.arranger.fits(), model.device.settings
        self.direct: dict[Weight, Use] = {}
        self.tables: dict[AddressTable, Weight] = {}
        self.uploads: dict[Weight, object] = {}  # each with the state of its host copy
        self.reach = 0  # the end of the last direct weight
        self.first_upload = math.inf  # the end of the first uploaded one
        self._readers: Readers = model.captures.readers
        self._ready_in = -1, 0, 0  # the state in which the direct weights were last found in place

    def add_direct(self, weight: Weight) -> None:
        self.direct[weight] = Use(weight, 0, weight.stop)
        self.reach = max(self.reach, end_of(weight))

    def add_upload(self, weight: Weight) -> None:
        self.uploads[weight] = _host_state(weight)
        self.first_upload = min(self.first_upload, end_of(weight))

    def uses(self, weight: Weight) -> bool:
        return weight in self.direct or weight in self.uploads or weight in self.tables.values()

    def read_from_host(self) -> list[Weight]:
        return [*self.uploads, *(weight for table, weight in self.tables.items() if table.needs_host)]

    def outdate(self, cause: str) -> None:
        self.outdated_because = self.outdated_because or cause
        self.direct, self.tables, self.uploads = {}, {}, {}

    def has_uploads_in_place(self) -> bool:
        return all([_host_state(weight) == state for weight, state in self.uploads.items()])  # noqa: C419

    def check(self, model: Any) -> None:
        if self.outdated_because:
            raise RuntimeError(
                f"this CUDA graph uses weights of {model.name}, and {self.outdated_because} since it was "
                "captured. Capture it again."
            )

    def is_ready(self, stream: int) -> bool:
        """Return whether a replay can be launched now. The caller holds the pager's mutex until it has been."""
        state = self._readers.evictions, stream, sum([weight.changes + weight.edits() for weight in self.direct])
        if state != self._ready_in:
            if not all(self._is_in_place(weight, stream) for weight in self.direct):
                return False
            self._ready_in = state
        return self.has_uploads_in_place() and all(table.update(w, stream) for table, w in self.tables.items())

    def _is_in_place(self, weight: Weight, stream: int) -> bool:
        edits = weight.edits()
        for place in weight.places:
            region = place.region
            if not (region and region.resident and region.signature == place.signature):
                return False
            if place.stream != stream or place.version != edits:
                return False
            self._readers.join(region)
        return True

    def is_resident(self) -> bool:
        """Return whether the direct weights are."""
        is_as_before = self._ready_in[0] == self._readers.evictions
        return is_as_before or all(weight.region and weight.region.resident for weight in self.direct)

    def has_room(self, model: Any) -> bool:
        """Return whether its direct weights can be resident, and the others page-locked."""
        has_host = model.device.settings is self.settings or model.can_lock(set(self.read_from_host()))
        return has_host and (self.is_resident() or self.reach <= model.arranger.capacity())

    def note_replay(self, model: Any, stream: int, *, is_counted: bool) -> None:
        device = model.device
        device.users.add(self._readers, stream)
        if device.users.is_recording:
            device.users.record(self._readers, stream)
        for place in [] if is_counted else [place for weight in self.direct for place in weight.places]:
            assert place.region is not None
            count_use(device, place.region)
        for weight in self.uploads:
            device.counters.uploaded_bytes += weight.encoding.sent.stored_bytes
            if weight.region:
                count_use(device, weight.region)
        for table, weight in self.tables.items():
            model.routing.note_launch(weight, table, stream)


class Captures:
    """Those of one model, for as long as their graphs live. Its callers hold the streamer's lock."""

    def __init__(self) -> None:
        self.generation = 0  # grows when the renewable ones must be captured again
        self._by_graph: weakref.WeakKeyDictionary[object, Capture] = weakref.WeakKeyDictionary()
        self._gains = 0
        self._room_for_copies = 0
        self.readers = Readers()  # the replays, which use direct weights without a pin

    def get(self, graph: object) -> Capture | None:
        return self._by_graph.get(graph)

    def add(self, graph: object, capture: Capture) -> Capture:
        self._by_graph[graph] = capture
        return capture

    def _current(self, *, renewable: bool) -> list[Capture]:
        captures = self._by_graph.values() if self._by_graph else ()
        return [each for each in captures if each.is_renewable == renewable and not each.outdated_because]

    @property
    def keep_layout(self) -> bool:
        """Whether a graph that nobody will capture again has addresses of the present layout."""
        return any(capture.direct for capture in self._current(renewable=False))

    @property
    def has_fixed_graph(self) -> bool:
        """Whether a graph that nobody will capture again counts on the present encodings."""
        return bool(self._current(renewable=False))

    @property
    def has_graph(self) -> bool:
        return bool(self._by_graph)

    def uploads(self, weight: Weight) -> bool:
        """Return whether a graph has the address of the weight's host copy."""
        return any(weight in capture.uploads for capture in self._current(renewable=True))

    def outdate(self, cause: str, weight: Weight | None = None) -> None:
        """Note that one weight is no longer what graphs have captured, or else that all regions have moved."""
        for capture in self._current(renewable=False) + self._current(renewable=True):
            if capture.uses(weight) if weight else capture.direct:
                self._outdate(capture, cause)

    def close(self, cause: str) -> None:
        for capture in list(self._by_graph.values()):
            self._outdate(capture, cause)

    def renew_if_due(self, model: Any) -> None:
        """Have graphs captured again if their direct weights no longer fit, or if more could be direct now."""
        for capture in self._current(renewable=True):
            is_gain = capture.is_partial and self._gains < _MOST_GAINS and self._would_gain(model, capture)
            if not capture.has_uploads_in_place():
                self._gains += 1  # so that a model whose RAM comes and goes is soon left with gathers
                return self._outdate(capture, "a weight has moved in RAM")
            if is_gain or not capture.has_room(model):
                self._gains += is_gain
                return self._outdate(capture, "the room for its weights has changed")
            capture.settings = model.device.settings
        return None

    def _would_gain(self, model: Any, capture: Capture) -> bool:
        arranger = model.arranger
        return bool(arranger.fits() or capture.first_upload <= arranger.capacity() * _DIRECT_SHARE)

    def make_room_for_copies(self, model: Any) -> None:
        """Call this before a capture, during which nothing can be evicted. It may need two copies at a time."""
        self._room_for_copies, device = 0, model.device
        if (tenant := device.budget.tenant) and model.table and not model.arranger.fits():
            reach = self.direct_bytes(model)
            copied = [each for each in model.weights if not (each.is_table or _lies_within(each, reach))]
            largest = max((each.stop // len(each.places) for each in copied), default=0)
            self._room_for_copies = max(2 * largest, tenant.segment)
            # The graph takes as much as recent steps did, unless one was the prompt for which the ring is kept.
            for_torch = 0 if device.staging.size else device.budget.room - device.budget.room_for_weights
            with suppress(NoRoom):  # the graph may have none of this model's weights
                device.evictor.make_room(self._room_for_copies + for_torch, lambda: None, "a CUDA graph")

    def direct_bytes(self, model: Any) -> float:
        """Return how much of the model's layout a graph can count on being resident."""
        capacity: int = model.arranger.capacity()
        if model.arranger.fits():
            return capacity
        beside_copies: int = model.device.capacity(model.table, less=self._room_for_copies)
        return min(capacity * _DIRECT_SHARE, beside_copies)

    def can_upload(self, capture: Capture, weight: Weight) -> bool:
        """Return whether a graph can count on a weight being only in page-locked RAM.

        The start of a call may move it there. So that must come before the compiler asks whether to capture again.
        """
        region = weight.region
        is_renewed = capture.is_renewable and weight.model.callers and self._gains < _MOST_GAINS
        if not (is_renewed and region and _host_state(weight)):
            return False
        return (
            not (region.resident or region.table.is_routed) and end_of(weight) > weight.model.arranger.capacity()
        )

    def _outdate(self, capture: Capture, cause: str) -> None:
        if capture.is_renewable and not capture.outdated_because:
            self.generation += 1
            for other in self._current(renewable=True):
                other.outdate(cause)
        capture.outdate(cause)


def end_of(weight: Weight) -> int:
    region = weight.places[-1].region
    assert region is not None
    return region.pages.stop * region.table.page_size


def _host_state(weight: Weight) -> object:
    """Return a value that stays the same while a weight is page-locked at one address, and otherwise `None`."""
    copy = weight.stored_copy()
    is_there = weight.model.streamer.source.locked_address(copy) and not weight.encoding.is_doubted
    return (copy.address, copy.unlocks) if is_there else None


def can_be_direct(weight: Weight) -> bool:
    """Return whether a graph can count on a weight being resident."""
    model = weight.model
    return model.table is not None and _lies_within(weight, model.captures.direct_bytes(model))


def _lies_within(weight: Weight, nbytes: float) -> bool:
    region = weight.places[-1].region
    return region is not None and region.table.addresses.is_virtual and end_of(weight) <= nbytes
