"""Keep `torch.cuda.memory_*` working under the pluggable allocator, where torch's own versions raise.

The private functions under the public ones are replaced, so that names imported earlier work too. Byte
counts are real. Counts of things that the heap does not have, such as split blocks, are zero.
"""

from collections.abc import Callable
from typing import Any

from aimdo.allocator.heap import Heap

_BY_POOL = (
    *("allocation", "segment", "active", "inactive_split"),
    *("allocated_bytes", "reserved_bytes", "active_bytes", "inactive_split_bytes", "requested_bytes"),
)
_COUNTS = ("num_alloc_retries", "num_ooms", "num_sync_all_streams", "num_device_alloc", "num_device_free")


def _counter(current: int = 0, peak: int = 0, allocated: int = 0, freed: int = 0) -> dict[str, int]:
    return {"current": current, "peak": peak, "allocated": allocated, "freed": freed}


class MemoryStats:
    """Answers torch's private functions for statistics from the heap's accounting."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._totals_at_reset: dict[int, tuple[int, int]] = {}

    def stats(self, device: int) -> dict[str, Any]:
        account = self._heap.account(device)
        with self._heap.lock:
            held, idle, traffic = account.usage()
            traffic_then, freed_then = self._totals_at_reset.get(device, (0, 0))
            live = _counter(held - idle, account.peak_live, traffic - traffic_then, account.freed - freed_then)
        stats: dict[str, Any] = dict.fromkeys(_COUNTS, 0)
        stats.update(max_split_size=-1, oversize_allocations=_counter(), oversize_segments=_counter())
        for name in _BY_POOL:
            stats[name] = {pool: _counter() for pool in ("all", "small_pool", "large_pool")}
        for name in "allocated_bytes", "active_bytes", "requested_bytes":
            stats[name]["all"] = dict(live)
        stats["reserved_bytes"]["all"] = _counter(held, account.peak_held)
        return stats

    def reset_peaks(self, device: int) -> None:
        account = self._heap.account(device)
        with self._heap.lock:
            held, idle, _ = account.usage()
            account.peak_live, account.peak_held = held - idle, held

    def reset_totals(self, device: int) -> None:
        account = self._heap.account(device)
        with self._heap.lock:
            self._totals_at_reset[device] = account.usage().traffic, account.freed

    def snapshot(self, *which: object) -> dict[str, Any]:
        """Report one segment for each arena, without its blocks."""
        with self._heap.lock:
            self._heap.drain()
            segments: list[dict[str, Any]] = [
                {
                    "device": device,
                    "address": arena.addresses.address,
                    "total_size": arena.addresses.mapped_bytes,
                    "stream": stream,
                    "segment_type": "small" if small else "large",
                    "segment_pool_id": pool or (0, 0),
                    "is_expandable": True,
                    "blocks": [],
                }
                for device, account in self._heap.accounts.items()
                for (stream, pool, small), arena in account.arenas.items()
            ]
        return {
            "segments": segments,
            "device_traces": [],
            "allocator_settings": {},
            "external_annotations": [],
        }

    def replacements(self) -> dict[str, Callable[..., object]]:
        """Return what to put in the place of each function of `torch._C`, by its name."""
        return {
            **dict.fromkeys(("_cuda_memoryStats", "_accelerator_getDeviceStats"), self.stats),
            **dict.fromkeys(("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"), self.reset_peaks),
            "_cuda_resetAccumulatedMemoryStats": self.reset_totals,
            "_accelerator_resetAccumulatedStats": self.reset_totals,
            "_cuda_memorySnapshot": self.snapshot,
        }
