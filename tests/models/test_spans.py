"""The bytes that a view covers."""

import itertools

import pytest
import torch

from aimdo.models.spans import extent


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.complex64])
def test_the_extent_reaches_from_the_first_value_to_the_last_whatever_the_strides(dtype):
    values, places = torch.empty(64, dtype=dtype), torch.arange(64)
    for rank in range(4):
        shapes, strides = (itertools.product(each, repeat=rank) for each in ((0, 1, 3), (0, 1, 3, 9)))
        for shape, stride in itertools.product(shapes, strides):
            used = places.as_strided(shape, stride, 2).flatten().tolist()
            count = max(used) - min(used) + 1 if used else 0
            assert extent(values.as_strided(shape, stride, 2)) == count * dtype.itemsize, (shape, stride)
