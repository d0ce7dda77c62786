"""Models and helpers that many tests share."""

import copy
import ctypes
import functools
import gc
import os
import subprocess
import sys
import textwrap
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_model
from torch import nn

import aimdo
from aimdo.allocator.heap import Heap
from aimdo.allocator.trampoline import Recorder

MiB, GiB = 1 << 20, 1 << 30
PAGE = 2 * MiB
WIDTH = 1024
LAYER = 4 * WIDTH**2
ROOT = Path(__file__).parent.parent


@functools.cache
def _random_values():
    values = torch.empty(5 * WIDTH**2, dtype=torch.float32, device="cpu")
    return values.uniform_(-(WIDTH**-0.5), WIDTH**-0.5, generator=torch.Generator().manual_seed(0))


def _linear(width):
    """A new layer. At the usual width it copies random values from a pool, which is quicker than drawing them."""
    if width != WIDTH:
        return nn.Linear(width, width)
    layer = nn.Linear.__new__(nn.Linear)
    vars(layer)["reset_parameters"] = lambda: None
    layer.__init__(width, width)
    del layer.reset_parameters
    for parameter in layer.parameters():
        start = int(torch.randint(4 * WIDTH**2, (), device="cpu"))
        parameter.detach().view(-1).copy_(_random_values()[start : start + parameter.numel()])
    return layer


class Chain(nn.Module):
    """Layers of 4 MiB each, which run in the order given. `between(i)` is called before layer `i`."""

    def __init__(self, layers=12, width=WIDTH):
        super().__init__()
        self.layers = nn.ModuleList(_linear(width) for _ in range(layers))

    def forward(self, x, order=None, between=None):
        for index in range(len(self.layers)) if order is None else order:
            if between:
                between(index)
            x = x + torch.tanh(self.layers[index](x))
        return x


def inputs(pager, rows=4):
    return torch.randn(rows, WIDTH, device=pager.device)


def offloaded(pager, model, share=None):
    """`model` offloaded, with at most `share` of it resident, and an ordinary copy on the same device."""
    reference = copy.deepcopy(model).to(pager.device)
    aimdo.offload(model, device=pager.device)
    keep_resident(pager, share)
    return model, reference


def saved(model, path, **options):
    """Write a model's state dict to a safetensors file, and return the path."""
    save_model(model, str(path), **options)
    return path


def on_meta(make, *args, **kwargs):
    with torch.device("meta"):
        return make(*args, **kwargs)


def from_file(pager, path, layers=12, share=None):
    """A new `Chain` offloaded from a file at `path`, and an ordinary one with its weights."""
    reference = Chain(layers)
    model = aimdo.offload(on_meta(Chain, layers), weights=saved(reference, path), device=pager.device)
    keep_resident(pager, share)
    return model, reference.to(pager.device)


def keep_resident(pager, share):
    """Let at most `share` of the model with the highest priority be resident."""
    if share is not None:
        pager.vbars[0].set_watermark(int(share * pager.vbars[0].size))


def reads(pager, action):
    before = pager.stats().read_bytes
    action()
    return pager.stats().read_bytes - before


def allow(pager, nbytes):
    """Set a budget of `nbytes` on top of what torch holds now."""
    if pager.device != "cpu":
        gc.collect()
        torch.cuda.empty_cache()
    pager.budget = pager.stats().torch_bytes + nbytes


def uploads(pager, action):
    before = pager.stats().uploaded_bytes
    action()
    return pager.stats().uploaded_bytes - before


def picture(vbar):
    return "".join(str(int(page)) for page in vbar.residency())


def touch(*regions):
    """Fault and unpin each region. Return which were granted."""
    granted = []
    for region in regions:
        with region.pinned() as signature:
            granted.append(signature is not None)
    return granted


def paged(pager, pages, name=None):
    """A VBAR with one region on each page."""
    vbar = pager.vbar(pages * PAGE, name)
    return vbar, [vbar.alloc(PAGE) for _ in range(pages)]


@contextmanager
def counting(thing, *names):
    """Count the calls of some methods of an object."""
    counts = Counter()

    def counted(name, method):
        def call(*args, **kwargs):
            counts[name] += 1
            return method(*args, **kwargs)

        return call

    for name in names:
        setattr(thing, name, counted(name, getattr(thing, name)))
    try:
        yield counts
    finally:
        for name in names:
            delattr(thing, name)


def reraise(error):
    raise error


class Activations:
    """Plays torch's part on the fake driver, with the real heap."""

    def __init__(self, pager, capacity=1 << 12):
        frees = Recorder(capacity)
        self.heap = Heap(lambda device: pager._device.backend, frees, on_error=reraise)
        self.account = pager._device.budget.tenant = self.heap.account(0)
        self.account.device = pager._device
        self.free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(frees.address)

    def allocate(self, nbytes, stream=0):
        return self.heap.allocate(nbytes, 0, stream)

    def spike(self, nbytes):
        self.free(self.allocate(nbytes))


def run_python(*arguments, timeout=120, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment, cwd=ROOT)


def run_child(code, *arguments, **options):
    """Run code that may crash or hang, in a process of its own."""
    return run_python("-c", textwrap.dedent(code), *arguments, **options)


def assert_clean(child, output="", code=0):
    assert (child.returncode, child.stderr, child.stdout.strip()) == (code, "", output), (
        child.stdout + child.stderr
    )


# Before torch 2.11, transformers' grouped_mm on the CPU asks for the address of the whole stack of experts.
FUSED_EXPERTS = "grouped_mm" if torch.__version__ >= "2.11" else "batched_mm"


def streamer_of(pager):
    return pager._device.close_first.streamer


def at_once(threads, work, *args):
    """In the place of the threads, so that reads come in one order, and as far ahead as they can."""
    future = Future()
    try:
        future.set_result(work(*args))
    except OSError as error:
        future.set_exception(error)
    return future
