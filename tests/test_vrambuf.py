import pytest
import torch

from tests.support import PAGE, allow, paged, picture, touch


def test_a_buffer_grows_in_place_at_the_cost_of_weights(pager):
    allow(pager, 4 * PAGE)
    vbar, regions = paged(pager, 4)
    touch(*regions)
    buffer = pager.buffer("1GiB")
    first = buffer.get(100).fill_(9)
    grown = buffer.get(3 * PAGE)
    assert (buffer.size, picture(vbar)) == (3 * PAGE, "1000")
    assert grown.data_ptr() == first.data_ptr() and grown[:100].tolist() == [9] * 100


def test_a_buffer_is_never_evicted_and_closing_it_returns_the_room(pager):
    allow(pager, 4 * PAGE)
    with pager.buffer("1GiB") as buffer:
        buffer.get(3 * PAGE)
        _, regions = paged(pager, 4)
        assert touch(*regions) == [True, False, False, False]
    touch(*regions)
    assert all(touch(*regions))
    with pytest.raises(RuntimeError, match="closed"):
        buffer.get(1)


def test_a_buffer_that_cannot_grow_says_why_and_stays_as_it_was(pager):
    allow(pager, 4 * PAGE)
    _, (region,) = paged(pager, 1)
    buffer = pager.buffer(8 * PAGE)
    buffer.get(PAGE)
    with pytest.raises(ValueError, match="past its max_size"):
        buffer.get(9 * PAGE)
    with region.pinned(), pytest.raises(torch.OutOfMemoryError, match=r"room for 6.0 MiB.*budget.*raise `budget`"):
        buffer.get(4 * PAGE)
    with pytest.raises(ValueError, match=r"buffers hold 2.0 MiB"):
        pager.budget = PAGE // 2
    assert buffer.size == PAGE
