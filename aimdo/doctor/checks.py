"""The checks, in the child process. They yield findings, and the name of each step before it begins."""

import copy
import logging
import os
import platform
from collections.abc import Iterator

import aimdo
from aimdo import allocator, registry
from aimdo.backends import platforms, torch_version
from aimdo.backends.base import Backend
from aimdo.backends.child import report
from aimdo.backends.choice import gpu_backend, obstacle
from aimdo.backends.gpu import GpuBackend
from aimdo.backends.hip_binding import LIBRARY
from aimdo.backends.host import HostBackend
from aimdo.backends.platforms import sysfs
from aimdo.device import Device
from aimdo.doctor import IMPORTING, architecture
from aimdo.doctor.finding import OK, PROBLEM, WARNING, Finding
from aimdo.errors import DriverError
from aimdo.lab import calibration
from aimdo.settings import Settings
from aimdo.util.sizes import MiB, format_size

Steps = Iterator[Finding | str]

_SLOW_LINK = 2e9  # bytes a second: less than four lanes of PCIe 3


def in_child() -> None:
    logging.getLogger("aimdo").setLevel(logging.CRITICAL)  # the findings say the same
    for step in _machine():
        report(step)
    report(None)


def _machine() -> Steps:
    versions = f"aimdo {aimdo.__version__}, Python {platform.python_version()}, {platforms.describe()}"
    yield Finding("versions", OK, versions)
    try:
        settings = Settings.from_environment()
    except ValueError as error:
        yield Finding("environment", PROBLEM, str(error), "Correct the variable, or unset it.")
        return
    yield IMPORTING
    try:
        allocator.before_torch(None)
        import torch
    except Exception as error:
        yield Finding("torch", PROBLEM, f"it cannot be imported: {error}", "Install torch 2.8 or later.")
        return
    build = torch.version.hip and f"HIP {torch.version.hip}"
    build = build or (torch.version.cuda and f"CUDA {torch.version.cuda}") or "the CPU only"
    yield Finding("torch", OK, f"{torch.__version__}, built for {build}")
    if cause := torch_version.untested():
        yield Finding("support", WARNING, cause, torch_version.REMEDY)

    yield "counting the GPUs"
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        yield _no_gpu()
    for index in range(count) or [None]:
        name = "cpu" if index is None else f"cuda:{index}"
        try:
            for step in _device(name, index, settings):
                yield f"{step} on {name}" if isinstance(step, str) else step._replace(device=name)
        except Exception as error:
            remedy = "Do as the message says. Otherwise free some memory, or update the driver."
            yield Finding("error", PROBLEM, f"{type(error).__name__}: {error}", remedy, name)


def _no_gpu() -> Finding:
    if not (driver := sysfs.installed_driver()):
        return Finding("devices", OK, "torch sees no GPU, so aimdo uses the host back end")
    path, vendor = driver
    remedy = "Install a build of torch for it, and see that no *_VISIBLE_DEVICES variable hides it."
    if not os.access(path, os.R_OK | os.W_OK):
        remedy = f"Join the group that owns {path}."
    return Finding("devices", WARNING, f"there is an {vendor} driver, but torch sees no GPU", remedy)


def _device(name: str, index: int | None, settings: Settings) -> Steps:
    yield "starting the driver"
    backend = HostBackend() if index is None else gpu_backend(index)
    free, total = backend.memory()
    memory = f"{format_size(max(free, 0))} of {format_size(total)} free"
    has_kernels = True
    if isinstance(backend, GpuBackend):
        for finding in _card(backend, memory):
            has_kernels &= finding.level != PROBLEM
            yield finding
    else:
        yield Finding("memory", OK, memory)
    yield "mapping memory"
    yield _virtual_memory(backend, settings)
    with aimdo.init(name, page_size=2 * MiB) as pager:
        yield "copying"
        yield _link(registry.in_use(name).device)
        if has_kernels and index is not None:
            yield "allocating with torch"
            yield _attachment(pager, index)
        if has_kernels:
            yield "building a kernel"
            yield _kernels(backend)
            yield "running a model"
            yield _model(pager, name)


def _card(backend: GpuBackend, memory: str) -> Iterator[Finding]:
    import torch

    card, api = backend.card, "HIP" if torch.version.hip else "CUDA"
    integrated = ", integrated" if card.is_integrated else ""
    yield Finding("card", OK, f"{card.product} ({card.architecture}{integrated}), {memory}")
    yield Finding("driver", OK, f"{api} {'.'.join(map(str, card.version))}: {backend.driver()}")
    if len(copies := platforms.current().loaded_libraries(LIBRARY)) > 1:
        remedy = "Take the system's ROCm out of PATH, LD_LIBRARY_PATH and LD_PRELOAD."
        yield Finding("driver", WARNING, f"several copies of HIP are loaded: {', '.join(copies)}", remedy)
    yield architecture.kernels(card, torch.cuda.get_arch_list())
    if finding := architecture.override(card):
        yield finding
    for workaround in backend.workarounds:
        yield Finding("workaround", OK, f"{workaround.name}: {workaround.reason}")


def _virtual_memory(backend: Backend, settings: Settings) -> Finding:
    instead = "Until then offloaded weights get ordinary allocations."
    if not settings.virtual_memory:
        return Finding("mapping", WARNING, "it is switched off", f"Unset AIMDO_VIRTUAL_MEMORY. {instead}")
    if reason := obstacle(backend, afresh=True):
        is_claimed = not isinstance(backend, GpuBackend) or backend.card.has_virtual_memory
        remedy = f"Update the driver and the kernel. A virtual GPU needs unified memory switched on. {instead}"
        return Finding("mapping", PROBLEM if is_claimed else WARNING, reason, remedy)
    return Finding("mapping", OK, "a page was reserved, mapped, written, read and unmapped, twice")


def _link(device: Device) -> Finding:
    try:
        link = calibration.measure(device)[0]
    except DriverError as error:
        return Finding("copies", WARNING, f"they were not measured: {error}", "Free some memory.")
    detail = f"{link / 1e9:.1f} GB/s to the device"
    if link < _SLOW_LINK and not device.backend.is_ram:
        return Finding("copies", WARNING, detail, "Give the card more lanes of PCIe, or stop what else uses it.")
    return Finding("copies", OK, detail)


def _attachment(pager: aimdo.Pager, index: int) -> Finding:
    """Check that an allocation by torch evicts a weight when the budget is full of them."""
    import torch

    remedy = "aimdo keeps part of the card free instead. If torch runs out of memory, raise `headroom`."
    if reason := allocator.obstacle():
        return Finding("allocator", WARNING, f"torch's allocations cannot evict weights: {reason}", remedy)
    model = aimdo.offload(torch.nn.Linear(2048, 4096, bias=False), device=index)
    model(torch.zeros(1, 2048, device=pager.device))
    torch.cuda.empty_cache()
    pager.budget, (vbar,) = pager.stats().used_bytes, pager.vbars
    before = vbar.resident_bytes
    torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(24 * MiB, index))
    evicted, pager.budget = before - vbar.resident_bytes, None
    aimdo.restore(model)
    if not evicted:
        remedy = "Unset PYTORCH_ALLOC_CONF, or pass allocator='off' and a `headroom` that covers the activations."
        return Finding("allocator", PROBLEM, "it is attached, but an allocation evicted nothing", remedy)
    return Finding("allocator", OK, f"native, at {allocator.place()}: an allocation by torch evicted weights")


def _kernels(backend: Backend) -> Finding:
    from aimdo.kernels import build, gather

    twins = "plain torch gathers experts and rows, and decodes quantized weights"
    if not build.can_build(backend):
        return Finding("kernels", OK, f"{twins}. aimdo's own kernels are for NVIDIA GPUs")
    if gather.has_kernel(backend):
        return Finding("kernels", OK, "NVRTC builds aimdo's own, to gather, decode and compress weights")
    remedy = "Install the NVRTC for torch's version of CUDA. Until then only speed and CUDA graphs are affected."
    return Finding("kernels", WARNING, f"NVRTC does not work, so {twins}", remedy)


def _model(pager: aimdo.Pager, name: str) -> Finding:
    import torch

    with torch.no_grad():
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
        x = torch.randn(4, 1024, device=pager.device)
        expected = copy.deepcopy(model).to(pager.device)(x)
        aimdo.offload(model, device=name)
        for _ in range(4):
            pager.vbars[0].set_watermark(0)
            pager.vbars[0].set_watermark(16 * MiB)
            if not torch.equal(model(x), expected):
                remedy = "Set AIMDO_VERIFY=1 to find the weight, and try AIMDO_VIRTUAL_MEMORY=0."
                return Finding("model", PROBLEM, "an offloaded model gave a wrong result", remedy)
    return Finding("model", OK, "half resident and evicted again and again, it gave the right results")
