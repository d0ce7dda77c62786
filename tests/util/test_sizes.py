import numpy
import pytest

from aimdo.util.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        ("6GiB", 6 << 30),
        ("6 GB", 6 * 10**9),
        ("1.5g", 3 << 29),
        (" 32mib\r\n", 32 << 20),
        (".5K", 512),
        ("12 B", 12),
        ("4096", 4096),
        (8e9, 8 * 10**9),
        (numpy.int64(7), 7),
    ],
)
def test_sizes_are_read_as_people_write_them(size, nbytes):
    assert parse_size(size) == nbytes


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        *[(size, "must be positive") for size in (0, -1, "-2GiB", "0 MB", "0.0001k")],
        *[(size, "cannot read") for size in ("", "lots", "1,5g", "6 GiBs", "1e9", "9" * 100_000)],
        *[(size, "whole number") for size in (0.5, "1.5", float("nan"), float("inf"))],
        *[(size, "must be a size") for size in (None, True, [1])],
        (10**400, "larger than any address space"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_size_names_the_argument_the_cause_and_the_remedy(size, cause):
    with pytest.raises((ValueError, TypeError), match=cause) as error:
        parse_size(size, "budget")
    assert "budget" in str(error.value) and "'6GiB'" in str(error.value)


def test_sizes_are_shown_in_binary_units():
    assert [format_size(n) for n in (0, 1536, 3 << 30)] == ["0 B", "1.5 KiB", "3.0 GiB"]
