"""Uploads within a CUDA graph, on a branch of their own, so that each overlaps the work on resident weights.

They share one buffer, since a second would push as many bytes out. An upload starts when the last user of that
is done. It is quicker than the gather kernel, but the graph then has the address of the weight's host copy.
"""

import torch

from aimdo.backends.base import Backend
from aimdo.core.event_pool import EventPool


class Lane:
    """For the length of one capture, and for the work on the stream that is current when it is made."""

    def __init__(self, backend: Backend) -> None:
        self.is_taken = False
        self._backend, self._main, self._events = backend, backend.current_stream(), EventPool(backend)
        self._free, self._filled = self._events.take(), self._events.take()
        self._stream = backend.create_stream()
        self._buffer: torch.Tensor | None = None

    def take(self, nbytes: int) -> torch.Tensor | None:
        """Return the buffer, with at least that size, unless it is in use. `give_back` must follow."""
        if self.is_taken or self._backend.current_stream() != self._main:
            return None
        if self._buffer is None or self._buffer.nbytes < nbytes:
            self._buffer = None
            self._buffer = torch.empty(nbytes, dtype=torch.uint8, device=self._backend.name)
            self._backend.record(self._free, self._main)  # another tensor has had that memory until here
        self.is_taken = True
        return self._buffer

    def upload(self, address: int, source: int, nbytes: int) -> None:
        backend = self._backend
        backend.wait(self._stream, self._free)
        backend.upload(address, source, nbytes, self._stream)
        backend.record(self._filled, self._stream)
        backend.wait(self._main, self._filled)

    def give_back(self) -> None:
        if self.is_taken:
            self.is_taken = False
            self._backend.record(self._free, self._main)

    def close(self) -> None:
        """Call this when the capture has ended."""
        self._buffer = None
        self._events.close()
        self._backend.destroy_stream(self._stream)
