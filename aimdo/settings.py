"""The keywords of `aimdo.init` that belong to one pager, and the environment's switches, read and checked."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Any

from aimdo.backends.base import Backend
from aimdo.policy import Policy
from aimdo.policy.naming import resolve
from aimdo.util.sizes import MiB, Size, format_size, parse_size

_SWITCHES = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(["0", "false", "no", "off"], False)


@dataclass(frozen=True)
class Settings:
    budget: int | None = None
    headroom: int = 256 * MiB
    policy: Policy = field(default_factory=lambda: resolve("auto"))
    page_size: int = 32 * MiB
    host_budget: int | None = None
    compress: bool | None = None
    virtual_memory: bool = True
    verify: bool = False

    @classmethod
    def from_environment(cls) -> Settings:
        return cls(virtual_memory=_switch("AIMDO_VIRTUAL_MEMORY", True), verify=_switch("AIMDO_VERIFY", False))

    def updated(self, **given: Any) -> Settings:
        """Return these settings with some changed, each as a user would write it, or `self` if none does."""
        for name, value in given.items():
            if name == "policy":
                given[name] = resolve(value)
            elif name == "compress":
                if not (value is None or isinstance(value, bool)):
                    raise TypeError(f"`compress` is None, True or False, not {value!r}.")
            elif value is not None or name not in ("budget", "host_budget"):
                given[name] = parse_size(value, name, allow_zero=name == "headroom")
        new = replace(self, **given)
        return self if new.policy is self.policy and new == self else new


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
