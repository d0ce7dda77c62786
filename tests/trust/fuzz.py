"""Feed damaged input to the package's parsers, with a cap on memory and on the time for each input.

    python -m tests.trust.fuzz EXAMPLES [SEED]

It prints, as JSON, how each parser's inputs ended. Any other ending than a documented error stops it.
"""

import functools
import gc
import gzip
import io
import json
import random
import resource
import signal
import struct
import sys
import tempfile
import warnings
import zipfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import gguf  # noqa: F401  (before memory is capped)
import psutil
import torch

from aimdo.backends.platforms.binaries import elf_slots, pe_slots
from aimdo.errors import DriverError
from aimdo.lab.trace import Trace
from aimdo.storage import files
from aimdo.storage.checkpoint import Checkpoint, KeyNotInShards
from aimdo.storage.formats.base import Unreadable
from aimdo.util.sizes import MiB, parse_size

MEMORY = 256 * MiB  # on top of what the imports take
SECONDS = 5  # of the processor's, for one input

NUMBERS = [
    0,
    1,
    2,
    -1,
    7,
    8,
    64,
    4096,
    *(2**bits - less for bits in (15, 16, 31, 32, 48, 63, 64) for less in (0, 1)),
]
TEXTS = ["", " ", "\0", "\ud800", "İ", "x" * 5000, ".", "..", "a/b", "F32", "BF16", "use", "end", "weight", "ring"]
VALUES = [*NUMBERS, *TEXTS, None, True, 0.5, 1e308, float("nan"), float("inf"), 10**400, [], {}, [[]], [0] * 65]
SNIPPETS = [
    b"[" * 20_000,
    b'{"a":' * 5000,
    b"9" * 5000,
    b"1e999",
    b"\xff\xfe",
    b"\xef\xbb\xbf",
    b"\n",
    b'"',
    b"\\u",
]


def damaged(chance, data, snippets=SNIPPETS):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, width = chance.randrange(len(data) + 1), chance.choice([1, 2, 4, 8])
        match chance.randrange(8):
            case 0:
                del data[at:]
            case 1:
                data[at:at] = chance.choice(snippets)
            case 2:
                del data[at : at + width]
            case 3 | 4:
                data[at : at + width] = chance.randbytes(width)
            case _:
                at -= at % width
                data[at : at + width] = (chance.choice(NUMBERS) % 256**width).to_bytes(width, "little")
    return bytes(data)


def altered(chance, value):
    """JSON with one part replaced, dropped or repeated."""
    if not (value and isinstance(value, dict | list)) or chance.random() < 0.05:
        return chance.choice(VALUES)
    value = value.copy()
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key = chance.choice(keys)
    match chance.randrange(8):
        case 0:
            del value[key]
        case 1:
            value[chance.choice(keys)] = value[key]
        case 2 if isinstance(value, dict):
            value[chance.choice(TEXTS)] = value[key]
        case _:
            value[key] = altered(chance, value[key])
    return value


def spoiled(chance, value, encode):
    if chance.random() < 0.3:
        return damaged(chance, encode(value))
    for _ in range(chance.choice([1, 1, 2, 4])):
        value = altered(chance, value)
    return encode(value)


def as_json(value):
    return json.dumps(value).encode()


def as_safetensors(header):
    return struct.pack("<Q", len(as_json(header))) + as_json(header) + bytes(64)


HEADER = {
    "__metadata__": {"format": "pt"},
    "a": {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, 32]},
    "b": {"dtype": "BF16", "shape": [16], "data_offsets": [32, 64]},
    "empty": {"dtype": "U8", "shape": [0, 3], "data_offsets": [64, 64]},
}
INDEX = {"metadata": {"total_size": 64}, "weight_map": {"a": "shard", "b": "shard"}}
TRACE = [
    {"type": "aimdo trace", "version": 1, "note": "all types"},
    {"type": "hardware", "name": "card", "link": 1e9, "page_size": 4096, "overlaps": True},
    {"type": "model", "id": 0, "name": "net", "size": 8192, "page_size": 4096},
    {"type": "weight", "id": 0, "model": 0, "name": "w", "nbytes": 4096, "slice_bytes": 1024, "reuse": 2.5},
    {"type": "begin", "model": 0, "thread": 1},
    {"type": "use", "weight": 0, "offset": 1024, "nbytes": 1024, "host_us": 4},
    {"type": "look", "weight": 0, "offset": 8},
    {"type": "memory", "nbytes": 512},
    {"type": "end", "model": 0, "waits": True},
    {"type": "decision", "kind": "upload", "at_us": 1, "model": 0, "weight": 0},
    {"type": "finish"},
]


def laid_out(*parts):
    data = bytearray()
    for offset, layout, *values in parts:
        data = data.ljust(offset, b"\0") + struct.pack(layout, *values)
    return bytes(data)


# The least that imports `malloc`, so that nearly any damage hits something that is read.
ELF = laid_out(
    (0, "<7s9xHHI8xQ12xHHH", b"\x7fELF\x02\x01\x01", 3, 62, 1, 64, 64, 56, 2),
    (64, "<I4xQQ8xQ", 1, 0, 0, 360),  # the whole file is loaded
    (120, "<I4xQQ8xQ", 2, 176, 176, 96),
    (176, "<12Q", 5, 320, 6, 272, 23, 328, 2, 24, 20, 7, 0, 0),  # names, symbols, relocations, their size and kind
    (296, "<I", 1),
    (320, "8s", b"\0malloc"),
    (328, "<QIIq8x", 352, 7, 1, 0),
)
PE = laid_out(
    (0, "<2s58xI", b"MZ", 64),
    (64, "<4sHH12xH2xH30xII16xII44xI", b"PE\0\0", 0x8664, 1, 240, 0x20B, 512, 512, 1024, 512, 16),
    (208, "<II", 512, 40),  # where the imports are, and the delayed ones
    (304, "<II", 552, 64),
    (328, "<8xIIII", 512, 512, 512, 512),
    (512, "<I8xII", 616, 644, 616),
    (552, "<II4xII", 1, 644, 616, 616),
    (616, "<QQ", 632, 0),
    (634, "10s380s", b"malloc", b"crt.dll"),
)
GGUF = laid_out(
    (0, "<4sIQQ", b"GGUF", 3, 1, 1),
    (24, "<Q1sIIQ70x", 1, b"a", 9, 0, 70),  # an array of 70 bytes
    (119, "<Q1sIQQIQ", 1, b"w", 2, 32, 4, 8, 0),  # four rows of Q8_0
    (192, "136x"),
)


def read_checkpoint(path):
    for stored in Checkpoint(path).tensors.values():
        if not isinstance(stored, Unreadable):
            stored.read(0, memoryview(bytearray(min(stored.nbytes, 4096))))


def header(chance, path):
    path.write_bytes(spoiled(chance, HEADER, as_safetensors))
    read_checkpoint(path)


@functools.cache
def saved_by_torch():
    data, values = io.BytesIO(), torch.arange(12.0).view(3, 4)
    torch.save({"model": {"a": values, "b": values.T[1:], "c": values.half()}, "step": 1}, data)
    return data


def torch_file(chance, path):
    data = saved_by_torch()
    if chance.random() < 0.5:
        path.write_bytes(damaged(chance, data.getvalue()))
    else:  # with a checksum that fits the damaged pickle
        with zipfile.ZipFile(data) as old, zipfile.ZipFile(path, "w") as new:
            for name in old.namelist():
                record = old.read(name)  # no long snippets: torch takes quadratic time to report a long name
                new.writestr(name, damaged(chance, record, SNIPPETS[3:]) if name.endswith(".pkl") else record)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        read_checkpoint(path)


def gguf_file(chance, path):
    path.write_bytes(damaged(chance, GGUF, SNIPPETS[3:]))
    read_checkpoint(path)


def index(chance, path):
    path.with_name("shard").write_bytes(as_safetensors(HEADER))
    path.with_suffix(".json").write_bytes(spoiled(chance, INDEX, as_json))
    read_checkpoint(path.with_suffix(".json"))


def trace(chance, path):
    def as_lines(records):
        return b"\n".join(map(as_json, records if isinstance(records, list) else [records]))

    data = spoiled(chance, TRACE, as_lines)
    path.write_bytes(damaged(chance, gzip.compress(data, mtime=0)) if chance.random() < 0.2 else data)
    loaded = Trace.load(path)
    try:
        loaded.save(path)
        assert Trace.load(path) == loaded
    except ValueError as error:
        raise AssertionError("a trace that was read cannot be saved and read again") from error


def size(chance, path):
    text = damaged(
        chance, chance.choice([b"1.5 GiB", b"6g", b"512", b".5kb"]), [b"9" * 19, b"9" * 5000, b"-", b"."]
    )
    given = chance.choice([text.decode("latin-1"), text.decode(errors="ignore"), chance.choice(VALUES)])
    try:
        nbytes = parse_size(given)
    except TypeError:
        assert type(given) not in (str, int, float)
    else:
        assert type(nbytes) is int and 0 < nbytes <= 1 << 62


def elf_file(chance, path):
    path.write_bytes(damaged(chance, ELF))
    elf_slots(str(path), "malloc")


def pe_file(chance, path):
    path.write_bytes(damaged(chance, PE))
    pe_slots(str(path), "malloc")


# Each with the errors that it may raise, and a word of their messages. A subclass would be one that has escaped.
PARSERS = {
    header: ({ValueError}, "input"),
    torch_file: ({ValueError}, "input"),
    gguf_file: ({ValueError}, "input"),
    index: ({ValueError, KeyNotInShards, FileNotFoundError}, ""),
    trace: ({ValueError}, ", line "),
    size: ({ValueError}, "size"),
    elf_file: ({DriverError}, "input"),
    pe_file: ({DriverError}, "input"),
}


@contextmanager
def named(example):
    signal.setitimer(signal.ITIMER_PROF, SECONDS)  # the signal ends the process, even inside C code
    try:
        yield
    except BaseException:
        print("the example was", example, file=sys.stderr)
        raise


def main(examples, seed="0"):
    limit = psutil.Process().memory_info().vms + MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    gc.freeze()
    files._TICK = 0  # no input changes while it is open, so opening one need not wait for the clock
    endings = {parser.__name__: Counter() for parser in PARSERS}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input")
        for data, read in (ELF, elf_slots), (PE, pe_slots):
            path.write_bytes(data)
            assert read(str(path), "malloc")
        for parser, (errors, word) in PARSERS.items():
            for number in range(int(examples)):
                example = f"{parser.__name__} {seed} {number}"
                with named(example):
                    try:
                        parser(random.Random(example), path)
                        endings[parser.__name__]["read"] += 1
                    except Exception as error:
                        if type(error) not in errors or word not in str(error):
                            raise
                        endings[parser.__name__]["refused"] += 1
    print(json.dumps(endings))


if __name__ == "__main__":
    main(*sys.argv[1:])
