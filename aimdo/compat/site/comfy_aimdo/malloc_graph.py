"""Allocation is left to torch, whose cache gives a loop the same addresses again. So a graph records nothing."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aimdo.compat import state


class MallocGraph:
    peak_used = virtual_bytes = physical_bytes = rogue_count = 0

    def __init__(self, stream: Any) -> None:
        card = state.cards.get(stream.device.index or 0)
        self._pauses: weakref.WeakSet[object] = card.device.backend.pauses if card else weakref.WeakSet()

    def pause(self, sync: bool = False) -> None:
        """With `sync`, the caller has waited for the device, and eviction does not: a capture will begin."""
        if sync:
            self._pauses.add(self)

    def resume(self, sync: bool = False) -> None:
        if sync:
            self._pauses.discard(self)

    def abort(self) -> None:
        self._pauses.discard(self)

    def push(self, name: str | None = None) -> None:
        pass

    def pop(self) -> bool:
        """Whether the pass has left its recording."""
        return False

    def iterate(self, name: str | None = None) -> bool:
        return False

    @contextmanager
    def use_stream(self, stream: Any) -> Iterator[None]:
        yield


def record(stream: Any, assert_graph_breaks: bool = False) -> MallocGraph:
    return MallocGraph(stream)
