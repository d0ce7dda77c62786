"""What the pager tells a recording. With none under way, each report costs one `if`."""

from collections.abc import Sequence
from typing import Generic, TypeVar

Table = TypeVar("Table")
Region = TypeVar("Region")


class Listener(Generic[Table, Region]):
    """The caller holds a lock of the pager, so a listener must take none of them."""

    def faulted(self, region: Region) -> None:
        """The program has faulted a region by hand."""

    def commanded(self, table: Table, command: str, nbytes: int = 0) -> None:
        """The program has called the VBAR's method of that name."""

    def hinted(self, text: str) -> None:
        """The program has given the policy a hint, which is this JSON."""

    def resumed(self) -> None:
        """The program goes on."""

    def refused(self, region: Region) -> None:
        """A fault has been refused."""

    def mapped(self, region: Region, pages: Sequence[int]) -> None:
        """These pages have been mapped for a region."""

    def unmapped(self, table: Table, page: int, evicted: Sequence[Region], cause: str) -> None:
        """A page has been unmapped. The `evicted` regions had their contents until now."""
