"""autocast keeps a cast copy of each trainable weight until its block ends: a whole model, beside the budget."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from aimdo.backends.dynamo import passed_through

T = TypeVar("T")


@passed_through
def without_cast_cache(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    was_enabled = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        return function(*args, **kwargs)
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
