"""Links and cards by name, for traces that were not recorded on them."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from aimdo.core.prices import Prices
from aimdo.lab.records import Hardware
from aimdo.util.sizes import Size, parse_size

LINKS = {"pcie3": 12e9, "pcie4": 24e9, "pcie5": 48e9}
"""The bytes a second that sixteen lanes carry in practice."""
_SLOWEST_LINK = 1e6  # a smaller number must have been meant with a unit
_USUAL_MAP_US = 100.0  # in use, on a host with the costs of `Prices`
_PACES = 0.5, 2.0  # beyond these, a map's time says more of the driver than of the host
_COLD = 0.5  # the share by which the program's own code is slower after a miss
_MOST_COLD = 0.25  # that delay at most, over the host's time for a miss


class Card(NamedTuple):
    """A card's nominal figures. Real kernels reach only a part of its two rates."""

    name: str
    link: float
    memory: int
    memory_rate: float
    """Bytes a second."""
    flops: float
    """In dense 16-bit matmuls that add up in 32 bits."""

    def hardware(self) -> Hardware:
        """The host is taken to be as quick as those that aimdo was measured on."""
        hardware = Hardware(self.name, self.link, self.memory, unpack=0.45 * self.memory_rate)
        return with_host(hardware._replace(map_us=Prices.map_page * 1e6, unmap_us=Prices.unmap_page * 1e6))


def with_host(hardware: Hardware, pace: float = 1.0) -> Hardware:
    """Fill in the pager's own costs, for a host that takes `pace` times as long as those of `Prices`."""

    def us(seconds: float) -> float:
        return round(pace * seconds * 1e6, 1)

    return hardware._replace(
        stream_us=us(Prices.streamed_use),
        miss_us=us(Prices.miss),
        evict_us=us(Prices.eviction),
        refuse_us=us(Prices.refusal),
        event_us=us(Prices.event),
    )


def with_host_by_maps(hardware: Hardware) -> Hardware:
    """Do as `with_host` for a recording that streams nothing. The time of its maps shows the host's pace.

    A streamed use counts twice, because it slows the program's own code too. Other recordings include that.
    """
    hardware = with_host(hardware, min(max(hardware.map_us / _USUAL_MAP_US, _PACES[0]), _PACES[1]))
    return hardware._replace(stream_us=2 * hardware.stream_us)


def when_cold(hardware: Hardware, host_us: float) -> float:
    """Return the time of the program's own code just after a miss. The driver's mapping has cooled its caches."""
    return host_us + min(_COLD * host_us, _MOST_COLD * hardware.miss_us) * hardware.overlaps


def when_warm(hardware: Hardware, host_us: float) -> float:
    """Undo `when_cold`."""
    return max(host_us / (1 + _COLD), host_us - _MOST_COLD * hardware.miss_us) if hardware.overlaps else host_us


CARDS = [
    Card(name, LINKS[link], int(0.96 * gibibytes * 2**30), gigabytes * 1e9, teraflops * 1e12)
    for name, link, gibibytes, gigabytes, teraflops in [
        ("H200", "pcie5", 141, 4800, 989),
        ("H100", "pcie5", 80, 3350, 989),
        ("A100", "pcie4", 80, 2039, 312),
        ("L4", "pcie4", 24, 300, 121),
        ("T4", "pcie3", 16, 320, 65),
        ("RTX 5090", "pcie5", 32, 1792, 210),
        ("RTX 4090", "pcie4", 24, 1008, 165),
        ("RTX 3090", "pcie4", 24, 936, 71),
        ("RTX 3060", "pcie4", 12, 360, 25),
    ]
]


def find_card(card: str | Mapping[str, Any]) -> Card:
    """Return a card by its name, or from a dict with the fields of `Card`."""
    if isinstance(card, Mapping):
        if card.keys() - {"name"} != set(Card._fields[1:]):
            raise ValueError(f"a card has {', '.join(Card._fields[1:])} and perhaps a name, not {list(card)}.")
        if not (isinstance(flops := card["flops"], int | float) and 1e6 <= flops < math.inf):
            raise ValueError(f"a card's `flops` is a number such as 100e12, not {flops!r}.")
        sizes = parse_size(card["memory"], "memory"), parse_size(card["memory_rate"], "memory_rate")
        return Card(str(card.get("name", "a card")), parse_link(card["link"]), *sizes, flops)
    for each in CARDS:
        if _bare(each.name) == _bare(str(card)):
            return each
    raise ValueError(
        f"unknown card {card!r}. Choose one of {', '.join(each.name for each in CARDS)}, or pass a dict."
    )


def _bare(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|[ _-]", "", name.lower())


def parse_link(link: Size) -> float:
    name = re.sub(r"[ _-]|\.0$", "", str(link).lower())
    with suppress(ValueError):
        rate = LINKS.get(name) or parse_size(link.strip().removesuffix("/s") if isinstance(link, str) else link)
        if rate >= _SLOWEST_LINK and not re.search("[KMGT]b", str(link)):  # "Gb" is bits
            return rate
    raise ValueError(
        f"unknown link {link!r}. Give one of {', '.join(LINKS)}, or bytes a second from 1 MB up, such as '12GB'."
    )
