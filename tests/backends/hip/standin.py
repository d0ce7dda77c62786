"""Build and load `standin.c`, and make a torch for the CPU pass for one that is built for ROCm."""

import ctypes
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from aimdo.backends.hip import HipBackend

HERE = Path(__file__).parent


def can_run():
    """Beside a real HIP it would be a second copy."""
    import torch

    return sys.platform == "linux" and bool(shutil.which("cc")) and not torch.version.hip


@functools.cache
def _temporary():
    return tempfile.TemporaryDirectory()


@functools.cache
def folder():
    """Where the two libraries are. Child processes use the same."""
    if "STANDIN_FOLDER" not in os.environ:
        build = functools.partial(subprocess.run, cwd=_temporary().name, check=True)
        cc, hip = ["cc", "-O1", "-shared", "-fPIC"], "libamdhip64.so.7"
        build([*cc, f"-Wl,-soname,{hip},-Bsymbolic", "-o", hip, HERE / "standin.c"])
        build([*cc, "-Wl,-rpath,$ORIGIN,-z,now", "-o", "libc10_hip.so", HERE / "c10_hip.c", f"./{hip}"])
        os.environ["STANDIN_FOLDER"] = _temporary().name
    return Path(os.environ["STANDIN_FOLDER"])


class StandIn:
    """The library. `state` has its switches and figures."""

    def __init__(self):
        self.path = str(folder() / "libamdhip64.so.7")
        self.library = library = ctypes.CDLL(self.path)
        names = ctypes.c_char_p.in_dll(library, "standin_fields").value.decode().split(",")[:-1]
        fields = {"_fields_": [(name, ctypes.c_long) for name in names], "__slots__": ()}
        self.state = type("State", (ctypes.Structure,), fields).in_dll(library, "standin")

    def set(self, **switches):
        for name, value in switches.items():
            setattr(self.state, name, value)

    def fail(self, function, status=0):
        """Until it is told otherwise."""
        (ctypes.c_char * 64).in_dll(self.library, "standin_failing").value = function.encode()
        ctypes.c_int.in_dll(self.library, "standin_status").value = status

    @property
    def latest_breach(self):
        return (ctypes.c_char * 200).in_dll(self.library, "standin_breach").value.decode()

    @property
    def current_device(self):
        index = ctypes.c_int()
        self.library.hipGetDevice(ctypes.byref(index))
        return index.value


class StandInBackend(HipBackend):
    """The real HIP back end, whose tensors are CPU tensors."""

    poll_seconds = 0

    def __init__(self, index=0, binding=None):
        super().__init__(index, binding)
        self.name = "cpu"

    def current_stream(self):
        return 0


def pretend(patch=setattr):
    """From here on torch sees two AMD GPUs, and its allocator is `c10_hip.c`."""
    import torch

    from aimdo.allocator import cxx
    from aimdo.backends import choice

    c10, real_path = ctypes.CDLL(str(folder() / "libc10_hip.so")), cxx.torch_library
    c10.allocate.restype, c10.allocate.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    sizes = {}

    def allocate(nbytes, device=0, stream=0):
        before = StandIn().current_device
        c10.hipSetDevice(device)
        address = c10.allocate(nbytes)
        c10.hipSetDevice(before)
        if not address:
            raise torch.OutOfMemoryError
        sizes[address] = device, nbytes
        return address

    def delete(address):
        del sizes[address]
        c10.hipFree(ctypes.c_void_p(address))

    def stats(device):
        held = sum(nbytes for where, nbytes in sizes.values() if where == device)
        figures = {"all": {"current": held, "allocated": held}}
        return {"reserved_bytes": figures, "allocated_bytes": figures}

    for name, replacement in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "init": lambda: None,
        "get_arch_list": lambda: ["gfx1030", "gfx1100", "gfx1201"],
        "get_allocator_backend": lambda: "native",
        "caching_allocator_alloc": allocate,
        "caching_allocator_delete": delete,
        "memory_stats_as_nested_dict": stats,
    }.items():
        patch(torch.cuda, name, replacement)
    patch(torch.version, "hip", "7.14.0")
    patch(torch.cuda.memory, "_snapshot", lambda: {"allocator_settings": {"PYTORCH_HIP_ALLOC_CONF": ""}})
    patch(torch._C, "_accelerator_setAllocatorSettings", lambda options: None)
    patch(cxx, "torch_library", lambda name: str(folder() / name) if "hip" in name else real_path(name))
    patch(choice, "HipBackend", StandInBackend)
