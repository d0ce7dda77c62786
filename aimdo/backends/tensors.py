"""Tensors over addresses that torch did not allocate."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def outside_inference_mode() -> AbstractContextManager[object]:
    """Tensors made in this context can be used in any mode.

    Ctrl-C can cut `torch.inference_mode(False)` short, which leaves the thread's grad mode wrong. The C++
    guard under it has no such gap.
    """
    import torch

    return torch._C._InferenceMode(False)


def copy_flags(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Have `target` read its bytes conjugated or negated, just as `source` does, and return it."""
    import torch

    if source.is_conj() != target.is_conj():
        torch._C._set_conj(target, source.is_conj())
    if source.is_neg() != target.is_neg():
        torch._C._set_neg(target, source.is_neg())
    return target


def tensor_at(
    device: str | torch.device,
    address: int,
    nbytes: int,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int] = (),
    owner: object = None,
) -> torch.Tensor:
    """View `nbytes` at `address`, which need not be mapped yet. The view keeps `owner` alive.

    The public ways (DLPack, `__cuda_array_interface__`) ask the driver about the address, which fails
    while it is unmapped.
    """
    import torch

    storage = torch._C._construct_storage_from_data_pointer(address, torch.device(device), nbytes)
    if owner is not None:
        storage._aimdo_owner = owner  # type: ignore[attr-defined]
    with outside_inference_mode(), torch._C._DisableFuncTorch():  # a transform would wrap it
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)  # type: ignore
