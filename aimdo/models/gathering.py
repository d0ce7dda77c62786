"""Launch the gather kernel on a weight, for experts.py and lookups.py."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aimdo.kernels.gather import Gather, How, has_kernel
from aimdo.models import capture
from aimdo.models.parts import is_gatherable, launch_gather
from aimdo.models.view import WeightView
from aimdo.models.weight import TensorWeight
from aimdo.streaming.events import listener_of


def are_indices(indices: Any, weight: Tensor) -> bool:
    """Return whether these are some plain integers on the device of `weight`."""
    is_plain = type(indices) is Tensor and indices.dtype in (torch.int32, torch.int64)
    return (
        is_plain
        and indices.layout is torch.strided
        and not (indices.is_nested or indices.is_neg())
        and (indices.device == weight.device)
    )


def can_launch(weight: TensorWeight) -> bool:
    device = weight.model.device
    return (
        is_gatherable(weight)
        and not device.settings.verify
        and has_kernel(device.backend)
        and device.backend.can_wait()
    )


def launch(weight: TensorWeight, gather: Gather, out: Tensor) -> bool:
    """Queue a gather into `out`. Return false if a part of the weight is neither resident nor page-locked."""
    model, is_lookup = weight.model, gather.how is How.ROWS
    model.check_open()
    table = model.routing.table(weight, 1 if is_lookup else gather.parts)
    if table is None:
        return False
    counts = 0 if is_lookup else table.counts_address
    if listener := None if is_lookup else listener_of(model.device):
        kept = gather._replace(indices=None if gather.indices is None else gather.indices.clone())
        listener.gathers(weight, kept.routes, grouped=gather.how is How.ENDS)
    launch = partial(launch_gather, weight, gather, table.address, counts, out.data_ptr())
    is_launched = model.routing.launch(weight, table, launch)
    if listener:
        listener.resumed() if is_launched else listener.did_not_gather()
    if not is_launched:
        return False
    if is_lookup:
        model.device.counters.uploaded_bytes += out.nbytes * table.needs_host
    elif not model.callers:
        model.hear()
    return True


class Stack:
    """Remembers that a tensor was indexed by a gather, so that the next index can skip dispatch and its checks."""

    __slots__ = ("_device", "_dtype", "_parts", "_shape", "_size", "_table", "_weight")

    def __init__(self, stack: WeightView) -> None:
        self._weight, self._dtype, self._device = stack.aimdo_use.weight, stack.dtype, stack.device
        self._parts, *self._shape = stack.shape
        self._size = self._weight.stop // self._parts
        self._table = self._weight.model.routing.table(self._weight, self._parts)

    def index(self, indices: Sequence[Any]) -> Tensor | None:
        """Return `stack[indices]`, or `None` if this is not like the last time."""
        weight, table, picks = self._weight, self._table, indices[0]
        model = weight.model
        is_plain = type(picks) is Tensor and picks.dtype is torch.int64 and picks.device == self._device
        if not (
            is_plain
            and len(indices) == 1
            and (count := picks.numel())
            and picks.ndim == 1
            and picks.is_contiguous()
        ):
            return None
        with model.streamer.lock:
            is_as_before = table and weight.slices and model.callers and model.device.has_silent_hits
            if not is_as_before or not table or model.closed or capture.active or not is_gatherable(weight):
                return None
            out = torch.empty(count, *self._shape, dtype=self._dtype, device=self._device)
            gather = Gather(How.PICKS, picks, self._parts, self._size, True)
            launch = partial(launch_gather, weight, gather, table.address, table.counts_address, out.data_ptr())
            return out if model.routing.launch(weight, table, launch) else None
