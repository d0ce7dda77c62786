"""Each GGUF type gives the bits of the gguf package, from the kernel and from its twin."""

import pytest
import torch

from aimdo.kernels.blocks import FORMULAS
from tests.kernels.files import assert_decodes, random_blocks, write_gguf


@pytest.mark.parametrize("back_end", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_every_type(pager, tmp_path, dtype, caplog):
    blocks = {kind: random_blocks(kind, 37, 768) for kind in FORMULAS}
    expected = write_gguf(path := tmp_path / "model.gguf", blocks)
    model = assert_decodes(pager, path, expected, dtype)
    has_kernel = {bool(each.aimdo_use.weight.encoding._launch) for each in model.parameters()}
    assert has_kernel == {pager.device != "cpu" and dtype != torch.float64}, caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FORMULAS)
def test_without_nvrtc_the_twin_serves(cuda, tmp_path, monkeypatch, caplog, kind):
    from aimdo.kernels import build

    monkeypatch.setattr(build, "compile_source", lambda *_: __import__("no_nvrtc"))
    expected = write_gguf(path := tmp_path / "model.gguf", {"weight": random_blocks(kind, 37, 768)})
    assert_decodes(cuda, path, expected, torch.bfloat16)
    assert caplog.text.count("plain torch takes the place") == 1
