"""Compile a kernel with the NVRTC that comes with torch, and load it on a device."""

import functools
import logging
import weakref
from typing import Any, TypeGuard

from aimdo.backends.base import Backend, Launch
from aimdo.backends.cuda import CudaBackend
from aimdo.backends.platforms.interrupts import raise_if_from_handler
from aimdo.errors import DriverError

log = logging.getLogger("aimdo")

# Code stays loaded for the life of the process, and so outlives the back end of a pager that is closed.
_loaded: dict[tuple[str, bytes], Launch] = {}  # by device and code
_known: weakref.WeakKeyDictionary[Backend, dict[str, Launch | None]] = weakref.WeakKeyDictionary()  # by source


def can_build(backend: Backend) -> TypeGuard[CudaBackend]:
    return isinstance(backend, CudaBackend) and backend.name != "cpu"


def kernel(backend: Backend, source: str, count: int) -> Launch | None:
    """Return the function `kernel` of `source`, which has `count` arguments, or `None` if its twin must serve."""
    known = _known.get(backend) or _known.setdefault(backend, {})
    if source not in known and can_build(backend):
        try:
            image = compile_source(source, backend.card.architecture)
            if (key := (backend.name, image)) not in _loaded:
                _loaded[key] = backend.load_kernel(image, "kernel", count)
            known[source] = _loaded[key]
        except (ImportError, RuntimeError) as error:
            raise_if_from_handler(error)
            if None not in known.values():
                log.warning("plain torch takes the place of aimdo's kernels, and is slower: %s", error)
            known[source] = None
    return known.get(source)


@functools.cache
def compile_source(source: str, architecture: str) -> bytes:
    """Return the machine code for an architecture such as "sm_90". This calls no driver."""
    from cuda.bindings import nvrtc

    def checked(result: tuple[Any, ...]) -> Any:
        if result[0]:
            raise DriverError(f"NVRTC failed with {result[0].name}")
        return result[-1]

    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"aimdo.cu", 0, [], []))
    try:
        # A fused multiply-add rounds once, where the reference rounds twice.
        options = [f"--gpu-architecture={architecture}".encode(), b"--fmad=false"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            text = b" " * checked(nvrtc.nvrtcGetProgramLogSize(program))
            checked(nvrtc.nvrtcGetProgramLog(program, text))
            raise DriverError(f"NVRTC cannot build for {architecture}: {text[:-1].decode(errors='replace')}")
        image: bytes = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
        checked(nvrtc.nvrtcGetCUBIN(program, image))
        return image
    finally:
        nvrtc.nvrtcDestroyProgram(program)
