"""Only `aimdo/backends/platforms/` calls the operating system, or asks which one it is."""

import ast
import re

import pytest

from tests.support import ROOT

# Each pattern is matched at the start of an import, a dotted name, a call or a string, as Python would print it.
SYSTEM_SPECIFIC = re.compile(
    r"""
    import\ (_signal|fcntl|mmap|msvcrt|psutil|resource|winreg)\b
    | sys\.platform | platform\.(system|machine|libc_ver|uname)
    | os\.(name|register_at_fork|sysconf|uname|sched_\w+|posix_\w+|pread|preadv|pwrite)$
    | ctypes\.(WinDLL|windll|PyDLL|get_errno|get_last_error)
    | (hasattr|getattr)\((os|sys|ctypes|signal),
    | (ctypes\.)?CDLL\((None|'(libc\.|libdl|librt|kernel32))
    | importlib\.import_module\('(fcntl|msvcrt|resource)'
    | '/(proc|sys|dev)/
    """,
    re.VERBOSE,
)


def system_specific(source):
    texts = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            texts += [f"import {alias.name}" for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            texts += [f"import {node.module}", *(f"{node.module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Attribute | ast.Call | ast.Constant):
            texts.append(ast.unparse(node))
    return [text for text in texts if SYSTEM_SPECIFIC.match(text)]


def test_no_other_module_depends_on_the_system():
    found = {
        path.relative_to(ROOT).as_posix(): texts
        for path in (ROOT / "aimdo").rglob("*.py")
        if path.parent != ROOT / "aimdo/backends/platforms" and (texts := system_specific(path.read_bytes()))
    }
    assert found == {}


@pytest.mark.parametrize(
    "source",
    [
        "import psutil",
        "from mmap import PAGESIZE",
        "from sys import platform",
        "if sys.platform == 'linux': pass",
        "os.name",
        "hasattr(os, 'fork')",
        "ctypes.CDLL(None).mmap",
        "open(f'/proc/{pid}/maps')",
    ],
)
def test_the_scan_notices(source):
    assert system_specific(source)
