"""Read and edit a weight's bytes on the host, wherever they lie. The streamer's lock guards all of this."""

import ctypes
from itertools import groupby

import torch

from aimdo.backends.mappings import Mapping
from aimdo.backends.platforms.base import bytes_at
from aimdo.backends.tensors import outside_inference_mode
from aimdo.device import Device
from aimdo.storage.copies import HostCopy, InMemory
from aimdo.storage.host_cache import HostCache
from aimdo.storage.lender import Loans
from aimdo.storage.reader import Piece, Threads
from aimdo.storage.spill import Spiller


class HostAccess:
    def __init__(self, device: Device, host_cache: HostCache, threads: Threads, spiller: Spiller) -> None:
        self._backend, self._counters = device.backend, device.counters
        self._threads, self._spiller = threads, spiller
        self.loans = Loans(device, host_cache, threads, self.own)

    def read(self, copy: HostCopy, start: int, nbytes: int) -> torch.UntypedStorage:
        """Return some bytes of a stored weight, in new memory."""
        assert copy.stored is not None
        with outside_inference_mode():
            storage = torch.empty(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
        self._threads.read(Piece(copy.loan or copy.stored, start, nbytes), storage.data_ptr())
        self._counters.read_bytes += copy.file_bytes(nbytes)
        return storage

    def read_rows(self, copy: HostCopy, numbers: torch.Tensor, size: int) -> torch.Tensor:
        """Return the rows with those rising numbers, as bytes in new memory. Each row of the weight has `size`."""
        if not copy.stored:
            return copy.host.view(-1, size).index_select(0, numbers)
        rows, at = torch.empty(len(numbers), size, dtype=torch.uint8, device="cpu"), 0
        is_cached = copy.is_cached and not copy.is_mapped_file
        source = InMemory(copy.address, copy) if is_cached else copy.loan or copy.stored
        for _, run in groupby(enumerate(numbers.tolist()), key=lambda pair: pair[1] - pair[0]):
            (_, first), *others = run
            nbytes = (1 + len(others)) * size
            source.read(first * size, bytes_at(rows.data_ptr() + at, nbytes))
            at += nbytes
        self._counters.read_bytes += copy.file_bytes(0 if is_cached else at)
        return rows

    def own(self, copy: HostCopy) -> None:
        """Give a stored weight memory of its own, in RAM or in a scratch file, and forget its files."""
        if copy.stored:
            host = self.loans.take_back(copy)
            if host is None:
                host = self._spiller.new_memory(copy)
                self._threads.read(Piece(copy.loan or copy.stored, 0, copy.nbytes), host.data_ptr())
                self._counters.read_bytes += copy.file_bytes(copy.nbytes)
            self._spiller.move(copy, host)

    def prepare_edit(self, copy: HostCopy) -> None:
        """See that a weight's bytes can be written without taking RAM beyond the limit."""
        if copy.loan and copy.loan.borrower() is not None:  # the loan takes the edit, so that the borrower sees it
            self.loans.prepare_edit(copy.loan, copy.nbytes)
        elif copy.stored:
            self.own(copy)
        elif copy.spilled:
            self._spiller.prepare_edit(copy)
            self._spiller.forget_reads(copy)

    def download(self, copy: HostCopy, start: int, nbytes: int, address: int) -> None:
        """Copy bytes from `address` into the host copy, after the work on the current stream."""
        self._spiller.forget_reads(copy)
        backend, target = self._backend, (copy.spilled or copy).address + start
        staging = Mapping(nbytes) if nbytes and self._spiller.must_stage(copy) else None
        backend.download(staging.address if staging else target, address, nbytes, backend.current_stream())
        if staging:
            ctypes.memmove(target, staging.address, nbytes)
        if copy.spilled:
            self._spiller.note_edit(copy)
