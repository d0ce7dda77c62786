"""A layout that knows where the time goes.

"spread" streams the same share of the bytes everywhere. But if one part of a model has many bytes for its
compute, as FLUX's double blocks have, the link falls behind there, and then idles in the rest. Streamed bytes
should be even over *time*.

So cut the step into two halves of equal time, order the weights of each half in the same way, and merge the
two orders so that both halves give up bytes at the same rate. Any prefix of the result is even over the
halves, the quarters, and so on. Time is estimated from the shapes of the first call, so the layout is the
same in every run.
"""

from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate

from aimdo.policy.view import WeightInfo
from aimdo.util.sizes import MiB

_MEMORY_BOUND = 256  # with less reuse than this, a matmul takes as long as reading the weight does
_WORTH_A_NEW_LAYOUT = 0.1  # the share of the bytes that must be unused, or outliers
_OUTSIZED = 144 * MiB  # the usual ring cannot hold two weights of this size
_FEW = 8
_UNDERSIZED = 12 * MiB  # the link copies this in about the time that the host spends on one streamed use


def even_over_time(weights: Sequence[WeightInfo]) -> list[WeightInfo]:
    """Return the used weights in their new order, or none if that order is not worth a new upload."""
    used = sorted((w for w in weights if w.first_use is not None), key=lambda w: w.first_use or 0)
    misplaced = _bytes(weights) - _bytes(used) + _bytes(_outliers(used))
    return _first_to_go(used)[::-1] if used and misplaced > _WORTH_A_NEW_LAYOUT * _bytes(weights) else []


def costly_first(order: list[WeightInfo]) -> list[WeightInfo]:
    """Move to the front the few weights that cost more than their bytes to stream, unless they go unused.

    One that is many times the usual size takes a ring of its size, which pushes as many bytes of others out. And
    a small one takes the host longer to stream than the link, so a model that is bound by launches waits for it.
    """
    sizes = sorted(weight.nbytes for weight in order)
    sizes = sizes[:-2] if len(sizes) > _FEW else sizes  # without the vocabulary tables, which can be most of it
    quartile = sizes[bisect(list(accumulate(sizes)), sum(sizes) // 4)] if any(sizes) else 0
    has_few_small = quartile >= _UNDERSIZED
    has_run = any(weight.first_use is not None for weight in order)

    def rank(weight: WeightInfo) -> int:
        if has_run and weight.first_use is None:
            return 2
        is_outsized = weight.nbytes > min(max(_OUTSIZED, 4 * quartile), 8 * quartile)
        return 0 if is_outsized else 1 if has_few_small and weight.nbytes < _UNDERSIZED else 2

    return sorted(order, key=rank)


def _time(weight: WeightInfo) -> float:
    return weight.nbytes * max(weight.reuse, _MEMORY_BOUND)


def _bytes(weights: Sequence[WeightInfo]) -> int:
    return sum(weight.nbytes for weight in weights)


def _outliers(weights: list[WeightInfo]) -> list[WeightInfo]:
    """Return the weights whose time for each byte is under half of the mean, or over twice."""
    nbytes, time = _bytes(weights), sum(map(_time, weights))
    return [weight for weight in weights if not 0.5 <= _time(weight) / weight.nbytes * nbytes / time <= 2]


def _first_to_go(weights: list[WeightInfo]) -> list[WeightInfo]:
    """Sort `weights`, which come in call order, by when they should be evicted."""
    if len(weights) == 1:
        return weights
    ends = list(accumulate(map(_time, weights)))
    middle = min(max(bisect(ends, ends[-1] / 2), 1), len(weights) - 1)
    rate: dict[WeightInfo, float] = {}  # the bytes per time that its half has given up when it goes
    for half in weights[:middle], weights[middle:]:
        given, time = 0, sum(map(_time, half))
        for weight in _first_to_go(half):
            rate[weight] = (given + weight.nbytes / 2) / time
            given += weight.nbytes
    return sorted(rate, key=rate.__getitem__)
