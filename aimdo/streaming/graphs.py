"""Replay a CUDA graph: put in place what its captures need, and launch it."""

from collections.abc import Callable, Sequence

from aimdo.errors import NoRoom
from aimdo.pager import prefetch
from aimdo.streaming.captures import Capture, end_of
from aimdo.streaming.model import PagedModel
from aimdo.streaming.weight import Use
from aimdo.util.sizes import format_size


def replay(captures: Sequence[tuple[PagedModel, Capture]], launch: Callable[[], None]) -> None:
    """Call `launch` with everything in place for some models' captures, within a call of each."""
    streamer = captures[0][0].streamer
    device, stream = streamer.device, streamer.device.backend.current_stream()
    pinned: list[Use] = []
    try:
        for is_pinned in False, True:
            for model, capture in captures:
                if is_pinned:
                    _pin(model, capture, pinned)
                for weight in capture.read_from_host():
                    streamer.source.make_locked(weight.stored_copy())
                capture.check(model)
            with device.mutex:
                is_quiet = device.has_silent_hits and device.budget.trusted_until
                if (is_pinned or is_quiet) and all(capture.is_ready(stream) for _, capture in captures):
                    launch()
                    for model, capture in captures:
                        capture.note_replay(model, stream, is_counted=is_pinned)
                    device.budget.poll(has_deferred_work=False)  # for the next replay, while the device is busy
                    return
        for model, capture in captures:
            model.captures.renew_if_due(model)
            capture.check(model)
        raise _no_room(captures[0][0], "weights that are neither resident nor in page-locked RAM")
    finally:
        streamer.recover(pinned)


def _pin(model: PagedModel, capture: Capture, pinned: list[Use]) -> None:
    """Pin the direct weights, and those others that RAM cannot serve."""
    source = model.streamer.source
    for weight in [*capture.direct, *capture.tables.values()]:
        model.check_encoding(weight)
    uses = sorted(capture.direct.values(), key=lambda use: end_of(use.weight))
    for weight in set(capture.tables.values()):
        if weight.encoding.is_doubted or not source.make_locked(weight.stored_copy()):
            uses.append(Use(weight, 0, weight.stop))
    for use in uses:
        pinned.append(use)
        if not (model.pin_for_graph(use) or _insist(model, use)):
            raise _no_room(model, f"{use.weight.name!r} ({format_size(use.weight.encoding.stored_bytes)})")


def _insist(model: PagedModel, use: Use) -> bool:
    """Pin a weight that the policy has refused, with all the room that can be had."""
    device = model.device
    regions = [place.region for place in use.places() if place.region]
    device.clear_the_way(regions[0].table)
    return all(prefetch(device, region, admitted=True) for region in regions) and bool(model.pin_for_graph(use))


def _no_room(model: PagedModel, what: str) -> NoRoom:
    return NoRoom(
        f"a CUDA graph of {model.name} needs {what} on {model.device.name}, and there is no room: "
        f"{model.device.budget.describe()}. Capture it again, or raise `budget` or `host_budget`."
    )
