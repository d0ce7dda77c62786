"""The engine takes every size and address of a weight from its encoding."""

import ctypes

import numpy
import pytest

import aimdo
from aimdo import registry
from aimdo.storage.copies import HostCopy
from aimdo.storage.store import Store
from aimdo.streaming.encoding import Encoding
from aimdo.streaming.model import PagedModel
from aimdo.streaming.weight import Use, Weight
from tests.support import PAGE

COUNT = 6


class Widened(Encoding):
    """Each stored byte is used as four."""

    def __init__(self, stored_bytes):
        super().__init__(4 * stored_bytes, stored_bytes)

    def stored_span(self, start, stop):
        return start // 4, (stop - start) // 4

    def decode(self, base, start, stop):
        stored = ctypes.string_at(self.stored_at(base, start, stop), (stop - start) // 4)
        self.buffer = numpy.frombuffer(stored, numpy.uint8).astype(numpy.uint32)
        return self.buffer.ctypes.data


def widened_model():
    model, weights = PagedModel(registry.in_use("cpu").models(Store), "widened"), {}
    for seed in range(COUNT):
        values = numpy.random.default_rng(seed).integers(256, size=PAGE, dtype=numpy.uint8)
        copy = HostCopy(model.cache, PAGE, memory=values, address=values.ctypes.data)
        weights[model.add(Weight(model, f"weight {seed}", Widened(PAGE), copy))] = values
    model.arranger.lay_out()
    return model, weights


def read(model, use):
    def work(addresses):
        return numpy.frombuffer(ctypes.string_at(addresses[0], use.stop - use.start), numpy.uint32)

    model.cut_if_sliced(use)
    if not (pins := model.pin(use)):
        return model.stream([use], work)
    values = work([model.streamer.address(use, pins.address)])
    pins.unpin()
    return values


@pytest.mark.parametrize("verify", ["0", "1"])
@pytest.mark.parametrize("resident", [0, 2, COUNT])
@pytest.mark.parametrize("start, stop", [(0, PAGE), (PAGE // 2, 3 * PAGE // 4), (1001, 77777)])
def test_a_weight_stays_small_until_it_is_used(monkeypatch, verify, resident, start, stop):
    monkeypatch.setenv("AIMDO_VERIFY", verify)
    pager = aimdo.init("cpu", page_size=PAGE, policy="watermark")
    model, weights = widened_model()
    (vbar,) = pager.vbars
    vbar.set_watermark(resident * PAGE)
    for weight, values in weights.items():
        assert numpy.array_equal(read(model, Use(weight, 4 * start, 4 * stop)), values[start:stop])
    stats, granted = pager.stats(), stop - start if stop - start == PAGE // 4 else PAGE  # a slice, or the whole
    assert vbar.size == COUNT * PAGE and stats.resident_bytes == resident * granted
    assert stats.uploaded_bytes == resident * granted + (COUNT - resident) * (stop - start)
    assert stats.staging_bytes <= 4 * PAGE


def test_the_budget_need_only_hold_the_stored_form():
    pager = aimdo.init("cpu", page_size=PAGE)
    model, weights = widened_model()
    pager.budget = PAGE
    for weight, values in weights.items():
        assert numpy.array_equal(read(model, Use(weight, 0, 4 * PAGE)), values)
    assert pager.stats().used_bytes == PAGE
