"""Whatever a loader does with tensors that are not read yet, it gets the values that it would have got."""

import ctypes

import pytest
import torch
from safetensors.torch import save_file
from torch.testing._internal.two_tensor import TwoTensor

from aimdo.loading.deferred import Deferred, read
from aimdo.storage import scratch
from aimdo.storage.checkpoint import Checkpoint
from tests.models.comparison import differences


def edited(x):
    x = x.half()
    x[3] = 1
    return x


def edited_to_what_it_was(x):
    x = x.half()
    x[3] *= 1
    return x


def edited_through_numpy(x):
    x.numpy()[3] = 1
    return x


def edited_after_a_copy(x):
    copy = x.clone()
    x.zero_()
    return copy


def by_its_address(x):
    x = x.half()
    return torch.frombuffer(bytearray(ctypes.string_at(x.data_ptr(), x.nbytes)), dtype=torch.half)


STAY_IN_FILES = {
    "casts": lambda x, y: x.bfloat16().half(),
    "rows": lambda x, y: x.half().chunk(2)[1],
    "swapped halves": lambda x, y: torch.cat(x.chunk(2)[::-1]),
    "joined": lambda x, y: torch.cat([x.half(), y[5:].half()], -2).bfloat16(),
    "experts": lambda x, y: torch.cat([torch.stack([x, y]), torch.stack([y, x])], 1),
    "interleaved": lambda x, y: torch.stack([x.view(4, -1), y.view(4, -1)], 1),
    "heads": lambda x, y: x.half().view(2, 4, 16, -1).transpose(0, 1).reshape(128, -1),
    "bytes": lambda x, y: x[1:].view(torch.uint8).clone(),
    "an edit that changes nothing": lambda x, y: edited_to_what_it_was(x),
    "an edit of the original": lambda x, y: edited_after_a_copy(x),
    "inner tensors": lambda x, y: TwoTensor(x, y).half().b,
}
ARE_COMPUTED = {
    "transposed": lambda x, y: x.half().T.contiguous(),
    "strides that are kept": lambda x, y: x.half().T.float(),
    "columns": lambda x, y: torch.cat([x.half(), y.half()], 1),
    "two dtypes": lambda x, y: torch.cat([x.half(), y]),
    "integers": lambda x, y: (x.half() * 9).to(torch.int8),
    "bytes of a cast": lambda x, y: x.half().view(torch.uint8).clone(),
    "every third row": lambda x, y: x.half()[5::3] + y.bfloat16()[5::3],
    "an edit": lambda x, y: edited(x),
    "an output": lambda x, y: torch.neg(y.half(), out=x.half()),
    "numpy": lambda x, y: torch.from_numpy(x.half().numpy().copy()),
    "an edit through numpy": lambda x, y: edited_through_numpy(x),
    "a list": lambda x, y: torch.tensor(x.half()[7].tolist()),
    "an address": lambda x, y: by_its_address(x),
    "a subclass": lambda x, y: (TwoTensor(x.half(), y.half()) * 2).b,
    "comparisons": lambda x, y: torch.tensor([x.half().equal(x.half()), x.half().equal(y.half())]),
}


@pytest.fixture
def checkpoint(tmp_path):
    save_file({"x": torch.randn(128, 256), "y": torch.randn(128, 256)}, tmp_path / "model.safetensors")
    return Checkpoint(tmp_path)


@pytest.mark.parametrize("name", STAY_IN_FILES | ARE_COMPUTED)
def test_a_conversion_gives_its_values_and_is_located_if_they_are_in_the_file(checkpoint, name):
    convert, deferred = (STAY_IN_FILES | ARE_COMPUTED)[name], Deferred(allowance=1 << 30)
    expected = convert(*map(read, checkpoint.tensors.values()))
    with deferred.tracking():
        result = convert(*map(deferred.tensor, checkpoint.tensors.values()))
    stored = deferred.locate(result)
    assert bool(stored) == (name in STAY_IN_FILES) and result.stride() == expected.stride()
    assert not stored or not differences({name: read(stored)}, {name: expected})
    for storage in deferred.blanks():
        deferred.fill(storage)
    assert not differences({name: result}, {name: expected})


def test_what_is_computed_beyond_the_allowance_goes_to_scratch_files(checkpoint):
    stored = checkpoint.tensors["x"]
    deferred = Deferred(allowance=2 * stored.nbytes)
    with deferred.tracking():
        x = deferred.tensor(stored)
        results = [x.T * number for number in range(3)]
        del results[0]
        results.append(x.T * 3)
    assert [bool(scratch.block_under(each.untyped_storage())) for each in results] == [False, True, False]
    for number, result in enumerate(results, 1):
        assert torch.equal(result, read(stored).T * number) and result.stride() == (1, 256)
