"""torch's allocator options: the text of `PYTORCH_ALLOC_CONF`."""

import logging
import re
from collections.abc import MutableMapping

log = logging.getLogger("aimdo")

VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def parse(text: str) -> dict[str, str]:
    """Split the text into options. A value may be a list in brackets, with commas and colons of its own."""
    return dict(re.findall(r"(\w+):(\[[^\]]*\]|[^,]*)", re.sub(r"\s", "", text)))


def join(options: dict[str, str]) -> str:
    return ",".join(f"{name}:{value}" for name, value in options.items())


def drop_async_backend(environment: MutableMapping[str, str]) -> None:
    for variable in VARIABLES:
        options = parse(environment.get(variable, ""))
        if options.get("backend") == "cudaMallocAsync":
            environment[variable] = join(options | {"backend": "native"})
            log.warning("backend:cudaMallocAsync is switched off: its allocations cannot evict weights")


def drop_any_backend(environment: MutableMapping[str, str]) -> None:
    """Remove the `backend` option. With it, torch fails an assertion under a pluggable allocator."""
    for variable in VARIABLES:
        options = parse(environment.get(variable, ""))
        if options.pop("backend", None):
            environment[variable] = join(options)


def for_hook(text: str) -> str:
    """Add the options that the hook needs to the user's. torch resets any option that is left out.

    Unless torch lets go of its mutex around `cudaMalloc`, a thread that waits for the GIL in the hook
    deadlocks with one that has the GIL and frees a tensor.
    """
    options = parse(text) | {"release_lock_on_cudamalloc": "True"}
    if options.get("expandable_segments") == "True":
        options["expandable_segments"] = "False"
        log.warning("expandable_segments is switched off: its allocations cannot evict weights")
    return join(options)
