"""The gather kernel against its twin, and the twin against torch's own indexing."""

import pytest
import torch

from aimdo.kernels.gather import Gather, How
from aimdo.streaming.address_table import ON_HOST
from tests.support import run_child

PARTS = 11


def gathers(size, device):
    for dtype in torch.int32, torch.int64:
        for count in 1, 7, 1500:
            picks = torch.randint(-PARTS, PARTS, [count], device=device).to(dtype)
            yield Gather(How.PICKS, picks, PARTS, size, wraps=True)
            yield Gather(How.ROWS, picks % PARTS, PARTS, size)
        yield Gather(How.ENDS, torch.randint(2, [PARTS], device=device).cumsum(0).to(dtype), PARTS, size)
    yield Gather(How.ALL, None, PARTS, size)


def by_the_twin(gather, parts):
    out = parts.new_zeros(gather.slots, gather.size)
    gather.in_torch(lambda part, row: row.copy_(parts[part]), out)
    return out


def test_the_twin_picks_as_torch_does():
    parts = torch.randint(1, 256, [PARTS, 9], dtype=torch.uint8)
    for gather in gathers(9, "cpu"):
        if gather.how is How.ENDS:
            expected = parts * (gather.indices.diff(prepend=torch.zeros(1)) > 0)[:, None]
        else:
            expected = parts if gather.how is How.ALL else parts[gather.indices]
        assert torch.equal(by_the_twin(gather, parts), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 6, 1000, 16384, 40000, 32769])
@pytest.mark.parametrize("skew", [0, 1, 2, 8])
def test_the_kernel_does_as_its_twin(cuda, size, skew):
    on_host = torch.randint(1, 256, [skew + PARTS * size], dtype=torch.uint8).pin_memory()[skew:].view(PARTS, size)
    parts = on_host.cuda()
    addresses = [parts[at].data_ptr() if at % 2 else on_host[at].data_ptr() - ON_HOST for at in range(PARTS)]
    table = torch.tensor(addresses, device="cuda")
    for gather in gathers(size, "cuda"):
        out, counts = parts.new_zeros(gather.slots, size), torch.zeros(PARTS, 2, dtype=torch.int64).pin_memory()
        gather.launch(cuda._device.backend, table.data_ptr(), counts.data_ptr(), out.data_ptr())
        assert torch.equal(out, by_the_twin(gather, parts))
        if gather.how is How.ROWS:
            assert counts.sum() == counts[0, 1] == out.nbytes
        elif gather.slots < 1024:
            used = [int(at in gather.routes()) for at in range(PARTS)]
            assert (counts % 2**32).tolist() == [[n, n * size * (at % 2 == 0)] for at, n in enumerate(used)]


@pytest.mark.gpu
def test_an_index_out_of_range_is_a_device_assertion_as_in_torch():
    child = run_child("""
        import torch, aimdo
        table = aimdo.offload(torch.nn.Embedding(4096, 128))
        print(table(torch.tensor([4096], device="cuda")).sum().item())
    """)
    assert child.returncode and "index out of range" in child.stdout + child.stderr
