"""The CUDA runtime that torch's allocator calls.

cuda-python has a runtime of its own, with its own current device and last error, so this uses ctypes.
"""

from __future__ import annotations

import ctypes

LIBRARY = "libc10_cuda.so"
MALLOC = "cudaMalloc"
OUT_OF_MEMORY = 2


class Runtime:
    def __init__(self, path: str) -> None:
        """`path` is a library that is linked to the runtime."""
        self._library = library = ctypes.CDLL(path)
        library.cudaMalloc.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        self.malloc_address = ctypes.cast(library.cudaMalloc, ctypes.c_void_p).value or 0

    def current_device(self) -> int:
        index = ctypes.c_int(-1)
        self._library.cudaGetDevice(ctypes.byref(index))
        return index.value

    def malloc(self, out: int, nbytes: int) -> int:
        """Write an address to `out`, and return the status."""
        status: int = self._library.cudaMalloc(out, nbytes)
        if status == OUT_OF_MEMORY:
            self._library.cudaGetLastError()  # or torch would blame its next kernel
        return status

    def free(self, out: int) -> None:
        """Undo `malloc`."""
        self._library.cudaFree(ctypes.c_void_p.from_address(out))
