"""Quantized files, made by each format's own writer."""

import gguf
import numpy
import torch
from safetensors.torch import save_file
from torch import nn

import aimdo

FP8 = torch.float8_e4m3fn


def random_blocks(kind, *shape, seed=0):
    """Any bytes are valid blocks, so these try every bit. They are drawn again where a scale is not finite."""
    kind, random = gguf.GGMLQuantizationType[kind], numpy.random.default_rng(seed)
    values, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(2 * int(numpy.prod(shape)) // values + 8, nbytes), dtype=numpy.uint8)
    with numpy.errstate(all="ignore"):
        blocks = blocks[numpy.isfinite(gguf.quants.dequantize(blocks, kind)).all(axis=1)]
    return blocks[: numpy.prod(shape) // values].reshape(*shape[:-1], -1), kind


def write_gguf(path, tensors, describe=lambda writer: None, architecture="test"):
    """`tensors` are arrays, or pairs of blocks and their type. Return the library's values for them."""
    writer, values = gguf.GGUFWriter(path, architecture), {}
    describe(writer)
    for key, each in tensors.items():
        data, kind = each if isinstance(each, tuple) else (each, None)
        writer.add_tensor(key, data, raw_dtype=kind)
        values[key] = torch.from_numpy(data.copy() if kind is None else gguf.quants.dequantize(data, kind))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return values


def quantized_chain(path, model, kind):
    """Write the model's matrices as fp8 with scales or as GGUF blocks, and give it the values that they have."""
    state = {key: value.clone() for key, value in model.state_dict().items()}
    matrices = [key for key, value in state.items() if value.ndim > 1]
    if kind == "fp8":
        stored = dict(state)
        for key in matrices:
            scale = state[key].abs().amax(-1, keepdim=True) / 448
            stored[key], stored[f"{key}_scale"] = (state[key] / scale).to(FP8), scale
            state[key] = stored[key].float() * scale
        save_file(stored, path)
    else:
        kind, arrays = gguf.GGMLQuantizationType[kind], {key: value.numpy() for key, value in state.items()}
        state = write_gguf(
            path, arrays | {key: (gguf.quants.quantize(arrays[key], kind), kind) for key in matrices}
        )
    model.load_state_dict(state)
    return path


def holder(shapes, dtype=torch.float32):
    """A module on the meta device, with a parameter for each key."""
    root = nn.Module()
    for key, shape in shapes.items():
        *path, name = key.split(".")
        owner = root
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, nn.Module())
            owner = getattr(owner, step)
        owner.register_parameter(name, nn.Parameter(torch.empty(shape, dtype=dtype, device="meta")))
    return root


def same_bits(one, other):
    one, other = (each.detach().cpu().contiguous() for each in (one, other))
    is_alike = (one.dtype, one.shape) == (other.dtype, other.shape) and torch.equal(one.isnan(), other.isnan())
    return is_alike and torch.equal(*(each.where(~each.isnan(), 0).view(torch.uint8) for each in (one, other)))


def assert_decodes(pager, path, expected, dtype):
    """The device and the host both give `expected`, for all of each weight and for a part."""
    model = holder({key: value.shape for key, value in expected.items()}, dtype)
    aimdo.offload(model, weights=path, device=pager.device)
    for key, value in expected.items():
        weight, value = model.get_parameter(key), value.to(dtype)
        assert same_bits(weight.clone(), value), key
        assert same_bits(weight.flatten()[1001:-77].clone(), value.flatten()[1001:-77]), key
        assert same_bits(model.state_dict()[key], value), key
    return model
