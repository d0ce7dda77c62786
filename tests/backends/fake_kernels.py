"""The kernels and CUDA graphs, for the fake driver. Both run as late as their stream allows."""

import ctypes
import math
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy
import torch

from aimdo.backends.tensors import tensor_at
from aimdo.kernels import gather, packing
from aimdo.kernels.gather import How
from aimdo.kernels.packed_format import TILE, Format
from aimdo.models import capture
from aimdo.streaming.address_table import ON_HOST, PACKED
from tests.backends.fake_cuda import FakeBackend

CAPTURING = 2001  # a stream


def numbers_at(address, count, kind=ctypes.c_uint64):
    return numpy.ctypeslib.as_array((kind * count).from_address(address))


def is_locked(driver, address, nbytes):
    return any(0 <= address - start <= length - nbytes for start, length in driver.locked.items())


def queue(driver, work):
    """Launch a kernel on the current stream, or add it to the graph that is being captured."""
    if driver.current_stream in driver.capturing:
        driver.captured.append(work)
    else:
        driver.launch(driver.current_stream, work)


def give_gather_kernel(driver, patch):
    """Return a list that gets an entry with each launch."""
    launches = []

    def launch(threads, table, counts, at, out, size, slots, parts, how, is_wide, wraps, format=None):
        indices = numbers_at(at, slots, ctypes.c_int64 if is_wide else ctypes.c_int32).tolist() if at else []
        launches.append(How(how))

        def run():
            assert table in driver.mappings, "the table was freed under a kernel"
            now = getattr(driver, "indices", None) or indices  # a replay may have others
            if how == How.ENDS:
                pairs = [(at, at) for at, end in enumerate(now) if end > [0, *now][at]]
            else:
                pairs = [(at, at if how == How.ALL else now[at] % parts) for at in range(slots)]
            for slot, part in pairs:
                entry = int(numbers_at(table, parts)[0 if how == How.ROWS else part])
                source = entry % PACKED + (part * size if how == How.ROWS else 0)
                stored = format.packed_size if entry & PACKED else size
                if entry >= ON_HOST:
                    assert is_locked(driver, source, stored)
                if entry & PACKED:
                    with suppress(RuntimeError, IndexError):  # other bytes give other bytes, as in the kernel
                        format.unpack(bytes_at(driver, source, stored), bytes_at(driver, out + slot * size, size))
                else:
                    ctypes.memmove(out + slot * size, driver.read(source, size), size)
                if counts and (how == How.ROWS or (slot, part) == next(x for x in pairs if x[1] == part)):
                    log = numbers_at(counts + 16 * part * (how != How.ROWS), 2)
                    log += numpy.array([how != How.ROWS, stored * (entry >= ON_HOST)], numpy.uint64)

        queue(driver, run)

    patch.setattr(gather, "kernel", lambda *args: launch)
    patch.setattr(packing, "kernels", lambda backend, kind, gathers: _packing_kernels(driver, kind, launch))
    return launches


def bytes_at(driver, address, nbytes):
    driver._check_mapped(address, nbytes)
    return tensor_at("cpu", address, nbytes, torch.uint8, [nbytes])


def _packing_kernels(driver, kind, gather_launch):
    """They run the twins. A number of parts is told by the number of threads."""

    def format_of(size, packed_size, index_at, rest_at, tails_at, first, last):
        levels = [level.to_bytes(4, "little")[:3] for level in (first % 2**32, first >> 32, last)]
        return Format(kind, size, tuple(b"".join(levels)), packed_size - tails_at)

    def count(threads, plain, counts, size):
        format = Format(kind, size)
        for part in range(threads // 256 // math.ceil(format.tiles / 64)):
            row = numbers_at(counts + 1024 * part, 256, ctypes.c_int32)
            row += format.count(bytes_at(driver, plain + part * size, size)).numpy()

    def pack(threads, plain, packed, ends, size, *more):
        format = format_of(size, *more)
        for part in range(threads // 256 // math.ceil(size / (8 * TILE * kind.itemsize))):
            target = bytes_at(driver, packed + part * format.packed_size, format.packed_size)
            format.pack(bytes_at(driver, plain + part * size, size), target)

    def unpack(threads, packed, plain, size, *more):
        format = format_of(size, *more)
        for part in range(threads // 256 // math.ceil(size / (8 * TILE * kind.itemsize))):
            source = bytes_at(driver, packed + part * format.packed_size, format.packed_size)
            with suppress(RuntimeError, IndexError):
                format.unpack(source, bytes_at(driver, plain + part * size, size))

    def gather(*arguments):
        gather_launch(*arguments[:11], format_of(arguments[5], *arguments[11:]))

    def queued(work):
        return lambda *arguments: queue(driver, lambda: work(*arguments))

    return [queued(count), queued(pack), queued(unpack), gather]


class Graph:
    """As `torch.cuda.CUDAGraph`, for the work that goes through `queue`."""

    def __init__(self, driver):
        self.driver, self.pool = driver, []

    def capture_begin(self):
        driver = self.driver
        driver.capturing, driver.captured, driver.current_stream = {CAPTURING}, [], CAPTURING

    def capture_end(self):
        self.capture_end_pre()

    def capture_end_pre(self):
        driver = self.driver
        self.kernels, driver.capturing, driver.current_stream = driver.captured, set(), 0

    def replay(self):
        for work in self.kernels:
            queue(self.driver, work)


capture._wrap(Graph)


class Branch:
    """The uploads on another stream of a capture. In turn, they run as late as they may, and as early."""

    def __init__(self, driver):
        self.driver, self.marks, self.uploads, self.earliest = driver, {}, [], 0

    def record(self, event, stream):
        self.marks[event] = len(self.driver.captured if stream == CAPTURING else self.uploads)

    def wait(self, stream, event):
        if stream != CAPTURING:
            self.earliest = self.marks[event]
        for upload in self.uploads[: self.marks[event]] if stream == CAPTURING else ():
            upload.latest = min(upload.latest, len(self.driver.captured))

    def upload(self, address, source, nbytes, stream):
        def run():
            assert is_locked(self.driver, source, nbytes)
            ctypes.memmove(address, source, nbytes)

        self.uploads.append(SimpleNamespace(run=run, earliest=self.earliest, latest=math.inf))

    def merge(self):
        work = [(at, 1, each) for at, each in enumerate(self.driver.captured)]
        work += [(x.earliest if at % 2 else x.latest, 0, x.run) for at, x in enumerate(self.uploads)]
        self.driver.captured[:] = [each for *_, each in sorted(work, key=lambda each: each[:2])]


@contextmanager
def capturing(driver, patch):
    """Capture a graph, which keeps the memory that is allocated for it."""
    graph, empty = Graph(driver), capture.torch.empty
    graph.capture_begin()
    branch = Branch(driver)
    try:
        with patch.context() as inner:
            for name in "record", "wait", "upload":
                inner.setattr(FakeBackend, name, getattr(branch, name))
            inner.setattr("torch.empty", lambda *a, **k: graph.pool.append(empty(*a, **k)) or graph.pool[-1])
            yield graph
    finally:
        branch.merge()
        graph.capture_end()
