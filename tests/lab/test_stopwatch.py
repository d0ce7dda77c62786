"""Timings as a GPU would give them, for a program whose own times are known."""

import pytest

from aimdo.lab.stopwatch import Mark, Moment, intervals


def observed(program, stall=0.0, paging=0.0, queue=1 << 30, expected=()):
    """`program` is a list of host time, device time and whether the host waits, all in milliseconds."""
    host, device, marks = 5.0, 5.0, []
    for own_host, own_device, waits in [*program, (0, 0, False)]:
        if len(marks) >= queue:
            host = max(host, marks[-queue].arrives.device * 1e3 + 3)
        arrives = Moment(host / 1e3, (max(host, device) - 3) / 1e3)  # the two clocks have different origins
        host += paging
        device = max(host, max(device, host - paging) + stall)
        marks.append(Mark(arrives, Moment(host / 1e3, (device - 3) / 1e3)))
        device += own_device
        host = max(host + own_host, device if waits else 0)
    kinds = [waits for _, _, waits in program]
    return [(host * 1e3, device * 1e3, waits) for host, device, waits, _ in intervals(marks, kinds, expected)]


def test_stalls_and_paging_are_left_out():
    program = [(0.1, 1.0, False), (0.2, 0.5, False)] * 10
    for seen, true in zip(observed(program, stall=2.0, paging=0.3), program, strict=True):
        assert seen == pytest.approx(true)


def test_an_idle_device_is_not_charged_for_the_hosts_paging():
    assert all(each == pytest.approx((1, 1, False)) for each in observed([(1.0, 0.1, False)] * 10, paging=0.5))


def test_a_wait_for_the_device_is_found_and_holds_no_stall():
    program = [(0.1, 1.0, False), (0.1, 1.0, False), (0.1, 1.0, True)] * 5
    seen = observed(program, stall=3.0)
    assert [waits for _, _, waits in seen] == [waits for _, _, waits in program]
    assert max(host for host, _, _ in seen) == pytest.approx(1.0)


def test_a_full_queue_does_not_pass_for_the_hosts_own_time():
    seen = observed([(0.1, 0.3, False)] * 300, stall=2.0, queue=100)
    assert max(host for host, _, _ in seen) == pytest.approx(0.3)


def test_a_short_stall_that_a_slow_host_hides_is_no_wait():
    seen = observed([(0.5, 0.02, False)] * 10, stall=0.2)
    assert all((host, waits) == (pytest.approx(0.5), False) for host, _, waits in seen)


def test_a_wait_that_no_lag_shows_counts_where_it_is_expected():
    seen = observed([(0.5, 0.02, False), (0.5, 0.02, True)] * 3, stall=0.2, expected={1, 3, 5})
    assert [waits for _, _, waits in seen] == [False, True] * 3
    busy = observed([(0.1, 1.0, False)] * 6, expected={1, 3, 5})
    assert not any(waits for _, _, waits in busy)
