"""Run PyTorch models larger than GPU memory. Importing this imports no torch, and touches no driver."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

from aimdo.devices import init
from aimdo.errors import DriverError, PolicyError
from aimdo.pager import Pager
from aimdo.policy import Policy
from aimdo.stats import Stats
from aimdo.vbar import VBAR, Region, Residency
from aimdo.vrambuf import Buffer

if TYPE_CHECKING:
    import torch

__version__ = "0.1.0"
__all__ = [
    "VBAR",
    "Buffer",
    "DriverError",
    "Pager",
    "Policy",
    "PolicyError",
    "Region",
    "Residency",
    "Stats",
    "init",
    "offload",
    "restore",
]

_Model = TypeVar("_Model", bound="torch.nn.Module")


def offload(model: _Model, **keywords: Any) -> _Model:
    """Make `model` run on the device, however little of it fits. This works in place, and returns `model`.

    The keywords are those of `init`, and apply to the whole device.
    """
    from aimdo.models.install import install

    install(model, keywords)
    return model


def restore(model: _Model) -> _Model:
    """Make an offloaded model an ordinary one again, on the CPU. This works in place, and returns `model`."""
    from aimdo.models.install import uninstall

    uninstall(model)
    return model
