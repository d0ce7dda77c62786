"""What a pager and its models tell a recording. With none under way, each report costs one `if`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from aimdo.region import Region
    from aimdo.streaming.model import PagedModel
    from aimdo.streaming.plan import Use
    from aimdo.streaming.weight import Weight
    from aimdo.vbar import VBAR


class Listener:
    """The caller holds the streamer's lock or the pager's, so a listener must take neither."""

    # Demand: what the program asks for. Paging work may follow each of these, up to `resumed`.

    def used(self, use: Use, as_layer: bool) -> None:
        pass

    def faulted(self, region: Region) -> None:
        """In a VBAR that belongs to no model."""

    def began(self, model: PagedModel, thread: int) -> None:
        pass

    def ended(self, model: PagedModel, thread: int, completed: bool) -> None:
        pass

    def commanded(self, target: PagedModel | VBAR, command: str, nbytes: int = 0) -> None:
        """The user has called the method of that name."""

    def edited(self, weight: Weight) -> None:
        """Its copies on the device are no longer trusted."""

    def replaced(self, old: Weight, new: Weight) -> None:
        pass

    def paused(self) -> None:
        """Paging work begins that the device does not wait for."""

    def resumed(self) -> None:
        """The program goes on."""

    # Decisions: what the pager does about it.

    def mapped(self, region: Region, pages: Sequence[int]) -> None:
        pass

    def unmapped(self, vbar: VBAR, page: int, losers: Sequence[Region], why: str) -> None:
        """`losers` had their contents until now."""

    def copied(self, use: Use, *, streamed: bool) -> None:
        pass
