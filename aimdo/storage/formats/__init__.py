"""One module for each file format, with the two functions `recognizes` and `read_header`."""

from aimdo.storage.files import File
from aimdo.storage.formats import safetensors
from aimdo.storage.formats.base import Header

FORMATS = {"safetensors": safetensors}
"""The formats by file extension. A folder is searched for them in this order."""

PICKLE = "a pickle checkpoint. aimdo never unpickles: convert it to safetensors"
_UNREADABLE = {
    (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): PICKLE,
    (b"version https://git-lfs",): "a Git LFS pointer, not the weights. Run `git lfs pull`",
    (b"GGUF",): "a GGUF file. Only safetensors files can be read",
}


def read_header(file: File) -> Header:
    """Read a file's header. Its first 32 bytes decide the format, whatever its name."""
    start = bytearray(min(file.size, 32))
    file.read("header", 0, memoryview(start))
    reader = next((reader for reader in FORMATS.values() if reader.recognizes(start)), None)
    for signatures, what in _UNREADABLE.items():
        if reader is None and start.startswith(signatures):
            raise ValueError(f"{file.name} is {what}.")
    header: Header = (reader or safetensors).read_header(file, start)  # an unknown file gets safetensors' error
    return header
