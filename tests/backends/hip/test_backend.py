"""The HIP back end on the stand-in: its bindings, its failures, and torch's allocator over it."""

import itertools
import os
import shutil
from contextlib import suppress

import pytest
import torch

import aimdo
from aimdo import registry
from aimdo.backends import hip as hip_module
from aimdo.backends import platforms
from aimdo.backends.hip_binding import Binding
from tests.backends.hip import standin
from tests.support import (
    PAGE,
    ROOT,
    Chain,
    assert_clean,
    from_file,
    inputs,
    offloaded,
    paged,
    run_child,
    run_python,
    touch,
)
from tests.trust.rig import Outage

HIP_PYTHON_7 = ROOT / "build" / "hip-python-7"  # .ci/run puts it there: the two versions have one name

PRETEND = """
    import ctypes, sys, torch, aimdo
    from tests.backends.hip import standin
    standin.pretend()
    rocm, MiB = standin.StandIn(), 1 << 20

    def fill(pager):
        vbar = pager.vbar("2g", page_size="32m")
        for region in [vbar.alloc("32m") for _ in range(64)]:
            with region.pinned():
                pass
        return vbar
"""

LATE_PRETENCE = """
import builtins, sys
usual = builtins.__import__

def import_and_pretend(name, *args, **kwargs):
    if name == "torch":
        builtins.__import__ = usual
        usual("tests.backends.hip.standin", fromlist=["pretend"]).pretend()
    return usual(name, *args, **kwargs)

builtins.__import__ = import_and_pretend
"""


@pytest.fixture(params=["hip-python", "ctypes"])
def bound(request, rocm, monkeypatch):
    if request.param == "ctypes":
        monkeypatch.setattr(hip_module, "bind", lambda: Binding(rocm.path))
    else:
        pytest.importorskip("hip")
    live, pager = rocm.state.live, aimdo.init("cpu", page_size=PAGE, headroom=0)
    assert f"{rocm.path}, through {request.param}" in pager._device.backend.driver()
    yield pager
    pager.close()
    assert rocm.state.live == live


def test_offloaded_models_take_turns_and_give_the_references_results(bound, tmp_path):
    bound.budget = "40m"
    pairs, x = [offloaded(bound, Chain()), from_file(bound, tmp_path / "a.safetensors")], inputs(bound)
    with aimdo.record() as trace:
        for model, reference in pairs * 3:
            assert all(torch.equal(model(x), reference(x)) for _ in range(2))
    stats = bound.stats()
    assert bound._device.has_virtual_memory and stats.resident_bytes and stats.staging_bytes and stats.locked_bytes
    assert trace.hardware.name == "Stand-in"


@pytest.mark.parametrize("status", [1, 2, 98765], ids=["invalid", "no memory", "newer than the binding"])
@pytest.mark.parametrize("call", ["hipMemCreate", "hipMemMap", "hipMemSetAccess"])
def test_a_mapping_that_fails_is_a_refusal_and_leaves_nothing(bound, rocm, call, status):
    regions = paged(bound, 2)[1]
    live = rocm.state.live
    rocm.fail(call, status)
    with pytest.raises(aimdo.DriverError, match=rf"{call} failed on cpu: .*\({status}\)"):
        bound._device.backend.map(regions[0].address, PAGE)
    assert touch(regions[0]) == [False] and rocm.state.live == live and not rocm.library.hipGetLastError()
    rocm.fail("")


@pytest.mark.parametrize("lasts", [False, True], ids=["once", "for a while"])
def test_any_call_of_mapping_and_unmapping_may_fail(bound, rocm, monkeypatch, lasts):
    binding, system, failed = bound._device.backend._hip, platforms.current(), set()
    live, free, outage = rocm.state.live, bound._device.backend.memory().free, Outage()

    def call(name, *args, real=binding.call):
        return (1,) if name != "hipGetLastError" and outage.strikes(name) else real(name, *args)

    def overlay(*args, real=system.decommit):
        if outage.strikes("overlay"):
            raise aimdo.DriverError("mmap failed")
        real(*args)

    monkeypatch.setitem(vars(binding), "call", call)
    monkeypatch.setitem(vars(system), "decommit", overlay)
    rocm.set(leftover=1)
    others = set(binding.handles)  # they are the process's
    for position in itertools.count():
        for carries_on in True, False:
            vbar = bound.vbar(2 * PAGE)
            region, outage = vbar.alloc(2 * PAGE), Outage(position, lasts)
            with suppress(aimdo.DriverError):
                touch(region)
                vbar.evict(2 * PAGE)
            outage.end()
            bound.check()
            if carries_on:
                vbar.prioritize()
                with region.pinned() as signature:
                    assert signature and bound._device.backend.memory().free == free - 2 * PAGE, outage.struck
            vbar.close()
            assert (rocm.state.live, bound._device.backend.memory().free) == (live, free), outage.struck
            assert set(binding.handles) <= others and not rocm.state.breaches, outage.struck
        if not outage.struck:
            break
        failed.add(outage.struck[0])
    assert failed >= {"hipMemCreate", "hipMemMap", "hipMemSetAccess", "hipMemUnmap", "hipMemRelease", "overlay"}


def test_a_capture_is_seen_and_a_failure_to_see_it_is_named(bound, rocm):
    rocm.set(capturing=1)
    assert bound._device.backend.is_capturing(5)
    rocm.set(capturing=0)
    rocm.fail("hipStreamIsCapturing", 1)
    with pytest.raises(aimdo.DriverError, match="hipStreamIsCapturing failed"):
        bound._device.backend.is_capturing(5)


def test_a_driver_that_knows_no_granularity_still_starts(rocm):
    rocm.fail("hipMemGetAllocationGranularity", 801)
    assert aimdo.init("cpu")._device.backend.granularity == PAGE


def test_memory_is_not_page_locked_twice(bound):
    backend, memory = bound._device.backend, torch.empty(3 * PAGE, dtype=torch.uint8).data_ptr()
    backend.lock_host(memory + PAGE, PAGE)
    for start, nbytes in (0, PAGE + 1), (PAGE + 1, 1), (2 * PAGE - 1, PAGE), (0, 3 * PAGE):
        with pytest.raises(aimdo.DriverError, match="already"):
            backend.lock_host(memory + start, nbytes)
    for start in 0, 2 * PAGE:
        backend.lock_host(memory + start, PAGE)
    for start in 0, PAGE, 2 * PAGE:
        backend.unlock_host(memory + start)


def test_what_is_read_through_ctypes_is_where_hip_python_has_it(rocm):
    hip = pytest.importorskip("hip").hip
    card, attributes = standin.StandInBackend().card, hip.hipDeviceAttribute_t
    if hip.__name__ == "hip.hip":
        hip.hipGetDeviceProperties(properties := hip.hipDeviceProp_t(), 0)
    else:
        properties = hip.hipGetDeviceProperties(0)[1]
    assert os.fsdecode(properties.gcnArchName) == card.architecture + ":xnack-" and card.luid[:1] == b"k"
    assert os.fsdecode(properties.name) == card.product and os.fsencode(properties.luid[:1]) == b"k"
    assert attributes.hipDeviceAttributeIntegrated == 16
    assert attributes.hipDeviceAttributeVirtualMemoryManagementSupported == 89


@pytest.mark.parametrize(
    "before", ["", "import torch", "import torch; torch.cuda.caching_allocator_alloc(1 << 20)"]
)
def test_it_starts_before_torch_after_it_and_once_the_gpu_is_in_use(rocm, tmp_path, before):
    (tmp_path / "late_torch.py").write_text(LATE_PRETENCE)
    code = f"""
        import sys, late_torch, aimdo
        {before}
        print("torch" in sys.modules, aimdo.init()._device.has_virtual_memory, repr(aimdo.allocator.obstacle()))
    """
    assert_clean(
        run_child(code, PYTHONPATH=os.pathsep.join([str(tmp_path), str(ROOT)])), f"{bool(before)} True ''"
    )


def test_the_systems_own_copy_of_hip_is_not_loaded(rocm, tmp_path):
    pytest.importorskip("hip")
    (tmp_path / "lib").mkdir()
    shutil.copy(rocm.path, tmp_path / "lib" / "libamdhip64.so")
    code = """
        from aimdo.backends import hip_binding, platforms
        from tests.backends.hip.standin import StandIn
        rocm, binding = StandIn(), hip_binding.bind()
        binding.call("hipSetDevice", 1)
        loaded = platforms.current().loaded_libraries("libamdhip")
        print(type(binding).__name__, loaded == [rocm.path], rocm.current_device)
    """
    assert_clean(
        run_child(code, ROCM_PATH=str(tmp_path), LD_LIBRARY_PATH=str(tmp_path / "lib")), "HipPython True 1"
    )


def test_of_two_loaded_copies_the_one_beside_torch_is_used(rocm, tmp_path):
    own = tmp_path / "_rocm_sdk_core" / "libamdhip64.so.7"
    own.parent.mkdir()
    shutil.copy(rocm.path, own)
    code = """
        import ctypes, sys, types
        from aimdo.backends import hip_binding
        ctypes.CDLL(sys.argv[1]), ctypes.CDLL(sys.argv[2])
        sys.modules["torch"] = types.SimpleNamespace(__file__=sys.argv[3])
        print(hip_binding.bind().path)
    """
    assert_clean(run_child(code, rocm.path, own, tmp_path / "torch" / "__init__.py"), str(own))
    assert "cannot tell which HIP" in run_child(code, rocm.path, own, "/nowhere/torch/__init__.py").stderr


@pytest.mark.parametrize("swapped", [0, 1])
def test_two_devices_have_their_own_books_and_torchs_allocations_evict_on_theirs(rocm, swapped):
    code = """
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(lambda: fill(aimdo.init(1, budget="512m"))).result()
        print(pool.submit(lambda: rocm.current_device).result())
    first = fill(aimdo.init(0))
    torch.cuda.caching_allocator_alloc(128 * MiB, 1)
    print(first.resident_bytes // MiB, second.resident_bytes // MiB)
    torch.cuda.caching_allocator_alloc(512 * MiB, 0)
    print(first.resident_bytes // MiB, second.resident_bytes // MiB)
    try:
        torch.cuda.caching_allocator_alloc(768 * MiB, 0)
    except torch.OutOfMemoryError:
        print(rocm.library.hipGetLastError(), rocm.state.breaches, rocm.current_device)
    """
    assert_clean(run_child(PRETEND + code, STANDIN=f"{swapped=}"), "0\n768 384\n256 384\n0 0 0")


def test_the_pluggable_allocator_maps_through_hip(rocm):
    code = """
    from unittest.mock import Mock

    def plug_in(allocator):
        allocate, free = torch._C._cuda_customAllocator.call_args.args
        pointer, cuda = ctypes.c_void_p, torch.cuda
        cuda.caching_allocator_alloc = ctypes.CFUNCTYPE(pointer, ctypes.c_size_t, ctypes.c_int, pointer)(allocate)
        cuda.caching_allocator_delete = ctypes.CFUNCTYPE(None, pointer)(free)
        cuda.empty_cache = ctypes.CFUNCTYPE(None)(allocator.set_reset_fn.call_args.args[0])

    torch._C._cuda_customAllocator, torch._C._cuda_changeCurrentAllocator = Mock(), plug_in
    vbar = fill(pager := aimdo.init(1, allocator="pluggable"))
    ctypes.memset(address := torch.cuda.caching_allocator_alloc(512 * MiB, 1, 0), 1, 512 * MiB)
    print(vbar.resident_bytes // MiB, pager.stats().torch_bytes // MiB)
    torch.cuda.caching_allocator_delete(address)
    pager._device.budget.tenant.trim()
    print(pager.stats().torch_bytes, rocm.state.breaches)
    """
    assert_clean(run_child(PRETEND + code), "256 512\n0 0")


@pytest.mark.parametrize(
    ("obstacle", "said", "resident"),
    [
        ("trampoline.can_throw = lambda: False", "cannot raise torch.OutOfMemoryError here, so 'native'", 256),
        (
            "torch._C._cuda_customAllocator = torch._C._cuda_changeCurrentAllocator = Mock()",
            "but heard no allocation, so 'native'",
            256,
        ),
        ("rocm.set(no_virtual_memory=1)", "needs virtual memory, so 'native'", 0),
        (
            "trampoline.platforms.platform.machine = lambda: 'riscv64'",
            "this is riscv64 linux. 128.0 MiB of cpu is kept",
            640,
        ),
        (
            "del torch.cuda.memory._snapshot; trampoline.can_throw = lambda: False",
            "has moved its allocator's settings",
            640,
        ),
    ],
)
def test_an_attachment_that_cannot_work_says_so_and_falls_back(rocm, obstacle, said, resident):
    code = f"""
    from unittest.mock import Mock
    from aimdo.allocator import trampoline
    {obstacle}
    aimdo.init(0, allocator="pluggable")
    vbar = fill(aimdo.init(0, allocator="pluggable"))
    torch.cuda.caching_allocator_alloc((128 if aimdo.allocator.obstacle() else 512) * MiB)
    print(vbar.resident_bytes // MiB)
    """
    child = run_child(PRETEND + code)
    assert (child.returncode, child.stdout.strip(), child.stderr.count(said)) == (0, str(resident), 1), (
        child.stderr
    )


def test_the_same_through_the_other_version_of_hip_python_and_through_ctypes(rocm, tmp_path):
    """The contract, and a model."""
    if not HIP_PYTHON_7.exists():
        pytest.skip(f"needs `pip install --target {HIP_PYTHON_7} 'hip-python==7.*'`")
    (tmp_path / "hip.py").write_text("raise ImportError")
    tests = (
        "tests/backends/test_contract.py",
        __file__,
        "tests/backends/hip/test_workarounds.py::test_with_the_workaround",
    )
    chosen = "hip] or hip-python or own_copy or workaround or where_hip_python"
    for path, expected in (HIP_PYTHON_7, "hip-python 7."), (tmp_path, "ctypes"):
        search_path = os.pathsep.join(map(str, [path, ROOT]))
        show = "from tests.backends.hip.standin import *; StandIn(); print(StandInBackend().driver())"
        assert expected in run_child(show, PYTHONPATH=search_path).stdout
        keywords = chosen if path == HIP_PYTHON_7 else "hip]"
        child = run_python("-m", "pytest", "-q", *tests, "-k", keywords, PYTHONPATH=search_path)
        assert child.returncode == 0 and "skipped" not in child.stdout, child.stdout


def test_torch_decides_the_vendor(rocm, monkeypatch):
    standin.pretend(lambda *args: monkeypatch.setattr(*args, raising=False))
    assert registry.gpu_backend(1).card.vendor == "AMD"
