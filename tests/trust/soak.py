"""The soak, which `test_soak.py` runs in a process of its own.

Three threads call three models that do not fit together, with spikes of activations, while another program takes
memory and returns it. Every output must be bit-identical. A short round comes first, in which libraries take what
they keep. The long round must leave all that `SLACK` names where the short one did.
"""

import copy
import gc
import logging
import multiprocessing
import random
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil
import torch

import aimdo
from aimdo import registry
from aimdo.policy.auto import AutoPolicy
from tests.backends.fake_cuda import FakeBackend, FakeDriver
from tests.support import PAGE, Activations, Chain, MiB, on_meta, saved

THREADS = 3
ACTIONS = ("backward", "release", "replace", "compress", *["forward"] * 9)
SLACK = {"VRAM": 0, "RAM": 16 * MiB, "address space": 16 * MiB, "file descriptors": 0, "threads": 0}
SLACK |= {"VRAM that torch holds": 0, "tensors": 0}  # these tell a lost tensor from the driver's own memory

_held = []  # by the other process


def _take(nbytes):
    """It leaves a little: the driver needs some for itself."""
    try:
        if torch.cuda.mem_get_info()[0] >= nbytes + 64 * MiB:
            _held.append(torch.empty(nbytes, dtype=torch.uint8, device="cuda"))
            return True
    except torch.OutOfMemoryError:
        pass
    return False


def _keep(count):
    del _held[count:]
    torch.cuda.empty_cache()


class Gpu:
    device, layers, width, page_size = "cuda", 48, 2048, 8 * MiB

    def __init__(self, allocator):
        aimdo.init("cuda", allocator=allocator).close()
        self._other = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._streams = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]

    def take(self, nbytes):
        return self._other.submit(_take, nbytes).result()

    def keep(self, count):
        """Have the other program return all but the first `count` things that it took."""
        self._other.submit(_keep, count).result()

    def leave_free(self, nbytes):
        assert self.take(2 * MiB)  # its context takes memory too
        self.keep(0)
        assert self.take(self.free() - nbytes)

    def free(self):
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def serve(self, pager):
        pass

    def stream(self, thread):
        return torch.cuda.stream(self._streams[thread])

    @contextmanager
    def spike(self, nbytes):
        tensor = torch.full([nbytes], 255, dtype=torch.uint8, device="cuda")
        yield
        assert tensor[:: 1 << 12].eq(255).all(), "an activation was overwritten"


class Fake:
    """The same on the fake driver, where the real heap plays torch's part."""

    device, layers, width, page_size = "cpu", 12, 1024, PAGE

    def __init__(self):
        self._driver, self._taken, self._torch = FakeDriver(), [], None
        registry.HostBackend = lambda: FakeBackend(self._driver)

    def take(self, nbytes):
        with self._driver._lock:
            fits = self._driver.free >= nbytes
            self._taken += [nbytes] * fits
            self._driver.taken = sum(self._taken)
            return fits

    def keep(self, count):
        del self._taken[count:]
        self._driver.taken = sum(self._taken)

    def leave_free(self, nbytes):
        assert self.take(self.free() - nbytes)

    def free(self):
        if self._torch:
            self._torch.heap.empty_cache()
        driver = self._driver
        assert not (driver.streams or driver.events or driver.locked), "a real driver keeps memory for these"
        return driver.free

    def serve(self, pager):
        self._torch = self._torch or Activations(pager)
        pager._device.budget.tenant, self._torch.account.device = self._torch.account, pager._device

    def stream(self, thread):
        return nullcontext()

    @contextmanager
    def spike(self, nbytes):
        address = self._torch.allocate(nbytes)
        yield
        self._torch.free(address)


def forward(model, x, between=None):
    with torch.no_grad():
        return model(x, between=between)


def backward(model, x, between=None):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(model(x, between=between).sum(), x)[0]


def let_threads_end():
    """Closing does not wait for the readers, and glibc unmaps a thread's 8 MiB of stack only when another ends."""
    time.sleep(1.5)  # its own readers idle for a second
    last = threading.Thread()
    last.start()
    last.join()
    time.sleep(0.2)  # `join` returns a little early


class Eager(AutoPolicy):
    """Each model fits by itself, so "auto" would compress nothing."""

    def choose_compressed(self, weights, costs):
        return weights[-2:] if not costs.step_seconds else []  # which is so under `compress=True`


class Soak:
    def __init__(self, card, folder):
        self.card, self.nbytes = card, card.layers * 4 * card.width**2
        # A thread's first matmul takes a cuBLAS handle for good, so the visitor's thread never becomes a caller.
        self.callers, self.visitor = ThreadPoolExecutor(THREADS), ThreadPoolExecutor(1)
        self.x = torch.randn(8, card.width, device=card.device)
        self.sources, self.expected = [], []
        for number in range(3):
            reference = Chain(card.layers, card.width).requires_grad_(False)
            self.sources.append(saved(reference, folder / f"{number}") if number else copy.deepcopy(reference))
            reference.to(card.device)
            self.expected.append({run: run(reference, self.x).cpu() for run in (forward, backward)})

    def offload(self, number):
        """The first comes from RAM. The others come from files, which `host_budget` has no room to cache whole."""
        source, card = self.sources[number], self.card
        if not number:
            return aimdo.offload(copy.deepcopy(source), device=card.device)
        empty = on_meta(Chain, card.layers, card.width).requires_grad_(False)
        return aimdo.offload(empty, weights=source, device=card.device)

    def round(self, seconds):
        """Return how often each thing happened, and what the process holds afterwards."""
        card, size = self.card, self.nbytes
        pager = aimdo.init(card.device, headroom=size // 3, host_budget=5 * size // 2, page_size=card.page_size)
        pager.policy = Eager()
        card.serve(pager)
        self.models = [self.offload(number) for number in range(3)]
        self.end, self.all_are_up = time.monotonic() + seconds, threading.Barrier(THREADS + 1)
        jobs = [self.callers.submit(self.call, thread) for thread in range(THREADS)]
        jobs.append(self.visitor.submit(self.visit, pager, jobs[:]))
        counts = sum((job.result() for job in jobs), Counter())
        self.models.clear()
        gc.collect()
        stats = pager.stats()
        assert (stats.resident_bytes, stats.pinned_pages, pager.vbars) == (0, 0, []), stats
        counts.update({"MiB uploaded": stats.uploaded_bytes // MiB, "MiB read": stats.read_bytes // MiB})
        tenant = pager._device.budget.tenant
        pager.close()
        gc.collect()
        let_threads_end()
        process, vram = psutil.Process(), -card.free()
        held = vram, *process.memory_info()[:2], process.num_fds(), process.num_threads()
        held += tenant.usage().held, sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())
        return counts, dict(zip(SLACK, held, strict=True))

    def call(self, thread):
        rng, counts, first = random.Random(thread), Counter(), list(ACTIONS)
        self.all_are_up.wait()
        with self.card.stream(thread):
            with self.card.spike(1), self.card.spike(self.nbytes // 12):
                pass  # the heap reserves addresses for good at a stream's first small tensor, and its first large
            while first or time.monotonic() < self.end:
                action = first.pop() if first else rng.choice(ACTIONS)
                number = rng.choice([thread, thread, rng.randrange(3)])
                if action == "release":
                    aimdo.release(self.models[number])
                elif action == "compress":
                    counts["MiB compressed"] += self.compress(number, rng) // MiB
                elif action == "replace":
                    self.models[number] = self.offload(number)
                    gc.collect()
                else:
                    self.compare(forward if action == "forward" else backward, number, rng)
                counts[action] += 1
        return counts

    def compress(self, number, rng):
        """Have a model compressed for some calls, which other threads' models may be as well."""
        pager = aimdo.init(self.card.device, compress=True)
        for _ in range(3):
            self.compare(forward, number, rng)
        nbytes = pager.stats().compressed_bytes
        aimdo.init(self.card.device, compress=None)
        return nbytes

    def compare(self, run, number, rng):
        def spike():
            return self.card.spike(rng.randrange(1, self.nbytes // 6))

        def between(index):
            if rng.random() < 1 / self.card.layers:
                with spike():
                    pass

        model = self.models[number]  # its biases must outlive the kernels, even if another thread replaces it
        with spike() if rng.random() < 0.3 else nullcontext():
            output = run(model, self.x, between).cpu()
        assert torch.equal(output, self.expected[number][run]), f"{run.__name__} of model {number} differs"

    def visit(self, pager, callers):
        """The other program pushes its way in, a piece at a time, and then leaves."""
        rng, counts, piece = random.Random(0), Counter(), self.nbytes // 12
        self.all_are_up.wait()
        while not all(caller.done() for caller in callers):
            for _ in range(rng.randrange(12)):
                counts["MiB taken by the other program"] += self.card.take(piece) * piece // MiB
                time.sleep(rng.uniform(0, 0.06))
            pager.check()
            self.card.keep(1)
            time.sleep(rng.uniform(0, 0.2))
        return counts


def main(kind, seconds):
    logging.getLogger("aimdo").addFilter(lambda record: "`host_budget`" not in record.getMessage())
    warnings.filterwarnings("ignore", ".*no current CUDA context")  # torch's, on any new thread
    torch.set_num_threads(1)  # or each thread's first large copy starts an OpenMP team, whose stacks stay
    card = Fake() if kind == "fake" else Gpu(kind)
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(card, Path(folder))
        card.leave_free(3 * soak.nbytes)
        _, before = soak.round(min(seconds / 4, 5))
        counts, after = soak.round(seconds)
    growth = {name: after[name] - before[name] for name in SLACK}
    print(f"{dict(counts)}\ngrowth: {growth}")
    assert counts["MiB compressed"]
    assert counts["MiB taken by the other program"] and counts["MiB uploaded"] * MiB > 6 * soak.nbytes
    assert all(growth[name] <= slack for name, slack in SLACK.items()), growth


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
