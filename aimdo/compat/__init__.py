"""Stand in for comfy-aimdo 0.6.2. Its modules are in `site/comfy_aimdo`, as a thin layer over the pager."""

import sys
from pathlib import Path

__all__ = ["install"]

SITE = Path(__file__).resolve().parent / "site"


def install() -> None:
    """Make `import comfy_aimdo` find aimdo, whether or not comfy-aimdo is installed. No file is written."""
    loaded = sys.modules.get("comfy_aimdo")
    if loaded and SITE not in Path(getattr(loaded, "__file__", None) or "").parents:
        raise RuntimeError(
            "comfy_aimdo has been imported already. Call aimdo.compat.install() before that, or start the "
            "program with `aimdo run`."
        )
    if str(SITE) not in sys.path:
        sys.path.insert(0, str(SITE))  # unlike an import hook, this reaches the workers of `multiprocessing`
