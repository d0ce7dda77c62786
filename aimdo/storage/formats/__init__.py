"""One module for each file format, with the two functions `recognizes` and `read_header`."""

from aimdo.storage.files import File
from aimdo.storage.formats import gguf, pytorch, safetensors
from aimdo.storage.formats.base import Header

FORMATS = {"safetensors": safetensors, **dict.fromkeys(["bin", "pt", "pth", "ckpt"], pytorch), "gguf": gguf}
"""The formats by file extension. A folder is searched for them in this order."""


def read_header(file: File) -> Header:
    """Read a file's header. Its first 32 bytes decide the format, whatever its name."""
    start = bytearray(min(file.size, 32))
    file.read("header", 0, memoryview(start))
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{file.name} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    reader = next((reader for reader in FORMATS.values() if reader.recognizes(start)), None)
    extension = file.name.rstrip("'\"").rpartition(".")[2].lower()
    if reader is None and FORMATS.get(extension, safetensors) is not safetensors:
        raise ValueError(
            f"{file.name} is truncated or not a .{extension} checkpoint: it begins with {bytes(start[:16])!r}."
        )
    header: Header = (reader or safetensors).read_header(file, start)  # an unknown file gets safetensors' error
    return header
