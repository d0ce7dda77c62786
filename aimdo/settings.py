"""The keywords of `aimdo.init` that belong to one pager, and the environment's switches, read and checked."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from aimdo.backends.base import Backend
from aimdo.policy import Policy
from aimdo.policy.naming import resolve
from aimdo.util.sizes import MiB, Size, format_size, parse_size, round_up

if TYPE_CHECKING:
    from aimdo.pager import Pager

_SWITCHES = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(["0", "false", "no", "off"], False)


@dataclass(frozen=True)
class Settings:
    budget: int | None = None
    headroom: int = 256 * MiB
    policy: Policy = field(default_factory=lambda: resolve("auto"))
    page_size: int = 32 * MiB
    host_budget: int | None = None
    virtual_memory: bool = True
    verify: bool = False

    @classmethod
    def from_environment(cls) -> Settings:
        return cls(virtual_memory=_switch("AIMDO_VIRTUAL_MEMORY", True), verify=_switch("AIMDO_VERIFY", False))

    def updated(self, **given: Any) -> Settings:
        """These settings with some changed, each as a user would write it."""
        for name, value in given.items():
            if name == "policy":
                given[name] = resolve(value)
            elif value is not None or name not in ("budget", "host_budget"):
                given[name] = parse_size(value, name, allow_zero=name == "headroom")
        return replace(self, **given)


def _switch(variable: str, default: bool) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in _SWITCHES:
        raise ValueError(f"{variable} is {value[:40]!r}. Set it to 1 or 0.")
    return _SWITCHES.get(value, default)


def check_page_size(page_size: Size, backend: Backend) -> int:
    nbytes = parse_size(page_size, "page_size")
    if nbytes % backend.granularity:
        raise ValueError(
            f"{backend.name} cannot map pages of {nbytes} bytes. Make `page_size` a multiple of "
            f"{format_size(backend.granularity)}."
        )
    return nbytes


def _needs(pager: Pager, weight_bytes: int) -> tuple[int, int]:
    """Those of the largest weight, and of the buffers."""
    with pager._lock:
        largest = max(weight_bytes, pager._weight_sizes.nbytes)
        return round_up(largest, pager._backend.granularity), pager._buffer_bytes()


def validate(pager: Pager, settings: Settings, weight_bytes: int = 0) -> None:
    """Refuse settings under which the buffers, and one weight at a time, do not fit."""
    pager._check_open()
    check_page_size(settings.page_size, pager._backend)
    if getattr(settings.policy, "needs_future", False) and not pager._next_use:
        raise ValueError(f"{type(settings.policy).__name__} needs the future. Use it with aimdo.simulate().")
    if not weight_bytes and settings.budget == pager._ledger.budget:  # buffers may have filled it since
        return
    if settings.budget is None:
        return
    if sum(_needs(pager, weight_bytes)) > settings.budget:
        pager._leftovers.collect()
    largest, buffers = _needs(pager, weight_bytes)
    if settings.budget >= largest + buffers:
        return
    raise ValueError(
        f"a budget of {format_size(settings.budget)} is too small for {pager.device}: the largest "
        f"layer needs {format_size(largest)}, and buffers hold {format_size(buffers)}. Raise "
        f"`budget` to at least {largest + buffers} bytes, plus room for activations on a GPU."
    )
