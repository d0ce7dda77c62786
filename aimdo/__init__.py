"""Run PyTorch models larger than GPU memory. Importing this imports no torch, and touches no driver."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from aimdo import compat
from aimdo.backends import torch_version as _torch_version
from aimdo.errors import DriverError, PolicyError
from aimdo.lab.builder import TraceBuilder
from aimdo.lab.comparison import Comparison
from aimdo.lab.conformance import check_policy
from aimdo.lab.estimate import estimate_trace
from aimdo.lab.interleaving import interleave
from aimdo.lab.recorder import record
from aimdo.lab.routing_table import trace_from_routing
from aimdo.lab.simulation import Result, simulate
from aimdo.lab.sweep import compare
from aimdo.lab.trace import Trace
from aimdo.lab.watch import watch
from aimdo.pager import Pager
from aimdo.policy import Policy
from aimdo.region import Region
from aimdo.registry import init
from aimdo.stats import Stats
from aimdo.vbar import VBAR, Residency
from aimdo.vrambuf import Buffer

if TYPE_CHECKING:
    from aimdo.storage.checkpoint import Location

__version__ = "0.2.0"
__all__ = [
    "VBAR",
    "Buffer",
    "Comparison",
    "DriverError",
    "Pager",
    "Policy",
    "PolicyError",
    "Region",
    "Residency",
    "Result",
    "Stats",
    "Trace",
    "TraceBuilder",
    "check_policy",
    "compare",
    "compat",
    "estimate_trace",
    "from_pretrained",
    "init",
    "interleave",
    "offload",
    "record",
    "release",
    "restore",
    "simulate",
    "trace_from_routing",
    "watch",
]

_Model = TypeVar("_Model")


def offload(
    model: _Model,
    *,
    weights: Location | Sequence[Location] | None = None,
    prefix: str | None = None,
    **keywords: Any,
) -> _Model:
    """Make `model` run on the device, however little of it fits. This works in place, and returns `model`.

    Args:
        model: A `torch.nn.Module`, or a diffusers pipeline.
        weights: Where the values of a module on the meta device are: a safetensors file, an index of shards, a
            folder, or a list of those. Large weights stay there until they are used.
        prefix: What the keys of `weights` have before the module's own names. `None` finds it.
        keywords: Those of `init`. They apply to the whole device.
    """
    with _torch_version.required():
        from aimdo.loading.install import install
        from aimdo.storage.checkpoint import Checkpoint

    install(model, None if weights is None else Checkpoint(weights), prefix, keywords)
    return model


def from_pretrained(cls: type, name: Any, *arguments: Any, **keywords: Any) -> Any:
    """Like `cls.from_pretrained(name)` and then `offload`, but the weights stay on disk until they are used.

    Args:
        cls: A model or pipeline class of transformers, diffusers or peft, or another with `from_pretrained`.
        name: A folder, or a name on the Hugging Face hub. For diffusers it may be a single file too.
        arguments: They go to the library.
        keywords: Those of `init` are aimdo's. All others go to the library, except those that place the model.
    """
    with _torch_version.required():
        from aimdo.loading.pretrained import load

    return load(cls, name, arguments, keywords)


def release(model: _Model) -> _Model:
    """Give back an offloaded model's device memory, and the RAM that its files can replace. It stays callable."""
    from aimdo.loading import install

    install.release(model)
    return model


def restore(model: _Model) -> _Model:
    """Make an offloaded model an ordinary one again, on the CPU. This works in place, and returns `model`."""
    from aimdo.loading.install import uninstall

    uninstall(model)
    return model
