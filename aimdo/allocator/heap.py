"""The allocator that serves torch under allocator="pluggable".

A free only leaves its address in a ring. When they are needed, the freed blocks move to bins, one for each
stream and size. An allocation takes a block from its own bin if it can: that is the fast path. Otherwise the
block is cut from an arena, where pages are mapped on demand and any idle page can be given back.

A block is reused only on the stream that it was made for, so queued work needs no wait. If `record_stream`
has named other streams, the block waits for them first. Blocks of a CUDA graph stay in arenas of its own.

The heap outlives any pager, as tensors do. Its lock is taken after the pager's, never before.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from aimdo.allocator.arena import Arena
from aimdo.allocator.trampoline import Recorder
from aimdo.backends.base import Backend
from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.core.budget import TorchUsage
from aimdo.device import Device
from aimdo.errors import DriverError, NoRoom
from aimdo.util.sizes import MiB, format_size

Pool = tuple[int, int]

_SMALL = MiB  # blocks up to this size have arenas of their own, so that they do not split large holes
_SMALL_PAGE, _LARGE_PAGE = 2 * MiB, 16 * MiB
_SMALL_SLACK = 16 * MiB  # this much may idle in small bins, because emptying them slows the next allocations

# By a size's bit length, the mask that rounds it up: to 512 bytes at least, a sixteenth of it, 1 MiB at most.
_ROUNDING = [(1 << min(max(bits - 5, 9), 20)) - 1 for bits in range(65)]


class Account:
    """The heap's arenas and accounting for one device. It is that device's `Tenant`."""

    asks_first = True
    reserve, segment = 0, _LARGE_PAGE

    def __init__(self, heap: Heap, backend: Backend) -> None:
        self.heap = heap
        self.backend = backend
        self.total = backend.memory().total
        self.device: Device | None = None
        self.arenas: dict[tuple[int, Pool | None, bool], Arena] = {}
        self.bins: dict[Arena, dict[int, Bin]] = {}
        self.traffic = self.freed = 0  # bytes of all blocks ever handed out, and ever freed
        self.peak_live = self.peak_held = 0

    @property
    def held(self) -> int:
        return sum(arena.addresses.mapped_bytes for arena in self.arenas.values())

    def has_slack(self, arena: Arena) -> bool:
        """Return whether an arena of small blocks may grow without emptying its bins first."""
        roomy = not self.device or self.device.budget.room > _SMALL_SLACK
        return roomy and arena.addresses.mapped_bytes < _SMALL_SLACK

    def usage(self) -> TorchUsage:
        with self.heap.lock:
            self.heap.drain()
            return TorchUsage(self.held, self.held - (self.traffic - self.freed), self.traffic)

    def trim(self) -> None:
        self.heap.trim(self)


@dataclass(slots=True, eq=False)
class Bin:
    """The idle blocks of one size in one arena, as a linked stack."""

    account: Account
    arena: Arena
    nbytes: int
    top: Block | None = None


@dataclass(slots=True, eq=False)
class Block:
    address: int
    bin: Bin
    next: Block | None = None
    streams: tuple[int, ...] = ()  # the other streams that use it
    events: list[int] = field(default_factory=list)  # once it is freed, these mark the end of those streams' work


class Heap:
    def __init__(
        self, make_backend: Callable[[int], Backend], frees: Recorder, on_error: Callable[[DriverError], int]
    ) -> None:
        """When an allocation fails, `allocate` returns `on_error(error)`. Devices go by their index here."""
        self.lock = threading.RLock()
        self._on_error = on_error
        self._make_backend = make_backend
        self.accounts: dict[int, Account] = {}
        self._frees, self._capacity, self._next_free = frees.slots, frees.capacity, 0
        self._blocks: dict[int, Block] = {}
        self._fast_bins: dict[tuple[int, int, int], Bin] = {}
        self._shared: list[Block] = []  # freed, but perhaps in use on another stream
        self._open_pools: list[Pool] = []
        self._pool_users: dict[Pool, int] = {}
        self._released_pools: deque[Pool] = deque()

    def account(self, index: int) -> Account:
        with self.lock:
            if index not in self.accounts:
                self.accounts[index] = Account(self, self._make_backend(index))
            return self.accounts[index]

    # Ctrl-C can only arrive at a call or at the end of a loop. The next two methods are too hot to hold it
    # off, so they make no call between the lines that belong together.

    def allocate(self, nbytes: int, index: int, stream: int) -> int:
        if not nbytes:
            return 0
        mask = _ROUNDING[nbytes.bit_length()]
        nbytes = (nbytes + mask) & ~mask
        block = None
        try:
            with self.lock:
                found = self._fast_bins.get((nbytes, index, stream))
                if found and not self._open_pools:
                    account = found.account
                    traffic = account.traffic + nbytes
                    if not found.top or traffic - account.freed > account.peak_live:  # else frees can wait
                        self.drain()
                        if found.top and traffic - account.freed > account.peak_live:
                            account.peak_live = traffic - account.freed
                    if block := found.top:
                        found.top, account.traffic = block.next, traffic
                        return block.address
            with Uninterrupted():
                block = self._allocate_slowly(nbytes, index, stream)
            return block.address
        except DriverError as error:
            return self._on_error(error)
        except BaseException:
            if block:
                with self.lock:
                    block.bin.account.freed += nbytes
                    block.next, block.bin.top = block.bin.top, block
            raise

    def drain(self) -> None:
        """Move the blocks that have been freed from the ring to their bins. The caller holds the lock."""
        frees, blocks = self._frees, self._blocks
        while address := frees[self._next_free]:
            frees[self._next_free] = 0
            self._next_free = (self._next_free + 1) % self._capacity
            if address in blocks:  # it is not, if the gate's fallback allocated it
                block = blocks[address]
                home = block.bin
                home.account.freed += home.nbytes
                if block.streams:
                    self._shared += (block,)
                else:
                    block.next, home.top = home.top, block

    def _allocate_slowly(self, nbytes: int, index: int, stream: int) -> Block:
        with self.lock:
            self.drain()
            account = self.account(index)
            block = self._new_block(account, nbytes, index, stream)
            addresses = block.bin.arena.addresses
            offset = block.address - addresses.address
            pages = addresses.pages(offset, offset + nbytes)
            missing = addresses.absent_bytes(pages)

        def take() -> None:
            with self.lock:
                addresses.map(pages)
                account.peak_held = max(account.peak_held, account.held)

        try:
            if missing and account.device and not account.device.closed:
                account.device.evictor.make_room(missing, take, "torch")
            elif missing:
                try:
                    take()
                except NoRoom:
                    self.trim(account)
                    take()
        except BaseException:
            with self.lock:
                self._return_to_arena(block)
            raise
        with self.lock:
            account.traffic += nbytes
            account.peak_live = max(account.peak_live, account.traffic - account.freed)
        return block

    def _new_block(self, account: Account, nbytes: int, index: int, stream: int) -> Block:
        """Allocate a block of addresses, from a hole that is already mapped if there is one."""
        pool = self._open_pools[-1] if self._open_pools and account.backend.is_capturing(stream) else None
        small = nbytes <= _SMALL
        arena = account.arenas.get((stream, pool, small))
        if arena is None:
            arena = Arena(account.backend, 2 * account.total, _SMALL_PAGE if small else _LARGE_PAGE)
            account.arenas[stream, pool, small], account.bins[arena] = arena, {}
        self._collect_shared()
        if len(self._blocks) >= self._capacity:  # their frees could overrun the ring
            self._empty_bins(account, arena)
            if len(self._blocks) >= self._capacity:
                raise NoRoom(f"more than {self._capacity} tensors are alive. Use allocator='native'.")
        offset = arena.allocate(nbytes, mapped_only=True)
        if offset is None and not (small and account.has_slack(arena)):
            offset = self._take_from_bins(account, arena, nbytes)
        if offset is None:
            offset = arena.allocate(nbytes, mapped_only=False)
        if offset is None:
            raise NoRoom(
                f"cannot make room for {format_size(nbytes)} on {account.backend.name}, which has "
                f"{format_size(account.total)} in all. Lower the batch size."
            )
        bins = account.bins[arena]
        if nbytes not in bins:
            bins[nbytes] = Bin(account, arena, nbytes)
            if pool is None:
                self._fast_bins[nbytes, index, stream] = bins[nbytes]
        block = Block(arena.addresses.address + offset, bins[nbytes])
        self._blocks[block.address] = block
        return block

    def _take_from_bins(self, account: Account, arena: Arena, nbytes: int) -> int | None:
        """Merge idle blocks into holes until `nbytes` fit. Each one merged makes a later allocation slow."""
        idle = [home for home in account.bins[arena].values() if home.top]
        for home in sorted(idle, key=lambda home: -home.nbytes):
            while block := home.top:
                home.top = block.next
                if (
                    self._return_to_arena(block) >= nbytes
                    and (offset := arena.allocate(nbytes, mapped_only=True)) is not None
                ):
                    return offset
        return None

    def _return_to_arena(self, block: Block) -> int:
        """Free the block's addresses, and return the size of the hole that they become part of."""
        arena = block.bin.arena
        del self._blocks[block.address]
        return arena.free(block.address - arena.addresses.address, block.bin.nbytes)

    def _empty_bins(self, account: Account, arena: Arena) -> None:
        for home in account.bins[arena].values():
            while block := home.top:
                home.top = block.next
                self._return_to_arena(block)

    def _collect_shared(self) -> None:
        """Return to their arenas the freed blocks that other streams have finished with."""
        if self._open_pools:  # an event cannot be queried during a capture
            return
        waiting = []
        for block in self._shared:
            backend = block.bin.account.backend
            for stream in block.streams:
                block.events.append(backend.create_event())
                backend.record(block.events[-1], stream)
            block.streams = ()
            while block.events and backend.is_done(block.events[-1]):
                backend.destroy_event(block.events.pop())
            if block.events:
                waiting.append(block)
            else:
                self._return_to_arena(block)
        self._shared = waiting

    def trim(self, account: Account) -> None:
        """Unmap every idle page, except those that a CUDA graph may still use."""
        backend = account.backend
        with self.lock, Uninterrupted():
            if any(backend.is_capturing(stream) for stream, _, _ in account.arenas if self._open_pools):
                return
            while self._released_pools:
                self._pool_users[self._released_pools.popleft()] -= 1
            self.drain()
            self._collect_shared()
            backend.synchronize()
            self._collect_shared()
            for key, arena in list(account.arenas.items()):
                pool = key[1]
                if pool is None or not self._pool_users[pool]:
                    self._empty_bins(account, arena)
                    for page in arena.idle_pages():
                        arena.addresses.unmap(page)
                    if pool is not None and arena.is_empty:
                        arena.addresses.release()
                        del account.arenas[key], account.bins[arena]

    # The rest of what torch calls. Each returns 0, because a gate needs an integer.

    def empty_cache(self) -> int:
        for account in list(self.accounts.values()):
            self.trim(account)
        return 0

    def record_stream(self, address: int, stream: int) -> int:
        with self.lock:
            block = self._blocks.get(address)
            if block and stream not in block.streams:
                block.streams += (stream,)
        return 0

    def begin_pool(self, index: int, first: int, second: int) -> int:
        with self.lock:
            if (first, second) not in self._open_pools:
                self._pool_users[first, second] = self._pool_users.get((first, second), 0) + 1
                self._open_pools += ((first, second),)
        return 0

    def end_pool(self, index: int, first: int, second: int) -> int:
        with self.lock:
            self._open_pools = [pool for pool in self._open_pools if pool != (first, second)]
        return 0

    def release_pool(self, index: int, first: int, second: int) -> int:
        """A graph's destructor calls this, so it only enqueues."""
        if (first, second) in self._pool_users:
            self._released_pools += ((first, second),)
        return 0
