"""How a weight's bytes are stored, and how they become the bytes that an operation reads.

A weight stays in its stored form on the host, on the link, in its region and in the ring. Offsets into a weight,
as in a `Use`, count the bytes in use. Only the encoding relates the two, so nothing else computes a size or an
address of a weight.
"""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any


class Encoding(ABC):
    copy: Any = None  # the host copy of the stored bytes, if those are not the weight's own
    granule = 1  # the fewest bytes in use that can be decoded on their own
    is_doubted = False  # the weight may have been edited, so `still_holds` must be asked before each use

    def __init__(self, nbytes: int, stored_bytes: int, skew: int = 0) -> None:
        self.nbytes = nbytes  # in use
        self.stored_bytes = stored_bytes
        self.skew = skew  # where the stored bytes begin in the region. Kernels are chosen by alignment
        self.region_bytes = skew + stored_bytes

    @abstractmethod
    def stored_span(self, start: int, stop: int) -> tuple[int, int]:
        """Return the offset and the size of the stored bytes that hold those from `start` to `stop`."""

    def stored_at(self, base: int, start: int, stop: int) -> int:
        """Return the address of those stored bytes, if the weight's region begins at `base`."""
        return base + self.skew + self.stored_span(start, stop)[0]

    @abstractmethod
    def decode(self, base: int, start: int, stop: int) -> int:
        """Return the address at which the next operation on the current stream finds those bytes decoded.

        The result may own that memory, so keep it until the operation is queued.
        """

    def doubt(self) -> None:  # noqa: B027
        """Note that the weight's own host copy is about to be edited, or given to a user."""

    def still_holds(self, weight: Any) -> bool:
        """Return whether the stored bytes still stand for the weight's values."""
        return True


class Plain(Encoding):
    """The weight is stored as it is used."""

    def __init__(self, nbytes: int, skew: int = 0) -> None:
        super().__init__(nbytes, nbytes, skew)

    def stored_span(self, start: int, stop: int) -> tuple[int, int]:
        return start, stop - start

    def decode(self, base: int, start: int, stop: int) -> int:
        return base + self.skew + start


plain = lru_cache(Plain)  # equal weights share one, which then stays in the CPU's cache
