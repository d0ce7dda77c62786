import pytest

from aimdo.backends.card import Card
from aimdo.backends.platforms import sysfs
from aimdo.doctor import architecture


def card(name):
    facts = {"product": "", "version": (7, 2), "has_virtual_memory": True, "is_integrated": False}
    return Card(vendor="AMD" if "gfx" in name else "NVIDIA", architecture=name, pci="0000:0a:00.0", **facts)


@pytest.mark.parametrize(
    ("name", "built_for", "level"),
    [
        ("gfx1100", "gfx1030 gfx1100", "ok"),
        ("gfx90a", "gfx90a:xnack-", "ok"),
        ("gfx1010", "gfx1030 gfx1100", "problem"),
        ("gfx1103", "gfx1100", "problem"),
        ("gfx1151", "gfx11-generic", "ok"),
        ("gfx1032", "gfx10-3-generic", "ok"),
        ("gfx1010", "gfx10-3-generic gfx11-generic", "problem"),
        ("sm_89", "sm_80 sm_86 sm_90", "ok"),
        ("sm_61", "sm_75 sm_80 compute_120", "problem"),
        ("sm_120", "sm_80 sm_90 sm_100", "problem"),
        ("sm_120", "sm_80 compute_90", "ok"),
        ("sm_103", "sm_100a", "problem"),
    ],
)
def test_kernels(name, built_for, level):
    finding = architecture.kernels(card(name), built_for.split())
    assert finding.level == level and bool(finding.remedy) == (level != "ok")


@pytest.mark.parametrize(
    ("true", "said", "level"),
    [
        (100100, "gfx1030", "problem"),
        (100302, "gfx1100", "problem"),
        (100301, "gfx1030", "ok"),
        (110000, "gfx1100", "ok"),
        (110500, "gfx1100", "warning"),
        (90012, "gfx900", "warning"),
        (0, "gfx1030", "warning"),
    ],
)
def test_an_override_is_judged_by_what_the_kernel_knows(monkeypatch, tmp_path, true, said, level):
    for node, (version, place) in enumerate([(0, 0), (120001, 0x300), (true, 0xA00)]):
        (tmp_path / str(node)).mkdir()
        text = f"simd_count 80\ngfx_target_version {version}\nlocation_id {place}\ndomain 0\n"
        (tmp_path / str(node) / "properties").write_text(text)
    monkeypatch.setattr(sysfs, "TOPOLOGY", tmp_path)
    monkeypatch.delenv("HSA_OVERRIDE_GFX_VERSION", raising=False)
    assert architecture.override(card(said)) is None
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    assert architecture.override(card(said)).level == level
    assert architecture.override(card("sm_90")) is None
