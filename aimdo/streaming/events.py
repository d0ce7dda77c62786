"""What offloaded models tell a recording, besides what the pager does."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar, cast

from aimdo.core.events import Listener
from aimdo.core.page_table import PageTable, RegionState
from aimdo.device import Device
from aimdo.streaming.weight import Use, Weight

Model = TypeVar("Model")


class ModelListener(Listener[PageTable, RegionState], Generic[Model]):
    """Paging work may follow each demand of the program, up to `resumed`."""

    def used(self, use: Use, as_layer: bool) -> None:
        """The program asks for a weight."""

    def gathers(self, weight: Weight, picks: Callable[[], Iterable[int]], *, grouped: bool) -> None:
        """A kernel is about to gather slices of a weight. `picks` waits for it, and gives their numbers.

        For a `grouped` matmul they go into a whole stack, which the ring lends.
        """

    def did_not_gather(self) -> None:
        """It could not be launched after all."""

    def began(self, model: Model, thread: int) -> None:
        """A call of the model begins."""

    def ended(self, model: Model, thread: int, completed: bool) -> None:
        """A call of the model has ended."""

    def dismissed(self, model: Model, command: str) -> None:
        """The model gets the command "release" or "close"."""

    def edited(self, weight: Weight) -> None:
        """The weight's copies on the device are no longer trusted."""

    def replaced(self, old: Weight, new: Weight) -> None:
        """One weight has taken another's place in a model."""

    def resized(self, weight: Weight) -> None:
        """The weight takes another number of bytes on the device from now on."""

    def copied(self, use: Use, *, streamed: bool) -> None:
        """A copy to the device has been queued."""

    def compressed(self, model: Model) -> None:
        """Other weights of the model are compressed from now on, or they have moved."""

    def packed(self, use: Use) -> None:
        """The packing of streamed bytes into their region has been queued."""

    def unpacked(self, use: Use) -> None:
        """The unpacking of a use has been queued."""

    def paused(self) -> None:
        """Paging work begins that the device does not wait for."""

    def prefetched(self, use: Use, *, streamed: bool) -> None:
        """The copy that has just been queued is one that the policy asked for ahead of its use."""


def listener_of(device: Device) -> ModelListener[Any] | None:
    return cast("ModelListener[Any] | None", device.listener)
