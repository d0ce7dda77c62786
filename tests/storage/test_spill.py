"""`host_budget` holds for the weights that the user's files cannot replace."""

import copy
import errno
import gc
import itertools
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import aimdo
from aimdo.backends import platforms
from aimdo.backends.platforms import glibc_aio, ram
from aimdo.backends.platforms.base import Memory
from aimdo.storage import lender, scratch
from tests.support import (
    LAYER,
    Chain,
    assert_clean,
    counting,
    keep_resident,
    on_meta,
    reads,
    run_child,
    saved,
    streamer_of,
)
from tests.trust.rig import rigged
from tests.trust.test_signals import handlers, raises_with_a_signal_at  # noqa: F401

WIDTH, LAYERS = 128, 8
SIZE = 4 * WIDTH**2
BUDGET = 3 * SIZE

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="asks Linux")


@pytest.fixture(autouse=True)
def few_chunks(monkeypatch):
    monkeypatch.setattr("aimdo.storage.reader._FEWEST_SLOTS", 2)


def make(pager, path, source, host_budget=BUDGET, share=0, width=WIDTH):
    """Return an offloaded model and an ordinary one."""
    reference = Chain(LAYERS, width).to(torch.float16 if source == "converted" else torch.float32)
    model, weights = on_meta(Chain, LAYERS, width), None
    if source == "RAM":
        model = copy.deepcopy(reference)
    elif source == "mapped":
        torch.save(reference.state_dict(), path := path.with_suffix(".pt"))
        model.load_state_dict(torch.load(path, mmap=True), assign=True)
    else:
        weights = saved(reference, path)
    aimdo.offload(model, weights=weights, device=pager.device, host_budget=host_budget, page_size=2 << 20)
    keep_resident(pager, share)
    return model, reference.to(pager.device, torch.float32)


def assert_same(model, reference):
    like = reference.layers[0].bias
    x = torch.linspace(-1, 1, len(like)).to(like)[None]
    for _ in range(3):  # by the third call, weights are read ahead
        assert torch.equal(model(x), reference(x))


def assert_same_state(state, reference):
    assert all(torch.equal(state[key].cpu(), value.cpu()) for key, value in reference.state_dict().items())


def in_place(model):
    for layer in model.layers:
        layer.weight.mul_(0.5)


def by_rows(model):
    for layer in model.layers:
        layer.weight.data[3:5] = 0.25


def by_data(model):
    for layer in model.layers:
        layer.weight.data = layer.weight.data + 0.01


def by_loading(model):
    state = {key: torch.full(value.shape, 0.01) for key, value in model.named_parameters()}
    model.load_state_dict(state)


def by_state_dict(model):
    for value in model.state_dict().values():
        value.data.mul_(0.5)


def by_conversion(model):
    in_place(model), model.double(), model.float()


EDITS = [in_place, by_rows, by_data, by_loading, by_state_dict, by_conversion]


@pytest.mark.parametrize("source", ["RAM", "file", "converted", "mapped"])
def test_every_kind_of_edit_keeps_to_the_budget_round_after_round(pager, path, disk, source):
    model, reference = make(pager, path, source)
    originals, used = {each: each.read_bytes() for each in path.parent.glob("model.*")}, []
    for edit in EDITS * 2:
        assert pager.stats().host_bytes <= BUDGET
        edit(model), edit(reference)
        assert pager.stats().host_bytes <= BUDGET
        assert_same(model, reference)
        used.append(disk.used)
    assert 0 < max(used) <= 4 * LAYERS * SIZE and pager.stats().locked_bytes <= BUDGET
    assert_same(copy.deepcopy(model), reference)
    assert pager.stats().host_bytes <= BUDGET and all(each.read_bytes() == originals[each] for each in originals)
    assert_same_state(aimdo.restore(model).state_dict(), reference)
    del model
    gc.collect()
    pager.close()
    assert disk.used == 0


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("source", ["file", "converted"])
def test_the_first_edit_of_weights_in_files_keeps_to_the_budget(fake, path, source, edit):
    model, reference = make(fake, path, source)
    assert_same(model, reference)
    edit(model), edit(reference)
    assert fake.stats().host_bytes <= BUDGET
    assert_same(model, reference)
    save_file(model.state_dict(), path.with_name("new"))
    assert fake.stats().host_bytes <= BUDGET
    assert_same_state(load_file(path.with_name("new")), reference)


def test_channels_last_keeps_its_strides_in_scratch(pager):
    reference = nn.Sequential(*(nn.Conv2d(64, 64, 3) for _ in range(4)))
    model = aimdo.offload(copy.deepcopy(reference), device=pager.device, host_budget="200KiB")
    x = torch.randn(1, 64, 12, 12, device=pager.device)
    for each in model, reference.to(pager.device):
        each.to(memory_format=torch.channels_last)
    assert pager.stats().host_bytes <= 200 << 10 and torch.equal(model(x), reference(x))
    assert model.state_dict()["0.weight"].stride() == reference[0].weight.stride()


def test_a_lower_host_budget_spills_at_once_and_a_higher_one_caches(fake, path):
    model, reference = make(fake, path, "RAM", host_budget=None)
    assert_same(model, reference)
    aimdo.init("cpu", host_budget=BUDGET)
    assert fake.stats().host_bytes == BUDGET
    assert reads(fake, lambda: assert_same(model, reference)) >= 3 * 5 * SIZE
    aimdo.init("cpu", host_budget=10 * SIZE)
    assert_same(model, reference)
    assert reads(fake, lambda: assert_same(model, reference)) == 0


def test_weights_on_the_device_give_their_ram_to_those_that_are_streamed(fake, path):
    model, reference = make(fake, path, "RAM", host_budget=None, share=0.5, width=1024)
    assert_same(model, reference)
    resident = [each.state_dict() for each in model.layers if not each.weight.aimdo_use.weight.streamed]
    aimdo.init("cpu", host_budget=5 * LAYER)  # which can spill only weights that are streamed
    assert len(resident) == 4
    del resident
    assert reads(fake, lambda: assert_same(model, reference)) > 0
    assert reads(fake, lambda: assert_same(model, reference)) == 0 and fake.stats().host_bytes <= 5 * LAYER


@pytest.mark.skipif(not glibc_aio.library(), reason="needs glibc")
def test_spilled_weights_are_read_ahead_on_glibcs_threads(fake, path):
    model, reference = make(fake, path, "RAM", host_budget=LAYER - 1, width=1024)
    with counting(platforms.current(), "read") as calls:
        assert reads(fake, lambda: assert_same(model, reference)) >= 3 * LAYERS * LAYER and not calls
    assert streamer_of(fake).source._ring._pieces


# Aliases


@pytest.mark.parametrize("host_budget", [LAYER - 1, 10 * LAYER])
def test_an_edit_through_a_state_dict_outdates_what_was_cached_or_read_ahead(pager, path, host_budget):
    model, reference = make(pager, path, "RAM", host_budget=1, width=1024)
    aimdo.init(pager.device, host_budget=host_budget)
    state = model.state_dict()
    assert_same(model, reference)
    for value in *state.values(), *reference.state_dict().values():
        value.mul_(0.5)
    assert_same(model, reference)


@pytest.mark.parametrize("when", ["before offload", "after it"])
def test_a_weight_stays_in_ram_for_as_long_as_it_has_an_alias(pager, when):
    reference = Chain(LAYERS, WIDTH)
    model = copy.deepcopy(reference)
    alias = model.layers[0].weight.detach()[1:] if when == "before offload" else None
    aimdo.offload(model, device=pager.device, host_budget=1 if alias is not None else None)
    alias = model.state_dict()["layers.0.weight"][1:] if alias is None else alias
    aimdo.init(pager.device, host_budget=1)
    assert pager.stats().host_bytes == SIZE
    assert_same(model, reference.to(pager.device))
    alias.zero_(), reference.layers[0].weight[1:].zero_()
    assert_same(model, reference)
    del alias
    assert_same(model, reference)
    assert aimdo.release(model) and pager.stats().host_bytes == 0


def test_weights_that_are_parts_of_one_tensor_go_together(host):
    model, reference = Chain(LAYERS, WIDTH), Chain(LAYERS, WIDTH)
    whole = torch.cat([torch.ones(1), *(layer.weight.flatten() for layer in reference.layers)])
    model.load_state_dict(reference.state_dict())
    for layer, part in zip(model.layers, whole[1:].view(LAYERS, WIDTH, WIDTH), strict=True):
        layer.weight.data = part
    is_alive = torch.multiprocessing.reductions.StorageWeakRef(whole.untyped_storage())
    del whole, part
    aimdo.offload(model, device="cpu", host_budget=BUDGET)
    assert is_alive.expired() and host.stats().host_bytes == 0
    assert_same_state(model.state_dict(), reference)


@pytest.mark.parametrize("through", ["its tensors", "its state dict"])
def test_two_models_go_on_sharing_their_weights(host, through):
    first, second = Chain(2, WIDTH), on_meta(Chain, 2, WIDTH)
    if through == "its state dict":
        aimdo.offload(first, device="cpu")
    second.load_state_dict(first.state_dict(), assign=True)
    for model in first, second:
        aimdo.offload(model, device="cpu", host_budget=1)
    assert_same(second, first)
    in_place(first)
    assert_same(second, first)


@on_linux
def test_weights_that_a_library_has_mapped_are_neither_copied_nor_locked(fake, driver, path, disk):
    model, reference = make(fake, path, "mapped")
    assert_same(model, reference)
    starts = {value.data_ptr() for value in model.state_dict().values()}
    assert disk.used == 0 and driver.locked and not starts & driver.locked.keys()


@pytest.mark.parametrize("when", ["before offload", "after it"])
@on_linux
def test_the_written_pages_of_a_librarys_mapping_are_freed_under_their_aliases(pager, path, when):
    reference, model = Chain(LAYERS, 2 * WIDTH), on_meta(Chain, LAYERS, 2 * WIDTH)
    torch.save(reference.state_dict(), path := path.with_suffix(".pt"))
    model.load_state_dict(state := torch.load(path, mmap=True), assign=True)
    weights = [value for value in state.values() if value.ndim == 2]
    for step in ["edit", "offload"] if when == "before offload" else ["offload", "edit"]:
        if step == "edit":
            in_place(model), in_place(reference)
        else:
            aimdo.offload(model, device=pager.device, host_budget=1)
    assert_same(model, reference.to(pager.device))
    assert_same_state(state, reference)
    assert sum(platforms.current().private_bytes(each.data_ptr(), each.nbytes) for each in weights) < 2 * SIZE


def test_weights_are_spilled_under_a_transform(fake, path):
    model, reference = make(fake, path, "RAM")
    x = torch.ones(2, WIDTH)
    state = model.state_dict()
    aimdo.init("cpu", host_budget=1)
    del state
    with torch.enable_grad():
        results = [
            torch.vmap(torch.func.grad(lambda x, each=each: each(x).sum()))(x) for each in (model, reference)
        ]
    assert torch.equal(*results) and fake.stats().host_bytes <= SIZE


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX's signals")
def test_a_signal_handler_may_raise_at_any_moment_of_spilling(tmp_path, handlers):  # noqa: F811
    def action():
        aimdo.init("cpu", host_budget=1)
        model(x), model.state_dict(), model.layers[0].weight.mul_(1)
        for layer in model.layers:
            layer.weight.data = layer.weight.clone()

    with rigged(tmp_path) as rig:
        (model, reference), x = rig.model(2, resident=1), torch.ones(64)
        action()  # so that no signal cuts one of torch's lazy imports short
        for moment in itertools.count(0, 97):
            aimdo.init("cpu", host_budget="1MiB")
            model.layers[1].weight.data = reference.layers[1].weight.clone()
            if not raises_with_a_signal_at(moment, action):
                break
            rig.assert_at_rest()
            assert torch.equal(model(x), reference(x))
        assert moment > 1000
        rig.assert_all_comes_back()


def test_a_tensor_in_scratch_is_adopted_where_it_lies(fake, driver):
    reference = Chain(2, WIDTH)
    model = copy.deepcopy(reference)
    for layer in model.layers:
        layer.weight.data = scratch.empty([WIDTH, WIDTH], torch.float32).copy_(layer.weight)
    starts = [layer.weight.data_ptr() for layer in model.layers]
    aimdo.offload(model, device="cpu")
    assert fake.stats().host_bytes == 0
    assert_same(model, reference)
    assert fake.stats().locked_bytes == 2 * SIZE and not set(starts) & driver.locked.keys()
    assert model.state_dict()["layers.1.weight"].data_ptr() == starts[1]


@on_linux
def test_edits_beside_a_state_dict_that_maps_the_checkpoint_take_no_ram(pager, path, monkeypatch):
    monkeypatch.setattr(lender, "_MOST_IN_SCRATCH", 0)
    model, reference = make(pager, path, "file")
    state = model.state_dict()
    in_place(model), in_place(reference)
    assert_same_state(state, reference)
    weights = [value for value in state.values() if value.ndim == 2]
    ends = 2 * LAYERS * platforms.current().page_size  # the pages that a weight shares with its neighbours
    assert sum(platforms.current().private_bytes(each.data_ptr(), SIZE) for each in weights) <= ends
    del state, weights
    assert_same(model, reference)
    assert pager.stats().host_bytes <= BUDGET


# Without a budget


def test_by_default_only_new_weights_are_spilled_and_only_if_ram_is_short(fake, path, disk, monkeypatch):
    in_place(make(fake, path, "file", host_budget=None)[0])
    gc.collect()
    monkeypatch.setattr(ram.SystemMemory, "read", lambda _: Memory(SIZE, 100 * SIZE))
    model, reference = make(fake, path, "RAM", host_budget=None)
    by_data(model), by_data(reference), assert_same(model, reference)
    assert disk.used == 0
    other, reference = make(fake, path, "file", host_budget=None)
    in_place(other), in_place(reference), assert_same(other, reference)
    assert disk.used >= LAYERS * SIZE and fake.stats().host_bytes < (LAYERS + 2) * SIZE


# A full disk


@pytest.mark.parametrize(("room", "code"), [(0, errno.ENOSPC), (2, errno.EDQUOT)])
@pytest.mark.parametrize("action", [in_place, by_data, by_loading, by_state_dict, copy.deepcopy])
def test_a_full_disk_is_an_error_that_loses_nothing(fake, path, disk, action, room, code):
    model, reference = make(fake, path, "converted")
    if action is copy.deepcopy:
        for each in model, reference:
            for layer in each.layers[:3]:
                layer.weight.mul_(2)
    disk.size, disk.code = room * SIZE, code
    with pytest.raises(OSError, match="set TMPDIR") as caught:
        action(model)
    assert caught.value.errno == code and repr(disk.folder) in str(caught.value)
    if action in (in_place, by_data):  # the layers before the error have their new values
        edited = copy.deepcopy(reference)
        action(edited)
        for ours, theirs, new in zip(model.layers, reference.layers, edited.layers, strict=True):
            if torch.equal(ours.weight, new.weight):
                theirs.weight.copy_(new.weight)
    assert_same(model, reference)
    disk.size = 1 << 40
    action(model), action(reference)
    assert_same(model, reference)


def test_a_full_disk_fails_offload_and_a_lower_budget_but_no_call(fake, path, disk, caplog):
    reference, disk.size = Chain(LAYERS, WIDTH), 2 * SIZE
    model = copy.deepcopy(reference)
    with pytest.raises(OSError, match="scratch file"):
        aimdo.offload(model, device="cpu", host_budget=BUDGET)
    assert type(model.layers[0].weight) is nn.Parameter and fake._device.settings.host_budget is None
    aimdo.offload(model, device="cpu")
    with pytest.raises(OSError, match="scratch file"):
        aimdo.init("cpu", host_budget=BUDGET)
    assert fake._device.settings.host_budget is None
    state = model.state_dict()
    aimdo.init("cpu", host_budget=BUDGET)
    del state
    assert_same(model, reference)
    assert caplog.text.count("stay in RAM") == 1


# Saving


def test_the_copies_that_transformers_makes_to_save_experts_keep_to_the_budget(host, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers", minversion="5")
    config = transformers.MixtralConfig(
        vocab_size=64, hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=4,
        num_key_value_heads=4, num_local_experts=4,
    )  # fmt: skip
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "in")
    model = aimdo.from_pretrained(
        transformers.AutoModelForCausalLM, tmp_path / "in", device="cpu", host_budget=4 * SIZE
    )
    in_ram, save = {}, transformers.modeling_utils.safe_save_file

    def spy(tensors, *args, **kwargs):
        storages = [value.untyped_storage() for value in tensors.values() if value.ndim > 1]
        in_ram.update({each.data_ptr(): each.nbytes() for each in storages if each.resizable()})
        save(tensors, *args, **kwargs)

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", spy)
    copy.deepcopy(model).save_pretrained(tmp_path / "out")
    assert 0 < sum(in_ram.values()) + host.stats().host_bytes <= 4.4 * SIZE
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("in", "out"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert "save_pretrained" not in vars(aimdo.restore(model))


# The process


@on_linux
def test_the_ram_is_really_freed_and_a_forked_child_has_weights_of_its_own(tmp_path):
    code = """
        import logging, os, resource, signal, sys, warnings, torch, aimdo
        from aimdo.storage import lender
        from tests.storage.test_spill import *

        def anonymous():
            with open("/proc/self/smaps") as lines:
                return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Anonymous:"))

        warnings.simplefilter("ignore"), logging.disable(), torch.set_grad_enabled(False), torch.set_num_threads(1)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        pager, lender._MOST_IN_SCRATCH = aimdo.init("cpu"), 0
        pairs = [make(pager, sys.argv[1] + "/model", source) for source in ("RAM", "file")]
        state = pairs[1][0].state_dict()
        for pair in pairs:
            [in_place(each) for each in pair], assert_same(*pair)

        large = Chain(200, 2 * WIDTH)
        before = anonymous()
        aimdo.offload(large, device="cpu")
        print(before - anonymous() > 700 * SIZE)

        readable, writable = os.pipe()
        if not (child := os.fork()):
            signal.alarm(20), os.read(readable, 1)
            for pair in pairs:
                assert_same(*pair), [by_rows(each) for each in pair], assert_same(*pair)
            os._exit(0)
        del large
        for pair in pairs:
            [(in_place(each), by_data(each)) for each in pair]
        os.write(writable, b"!")
        print(os.waitpid(child, 0)[1])
        for pair in pairs:
            assert_same(*pair)
        print(torch.equal(state["layers.0.weight"] + 0.01, pairs[1][1].layers[0].weight))
    """
    assert_clean(run_child(code, tmp_path, timeout=60), "True\n0\nTrue")
