"""For how many seconds each part of compression holds up a model's calls, by estimate. `turns.py` paces by these.

The times are a quick host's. A slower one also takes longer over the first call, which pays for them.
`rate` is the packer's, and `room` is what the model's weights may take.
"""

from collections.abc import Collection

from aimdo.streaming.weight import Weight

_COUNT = _READ = 20e-6  # for each weight, as the next two are
_PLACE, _FIRST_USE = 10e-6, 80e-6
_NEW_GRAPH, _NEW_PAGE = 0.5, 100e-6  # to capture again, and to unmap and map a page


def of_survey(weights: Collection[Weight], room: int, rate: float) -> float:
    """Streamed weights are counted while the device waits for the link anyway."""
    return _COUNT * len(weights) + _resident_bytes(weights, room) / rate


def of_reading(weights: Collection[Weight]) -> float:
    """To fit a format to the counts of each."""
    return _READ * len(weights)


def of_change_in_place(weights: Collection[Weight], room: int, rate: float, wait_seconds: float) -> float:
    """The next call still waits for the link, which hides some of its packing and unpacking."""
    next_call = max(_FIRST_USE * len(weights) - wait_seconds / 2, 0.0)
    return _PLACE * len(weights) + 2 * _resident_bytes(weights, room) / rate + next_call


def of_new_layout(absent: Collection[Weight], room: int, page_size: int, link: float, *, has_graph: bool) -> float:
    """The `absent` weights are uploaded, and their packed copies are page-locked and sent back."""
    nbytes = room + 3 * sum(weight.stop for weight in absent)
    return nbytes / link + room // page_size * _NEW_PAGE + _NEW_GRAPH * has_graph


def _resident_bytes(weights: Collection[Weight], room: int) -> int:
    return min(sum(weight.stop for weight in weights), room)
