"""Policies: who is admitted, who goes, and in which order weights are laid out. They decide, and do nothing."""

from __future__ import annotations

from aimdo.policy.auto import AutoPolicy
from aimdo.policy.base import Policy, Victim
from aimdo.policy.spread import SpreadPolicy
from aimdo.policy.view import ModelView, Page, RegionView, View, Watermark, WeightInfo
from aimdo.policy.watermark import WatermarkPolicy

__all__ = ["ModelView", "Page", "Policy", "RegionView", "Victim", "View", "Watermark", "WeightInfo"]

_BUILT_IN = (AutoPolicy, SpreadPolicy, WatermarkPolicy)


def _resolve(policy: str | Policy | type[Policy]) -> Policy:
    """The policy object for a name, a class or an object."""
    if isinstance(policy, str):
        for kind in _BUILT_IN:
            if kind.name == policy.strip().lower():
                return kind()
        names = ", ".join(repr(kind.name) for kind in _BUILT_IN)
        raise ValueError(f"unknown policy {policy!r}. Choose one of {names}, or pass an aimdo.Policy.")
    if not callable(getattr(policy, "victims", None)):
        raise TypeError(
            f"{policy!r} is not a policy: it has no `victims` method. Pass a name, or subclass aimdo.Policy."
        )
    return policy() if isinstance(policy, type) else policy
