"""Small libraries, built for the tests that need a real caller."""

import shutil
import subprocess
import sys

import pytest

needs_gcc = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc and Linux")


def build(path, source, *options):
    command = ["gcc", "-shared", "-fPIC", "-O1", "-o", path, "-xc", "-", "-xnone", *options]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)
