"""`aimdo run`, `install`, and `control`."""

import importlib
import logging
import os

import pytest
import torch

import aimdo
from aimdo import registry
from tests.compat.conftest import MODULES
from tests.support import ROOT, MiB, assert_clean, run_child, run_python


@pytest.fixture
def upstream(tmp_path):
    """A folder with a package of that name, as comfy-aimdo lays it out, whose library will not load."""
    (tmp_path / "site" / "comfy_aimdo").mkdir(parents=True)
    (tmp_path / "site" / "comfy_aimdo" / "control.py").write_text("raise OSError('no library')")
    return tmp_path / "site"


def test_a_script_runs_as_under_python_and_gets_aimdo(tmp_path, upstream):
    (tmp_path / "neighbour.py").write_text("")
    (tmp_path / "main.py").write_text(f"""if True:
        import multiprocessing, sys, neighbour
        sys.path.insert(0, {str(upstream)!r})
        import comfy_aimdo.control as control
        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process()
            worker.start(), worker.join()
            print(control.init(), control.lib._name, sys.argv[1:], worker.exitcode)
            sys.exit(3)
    """)
    child = run_python("-m", "aimdo", "run", tmp_path / "main.py", "--help", "--version", "a b")
    assert_clean(child, "True aimdo ['--help', '--version', 'a b'] 0", code=3)
    assert [path.name for path in upstream.rglob("*")] == ["comfy_aimdo", "control.py"]


def test_a_restart_and_a_thread_that_outlives_the_script_still_have_it(tmp_path, upstream):
    (tmp_path / "main.py").write_text("""if True:
        import pickle, subprocess, sys, threading, comfy_aimdo.control

        def work():
            threading.main_thread().join()
            from comfy_aimdo.host_buffer import HostBuffer
            print(HostBuffer(20 << 20).size >> 20, bool(pickle.dumps(work)), flush=True)
            sys.argv[1:] or subprocess.run([sys.executable, *sys.argv, "again"], check=True)

        threading.Thread(target=work).start()
    """)
    search_path = os.pathsep.join(map(str, [upstream, ROOT]))
    assert_clean(
        run_python("-m", "aimdo", "run", tmp_path / "main.py", PYTHONPATH=search_path), "20 True\n20 True"
    )


def test_a_scripts_error_keeps_its_traceback_and_a_missing_script_is_named(tmp_path):
    (tmp_path / "main.py").write_text("raise ValueError('its own')")
    child = run_python("-m", "aimdo", "run", tmp_path / "main.py")
    assert child.returncode == 1 and "Traceback" in child.stderr and "ValueError: its own" in child.stderr
    for arguments in ["nothing.py"], []:
        child = run_python("-m", "aimdo", "run", *arguments)
        assert child.returncode == 2 and "there is no script" in child.stderr


def test_it_is_too_late_once_the_other_is_imported(upstream):
    code = "import sys, aimdo; sys.path.append(sys.argv[1]); import comfy_aimdo; aimdo.compat.install()"
    assert "has been imported already" in run_child(code, upstream).stderr


def test_init_imports_no_torch_starts_no_driver_and_switches_the_async_allocator_off():
    code = f"""
        import importlib, logging, os, sys, aimdo
        logging.getLogger("aimdo").addHandler(logging.StreamHandler(sys.stdout))
        aimdo.compat.install(), aimdo.compat.install()
        modules = [importlib.import_module("comfy_aimdo." + name) for name in {MODULES} if name != "torch"]
        print(modules[0].init(None, None, True), modules[0].detect_vendor())
        print(list({{"torch", "cuda", "hip"}} & set(sys.modules)), os.environ["PYTORCH_CUDA_ALLOC_CONF"])
    """
    vendor = "rocm" if torch.version.hip else "cuda" if torch.version.cuda else None
    said = "backend:cudaMallocAsync is switched off: its allocations cannot evict weights"
    child = run_child(code, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert_clean(child, f"{said}\nTrue {vendor}\n[] backend:native")


@pytest.mark.parametrize(
    ("lines", "vendor"),
    [
        ("cuda: Optional[str] = '13.0'\nhip: Optional[str] = None", "cuda"),
        ("cuda = None\r\nhip = '7.2.1'\r\n", "rocm"),
        ("cuda: Optional[str] = None", None),
    ],
)
def test_the_vendor_is_read_from_torchs_version_file(unstarted, monkeypatch, tmp_path, lines, vendor):
    (tmp_path / "version.py").write_text(lines)
    monkeypatch.setattr(torch.__spec__, "origin", str(tmp_path / "__init__.py"))
    assert unstarted.control.detect_vendor() == vendor


def test_before_init(unstarted):
    control = unstarted.control
    assert control.lib is unstarted.host_buffer.lib is unstarted.model_vbar.lib is None
    assert not control.init_device(0) and not control.devctxs
    assert control.get_total_vram_usage() == unstarted.model_vbar.vbars_analyze() == 0
    assert unstarted.host_buffer.HostBuffer(0, 0, 0).get_raw_address() == 0
    for call in control.get_simple_vram_headroom, lambda: unstarted.model_mmap.ModelMMAP(__file__):
        with pytest.raises(RuntimeError, match="not initialized"):
            call()
    with pytest.raises(KeyError, match="unknown implementation"):
        control.init("metal")


def test_devices_that_cannot_start_give_false_and_bad_ones_an_error(unstarted, caplog):
    control = unstarted.control
    control.init()
    assert not control.init_devices([]) and not control.init_devices([99]) and "no device 99" in caplog.text
    for item in (0,), (0, -1):
        with pytest.raises(ValueError):
            control.init_devices([item])
    with pytest.raises(RuntimeError, match="device 0 is not initialized"):
        control.get_devctx(0)


@pytest.mark.parametrize("has_virtual_memory", [True, False])
def test_the_client_is_told_whether_virtual_memory_works(unstarted, driver, monkeypatch, has_virtual_memory):
    monkeypatch.setattr(registry, "_gpu_index", lambda device: None)
    driver.attributes["VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED"] = has_virtual_memory
    unstarted.control.init(simple_vram_headroom=512 * MiB)
    assert unstarted.control.init_device(0, 64 * MiB) == has_virtual_memory == registry.is_open("cpu")
    if has_virtual_memory:
        pager = aimdo.init("cpu")
        assert (pager.policy.name, pager._device.budget.room) == ("watermark", 448 * MiB)


def test_after_init(comfy):
    control = comfy.control
    assert not control.init_device(0) and control.devctxs == [control.get_devctx(0)]
    assert control.init(simple_vram_headroom=MiB) and control.get_simple_vram_headroom() == MiB
    with pytest.raises(ValueError, match="between 0 and"):
        control.set_simple_vram_headroom(-1)
    assert importlib.reload(comfy.model_vbar).lib is importlib.reload(control).lib is not None
    control.set_log_debug()
    control.analyze()
    assert logging.getLogger("aimdo").level == logging.DEBUG and not hasattr(control, "set_log_detail")
    assert comfy.storage.fast_disk(__file__) is comfy.torch.get_torch_allocator() is None
    control.deinit()
    assert control.lib is None and comfy.pager._device.closed
