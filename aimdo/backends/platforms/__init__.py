"""The operating system's memory and files: one interface, and one implementation for each platform.

Each of these modules can be imported anywhere. None touches its system until it is chosen.
"""

from __future__ import annotations

import functools
import sys

from aimdo.backends.platforms.base import Platform
from aimdo.backends.platforms.posix import Linux, Posix
from aimdo.backends.platforms.windows import Windows

_BY_NAME: dict[str, type[Platform]] = {"linux": Linux, "win32": Windows}


@functools.cache
def current() -> Platform:
    return _BY_NAME.get(sys.platform, Posix)()
