"""The table of open devices, and `init`, which fills it."""

from __future__ import annotations

import importlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from aimdo import allocator as attachment
from aimdo.backends.choice import gpu_backend, obstacle
from aimdo.backends.host import HostBackend
from aimdo.backends.platforms.base import at_fork
from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.core.lock import setting_up
from aimdo.device import Device
from aimdo.errors import NoRoom
from aimdo.pager import Pager
from aimdo.policy.naming import Named
from aimdo.settings import Settings
from aimdo.streaming.model import Models
from aimdo.streaming.source import Source
from aimdo.util.sizes import Size

if TYPE_CHECKING:
    import torch

_KEYWORDS = ("device", "budget", "headroom", "policy", "allocator", "page_size", "host_budget", "compress")
_KEEP: Any = ...


class OpenDevice:
    """A device, with the user's handle of it and its offloaded models."""

    def __init__(self, device: Device) -> None:
        self.device, self.pager = device, Pager(device)
        self._models: Models | None = None

    def models(self, make_source: Callable[[Device], Source]) -> Models:
        """Return the device's models. Their streamer and its source are made for the first."""
        with self.device.lock.changing():
            self._models = self._models or Models(self.device, make_source(self.device))
            return self._models

    def apply_host_budget(self) -> None:
        if self._models:
            with self.device.lock.operations:
                self._models.streamer.source.apply_host_budget()

    def end_other_threads_calls(self) -> None:
        if self._models:
            self._models.end_other_threads_calls()


_devices: dict[str, OpenDevice] = {}


def init(
    device: str | int | torch.device | None = None,
    budget: Size | None = _KEEP,
    headroom: Size = _KEEP,
    policy: Named = _KEEP,
    allocator: str = _KEEP,
    page_size: Size = _KEEP,
    host_budget: Size | None = _KEEP,
    compress: bool | None = _KEEP,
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
        host_budget: The most RAM that weights take. The rest are read from their files, or from scratch files.
            At first `None`: three quarters of what is available.
        compress: At first `None`: the policy may compress weights, without loss, where that is quicker. `False`
            forbids it. With `True` it is told that compression costs nothing.
    """
    values = (device, budget, headroom, policy, allocator, page_size, host_budget, compress)
    return _open({name: value for name, value in zip(_KEYWORDS, values, strict=True) if value is not _KEEP}).pager


def in_use(device: object) -> OpenDevice:
    """Open a device as `init` does, except that `None` is the only open one, if there is just one."""
    live = [each for each in list(_devices.values()) if not each.device.closed]
    return live[0] if device is None and len(live) == 1 else _open({"device": device})


def is_open(device: object) -> bool:
    return _live(_name(_gpu_index(device))) is not None


def _live(name: str) -> OpenDevice | None:
    opened = _devices.get(name)
    return opened if opened and not opened.device.closed else None


def _name(index: int | None) -> str:
    return "cpu" if index is None else f"cuda:{index}"


def _open(keywords: dict[str, Any]) -> OpenDevice:
    with setting_up, on_trial(keywords) as opened:
        return opened


@contextmanager
def on_trial(keywords: dict[str, Any], weight_sizes: Iterable[int] = ()) -> Iterator[OpenDevice]:
    """Do what `init` does, for weights of these sizes. All is checked before anything changes.

    After an exception the pager has its earlier settings again, or the defaults if it is new. The caller
    holds `setting_up`. The sizes take time to find, so they are read only if there is a budget to check.
    """
    for name in keywords:
        if name not in _KEYWORDS:
            raise TypeError(f"unknown keyword {name!r}. The keywords are {', '.join(_KEYWORDS)}.")
    given = dict(keywords)
    wanted, kind = given.pop("device", None), given.pop("allocator", None)
    with ExitStack() as undo:
        if str(wanted) != "cpu":
            attachment.before_torch(kind)
        index = _gpu_index(wanted)
        attachment.check(kind, on_gpu=index is not None)
        name = _name(index)
        opened = _live(name)
        before = opened.device.settings if opened else Settings.from_environment()
        settings = before.updated(**given)
        largest = 0 if settings.budget is None else max(weight_sizes, default=0)
        opened = opened or OpenDevice(_new_device(index, settings))
        device = opened.device
        device.validate(settings, largest)
        if index is not None and (kind or not device.budget.tenant):
            attachment.attach(kind, index, device)
        undo.callback(device.roll_back, settings, before)
        device.configure(settings)
        if "host_budget" in given:
            opened.apply_host_budget()
        _devices[name] = opened
        yield opened
        undo.pop_all()


def _new_device(index: int | None, settings: Settings) -> Device:
    backend = HostBackend() if index is None else gpu_backend(index)
    try:
        reason = obstacle(backend) if settings.virtual_memory else "AIMDO_VIRTUAL_MEMORY is off"
    except NoRoom as error:
        raise error.for_user() from None
    device = Device(backend, settings)
    if reason:
        device.do_without_virtual_memory(reason)
    return device


def _gpu_index(device: object) -> int | None:
    """Return the index of the GPU that `device` names, or `None` for the host. This does not start CUDA."""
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


# A forked child, such as a DataLoader's worker, has only the thread that forked. A lock that another thread held
# would stay held, over state that is half changed. So a fork waits for the operations under way.

_held_for_fork: dict[int, ExitStack] = {}  # by the thread that forks


def _before_fork() -> None:
    locks = _held_for_fork[threading.get_ident()] = ExitStack()
    locks.enter_context(Uninterrupted())  # after an exception here, Python would fork all the same
    locks.enter_context(setting_up)
    for opened in _devices.values():
        locks.enter_context(opened.device.lock.operations)
    for opened in _devices.values():
        locks.enter_context(opened.device.mutex)


def _after_fork() -> None:
    _held_for_fork.pop(threading.get_ident()).close()


def _in_forked_child() -> None:
    _after_fork()
    if host := _devices.get("cpu"):  # torch refuses to use a GPU in a forked child
        host.end_other_threads_calls()


# An operation needs the locks that these take at a fork. Hooks that are registered later run first.
for _module in "logging", "concurrent.futures.thread", "aimdo.storage.scratch":
    importlib.import_module(_module)
at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_forked_child)
