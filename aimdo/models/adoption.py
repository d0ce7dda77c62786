"""From tensors, in memory or in files, to the weights of a model. Each comes with its tensors' outlines."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from aimdo.backends.tensors import outside_inference_mode
from aimdo.models.spans import joint_span, on_host, outline, skew_of
from aimdo.storage.copies import HostCopy
from aimdo.storage.stored import Stored
from aimdo.streaming.model import PagedModel
from aimdo.streaming.weight import Weight


def adopt(model: PagedModel, name: str, tensors: Sequence[torch.Tensor]) -> tuple[Weight, list[torch.Tensor]]:
    """Make one weight of overlapping `tensors`."""
    model.prepare_to_adopt()
    hosts = on_host(tensors)
    whole = joint_span(hosts)
    copy = HostCopy(model.shelf, len(whole), memory=hosts[0].untyped_storage(), address=whole.start)
    # `.to(device)` aligns a tensor that it moves, and leaves one that is already there as it is.
    in_place = str(tensors[0].device) == model.pager.device
    weight = Weight(model, name, copy, hosts[0], skew=skew_of(tensors) if in_place else 0)
    views = [outline(host) for host in hosts]
    return model.add(weight, views), views


def adopt_stored(model: PagedModel, name: str, stored: Stored) -> tuple[Weight, torch.Tensor]:
    model.prepare_to_adopt()
    with outside_inference_mode():
        counter = torch.empty(0, device="cpu")
        view = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
    return model.add(Weight(model, name, HostCopy(model.shelf, stored.nbytes, stored), counter), [view]), view


def replace(old: Weight, value: torch.Tensor | Stored) -> tuple[Weight, torch.Tensor]:
    """Adopt `value` in the place of `old`."""
    if isinstance(value, Stored):
        new, view = adopt_stored(old.model, old.name, value)
    else:
        new, (view,) = adopt(old.model, old.name, [value])
    old.model.hand_over(old, new)
    return new, view
