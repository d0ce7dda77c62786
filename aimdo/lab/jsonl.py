"""Read and write trace files: a header, one record on each line, and a last line that marks the end."""

import gzip
import io
import json
import reprlib
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_type_hints

from aimdo import hints
from aimdo.core.page_table import ALIGNMENT
from aimdo.lab.exports import replacing
from aimdo.lab.history import TraceData
from aimdo.lab.records import COMMANDS, DECISIONS, STEPS, USES, Decision, Event, Hardware, Model, Weight
from aimdo.streaming.slices import MOST_SLICES
from aimdo.util.sizes import round_up

VERSION = 2
LONGEST_LINE = 1 << 16
LARGEST_NUMBER = 1 << 48

_GZIP_MAGIC = b"\x1f\x8b"
_TYPES = {kind: get_type_hints(kind) for kind in (Hardware, Model, Weight, Event, Decision)}
_SUBJECTS = (
    dict.fromkeys([*USES, "edit"], "weight")
    | dict.fromkeys(STEPS + COMMANDS, "model")
    | {"memory": "", "hint": ""}
)
_WORDS = {int: "a whole number from 0 to 2**48", float: "a number from 0 to 2**48", str: "text", bool: "a boolean"}


def write(path: Path, trace: TraceData) -> None:
    with replacing(path) as file:
        data = gzip.GzipFile("", "wb", 6, file, 0) if path.suffix.lower() == ".gz" else file
        with io.TextIOWrapper(data, "ascii", newline="\n") as text:
            for record in _records(trace):
                line = json.dumps(record, separators=(",", ":"), allow_nan=False)
                if len(line) >= LONGEST_LINE:
                    raise ValueError(f"a {record['type']} of this trace is over {LONGEST_LINE} characters long.")
                text.write(line + "\n")


def _records(trace: TraceData) -> Iterator[dict[str, Any]]:
    yield {"type": "aimdo trace", "version": VERSION, "note": trace.note}
    yield {"type": "hardware", **trace.hardware._asdict()}
    for number, model in enumerate(trace.models):
        yield {"type": "model", "id": number, **_without_defaults(model)}
    for number, weight in enumerate(trace.weights):
        yield {"type": "weight", "id": number, **_without_defaults(weight)}
    for event in trace.events:
        fields, subject = _without_defaults(event._replace(subject=0)), _SUBJECTS[event.kind]
        if event.kind in USES:  # here the default is the whole weight
            fields["nbytes"] = event.nbytes
            if event.nbytes == trace.weights[event.subject].nbytes:
                del fields["nbytes"]
        if event.kind == "hint":
            fields["hint"] = json.loads(event.hint)
        yield {"type": fields.pop("kind"), **({subject: event.subject} if subject else {}), **fields}
    for decision in trace.decisions:
        yield {"type": "decision", **_without_defaults(decision)}
    yield {"type": "finish"}


def _without_defaults(record: Any) -> dict[str, Any]:
    defaults = record._field_defaults
    return {name: value for name, value in record._asdict().items() if value != defaults.get(name)}


def read(path: Path, trace: TraceData) -> None:
    reader, number = _Reader(trace), 1
    try:
        with path.open("rb") as file:
            data = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
            # Bad bytes are let through, so that the error can name their line and not the start of their block.
            with io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), "surrogateescape") as text:
                while line := text.readline(LONGEST_LINE + 1):
                    reader.add(line)
                    number += 1
        if not reader.is_finished:
            number = max(number - 1, 1)
            raise ValueError(
                'the trace is cut off here. To use what there is, add the line {"type": "finish"}'
                if reader.has_begun
                else "the file is empty"
            )
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{str(path)!r}, line {number}: the file is cut off or damaged ({error}).") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{str(path)!r}, line {number}: {str(error).removesuffix('.')}.") from None


class _Reader:
    def __init__(self, trace: TraceData) -> None:
        self._trace = trace
        self._numbers: dict[str, dict[int, int]] = {"model": {}, "weight": {}}  # from the file's ids to indices
        self._ends: dict[int, int] = {}  # where each model's weights end so far
        self.has_begun = self.is_finished = self._has_hardware = False

    def add(self, line: str) -> None:
        if len(line) > LONGEST_LINE:
            raise ValueError(f"a line of a trace has at most {LONGEST_LINE} characters")
        if line.isspace():
            return
        try:
            line.encode()  # which raises if the line had bad bytes
            record = json.loads(line)
        except UnicodeError:
            raise ValueError("this is not UTF-8 text") from None
        except json.JSONDecodeError as error:
            raise ValueError(f"this is cut off, or not JSON ({error.msg}, at column {error.colno})") from None
        fields = {name.lower(): value for name, value in record.items()} if isinstance(record, dict) else {}
        kind = str(fields.pop("type", "")).strip().lower()
        if self.is_finished:
            raise ValueError('there is more after the line of type "finish"')
        if self.has_begun:
            self._add_record(kind, fields)
        else:
            self._begin(kind, fields)

    def _begin(self, kind: str, fields: dict[str, Any]) -> None:
        if kind != "aimdo trace":
            raise ValueError('this is no trace: one begins with a line of type "aimdo trace"')
        version = _checked("version", fields.get("version"), int)
        if not 1 <= version <= VERSION:
            raise ValueError(
                f"the trace has version {version}, and this aimdo reads 1 to {VERSION}. Upgrade aimdo"
            )
        _refuse_unknown(name for name in fields if name not in ("version", "note"))
        self._trace.note, self.has_begun = _checked("note", fields.get("note", ""), str), True

    def _add_record(self, kind: str, fields: dict[str, Any]) -> None:
        trace = self._trace
        if kind in _SUBJECTS:
            trace.events.append(self._event(kind, fields))
        elif kind == "decision":
            self._renumber(fields, *(name for name in ("model", "weight") if name in fields))
            decision = _build(Decision, fields)
            if decision.kind.lower() not in DECISIONS:
                raise ValueError(f"unknown decision {reprlib.repr(decision.kind)}")
            if decision.model < 0 and decision.kind.lower() not in ("ring", "torch"):
                raise ValueError("'model' is missing")
            trace.decisions.append(decision._replace(kind=decision.kind.lower()))
        elif kind == "model":
            self._declare(kind, fields)
            trace.models.append(_build(Model, fields))
        elif kind == "weight":
            self._declare(kind, fields)
            self._renumber(fields, "model")
            self._add_weight(_build(Weight, fields, positive=("nbytes",)))
        elif kind == "hardware":
            if self._has_hardware:
                raise ValueError('there is a line of type "hardware" already. Put all its fields there')
            trace.hardware, self._has_hardware = _build(Hardware, fields, positive=("link", "page_size")), True
        elif kind == "finish":
            _refuse_unknown(fields)
            self.is_finished = True
        else:
            raise ValueError(f"unknown type {reprlib.repr(kind)}")

    def _add_weight(self, weight: Weight) -> None:
        model = self._trace.models[weight.model]
        self._ends[weight.model] = round_up(self._ends.get(weight.model, 0), ALIGNMENT) + weight.nbytes
        if 0 < model.size < self._ends[weight.model]:
            raise ValueError(f"this weight ends past the size of {model.name!r}")
        if weight.slice_bytes and not 1 < weight.nbytes / weight.slice_bytes <= MOST_SLICES:
            raise ValueError(f"a weight has from 2 to {MOST_SLICES} slices")
        if weight.compressed_bytes > weight.nbytes:
            raise ValueError("'compressed_bytes' is more than 'nbytes'")
        self._trace.weights.append(weight)

    def _event(self, kind: str, fields: dict[str, Any]) -> Event:
        _refuse_unknown(name for name in fields if name in ("kind", "subject"))
        if subject := _SUBJECTS[kind]:
            self._renumber(fields, subject)
            fields["subject"] = fields.pop(subject)
        if kind == "hint":
            if not isinstance(fields.get("hint"), dict):
                raise ValueError("'hint' must be an object")
            fields["hint"] = hints.encode(fields["hint"])
        event: Event = _build(Event, fields | {"kind": kind})
        if kind in USES:
            weight = self._trace.weights[event.subject]
            if "nbytes" not in fields:
                event = event._replace(nbytes=max(weight.nbytes - event.offset, 0))
            if event.offset + event.nbytes > weight.nbytes:
                raise ValueError(f"this use ends past the {weight.nbytes} bytes of {weight.name!r}")
        if event.gathered and not (kind in USES and 0 < event.nbytes == weight.slice_bytes):
            raise ValueError("only the use of one slice can be 'gathered'")
        if event.grouped and not event.gathered:
            raise ValueError("only a use that is 'gathered' can be 'grouped'")
        return event

    def _declare(self, kind: str, fields: dict[str, Any]) -> None:
        numbers, given = self._numbers[kind], _checked("id", fields.pop("id", None), int)
        if given in numbers:
            raise ValueError(f"there is a {kind} with the id {given} already")
        numbers[given] = len(numbers)

    def _renumber(self, fields: dict[str, Any], *kinds: str) -> None:
        for kind in kinds:
            given = _checked(kind, fields.get(kind), int)
            if given not in self._numbers[kind]:
                raise ValueError(f"no earlier line declares a {kind} with the id {given}")
            fields[kind] = self._numbers[kind][given]


def _refuse_unknown(names: Iterable[str]) -> None:
    for name in names:
        raise ValueError(f"unknown field {reprlib.repr(name)}")


def _build(kind: Any, fields: dict[str, Any], positive: tuple[str, ...] = ()) -> Any:
    types = _TYPES[kind]
    _refuse_unknown(name for name in fields if name not in types)
    for name, value in fields.items():
        fields[name] = _checked(name, value, types[name])
        if name in positive and value < 1:
            raise ValueError(f"{name!r} must be at least 1")
        if name == "page_size" and value % 4096:
            raise ValueError("'page_size' must be a multiple of 4096")
    try:
        return kind(**fields)
    except TypeError:
        raise ValueError(f"{next(name for name in types if name not in fields)!r} is missing") from None


def _checked(name: str, value: Any, kind: type) -> Any:
    if kind in (int, float):
        if type(value) in (int, float) and 0 <= value <= LARGEST_NUMBER and kind(value) == value:
            return kind(value)
    elif type(value) is kind:
        return value
    raise ValueError(
        f"{name!r} is missing" if value is None else f"{name!r} must be {_WORDS[kind]}, not {reprlib.repr(value)}"
    )
