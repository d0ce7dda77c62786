"""A stand-in for `cuda.bindings.driver`, to run under the real CUDA back end without a GPU.

Memory is the host's, so CPU tensors work on it. The driver's rules are asserted, any call can be made to
fail, and work on a late stream runs only when something waits for it. So a missing wait reads stale bytes
or trips an assertion, every time.
"""

import ctypes
import itertools
import threading
import time
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

from cuda.bindings import driver

from aimdo.backends.cuda import CudaBackend
from aimdo.backends.host import HostBackend
from aimdo.backends.platforms.interrupts import Uninterrupted

MiB = 1 << 20
Status = driver.CUresult
NEED_NO_CONTEXT = {"cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent"}
NEED_NO_CONTEXT |= {"cuEventQuery", "cuEventSynchronize", "cuDeviceGetLuid"}
IMPLY_A_CONTEXT = {"cuEventRecord", "cuStreamWaitEvent", "cuStreamQuery"}
LUID = b"\x6b\0\1\xf4\0\0\0\0"


class Refused(Exception):
    pass


class FakeDriver:
    granularity = 2 * MiB

    def __init__(self, total=1024 * MiB):
        self.total = total
        self.taken = 0  # by other programs
        self.lag = 0  # by how many readings free memory is late
        self.lockable = float("inf")
        self.residency = float("inf")  # under WSL, no more can be mapped, whatever is reported as free
        self.page_cache = 0  # an integrated GPU does not report it as free, and yet can have it
        self.version = 13000
        self.locks_files = True
        self.current_stream = 0
        self.capturing = set()
        self.new_streams_are_late = True
        self.late = set()
        self.attributes = {"COMPUTE_CAPABILITY_MAJOR": 9, "COMPUTE_CAPABILITY_MINOR": 0, "INTEGRATED": 0}
        self.attributes["VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED"] = 1
        self.calls = Counter()
        self.reservations, self.mappings, self.handles, self.locked, self.events = {}, {}, {}, {}, {}
        self.streams, self.modules = set(), []
        self._accessible = set()
        self._queues, self._done = defaultdict(deque), Counter()
        self._readings, self._times = [], {}
        self._failures = {}
        self._ids = itertools.count(1)
        self._host = HostBackend()
        self._thread = threading.local()
        self._lock = threading.RLock()

    def fail(self, name, after=0, times=1, status=Status.CUDA_ERROR_UNKNOWN):
        """Let `after` more calls through, then fail the next `times`."""
        first = self.calls[name] + after + 1
        self._failures[name] = range(first, first + times), status

    def leaks(self):
        held = self.reservations, self.mappings, self.handles, self.locked, self.events, self.streams
        return [thing for thing in held if thing]

    @property
    def free(self):
        return self.total - self.taken - sum(self.mappings.values())

    def launch(self, stream, work):
        """Queue a kernel."""
        with self._lock:
            self._queues[stream].append(work)
            if stream not in self.late:
                self._run(stream)

    def read(self, address, nbytes):
        self._check_mapped(address, nbytes)
        return ctypes.string_at(address, nbytes)

    def _failure(self, name):
        failing, status = self._failures.get(name, ((), None))
        return status if self.calls[name] in failing else None

    def _run(self, stream, until=float("inf")):
        while self._queues[stream] and self._done[stream] < until:
            self._done[stream] += 1
            self._queues[stream].popleft()()

    def _check_mapped(self, address, nbytes):
        if not any(start <= address < start + size for start, size in self.reservations.items()):
            return  # torch's own memory
        covered = sum(
            max(0, min(start + self.mappings[start], address + nbytes) - max(start, address))
            for start in self._accessible
        )
        assert covered == nbytes, "the device touched unmapped memory"

    def __getattr__(self, name):
        if name.startswith("CU"):
            return getattr(driver, name)
        method = object.__getattribute__(self, "_" + name)

        def call(*args):
            if name not in NEED_NO_CONTEXT and not getattr(self._thread, "depth", 0):
                assert name in IMPLY_A_CONTEXT, f"{name} was called with no context"
                return (Status.CUDA_ERROR_INVALID_CONTEXT,)
            with self._lock, Uninterrupted():  # no finaliser runs inside a real driver
                self.calls[name] += 1
                if status := self._failure(name):
                    return (status,)
                try:
                    result = method(*args)
                except Refused as refusal:
                    return refusal.args
            return (Status.CUDA_SUCCESS, *(result or ()))

        call.__name__ = name
        setattr(self, name, call)
        return call

    def _cuInit(self, flags):
        pass

    def _cuDeviceGet(self, index):
        return (index,)

    def _cuDevicePrimaryCtxRetain(self, device):
        return (1,)

    def _cuDriverGetVersion(self):
        return (self.version,)

    def _cuDeviceGetAttribute(self, attribute, device):
        # An attribute may have two names, and versions of the bindings differ in which it goes by.
        numbers = {getattr(type(attribute), f"CU_DEVICE_ATTRIBUTE_{name}"): name for name in self.attributes}
        return (self.attributes[numbers[attribute]],)

    def _cuDeviceGetLuid(self, device):
        return LUID.partition(b"\0")[0], 1  # the binding takes it for text

    def _cuCtxPushCurrent(self, context):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    def _cuCtxPopCurrent(self):
        self._thread.depth -= 1

    def _cuMemGetAllocationGranularity(self, kind, flag):
        return (self.granularity,)

    def _cuMemGetInfo(self):
        self._readings = [*self._readings, max(self.free - self.page_cache, min(self.free, 0))][-1 - self.lag :]
        return self._readings[0], self.total

    def _cuMemAddressReserve(self, nbytes, alignment, hint, flags):
        assert nbytes % self.granularity == 0
        address = self._host.reserve(nbytes)
        self.reservations[address] = nbytes
        return (address,)

    def _cuMemAddressFree(self, address, nbytes):
        assert self.reservations.pop(address) == nbytes
        assert not any(address <= start < address + nbytes for start in self.mappings)
        self._host.release(address, nbytes)

    def _cuMemCreate(self, nbytes, kind, flags):
        assert nbytes % self.granularity == 0
        if nbytes > self.free:
            raise Refused(Status.CUDA_ERROR_OUT_OF_MEMORY)
        handle = next(self._ids)
        self.handles[handle] = nbytes
        return (handle,)

    def _cuMemRelease(self, handle):
        del self.handles[handle]

    def _cuMemMap(self, address, nbytes, offset, handle, flags):
        assert self.handles[handle] == nbytes and address not in self.mappings
        assert any(start <= address <= start + size - nbytes for start, size in self.reservations.items())
        self.mappings[address] = nbytes

    def _cuMemSetAccess(self, address, nbytes, access, count):
        assert self.mappings[address] == nbytes and len(access) == count
        if sum(self.mappings.values()) > self.residency:
            raise Refused(Status.CUDA_ERROR_NOT_READY)
        self._host.map(address, nbytes)
        self._accessible.add(address)

    def _cuMemUnmap(self, address, nbytes):
        assert self.mappings.pop(address) == nbytes
        self._accessible.discard(address)
        self._host.unmap(address, nbytes)

    def _cuMemAlloc(self, nbytes):
        if nbytes > self.free:
            raise Refused(Status.CUDA_ERROR_OUT_OF_MEMORY)
        address = self._host.allocate(nbytes)
        self.reservations[address] = self.mappings[address] = nbytes
        self._accessible.add(address)
        return (address,)

    def _cuMemFree(self, address):
        del self.reservations[address]
        self._accessible.remove(address)
        self._host.free(address, self.mappings.pop(address))

    def _cuMemHostRegister(self, address, nbytes, flags):
        if any(start < address + nbytes and address < start + size for start, size in self.locked.items()):
            raise Refused(Status.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        if flags & 8 and not self.locks_files:
            raise Refused(Status.CUDA_ERROR_NOT_SUPPORTED)
        if sum(self.locked.values()) + nbytes > self.lockable:
            raise Refused(Status.CUDA_ERROR_OUT_OF_MEMORY)
        self.locked[address] = nbytes

    def _cuMemHostUnregister(self, address):
        unlocked = range(address, address + self.locked.get(address, 0))
        in_use = [getattr(work, "on_host", -1) for queue in self._queues.values() for work in queue]
        assert not any(each in unlocked for each in in_use), "host memory was unlocked with copies queued"
        if self.locked.pop(address, None) is None:
            raise Refused(Status.CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)

    def _copy(self, target, source, nbytes, stream, on_device):
        def copy():
            self._check_mapped(on_device, nbytes)
            ctypes.memmove(target, source, nbytes)

        copy.on_host = source if on_device == target else target
        self.launch(stream, copy)

    def _cuMemcpyHtoDAsync(self, address, source, nbytes, stream):
        if isinstance(source, bytes):
            return self.launch(stream, lambda: self._write(address, source))
        return self._copy(address, source, nbytes, stream, address)

    def _write(self, address, data):
        assert address in self.mappings, "memory was freed under a copy"
        ctypes.memmove(address, data, len(data))

    def _cuMemHostGetDevicePointer(self, address, flags):
        assert address in self.locked
        return (address,)

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        return (mode,)

    def _cuMemcpyDtoHAsync(self, target, address, nbytes, stream):
        self._copy(target, address, nbytes, stream, address)
        if not any(0 <= target - start < size for start, size in self.locked.items()):
            self._run(stream)  # a copy to pageable memory is complete when the call returns

    def _cuCtxSynchronize(self):
        assert not self.capturing, "waiting for the device spoils a capture"
        for stream in list(self._queues):
            self._run(stream)

    def _cuModuleLoadData(self, image):
        self.modules.append(image)
        return (len(self.modules),)

    def _cuModuleGetFunction(self, module, name):
        return (module,)

    def _cuStreamCreate(self, flags):
        stream = next(self._ids)
        self.streams.add(stream)
        if self.new_streams_are_late:
            self.late.add(stream)
        return (stream,)

    def _cuStreamDestroy(self, stream):
        self.streams.remove(stream)

    def _cuStreamSynchronize(self, stream):
        self._run(stream)

    def _cuStreamQuery(self, stream):
        assert not self.capturing, "a query spoils a capture"
        if self._queues[stream]:
            raise Refused(Status.CUDA_ERROR_NOT_READY)

    def _cuStreamIsCapturing(self, stream):
        return (stream in self.capturing,)

    def _cuEventCreate(self, flags):
        event = next(self._ids)
        self.events[event] = []
        if not flags:
            self._times[event] = None
        return (event,)

    def _cuEventDestroy(self, event):
        del self.events[event]

    def _cuEventRecord(self, event, stream):
        assert event in self.events
        if event in self._times:
            self.launch(stream, lambda: self._times.update({event: time.perf_counter()}))
        self.events[event] = [(stream, self._done[stream] + len(self._queues[stream]))]

    def _cuCtxRecordEvent(self, context, event):
        assert event in self.events and not self.capturing
        self.events[event] = [(stream, self._done[stream] + len(queue)) for stream, queue in self._queues.items()]

    def _cuEventElapsedTime(self, first, second):
        if self.version < 12080:
            raise RuntimeError('Function "cuEventElapsedTime_v2" not found')
        if None in (self._times[first], self._times[second]):
            raise Refused(Status.CUDA_ERROR_NOT_READY)
        return ((self._times[second] - self._times[first]) * 1e3,)

    def _cuDeviceGetName(self, length, device):
        return (b"Fake GPU".ljust(length, b"\0"),)

    def _cuEventQuery(self, event):
        if any(self._done[stream] < position for stream, position in self.events[event]):
            raise Refused(Status.CUDA_ERROR_NOT_READY)

    def _cuEventSynchronize(self, event):
        self._run_to(self.events[event])

    def _run_to(self, positions):
        for stream, position in positions:
            self._run(stream, position)

    def _cuStreamWaitEvent(self, stream, event, flags):
        positions = self.events[event]
        self.launch(stream, lambda: self._run_to(positions))


class FakeBackend(CudaBackend):
    """The real CUDA back end, whose tensors are CPU tensors."""

    poll_seconds = 0

    def __init__(self, fake):
        super().__init__(0, fake)
        self.name, self.granularity = "cpu", fake.granularity

    @property
    def _library(self):
        def luid(out, mask, device):
            out.raw = LUID

        def elapsed(out, first, second):
            out.contents.value = (self._cu._times[second.value] - self._cu._times[first.value]) * 1e3

        return SimpleNamespace(cuDeviceGetLuid=luid, cuEventElapsedTime=elapsed)

    def current_stream(self):
        return self._cu.current_stream
