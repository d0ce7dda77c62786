"""The keywords of `aimdo.init` that belong to one pager, read and checked."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from aimdo.backends.base import Backend
from aimdo.policy import Policy
from aimdo.policy.naming import resolve
from aimdo.sizes import MiB, Size, format_size, parse_size


@dataclass(frozen=True)
class Settings:
    budget: int | None = None
    headroom: int = 256 * MiB
    policy: Policy = field(default_factory=lambda: resolve("auto"))
    page_size: int = 32 * MiB
    host_budget: int | None = None

    def updated(self, **given: Any) -> Settings:
        """These settings with some changed, each as a user would write it."""
        for name, value in given.items():
            if name == "policy":
                given[name] = resolve(value)
            elif value is not None or name not in ("budget", "host_budget"):
                given[name] = parse_size(value, name, allow_zero=name == "headroom")
        return replace(self, **given)


def check_page_size(page_size: Size, backend: Backend) -> int:
    nbytes = parse_size(page_size, "page_size")
    if nbytes % backend.granularity:
        raise ValueError(
            f"{backend.name} cannot map pages of {nbytes} bytes. Make `page_size` a multiple of "
            f"{format_size(backend.granularity)}."
        )
    return nbytes
