"""Where the records of a zip archive that `torch.save` wrote are. It may have been zipped again since."""

import io
import re
import struct
import zipfile
import zlib
from typing import Any, NamedTuple

from aimdo.storage.files import File
from aimdo.storage.formats.base import MAX_HEADER_BYTES

SIGNATURE = b"PK\x03\x04"
SAVE_AGAIN = "torch.save(torch.load(path, map_location='cpu', weights_only=True), new_path)"

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of the name and of the extra field
_STORAGE = re.compile(r"data/[^/.]+")


class Record(NamedTuple):
    offset: int
    nbytes: int
    name: str


class _Reader(io.RawIOBase):
    """Lets `zipfile` read a `File`, which then notices if those bytes change."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._file.size - self._position)
        return super().read(left if size < 0 else min(size, left, MAX_HEADER_BYTES)) or b""

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)
        self._file.read("header", self._position, target)
        self._position += len(target)
        return len(target)


def storage_records(file: File) -> list[Record]:
    """Return the records that hold tensors' bytes, in order. Raise if a mapping would not give their values."""
    try:
        with zipfile.ZipFile(_Reader(file)) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
            storages = {name: each for name, each in entries.items() if _STORAGE.fullmatch(name)}
            if not (refusal := _refusal(archive, entries, storages)):
                return sorted(_record(file, name, entry) for name, entry in storages.items() if entry.file_size)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, struct.error) as error:
        cause = "the end of its archive is missing" if "not a zip file" in str(error) else error
        raise ValueError(f"{file.name} is truncated or damaged: {cause}. Download it again.") from None
    raise ValueError(f"{file.name} {refusal}.")


def _refusal(
    archive: zipfile.ZipFile, entries: dict[str, zipfile.ZipInfo], storages: dict[str, zipfile.ZipInfo]
) -> str | None:
    if "data.pkl" not in entries:
        return "is a zip archive, but not one that torch.save wrote. Unpack it, and name the weights"
    if "constants.pkl" in entries:
        return "is a TorchScript program. Save the state_dict() of torch.jit.load(path), and use that"
    if any(entry.file_size and entry.compress_type != zipfile.ZIP_STORED for entry in storages.values()):
        return f"is compressed, so its weights cannot stay on disk. Save it again: {SAVE_AGAIN}"
    if "byteorder" in entries and _contents(archive, entries["byteorder"]) == b"big":
        return f"is big-endian, so its weights cannot stay on disk. Save it again: {SAVE_AGAIN}"
    _contents(archive, entries["data.pkl"])
    return None


def _contents(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    """Read a record and compare its checksum, which torch does not do. It can be told to write none."""
    if entry.file_size > MAX_HEADER_BYTES:
        raise ValueError(f"{entry.filename!r} has {entry.file_size} bytes, and the limit is {MAX_HEADER_BYTES}")
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{entry.filename!r} is compressed in a way that torch cannot read")
    if not entry.CRC:
        del entry.CRC
    with archive.open(entry) as record:
        return record.read(entry.file_size + 1)


def _record(file: File, name: str, entry: zipfile.ZipInfo) -> Record:
    reader = _Reader(file)
    reader.seek(entry.header_offset)
    signature, *lengths = _LOCAL_HEADER.unpack(reader.read(_LOCAL_HEADER.size))
    offset = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
    if signature != SIGNATURE or not reader.read(lengths[0]).endswith(name.encode()):
        raise ValueError(f"the record {name!r} is not where the archive lists it")
    if offset + entry.file_size > file.size:
        raise ValueError(f"it has {file.size} bytes, and the record {name!r} ends at {offset + entry.file_size}")
    return Record(offset, entry.file_size, name)
