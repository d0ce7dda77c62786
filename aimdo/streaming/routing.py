"""What kernels pick from a model's weights without the host: it launches them, and tells the policy afterwards."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aimdo.errors import DriverError
from aimdo.pager import count_use
from aimdo.streaming.address_table import AddressTable
from aimdo.streaming.events import listener_of
from aimdo.streaming.streamer import Streamer
from aimdo.streaming.weight import Use, Weight

_USES = 1 << 32  # a count has its uses below this


class Routing:
    """The address tables of one model. Its callers hold the streamer's lock."""

    def __init__(self, streamer: Streamer) -> None:
        self.is_in_use = False  # a kernel has been launched, and so may have counted something
        self._unheard = 0  # calls
        self._streamer, self._device = streamer, streamer.device
        self._tables: weakref.WeakKeyDictionary[Weight, dict[int, AddressTable]] = weakref.WeakKeyDictionary()

    def table(self, weight: Weight, parts: int) -> AddressTable | None:
        """Return a weight's table, unless the driver refuses the little memory that it takes."""
        tables = self._tables.get(weight) or self._tables.setdefault(weight, {})
        if parts not in tables:
            with suppress(DriverError):
                tables[parts] = AddressTable(self._streamer, weight, parts)
        return tables.get(parts)

    def launch(self, weight: Weight, table: AddressTable, launch: Callable[[], None]) -> bool:
        """Call `launch` with the table up to date. Return false if a part is neither resident nor page-locked."""
        device, stream = self._device, self._device.backend.current_stream()
        for _ in range(2):  # the last launch may not have needed the host copy
            if table.needs_host:
                self._streamer.source.make_locked(weight.stored_copy())
            with device.mutex:
                if table.update(weight, stream):
                    launch()
                    self.note_launch(weight, table, stream)
                    return True
        return False

    def note_launch(self, weight: Weight, table: AddressTable, stream: int) -> None:
        table.note_launch(stream)
        self.is_in_use = True
        arranger = weight.model.arranger
        if table.needs_host and not (arranger.has_streamed or weight.is_table or arranger.fits()):
            arranger.has_streamed = True

    def hear_if_due(self, model: Any) -> None:
        self._unheard += 1
        if self._unheard >= (1 if self._device.listener else self._device.policy.hears_every):
            self._unheard = 0
            self._hear(model)

    def _hear(self, model: Any) -> None:
        """Fault the parts that kernels have picked, as far as they have run. The most used go first."""
        device, heard = self._device, []
        for weight, tables in list(self._tables.items()):
            for table in tables.values():
                if not (counts := table.take_counts()):
                    continue
                is_absent = not (weight.region and weight.region.resident)
                if (
                    table.parts > 1
                    and not weight.slices
                    and (device.is_observed or (is_absent and not model.arranger.fits()))
                ):
                    model.cut_if_sliced(table.part(weight, 0))
                if len(weight.slices) == table.parts:
                    model.table.is_gathered = True
                    heard += [(-count, weight, weight.slices[part]) for count, part in counts]
                else:
                    heard.append((-1, weight, weight))
        heard.sort(key=lambda each: each[0])
        missed, listener = [], listener_of(device)
        with device.mutex:
            for count, weight, place in heard:
                if region := place.region:
                    region.uses += -count % _USES - 1  # the fault or the count below is the last of them
                if region and region.resident and place.signature and not listener:
                    count_use(device, region)
                else:
                    missed.append(Use(weight, place.start, place.stop))
        for use in missed:
            self._fault(model, use)

    def _fault(self, model: Any, use: Use) -> None:
        try:
            if listener := listener_of(self._device):
                listener.used(use, True)
            if pins := model.pin_places(use, self._device.backend.current_stream()):
                pins.unpin()
        except BaseException:
            self._streamer.recover([use])
            raise

    def close(self) -> None:
        with self._device.lock.changing():
            while self._tables:
                for table in self._tables.popitem()[1].values():
                    self._device.lock.now_or_later(table.close)
