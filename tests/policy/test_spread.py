from itertools import pairwise

import pytest

from aimdo.policy import WeightInfo
from aimdo.policy.spread import SpreadPolicy
from tests.support import PAGE, paged, picture, touch


def test_whatever_is_cut_off_the_end_is_spread_over_the_step():
    weights = [WeightInfo(str(index), 1) for index in range(200)]
    layout = SpreadPolicy().layout(weights)
    for cut in range(10, 200, 10):
        streamed = sorted(int(weight.name) for weight in layout[-cut:])
        gaps = [later - earlier for earlier, later in pairwise([*streamed, streamed[0] + 200])]
        assert max(gaps) <= 2.5 * 200 / cut + 1


@pytest.mark.parametrize(("policy", "expected"), [("watermark", "11000000"), ("spread", "11111111")])
def test_only_spread_grows_back_by_itself(host, policy, expected):
    host.policy = policy
    vbar, regions = paged(host, 8)
    touch(*regions)
    vbar.evict(6 * PAGE)
    touch(*regions * 3)
    assert picture(vbar) == expected


def test_regrowth_takes_from_lower_priorities_and_not_from_higher_ones(host):
    host.budget = 6 * PAGE
    (low, in_low), (high, in_high) = paged(host, 4), paged(host, 4)
    touch(*in_high)
    high.evict(4 * PAGE)
    touch(*in_low, *in_high * 3, *in_low * 3)
    assert (picture(high), picture(low)) == ("1111", "1100")
