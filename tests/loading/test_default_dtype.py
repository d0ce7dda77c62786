"""The default dtype of one thread gives what torch's own default dtype gives."""

import threading

import numpy
import pytest
import torch
from torch import nn

from aimdo.loading.default_dtype import default_dtype
from tests.models.comparison import differences


def asks_early():
    dtype = torch.get_default_dtype()
    return torch.arange(999).to(dtype) * 0.1


def uses_both_constructors():
    return torch.Tensor([0.1]), torch.FloatTensor([0.1]), torch.from_numpy(numpy.ones(2, "f")), torch.Tensor([0.3])


def says_float32_after_asking():
    return torch.ones(2, dtype=torch.get_default_dtype()), torch.ones(2, dtype=torch.float32)


MAKERS = [
    lambda: (torch.ones(2), torch.eye(2), torch.full((2,), 0.1), torch.full((2,), 1), torch.zeros(2, dtype=int)),
    lambda: (torch.arange(999), torch.arange(999.0), torch.arange(0, 9, 0.01), torch.linspace(0, 99, 999)),
    lambda: (torch.logspace(0, 2, 9), torch.hann_window(99), torch.scalar_tensor(0.1), torch.tril_indices(2, 2)),
    lambda: (torch.arange(999) / 7, torch.arange(999) * 0.1, 1e4 ** torch.arange(3), torch.arange(999).sin()),
    lambda: (1 / torch.arange(1, 999), 0.1 - torch.arange(999), torch.arange(999) / torch.arange(1, 1000)),
    lambda: (torch.arange(999) // 7, torch.arange(999).float() / 7, torch.arange(999).to(torch.float32) / 7),
    lambda: (torch.tensor([[0.1, 1]]), torch.tensor(0.1), torch.tensor([]), torch.as_tensor((0.1,))),
    lambda: (torch.tensor([1]), torch.tensor(numpy.ones(2, "f")), torch.tensor([numpy.float64(0.1)])),
    lambda: (torch.tensor(data=[0.1]), torch.tensor([0.1], dtype=torch.float32), torch.tensor(range(3))),
    lambda: (torch.where(torch.arange(3) > 1, 0.1, 0), torch.where(torch.arange(3) > 1, torch.arange(3), 0.1)),
    lambda: (torch.where(torch.arange(3) > 1, 1, 0), torch.where(torch.arange(3) > 1, torch.ones(3).float(), 0.1)),
    lambda: (torch.Tensor(2, 3).fill_(0.1), torch.FloatTensor(2, 3).fill_(0.1), torch.LongTensor([1])),
    lambda: (torch.rand(9), torch.randn(99), torch.normal(0, 1, (9,)), torch.randint(9, (9,)), torch.randperm(9)),
    lambda: (torch.ones(2).float().to(torch.get_default_dtype()), torch.ones(2).type_as(torch.ones(2).float())),
    lambda: nn.Linear(9, 9, dtype=torch.get_default_dtype()).weight,
    asks_early,
    uses_both_constructors,
    says_float32_after_asking,
]


def made(make):
    torch.manual_seed(0)
    result = make()
    return dict(enumerate(result if isinstance(result, tuple) else [result]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("make", MAKERS, ids=range(len(MAKERS)))
def test_tensors_are_those_of_torchs_own_default(make, dtype):
    with default_dtype(lambda: dtype):
        found = made(make)
    torch.set_default_dtype(dtype)
    try:
        expected = made(make)
    finally:
        torch.set_default_dtype(torch.float32)
    assert not differences(found, expected)


def test_other_threads_keep_theirs():
    seen = []
    with default_dtype(lambda: torch.float16):
        thread = threading.Thread(target=lambda: seen.append(torch.ones(1).dtype))
        thread.start()
        thread.join()
        seen.append(torch.ones(1).dtype)
    assert seen == [torch.float32, torch.float16]
