"""The records that traces and results consist of. docs/traces.md describes how they are saved."""

import math
from typing import Any, NamedTuple


class Hardware(NamedTuple):
    """The properties of a machine that affect paging."""

    name: str = "unknown"
    link: float = 25e9
    """Bytes a second from page-locked memory to the device."""
    budget: int = 0
    """What the process could hold on the device. 0 is unknown."""
    page_size: int = 32 << 20
    map_us: float = 60.0
    """The time to map one page. This and the next three are times on the host."""
    unmap_us: float = 60.0
    miss_us: float = 150.0
    """The time to grant a miss and queue its copy, without mapping its pages."""
    stream_us: float = 50.0
    """The time to pass one use through the ring."""
    overlaps: bool = True
    """Whether copies run beside the compute. On the host back end they do not."""
    unpack: float = 0.0
    """The plain bytes that a kernel unpacks in a second. 0 if there is no kernel, and so no compression."""
    evict_us: float = 0.0
    """The host's time to choose a victim and evict it, without unmapping its pages."""
    refuse_us: float = 0.0
    """The host's time for a policy to weigh a miss and refuse it. Above the watermark that takes none."""
    event_us: float = 0.0
    """The host's time for the event that follows each hit, as long as there are evictions."""


class Model(NamedTuple):
    name: str
    size: int = 0
    """Only a VBAR that was allocated by hand has this and `page_size`. It keeps its layout."""
    page_size: int = 0
    warm: bool = False
    """It had been called before the recording began."""
    absent: bool = False
    """It was `warm`, but none of it was resident."""
    routed: bool = False
    """It was known to be a mixture by the end of its first step. Otherwise that takes the pager a few."""


class Weight(NamedTuple):
    model: int
    name: str
    nbytes: int
    skew: int = 0
    """Bytes of padding before it, which keep its alignment."""
    reuse: float = 0.0
    """As in `WeightInfo`."""
    slice_bytes: int = 0
    """The size of a slice, if the weight is used a slice at a time, as fused experts are."""
    compressed_bytes: int = 0
    """Its size if it is compressed, or 0 if it cannot be. It is an estimate unless a policy has asked for it."""

    def part(self, offset: int, nbytes: int) -> str:
        is_slice = self.slice_bytes and nbytes <= self.slice_bytes + self.skew
        return f"{self.name}[{offset // self.slice_bytes}]" if is_slice else self.name


USES = ("use", "look")
"""A look is a use by anything but a layer, outside a call."""
MOST_EVENTS = 20_000_000  # in a trace that aimdo makes up
STEPS = ("begin", "end", "fail")
COMMANDS = ("prioritize", "deprioritize", "set_watermark", "set_watermark_limit", "evict", "release", "close")


class Event(NamedTuple):
    """One thing that the program asked for, and the time until the next, without paging."""

    kind: str
    """One of the three groups above, "edit", "hint", or "memory": torch and buffers now hold `nbytes`."""
    subject: int = 0
    """For a use or an edit, a weight. Otherwise a model."""
    offset: int = 0
    nbytes: int = 0
    host_us: float = 0.0
    device_us: float = 0.0
    waits: bool = False
    """The host then waited for the device."""
    thread: int = 0
    hint: str = ""
    """The keywords of `Pager.hint`, as JSON."""
    gathered: bool = False
    """A kernel picked this expert, without the host. Of one launch's uses, only the last has times."""
    grouped: bool = False
    """It was gathered for a grouped matmul, which needs room for the whole stack."""


DECISIONS = (
    "map",
    "unmap",
    "watermark",
    "evict",
    "upload",
    "stream",
    "stall",
    "ring",
    "torch",
    "compress",
    "pack",
    "unpack",
    "prefetch",
)
COMPRESSED = "compressed"
"""The `why` of a copy of compressed bytes."""


class Decision(NamedTuple):
    """One thing that the pager did."""

    kind: str
    at_us: float
    model: int = -1
    weight: int = -1
    offset: int = 0
    """The offset in the weight if there is one, and otherwise in the VBAR."""
    nbytes: int = 0
    lasts_us: float = 0.0
    why: str = ""
    address: int = -1
    """For a copy, where its bytes belong in the VBAR."""


class MappedPage(NamedTuple):
    """A page, and the time for which it stayed mapped."""

    model: int
    offset: int
    nbytes: int
    start_us: float
    stop_us: float


class Row(NamedTuple):
    """The figures of one `Result` in a `Comparison`."""

    policy: str
    budget: int
    seconds: float
    floor_seconds: float
    step_seconds: float
    stall_seconds: float
    uploaded_bytes: int
    hit_ratio: float
    byte_hit_ratio: float = math.nan
    used_bytes: int = 0
    floor_bytes: int = 0
    evictions: int = 0
    prefetches: int = 0
    wasted_prefetches: int = 0
    p90_seconds: float = math.nan
    p99_seconds: float = math.nan
    link_stall_seconds: float = math.nan
    mapping_stall_seconds: float = math.nan
    waiting_stall_seconds: float = math.nan
    paging_stall_seconds: float = math.nan
    packing_stall_seconds: float = math.nan
    steps: int = 0
    trace: str = ""
    settings: tuple[tuple[str, Any], ...] = ()
    """The name and the value of each setting that was swept."""
    error: str = ""
    """Why it could not run. Then its figures are NaN."""
