"""What the Linux kernel says about GPUs, whatever their runtime reports. `pci` is such as "0000:0a:00.0"."""

from __future__ import annotations

from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")


def unused_vram(pci: str) -> int:
    """Return the bytes of an AMD card that nothing uses, graphics included."""
    total, used = (int((PCI_DEVICES / pci / f"mem_info_vram_{name}").read_bytes()) for name in ("total", "used"))
    return total - used
