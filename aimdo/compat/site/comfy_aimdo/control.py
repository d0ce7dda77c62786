"""Starting and stopping, headroom, and logging. Only `init_devices` imports torch or starts a driver."""

import functools
import importlib.util
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from aimdo import allocator, registry
from aimdo.compat import state, transfers
from aimdo.pager import Pager

from .malloc_graph import record as record

log = logging.getLogger("aimdo")


def __getattr__(name: str) -> Any:
    return [id(device) for device in state.devices()] if name == "devctxs" else state.lib_attribute(__name__, name)


def detect_vendor() -> str | None:
    """From the text of torch's version file."""
    spec = importlib.util.find_spec("torch")
    try:
        text = Path((spec and spec.origin) or "").with_name("version.py").read_text("utf-8")
    except (OSError, ValueError):
        return None
    built_for = re.findall(r"^(hip|cuda)\b[^=\n]*= *['\"]\d", text, re.MULTILINE)
    return "rocm" if "hip" in built_for else "cuda" if built_for else None


def init(
    implementation: str | None = None, simple_vram_headroom: int | None = None, nvml_pressure: bool = False
) -> bool:
    """torch decides the vendor, and the driver's own figure of free memory stands for NVML's."""
    if implementation not in (None, "cuda", "rocm") and not state.library:
        raise KeyError(f"unknown implementation {implementation!r}. Give 'cuda', 'rocm' or None.")
    if simple_vram_headroom is not None:
        _set_headroom(simple_vram_headroom)
    allocator.before_torch(None)
    state.library = state.library or state.Library()
    return True


def init_devices(device_ids: Iterable[int | tuple[int, int]]) -> bool:
    """Each item is an index, or an index with extra headroom. `False` tells the caller to do without."""
    if not state.library or state.cards:
        return False
    wanted, opened = dict(map(_index_and_headroom, device_ids)), []
    try:
        for index, extra in wanted.items():
            is_new = not registry.is_open(index)  # if not, the user has chosen its policy
            pager = registry.init(index, headroom=state.HEADROOM + extra)
            device = registry.in_use(index).device
            if is_new:
                opened.append(pager)
                pager.policy = "watermark"
            if not device.has_virtual_memory:
                raise RuntimeError(f"{pager.device} has no working virtual memory")
            if device.settings.verify:
                log.warning("AIMDO_VERIFY does not cover comfy_aimdo: only its caller knows a weight's source")
            state.cards[index] = state.Card(device, extra)
    except (RuntimeError, ValueError) as error:
        log.warning("comfy_aimdo cannot start: %s", error)
        state.cards.clear()
        for pager in opened:
            pager.close()
        return False
    _set_headroom(state.simple_headroom)
    return bool(wanted)


def _index_and_headroom(item: Any) -> tuple[int, int]:
    if not isinstance(item, tuple):
        return int(item), 0
    if len(item) != 2:
        raise ValueError(f"a device is an index or (index, extra headroom), not {item!r}.")
    return int(item[0]), state.to_bytes(item[1], "extra headroom")


def init_device(device_id: int, extra_vram_headroom: int = 0) -> bool:
    return init_devices([(device_id, extra_vram_headroom)])


def deinit() -> None:
    transfers.close_rings()
    for device in state.devices():
        device.close()
    state.cards.clear()
    state.library, state.simple_headroom = None, state.HEADROOM


def get_devctx(device_id: int) -> int:
    return id(state.device_of(device_id))


def set_simple_vram_headroom(headroom: int) -> None:
    state.check_started()
    _set_headroom(headroom)


def get_simple_vram_headroom() -> int:
    state.check_started()
    return state.simple_headroom


def _set_headroom(headroom: int) -> None:
    """It comes off the whole card, whatever other programs hold. Weights give way to it, but torch need not."""
    if not 0 <= headroom <= state.LARGEST:
        raise ValueError(f"the headroom must be between 0 and 2**60 bytes, not {headroom!r}.")
    state.simple_headroom = int(headroom)
    for card in state.cards.values():
        budget = card.device.budget
        with card.device.mutex:
            budget.set_soft_limit(budget.total - state.simple_headroom - card.extra_headroom)


def get_total_vram_usage() -> int:
    used = 0
    for device in state.devices():
        with device.mutex:  # `stats` may not be called during an eviction, and so from a page-out callback
            device.budget.measure()
            used += device.budget.used
    return used


def analyze() -> None:
    for device in state.devices():
        log.debug("%s", Pager(device))


set_log_none = functools.partial(log.setLevel, logging.CRITICAL + 1)
set_log_critical = functools.partial(log.setLevel, logging.CRITICAL)
set_log_error = functools.partial(log.setLevel, logging.ERROR)
set_log_warning = functools.partial(log.setLevel, logging.WARNING)
set_log_info = functools.partial(log.setLevel, logging.INFO)
set_log_debug = set_log_verbose = set_log_vverbose = functools.partial(log.setLevel, logging.DEBUG)
