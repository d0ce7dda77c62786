"""What the Linux kernel says about GPUs, whatever their runtime reports. `pci` is such as "0000:0a:00.0"."""

import os
import re
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")

_DEVICE_FILES = {"/dev/nvidiactl": "NVIDIA", "/dev/kfd": "AMD"}


def unused_vram(pci: str) -> int:
    """Return the bytes of an AMD card that nothing uses, graphics included."""
    total, used = (int((PCI_DEVICES / pci / f"mem_info_vram_{name}").read_bytes()) for name in ("total", "used"))
    return total - used


def true_architecture(pci: str) -> str:
    """Return an AMD card's architecture, such as "gfx1100", or "" if the kernel does not say."""
    for file in TOPOLOGY.glob("*/properties"):
        try:
            node = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", file.read_text("ascii"))}
            place, version = node["location_id"], node["gfx_target_version"]
        except (OSError, ValueError, KeyError):  # a container may not read the nodes of other cards
            continue
        if version and pci == f"{node.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.{place & 7}":
            return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    return ""


def installed_driver() -> tuple[str, str] | None:
    """Return the device file and the vendor of a GPU driver, if there is one."""
    return next((each for each in _DEVICE_FILES.items() if os.path.exists(each[0])), None)
