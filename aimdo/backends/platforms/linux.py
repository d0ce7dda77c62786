"""Linux: the POSIX calls, with its own hints about memory, its list of mappings, and its ELF loader."""

# ruff: noqa: SLF001  (`CDLL._handle` is documented, despite its name)

import ctypes
import errno
import os
import re
from collections.abc import Callable
from contextlib import suppress

from aimdo.backends.platforms import binaries
from aimdo.backends.platforms.interrupts import raise_if_from_handler
from aimdo.backends.platforms.posix import PROT_READ, PROT_READ_EXECUTE, PROT_READ_WRITE, Posix
from aimdo.errors import DriverError

_MADV_HUGEPAGE, _MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 14, 22, 23
_MAP_NORESERVE = 0x4000
_MOST_MAPPINGS = 65_530
# The top byte of a page's entry says whether it is present (0x80), swapped out (0x40), or a file's (0x20).
_NOT_PRIVATE = bytes(flags for flags in range(256) if flags & 0x20 or not flags & 0xC0)
_TMPFS, _RAMFS, _BTRFS = 0x01021994, 0x858458F6, 0x9123683E
_FS_IOC_SETFLAGS, _FS_NOCOW_FL = 0x40086602, 0x00800000
_RTLD_NOLOAD, _RTLD_DI_LINKMAP = 4, 2
_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) (....)[^/\n]*(.*)$", re.MULTILINE)


class Linux(Posix):
    spare_folders = ("/var/tmp", "~/.cache", "~")
    _populate_advice = _MADV_POPULATE_READ
    _no_reserve = _MAP_NORESERVE  # without it, a private mapping that is larger than RAM is refused

    def allocate(self, nbytes: int) -> int:
        address = super().allocate(nbytes)
        self.prefer_large_pages(address, nbytes)
        return address

    def prefer_large_pages(self, address: int, nbytes: int) -> None:
        self._libc.madvise(address, nbytes, _MADV_HUGEPAGE)

    def warm(self, address: int, nbytes: int) -> None:
        self._libc.madvise(address, nbytes, _MADV_POPULATE_WRITE)

    def private_bytes(self, address: int, nbytes: int) -> int:
        first, stop = address // self.page_size, -(-(address + nbytes) // self.page_size)
        try:
            with open("/proc/self/pagemap", "rb", buffering=0) as pages:
                flags = os.pread(pages.fileno(), 8 * (stop - first), 8 * first)[7::8]  # type: ignore[attr-defined]
        except OSError as error:  # a sandbox may lack it
            raise_if_from_handler(error)
            return 0 if any(start <= address < stop for start, stop in self.file_backed_ranges()) else nbytes
        return len(flags.translate(None, _NOT_PRIVATE)) * self.page_size

    def can_replace(self, address: int, nbytes: int) -> bool:
        mappings, stop = _mappings(), address + nbytes
        for first, last, mode, path in mappings if len(mappings) < _MOST_MAPPINGS // 2 else ():
            if int(first, 16) <= address < int(last, 16) and mode == b"rw-p" and path:
                address = int(last, 16)
        return address >= stop

    def tells_cache_of(self, descriptor: int) -> bool:
        """To anyone who neither owns a file nor can write it, mincore says that every page is cached."""
        user = os.geteuid()  # type: ignore[attr-defined]
        return user in (0, os.fstat(descriptor).st_uid) or os.access(f"/proc/self/fd/{descriptor}", os.W_OK)

    def trim_heap(self) -> None:
        if trim := getattr(self._libc, "malloc_trim", None):  # only glibc has it, or needs it
            trim(ctypes.c_size_t(0))

    def drop_cached(self, descriptor: int, offset: int, nbytes: int) -> None:
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, nbytes, os.POSIX_FADV_DONTNEED)  # type: ignore[attr-defined]

    def is_in_ram(self, folder: str) -> bool:
        return _file_system(self._libc.statfs, os.fsencode(folder)) in (_TMPFS, _RAMFS)

    def claim_space(self, descriptor: int, nbytes: int) -> None:
        if _file_system(self._libc.fstatfs, descriptor) == _BTRFS:  # or each rewrite would need new space
            self._libc.ioctl(descriptor, _FS_IOC_SETFLAGS, ctypes.byref(ctypes.c_long(_FS_NOCOW_FL)))
        try:
            os.posix_fallocate(descriptor, 0, nbytes)  # type: ignore[attr-defined]
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise
            super().claim_space(descriptor, nbytes)

    def await_writes(self, descriptor: int) -> None:
        """A seek for data takes the lock that a write holds, on ext4, btrfs and tmpfs. XFS makes reads wait."""
        with suppress(OSError):  # there is no data past the end, so the position does not move
            os.lseek(descriptor, 1 << 62, os.SEEK_DATA)  # type: ignore[attr-defined]

    def read(self, descriptor: int, offset: int, target: memoryview) -> int:
        return int(os.preadv(descriptor, [target], offset))  # type: ignore[attr-defined]

    def mapped_paths(self) -> set[str]:
        return {os.fsdecode(path) for *_, path in _mappings() if path}

    def file_backed_ranges(self) -> list[tuple[int, int]]:
        return [(int(start, 16), int(stop, 16)) for start, stop, _, path in _mappings() if path]

    def import_slots(self, path: str, symbol: str) -> list[int]:
        offsets, start = binaries.elf_slots(path, symbol), _load_address(path)
        return [start + offset for offset in offsets]

    def data_of(self, path: str) -> list[tuple[int, int]]:
        ranges, start = binaries.elf_data(path), _load_address(path)
        return [(start + offset, nbytes) for offset, nbytes in ranges]

    def provider(self, path: str, symbol: str) -> ctypes.CDLL | None:
        """A library's own handle will do, because it also searches the libraries that it was linked to."""
        return _open_loaded(path)

    def load_code(self, code: bytes, unwind_info: bytes) -> int:
        address = self.allocate_small_pages(len(code))
        ctypes.memmove(address, code, len(code))
        self._protect(address, len(code), PROT_READ_EXECUTE)
        return address

    def write_pointer(self, address: int, value: int) -> None:
        before = self.protection(address)
        if before not in (b"rw-", b"r--"):
            raise DriverError(f"cannot write to {address:#x}: it is not in a page of data")
        self._protect(address, 8, PROT_READ_WRITE)
        try:
            ctypes.c_uint64.from_address(address).value = value
        finally:
            self._protect(address, 8, PROT_READ if before == b"r--" else PROT_READ_WRITE)

    def protection(self, address: int) -> bytes | None:
        """Return the permissions of the page at `address`, such as b"r--", or `None` if it is not mapped."""
        try:
            found = (mode[:3] for start, stop, mode, _ in _mappings() if int(start, 16) <= address < int(stop, 16))
        except OSError as error:
            raise DriverError(f"cannot read the protection of {address:#x}: {error}") from error
        return next(found, None)


def _file_system(statfs: Callable[..., int], file: bytes | int) -> int | None:
    """Return the number of a file system's type, which is the first field of `struct statfs`."""
    fields = (ctypes.c_ulong * 32)()
    return None if statfs(file, fields) else int(fields[0]) & 0xFFFFFFFF


def _mappings() -> list[tuple[bytes, bytes, bytes, bytes]]:
    """List each mapping's start, stop, permissions and path. psutil reads `smaps`, which walks every page."""
    with open("/proc/self/maps", "rb") as maps:
        return _MAPPING.findall(maps.read())


def _load_address(path: str) -> int:
    handle, link_map = ctypes.c_void_p(_open_loaded(path)._handle), ctypes.POINTER(ctypes.c_uint64)()
    if ctypes.CDLL("libdl.so.2").dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map)):
        raise DriverError(f"dlinfo failed for {path}")
    return int(link_map[0])  # its first field


def _open_loaded(path: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path, _RTLD_NOLOAD)
    except OSError as error:
        raise DriverError(f"{path} is not loaded") from error
