"""`Device`: everything that a pager keeps for one device. The other parts of aimdo are handed this one object."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Protocol

from aimdo.backends.base import Backend
from aimdo.core.events import Listener
from aimdo.core.eviction import Evictor
from aimdo.core.garbage import Garbage
from aimdo.core.lock import setting_up
from aimdo.core.page_table import PageTable, RegionState
from aimdo.core.ranking import Ranking
from aimdo.core.services import Future, Services
from aimdo.core.staging import Staging
from aimdo.policy.checked import CheckedPolicy
from aimdo.policy.indexed import add_up
from aimdo.policy.view import ModelView
from aimdo.settings import Settings, check_page_size
from aimdo.stats import Stats
from aimdo.util.display import name_or
from aimdo.util.largest import Largest
from aimdo.util.sizes import Size, format_size, round_up


class Closable(Protocol):
    def close(self) -> None: ...


class Device(Services):
    def __init__(self, backend: Backend, settings: Settings, future: Future | None = None):
        super().__init__(backend)
        self.future, self.settings = future, settings
        self.ranking = Ranking(self)
        self.staging = Staging(self)
        self.garbage = Garbage(self)
        self.policy = CheckedPolicy(self.ranking, settings.policy)
        self.evictor = Evictor(self.ranking, self.staging, lambda *need: self.policy.evict_or_log(*need))
        self.is_observed = False  # the listener or the policy hears of every fault
        self.has_silent_hits = False  # a hit only has to be counted and pinned
        self.streamed_sizes = Largest()  # of all that may go through the ring, which the budget must allow
        self.buffers: weakref.WeakSet[Closable] = weakref.WeakSet()
        self.close_first: Closable | None = None  # whatever streams through this device
        self.prefetch: Callable[[list[RegionState]], None] | None = None  # the same one's way to do so
        self._numbers = itertools.count()
        self.configure(settings)

    def listen(self, listener: Listener[Any, Any] | None) -> None:
        self.listener, self.is_observed = listener, bool(listener) or self.policy.observes
        self.has_silent_hits = not (self.is_observed or self.policy.prefetches or self.settings.verify)

    # Page tables. The caller of the first two is within a change.

    def open_table(
        self, nbytes: int, name: str | None, page_size: Size | None, kind: type[PageTable] = PageTable
    ) -> PageTable:
        """Reserve addresses, with the highest priority. The caller must give the table an owner."""
        page_bytes = self.page_size_or_default(page_size)
        self.check_open()
        table = kind(self, self.ranking, nbytes, name_or(name, f"vbar {next(self._numbers)}"), page_bytes)
        self.ranking.add(table)
        table.view = ModelView(self.ranking.occupancy[table])
        return table

    def prioritize(self, table: PageTable) -> None:
        table.check_open()
        self.ranking.move(table, to_top=True)
        table.raise_watermark(len(table.addresses.mapped))
        table.promotions += 1

    def bring_to_top(self, table: PageTable) -> bool:
        """Prioritize a table unless it is on top already. Return whether it has moved."""
        with self.mutex:
            if self.ranking.top() is table:
                return False
            with self.lock.changing():
                self.prioritize(table)
            return True

    def demote_and_trim(self, table: PageTable) -> None:
        """Put a table below all others, and give back the ring and torch's idle cache."""
        with self.lock.changing():
            self.ranking.move(table, to_top=False)
            self.staging.release_if_idle()
            self.budget.measure()
            self.budget.trim()

    def clear_the_way(self, table: PageTable) -> None:
        """Give a table all the room there is: the top rank, the ring's memory, and all that is kept for torch."""
        with self.lock.changing():
            self.prioritize(table)
            self.staging.release_if_idle()
            self.budget.measure()
            self.budget.trim()
            self.budget.forget_steps()

    def capacity(self, table: PageTable, *, less: int = 0) -> int:
        """Return how many bytes of a table could be resident if the others made way, with `less` room."""
        with self.mutex:
            room = table.addresses.mapped_bytes + self.budget.room_for_weights + self.staging.size - less
            most = table.max_watermark * table.page_size
            return min(room + self._evictable_beside(table, enough=most - room), most)

    def _evictable_beside(self, table: PageTable, enough: int) -> int:
        if len(self.ranking) == 1:  # asking would bring the table's own index up to date, and slow its next hits
            return 0
        others = (each.evictable_bytes() for each in self.ranking.evictable() if each.table is not table)
        return add_up(others, enough)

    def reset_watermark_limits(self) -> None:
        with self.lock.changing():
            self.check_open()
            for table in self.ranking.open():
                table.announce("set_watermark_limit")
                table.set_limit(0)

    def close_table(self, table: PageTable) -> None:
        with self.lock.changing():
            if not (table.closed or table.is_managed):
                table.announce("close")
            table.close(cause="its VBAR was closed")

    # Steps

    def begin_step(self, table: PageTable, thread: int) -> None:
        """Start a step for a call on `thread`. It lasts until `budget.end_call`."""
        self.bring_to_top(table)
        with self.lock.changing():
            self.next_step(table)
            self.budget.begin_call(thread)

    def next_step(self, table: PageTable, *, is_lap: bool = False) -> None:
        self.budget.next_step(table.step_key, weights_want_room=table.absent_bytes() > 0)
        self.users.next_step()
        self.regrow(table)
        self.budget.is_lapping |= is_lap

    def regrow(self, table: PageTable) -> None:
        """Tell the policy of a step, and raise the table's watermark as far as the policy says."""
        self.policy.on_step(table)
        absent = table.addresses.absent_bytes(range(table.needed))
        if table.watermark < table.max_watermark:
            table.raise_watermark(min(self.policy.regrow(table) // table.page_size, table.max_watermark))
        if absent and self.staging.size and table.watermark >= table.needed:
            lacking = absent - self.budget.room_for_weights
            if 0 < lacking - self._evictable_beside(table, enough=lacking) <= self.staging.size:
                self.staging.release_if_idle()  # the ring is all that keeps the table from fitting

    # Settings

    def page_size_or_default(self, page_size: Size | None) -> int:
        return check_page_size(self.settings.page_size if page_size is None else page_size, self.backend)

    def change_settings(self, **given: object) -> None:
        with self.mutex:
            before, settings = self.settings, self.settings.updated(**given)
            try:
                self.configure(settings)
            except BaseException:
                self.roll_back(settings, before)
                raise

    def configure(self, settings: Settings) -> None:
        """Check and adopt `settings`, and evict what no longer fits."""
        with self.mutex:
            self.validate(settings)
            with self.lock.changing():
                self._adopt(settings)
                self.evictor.shrink_to_fit()
                if not self.budget.allows(0):
                    self.budget.trim()
                    self.staging.release_if_idle()

    def roll_back(self, settings: Settings, before: Settings) -> None:
        """Go back from `settings` to those `before`, unless another thread has set others since."""
        with self.lock.changing():
            if self.settings == settings:
                self._adopt(before)

    def validate(self, settings: Settings, weight_bytes: int = 0) -> None:
        """Refuse settings under which the buffers, and one weight at a time, do not fit."""
        self.check_open()
        check_page_size(settings.page_size, self.backend)
        if getattr(settings.policy, "needs_future", False) and not self.future:
            raise ValueError(f"{type(settings.policy).__name__} needs the future. Use it with aimdo.simulate().")
        if settings.budget is None or (not weight_bytes and settings.budget == self.budget.limit):
            return  # an unchanged budget stays valid, even if buffers have filled it since
        if sum(self._needs(weight_bytes)) > settings.budget:
            self.garbage.collect()
        largest, buffers = self._needs(weight_bytes)
        if largest + buffers > settings.budget:
            raise ValueError(
                f"a budget of {format_size(settings.budget)} is too small for {self.name}: the largest "
                f"layer needs {format_size(largest)}, and buffers hold {format_size(buffers)}. Raise "
                f"`budget` to at least {largest + buffers} bytes, plus room for activations on a GPU."
            )

    def _needs(self, weight_bytes: int) -> tuple[int, int]:
        """Return the bytes that the largest weight needs, and those of the buffers."""
        with self.mutex:
            largest = max(weight_bytes, self.streamed_sizes.nbytes)
            return round_up(largest, self.backend.granularity), self.budget.buffers.nbytes

    def _adopt(self, settings: Settings) -> None:
        """Store the settings, which cannot fail. The next fault acts on them."""
        if settings.policy is not self.policy.policy:
            self.policy = CheckedPolicy(self.ranking, settings.policy)
            self.ranking.queues.clear()  # the new policy will want other orders
        self.settings = settings
        self.listen(self.listener)
        self.budget.set_limits(settings.budget, settings.headroom)

    # The device as a whole

    def stats(self) -> Stats:
        self.garbage.run_deferred()
        with self.lock.changing():
            budget = self.budget
            budget.measure()
            return Stats(
                used_bytes=budget.used,
                resident_bytes=budget.weights.nbytes,
                buffer_bytes=budget.buffers.nbytes,
                staging_bytes=self.staging.size,
                torch_bytes=budget.torch.held,
                peak_bytes=budget.peak,
                pinned_pages=self.ranking.count_pinned_pages(),
                compressed_bytes=self.compressed_bytes(),
                **asdict(self.counters),
            )

    def compressed_bytes(self) -> int:
        """Return the size of the resident regions that are compressed. The caller holds the mutex."""
        tables = [table for table in self.ranking.open() if table.has_compressed]
        return sum(
            each.nbytes for table in tables for each in table.regions if each.is_compressed and each.resident
        )

    def check(self) -> None:
        with self.lock.changing():
            self.ranking.check()
            self.policy.check_queues()
            assert all(table.addresses in self.budget.ranges for table in self.ranking.all()), "a table is missed"
            mapped = sum(addresses.mapped_bytes for addresses in self.budget.ranges)
            assert self.budget.used == self.budget.torch.held + mapped, "the count of used bytes is wrong"

    def close(self) -> None:
        with setting_up:
            try:
                if self.close_first:
                    self.close_first.close()
            finally:
                with self.mutex:
                    self._close()

    def _close(self) -> None:
        with self.lock.changing():
            self.closed = True
        for table in self.ranking.open():
            self.close_table(table)
        for buffer in list(self.buffers):
            buffer.close()
        with self.lock.changing():
            self.staging.release_if_idle()
            self.lock.run_deferred()
            self.users.close()
            self.prices.close()
            self.backend.tidy_up()
