"""Look up rows of a table that is not resident, by fetching only those rows."""

import torch
from torch import Tensor

from aimdo.kernels.gather import Gather, How
from aimdo.models import capture, gathering
from aimdo.models.pageable import SMALLEST_LOOKED_UP
from aimdo.models.view import WeightView
from aimdo.models.weight import TensorWeight

_DENSE = 1 / 2  # a lookup of more than this share of a table is an ordinary use of it, if the budget allows


def look_up(table: WeightView, ids: Tensor, *, wraps: bool = False) -> Tensor | None:
    """Return those rows of a contiguous matrix, or `None` if the whole serves better. Hold the streamer's lock."""
    weight, start, stop = table.aimdo_use
    if stop - start < max(weight.stop, SMALLEST_LOOKED_UP) or table.is_conj() or table.is_neg():
        return None
    model, (count, width) = weight.model, table.shape
    graph = capture.active and capture.current(model)
    if graph and not (weight.encoding.is_plain and graph.can_gather(weight)):
        return None
    if not graph and _is_whole_better(weight, ids, count):
        return None
    gather = Gather(How.ROWS, ids.contiguous(), count, width * table.itemsize, wraps)
    out = torch.empty([*ids.shape, width], dtype=table.dtype, device=table.device)
    if not ids.numel():
        return out
    if graph:
        graph.gather(weight, gather, out.data_ptr())
    else:
        is_in_ram = weight.copy.memory is not None  # a few rows are no reason to read a whole table
        can_launch = is_in_ram and weight.encoding.is_plain and gathering.can_launch(weight)
        if not (can_launch and gathering.launch(weight, gather, out)):
            _fetch_from_host(table, gather, out.view(-1, width))
    return out


def _is_whole_better(weight: TensorWeight, ids: Tensor, count: int) -> bool:
    model, region = weight.model, weight.places[-1].region
    model.check_open()
    device = model.device
    if not device.backend.can_wait():
        return True  # which says why that cannot be
    if ids.numel() > _DENSE * count and 2 * weight.stop <= model.arranger.capacity():
        return True
    if region is None or not weight.encoding.is_plain or device.listener:
        return False  # the whole would have to be decoded, and a trace would show it as needed
    if region.resident:
        return True
    # It may come to stay when the model has shown what else it needs, and nothing has to go for it.
    is_spare = region.table.absent_bytes() <= device.budget.room_for_weights and not region.is_above_watermark()
    return is_spare and not model.is_learning


def _fetch_from_host(table: WeightView, gather: Gather, out: Tensor) -> None:
    """Do as the kernel, from the host copy or its files. Each row is read once, and crosses the link once."""
    assert gather.indices is not None
    weight, ids = table.aimdo_use.weight, gather.indices.flatten().cpu().long()
    lowest, highest = map(int, ids.aminmax())
    if lowest < -gather.parts * gather.wraps or highest >= gather.parts:
        raise IndexError(f"index out of range in self: {weight.name!r} has {gather.parts} rows")
    numbers, slots = (ids % gather.parts).unique(return_inverse=True)
    rows = weight.store.access.read_rows(weight.host_copy(), numbers, gather.size)
    torch.index_select(rows.to(out.device), 0, slots.to(out.device), out=out.view(torch.uint8))
    weight.model.device.counters.uploaded_bytes += rows.nbytes
