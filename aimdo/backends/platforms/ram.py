"""How much RAM this process can have. In a container that is far less than the machine reports."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from aimdo.backends import platforms
from aimdo.backends.platforms.base import Memory
from aimdo.backends.platforms.interrupts import raise_if_from_handler


class _Names(NamedTuple):
    """The file names that one version of Linux's control groups uses."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # lines of memory.stat: the page cache counts as usage, but can be freed


_V1 = _Names(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = _Names(("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))


def machine_memory() -> Memory:
    ram = psutil.virtual_memory()
    return Memory(ram.available, ram.total)


class SystemMemory:
    """Reads the machine's RAM, capped by Windows's limit on committed memory or by Linux's control groups."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._total = machine_memory().total
        self._groups = [group for group in _groups(root) if _limit(*group) is not None]

    def read(self) -> Memory:
        free, total = min(machine_memory().free, platforms.current().committable()), self._total
        for folder, names in self._groups:
            limit = _limit(folder, names)
            if limit is not None and limit < self._total:
                free, total = min(free, max(0, limit - _held(folder, names))), min(total, limit)
        return Memory(free, total)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError as error:
        raise_if_from_handler(error)
        return []


def _number(path: Path) -> int | None:
    """Read a number. Return `None` for "max", and for a file that does not exist."""
    with contextlib.suppress(ValueError):
        return int("".join(_lines(path)))
    return None


def _limit(folder: Path, names: _Names) -> int | None:
    return min((limit for name in names.limits if (limit := _number(folder / name)) is not None), default=None)


def _held(folder: Path, names: _Names) -> int:
    stat = (line.partition(" ") for line in _lines(folder / "memory.stat"))
    cache = sum(int(value) for name, _, value in stat if name in names.reclaimable and value.isdigit())
    return max(0, (_number(folder / names.usage) or 0) - cache)


def _groups(root: Path) -> Iterator[tuple[Path, _Names]]:
    """Yield this process's groups and their ancestors. A container may see its own group as the root."""
    paths = {_V1: "/", _V2: "/"}
    for line in _lines(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path and (not controllers or "memory" in controllers.split(",")):
            paths[_V1 if controllers else _V2] = path
    top = root / "sys/fs/cgroup"
    for names, mount in (_V2, top), (_V2, top / "unified"), (_V1, top / "memory"):
        group = PurePosixPath(paths[names].lstrip("/"))
        for level in group, *group.parents:
            yield mount / level, names
