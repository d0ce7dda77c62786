"""An operation on a weight gives the bits, the flags and the edits that it gives on a plain tensor."""

import copy
import pickle
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import aimdo
from aimdo.models.tensor import WeightTensor
from tests.support import offloaded, run_child, uploads

D = 64
VECTOR = 1 << 16  # the shortest that is paged


def weights(pager, *values, trainable=False):
    """Those values as offloaded parameters, and as plain ones."""
    pair = offloaded(pager, nn.ParameterList(nn.Parameter(value, trainable) for value in values))
    assert all(type(each) is WeightTensor for each in pair[0])
    return pair


def assert_same(ours, plain):
    assert (ours.dtype, ours.requires_grad) == (plain.dtype, plain.requires_grad) and torch.equal(ours, plain)


COMPOSITES = {
    "einsum": lambda x, w: torch.einsum("bi,oi->bo", x, w),
    "tensordot": lambda x, w: torch.tensordot(x, w, 1),
    "bilinear": lambda x, w: functional.bilinear(x, x, w[None]),
    "addbmm": lambda x, w: torch.addbmm(x, x[None], w[None]),
    "multi_dot": lambda x, w: torch.linalg.multi_dot([x, w, w]),
    "cov": lambda x, w: torch.cov(w),
    "cdist, which stays in float32": lambda x, w: torch.cdist(x, w),
    "pinverse": lambda x, w: torch.pinverse(w),
    "svdvals": lambda x, w: torch.linalg.svdvals(w),
    "eigvalsh": lambda x, w: torch.linalg.eigvalsh(w),
    "cond": lambda x, w: torch.linalg.cond(w),
    "the nuclear norm": lambda x, w: torch.linalg.matrix_norm(w, "nuc"),
    "a batch of one": lambda x, w: x.view(8, 8, D) @ w[None],
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("cast", [False, True], ids=["float32", "autocast"])
def test_a_composite_operation_gives_the_plain_bits(pager, mode, cast):
    (ours,), (plain,) = weights(pager, torch.randn(D, D))
    x = torch.randn(D, D, device=pager.device, requires_grad=True)
    for name, operation in COMPOSITES.items():
        with mode(), torch.autocast(x.device.type, torch.bfloat16, enabled=cast):
            found, expected = operation(x, ours), operation(x, plain)
        assert found.dtype == expected.dtype and torch.equal(found, expected), name


def test_autocast_stays_off_below_a_mode_as_it_does_for_plain_tensors(pager):
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    (ours,), (plain,) = weights(pager, torch.randn(D, D))
    x = torch.randn(D, D, device=pager.device)
    with torch.autocast(x.device.type, torch.bfloat16), Passing():
        assert_same(COMPOSITES["bilinear"](x, ours), COMPOSITES["bilinear"](x, plain))


@pytest.mark.parametrize(
    "operation", [torch.det, lambda w: w.prod(1), lambda w: w[:4, :9].cumprod(1)], ids=["det", "prod", "cumprod"]
)
def test_a_derivative_takes_the_plain_formula(pager, operation):
    pair = weights(pager, 1 + torch.randn(D, D) / 8, trainable=True)
    with torch.enable_grad():
        assert_same(*(torch.autograd.grad(operation(weight).sum(), weight)[0] for (weight,) in pair))


def test_a_weight_that_is_used_twice_under_autocast_gets_the_plain_gradient(pager):
    pair, x = offloaded(pager, nn.Linear(D, D)), torch.randn(5, D, device=pager.device)
    for layer in pair:
        with torch.enable_grad(), torch.autocast(x.device.type, torch.bfloat16):
            layer(layer(x).tanh()).sum().backward()
    for ours, plain in zip(*(layer.parameters() for layer in pair), strict=True):
        assert_same(ours.grad, plain.grad)


@pytest.mark.parametrize("use", [lambda layer, x: layer(x), lambda layer, x: x @ layer.weight, None])
def test_without_grad_autocast_keeps_no_cast_copy(pager, use):
    layer, _ = offloaded(pager, nn.Linear(D, D, bias=False))
    use, x = use or (lambda layer, x: torch.addmm(x, x, layer.weight)), torch.randn(D, D, device=pager.device)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert use(layer, x).any()
        layer.weight.data.zero_()  # a cached copy would hide this
        assert torch.equal(use(layer, x), use(copy.deepcopy(layer), x)) and torch.is_autocast_cache_enabled()


def test_transforms_give_the_plain_bits(pager):
    pair, x = offloaded(pager, nn.Linear(D, D).requires_grad_(False)), torch.randn(3, D, device=pager.device)
    for transform in (
        lambda f: torch.func.jvp(f, (x,), (x,))[1],
        lambda f: torch.func.vmap(f)(x),
        lambda f: torch.func.jacrev(f)(x[0]),
    ):
        for scale in lambda layer: 1, lambda layer: torch.linalg.svdvals(layer.weight):
            assert_same(*(transform(lambda x, f=layer, s=scale: f(x) * s(f)) for layer in pair))


@pytest.mark.parametrize("base", [TorchFunctionMode, TorchDispatchMode])
def test_a_mode_gets_the_weight_and_not_its_memory(pager, base):
    def handle(mode, func, types, args=(), kwargs=None):
        seen.extend(each for each in args if isinstance(each, torch.Tensor) and each.shape == (D, D))
        return func(*args, **kwargs or {})

    (layer, _), x, seen = offloaded(pager, nn.Linear(D, D)), torch.ones(D, device=pager.device), []
    with type("Keeping", (base,), {"__torch_function__": handle, "__torch_dispatch__": handle})():
        layer(x)
    assert seen and all(type(each) is WeightTensor for each in seen)


def test_a_weights_tangent_counts_without_grad(pager):
    pair, x = offloaded(pager, nn.Linear(D, D)), torch.randn(D, device=pager.device)

    def tangent(layer):
        with forward_ad.dual_level():
            dual = {"weight": forward_ad.make_dual(layer.weight, torch.ones_like(layer.weight))}
            return forward_ad.unpack_dual(torch.func.functional_call(layer, dual, x)).tangent

    assert_same(*map(tangent, pair))


@pytest.mark.parametrize("detach", [torch.detach_, lambda weight: weight.detach_()])
def test_a_weight_that_is_detached_in_place_takes_no_gradient(pager, detach):
    (weight,), _ = weights(pager, torch.randn(D, D), trainable=True)
    x = torch.ones(D, D, device=pager.device)
    x @ weight
    detach(weight)
    with torch.enable_grad():
        assert not (x @ weight).requires_grad


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_trace_holds_the_programs_own_operations(pager):
    (ours,), (plain,) = weights(pager, torch.randn(D, D))
    traced = torch.jit.trace(lambda weight: weight.max(0)[0], ours, check_trace=False)
    assert_same(traced(plain.T), plain.T.max(0)[0])


def test_an_operation_keeps_no_argument_alive(pager):
    (ours,), _ = weights(pager, torch.randn(D, D))
    for operation in torch.mm, torch.add:
        x = torch.randn(D, D, device=pager.device)
        operation(x, ours)
        reference, x = weakref.ref(x), None
        assert reference() is None


def test_a_conjugated_or_negated_view_is_a_view(pager):
    pair = weights(pager, torch.randn(D, D, dtype=torch.complex64), torch.randn(D, D, dtype=torch.cfloat).conj())
    for model in pair:
        conjugated, negated = model[0].mH, model[0].conj().imag
        assert conjugated.is_conj() and negated.is_neg() and conjugated._base is model[0]
        conjugated[3].mul_(1 + 2j)
        negated[5].copy_(torch.arange(D))
        model[1][7].add_(1j)
    aimdo.release(pair[0])
    assert_same(*(model[0].mH @ model[1] for model in pair))
    assert_same(*(torch.linalg.pinv(model[0]) for model in pair))
    assert_same(*(torch.compile(lambda w: w.conj() * 2j, backend="aot_eager")(model[0]) for model in pair))
    for ours, plain in zip(aimdo.restore(pair[0]), pair[1], strict=True):
        assert torch.equal(ours, plain.cpu())


CARRIED = {
    "an absolute offset": lambda w: torch.as_strided_copy(w[1:], [3], [2], 5),
    "an absolute offset to write at": lambda w: torch.as_strided_scatter(w[1:], w[0, :3] * 2, [3], [1], D + 2),
    "new": lambda w: w.data.new(2, 3).zero_(),
    "new_tensor": lambda w: w.new_tensor([1, 2]),
    "is_shared": lambda w: torch.tensor(w.is_shared()),
    "an attribute, pickled": lambda w: pickle.loads(pickle.dumps(w)).note,
}


def test_a_weight_carries_what_a_plain_parameter_does(pager):
    pair = [nn.Linear(D, D, dtype=torch.bfloat16, device=pager.device) for _ in "12"]
    pair[1].load_state_dict(pair[0].state_dict())
    for layer in pair:
        layer.weight.note, layer.weight.grad_dtype = torch.ones(2), torch.float32
    aimdo.offload(pair[0], device=pager.device)
    for name, read in CARRIED.items():
        ours, plain = (read(layer.weight) for layer in pair)
        assert (ours.dtype, ours.device) == (plain.dtype, plain.device) and torch.equal(ours, plain), name
    with torch.enable_grad():
        for layer in pair:
            layer(layer.bias.detach()).sum().backward()
    assert_same(*(layer.weight.grad for layer in pair))


def test_an_edit_from_an_overlapping_view_is_refused_as_it_is_for_a_plain_tensor(pager):
    pair = weights(pager, torch.randn(D, D))
    for (weight,) in pair:
        with pytest.raises(RuntimeError, match="single memory location"):
            weight[1:].add_(weight[:-1])
        weight[5:7, 1:].add_(weight[9, 1:])
    aimdo.release(pair[0])
    assert all(map(torch.equal, *pair))


def test_a_weight_knows_its_own_aliases(pager):
    (first, second), _ = weights(pager, torch.randn(D, D), torch.randn(D, D))
    assert first.is_set_to(first.data) and not first.is_set_to(second) and not first.is_set_to(first.T)


@torch.library.custom_op("tests::doubles_undeclared", mutates_args=())
def doubles_undeclared(x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    target.mul_(2)
    return x.clone()


UNDECLARED_EDITS = {
    "batch_norm": lambda x, *stats: functional.batch_norm(x, *stats, training=True),
    "instance_norm": lambda x, *stats: functional.instance_norm(x.T[None], *stats),
    "native_batch_norm": lambda x, *stats: torch.native_batch_norm(x, None, None, *stats, True, 0.1, 1e-5),
    "update_stats": lambda x, *stats: torch.batch_norm_update_stats(x, *stats, 0.1),
    "a custom operator": lambda x, mean, variance: doubles_undeclared(x, variance),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("edit", UNDECLARED_EDITS.values(), ids=UNDECLARED_EDITS)
def test_an_edit_that_no_schema_declares_survives_eviction(pager, edit, mode):
    pair = weights(pager, torch.zeros(VECTOR), torch.ones(VECTOR))
    x = torch.randn(4, VECTOR, device=pager.device) + 5
    for stats in pair:
        with mode():
            edit(x, *stats)
    aimdo.release(pair[0])
    assert all(map(torch.equal, *pair)) and not pair[1][1].eq(1).all()


def test_statistics_that_are_only_read_stay_resident(pager):
    stats, _ = weights(pager, torch.zeros(VECTOR), torch.ones(VECTOR))
    x = torch.randn(4, VECTOR, device=pager.device)
    assert [bool(uploads(pager, lambda: functional.batch_norm(x, *stats))) for _ in "12"] == [True, False]


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "resize",
    [
        lambda w, x: w.addbmm_(x.new_ones(1, 3, 2), x.new_ones(1, 2, D * D)),
        lambda w, x: torch.add(x, 1, out=w),
        lambda w, x: torch.add(x[:2], 1, out=w),
    ],
    ids=["larger", "another shape", "smaller"],
)
def test_an_operation_may_resize_the_parameter_that_it_writes(pager, resize):
    pair, x = weights(pager, torch.randn(1, D * D)), torch.randn(D, D, device=pager.device)
    with pytest.raises(RuntimeError, match=r"Assign to its \.data"):
        resize(pair[0][0].detach(), x)
    assert all(map(torch.equal, *pair))
    for (weight,) in pair:
        assert resize(weight, x) is weight
    aimdo.release(pair[0])
    assert all(map(torch.equal, *pair))


@torch.library.custom_op("tests::conjugates_lazily", mutates_args=["target"])
def conjugates_lazily(source: torch.Tensor, target: torch.Tensor) -> None:
    """As CUDA's `svd` does with its `out`."""
    target.copy_(source)
    torch._C._set_conj(target, True)


def test_an_operation_may_set_the_flags_of_the_parameter_that_it_writes(pager):
    pair = weights(pager, *torch.randn(2, D, D, dtype=torch.complex64).clone())
    for model in pair:
        conjugates_lazily(*model)
    aimdo.release(pair[0])
    assert pair[0][1].is_conj() and torch.equal(pair[0][1], pair[1][0].conj())


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")
def test_a_collective_edits_a_weight(tmp_path):
    child = run_child(
        """
        import os, sys, pytest, torch, aimdo
        from torch import distributed
        torch.set_num_threads(1)
        rank = int(os.fork() == 0)
        distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
        model = torch.nn.ParameterList(torch.full((512, 512), rank + 1.0) for _ in range(3))
        summed, sent, received = aimdo.offload(model.requires_grad_(False), device="cpu")
        distributed.all_reduce(summed)
        aimdo.release(model)
        distributed.broadcast(received, 1)
        with pytest.raises(RuntimeError, match="Receive into an ordinary tensor"):
            distributed.recv(sent, 1 - rank)
        works = [distributed.isend(sent, 1 - rank)]
        aimdo.release(model)
        works.append(distributed.irecv(other := torch.empty(512, 512), 1 - rank))
        [work.wait() for work in works]
        assert [each.unique().item() for each in (summed, received, other)] == [3, 2, 2 - rank]
        distributed.barrier()
        os._exit(0) if rank else print(os.wait()[1])
        """,
        tmp_path / "store",
        timeout=60,
        GLOO_SOCKET_IFNAME="lo",
    )
    assert (child.returncode, child.stdout.split()[-1:]) == (0, ["0"]), child.stderr
