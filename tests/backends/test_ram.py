import psutil
import pytest

import aimdo
from aimdo.backends import host
from aimdo.backends.platforms.ram import SystemMemory
from aimdo.storage import host_cache
from tests.support import LAYER, MiB, from_file, inputs

V1, V2 = "4:cpu,memory:/a/b\n3:pids:/other\n", "0::/a/b\n"
CASES = {
    "v2": (V2, {"a/b/memory.max": 100 * MiB, "a/b/memory.current": 30 * MiB}, (70, 100)),
    "v2, where the page cache is free": (
        V2,
        {
            "a/b/memory.max": 100 * MiB,
            "a/b/memory.current": 90 * MiB,
            "a/b/memory.stat": f"anon 1\nactive_file {20 * MiB}\n\ninactive_file {40 * MiB}",
        },
        (70, 100),
    ),
    "v2, tighter above": (V2, {"a/b/memory.max": 200 * MiB, "a/memory.max": 80 * MiB}, (80, 80)),
    "v2, a busy sibling": (
        V2,
        {"a/b/memory.max": 80 * MiB, "a/memory.max": 200 * MiB, "a/memory.current": 190 * MiB},
        (10, 80),
    ),
    "v2, a soft limit": (V2, {"a/b/memory.max": "max", "a/b/memory.high": 50 * MiB}, (50, 50)),
    "v2, mounted at its own group": (V2, {"memory.max": 60 * MiB}, (60, 60)),
    "v2, over its limit": (V2, {"memory.max": 60 * MiB, "memory.current": 61 * MiB}, (0, 60)),
    "v1": (
        V1,
        {
            "memory/a/b/memory.limit_in_bytes": 100 * MiB,
            "memory/a/b/memory.usage_in_bytes": 50 * MiB,
            "memory/a/b/memory.stat": f"inactive_file 5\ntotal_inactive_file {10 * MiB}",
        },
        (60, 100),
    ),
    "v1, tighter above": (
        V1,
        {"memory/a/b/memory.limit_in_bytes": 2**63 - 4096, "memory/a/memory.limit_in_bytes": 40 * MiB},
        (40, 40),
    ),
    "v2, unlimited": (V2, {"a/b/memory.max": "max"}, None),
    "v1, unlimited": (V1, {"memory/a/b/memory.limit_in_bytes": 2**63 - 4096}, None),
    "nonsense": ("\n?\n", {"memory.max": ""}, None),
}


def system(root, membership, files):
    for path, text in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")
    return SystemMemory(root)


@pytest.mark.parametrize(("membership", "files", "expected"), CASES.values(), ids=CASES)
def test_the_tightest_control_group_counts(tmp_path, membership, files, expected):
    free, total = system(tmp_path, membership, files).read()
    if expected:
        assert (free / MiB, total / MiB) == expected
    else:
        assert total == psutil.virtual_memory().total and free > 200 * MiB


def test_the_default_cache_stays_below_a_containers_limit_and_follows_it(driver, tmp_path, monkeypatch):
    monkeypatch.setattr(host_cache, "SystemMemory", lambda: system(tmp_path, V2, {"memory.max": 8 * LAYER}))
    monkeypatch.setattr(host_cache, "_POLL_SECONDS", 0)
    pager = aimdo.init("cpu")
    model, _ = from_file(pager, tmp_path / "m.safetensors", share=0)
    model(inputs(pager))
    assert 4 * LAYER < pager.stats().host_bytes <= 7 * LAYER
    (tmp_path / "sys/fs/cgroup/memory.current").write_text(str(4 * LAYER))
    model(inputs(pager))
    assert LAYER < pager.stats().host_bytes <= 4 * LAYER


def test_the_host_back_end_stays_below_a_containers_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "SystemMemory", lambda: system(tmp_path, V2, {"memory.max": 300 * MiB}))
    vbar = aimdo.init("cpu").vbar("1GiB")
    assert vbar.alloc("100MiB").fault() is None
