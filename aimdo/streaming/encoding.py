"""How a weight's bytes are stored, and how they become the bytes that an operation reads.

A weight stays in its stored form on the host, on the link, in its region and in the ring. Offsets into a weight,
as in a `Use`, count the bytes in use. Only the encoding relates the two, so nothing else computes a size or an
address of a weight.
"""

from abc import ABC, abstractmethod
from functools import lru_cache


class Encoding(ABC):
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
        """Return the address at which the next operation on the current stream finds those bytes decoded."""


class Plain(Encoding):
    """The weight is stored as it is used."""

    def __init__(self, nbytes: int, skew: int = 0) -> None:
        super().__init__(nbytes, nbytes, skew)

    def stored_span(self, start: int, stop: int) -> tuple[int, int]:
        return start, stop - start

    def decode(self, base: int, start: int, stop: int) -> int:
        return base + self.skew + start


plain = lru_cache(Plain)  # equal weights share one, which then stays in the CPU's cache
