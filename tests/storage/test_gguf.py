"""GGUF files: what the header may hold, and how it may be damaged."""

import struct
import sys

import gguf
import numpy
import pytest
import torch

import aimdo
from aimdo.storage.formats import gguf as reader
from tests.kernels.files import assert_decodes, holder, random_blocks, write_gguf
from tests.support import ROOT


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def assert_refused(path, cause, shapes=None):
    model = holder(shapes or {"weight": (64, 256)})
    with pytest.raises(ValueError, match=cause) as caught:
        aimdo.offload(model, weights=path, device="cpu")
    assert str(path) in str(caught.value) and all(each.is_meta for each in model.parameters())


def test_a_file_that_llama_cpp_has_quantized(host):
    path = ROOT / "tests/data/llama-quantize.gguf"
    tensors = gguf.GGUFReader(path).tensors
    expected = {x.name: torch.tensor(gguf.quants.dequantize(x.data, x.tensor_type)) for x in tensors}
    assert {x.tensor_type.name for x in tensors} >= {"Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"}
    assert_decodes(host, path, expected, torch.bfloat16)


def test_plain_types_a_vocabulary_and_a_reshaped_convolution(host, path):
    def describe(writer):
        writer.add_array("tokens", [f"token {number}" for number in range(5000)])
        writer.add_array("scores", [0.5] * 5000)
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_array("comfy.gguf.orig_shape.conv", [32, 32, 4, 4])
        writer.add_custom_alignment(64)

    values = numpy.random.default_rng(0).normal(size=(64, 256)).astype(numpy.float32)
    brain = gguf.GGMLQuantizationType.BF16
    tensors = {"f32": values, "f16": values.astype(numpy.float16), "bf16": (gguf.quantize(values, brain), brain)}
    tensors |= {"conv": random_blocks("Q4_K", 64, 256), "small": random_blocks("Q8_0", 64)}
    expected = write_gguf(path, tensors, describe)
    assert_decodes(host, path, expected | {"conv": expected["conv"].view(32, 32, 4, 4)}, torch.float32)


def test_an_unknown_type_is_an_error_only_where_it_is_needed(host, path):
    tensors = {"weight": random_blocks("IQ2_XXS", 64, 256), "other.weight": random_blocks("Q8_0", 64, 256)}
    expected = {"other.weight": write_gguf(path, tensors)["other.weight"]}
    for name in "IQ2_XXS", "999":
        assert_refused(path, f"'weight' in .* has the GGUF type {name}", dict.fromkeys(tensors, (64, 256)))
        assert_decodes(host, path, expected, torch.float32)
        host.close()
        path.write_bytes(path.read_bytes().replace(struct.pack("<QI", 64, 16), struct.pack("<QI", 64, 999), 1))


def test_damage(path):
    write_gguf(path, {"weight": random_blocks("Q8_0", 64, 256)}, lambda x: x.add_array("ones", [1] * 99))
    whole = path.read_bytes()
    for data, cause in [
        (whole[:-100], "truncated.*'weight' ends at"),
        (whole[:100], "truncated or malformed"),
        (whole[:6], "truncated or malformed"),
        (whole[:4] + b"\x09" + whole[5:], "version 9"),
        (whole[:4] + b"\0\0\0\3" + whole[8:], "big-endian"),
        (whole[:8] + b"\xff" * 8 + whole[16:], "the limit is"),
        (whole.replace(struct.pack("<Q", 99), struct.pack("<Q", 1 << 60), 1), "truncated or malformed"),
        (whole.replace(struct.pack("<QQ", 256, 64), struct.pack("<QQ", 250, 64), 1), "no shape for Q8_0"),
        (whole.replace(b"weight", b"weigh\xff", 1), "malformed"),
    ]:
        path.write_bytes(data)
        assert_refused(path, cause)


def test_without_the_package(path, monkeypatch):
    write_gguf(path, {"weight": random_blocks("Q8_0", 64, 256)})
    reader._parser.cache_clear()
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match="pip install gguf"):
        aimdo.offload(holder({"weight": (64, 256)}), weights=path, device="cpu")


@pytest.mark.parametrize("back_end", ["host", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformers_model_gets_llama_cpps_tensors_as_from_transformers(pager, path, dtype):
    import transformers

    quantized = ROOT / "tests/data/llama-quantize.gguf"
    kind, ids = transformers.AutoModelForCausalLM, torch.arange(8, device=pager.device)[None]
    reference = kind.from_pretrained(quantized.parent, gguf_file=quantized.name, dtype=dtype).to(pager.device)
    tensors = gguf.GGUFReader(quantized).tensors
    halves = {x.name: gguf.dequantize(x.data, x.tensor_type).astype(numpy.float16) for x in tensors}
    write_gguf(path, halves, architecture="llama")
    for weights in quantized, path:
        with torch.device("meta"):
            model = kind.from_config(reference.config, dtype=dtype).eval()
        aimdo.offload(model, weights=weights, device=pager.device)
        if weights == quantized:
            assert torch.equal(model(ids).logits, reference(ids).logits)
        else:
            for name, value in reference.named_parameters():
                assert torch.allclose(model.get_parameter(name), value, rtol=1e-2, atol=1e-6), name
    write_gguf(path.with_name("gemma.gguf"), halves, architecture="gemma")
    with torch.device("meta"), pytest.raises(ValueError, match="architecture 'gemma'"):
        aimdo.offload(kind.from_config(reference.config), weights=path.with_name("gemma.gguf"))
