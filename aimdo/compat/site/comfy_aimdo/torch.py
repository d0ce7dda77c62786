"""Tensors over the memory of the other modules. They own nothing."""

import logging

import torch

from aimdo.backends.tensors import tensor_at

from .host_buffer import HostBuffer

log = logging.getLogger("aimdo")

_NO_ALLOCATOR = "comfy_aimdo has no allocator to plug in: torch's own already evicts weights"


def get_tensor_from_raw_ptr(ptr: int, size: int, device: torch.device | str | int) -> torch.Tensor:
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return tensor_at(device, int(ptr), int(size), torch.uint8, [int(size)])


def aimdo_to_tensor(alloc: tuple[object, int, int], device: torch.device | str | int) -> torch.Tensor:
    return get_tensor_from_raw_ptr(alloc[1], alloc[2], device)


def hostbuf_to_tensor(hostbuf: HostBuffer) -> torch.Tensor:
    return get_tensor_from_raw_ptr(hostbuf.get_raw_address(), hostbuf.size, "cpu")


class CUDAPluggableAllocator(torch.cuda.memory.CUDAPluggableAllocator):
    def __init__(self) -> None:
        raise RuntimeError(f"{_NO_ALLOCATOR}. For aimdo's, call aimdo.init(allocator='pluggable').")


def get_torch_allocator() -> None:
    """Callers take `None` to mean that they should leave torch's allocator alone."""
    log.warning(_NO_ALLOCATOR)
