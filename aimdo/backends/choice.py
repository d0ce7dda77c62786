"""Which back end serves a GPU, and whether a device's virtual memory can be used."""

import sys

from aimdo.backends.base import Backend
from aimdo.backends.cuda import CudaBackend
from aimdo.backends.gpu import GpuBackend
from aimdo.backends.hip import HipBackend
from aimdo.errors import DriverError, NoRoom

_PLENTY_OF_PAGES = 64


def is_hip() -> bool:
    """Ask torch, which must be imported. `cuda.bindings` is no guide, because an AMD package has that name."""
    return bool(sys.modules["torch"].version.hip)


def gpu_backend(index: int) -> GpuBackend:
    return HipBackend(index) if is_hip() else CudaBackend(index)


def obstacle(backend: Backend, *, afresh: bool = False) -> str:
    """Return why virtual memory does not work, or "" if it does. On a full device, raise `NoRoom`."""
    try:
        backend.self_test(afresh=afresh)
    except DriverError as error:
        # A virtual GPU reports its lack of virtual memory as a lack of memory.
        if isinstance(error, NoRoom) and backend.memory().free < _PLENTY_OF_PAGES * backend.granularity:
            raise NoRoom(f"{backend.name} has no room for one page ({error}). Free some memory.") from error
        return str(error)
    return ""
