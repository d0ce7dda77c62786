"""What the engine asks of the host side. `storage.Store` provides it, and so does the simulator."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from aimdo.streaming.weight import Use


class Source(Protocol):
    """A `copy` is the host copy of a weight, and a `cache` is a model's part of the RAM. Offsets are as stored."""

    def new_cache(self, name: str, callers: set[int]) -> Any: ...
    def add(self, copy: Any) -> None: ...
    def remove(self, copy: Any) -> bool:
        """Forget a copy, within a change. Return whether `release` has anything to give back on its account."""

    def upload(self, copy: Any, start: int, nbytes: int, address: int, stream: int, streamed: bool) -> None: ...
    def make_locked(self, copy: Any) -> bool:
        """Bring all of a copy into page-locked RAM if that is allowed. Return whether it is there."""

    def locked_address(self, copy: Any) -> int | None:
        """Return where kernels can read a copy, if it is in page-locked RAM."""

    def can_lock(self, copies: Sequence[Any]) -> bool:
        """Return whether `make_locked` can be expected to succeed for all of them together."""

    def expect(self, uploads: Iterable[tuple[Any, int, int]]) -> None: ...
    def first_difference(self, copy: Any, start: int, nbytes: int, address: int) -> int | None: ...
    def begin_call(self, cache: Any) -> None: ...
    def end_call(self, cache: Any) -> None: ...
    def release(self, cache: Any) -> None: ...
    def apply_host_budget(self) -> None: ...
    def close(self) -> None: ...


def upload(source: Source, use: Use, base: int, stream: int, *, streamed: bool) -> None:
    """Queue the copy of a use's stored bytes, to where they lie if the weight's region begins at `base`."""
    weight, start, stop = use
    address = weight.encoding.stored_at(base, start, stop)
    source.upload(weight.stored_copy(), *use.stored_span(), address, stream, streamed)
