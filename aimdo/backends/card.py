"""What is known of a GPU and its driver."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Card:
    vendor: str
    """Either "NVIDIA" or "AMD"."""
    product: str
    architecture: str
    """As torch names it: "sm_90" or "gfx1100"."""
    version: tuple[int, ...]
    """Of CUDA or HIP. ROCm 10.0 calls its HIP 7.15."""
    has_virtual_memory: bool
    """What the driver claims."""
    is_integrated: bool
    pci: str = ""
    luid: bytes = b""
    """What Windows knows the adapter by."""
    system: str = field(default_factory=lambda: sys.platform)
