"""Ask the policy which of a model's weights to compress, and bring that about between calls.

Usually that costs next to nothing. Weights are counted in one call (`survey.py`), compressed in place before
another (`repacking.py`), and packed for the link in the next few (`packed_copies.py`). But kernels pick a
mixture's experts, and a CUDA graph has no uses that the host sees. Then weights are uploaded just to be counted
and packed, and the model gets a new layout. What "auto" asks for is *paced*: work that no call hides waits until
it is a small share of the time so far (`turns.py`).
"""

import logging
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.policy import Costs, WeightInfo
from aimdo.streaming import delays
from aimdo.streaming.backlog import Backlog
from aimdo.streaming.compressed import Compressed
from aimdo.streaming.events import listener_of
from aimdo.streaming.holdings import Holdings
from aimdo.streaming.meter import Meter
from aimdo.streaming.packed_copies import PackedCopies
from aimdo.streaming.repacking import compress_in_place
from aimdo.streaming.streamer import Streamer
from aimdo.streaming.survey import Survey, still_fits
from aimdo.streaming.turns import Turns
from aimdo.streaming.weight import Use, Weight

log = logging.getLogger("aimdo")

_BUSY = 0.8  # the share of a call above which the link no longer hides behind the compute
_WORTH_IT = 0.95  # of its size
_UNPACK_LAUNCH, _START_OF_BUILD = 20e-6, 0.03  # seconds, for the host
_MOST_SURVEYS = 2  # that have missed a weight


class Compressor:
    """For one `PagedModel`, which it does not keep alive. Its callers hold the streamer's lock."""

    def __init__(self, model: Any, streamer: Streamer, holdings: Holdings) -> None:
        self.is_active = False
        self._model: Any = weakref.ref(model)
        self._streamer, self._device, self._holdings = streamer, streamer.device, holdings
        self._packer = streamer.source.packer
        self.meter, self._backlog = Meter(streamer), Backlog(streamer)
        self._turns = Turns(self.meter)
        self._copies = PackedCopies(streamer, holdings, self.meter, self._turns)
        self._survey: Survey | None = None
        self._encodings: weakref.WeakKeyDictionary[Weight, Compressed] = weakref.WeakKeyDictionary()
        self._missed: weakref.WeakKeyDictionary[Weight, int] = weakref.WeakKeyDictionary()  # by how many surveys
        self._compressed: weakref.WeakSet[Weight] = weakref.WeakSet()
        self._expected = 0  # that many are compressed, unless one has been edited or replaced
        self._plain_bytes, self._link_seconds = 0, 0.0  # of all weights, and for those that would not fit
        self._ring_bytes = 0
        self._wants_copies = self._awaits_kernels = self._has_begun_build = False

    @property
    def has_compressed(self) -> bool:
        return bool(self._compressed)

    def known_bytes(self, weight: Weight) -> int | None:
        """Return a weight's compressed size, if it would shrink. It is an estimate until it is counted."""
        encoding, plain = self._encodings.get(weight), weight.encoding.uncompressed
        if not plain.is_plain or weight.is_table:
            return None
        nbytes = encoding.stored_bytes if encoding else self._packer.estimate(weight, len(weight.places))
        return nbytes if nbytes < _WORTH_IT * weight.stop else None

    # Calls

    def before_call(self, *, may_change: bool) -> None:
        """The model has its layout, and no other call of it is under way."""
        model, device = self._model(), self._device
        if model.is_learning:
            self.is_active = self._is_allowed()
            if self.is_active:
                self.meter.begin(0)
            return
        is_allowed = self._is_allowed() and (model.arranger.has_streamed or not device.policy.paces_compression)
        self.is_active = is_allowed or self.has_compressed
        if not self.is_active:
            return
        self._turns.calls += 1
        self._copies.next_call()
        self.meter.read_timers()
        if len(self._compressed) < self._expected:
            self._expected = len(self._compressed)
            self.back_off()
        if may_change and not model.captures.has_fixed_graph and self._packer.can_work():
            try:
                if is_allowed and not self._turns.is_paused:
                    self._follow_policy()
                elif self.has_compressed:
                    self._lay_out_anew(())
            except self._packer.OutOfMemory as error:
                log.debug("%s is not compressed for now: %s", model.name, error)
                self._survey = None
                self.back_off()
        self._wants_copies = self.has_compressed and self._needs_copies()
        if self.has_compressed and self._is_paced and self._turns.has_just_compressed:
            if self._wants_copies:
                self._copies.expect(self._compressed, self._link_seconds)
            else:  # the link has time for the few weights that make way for the unpacked ones
                device.budget.expect_growth()
        times_waits = self._turns.wants_waits and not self.has_compressed and device.settings.compress is None
        self.meter.begin(self._resident_bytes(), times_waits=times_waits)

    def after_call(self) -> None:
        """End a call that has completed. The device is still busy with it, so the host has time to spare."""
        is_telling = self._turns.calls and not self.has_compressed
        absent_bytes = self._absent_bytes(self._model().arranger.capacity()) if is_telling else 0
        self.meter.end(self._resident_bytes(), absent_bytes)
        self._backlog.clear()
        if not (self._survey or self._awaits_kernels or self._wants_copies) or not self._packer.can_work():
            return
        if self._survey and not self._survey.is_closed and self._survey.is_on_its_stream:
            self._survey.close(uploads=False)
        elif self._survey and self._survey.is_done():
            self._take_survey()
            self._turns.owe()
        if self._must_begin_build:
            self._begin_build()
        if self._wants_copies and self._is_paced:
            self._copies.prepare()

    def after_streaming(self, use: Use, slot: int | None, stream: int) -> int:
        """Do as `PackedCopies.make_from_slot`, for any weight. It has no `slot` if it was sent packed."""
        weight = use.weight
        if slot is None:
            return stream
        if not weight.encoding.is_compressed:
            if self._survey:
                self._survey.count(use, slot)
            elif self._must_begin_build and self._spare_seconds(use, stream) > _START_OF_BUILD:
                self._begin_build()
        elif weight.streamed and self._wants_copies and not self._model().captures.uploads(weight):
            spare_seconds = self._spare_seconds(use, stream) if self._is_paced else None
            return self._copies.make_from_slot(use, slot, stream, spare_seconds)
        return stream

    def _spare_seconds(self, use: Use, stream: int) -> float:
        return self._backlog.add(use.stop - use.start, stream) if self._packer.can_work() else 0.0

    def after_upload(self, weight: Weight) -> None:
        """Note that all of a weight is pinned and filled. It may be evicted again before the call ends."""
        if self._survey and weight.encoding.is_plain:
            self._survey.count(
                Use(weight, 0, weight.stop), weight.encoding.stored_at(weight.base(), 0, weight.stop)
            )

    def back_off(self) -> None:
        """Leave all weights plain for a while."""
        self._turns.pause()

    def doubt(self, weight: Weight) -> None:
        """Note that a weight is about to be edited."""
        if encoding := self._encodings.get(weight):
            encoding.doubt()
            self._expected += weight.encoding.is_compressed
        if self._survey:
            self._survey.forget(weight)

    def keeps(self, weight: Weight) -> bool:
        """Keep a doubted weight compressed, if a graph depends on that and its values allow it."""
        encoding, edits = weight.encoding, weight.edits()
        if not (isinstance(encoding, Compressed) and self._model().captures.has_fixed_graph):
            return False
        self._streamer.invalidate(weight, is_edit=False)
        self._copies.drop(weight)
        if not (self._packer.can_work() and still_fits(self._streamer, weight, encoding)):
            return False
        encoding.trust(edits)
        return True

    def forget(self, weight: Weight) -> None:
        """Forget what is known of a weight's values. The caller makes it plain."""
        self._copies.drop(weight)
        self._encodings.pop(weight, None)
        self._compressed.discard(weight)

    def start_afresh(self) -> None:
        """Make all weights plain, and forget their values. The caller must then empty the model."""
        model, self._survey = self._model(), None
        self._turns.start_afresh()
        for weight in list(self._encodings):
            if weight.encoding.is_compressed and model.captures.has_fixed_graph:
                self._copies.drop(weight)
            else:
                self._set_encoding(weight, None)
                self.forget(weight)
        self._missed.clear()
        self._expected = len(self._compressed)

    # The policy's choice

    @property
    def _is_paced(self) -> bool:
        return self._device.policy.paces_compression and self._device.settings.compress is None

    def _is_allowed(self) -> bool:
        device = self._device
        is_wanted = device.policy.compresses and device.settings.compress is not False
        return is_wanted and (self._packer.is_quick or not self._is_paced)

    def _follow_policy(self) -> None:
        model, room = self._model(), self._model().arranger.capacity()
        if self._awaits_kernels:
            self._turns.owe()
        is_early = self._awaits_kernels and self._is_paced and self._packer.is_building
        if is_early or not self._turns.take(self._device.settings, room):
            return
        order = sorted(model.weights, key=_address)
        chosen = self._ask(order, room)
        has_waits = self.meter.wait_seconds is not None or self.has_compressed or self._is_unseen()
        can_decide = (self.meter.step_seconds and has_waits) or not self._is_paced
        if self._awaits_kernels or any(weight not in self._encodings for weight in chosen):
            if not (self._survey and self._survey.is_closed):
                self._begin_survey(order, room)
            if self._survey and self._survey.is_closed and can_decide and self._may_read_now(chosen, room):
                self._take_survey()
                chosen = self._ask(order, room)
        elif self._is_paced and chosen and set(chosen) == set(self._compressed):
            self._turns.note_settled()
        if can_decide or not chosen:
            self._change_to(order, {weight for weight in chosen if weight in self._encodings}, room)

    def _ask(self, order: list[Weight], room: int) -> list[Weight]:
        for weight, encoding in list(self._encodings.items()):
            is_cut_since = weight.slices and len(weight.slices) != encoding.parts
            if encoding is not weight.encoding and (encoding.is_doubted or is_cut_since):
                self.forget(weight)
        is_free, weights = self._device.settings.compress is True, {}
        for weight in order:
            if not weight.is_table:
                nbytes, skew = weight.encoding.uncompressed.region_bytes, weight.encoding.skew
                compressed = self.known_bytes(weight) if self._can_survey(weight) else None
                info = WeightInfo(
                    *(weight.name, nbytes, weight.first_use, weight.reuse),
                    compressed_bytes=compressed and skew + compressed,
                    unpack_seconds=0.0 if is_free else _UNPACK_LAUNCH + nbytes / self._packer.rate,
                    is_compressed=weight.encoding.is_compressed,
                )
                weights[info] = weight
        self._plain_bytes = sum(info.nbytes for info in weights)
        # Once compression makes all fit, the ring goes. Its room is not spare, for any change brings it back.
        self._ring_bytes = max(self._device.staging.size, self._ring_bytes if self.has_compressed else 0)
        link_seconds = self._link_seconds = self.meter.link_seconds(self._absent_bytes(room), self._link)
        if self._plain_bytes > room:  # weights that are to be packed arrive through the ring
            room = self._device.capacity(self._model().table, less=self._ring_bytes)
        waits = link_seconds if self.meter.wait_seconds is None or self._is_unseen() else self.meter.wait_seconds
        costs = Costs(room, self._link, link_seconds, 0.0 if is_free else self.meter.step_seconds, waits)
        return [weights[info] for info in self._device.policy.choose_compressed(list(weights), costs)]

    def _needs_copies(self) -> bool:
        """Return whether the compressed weights that do not fit would take too long if they were sent plain."""
        if (layout := self._holdings.layout) is None or not self._is_paced:
            return True
        absent_bytes = (layout.needed - self._resident_bytes()) * self._plain_bytes // max(layout.needed, 1)
        return self.meter.link_seconds(absent_bytes, self._link) > _BUSY * self.meter.compute_seconds

    def _resident_bytes(self) -> int:
        layout = self._holdings.layout
        return layout.table.addresses.mapped_bytes if layout else 0

    def _absent_bytes(self, room: int) -> int:
        ring_bytes = self._ring_bytes if self.has_compressed else self._device.staging.size
        return self._plain_bytes - room + ring_bytes if self._plain_bytes > room else 0

    @property
    def _link(self) -> float:
        return self._device.prices.link

    # Counting

    def _is_unseen(self) -> bool:
        """Return whether the model uses its weights in ways that do not bring them all to the device."""
        model = self._model()
        return bool(model.arranger.is_routed or model.captures.has_graph)

    def _counts_within_a_call(self) -> bool:
        """Return whether a survey uses a call's own uploads. If not, it makes them at once."""
        return self._is_paced and not self._is_unseen()

    def _can_survey(self, weight: Weight) -> bool:
        is_seen = not weight.slices and self._missed.get(weight, 0) < _MOST_SURVEYS
        return is_seen or weight in self._encodings or not self._is_paced or self._is_unseen()

    @property
    def _must_begin_build(self) -> bool:
        return self._awaits_kernels and not self._has_begun_build

    def _begin_build(self) -> None:
        """Set threads to build the kernels. That holds up the host, so it is done while the device is busy."""
        self._has_begun_build = True
        self._packer.prepare(filter(self.known_bytes, self._model().weights), waits=False)

    def _begin_survey(self, order: list[Weight], room: int) -> None:
        """Begin one that uses the next call, or else make one at once."""
        weights = [w for w in order if w not in self._encodings and self._can_survey(w) and self.known_bytes(w)]
        may_ask = self._has_begun_build or not self._is_paced
        self._awaits_kernels = not (may_ask and self._packer.prepare(weights, waits=not self._is_paced))
        if self._awaits_kernels or not self._is_allowed():
            return
        if self._counts_within_a_call():
            if self._turns.pay(delays.of_survey(weights, room, self._packer.rate), keeps_rest=True):
                self._survey = Survey(self._streamer, weights)
        elif self._can_afford(sum(weight.stop for weight in weights) / self._link):
            (survey := Survey(self._streamer, weights)).close(uploads=True)
            self._survey = survey

    def _may_read_now(self, chosen: list[Weight], room: int) -> bool:
        """Return whether to take the survey before this call, for a change. If not, the call's end hides that."""
        if not self._counts_within_a_call():
            return True
        if not chosen:
            return False
        change = self._in_place_seconds([each for each in chosen if not each.encoding.is_compressed], room)
        if not self._turns.can_pay(delays.of_reading(chosen) + change):
            self._turns.put_off(change)
            return False
        return True

    def _take_survey(self) -> None:
        survey, self._survey = self._survey, None
        assert survey is not None
        self._encodings.update(survey.results())
        for weight in survey.missed:
            self._missed[weight] = self._missed.get(weight, 0) + 1

    def _can_afford(self, seconds: float) -> bool:
        """Return whether work that no call hides may be done now. If so, it is paid for."""
        return self._turns.pay(seconds if self._is_paced else 0.0)

    # Changing

    def _change_to(self, order: list[Weight], chosen: set[Weight], room: int) -> None:
        current, layout = set(self._compressed), self._holdings.layout
        if chosen == current or layout is None or any(r.pins for weight in order for r in weight.regions()):
            return
        is_in_place = layout.table.addresses.is_virtual and not self._is_unseen() and not layout.is_fine
        is_in_place = is_in_place and all(weight.regions() for weight in chosen)
        if not (is_in_place and chosen > current):
            page_size, has_graph = layout.table.page_size, self._model().captures.has_graph
            absent = [weight for weight in chosen - current if not (is_in_place or weight.is_in_place())]
            seconds = delays.of_new_layout(absent, room, page_size, self._link, has_graph=has_graph)
            if self._plain_bytes <= room or self._can_afford(seconds):
                for weight in absent:
                    self._copies.make_now(weight, self._encodings[weight])
                return self._lay_out_anew(chosen)
        if is_in_place and (new := {weight: self._encodings[weight] for weight in chosen - current}):
            placed = [weight for weight in order if weight.regions()]
            if not self._can_afford(self._in_place_seconds(new, room)):
                return None
            try:
                compress_in_place(self._streamer, layout, placed, new)
            finally:
                self._note_change(order)
        return None

    def _in_place_seconds(self, weights: Collection[Weight], room: int) -> float:
        return delays.of_change_in_place(weights, room, self._packer.rate, self.meter.wait_seconds or 0.0)

    def _lay_out_anew(self, chosen: Collection[Weight]) -> None:
        model = self._model()
        with Uninterrupted():
            try:
                for weight in {*chosen, *self._compressed}:
                    self._set_encoding(weight, self._encodings[weight] if weight in chosen else None)
            finally:
                try:
                    model.arranger.lay_out("its model's compression has changed", anew=True)
                except BaseException:  # its regions have the sizes of other encodings
                    model.arranger.give_up_table("its model's compression has changed")
                    raise
                finally:
                    self._note_change(model.weights)

    def _set_encoding(self, weight: Weight, encoding: Compressed | None) -> None:
        """Change the encoding of a weight that is about to get a new region."""
        if (encoding or weight.encoding.uncompressed) is not weight.encoding:
            self._model().captures.outdate(f"the compression of {weight.name!r} has changed", weight)
            if encoding is None:
                self._copies.drop(weight)
                self._streamer.ring.forget_copies()
            weight.encoding = encoding or weight.encoding.uncompressed

    def _note_change(self, weights: Sequence[Weight]) -> None:
        with Uninterrupted():
            self._compressed = weakref.WeakSet(weight for weight in weights if weight.encoding.is_compressed)
            self._expected = len(self._compressed)
            self._turns.note_compressed()
        if listener := listener_of(self._device):
            listener.compressed(self._model())


def _address(weight: Weight) -> float:
    region = weight.places[0].region
    return region.offset if region else float("inf")
