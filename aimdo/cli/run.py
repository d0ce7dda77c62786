"""`aimdo run`: as `python script.py`, but with aimdo in the place of comfy_aimdo."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Sequence

from aimdo import compat
from aimdo.display import printable


def run(command_line: Sequence[str]) -> int:
    """What the script raises is its own business, and so is its exit status."""
    script = command_line[0] if command_line else ""
    if not os.path.isfile(script):
        print(f"aimdo: there is no script {printable(script)!r}. Usage: aimdo run main.py ...", file=sys.stderr)
        return 2
    compat.install()
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    sys.argv = list(command_line)
    runpy.run_path(os.path.abspath(script), run_name="__main__")
    return 0
