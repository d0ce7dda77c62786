import importlib
import logging
import sys
from types import SimpleNamespace

import pytest

import aimdo
from aimdo import registry

MODULES = [
    "control",
    "host_buffer",
    "malloc_graph",
    "model_mmap",
    "model_vbar",
    "storage",
    "torch",
    "vram_buffer",
    "_version",
]


@pytest.fixture
def unstarted(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    aimdo.compat.install()
    modules = SimpleNamespace(**{name: importlib.import_module(f"comfy_aimdo.{name}") for name in MODULES})
    yield modules
    for pager in aimdo.compat.state.devices():
        pager.check()
    modules.control.deinit()
    logging.getLogger("aimdo").setLevel(logging.NOTSET)


@pytest.fixture
def comfy(pager, unstarted, monkeypatch):
    """The modules, started on `pager`. `allow(n)` leaves room for `n` more pages."""
    if pager.device == "cpu":
        monkeypatch.setattr(registry, "_gpu_index", lambda device: None)
    pager.policy, control = "watermark", unstarted.control
    assert control.init() and control.init_devices((index, 0) for index in [0])

    def allow(pages):
        control.set_simple_vram_headroom(
            pager._device.budget.total - control.get_total_vram_usage() - int(pages * 2**25)
        )

    unstarted.allow, unstarted.pager, unstarted.device = allow, pager, pager.device
    return unstarted
