"""allocator="native": torch keeps its own allocator, and its calls to `cudaMalloc` or `hipMalloc` come here first.

A tensor that is served from torch's cache costs nothing extra, and every feature of the allocator works.

The hook goes into torch's import slot for that function. Where the runtime is linked into torch, there is no such
slot, so it goes into the runtime's own pointer to `cuMemAlloc`, which is found by its value.
"""

# ruff: noqa: SLF001  (torch has no public getter for its options, and its setter has moved between versions)

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from aimdo.allocator import cxx, imports, options, trampoline
from aimdo.allocator.self_check import allocate_once
from aimdo.backends import cuda, platforms
from aimdo.backends.choice import is_hip
from aimdo.backends.gpu import OUT_OF_MEMORY
from aimdo.backends.runtime import CUDA_RUNTIMES, Driver, Runtime, library_name, malloc_name
from aimdo.core.budget import TorchUsage
from aimdo.device import Device
from aimdo.errors import DriverError, NoRoom
from aimdo.util.sizes import MiB, format_size

log = logging.getLogger("aimdo")

_RESERVE_SHARE = 8  # where allocations cannot be intercepted, one part in this many of the card is kept free


class CachingAllocator:
    """torch's own allocator on one device, as a `Tenant`."""

    segment = 20 * MiB

    def __init__(self, index: int, *, asks_first: bool, reserve: int = 0) -> None:
        self._index = index
        self.asks_first = asks_first
        self.reserve = reserve

    def usage(self) -> TorchUsage:
        stats = torch.cuda.memory_stats_as_nested_dict(self._index)  # `memory_stats` takes 100 us to flatten it
        if not stats:
            return TorchUsage()
        held, allocated = stats["reserved_bytes"]["all"]["current"], stats["allocated_bytes"]["all"]
        return TorchUsage(held, held - allocated["current"], allocated["allocated"])

    def trim(self) -> None:
        torch.cuda.empty_cache()


class Unattached:
    """allocator="off": torch's memory is counted, but only after it has been taken."""

    kind = "off"
    obstacle, place = "allocator='off' was asked for", ""

    def serve(self, index: int, device: Device) -> None:
        device.budget.tenant = CachingAllocator(index, asks_first=False)


class Hook:
    """Replaces a function that allocates. It calls that under the pager's lock, so no fault can take the room."""

    def __init__(self, runtime: Runtime | Driver) -> None:
        self._runtime, self.has_heard = runtime, False
        self.devices: dict[int, Device] = {}
        self.gate = trampoline.Gate(self._malloc, "KK", fallback=runtime.malloc_address)

    def _malloc(self, out: int, nbytes: int) -> int:
        runtime, status, self.has_heard = self._runtime, -1, True

        def take() -> None:
            nonlocal status
            status = runtime.malloc(out, nbytes)
            if status == OUT_OF_MEMORY:
                raise NoRoom

        try:
            device = self.devices.get(runtime.current_device())
            if device:
                device.evictor.make_room(nbytes, take, "torch")
            else:
                take()
            return status
        except NoRoom as error:
            # torch's own report is the better one, except that it knows nothing of the budget.
            raises_our_error = (
                device and device.budget.limit and runtime.passes_exceptions and trampoline.can_throw()
            )
            return trampoline.throwing(str(error)) if raises_our_error else OUT_OF_MEMORY
        except DriverError as error:
            log.error("cannot make room for torch: %s", error)
            return runtime.malloc(out, nbytes)
        except BaseException:
            if status == 0:
                runtime.free(out)
            raise


def _hook_import(path: str) -> Hook:
    hook = Hook(Runtime(imports.provider(path, malloc_name())))
    imports.redirect(path, malloc_name(), hook.gate.address)
    return hook


def _hook_pointers(path: str) -> Hook:
    driver = Driver(cuda.driver_library())
    if not (slots := imports.pointers(path, driver.entries)):
        raise DriverError(f"{path} has no pointer to cuMemAlloc")
    hook = Hook(driver)
    for slot in slots:
        platforms.current().write_pointer(slot, hook.gate.address)
    return hook


def _places(index: int) -> Iterator[tuple[str, Callable[[], Hook]]]:
    """Yield each place at which torch's allocations may be heard, with the way to put a hook there."""
    c10 = cxx.torch_library(library_name("c10"))
    yield f"{malloc_name()} in {Path(c10).name}", partial(_hook_import, c10)
    if not is_hip():
        allocate_once(index)  # a runtime is loaded, and looks the driver's functions up, at its first call
        for path in c10, *platforms.current().loaded_libraries(CUDA_RUNTIMES):
            yield f"cuMemAlloc in {Path(path).name}", partial(_hook_pointers, path)


class Native:
    """Attaches the hook. Where that fails, it keeps a share of each card free for torch instead."""

    def __init__(self, index: int, kind: str = "native") -> None:
        """`kind` is the allocator that the user asked for, which this one may be replacing."""
        torch.cuda.init()
        self.kind, self.obstacle, self.place = kind, "", ""
        self._hook: Hook | None = None
        try:
            self._prepare_torch()
            self._attach(index)
        except (DriverError, OSError) as error:
            self.obstacle = str(error)
        except (AttributeError, KeyError) as error:
            self.obstacle = f"torch {torch.__version__} has moved its allocator's settings ({error!r})"

    def _prepare_torch(self) -> None:
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise DriverError(
                f"torch uses its {backend} allocator. To avoid this, call aimdo.init() before torch is imported, "
                "or take `backend` out of PYTORCH_ALLOC_CONF"
            )
        trampoline.check_platform()
        settings = torch.cuda.memory._snapshot()["allocator_settings"]
        current = next((settings[name] for name in options.VARIABLES if name in settings), "")
        setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
        (setter or torch.cuda.memory._set_allocator_settings)(options.for_hook(current))

    def _attach(self, index: int) -> None:
        """Keep the first hook that hears an allocation."""
        failures = []
        for place, attach in _places(index):
            try:
                hook = attach()
            except DriverError as error:
                failures.append(str(error))
                continue
            allocate_once(index)
            if hook.has_heard:
                self._hook, self.place = hook, place
                return
            hook.gate.close()
            failures.append(f"a hook on {place} heard no allocation")
        raise DriverError("; ".join(failures))

    def serve(self, index: int, device: Device) -> None:
        if self._hook:
            device.budget.tenant = CachingAllocator(index, asks_first=True)
            self._hook.devices[index] = device
            return
        if device.budget.tenant and device.budget.tenant.reserve:
            return
        reserve = device.budget.total // _RESERVE_SHARE
        device.budget.tenant = CachingAllocator(index, asks_first=False, reserve=reserve)
        log.warning(
            "torch's allocations cannot evict weights, because %s. %s of %s is kept free for them.",
            self.obstacle,
            format_size(reserve),
            device.name,
        )
