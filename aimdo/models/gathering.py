"""Launch the gather kernel on a weight, for experts.py and lookups.py."""

from typing import Any

import torch
from torch import Tensor

from aimdo.kernels.gather import Gather, How, has_kernel
from aimdo.models.weight import TensorWeight


def are_indices(indices: Any, weight: Tensor) -> bool:
    """Return whether these are some plain integers on the device of `weight`."""
    is_plain = type(indices) is Tensor and indices.dtype in (torch.int32, torch.int64)
    return (
        is_plain
        and indices.layout is torch.strided
        and not (indices.is_nested or indices.is_neg())
        and (indices.device == weight.device)
    )


def is_plain(weight: TensorWeight) -> bool:
    """Return whether the weight is stored as it is used, so that a copy of a part is all that it takes."""
    return weight.encoding.copy is None


def can_launch(weight: TensorWeight) -> bool:
    device = weight.model.device
    return (
        is_plain(weight)
        and not device.settings.verify
        and has_kernel(device.backend)
        and device.backend.can_wait()
    )


def launch(weight: TensorWeight, gather: Gather, out: Tensor) -> bool:
    """Queue a gather into `out`. Return false if a part of the weight is neither resident nor page-locked."""
    model, is_lookup = weight.model, gather.how is How.ROWS
    model.check_open()
    backend, table = model.device.backend, model.routing.table(weight, 1 if is_lookup else gather.parts)
    counts = 0 if is_lookup else table.counts_address
    if not model.routing.launch(
        weight, table, lambda: gather.launch(backend, table.address, counts, out.data_ptr())
    ):
        return False
    if is_lookup:
        model.device.counters.uploaded_bytes += out.nbytes * table.needs_host
    elif not model.callers:
        model.hear()
    return True
