"""Which kernel gathers the parts of a weight. That depends on its encoding."""

from typing import cast

from aimdo.kernels.gather import Gather
from aimdo.kernels.packing import Packing
from aimdo.models.weight import TensorWeight
from aimdo.streaming.compressed import Compressed


def is_gatherable(weight: TensorWeight) -> bool:
    """Return whether a gather gives the bytes that an operation reads."""
    encoding = weight.encoding
    return encoding.is_plain or (isinstance(encoding, Compressed) and cast(Packing, encoding.codec).can_gather)


def launch_gather(weight: TensorWeight, gather: Gather, table: int, counts: int, out: int) -> None:
    if (encoding := weight.encoding).is_compressed:
        cast(Packing, cast(Compressed, encoding).codec).gather(gather, table, counts, out)
    else:
        gather.launch(weight.model.device.backend, table, counts, out)
