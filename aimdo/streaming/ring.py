"""The ring: a bounded piece of device memory that refused weights pass through, first in, first out.

Copies run on a stream of their own. A slot has one event, which stands first for its copy, so that the
kernel can wait for that, and then for the kernel, so that the copy that overwrites the slot can wait for it.
The host waits for neither. The plan's copies ahead are claimed in order. A policy's *guesses* are claimed in any
order, or overwritten.

A slot's position counts bytes from the beginning of time; its place in memory is that modulo the size.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple

from aimdo.core.budget import RECENT_STEPS
from aimdo.core.event_pool import EventPool
from aimdo.core.page_table import ALIGNMENT
from aimdo.device import Device
from aimdo.errors import NoRoom
from aimdo.streaming.encoding import Encoding
from aimdo.streaming.events import listener_of
from aimdo.streaming.plan import Plan
from aimdo.streaming.source import Source, upload
from aimdo.streaming.weight import Use
from aimdo.util.largest import Largest
from aimdo.util.sizes import MiB, round_up

ENOUGH = 288 * MiB
"""This covers the gaps between streamed layers. A larger ring only pushes more weights out."""

_MOST_AHEAD = 32
_LENT_STEPS = 256
_NOT_LENT: tuple[object, int, int] = None, 0, 0


class Slot(NamedTuple):
    contents: object
    position: int
    nbytes: int
    base: int
    event: int
    is_compressed: bool = False

    def form(self, use: Use) -> Encoding:
        """Return the form in which it has a use, which may no longer be the one that the weight is sent in."""
        encoding = use.weight.encoding
        return encoding if self.is_compressed else encoding.uncompressed


def _contents(use: Use) -> object:
    """Name the bytes of a use, as they are now, without keeping the model alive."""
    return use.weight.identity, use.start, use.stop, use.weight.edits()


def _footprint(use: Use) -> int:
    return round_up(use.weight.encoding.sent.copy_bytes(use.start, use.stop), ALIGNMENT) or ALIGNMENT


class Ring:
    def __init__(self, device: Device, source: Source) -> None:
        self._device, self._backend, self._staging, self._source = device, device.backend, device.staging, source
        self.stream = self._backend.create_stream()
        self._memory = self._staging.addresses  # what the slots lie in
        self._end = 0
        self._slots: deque[Slot] = deque()  # all that have not been overwritten
        self._ahead: deque[Slot] = deque()  # those that await their use
        self._in_use: list[Slot] = []
        self._guesses: dict[object, Slot] = {}  # by their contents
        self._latest_guesses: dict[object, Slot] = {}  # by their regions. Only a claim may overwrite these
        self._events = EventPool(self._backend)
        # The pager's lock guards these four. A weight goes by its identity.
        self._needs = deque([Largest()], maxlen=RECENT_STEPS + 1)  # those of each weight, in each step
        self._sized_for: object = None
        self._is_outdated = False  # the weight that it has its size from is gone
        self._lent = _NOT_LENT  # for which weight, how many bytes, and for how many more steps they are kept
        self._asked = 0
        self._expected: object = None
        self._reached = 0  # the index in the plan of the last copy ahead
        self._checked_at = -1  # the count of the pager's changes
        self._depth = _MOST_AHEAD
        self._is_abandoned = False  # and the wait that lets it start afresh has failed too

    @property
    def is_busy(self) -> bool:
        return self._staging.pinned

    def can_take(self, use: Use) -> bool:
        """Return whether a use can pass through the ring as it is now."""
        return not self.is_busy and _footprint(use) <= self._staging.size

    def claim(self, uses: Sequence[Use], stream: int, mark: Callable[[int], None] | None = None) -> list[Slot]:
        """Return the slot of each use's copy, which work on `stream` will wait for. `finish` must follow.

        `mark` is called just before and just after that wait is queued.
        """
        sizes, wanted = list(map(_footprint, uses)), list(map(_contents, uses))
        self._pin(uses[0].weight.identity, sum(sizes))

        # Copy further ahead while predictions come true, and soon not at all when they do not.
        if wanted[0] == self._expected or any(slot.contents == wanted[0] for slot in self._ahead):
            self._depth = min(2 * self._depth + 1, _MOST_AHEAD)
        elif self._expected is not None:
            self._depth //= 8

        for use, contents, nbytes in zip(uses, wanted, sizes, strict=True):
            if not (self._guesses and (claimed := self._guesses.pop(contents, None))):
                while self._ahead and self._ahead[0].contents != contents:
                    self._ahead.popleft()
                claimed = self._ahead.popleft() if self._ahead else self._push(use, contents, nbytes)
            if claimed is None:  # they fit together only from the start of the memory
                self._in_use.clear()
                self._end = round_up(self._end, self._staging.size)
                return self.claim(uses, stream, mark)
            self._in_use.append(claimed)
        if mark:
            mark(stream)
        for slot in self._in_use:
            self._backend.wait(stream, slot.event)
        if mark:
            mark(stream)
        return list(self._in_use)

    def finish(self, stream: int, latest: Use, plan: Plan) -> None:
        """End a claim whose work is queued. Copy what follows `latest` while there is room, and read on."""
        for slot in self._in_use:
            self._backend.record(slot.event, stream)
        self._in_use.clear()
        later = islice(self._copy_ahead(latest, plan), self._depth)
        self._source.expect((use.weight.encoding.copy or use.weight.copy, *use.sent_span()) for _, use in later)
        self._staging.pinned = False

    def _copy_ahead(self, latest: Use, plan: Plan) -> Iterator[tuple[int, Use]]:
        """Return the rest of the plan. Copies under way are checked against it only after a change."""
        ahead, changes = self._ahead, self._device.lock.changes
        trusted = len(ahead) if changes == self._checked_at else 0
        self._checked_at = changes
        upcoming = plan.streamed_after(latest, self._reached if trusted else None)
        self._expected = ahead[0].contents if trusted else None
        for count, (index, use) in zip(range(trusted, self._depth or 1), upcoming, strict=False):
            contents = _contents(use)
            if count == 0:
                self._expected = contents
            if count >= len(ahead) or ahead[count].contents != contents:
                while len(ahead) > count:
                    ahead.pop()
                copied = self._push(use, contents, _footprint(use), is_early=True) if self._depth else None
                if copied is None:
                    return chain([(index, use)], upcoming)
                ahead.append(copied)
            self._reached = index
        return upcoming

    def guess(self, uses: Mapping[object, Use], kept: dict[object, Slot]) -> list[Use]:
        """Copy uses that may come soon, by their regions, as many as fit beside `kept`. Return those copied.

        The ring grows to hold a few such lists, if that takes only a small share of the room.
        """
        sizes, copied = list(map(_footprint, uses.values())), []
        need, half = max(sizes), min(sum([slot.nbytes for slot in kept.values()], sum(sizes)) // 2, ENOUGH // 4)
        if half > need and half > self._needs[-1].nbytes:
            need = max(need, min(half, self._share() // 32))
        self._pin(next(iter(uses.values())).weight.identity, need)
        self._latest_guesses = kept
        for (region, use), nbytes in zip(uses.items(), sizes, strict=True):
            if slot := self._guesses.get(contents := _contents(use)):
                kept[region] = slot
            elif not (self._ahead and any(each.contents == contents for each in self._ahead)):
                if (slot := self._push(use, contents, nbytes, is_early=True)) is None:
                    break
                self._guesses[contents] = kept[region] = slot
                copied.append(use)
        self._staging.pinned = False
        return copied

    def guessed(self, regions: Iterable[object]) -> dict[object, Slot]:
        """Return the slots of those regions that were among the latest guesses, and await their uses."""
        latest, guesses = self._latest_guesses, self._guesses if self._memory is self._staging.addresses else {}
        return {
            each: slot for each in regions if (slot := latest.get(each)) and guesses.get(slot.contents) is slot
        }

    def holds(self, use: Use) -> bool:
        """Return whether a guess has brought a use's bytes here."""
        return bool(self._guesses) and self._memory is self._staging.addresses and _contents(use) in self._guesses

    def lend(self, weight: object, nbytes: int, stream: int) -> int:
        """Return the address of `nbytes` for work on `stream`, on behalf of a weight. `take_back` must follow.

        The ring keeps that size for many steps, and torch its memory. A mixture needs both for each prompt, and if
        experts took their place in between, each prompt would have to evict them.
        """
        self._pin(weight, nbytes)
        assert self._memory is not None
        self.forget_copies()
        while self._slots:
            event = self._slots.popleft().event
            self._backend.wait(stream, event)
            self._backend.wait(self.stream, event)  # the next copy may go where the loan does not reach
            self._events.give_back(event)
        position = round_up(self._end, self._memory.size)
        slot = Slot(None, position, nbytes, self._memory.address, self._events.take())
        self._slots.append(slot)
        self._end = slot.position + nbytes
        if nbytes >= self._lent[1]:
            self._lent = weight, nbytes, _LENT_STEPS
            self._device.budget.expect_again(_LENT_STEPS)
        return slot.base

    def take_back(self, stream: int) -> None:
        self._backend.record(self._slots[-1].event, stream)
        self._staging.pinned = False

    def release_unless_lent(self) -> None:
        """Give the memory back, within a change, unless a prompt will want it."""
        if self._lent is _NOT_LENT:
            self._staging.release_if_idle()

    def forget_copies(self) -> None:
        """Drop the copies that were made ahead, because a weight has changed on the host."""
        self._ahead.clear()
        self._guesses.clear()

    def abandon(self) -> None:
        """Start afresh, from whatever state an exception has left."""
        try:
            self._is_abandoned = True
            self._start_afresh()
        finally:
            self._staging.pinned = False

    def next_step(self) -> None:
        """Give the memory back if recent steps have needed far less."""
        with self._device.mutex:
            self._needs.append(Largest())
            weight, nbytes, steps = self._lent
            self._lent = (weight, nbytes, steps - 1) if steps and self._staging.size >= nbytes else _NOT_LENT
            self._needs[-1].note(*self._lent[:2])
            self._asked, self._latest_guesses = 0, {}
            if self._staging.size and (self._is_outdated or self._staging.size > 2 * self._best_size()):
                with self._device.lock.changing():
                    self._staging.release_if_idle()

    def hand_over(self, old: object, new: object) -> None:
        """Note, within a change, that one weight has replaced another of its size."""
        for needs in self._needs:
            needs.note(new, needs.forget(old))
        if self._sized_for is old:
            self._sized_for = new

    def forget(self, weight: object) -> None:
        """Forget a weight that is gone, within a change. Give the memory back if it was sized for that one."""
        self._lent = _NOT_LENT if self._lent[0] is weight else self._lent
        self._latest_guesses = {}  # their regions would keep its table alive
        need = max(needs.forget(weight) for needs in self._needs)
        if self._staging.size and (self._sized_for is weight or need > self._largest()):
            self._is_outdated = self._staging.size > self._best_size()
        if self._is_outdated:
            self._asked = 0
            self._staging.release_if_idle()
        if not any(self._needs):
            self._expected, self._depth = None, _MOST_AHEAD

    def close(self) -> None:
        self.abandon()
        self._events.close()
        self._backend.destroy_stream(self.stream)

    def _start_afresh(self) -> None:
        self._backend.synchronize()
        self._clear()
        self._is_abandoned = False

    def _clear(self) -> None:
        """Empty all slots. No queued work may use them."""
        self._slots.clear()
        self.forget_copies()
        self._in_use.clear()
        self._events.give_back_all()
        self._end = 0
        self._memory = self._staging.addresses

    def _largest(self) -> int:
        return max(needs.nbytes for needs in self._needs)

    def _share(self) -> int:
        """Return the room for weights and the ring together."""
        return self._device.budget.room_for_weights + self._device.budget.weights.nbytes + self._staging.size

    def _best_size(self) -> int:
        """Return the size of four of the largest uses if the device can spare that, and at least of one."""
        largest, share = self._largest(), self._share()
        affordable = max(share // 8, min(2 * largest, share // 3))
        return round_up(max(largest, min(4 * largest, ENOUGH, affordable)), self._backend.granularity)

    def _pin(self, weight: object, need: int) -> None:
        if self._is_abandoned:
            self._start_afresh()
        staging = self._staging
        with self._device.mutex:
            staging.pinned = True
            is_largest = need > self._needs[-1].nbytes
            self._needs[-1].note(weight, need)
            if is_largest or need > staging.size:
                best = self._best_size()
                if need > staging.size or best > max(staging.size * 5 // 4, self._asked):
                    self._asked, self._sized_for, self._is_outdated = best, weight, False
                    self._resize(best, at_least=need)
        if self._memory is not staging.addresses:
            self._clear()

    def _resize(self, nbytes: int, at_least: int) -> None:
        rounded = round_up(nbytes, self._backend.granularity)
        with self._device.lock.changing():
            self._staging.release()
        try:
            self._device.evictor.make_room(rounded, lambda: self._staging.allocate(rounded), "the ring")
        except NoRoom:
            if nbytes <= at_least:
                raise
            self._resize(at_least, at_least)

    def _push(self, use: Use, contents: object, nbytes: int, *, is_early: bool = False) -> Slot | None:
        """Start the copy of `use`, unless it would overwrite a slot that is still wanted."""
        assert self._memory is not None
        size, backend = self._memory.size, self._backend
        position = self._end if self._end % size + nbytes <= size else round_up(self._end, size)
        overwritten = position + nbytes - size  # slots that begin before this
        if nbytes > size:
            return None
        for slot in *self._in_use, *islice(self._ahead, 1):
            if slot.position < overwritten:
                return None
        for slot in self._latest_guesses.values() if is_early else ():
            if slot.position < overwritten and self._guesses.get(slot.contents) is slot:
                return None
        while self._slots and self._slots[0].position < overwritten:
            old = self._slots.popleft()
            if self._guesses and self._guesses.get(old.contents) is old:
                del self._guesses[old.contents]
            backend.wait(self.stream, old.event)
            self._events.give_back(old.event)
        form = use.weight.encoding.sent
        base = form.base_of_copy(self._memory.address + position % size, use.start, use.stop)
        slot = Slot(contents, position, nbytes, base, self._events.take(), form.is_compressed)
        upload(self._source, use, form, base, self.stream, streamed=True)
        backend.record(slot.event, self.stream)
        self._slots.append(slot)
        self._end = position + nbytes
        if listener := listener_of(self._device):
            listener.copied(use, streamed=True)
        return slot
