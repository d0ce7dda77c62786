"""Every way to name a checkpoint, and every way for one to be broken."""

import gc
import json
import os
import struct
from pathlib import Path, PureWindowsPath

import gguf
import pytest
import torch
from safetensors.torch import save_file

import aimdo
from aimdo import registry
from aimdo.storage import checkpoint
from aimdo.storage.formats.base import MAX_HEADER_BYTES
from tests.support import Chain, on_meta, saved

INDEX = "model.safetensors.index.json"
KEY = "layers.1.weight"


def small():
    return Chain(3, width=128)


@pytest.fixture
def reference():
    return small()


@pytest.fixture
def shards(tmp_path, reference):
    places = {key: f"model-0000{int(key[7]) + 1}-of-00003.safetensors" for key in reference.state_dict()}
    for name in set(places.values()):
        save_file({k: v for k, v in reference.state_dict().items() if places[k] == name}, tmp_path / name)
    (tmp_path / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))
    return sorted(tmp_path.glob("*.safetensors"))


def assert_loads(weights, reference):
    x = torch.randn(2, 128)
    assert torch.equal(aimdo.offload(on_meta(small), weights=weights, device="cpu")(x), reference(x))


def assert_refused(weights, error, *parts):
    model = on_meta(small)
    pagers = dict(registry._devices)
    with pytest.raises(error) as caught:
        aimdo.offload(model, weights=weights, device="cpu")
    parts = [repr(str(part)) if isinstance(part, Path) else part for part in parts]
    assert all(part in str(caught.value) for part in parts), caught.value
    assert all(type(p) is torch.nn.Parameter and p.is_meta for p in model.parameters())
    assert "forward" not in vars(model) and registry._devices == pagers


def test_an_index_a_folder_and_a_list(tmp_path, shards, reference):
    for weights in tmp_path / INDEX, str(tmp_path), shards, tuple(map(str, shards)), [*shards, shards[0]]:
        assert_loads(weights, reference)
    (tmp_path / INDEX).unlink()
    assert_loads(tmp_path, reference)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_windows_saves_it(tmp_path, shards, reference, encoding):
    text = "\n\n" + (tmp_path / INDEX).read_text() + "\n\n"
    (tmp_path / INDEX).unlink()
    (tmp_path / INDEX.upper()).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    save_file({KEY: torch.zeros(1)}, tmp_path / "adapter.safetensors")
    assert_loads(tmp_path / INDEX.upper(), reference)
    assert_loads(tmp_path, reference)


def test_a_folder_with_other_variants_and_hidden_files(tmp_path, reference):
    saved(reference, tmp_path / "Model.SafeTensors")
    saved(small().half(), tmp_path / "model.fp16.safetensors")
    (tmp_path / "._model.safetensors").write_bytes(b"\0" * 100)
    assert_loads(tmp_path, reference)
    (tmp_path / "Model.SafeTensors").rename(tmp_path / "other.safetensors")
    assert_refused(tmp_path, ValueError, "is also in", "other.safetensors", "model.fp16.safetensors")


def rewrite(path, change, padding=0):
    data = path.read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    header = json.loads(data[8 : 8 + length])
    change(header)
    text = json.dumps(header).encode()
    text += b" " * ((padding - len(text)) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data[8 + length :])


def test_data_that_is_not_aligned(pager, tmp_path, reference):
    rewrite(saved(reference, tmp_path / "m.safetensors"), lambda header: None, padding=3)
    model = aimdo.offload(on_meta(small), weights=tmp_path, device=pager.device)
    assert torch.equal(model.state_dict()[KEY], reference.state_dict()[KEY])
    x = torch.randn(2, 128, device=pager.device)
    assert torch.equal(model(x), reference.to(pager.device)(x))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dtype": "F4"}, "the dtype 'F4'"),
        ({"dtype": ["F32"]}, "the dtype ['F32']"),
        ({"dtype": "I32"}, "torch.int32"),
        ({"shape": [64, 256]}, "has the shape [64, 256], and the model's 'layers.1.weight' has [128, 128]"),
        ({"shape": [128, 129]}, "takes 66048"),
        ({"shape": [-128, -128]}, "its shape is"),
        ({"shape": [2**62] * 100_000}, "its shape is"),
        ({"shape": None}, "its shape is None"),
        ({"data_offsets": [0.5, 2]}, "its data_offsets are"),
        ({"data_offsets": [65536, 0]}, "-65536 bytes"),
        ({"data_offsets": [0, 65536]}, "overlap"),
        ({"data_offsets": [2**40, 2**40 + 65536]}, "truncated"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_wrong_entry_is_named(tmp_path, reference, fields, cause):
    path = saved(reference, tmp_path / "m.safetensors")
    rewrite(path, lambda header: header[KEY].update(fields))
    assert_refused(path, ValueError, path, KEY, cause)


def headed(text):
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "only 0 bytes"),
        (b"<!DOCTYPE html><html>", "not a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (headed(b"{oops}"), "malformed"),
        (headed(b'{"\xff": 1}'), "malformed"),
        (headed(b'{"a": 1, "a": 2}'), "'a' is there twice"),
        (headed(b'{"\\u001b[2J": 1}'), r"'\x1b[2J'"),
        (headed(b'{"a":' + b"[" * 100_000), "malformed"),
        (headed(b"{}  "), "missing the key 'layers.0.weight' and 5 more"),
        (struct.pack("<Q", 500) + b"{   ", "truncated within its header"),
        (struct.pack("<Q", MAX_HEADER_BYTES + 1) + b"{   ", f"the limit is {MAX_HEADER_BYTES}"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named(tmp_path, contents, cause):
    (tmp_path / "m.safetensors").write_bytes(contents)
    assert_refused(tmp_path / "m.safetensors", ValueError, "m.safetensors", cause)


def test_an_unknown_dtype_is_no_error_in_a_key_that_is_not_needed_unless_it_is_a_scale(tmp_path, reference):
    fp4 = torch.zeros(4, 4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file(reference.state_dict() | {"unused": fp4}, tmp_path / "spare.safetensors")
    assert_loads(tmp_path / "spare.safetensors", reference)
    save_file(reference.state_dict() | {f"{KEY}_scale": fp4}, tmp_path / "scaled.safetensors")
    assert_refused(tmp_path / "scaled.safetensors", ValueError, f"{KEY}_scale", "changes what")


def test_a_truncated_file(tmp_path, reference):
    path = saved(reference, tmp_path / "m.safetensors")
    os.truncate(path, path.stat().st_size - 1)
    assert_refused(path, ValueError, path, "truncated", "layers.2.weight")


def test_a_header_whose_length_begins_like_a_pickle(tmp_path, reference):
    path = saved(reference, tmp_path / "m.safetensors")
    data = path.read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    path.write_bytes(headed(data[8 : 8 + length].ljust(0x280)) + data[8 + length :])
    assert_loads(path, reference)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "renamed.safetensors"])
def test_a_pickle_never_runs_code(tmp_path, zipped, name):
    class Bomb:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "exploded"),)

    torch.save(Bomb(), tmp_path / name, _use_new_zipfile_serialization=zipped)
    for weights in tmp_path / name, tmp_path:
        assert_refused(weights, ValueError, name, "pickle")
    assert not (tmp_path / "exploded").exists()


def test_a_series_of_gguf_files_goes_by_its_folder_or_any_of_them(tmp_path, reference):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "chain", split_max_tensors=3)
    for key, tensor in reference.state_dict().items():
        writer.add_tensor(key, tensor.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    first, second = tmp_path / "m-00001-of-00002.gguf", tmp_path / "m-00002-of-00002.gguf"
    for weights in tmp_path, first, [second, first]:
        assert_loads(weights, reference)
    gc.collect()  # Windows deletes no file that is open
    second.unlink()
    for weights in tmp_path, first:
        assert_refused(weights, FileNotFoundError, second.name)


def test_a_missing_shard_or_key(tmp_path, shards):
    assert_refused(shards[::2], ValueError, shards[0], f"missing the key {KEY!r} and 1 more")
    rewrite(shards[1], lambda header: header.pop(KEY))
    assert_refused(tmp_path, ValueError, INDEX, shards[1].name, KEY)
    gc.collect()  # the error keeps the shard open, and Windows may show it until it is closed
    shards[1].unlink()
    assert_refused(tmp_path, FileNotFoundError, INDEX, shards[1].name, KEY)
    (tmp_path / INDEX).unlink()
    assert_refused(tmp_path, FileNotFoundError, shards[1].name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "malformed"),
        ("[]", "not a JSON object"),
        ("{}", "no 'weight_map'"),
        ('{"weight_map": {"k": "../x.safetensors"}}', "not a file in its folder"),
        ('{"weight_map": {"k": 3}}', "not a file in its folder"),
        ('{"weight_map": {"k": "a\\u0000b"}}', "is missing"),
    ],
)
def test_a_wrong_index_is_named(tmp_path, text, cause):
    (tmp_path / INDEX).write_text(text)
    assert_refused(tmp_path, (ValueError, FileNotFoundError), INDEX, cause)


@pytest.mark.parametrize("name", ["..\\x", "a\\..\\..\\x", "\\x", "/x", "C:\\x", "C:x"])
def test_an_index_stays_in_its_folder_on_windows_too(tmp_path, monkeypatch, name):
    monkeypatch.setattr(checkpoint, "PurePath", PureWindowsPath)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"k": name}}))
    assert_refused(tmp_path, ValueError, INDEX, "not a file in its folder")


def test_what_is_no_checkpoint_at_all(tmp_path):
    assert_refused(tmp_path / "absent", FileNotFoundError, "absent")
    assert_refused(tmp_path, FileNotFoundError, "no .safetensors file")
    assert_refused([], ValueError, "empty")
    assert_refused(small().state_dict(), TypeError, "not OrderedDict")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a pipe in a folder")
def test_a_pipe_is_never_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert_refused(tmp_path / "pipe", ValueError, "not a regular file")
