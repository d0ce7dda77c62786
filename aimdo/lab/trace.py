"""A trace: what a program asked of its weights, which any policy can replay, and what the pager then did."""

from __future__ import annotations

import errno
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from aimdo.lab import exports, jsonl
from aimdo.lab.history import History
from aimdo.lab.records import USES, Event, Hardware
from aimdo.util.display import Table

_SHIPPED = Path(__file__).with_name("traces")
_ENDING = ".jsonl.gz"


def shipped() -> list[str]:
    return sorted(path.name.removesuffix(_ENDING) for path in _SHIPPED.glob("*" + _ENDING))


@dataclass(repr=False, kw_only=True)
class Trace(History):
    """Made by `aimdo.record`. `events` is the demand. A simulation ignores `decisions`."""

    events: list[Event] = field(default_factory=list)
    hardware: Hardware = field(default_factory=Hardware)
    note: str = ""
    _is_recording: bool = field(default=False, init=False, compare=False)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Trace:
        """Read a file, or one of the traces that come with aimdo: "diffusion", "llm", "moe" or "pipeline"."""
        file = Path(path).expanduser()
        if not file.is_file() and str(path).lower() in shipped():
            file = _SHIPPED / (str(path).lower() + _ENDING)
        if not file.exists():
            raise FileNotFoundError(f"there is no file {str(path)!r}. aimdo's own traces are {shipped()}.")
        if file.is_dir():  # Windows would say that permission is denied
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(file))
        trace = cls()
        jsonl.read(file, trace)
        return trace

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON Lines, compressed if the name ends in ".gz"."""
        jsonl.write(Path(path).expanduser(), finished(self))

    def export(self, path: str | os.PathLike[str], format: str = "perfetto") -> None:
        """Write for another tool: "perfetto" (and Chrome's tracing), or libCacheSim's "oracleGeneral"."""
        finished(self)
        if format.lower() == "perfetto":
            exports.perfetto(Path(path).expanduser(), self)
        elif format.lower() == "oraclegeneral":
            exports.oracle_general(Path(path).expanduser(), self)
        else:
            raise ValueError(f"unknown format {format!r}. Choose 'perfetto' or 'oracleGeneral'.")

    def _budget(self) -> int:
        return self.hardware.budget

    def _table(self) -> Table:
        kinds = Counter(event.kind for event in self.events)
        title = (
            f"A trace of {sum(kinds[kind] for kind in USES):,} uses in {kinds['begin']:,} steps, on "
            f"{self.hardware.name} with a link of {self.hardware.link / 1e9:.1f} GB/s"
        )
        return Table(title, self._by_model(), self.note)


def finished(trace: Trace | str | os.PathLike[str]) -> Trace:
    """The trace itself, or the one in that file."""
    if not isinstance(trace, Trace):
        return Trace.load(trace)
    if trace._is_recording:
        raise RuntimeError("this trace is still empty. Use it after the `with aimdo.record()` block has ended.")
    return trace
