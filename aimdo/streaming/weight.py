"""A weight, the places that it has on the device, and its uses."""

import weakref
from collections.abc import Sequence
from typing import Any, Generic

from typing_extensions import NamedTuple, TypeVar

from aimdo.core.page_table import ALIGNMENT, RegionState
from aimdo.streaming.encoding import Encoding
from aimdo.util.sizes import touched


class Place:
    """A region for some bytes of a weight, and what that region holds."""

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop = start, stop
        self.region: RegionState | None = None
        # Its contents are right while the region's signature and the weight's count of edits are these.
        self.signature: int | None = None
        self.version = 0
        self.stream: int | None = None  # the stream that has waited for the upload

    @property
    def is_filled(self) -> bool:
        """Whether its region has kept what was last put there."""
        return bool(self.region and self.signature and self.signature == self.region.signature)


class Pins:
    """The pinned regions of some slices. To a user of the weight it looks like the one region of the whole."""

    def __init__(self, address: int, regions: list[RegionState]) -> None:
        self.address, self.regions = address, regions

    def unpin(self) -> None:
        while self.regions:
            self.regions.pop().unpin()


class Weight(Place):
    """Bytes that wait on the host, where they are authoritative, and that have a region on the device."""

    def __init__(self, model: Any, name: str, encoding: Encoding, copy: Any) -> None:
        super().__init__(0, encoding.nbytes)
        self.model = model  # its `PagedModel`, which it keeps alive
        self.name, self.encoding = name, encoding
        self.copy = copy  # what the `Source` knows it by
        self.dtype: Any = None  # what the `Packer` knows its values by
        self.identity = object()  # names it without keeping it alive
        self.slices: list[Place] = []  # these have the regions instead, if it is used a slice at a time
        self.first_use: int | None = None  # these two are as in `WeightInfo`
        self.reuse = 0.0
        self.streamed = False  # at its latest use
        self.is_looked_up = False  # only embedding layers have it
        self.changes = 0  # grows whenever a place of it is filled, distrusted or given another region
        self.kept_pins: Pins | None = None  # those that outlast an operation, until the model's call ends
        self._old_regions: list[RegionState] = []  # those of an earlier layout that were pinned at its end

    @property
    def is_table(self) -> bool:
        """Whether only rows of it are needed, so that it need not fit, and is the first to go."""
        return self.is_looked_up and not self.reuse

    def edits(self) -> int:
        """Return a number that changes with each edit of the host copy."""
        return 0

    def host_copy(self) -> Any:
        """Return the host copy, for a transfer."""
        return self.copy

    def stored_copy(self) -> Any:
        """Return the host copy that uploads come from."""
        return self.encoding.copy or self.host_copy()

    @property
    def places(self) -> Sequence[Place]:
        return self.slices or [self]

    def is_in_place(self) -> bool:
        """Return whether all of it is resident, with the right contents."""
        edits = self.edits()
        return all(
            (region := place.region)
            and region.resident
            and (region.signature, edits) == (place.signature, place.version)
            for place in self.places
        )

    def assign(self, place: Place, region: RegionState) -> None:
        place.region, region.owner = region, weakref.ref(self)
        self.changes += 1

    def regions(self) -> list[RegionState]:
        """Return all the regions that an operation may have pinned for it."""
        return self._old_regions + [place.region for place in self.places if place.region]

    def leave_regions(self) -> None:
        self._old_regions, self.streamed = [region for region in self.regions() if region.pins], False
        self.changes += 1
        for place in self, *self.slices:
            place.region = None

    def place_in(self, region: RegionState) -> Place | None:
        """Return the place that has `region`, unless the weight has moved to another layout."""
        places, part = self.places, region.part
        return places[part] if part < len(places) and places[part].region is region else None

    def base(self) -> int:
        """Return the address at which its regions begin."""
        region = self.places[0].region
        assert region is not None
        return region.address


W = TypeVar("W", bound=Weight, default=Weight, covariant=True)


class Use(NamedTuple, Generic[W]):
    """One operation's need for some bytes of a weight."""

    weight: W
    start: int
    stop: int

    def places(self) -> Sequence[Place]:
        if not (slices := self.weight.slices):
            return [self.weight]
        under = touched(self.start, self.stop, slices[0].stop)
        return slices[under.start : under.stop]

    def sent_span(self) -> tuple[int, int]:
        return self.weight.encoding.sent.stored_span(self.start, self.stop)

    def uncompressed_span(self) -> tuple[int, int]:
        return self.weight.encoding.uncompressed.stored_span(self.start, self.stop)

    def lead(self) -> int:
        """Return how far past an aligned address an operation finds its bytes."""
        return (self.weight.encoding.skew + self.start) % ALIGNMENT

    def will_be_streamed(self) -> bool:
        weight, region = self.weight, self.weight.region
        if weight.slices:  # which of them is next is up to a router
            return weight.streamed and self.stop - self.start == weight.stop
        return region is not None and not region.resident and (weight.streamed or region.is_above_watermark())
