"""The code in the README and the docs runs, and their links lead somewhere."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import diffusers
import pytest
import torch
import transformers

import aimdo
from aimdo.policy.classic import LRU
from tests.kernels.files import quantized_chain
from tests.support import ROOT, Chain, saved

PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
}
CODE = {page: code for page, text in PAGES.items() if (code := re.findall(r"```python\n(.*?)```", text, re.S))}


@pytest.fixture
def names(tmp_path, monkeypatch):
    """What the examples take for granted. A tiny pipeline plays the large one."""
    monkeypatch.chdir(tmp_path)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    diffusers.DDPMPipeline(diffusers.UNet2DModel(**blocks), diffusers.DDPMScheduler()).save_pretrained("pipeline")
    saved(Chain(2), "model.safetensors"), quantized_chain("model-Q4_K_M.gguf", Chain(2), "Q4_0")
    with ThreadPoolExecutor(1) as pool:
        yield {
            **{"aimdo": aimdo, "torch": torch, "transformers": transformers, "pool": pool, "MyPolicy": LRU},
            **{"diffusers": SimpleNamespace(WanPipeline=diffusers.DDPMPipeline), "folder": "pipeline"},
            **{"WanPipeline": diffusers.DDPMPipeline, "MyModel": lambda: Chain(2), "model": Chain(8)},
            **{"x": torch.randn(4, 1024, device=device), "host": torch.randn(1024, 1024)},
        }


@pytest.mark.parametrize("page", sorted(CODE))
def test_the_code_runs(page, names):
    if "aimdo.offload(" not in "".join(CODE[page]):
        aimdo.offload(names["model"])
    for block in CODE[page]:
        exec(block, names)
    assert aimdo.init().vbars


@pytest.mark.parametrize("page", sorted(PAGES))
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_api_page_has_every_public_name():
    names = [*aimdo.__all__, *aimdo.policy.__all__]
    assert [name for name in names if not re.search(rf"`(policy\.)?{name}\b", PAGES["docs/api.md"])] == []
