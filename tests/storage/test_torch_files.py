"""Files that `torch.save` wrote give the same values as `torch.load`, and stay on disk."""

import argparse
import json
import os
import random
import zipfile

import pytest
import torch
from torch import nn

import aimdo
from aimdo.storage.checkpoint import Checkpoint
from aimdo.storage.formats import strided
from aimdo.storage.stored import Stored
from tests.storage.test_checkpoint import KEY, assert_loads, assert_refused, small
from tests.support import on_meta


@pytest.fixture
def reference():
    return small()


@pytest.fixture
def path(tmp_path, reference):
    torch.save(reference.state_dict(), tmp_path / "model.pt")
    return tmp_path / "model.pt"


def rezip(path, change=lambda name, data: data, compressed=lambda name: False):
    """Write the records in another order, without torch's alignment. `change` drops one by returning None."""
    with zipfile.ZipFile(path) as old:
        records = {name: old.read(name) for name in reversed(old.namelist())}
    with zipfile.ZipFile(path, "w") as new:
        for name, data in records.items():
            if (data := change(name, data)) is not None:
                new.writestr(name, data, zipfile.ZIP_DEFLATED if compressed(name) else zipfile.ZIP_STORED)


def as_bytes(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().tobytes()


def read(stored, start=0, stop=None):
    target = bytearray((stored.nbytes if stop is None else stop) - start)
    stored.read(start, memoryview(target))
    return target


@pytest.mark.parametrize("layout", ["plain", "zipped again", "transposed"])
def test_the_weights_stay_in_the_file_until_they_are_used(pager, path, reference, layout):
    if layout == "zipped again":
        rezip(path, compressed=lambda name: "/data/" not in name)
    elif layout == "transposed":
        torch.save({key: x.t().contiguous().t() for key, x in reference.state_dict().items()}, path)
    model = aimdo.offload(on_meta(small), weights=path, device=pager.device)
    assert pager.stats().read_bytes == 3 * 128 * 4  # the biases
    x = torch.randn(2, 128, device=pager.device)
    assert torch.equal(model(x), reference.to(pager.device)(x))
    assert torch.equal(model.state_dict()[KEY], reference.state_dict()[KEY].cpu())
    unread = aimdo.offload(on_meta(small), weights=path, device=pager.device)
    os.truncate(path, 100)
    with pytest.raises(OSError, match="truncated"):
        unread(x)


@pytest.mark.parametrize("root", ["state_dict", "model", "module", "model.module", "params_ema"])
def test_a_trainer_s_checkpoint(path, reference, root):
    contents = dict(reference.named_parameters()) | {"_extra_state": {"note": None}}
    for name in reversed(root.split(".")):
        contents = {name: contents}
    contents |= {"step": 3, 7: torch.ones(1), "optimizer": {"state": {0: {"step": torch.ones(1)}}}}
    contents["history"] = [torch.ones(2), "text", contents]
    torch.save(contents, path)
    assert_loads(path, reference)


def test_a_prefix_chooses_among_the_models_of_a_file(path, reference):
    ema, x = small(), torch.randn(2, 128)
    torch.save({"model": {f"net.{k}": v for k, v in reference.state_dict().items()}, "e": ema.state_dict()}, path)
    for prefix, expected in ("net", reference), ("model.net.", reference), ("e", ema):
        assert torch.equal(
            aimdo.offload(on_meta(small), weights=path, prefix=prefix, device="cpu")(x), expected(x)
        )


def test_tied_weights_and_channels_last(path):
    def make():
        model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Conv2d(64, 64, 3))
        model[1].weight = model[0].weight
        return model

    reference, x = make(), torch.randn(1, 64, 8, 8)
    expected = reference(x)
    torch.save(reference.to(memory_format=torch.channels_last).state_dict(), path)
    assert torch.equal(aimdo.offload(on_meta(make), weights=path, device="cpu")(x), expected)


def test_any_part_of_any_view_is_read_in_any_dtype(path, monkeypatch):
    monkeypatch.setattr(strided, "_LARGEST_READ", 256)
    monkeypatch.setattr(strided, "_WORTH_SKIPPING", 64)
    base, chance = torch.randn(6, 10, 14), random.Random(0)
    views = [base, base[2], base[1, 2, 3], base[:0], base[:, 3:5], base.permute(2, 0, 1), base[::2, 1::3, ::5]]
    views += [base[0, :1].expand(9, 14), base.flatten().unfold(0, 7, 3), base.bfloat16().mT, base[:, 2, 2]]
    views += [base.to(torch.float8_e4m3fn).mT, torch.empty(0)]
    torch.save({str(number): view for number, view in enumerate(views)}, path)
    tensors = list(Checkpoint(path).tensors.values())
    for stored, view in zip(tensors, views, strict=True):
        assert (stored.shape, stored.dtype) == (view.shape, view.dtype)
        for dtype in view.dtype, torch.float16, torch.float64:
            expected = as_bytes(view.to(dtype)) if view.numel() else b""
            assert read(stored.to(dtype)) == expected
            for _ in range(5):
                start, stop = sorted(chance.randint(0, len(expected)) for _ in range(2))
                assert read(stored.to(dtype), start, stop) == expected[start:stop]
    assert read(Stored.join([tensors[5]] * 2, (28, 6, 10))) == 2 * as_bytes(views[5])


@pytest.mark.parametrize(("stem", "variant"), [("pytorch_model", None), ("diffusion_pytorch_model", "fp16")])
def test_shards_beside_an_adapter_and_a_trainer_s_state(tmp_path, reference, stem, variant):
    tag, state = f".{variant}" if variant else "", reference.state_dict()
    places = {key: f"{stem}{tag}-0000{int(key[7]) + 1}-of-00003.bin" for key in state}
    for name in set(places.values()):
        torch.save({key: state[key] for key in state if places[key] == name}, tmp_path / name)
    for name in "training_args.bin", "optimizer.pt", "adapter_model.safetensors":
        (tmp_path / name).write_bytes(b"not these")
    index = tmp_path / f"{stem}.bin.index{tag}.json"
    index.write_text(json.dumps({"weight_map": places}))
    assert set(Checkpoint(tmp_path, variant).tensors) == set(state)
    assert_loads(index, reference)
    index.unlink()
    assert_loads(tmp_path, reference)
    (tmp_path / places[KEY]).unlink()
    assert_refused(tmp_path, FileNotFoundError, places[KEY])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (torch.Tensor.to_sparse, "the layout torch.sparse_coo"),
        (lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), "the dtype torch.qint8"),
        (lambda x: x.to("meta"), "the meta device"),
        (torch._neg_view, "negation"),
    ],
)
def test_a_tensor_of_another_kind_is_an_error_only_if_it_is_needed(path, reference, make, cause):
    state = reference.state_dict()
    torch.save(state | {"unused": make(state[KEY])}, path)
    assert_loads(path, reference)
    torch.save(state | {KEY: make(state[KEY])}, path)
    assert_refused(path, ValueError, path, KEY, cause)


def test_code_is_refused_by_name_until_it_is_allowed(path, reference):
    torch.save({"model": reference.state_dict(), "args": argparse.Namespace(rate=1)}, path)
    assert_refused(path, ValueError, path, "'argparse.Namespace'", "add_safe_globals")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert_loads(path, reference)


def test_a_wrapper_subclass_is_refused_as_such(path, reference):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(layer := nn.Linear(32, 32), quantization.Int8WeightOnlyConfig(version=2))
    torch.save(reference.state_dict() | {"other": layer.weight}, path)
    assert_refused(path, ValueError, path, "tensor subclass", "torchao")


def test_a_file_without_checksums(path, reference):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(reference.state_dict(), path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_loads(path, reference)


def test_a_file_that_is_too_large_for_a_private_mapping(path, reference, monkeypatch):
    if os.name == "nt":
        pytest.skip("torch maps files in one way there")
    from_file = torch.UntypedStorage.from_file

    def only_shared(name, shared, size):
        if not shared:
            raise RuntimeError(f"unable to mmap {size} bytes from file <{name}>: Cannot allocate memory (12)")
        return from_file(name, shared, size)

    monkeypatch.setattr(torch.UntypedStorage, "from_file", only_shared)
    before = path.stat().st_mtime_ns, torch.serialization.get_default_mmap_options()
    assert_loads(path, reference)
    assert (path.stat().st_mtime_ns, torch.serialization.get_default_mmap_options()) == before


def replacing(record, change):
    return lambda path: rezip(path, lambda name, data: change(data) if name.endswith(record) else data)


SPOILED = {
    "legacy format": lambda path: torch.save({"a": torch.ones(1)}, path, _use_new_zipfile_serialization=False),
    "is compressed": lambda path: rezip(path, compressed=lambda name: name.endswith("data/2")),
    "big-endian": replacing("byteorder", lambda data: b"big"),
    "TorchScript": lambda path: torch.jit.save(torch.jit.script(nn.Linear(2, 2)), path),
    "not one that torch.save wrote": replacing("data.pkl", lambda data: None),
    "no state dict": lambda path: torch.save(torch.ones(3), path),
    "truncated or damaged: the end": lambda path: os.truncate(path, path.stat().st_size // 2),
    "truncated or not a .pt checkpoint": lambda path: path.write_bytes(b""),
    "Bad CRC": lambda path: path.write_bytes(path.read_bytes().replace(b"layers.1", b"layers.7")),
    "is damaged, or": replacing("data.pkl", lambda data: data[:200]),
    "data/2": replacing("data/2", lambda data: None),
    f"{KEY!r} in": replacing("data/2", lambda data: data[:-4]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cause", SPOILED)
def test_a_file_that_cannot_be_mapped_is_named_with_the_cause(path, cause):
    if cause == "TorchScript" and not hasattr(torch.jit, "save"):
        pytest.skip("this torch cannot write one")
    SPOILED[cause](path)
    assert_refused(path, ValueError, path, cause)
