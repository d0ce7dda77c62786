"""One allocation by torch, with which an attachment checks that it hears any."""

import torch

_PER_THREAD_STREAM = 2  # torch never uses it, so its cache has no block for it


def allocate_once(index: int) -> bool:
    """Make torch take memory from GPU `index`, and give it back. Return whether there was any to take."""
    try:
        address = torch.cuda.caching_allocator_alloc(1, index, _PER_THREAD_STREAM)
    except torch.OutOfMemoryError:
        return False
    torch.cuda.caching_allocator_delete(address)  # type: ignore[no-untyped-call]
    torch.cuda.empty_cache()
    return True
