"""One line of the doctor's report."""

from typing import NamedTuple

OK, WARNING, PROBLEM = "ok", "warning", "problem"


class Finding(NamedTuple):
    topic: str
    level: str
    detail: str
    remedy: str = ""
    """Every warning and problem has one."""
    device: str = ""
