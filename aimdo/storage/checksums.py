"""Checksums of the bytes of a file that have been used. They tell an overwrite from a mere `touch`."""

import sys
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import xxhash


def checksum(parts: Iterable[memoryview]) -> int:
    state = xxhash.xxh3_64()
    for part in parts:
        state.update(part)  # without the GIL
    return state.intdigest()


class Span(NamedTuple):
    start: int
    stop: int
    checksum: int


class Checksums:
    """The spans of each key, by their offsets in the file. A byte is hashed once, however it is read later.

    Threads need no lock: in a race, two spans may overlap, but a byte that is not covered never counts as covered.
    """

    def __init__(self) -> None:
        self._spans: dict[str, list[Span]] = {}
        self._differing: list[tuple[str, Span]] = []

    def add(self, key: str, span: Span) -> None:
        insort(self._spans.setdefault(key, []), span)

    def gaps(self, key: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield the start and stop of each part that no span covers."""
        spans = self._spans.get(key, [])
        index = max(0, bisect_right(spans, (start, sys.maxsize)) - 1)
        while start < stop and index < len(spans) and (span := spans[index]).start < stop:
            if start < span.start:
                yield start, span.start
            start, index = max(start, span.stop), index + 1
        if start < stop:
            yield start, stop

    def match(self, compute: Callable[[str, int, int], int]) -> bool:
        """Return whether `compute(key, start, stop)` gives each checksum again. The last mismatch goes first."""
        if any(compute(key, span.start, span.stop) != span.checksum for key, span in self._differing):
            return False
        for key, spans in self._spans.copy().items():
            for span in spans.copy():
                if compute(key, span.start, span.stop) != span.checksum:
                    self._differing = [(key, span)]
                    return False
        return True
