"""The CUDA or HIP runtime that torch's allocator calls, and the driver that a CUDA runtime calls in turn.

cuda-python has a runtime of its own, with its own current device and last error, so this uses ctypes.
"""

import ctypes

from aimdo.backends import platforms
from aimdo.backends.choice import is_hip
from aimdo.backends.gpu import NOT_READY, OUT_OF_MEMORY

CUDA_RUNTIMES = r"(lib|nv)?cudart"
"""Their file names. On Windows, what CUDA 13 links into a library may only load nvcudart_hybrid64.dll."""

_ALLOC_VERSION = 3020  # of CUDA, since which cuMemAlloc takes 64 bits


def _vendor() -> str:
    return "hip" if is_hip() else "cuda"


def malloc_name() -> str:
    return f"{_vendor()}Malloc"


def library_name(stem: str) -> str:
    """Return the file name of torch's GPU library "c10" or "torch"."""
    return platforms.current().library_file.format(f"{stem}_{_vendor()}")


class Runtime:
    passes_exceptions = True  # torch calls it directly

    def __init__(self, library: ctypes.CDLL) -> None:
        """`library` is the runtime, or is linked to it."""
        functions = (library[_vendor() + name] for name in ("Malloc", "Free", "GetDevice", "GetLastError"))
        self._malloc, self._free, self._get_device, self._get_last_error = functions
        self._malloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        self.malloc_address = ctypes.cast(self._malloc, ctypes.c_void_p).value or 0

    def current_device(self) -> int:
        index = ctypes.c_int(-1)
        self._get_device(ctypes.byref(index))
        return index.value

    def malloc(self, out: int, nbytes: int) -> int:
        """Write an address to `out`, and return the status."""
        status: int = self._malloc(out, nbytes)
        if status in (OUT_OF_MEMORY, NOT_READY):  # under WSL the latter means the same
            self._get_last_error()  # or torch would blame its next kernel
            return OUT_OF_MEMORY
        return status

    def free(self, out: int) -> None:
        """Undo `malloc`."""
        self._free(ctypes.c_void_p.from_address(out))


class Driver:
    """`cuMemAlloc`, which has the arguments and the statuses of `cudaMalloc`, in the role of a `Runtime`."""

    passes_exceptions = False  # the runtime's own frames lie between it and torch

    def __init__(self, library: ctypes.CDLL) -> None:
        self._malloc, self._free = library["cuMemAlloc_v2"], library["cuMemFree_v2"]
        self._get_device = library["cuCtxGetDevice"]
        self._malloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        self.malloc_address = ctypes.cast(self._malloc, ctypes.c_void_p).value or 0
        looked_up = ctypes.c_void_p()
        library["cuGetProcAddress"](b"cuMemAlloc", ctypes.byref(looked_up), _ALLOC_VERSION, ctypes.c_uint64())
        self.entries = {self.malloc_address, looked_up.value or self.malloc_address}
        """The addresses by which a runtime can know `cuMemAlloc`."""

    def current_device(self) -> int:
        index = ctypes.c_int(-1)
        self._get_device(ctypes.byref(index))
        return index.value

    def malloc(self, out: int, nbytes: int) -> int:
        status: int = self._malloc(out, nbytes)
        return OUT_OF_MEMORY if status == NOT_READY else status

    def free(self, out: int) -> None:
        self._free(ctypes.c_void_p.from_address(out))
