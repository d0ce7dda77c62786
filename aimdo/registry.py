"""The table of pagers, and `init`, which fills it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from aimdo import allocator as attachment
from aimdo import forks
from aimdo.backends.choice import gpu_backend, obstacle
from aimdo.backends.host import HostBackend
from aimdo.core.lock import setting_up
from aimdo.errors import NoRoom
from aimdo.pager import Pager
from aimdo.policy.naming import Named
from aimdo.settings import Settings, validate
from aimdo.util.sizes import Size

if TYPE_CHECKING:
    import torch

_pagers: dict[str, Pager] = {}
forks.keep_usable(_pagers)

_KEYWORDS = ("device", "budget", "headroom", "policy", "allocator", "page_size", "host_budget")
_KEEP: Any = ...


def init(
    device: str | int | torch.device | None = None,
    budget: Size | None = _KEEP,
    headroom: Size = _KEEP,
    policy: Named = _KEEP,
    allocator: str = _KEEP,
    page_size: Size = _KEEP,
    host_budget: Size | None = _KEEP,
) -> Pager:
    """Return the pager of a device, made now if it has none. Keywords that are left out keep their value.

    Args:
        device: "cuda", "cuda:1" or "cpu". `None` is the current GPU, or "cpu" where there is none.
        budget: The most that this process holds on the device, torch's own memory included on a GPU.
            At first `None`: whatever is free.
        headroom: What to leave free for other programs. At first "256MiB".
        policy: A `Policy`, its class, its name, "module:Class" or "file.py". At first "auto".
        allocator: "native" (at first), "pluggable" or "off". One for the whole process.
        page_size: For new VBARs and buffers. At first "32MiB".
        host_budget: The most RAM that weights take as a cache of their files, and the most to page-lock.
            At first `None`: three quarters of what is available.
    """
    values = (device, budget, headroom, policy, allocator, page_size, host_budget)
    return open_pager({name: value for name, value in zip(_KEYWORDS, values, strict=True) if value is not _KEEP})


def in_use(device: object) -> Pager:
    """`init(device)`, except that `None` is the only open pager, if there is just one."""
    pagers = [pager for pager in list(_pagers.values()) if not pager._closed]
    return pagers[0] if device is None and len(pagers) == 1 else open_pager({"device": device})


def has_pager(device: object) -> bool:
    return _live_pager(_name(_gpu_index(device))) is not None


def _live_pager(name: str) -> Pager | None:
    pager = _pagers.get(name)
    return pager if pager and not pager._closed else None


def _name(index: int | None) -> str:
    return "cpu" if index is None else f"cuda:{index}"


def open_pager(keywords: dict[str, Any]) -> Pager:
    with setting_up, on_trial(keywords) as pager:
        return pager


@contextmanager
def on_trial(keywords: dict[str, Any], weight_bytes: int = 0) -> Iterator[Pager]:
    """`init`, for a weight of `weight_bytes`. Everything is checked before anything changes.

    After an exception the pager has its earlier settings again, or the defaults if it is new. The caller
    holds `setting_up`.
    """
    for name in keywords:
        if name not in _KEYWORDS:
            raise TypeError(f"unknown keyword {name!r}. The keywords are {', '.join(_KEYWORDS)}.")
    given = dict(keywords)
    device, kind = given.pop("device", None), given.pop("allocator", None)
    with ExitStack() as undo:
        if str(device) != "cpu":
            attachment.before_torch(kind)
        index = _gpu_index(device)
        attachment.check(kind, on_gpu=index is not None)
        name = _name(index)
        pager = _live_pager(name)
        before = pager._settings if pager else Settings.from_environment()
        settings = before.updated(**given)
        pager = pager or _new_pager(index, settings)
        validate(pager, settings, weight_bytes)
        if index is not None and (kind or not pager._ledger.tenant):
            attachment.attach(kind, index, pager)
        undo.callback(pager._take_back, settings, before)
        pager._configure(settings)
        if pager._streamer and "host_budget" in given:
            pager._streamer.settle()
        _pagers[name] = pager
        yield pager
        undo.pop_all()


def _new_pager(index: int | None, settings: Settings) -> Pager:
    backend = HostBackend() if index is None else gpu_backend(index)
    try:
        reason = obstacle(backend) if settings.virtual_memory else "AIMDO_VIRTUAL_MEMORY is off"
    except NoRoom as error:
        raise error.for_user() from None
    pager = Pager(backend, settings)
    if reason:
        pager._do_without_virtual_memory(reason)
    return pager


def _gpu_index(device: object) -> int | None:
    """The index of the GPU that `device` names, or `None` for the host. This does not start CUDA."""
    text = f"cuda:{device}" if type(device) is int else str(device).strip().lower()
    if text in ("cpu", "cpu:0"):
        return None
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", text)
    if device is not None and not match:
        raise ValueError(f"unknown device {device!r}. Give 'cuda', 'cuda:N' or 'cpu'.")

    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device is None and not count:
        return None
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    index = int(match[1]) if match and match[1] else current
    if index >= count:
        raise ValueError(f"there is no device {device!r}: torch sees {count} GPUs. Choose one, or pass 'cpu'.")
    return index
