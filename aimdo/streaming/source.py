"""What the engine asks of the host side. `storage.Store` provides it, and so does the simulator."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from aimdo.streaming.encoding import Encoding
from aimdo.streaming.weight import Use, Weight


class Codec(Protocol):
    """Packs and unpacks parts of one weight that lie side by side, on the current stream."""

    packed_size: int  # of one part

    def fits(self, counts: Any) -> bool:
        """Return whether parts with these counts of exponents can be packed too."""

    def pack(self, plain: int, packed: int, parts: int) -> None: ...
    def unpack(self, packed: int, plain: int, parts: int) -> None: ...


class Packer(Protocol):
    """The work on the device that compression needs. It goes on the current stream."""

    OutOfMemory: Any  # the exception
    is_quick: bool  # it has kernels, as far as is known

    @property
    def rate(self) -> float:
        """The plain bytes that it unpacks in a second."""

    def can_work(self) -> bool:
        """Return whether this thread is free of whatever would record or change that work."""

    def estimate(self, weight: Weight, parts: int) -> int:
        """Return the likely size of a weight that is compressed in that many parts."""

    def prepare(self, weights: Iterable[Weight], *, waits: bool) -> bool:
        """Build the kernels for some weights, in the background unless it `waits`. Return whether that is over."""

    @property
    def is_building(self) -> bool: ...
    def new_counts(self, rows: int) -> Any: ...
    def count(self, weight: Weight, size: int, address: int, counts: Any, rows: range) -> None:
        """Count the exponents in parts of `size` bytes, each into a row."""

    def read_counts(self, counts: Any, stream: int) -> Any: ...
    def codec(self, weight: Weight, parts: int, counts: Any, row: int) -> Codec: ...
    def temporary(self, nbytes: int, lead: int = 0, within: int = 0) -> int:
        """Do as `backends.tensors.temporary`."""

    def move(self, target: int, source: int, nbytes: int) -> None: ...


class Source(Protocol):
    """A `copy` is the host copy of a weight, and a `cache` is a model's part of the RAM. Offsets are as stored."""

    @property
    def read_seconds(self) -> float:
        """How long uploads have waited for files so far."""

    @property
    def packer(self) -> Packer: ...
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

    def has_room_to_pack(self, plain: Any, nbytes: int) -> bool:
        """Return whether RAM has room for a packed copy of `plain`, which may have been evicted for that."""

    def new_packed(self, plain: Any, nbytes: int) -> Any:
        """Return a packed copy, within a change. It has to be warmed, locked and filled."""

    def warm_packed(self, copy: Any) -> None:
        """Have threads work on a packed copy until it `is_ready`, and can be locked quickly."""

    @property
    def locking_rate(self) -> float:
        """The bytes a second that `lock_packed` takes."""

    def lock_packed(self, copy: Any) -> bool: ...
    def note_packed(self, copy: Any, plain: Any) -> None:
        """Note that a packed copy has been filled. It takes the place of `plain` if files can give that back."""

    def expect(self, uploads: Iterable[tuple[Any, int, int]]) -> None: ...
    def first_difference(self, copy: Any, start: int, nbytes: int, address: int) -> int | None: ...
    def begin_call(self, cache: Any) -> None: ...
    def end_call(self, cache: Any) -> None: ...
    def release(self, cache: Any) -> None: ...
    def apply_host_budget(self) -> None: ...
    def close(self) -> None: ...


def upload(source: Source, use: Use, form: Encoding, base: int, stream: int, *, streamed: bool) -> None:
    """Queue the copy of a use's bytes in some form, to where they lie if the weight's region begins at `base`."""
    weight, start, stop = use
    copy, address = form.copy or weight.host_copy(), form.stored_at(base, start, stop)
    source.upload(copy, *form.stored_span(start, stop), address, stream, streamed)
