"""From tensors, in memory or in files, to the weights of a model. Each comes with its tensors' outlines."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from aimdo.backends.tensors import outside_inference_mode
from aimdo.models.spans import joint_span, on_host, outline, skew_of
from aimdo.models.weight import TensorWeight
from aimdo.storage.copies import HostCopy
from aimdo.storage.stored import Stored
from aimdo.streaming.model import PagedModel


def adopt(
    model: PagedModel, name: str, tensors: Sequence[torch.Tensor]
) -> tuple[TensorWeight, list[torch.Tensor]]:
    """Make one weight of overlapping `tensors`."""
    model.prepare_to_adopt()
    hosts = on_host(tensors)
    whole = joint_span(hosts)
    copy = HostCopy(model.cache, len(whole), memory=hosts[0].untyped_storage(), address=whole.start)
    # `.to(device)` aligns a tensor that it moves, and leaves one that is already there as it is.
    in_place = str(tensors[0].device) == model.device.name
    weight = TensorWeight(model, name, copy, hosts[0], skew=skew_of(tensors) if in_place else 0)
    views = [outline(host) for host in hosts]
    return model.add(weight, [view.untyped_storage() for view in views]), views


def adopt_stored(model: PagedModel, name: str, stored: Stored) -> tuple[TensorWeight, torch.Tensor]:
    model.prepare_to_adopt()
    with outside_inference_mode():
        counter = torch.empty(0, device="cpu")
        view = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
    weight = TensorWeight(model, name, HostCopy(model.cache, stored.nbytes, stored), counter)
    return model.add(weight, [view.untyped_storage()]), view


def replace(old: TensorWeight, value: torch.Tensor | Stored) -> tuple[TensorWeight, torch.Tensor]:
    """Adopt `value` in the place of `old`."""
    if isinstance(value, Stored):
        new, view = adopt_stored(old.model, old.name, value)
    else:
        new, (view,) = adopt(old.model, old.name, [value])
    old.traced.clear()
    new.is_packed = old.is_packed
    old.model.hand_over(old, new)
    return new, view
