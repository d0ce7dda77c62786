"""`aimdo run`: as `python script.py`, but with aimdo in the place of comfy_aimdo."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from aimdo import compat
from aimdo.util.display import printable


def run(command_line: Sequence[str]) -> int:
    """Run the script. Its exceptions and its exit status pass through unchanged."""
    script = command_line[0] if command_line else ""
    if not os.path.isfile(script):
        print(f"aimdo: there is no script {printable(script)!r}. Usage: aimdo run main.py ...", file=sys.stderr)
        return 2
    compat.install()
    # A program may restart itself with `python`.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(compat.SITE), os.environ.get("PYTHONPATH")]))
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    sys.argv = list(command_line)
    # `runpy` would take the module away again while the script's threads still run.
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = os.path.abspath(script)
    exec(compile(Path(script).read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))
    return 0
