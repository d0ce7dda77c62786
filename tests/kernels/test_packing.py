"""The lossless format: its twin against every kind of bits, and its kernels against the twin."""

import random

import pytest
import torch

from aimdo.backends.host import HostBackend
from aimdo.kernels.gather import Gather, How
from aimdo.kernels.packed_format import KINDS, TILE, Format
from aimdo.kernels.packing import Packing
from aimdo.streaming.address_table import ON_HOST, PACKED
from tests.support import run_child

HOST = HostBackend()


def any_bits(count, dtype):
    return torch.randint(256, [count * dtype.itemsize], dtype=torch.uint8).view(dtype)


def special(count, dtype):
    info = torch.finfo(dtype)
    values = torch.tensor([0, torch.nan, torch.inf, info.max, info.tiny, info.tiny / 4, 1]).to(dtype)
    return torch.cat([values, -values])[torch.randint(2 * len(values), [count])]


VALUES = {
    "normal": lambda count, dtype: (0.02 * torch.randn(count)).to(dtype),
    "any bits": any_bits,
    "special": special,
    "zeros": lambda count, dtype: torch.zeros(count, dtype=dtype),
    "pruned": lambda count, dtype: (torch.randn(count) * (torch.rand(count) < 0.5)).to(dtype),
    "many scales": lambda count, dtype: (torch.randn(count) * 2.0 ** (torch.arange(count) // 700 % 23 - 20)).to(
        dtype
    ),
}


def samples(dtype, seed):
    """Yield the bytes of some parts. Each has runs of several kinds of values, so that tiles differ."""
    rng = random.Random(seed)
    for name in *VALUES, None, None, None:
        parts, count = (
            rng.choice([1, 1, 3]),
            rng.choice([TILE, TILE + 1, 8 * TILE, rng.randrange(TILE, 70 * TILE)]),
        )
        count += -count % 8 if parts > 1 else 0
        cuts = sorted(rng.sample(range(1, parts * count), 5))
        runs = [stop - start for start, stop in zip([0, *cuts], [*cuts, parts * count], strict=True)]
        values = torch.cat([VALUES[name or rng.choice(list(VALUES))](run, dtype) for run in runs])
        yield values.view(torch.uint8).view(parts, -1)


def fitted(backend, plain, dtype):
    format, counts = Format(KINDS[dtype], plain.shape[1]), plain.new_zeros(len(plain), 256, dtype=torch.int32)
    Packing(backend, format).count(plain.data_ptr(), counts)
    return format.fitted_to(counts.cpu().numpy())


def moved(backend, format, how, source):
    """Pack or unpack into the middle of some noise, which must stay as it is."""
    size = format.packed_size if how == "pack" else format.size
    noise = torch.randint(256, [len(source) * size + 128], dtype=torch.uint8).to(source.device)
    target = noise.clone()
    getattr(Packing(backend, format), how)(source.data_ptr(), target.data_ptr() + 64, len(source))
    assert torch.equal(target[:64], noise[:64]) and torch.equal(target[-64:], noise[-64:])
    return target[64:-64].view(len(source), size)


@pytest.mark.parametrize("dtype", KINDS, ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_any_values_come_back_with_the_same_bits(dtype, seed):
    for plain in samples(dtype, seed):
        format = fitted(HOST, plain, dtype)
        assert torch.equal(moved(HOST, format, "unpack", moved(HOST, format, "pack", plain)), plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_pattern_of_16_bits_comes_back(dtype):
    plain = torch.randperm(1 << 20).to(torch.int16).view(torch.uint8).view(1, -1)
    format = fitted(HOST, plain, dtype)
    assert format.packed_size > format.size
    assert torch.equal(moved(HOST, format, "unpack", moved(HOST, format, "pack", plain)), plain)


@pytest.mark.parametrize(
    ("dtype", "ratio"), [(torch.bfloat16, 0.672), (torch.float16, 0.86), (torch.float32, 0.836)]
)
def test_normal_values_shrink(dtype, ratio):
    format = fitted(HOST, VALUES["normal"](1 << 20, dtype).view(torch.uint8).view(1, -1), dtype)
    assert format.packed_size / format.size == pytest.approx(ratio, abs=0.002)
    assert KINDS[dtype].usual_ratio == pytest.approx(ratio, abs=0.005)


def test_values_other_than_those_counted_are_refused_if_they_do_not_fit():
    format = fitted(HOST, torch.zeros(1, 8 * TILE, dtype=torch.uint8), torch.bfloat16)
    with pytest.raises(RuntimeError, match="edited without torch"):
        moved(HOST, format, "pack", any_bits(8 * TILE, torch.uint8).view(1, -1))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", KINDS, ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_the_kernels_do_as_their_twins(cuda, dtype, seed):
    gpu = cuda._device.backend
    for plain in samples(dtype, seed):
        format = fitted(gpu, plain.cuda(), dtype)
        assert format == fitted(HOST, plain, dtype) and Packing(gpu, format).can_gather
        ours, twins = moved(gpu, format, "pack", plain.cuda()).cpu(), moved(HOST, format, "pack", plain)
        assert torch.equal(ours[:, : format.index_at], twins[:, : format.index_at])
        assert torch.equal(moved(HOST, format, "unpack", ours), plain)
        for packed in ours, twins:
            assert torch.equal(moved(gpu, format, "unpack", packed.cuda()).cpu(), plain)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", KINDS, ids=str)
def test_a_gather_finds_each_part_packed_or_plain_in_either_memory(cuda, dtype):
    gpu, plain = cuda._device.backend, VALUES["normal"](8 * (9 * TILE + 8), dtype).view(torch.uint8).view(8, -1)
    format = fitted(HOST, plain, dtype)
    packed = moved(HOST, format, "pack", plain)
    homes = [packed.cuda(), packed.pin_memory(), plain.cuda(), plain.pin_memory()]
    flags = [PACKED, PACKED - ON_HOST, 0, -ON_HOST]
    table = torch.tensor([homes[at % 4][at].data_ptr() + flags[at % 4] for at in range(8)], device="cuda")
    picks = torch.tensor([5, 0, 5, 7, 2, 0, 4], device="cuda")
    out, counts = homes[2].new_zeros(7, format.size), torch.zeros(8, 2, dtype=torch.int64).pin_memory()
    gather = Gather(How.PICKS, picks, 8, format.size)
    Packing(gpu, format).gather(gather, table.data_ptr(), counts.data_ptr(), out.data_ptr())
    assert torch.equal(out, homes[2][picks])
    assert counts[:, 1].tolist() == [0, 0, 0, 0, 0, format.packed_size, 0, format.size]


@pytest.mark.gpu
def test_the_kernel_does_not_write_past_the_room_that_was_counted():
    child = run_child("""
        import aimdo
        from tests.kernels.test_packing import *
        gpu = aimdo.init("cuda")._device.backend
        format = fitted(HOST, torch.zeros(1, 8 * TILE, dtype=torch.uint8), torch.bfloat16)
        moved(gpu, format, "pack", any_bits(8 * TILE, torch.uint8).view(1, -1).cuda())
    """)
    assert child.returncode and "edited without torch" in child.stdout + child.stderr
