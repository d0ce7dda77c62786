"""Compressed weights give the same bits, wherever they lie and whatever happens to them."""

import copy
import gc
import random

import pytest
import torch
from torch import nn

import aimdo
from tests.backends.fake_kernels import give_gather_kernel
from tests.streaming.test_slices import Mixture
from tests.support import Chain, allow, counting, keep_resident, offloaded, on_meta, saved, streamer_of, uploads

LAYERS = 16
RATIO = 0.655  # of uniform values


def width(pager):
    """The twins are slow, and a GPU's pages are large."""
    return 128 if pager.device == "cpu" else 1024


class Everything(aimdo.policy.MRU):
    def choose_compressed(self, weights, costs):
        return weights


@pytest.fixture(autouse=True)
def forced(request, monkeypatch):
    back_end = getattr(request.node, "callspec", None) and request.node.callspec.params.get("back_end")
    if back_end == "fake":
        give_gather_kernel(driver := request.getfixturevalue("driver"), monkeypatch)
        driver.granularity = 16 << 10
    if back_end:
        aimdo.init(request.getfixturevalue("pager").device, compress=True, host_budget="1GiB")


@pytest.fixture
def size(pager):
    """That of a layer."""
    return 2 * width(pager) ** 2


class Pair:
    """An offloaded model that has been compressed, and an ordinary one."""

    def __init__(self, pager, share=0.5, path=None, dtype=torch.bfloat16, layers=LAYERS, steps=4, wider=1):
        columns = wider * width(pager)
        self.pager, self.reference = pager, Chain(layers, columns).to(dtype)
        self.model = on_meta(Chain, layers, columns).to(dtype) if path else copy.deepcopy(self.reference)
        aimdo.offload(self.model, weights=path and saved(self.reference, path), device=pager.device)
        keep_resident(pager, share)
        self.reference.to(pager.device)
        self.x = torch.randn(2, columns, device=pager.device, dtype=dtype)
        self.agree(steps)

    def agree(self, steps=1):
        expected = self.reference(self.x)
        for _ in range(steps):
            assert torch.equal(self.model(self.x), expected)
        self.pager.check()

    def count(self):
        return sum(layer.weight.aimdo_use.weight.encoding.is_compressed for layer in self.model.layers)


def test_more_fits_and_the_rest_is_sent_in_fewer_bytes(pager, size):
    pair = Pair(pager, share=0.25)
    stats = pager.stats()
    resident = round(stats.compressed_bytes / RATIO / size)
    assert resident >= 5 and stats.compressed_bytes <= stats.resident_bytes <= 0.25 * pager.vbars[0].size
    assert uploads(pager, pair.agree) == pytest.approx((LAYERS - resident) * RATIO * size, rel=0.02)
    assert stats.host_bytes == LAYERS * size + stats.compressed_host_bytes
    assert stats.compressed_host_bytes == pytest.approx((LAYERS - resident) * RATIO * size, rel=0.02)
    answers = [pager.why(f"layers.{at}.weight") for at in range(LAYERS)]
    assert sum("is resident, compressed to" in each for each in answers) == resident
    assert sum("streamed compressed" in each for each in answers) == LAYERS - resident
    assert "of which compressed" in str(pager)


def test_resident_weights_are_compressed_where_they_lie_and_need_no_copy(pager, size):
    pair = Pair(pager, share=0.9, steps=1)
    pair.agree(3)
    assert 0 < pair.count() < LAYERS and uploads(pager, pair.agree) == 0
    assert pager.stats().uploaded_bytes < 3 * LAYERS * size and not pager.stats().compressed_host_bytes


def test_compressing_in_place_uploads_only_what_was_absent(pager, size):
    aimdo.init(pager.device, compress=False)
    pair, view = Pair(pager), pager.vbars[0]
    absent = uploads(pager, pair.agree)
    aimdo.init(pager.device, compress=True)
    timed = size * (pager.device != "cpu" or not pager._device.backend.is_ram)
    assert uploads(pager, pair.agree) <= 2 * absent + timed + 4 * size  # to be counted, to be used, and ahead
    assert pair.count() == LAYERS and pager.vbars == [view]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_floats(pager, dtype):
    assert Pair(pager, dtype=dtype, layers=12).count() == 12


@pytest.mark.parametrize("policy", ["spread", "watermark", "lru"])
def test_other_policies_compress_nothing(pager, policy):
    pager.policy = policy
    assert not Pair(pager, layers=4).count()


def test_nothing_is_compressed_if_all_fits_or_if_it_is_forbidden(pager):
    assert not Pair(pager, share=None, layers=4).count()
    aimdo.init(pager.device, compress=False, policy=Everything)
    assert not Pair(pager, layers=4).count()


def test_without_kernels_auto_leaves_it_off(host):
    assert not Pair(host, steps=10).count()


@pytest.mark.parametrize("share", [0.8, 0.85, 0.9, 0.95])
def test_a_model_that_fits_once_it_is_compressed_settles(pager, size, share):
    wider = 1 if pager.device == "cpu" else 4  # on a GPU, torch takes at least 20 MiB to unpack a weight
    pair = Pair(pager, share=None, layers=8, steps=1, wider=wider)
    allow(pager, int(share * 8 * size * wider**2))
    pair.agree(10)
    counts = {pair.agree() or pair.count() for _ in range(12)}
    assert len(counts) == 1 and 0 not in counts


def test_it_follows_the_room_and_the_settings(pager, size):
    pair, (vbar,) = Pair(pager), pager.vbars
    vbar.set_watermark(vbar.size)
    pair.agree(2)
    assert not pair.count() and pager.stats().host_bytes == LAYERS * size and not uploads(pager, pair.agree)
    keep_resident(pager, 0.9)
    pair.agree(3)
    some = pair.count()
    keep_resident(pager, 0.4)
    pair.agree(2)
    assert 0 < some < pair.count() == LAYERS
    aimdo.init(pager.device, compress=False)
    pair.agree()
    assert not pair.count() and not pager.stats().compressed_host_bytes


@pytest.mark.parametrize("room", [0, 3])
def test_packed_copies_count_against_host_budget(pager, size, room):
    limit = int((LAYERS + room * RATIO + 0.1) * size)
    aimdo.init(pager.device, host_budget=limit)
    pair = Pair(pager, share=0.25)
    stats = pager.stats()
    assert stats.host_bytes <= limit and round(stats.compressed_host_bytes / RATIO / size) == room
    aimdo.init(pager.device, host_budget=LAYERS * size)
    assert not pager.stats().compressed_host_bytes and pair.count() == LAYERS
    pair.agree(2)


@pytest.mark.parametrize("layers_of_ram", [12, 64])
def test_packed_copies_take_the_place_of_what_files_can_give_back(pager, size, tmp_path, layers_of_ram):
    aimdo.init(pager.device, host_budget=layers_of_ram * size)
    pair = Pair(pager, share=0.25, path=tmp_path / "m", steps=8)
    before = pager.stats()
    pair.agree()
    assert before.host_bytes < min(LAYERS * 0.9, layers_of_ram) * size and before.compressed_host_bytes > 6 * size
    assert pager.stats().read_bytes == before.read_bytes
    aimdo.release(pair.model)
    assert pager.stats().host_bytes == 0
    pair.agree(2)


def merge(model):
    for layer in model.layers[::3]:
        down = torch.full([4, layer.in_features], 0.01).to(layer.weight)
        layer.weight.addmm_(down.t(), down)


def assign(model):
    model.layers[5].weight.data = model.layers[5].weight * 3


EDITS = {
    "merge": merge,
    "assignment": assign,
    "state dict": lambda model: [value.mul_(300) for value in model.state_dict().values()][:0],
    "load": lambda model: model.load_state_dict({key: value / 2 for key, value in model.state_dict().items()}),
    "view": lambda model: model.layers[-1].weight[3, 5:9].fill_(7),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("source", ["ram", "file"])
def test_an_edit_is_kept_and_compressed_in_time(pager, tmp_path, edit, source):
    pair = Pair(pager, layers=12, path=tmp_path / "m" if source == "file" else None)
    assert pair.count() == 12
    EDITS[edit](pair.model), EDITS[edit](pair.reference)
    pair.agree(7)
    assert pair.count() == 12
    restored = aimdo.restore(pair.model).state_dict()
    assert all(torch.equal(value.cpu(), restored[key]) for key, value in pair.reference.state_dict().items())


def test_a_model_that_is_edited_again_and_again_is_soon_left_alone(pager):
    pair, counts = Pair(pager, layers=8), []
    for _ in range(10):
        merge(pair.model), merge(pair.reference)
        pair.agree(3)
        counts.append(pair.count())
    assert sum(map(bool, counts)) <= 2


def test_gradients_pass_through(pager):
    pair = Pair(pager, layers=8)
    with torch.enable_grad():
        x = pair.x.requires_grad_()
        ours, plain = (
            torch.autograd.grad(m(x).sum(), [x, m.layers[2].weight]) for m in (pair.model, pair.reference)
        )
    assert pair.count() and all(map(torch.equal, ours, plain))


def test_a_compiled_model(pager):
    pair = Pair(pager, layers=8, steps=0)
    pair.model, pair.reference = (
        torch.compile(each, backend="aot_eager") for each in (pair.model, pair.reference)
    )
    pair.agree(4)
    assert pair.count() == 8


def test_an_evicted_model_is_packed_again_as_it_arrives(pager):
    pair = Pair(pager, share=0.75)
    pager.vbars[0].evict("1GiB")
    pair.agree(3)
    assert pair.count() and not uploads(pager, pair.agree) and not pager.stats().compressed_host_bytes


def test_copies_and_dropped_models(pager):
    pair = Pair(pager, layers=8)
    twin = copy.deepcopy(pair.model)
    assert pager.stats().compressed_host_bytes and torch.equal(twin(pair.x), pair.reference(pair.x))
    del pair, twin
    gc.collect()
    stats = pager.stats()
    assert (stats.host_bytes, stats.compressed_host_bytes, stats.resident_bytes) == (0, 0, 0)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        values = 0.02 * torch.randn(301, 517)
        values[::7, ::5] = torch.tensor([torch.nan, torch.inf, -0.0, 1e-40]).repeat(26)
        self.odd, self.turned = nn.Parameter(values.bfloat16()), nn.Parameter(values.half().t())
        self.noise = nn.Parameter(torch.randint(256, [1 << 18], dtype=torch.uint8).view(torch.bfloat16))
        self.wide = nn.Parameter(values.double())
        self.offset = nn.Parameter(values.bfloat16().flatten()[3:])

    def forward(self):
        views = self.odd[7:9], self.odd[300, 500:], self.odd.t(), self.odd[:0], self.turned[::3, 1::2]
        return [each.clone().contiguous().view(torch.uint8) for each in (*self.parameters(), *views)]


@pytest.mark.parametrize("share", [0, None])
def test_odd_weights_and_views_and_what_would_not_shrink(pager, share):
    pager.policy = Everything()
    model, reference = offloaded(pager, Odd(), share)
    for _ in range(4):
        assert all(map(torch.equal, model(), reference()))
    chosen = {name for name, each in model.named_parameters() if each.aimdo_use.weight.encoding.is_compressed}
    assert chosen - {"offset"} == {"odd", "turned"}


@pytest.mark.parametrize("how", ["modules", "integer", "index", "index_select"])
@pytest.mark.parametrize("share", [0.25, 0.7])
def test_experts(pager, monkeypatch, how, share):
    pager.policy = type("Auto", (type(pager.policy),), {"choose_compressed": Everything.choose_compressed})()
    monkeypatch.setattr("tests.streaming.test_slices.D", width(pager) // 2)
    model, reference = offloaded(pager, Mixture(how), share)
    x, rng = torch.randn(3, width(pager) // 2, device=pager.device), random.Random(0)
    for step in range(40):
        route = rng.choices(range(8), k=3)
        assert torch.equal(model(x, route), reference(x, route))
        if step == 20:
            for each in *model.parameters(), *reference.parameters():
                each[1].mul_(2)
    assert all(each.aimdo_use.weight.encoding.is_compressed for each in model.parameters())
    assert pager.stats().compressed_bytes


@pytest.mark.parametrize("share", [0, 0.75])
def test_verify_finds_damage_to_packed_bytes(pager, monkeypatch, share):
    pair = Pair(pager, share or 0.25)
    monkeypatch.setattr(streamer_of(pager), "_verifies", True)
    monkeypatch.setattr(pager._device, "has_silent_hits", False)
    pair.agree()
    weights = [layer.weight.aimdo_use.weight for layer in pair.model.layers]
    weight = next(each for each in weights if each.encoding.is_compressed and each.region.resident == bool(share))
    backend, noise = pager._device.backend, torch.full([64], 85, dtype=torch.uint8)
    backend.synchronize()
    if share:
        backend.upload(weight.region.address + weight.encoding.skew, noise.data_ptr(), 64, 0)
    else:
        aimdo.backends.platforms.base.bytes_at(weight.encoding.copy.address, 64)[:] = noise.numpy().data
    with pytest.raises(aimdo.DriverError, match=f"{weight.name}.* differs"):
        pair.agree(2)
    pair.agree()


def test_no_room_to_unpack_makes_the_model_plain(pager, monkeypatch):
    pair = Pair(pager)

    def refuse(*arguments):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr("aimdo.storage.packer.temporary", refuse)
    with pytest.raises(torch.OutOfMemoryError):
        pair.agree()
    pair.agree(8)
    assert not pair.count() and not pager.stats().pinned_pages


def test_a_steady_step_does_not_wait(pager):
    pair = Pair(pager, share=0.25)
    with counting(pager._device.backend, "synchronize", "download", "lock_host", "map") as calls:
        for _ in range(3):
            pair.model(pair.x)
    assert not calls


@pytest.mark.parametrize(
    "answer", [lambda weights: weights * 2, lambda weights: ["a name"], lambda weights: 1 / 0]
)
def test_a_wrong_answer_names_the_policy(host, answer):
    host.policy = type(
        "Wrong", (Everything,), {"choose_compressed": lambda self, weights, costs: answer(weights)}
    )()
    with pytest.raises(aimdo.PolicyError, match=r"Wrong\.choose_compressed"):
        Pair(host, layers=2)
    host.policy = "auto"


def test_check_policy_sees_a_wrong_choice():
    class Wrong(Everything):
        def choose_compressed(self, weights, costs):
            return [each for each in weights if each.compressed_bytes] * 2

    aimdo.check_policy(Everything)
    with pytest.raises(aimdo.PolicyError, match=r"with weights that can be compressed, .*choose_compressed"):
        aimdo.check_policy(Wrong)


def test_a_policy_sees_sizes_and_costs(host):
    seen = []
    host.policy = type(
        "Seeing", (Everything,), {"choose_compressed": lambda _, *given: seen.append(given) or given[0]}
    )()
    Pair(host, layers=4)
    (first, *_), costs = seen[-1]
    assert first.is_compressed and first.compressed_bytes == pytest.approx(RATIO * first.nbytes, rel=0.02)
    assert (
        first.unpack_seconds > 0
        and costs.room == pytest.approx(2 * first.nbytes, rel=0.1)
        and costs.link_seconds > 0
    )


def test_the_setting_is_checked(host):
    with pytest.raises(TypeError, match="None, True or False"):
        aimdo.init("cpu", compress="no")
