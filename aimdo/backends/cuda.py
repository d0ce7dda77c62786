"""The NVIDIA back end: the driver's virtual memory API, through cuda-python."""

import ctypes
import importlib.metadata
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from aimdo.backends import gpu, platforms
from aimdo.backends.base import Launch, Memory
from aimdo.backends.card import Card
from aimdo.backends.workarounds import DXGI_BUDGET, OLD_TIMER, RESIDENCY
from aimdo.errors import DriverError, NoRoom

_NOT_INITIALIZED = 3
_INVALID_CONTEXT = 201
_LAST_DEFAULT_STREAM = 2  # handles up to this one mean a different stream in each context
_HOST_REGISTER_DEVICE_MAP, _HOST_REGISTER_READ_ONLY = 2, 8
_BLOCK_THREADS = 256
_LIBRARY = r"libcuda\.so|nvcuda\.dll"
_REFUSAL_SECONDS = 60.0  # for this long, memory that could not become resident counts as taken


def load_driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DriverError(
            "an NVIDIA GPU needs cuda-python. Run `pip install cuda-bindings`, or pass device='cpu'."
        ) from error
    return driver


def driver_library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if platforms.system() == "win32" else "libcuda.so.1")


class CudaBackend(gpu.GpuBackend):
    locks_files = True
    _unusable = 0, 0.0  # that many of the bytes that are reported as free, until that time

    def __init__(self, index: int, driver: Any = None) -> None:
        """`driver` stands in for `cuda.bindings.driver`."""
        super().__init__(index)
        self._cu = cu = driver or load_driver()
        self._check(cu.cuInit, cu.cuInit(0))
        self._device = device = self._check(cu.cuDeviceGet, cu.cuDeviceGet(index))
        # The primary context is the one that torch uses. Like torch, keep it for the life of the process.
        self._context = self._check(cu.cuDevicePrimaryCtxRetain, cu.cuDevicePrimaryCtxRetain(device))
        self._adapt_to(self._card())
        self.records_device = self.card.version >= (12, 5) and hasattr(cu, "cuCtxRecordEvent")

        self._kind = cu.CUmemAllocationProp()
        self._kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._kind.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._kind.location.id = index
        self._access = cu.CUmemAccessDesc()
        self._access.location = self._kind.location
        self._access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        minimum = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._set_granularity(lambda: self._call(cu.cuMemGetAllocationGranularity, self._kind, minimum))

    def _card(self) -> Card:
        cu, device = self._cu, self._device

        def attribute(name: str) -> int:
            which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self._call(cu.cuDeviceGetAttribute, which, device))

        version = self._call(cu.cuDriverGetVersion)
        card = Card(
            vendor="NVIDIA",
            product=self._call(cu.cuDeviceGetName, 128, device).partition(b"\0")[0].decode(errors="replace"),
            architecture=f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}",
            version=(version // 1000, version % 1000 // 10),
            has_virtual_memory=bool(attribute("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED")),
            is_integrated=bool(attribute("INTEGRATED")),
        )
        if not DXGI_BUDGET.applies(card):
            return card
        luid = ctypes.create_string_buffer(8)  # cuda-bindings takes it for text, and cuts it at the first zero
        status = self._library.cuDeviceGetLuid(luid, ctypes.pointer(ctypes.c_uint()), int(device))
        return card if status else replace(card, luid=luid.raw)

    @cached_property
    def _library(self) -> Any:
        """The driver's own library, for the calls that the binding gets wrong."""
        return driver_library()

    def driver(self) -> str:
        paths = ", ".join(platforms.current().loaded_libraries(_LIBRARY))
        return f"{paths}, through cuda-bindings {importlib.metadata.version('cuda-bindings')}"

    def _check(self, function: Callable[..., Any], result: tuple[Any, ...]) -> Any:
        """Turn a driver status into an exception, or return the call's outputs."""
        status = result[0]
        if status:
            kind = NoRoom if status == gpu.OUT_OF_MEMORY else DriverError
            hint = ". A forked process cannot use its parent's GPU" if status == _NOT_INITIALIZED else ""
            raise kind(f"{function.__name__} failed on {self.name}: {status.name}{hint}")
        return result[1] if len(result) == 2 else result[1:]

    def _in_context(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` in this device's context. A thread may have none, or that of another device."""
        self._cu.cuCtxPushCurrent(self._context)
        try:
            return function(*args)
        finally:
            self._cu.cuCtxPopCurrent()

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._check(function, self._in_context(function, *args))

    def _on_event(self, function: Callable[..., Any], *args: Any, stream: int | None = None) -> Any:
        """Skip setting the context where the event or stream implies it. Each call gives up the GIL."""
        if stream is None or stream > _LAST_DEFAULT_STREAM:
            result = function(*args)
            if result[0] != _INVALID_CONTEXT:
                return result
        return self._in_context(function, *args)

    def _reported_memory(self) -> Memory:
        free, total = self._call(self._cu.cuMemGetInfo)
        nbytes, until = self._unusable
        return Memory(free - nbytes if nbytes and time.monotonic() < until else free, total)

    def reserve(self, nbytes: int) -> int:
        return int(self._call(self._cu.cuMemAddressReserve, nbytes, 0, 0, 0))

    def release(self, address: int, nbytes: int) -> None:
        self.tidy_up()
        self._call(self._cu.cuMemAddressFree, address, nbytes)

    def map(self, address: int, nbytes: int) -> None:
        cu = self._cu
        self.tidy_up()
        handle = self._call(cu.cuMemCreate, nbytes, self._kind, 0)
        undo = [partial(self._call, cu.cuMemRelease, handle)]
        try:
            self._call(cu.cuMemMap, address, nbytes, 0, handle, 0)
            undo.insert(0, partial(self.unmap, address, nbytes))
            self._call(cu.cuMemRelease, handle)  # the mapping keeps the memory, and unmapping frees it
            undo.pop()
            self._set_access(address, nbytes)
        except BaseException:
            self._undo(*undo)
            raise

    def _set_access(self, address: int, nbytes: int) -> None:
        """Under WSL, "not ready" says that the page cannot become resident. Queued work can cause it too."""
        cu = self._cu
        result = self._in_context(cu.cuMemSetAccess, address, nbytes, [self._access], 1)
        if result[0] == gpu.NOT_READY and self.can_wait():
            self.synchronize()
            result = self._in_context(cu.cuMemSetAccess, address, nbytes, [self._access], 1)
        if result[0] == gpu.NOT_READY:
            if RESIDENCY in self.workarounds:  # or torch would take that memory, and be given the host's instead
                self._unusable = self._call(cu.cuMemGetInfo)[0] + nbytes, time.monotonic() + _REFUSAL_SECONDS
            raise NoRoom(f"cuMemSetAccess failed on {self.name}: no more memory can be resident (not ready)")
        self._check(cu.cuMemSetAccess, result)

    def unmap(self, address: int, nbytes: int) -> None:
        self._call(self._cu.cuMemUnmap, address, nbytes)

    def allocate(self, nbytes: int) -> int:
        return int(self._call(self._cu.cuMemAlloc, nbytes))

    def free(self, address: int, nbytes: int) -> None:
        self._call(self._cu.cuMemFree, address)

    def lock_host(self, address: int, nbytes: int, *, read_only: bool = False) -> None:
        flags = (
            gpu.HOST_REGISTER_PORTABLE | _HOST_REGISTER_DEVICE_MAP | (_HOST_REGISTER_READ_ONLY if read_only else 0)
        )
        self._call(self._cu.cuMemHostRegister, address, nbytes, flags)

    def unlock_host(self, address: int) -> None:
        self._call(self._cu.cuMemHostUnregister, address)

    def upload(self, address: int, source: int, nbytes: int, stream: int) -> None:
        self._call(self._cu.cuMemcpyHtoDAsync, address, source, nbytes, stream)

    def write(self, address: int, data: bytes, stream: int) -> None:
        self._call(self._cu.cuMemcpyHtoDAsync, address, data, len(data), stream)

    def device_address(self, address: int) -> int:
        return int(self._call(self._cu.cuMemHostGetDevicePointer, address, 0))

    @contextmanager
    def beside_capture(self) -> Iterator[None]:
        exchange = self._cu.cuThreadExchangeStreamCaptureMode
        before = self._call(exchange, self._cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            self._undo(partial(self._call, exchange, before))

    def download(self, target: int, address: int, nbytes: int, stream: int, *, waits: bool = True) -> None:
        self._call(self._cu.cuMemcpyDtoHAsync, target, address, nbytes, stream)
        if waits:
            self._call(self._cu.cuStreamSynchronize, stream)

    def load_kernel(self, image: bytes, name: str, count: int) -> Launch:
        """Load machine code for the life of the process. Its function `name` has `count` arguments."""
        cu, lock = self._cu, threading.Lock()
        function = self._call(cu.cuModuleGetFunction, self._call(cu.cuModuleLoadData, image), name.encode())
        layout, values = struct.Struct(f"{count}Q"), (ctypes.c_uint64 * count)()
        pointers = (ctypes.c_void_p * count)(*range(at := ctypes.addressof(values), at + layout.size, 8))

        def launch(threads: int, *arguments: int) -> None:
            blocks, table = -(-threads // _BLOCK_THREADS), ctypes.addressof(pointers)
            call = function, blocks, 1, 1, _BLOCK_THREADS, 1, 1, 0, self.current_stream(), table, 0
            with lock:  # the driver reads the arguments without the GIL
                layout.pack_into(values, 0, *arguments)
                if cu.cuLaunchKernel(*call)[0]:  # as it does if the thread has another context, or none
                    self._call(cu.cuLaunchKernel, *call)

        return launch

    def synchronize(self) -> None:
        self._call(self._cu.cuCtxSynchronize)

    def is_capturing(self, stream: int) -> bool:
        return stream != 0 and bool(self._call(self._cu.cuStreamIsCapturing, stream))

    def create_stream(self) -> int:
        return int(self._call(self._cu.cuStreamCreate, gpu.STREAM_NON_BLOCKING))

    def destroy_stream(self, stream: int) -> None:
        self._undo(partial(self._call, self._cu.cuStreamDestroy, stream))

    def create_event(self, *, timed: bool = False) -> int:
        return int(self._call(self._cu.cuEventCreate, 0 if timed else gpu.EVENT_DISABLE_TIMING))

    def seconds_between(self, first: int, second: int) -> float:
        self.finish(first)
        self.finish(second)
        if OLD_TIMER not in self.workarounds:
            return float(self._call(self._cu.cuEventElapsedTime, first, second)) / 1e3
        ms, events = ctypes.pointer(ctypes.c_float()), map(ctypes.c_void_p, (first, second))
        if status := self._in_context(self._library.cuEventElapsedTime, ms, *events):
            raise DriverError(f"cuEventElapsedTime failed on {self.name} with status {status}")
        return ms.contents.value / 1e3

    def destroy_event(self, event: int) -> None:
        self._undo(partial(self._call, self._cu.cuEventDestroy, event))

    def record(self, event: int, stream: int) -> None:
        self._check(self._cu.cuEventRecord, self._on_event(self._cu.cuEventRecord, event, stream, stream=stream))

    def record_device(self, event: int) -> None:
        self._call(self._cu.cuCtxRecordEvent, self._context, event)

    def wait(self, stream: int, event: int) -> None:
        wait = self._cu.cuStreamWaitEvent
        self._check(wait, self._on_event(wait, stream, event, 0, stream=stream))

    def finish(self, event: int) -> None:
        self._check(self._cu.cuEventSynchronize, self._on_event(self._cu.cuEventSynchronize, event))

    def is_idle(self, stream: int) -> bool:
        return not self._on_event(self._cu.cuStreamQuery, stream, stream=stream)[0]  # a wait reports any error

    def is_done(self, event: int) -> bool:
        result = self._on_event(self._cu.cuEventQuery, event)
        if result[0] == gpu.NOT_READY:
            return False
        self._check(self._cu.cuEventQuery, result)
        return True
