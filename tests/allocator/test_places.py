"""Where the hook goes, in small libraries that are linked to their runtime as torch's builds are."""

import ctypes
import os

import pytest
import torch

from aimdo.allocator import cxx, native
from aimdo.backends import cuda, platforms
from tests.allocator.compiler import build, needs_gcc
from tests.support import PAGE, paged, touch

pytestmark = needs_gcc

DRIVER = """
    int status, calls;
    static int inner(void **out, long size) { calls++; *out = &calls; return status; }
    int cuMemAlloc_v2(void **out, long size) { return inner(out, size); }
    int cuMemFree_v2(void *address) { return 0; }
    int cuCtxGetDevice(int *index) { *index = 0; return 0; }
    int cuGetProcAddress(char *name, void **out, int version, long flags) { *out = inner; return 0; }
"""
RUNTIME = """
    typedef int Alloc(void **, long);
    Alloc cuMemAlloc_v2;
    int cuGetProcAddress(char *, void **, int, long);
    static long table[100000];
    int cudaMalloc(void **out, long size) {
        if (!table[99999]) { void *found; LOOK_UP; table[99999] = (long)found ^ KEY; }
        return ((Alloc *)(table[99999] ^ KEY))(out, size);
    }
    int cudaFree(void *address) { return 0; }
    int cudaGetDevice(int *index) { *index = 0; return 0; }
    int cudaGetLastError(void) { return 0; }
"""
TORCH = """
    int cudaMalloc(void **, long);
    __attribute__((visibility("default"))) int allocate(long size) { void *at; return cudaMalloc(&at, size); }
"""
LOADER = """
    #include <dlfcn.h>
    int cudaMalloc(void **out, long size) {
        return ((int (*)(void **, long))dlsym(dlopen(PATH, RTLD_NOW), "cudaMalloc"))(out, size);
    }
"""


@pytest.fixture
def attach(tmp_path, monkeypatch, fake):
    def attach(linking, look_up='cuGetProcAddress("cuMemAlloc", &found, 3020, 0)', key=0):
        driver = build(tmp_path / "libdriver.so", DRIVER)
        source = f"#define LOOK_UP {look_up}\n#define KEY {key}\n{RUNTIME}"
        runtime, path = build(tmp_path / "nvcudart_hybrid.so", source, driver), tmp_path / "libc10_cuda.so"
        if linking == "shared":
            build(path, TORCH, runtime)
        elif linking == "bypassed":
            bypass = (
                "int cudaMalloc(void **, long), (*used)(void **, long);\n#define cudaMalloc(...) used(__VA_ARGS__)"
            )
            start = "__attribute__((constructor)) static void start(void) { used = cudaMalloc; }"
            build(path, f"{bypass}\n{start}\n{TORCH.replace('int cudaMalloc(void **, long);', '')}", runtime)
        else:
            inside = source if linking == "static" else f'#define PATH "{runtime}"\n{LOADER}'
            build(path, inside + TORCH, "-fvisibility=hidden", driver)
        c10 = ctypes.CDLL(str(path), os.RTLD_DEEPBIND)  # or a CUDA build of torch would supply cudaMalloc
        loaded, usual = platforms.current().mapped_paths, cxx.torch_library
        monkeypatch.setattr(platforms.current(), "mapped_paths", lambda: loaded() & {runtime})
        monkeypatch.setattr(cxx, "torch_library", lambda name: str(path) if "cuda" in name else usual(name))
        monkeypatch.setattr(cuda, "driver_library", lambda: ctypes.CDLL(driver))
        monkeypatch.setattr(torch.cuda, "init", lambda: None)
        monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda index: {})
        monkeypatch.setattr(native.Native, "_prepare_torch", lambda self: None)
        monkeypatch.setattr(native, "allocate_once", lambda index: c10.allocate(1))
        attachment = native.Native(0)
        attachment.serve(0, fake._device)
        return attachment, c10.allocate, ctypes.c_int.in_dll(ctypes.CDLL(driver), "status")

    return attach


@pytest.mark.parametrize(
    ("arguments", "place"),
    [
        (["shared"], "cudaMalloc in libc10_cuda.so"),
        (["static"], "cuMemAlloc in libc10_cuda.so"),
        (["static", "found = cuMemAlloc_v2"], "cuMemAlloc in libc10_cuda.so"),
        (["through a loader"], "cuMemAlloc in nvcudart_hybrid.so"),
        (["bypassed"], "cuMemAlloc in nvcudart_hybrid.so"),
    ],
)
def test_an_allocation_evicts_however_the_runtime_is_linked(fake, attach, arguments, place):
    attachment, allocate, _ = attach(*arguments)
    assert (attachment.place, attachment.obstacle) == (place, "")
    fake.budget = 8 * PAGE
    vbar, regions = paged(fake, 8)
    touch(*regions)
    assert allocate(3 * PAGE) == 0 and vbar.resident_bytes == 5 * PAGE


@pytest.mark.parametrize("refusal", [2, 600])
def test_under_a_runtime_a_refusal_is_a_status_and_never_an_exception(fake, attach, refusal):
    _, allocate, status = attach("static")
    fake.budget = 8 * PAGE
    assert allocate(9 * PAGE) == 2
    status.value = refusal
    assert allocate(PAGE) == 2


def test_where_no_hook_hears_an_eighth_is_kept_free_and_the_log_says_why(fake, attach, caplog):
    attachment, allocate, _ = attach("static", key=0x5A5A)
    assert not attachment.place and "libc10_cuda.so has no pointer to cuMemAlloc" in attachment.obstacle
    assert attachment.obstacle in caplog.text and allocate(PAGE) == 0
    assert fake._device.budget.tenant.reserve == fake._device.budget.total // 8


def test_a_hook_that_is_in_place_but_hears_nothing_is_not_trusted(fake, attach):
    attachment, *_ = attach("bypassed", key=0x5A5A)
    assert "a hook on cudaMalloc in libc10_cuda.so heard no allocation" in attachment.obstacle
    assert not fake._device.budget.tenant.asks_first
