"""The wheel, unpacked away from the checkout, with no compiler and no other program on the PATH."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "aimdo", source / "aimdo", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", source, source]
    subprocess.run(command, check=True, capture_output=True)
    return next(source.glob("*.whl"))


def test_it_is_pure_and_has_every_file_of_the_package(wheel):
    files = (path for path in (ROOT / "aimdo").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.startswith("aimdo/")}
    assert wheel.name.endswith("-py3-none-any.whl") and "aimdo/py.typed" in packed
    assert packed == {path.relative_to(ROOT).as_posix() for path in files}


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("demo --device cpu --budget 128MiB", "identical"),
        ("doctor", "torch sees no GPU"),
        ("simulate llm --policy auto --budget 90%", "floor"),
        ("run script.py", "unpacked"),
    ],
)
def test_the_commands_work_from_it(wheel, tmp_path, command, said):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "unpacked")
    (tmp_path / "script.py").write_text("import comfy_aimdo.control as control; print(control.__file__)")
    hidden = {"PATH": "", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "COLUMNS": "200"}
    environment = os.environ | hidden | {"PYTHONPATH": str(tmp_path / "unpacked")}
    arguments = [sys.executable, "-m", "aimdo", *command.split()]
    child = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    assert (child.returncode, child.stderr) == (0, "") and said in child.stdout.lower().replace("gpu", "GPU")
