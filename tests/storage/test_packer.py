"""Which kernels the packer builds, and that nobody waits for them."""

import threading
from types import SimpleNamespace

import pytest
import torch

from aimdo.kernels import build, gather
from aimdo.storage.packer import Packer
from aimdo.storage.reader import Threads


class Backend:
    name, card = "cpu", SimpleNamespace(architecture="sm_90")

    def load_kernel(self, image, name, count):
        return print


@pytest.mark.parametrize(("slices", "is_looked_up"), [([], False), ([object()], False), ([], True)])
def test_the_gather_kernel_is_built_only_for_weights_that_are_gathered(monkeypatch, slices, is_looked_up):
    built, may_end = set(), threading.Event()
    monkeypatch.setattr(build, "can_build", lambda backend: True)
    monkeypatch.setattr(build, "compile_source", lambda source, _: (may_end.wait(30), built.add(source)))
    packer = Packer(SimpleNamespace(backend=Backend(), name="cpu"), Threads())
    weights = [SimpleNamespace(dtype=torch.bfloat16, slices=slices, is_looked_up=is_looked_up)]
    assert not packer.prepare(weights, waits=False) and packer.is_building
    may_end.set()
    for future in packer._building.values():
        future.result()
    assert packer.prepare(weights, waits=False) and packer.is_quick and not packer.is_building
    gathers = bool(slices) or is_looked_up
    assert sorted(gather.SOURCE in each for each in built) == [False] * 3 + [True] * gathers
