"""allocator="pluggable": aimdo is torch's allocator. This file plugs the heap into torch."""

# ruff: noqa: SLF001  (torch's public `CUDAPluggableAllocator` takes names in a library, and we have addresses)

import ctypes
import os
from collections.abc import Callable
from typing import NoReturn

import torch

from aimdo.allocator import cxx, imports, options, trampoline
from aimdo.allocator.heap import Heap
from aimdo.allocator.memory_stats import MemoryStats
from aimdo.allocator.self_check import allocate_once
from aimdo.backends import platforms
from aimdo.backends.choice import gpu_backend
from aimdo.backends.runtime import Runtime, library_name, malloc_name
from aimdo.device import Device

_CLASS = "N5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"
_MOST_METHODS = 64


def _patch_torch(functions: dict[str, Callable[..., object]]) -> None:
    for name, function in functions.items():
        setattr(torch._C, name, function)


def refuse_graph_trees() -> None:
    """Make Inductor's CUDA graphs fail clearly. They save and restore the state of torch's own allocator."""

    def refuse(*arguments: object) -> NoReturn:
        raise RuntimeError(
            "torch.compile cannot make CUDA graphs under aimdo's allocator='pluggable'. Use allocator='native', "
            "or compile with mode='default' or 'max-autotune-no-cudagraphs'."
        )

    _patch_torch({"_cuda_checkPoolLiveAllocations": refuse, "_cuda_getCheckpointState": refuse})


class Pluggable:
    kind = "pluggable"
    obstacle, place = "", "aimdo's own heap"

    def __init__(self, index: int) -> None:
        options.drop_any_backend(os.environ)
        frees = trampoline.Recorder()
        self._heap = heap = Heap(gpu_backend, frees, on_error=lambda error: trampoline.throwing(str(error)))
        runtime = Runtime(imports.provider(cxx.torch_library(library_name("c10")), malloc_name()))
        without_python = trampoline.plain_allocator(runtime.malloc_address)
        allocate = trampoline.Gate(heap.allocate, "KiK", fallback=without_python)

        allocator = trampoline.keep_alive(torch._C._cuda_customAllocator(allocate.address, frees.address))
        for setter, callback, signature in (
            ("set_reset_fn", heap.empty_cache, ""),
            ("set_record_stream_fn", heap.record_stream, "KK"),
            ("set_begin_allocate_to_pool", heap.begin_pool, "iKK"),
            ("set_end_allocate_to_pool_fn", heap.end_pool, "iKK"),
            ("set_release_pool", heap.release_pool, "iKK"),
        ):
            getattr(allocator, setter)(trampoline.Gate(callback, signature).address)
        torch._C._cuda_changeCurrentAllocator(allocator)
        if allocate_once(index) and not heap.account(index).usage().traffic:
            self.obstacle = "heard no allocation"
            return
        _patch_torch(MemoryStats(heap).replacements())
        refuse_graph_trees()
        self._replace_cache_info()

    def serve(self, index: int, device: Device) -> None:
        account = self._heap.account(index)
        device.budget.tenant, account.device = account, device

    def _replace_cache_info(self) -> None:
        """Replace `cacheInfo` in the vtable. `cudnn.benchmark` calls it, it throws, and it has no setter."""

        def cache_info(this: int, device: int, largest_block: int) -> int:
            account = self._heap.account(device & 0xFF)
            free = account.backend.memory().free
            ctypes.c_size_t.from_address(largest_block).value = max(free, account.usage().idle)
            return 0

        try:
            library = ctypes.CDLL(cxx.torch_library(library_name("torch")))
            method = imports.address_of(library, f"_Z{_CLASS}9cacheInfoEaPm")
            vtable = imports.address_of(library, f"_ZTV{_CLASS}E")
            index = list((ctypes.c_uint64 * _MOST_METHODS).from_address(vtable)).index(method)
        except (OSError, AttributeError, ValueError):
            return  # a torch that is laid out otherwise keeps its own error
        gate = trampoline.Gate(cache_info, "KiK", fallback=method)
        platforms.current().write_pointer(vtable + 8 * index, gate.address)
