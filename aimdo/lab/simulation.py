"""`aimdo.simulate`: check the arguments, replay the trace, and summarize the result."""

from __future__ import annotations

import math
import os
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

from aimdo.errors import NoRoom
from aimdo.lab import exports
from aimdo.lab.cards import parse_link
from aimdo.lab.floor import floor
from aimdo.lab.gathers import without_kernel
from aimdo.lab.history import History
from aimdo.lab.records import USES, Decision, Event
from aimdo.lab.replay import Replay, Step
from aimdo.lab.tally import Stalls
from aimdo.lab.trace import Trace, finished
from aimdo.lab.virtual import granularity
from aimdo.lab.warmup import first_steps, warm_up
from aimdo.policy.naming import Named, name_of, private_copy
from aimdo.settings import Settings
from aimdo.util.display import Table
from aimdo.util.sizes import KiB, Size, format_size, parse_size, round_up

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class TooSmall(ValueError):
    """A trace cannot run in a budget."""


@dataclass(repr=False, kw_only=True)
class Result(History):
    """What `aimdo.simulate` predicts."""

    policy: str
    budget: int
    seconds: float
    floor_seconds: float
    """No policy can be quicker."""
    stall_seconds: float
    """How long the compute waited for paging."""
    uploaded_bytes: int
    hit_ratio: float
    """The share of the uses that found their weight resident."""
    steps: list[Step]
    floor_bytes: int = 0
    """No policy can upload less."""
    used_bytes: int = 0
    byte_hit_ratio: float = 0.0
    """The share of `used_bytes` that was resident."""
    evictions: int = 0
    prefetches: int = 0
    wasted_prefetches: int = 0
    """Those that were evicted or overwritten before a use, or never had one."""
    stalls: Stalls = field(default_factory=Stalls)
    """`stall_seconds`, by cause."""
    _computed: list[tuple[float, float, Event]] = field(default_factory=list)

    @property
    def step_seconds(self) -> float:
        """The time of the median step, or of the whole run if it has no steps."""
        return statistics.median([step.seconds for step in self.steps] or [self.seconds])

    def percentile(self, percent: float) -> float:
        """Return the least time that this percentage of the steps keep within."""
        if not 0 <= percent <= 100:
            raise ValueError(f"a percentile is from 0 to 100, not {percent!r}.")
        seconds = sorted([step.seconds for step in self.steps] or [self.seconds])
        return seconds[max(math.ceil(percent * len(seconds) / 100) - 1, 0)]

    def plot(self, kind: str = "residency", step: int = -1) -> Figure:
        """Return a matplotlib figure: "residency", "memory", "experts", or the "timeline" of one `step`."""
        if kind != "timeline":
            uses = [event for _, _, event in self._computed]
            return self._plot(kind, self.budget, uses, f"{self.policy} in {format_size(self.budget)}")
        from aimdo.lab import plots

        ends = [0.0, *accumulate(each.seconds for each in self.steps)] if self.steps else [0.0, self.seconds]
        if not -len(ends) < step < len(ends) - 1:
            raise ValueError(f"there is no step {step}: this result has {len(ends) - 1}.")
        start_us, stop_us = ends[:-1][step] * 1e6, ends[1:][step] * 1e6
        return plots.timeline([*self.decisions, *self._compute()], start_us, stop_us, self.policy, self.budget)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline for ui.perfetto.dev or chrome://tracing."""
        exports.perfetto(Path(path).expanduser(), self, self._compute())

    def _compute(self) -> Iterator[Decision]:
        for start, lasts, event in self._computed:
            yield Decision("compute", start, self.weights[event.subject].model, *event[1:4], lasts)

    def _end_us(self) -> float:
        return max(self.seconds * 1e6, super()._end_us())

    def _table(self) -> Table:
        title = (
            f"{self.policy} in {format_size(self.budget)}: {self.seconds:.3f} s, floor {self.floor_seconds:.3f} s"
        )
        causes = ", ".join(f"{name} {each:.3f}" for name, each in self.stalls._asdict().items() if each >= 5e-4)
        note = (
            f"{len(self.steps)} steps of {self.step_seconds * 1e3:.1f} ms, {self.stall_seconds:.3f} s of stalls"
            f"{causes and f' ({causes})'}, "
            f"hit ratio {self.hit_ratio:.2f}"
        )
        return Table(title, self._rows_by_model(), note)


def simulate(
    trace: Trace | str | os.PathLike[str],
    policy: Named = "auto",
    budget: Size | None = None,
    *,
    page_size: Size | None = None,
    link: Size | None = None,
    speed: float = 1.0,
    warm: bool = True,
    compress: bool | None = None,
    skip: int = 0,
    gather: bool = True,
) -> Result:
    """Predict a run under another policy, budget or machine. What is left out is as it was recorded.

    Args:
        trace: A trace, or what `Trace.load` takes.
        policy: As in `init`, or "belady". An object is copied, and stays as it is.
        budget: A size. "50%" is that share of the weights, on top of torch's own memory.
        link: "pcie3", "pcie4", "pcie5", or a size a second, such as "12GB".
        speed: How many times as fast the device computes.
        warm: Whether models that had run before the recording are warmed up.
        compress: As in `init`. `None` is `False` for a trace from a device that has no kernels.
        skip: How many of the first steps are replayed, but not counted. A policy can learn from them.
        gather: If false, the host waits for the routing even where the trace has a kernel gather the experts.
    """
    trace = finished(trace)
    if isinstance(speed, bool) or not isinstance(speed, int | float) or not 0 < speed < math.inf:
        raise ValueError(f"`speed` is a positive number, not {speed!r}.")
    hardware = trace.hardware if link is None else trace.hardware._replace(link=parse_link(link), overlaps=True)
    page_bytes = parse_size(hardware.page_size if page_size is None else page_size, "page_size")
    if page_bytes % (4 * KiB):
        raise ValueError(f"`page_size` must be a multiple of 4 KiB, and {page_bytes} is not.")
    nbytes = budget_bytes(trace, budget)
    settings = Settings().updated(budget=nbytes, headroom=0, policy=private_copy(policy), page_size=page_bytes)
    settings = settings.updated(compress=False if compress is None and not hardware.unpack else compress)
    may_compress = settings.compress is not False and any(weight.compressed_bytes for weight in trace.weights)
    if speed != 1 and (not trace.hardware.overlaps or trace.hardware.name == "cpu"):  # the host was the device
        trace = replace(trace, events=[event._replace(host_us=event.host_us / speed) for event in trace.events])
    skipped = first_steps(trace, skip)
    events, before = trace.events[skipped:], trace.events[:skipped]
    warm_models = {n for n, model in enumerate(trace.models) if skip or (warm and model.warm and not model.absent)}

    replay = Replay(trace, hardware, settings, speed, own_pages=page_size is None)
    has_kernel = gather and not (replay.device.policy.prefetches or replay.device.future)
    _check_budget(trace, nbytes, page_bytes, has_kernel)
    played = (warm_up(trace, may_compress=may_compress) if warm else []) + before, events
    try:
        replay.run(*(played if has_kernel else without_kernel(trace, *played)))
    except NoRoom:
        protected = sum(table.limit * table.page_size for table in replay.device.ranking.open())
        raise TooSmall(
            f"a budget of {format_size(nbytes)} is too small for this trace: nothing is left to evict, with "
            f"{format_size(protected)} protected by set_watermark_limit()."
        ) from None
    tally = replay.tally
    held = [event._replace(host_us=0, device_us=0, waits=False) for event in before if event.kind == "memory"][-1:]
    least = floor(trace, held + events, hardware.link, speed, nbytes, warm_models, may_compress)
    return Result(
        models=list(trace.models),
        weights=list(trace.weights),
        decisions=replay.decisions,
        policy=name_of(settings.policy),
        budget=nbytes,
        seconds=replay.elapsed_us / 1e6,
        floor_seconds=least.seconds,
        floor_bytes=least.nbytes,
        used_bytes=tally.used_bytes,
        byte_hit_ratio=tally.hit_bytes / max(tally.used_bytes, 1),
        evictions=sum(each.kind == "evict" for each in replay.decisions),
        prefetches=tally.prefetches,
        wasted_prefetches=tally.prefetches - tally.useful_prefetches,
        stalls=tally.stalls,
        stall_seconds=sum(each.lasts_us for each in replay.decisions if each.kind == "stall") / 1e6,
        uploaded_bytes=replay.uploaded_bytes,
        hit_ratio=tally.hits / max(tally.uses, 1),
        steps=replay.steps,
        _computed=replay.computed,
    )


def _most_held(trace: Trace) -> int:
    return max((event.nbytes for event in trace.events if event.kind == "memory"), default=0)


def budget_bytes(trace: Trace, budget: Size | None) -> int:
    if isinstance(budget, str) and (share := re.fullmatch(r"\s*(\d{1,6}(\.\d{1,6})?)\s*%\s*", budget)):
        return _most_held(trace) + int(float(share[1]) / 100 * sum(weight.nbytes for weight in trace.weights))
    return trace.hardware.budget or 1 << 50 if budget is None else parse_size(budget, "budget")


def _room_needed(trace: Trace, has_kernel: bool) -> list[int]:
    """Return each weight's bytes that are needed at once. A kernel reads experts from RAM, which takes no room."""
    needs = [0 if weight.slice_bytes else weight.nbytes for weight in trace.weights]
    for event in trace.events:
        if event.grouped:
            needs[event.subject] = trace.weights[event.subject].nbytes
        elif event.kind in USES and not (event.gathered and has_kernel):
            needs[event.subject] = max(needs[event.subject], event.nbytes)
    return needs


def _check_budget(trace: Trace, nbytes: int, page_bytes: int, has_kernel: bool) -> None:
    held = _most_held(trace)
    pairs = zip(_room_needed(trace, has_kernel), trace.weights, strict=True)
    paged = (need + weight.skew for need, weight in pairs if need and not trace.models[weight.model].size)
    largest = round_up(max(paged, default=0), granularity(page_bytes))
    if nbytes < max(held + largest, 1):
        raise TooSmall(
            f"a budget of {format_size(nbytes)} is too small for this trace: torch holds {format_size(held)}, "
            f"and the largest weight needs {format_size(largest)}."
        )
