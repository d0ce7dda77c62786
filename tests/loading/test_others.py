"""accelerate's and diffusers' offloading, set up before `offload` or called after it."""

import copy
import functools
import inspect
import sys

import accelerate
import diffusers
import pytest
import torch
import transformers
from accelerate import cpu_offload, cpu_offload_with_hook, disk_offload, dispatch_model
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from diffusers.hooks import HookRegistry, apply_group_offloading, apply_layerwise_casting
from torch import nn

import aimdo
from aimdo.loading import install
from aimdo.loading.others import inputs
from aimdo.models import fast_path, patches
from aimdo.models.subclasses import offloaded_weights
from aimdo.util.detours import Detours
from tests.support import Chain

WIDTH = 128


@pytest.fixture(params=["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param).device


class Net(Chain):
    """It has a tie, a buffer of each kind, and a parameter of its own."""

    def __init__(self):
        super().__init__(4, WIDTH)
        self.layers[3].weight = self.layers[2].weight
        self.matrix = nn.Parameter(torch.randn(WIDTH, WIDTH))
        self.register_buffer("saved", torch.randn(WIDTH))
        self.register_buffer("unsaved", torch.randn(WIDTH), persistent=False)

    def forward(self, x):
        return super().forward(x) @ self.matrix + self.saved * self.unsaved


def grouped(kind, on_disk=False, **options):
    def apply(model, device, folder):
        if options.get("use_stream") and device == "cpu":
            pytest.skip("streams need a GPU")
        path = str(folder) if on_disk else None
        apply_group_offloading(model, device, "cpu", kind, 1, offload_to_disk_path=path, **options)

    return apply


def dispatched(model, device, folder):
    first = device if device == "cpu" else torch.device(device).index
    places = {"layers.0": first, "layers.1": "cpu", "layers.2": "disk", "layers.3": "disk"}
    dispatch_model(model, places | dict.fromkeys(["matrix", "saved", "unsaved"], first), offload_dir=folder)


CALLS = {
    "cpu_offload": lambda model, device, folder: cpu_offload(model, device),
    "with buffers": lambda model, device, folder: cpu_offload(
        model=model, execution_device=device, offload_buffers=True
    ),
    "preloaded": lambda model, device, folder: cpu_offload(model, device, preload_module_classes=["Net"]),
    "disk_offload": lambda model, device, folder: disk_offload(model, folder, device, offload_buffers=True),
    "with a hook": lambda model, device, folder: cpu_offload_with_hook(model, device)[1].offload(),
    "dispatch_model": dispatched,
    "blocks": grouped("block_level"),
    "leaves": grouped("leaf_level"),
    "blocks on disk": grouped("block_level", on_disk=True),
    "leaves on disk": grouped("leaf_level", on_disk=True),
    "blocks on a stream": grouped("block_level", use_stream=True),
    "leaves on a stream": grouped("leaf_level", use_stream=True, record_stream=True),
    "a stream from disk": grouped("leaf_level", on_disk=True, use_stream=True),
}


def example(device, dtype=torch.float32):
    model, x = Net().to(dtype), torch.randn(2, WIDTH, dtype=dtype, device=device)
    return model, x, copy.deepcopy(model).to(device)(x)


def assert_only_aimdo_offloads(model):
    assert len(offloaded_weights(model)) >= 4 and isinstance(model.forward, patches.StepForward)
    assert all(layer.forward.__func__ is fast_path.forward for layer in model.layers)
    assert not {"_hf_hook", "_old_forward", "hf_device_map", "to"} & {n for m in model.modules() for n in vars(m)}


@pytest.mark.parametrize("calls", [0, 1])
@pytest.mark.parametrize("name", CALLS)
def test_a_model_is_taken_over(device, tmp_path, name, calls):
    model, x, expected = example(device, torch.bfloat16)
    CALLS[name](model, device, tmp_path)
    for _ in range(calls):
        model(x)
    aimdo.offload(model, device=device)
    assert_only_aimdo_offloads(model)
    on_disk = model.layers[2].weight.stored_in_files() is not None
    assert on_disk == ("disk" in name or name == "dispatch_model")
    assert on_disk or model.layers[2].weight is model.layers[3].weight
    assert torch.equal(model.to(device)(x), expected) and torch.equal(model(x.cpu()).to(device), expected)
    aimdo.restore(model)
    assert not (model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model))
    assert torch.equal(model.to(device)(x), expected)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_on_an_offloaded_model_is_skipped(device, tmp_path, name, caplog):
    model, x, expected = example(device)
    CALLS[name](aimdo.offload(model, device=device), device, tmp_path)
    assert_only_aimdo_offloads(model)
    assert ["is skipped: aimdo offloads this Net" in line for line in caplog.messages] == [True]
    assert torch.equal(model(x), expected) and torch.equal(model(x.cpu()).to(device), expected)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["disk_offload", "dispatch_model", "with a hook", "blocks"])
@pytest.mark.parametrize("when", ["before paging", "after paging"])
def test_a_failed_offload_leaves_the_other_library_in_charge(device, tmp_path, monkeypatch, name, when):
    def page_and_fail(*args, page=install.page):
        page(*args)
        raise ValueError("no budget")

    model, x, expected = example(device)
    CALLS[name](model, device, tmp_path)
    attributes = [dict(vars(each)) for each in model.modules()]
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="budget"):
        patch.setattr(install, "page", page_and_fail)
        aimdo.offload(model, device=device, **{"budget": 1} if when == "before paging" else {})
    assert [vars(each) for each in model.modules()] == attributes and not offloaded_weights(model)
    assert torch.equal(model(x), expected)
    assert torch.equal(aimdo.offload(model, device=device)(x), expected)


def test_a_damaged_offload_folder_is_named(tmp_path):
    model = disk_offload(Net(), tmp_path, "cpu")
    (tmp_path / "layers.1.weight.dat").write_bytes(b"short")
    with pytest.raises(ValueError, match=r"'layers.1.weight' in .*layers.1.weight.dat' has 5 bytes"):
        aimdo.offload(model, device="cpu")
    assert model.layers[0].bias.is_meta and hasattr(model, "_hf_hook")


class Doubling(ModelHook):
    def post_forward(self, module, output):
        return output * 2


class Caching(diffusers.hooks.ModelHook):
    """It replaces `forward`, as diffusers' caches do."""

    def new_forward(self, module, x):
        return self.fn_ref.original_forward(x) * 2


def wrap(module):
    inner = module.forward
    module.forward = functools.wraps(inner)(lambda x: inner(x) * 2)


DOUBLERS = {
    "accelerate": lambda module: add_hook_to_module(module, Doubling(), append=True),
    "diffusers": lambda module: HookRegistry.check_if_exists_or_initialize(module).register_hook(Caching(), "c"),
    "torch": lambda module: module.register_forward_hook(lambda module, args, output: output * 2),
    "by hand": wrap,
}


@pytest.mark.parametrize("hook_first", [True, False])
@pytest.mark.parametrize("name", ["cpu_offload", "leaves"])
@pytest.mark.parametrize("kind", DOUBLERS)
def test_other_hooks_survive(host, kind, name, hook_first):
    def add_hooks(model):
        DOUBLERS[kind](model), DOUBLERS[kind](model.layers[1])

    model, x, _ = example("cpu")
    reference = copy.deepcopy(model)
    add_hooks(reference)
    for step in [add_hooks, lambda model: CALLS[name](model, "cpu", None)][:: 1 if hook_first else -1]:
        step(model)
    aimdo.offload(model, device="cpu")
    assert torch.equal(model(x), reference(x)) and len(offloaded_weights(model)) == 4
    assert torch.equal(aimdo.restore(model)(x), reference(x)) and not host.vbars


@pytest.mark.parametrize("kind", ["accelerate", "diffusers"])
@pytest.mark.parametrize("restore_first", [True, False])
def test_removing_a_hook_from_before_offload_leaves_the_model_as_it_is(host, kind, restore_first):
    model, x, expected = example("cpu")
    DOUBLERS[kind](model)
    aimdo.offload(model, device="cpu")
    if restore_first:
        aimdo.restore(model)
    remove_hook_from_module(model) if kind == "accelerate" else model._diffusers_hook.remove_hook("c")
    assert torch.equal(model(x), expected) and bool(patches.step_forward(model)) != restore_first
    aimdo.restore(model)
    assert not host.vbars


def test_layerwise_casting_survives(device):
    model, x = Chain(3, 2 * WIDTH), torch.randn(2, 2 * WIDTH, device=device)
    reference = copy.deepcopy(model).to(device)
    CALLS["leaves"](model, device, None)
    for each in model, reference:
        apply_layerwise_casting(each, torch.float8_e4m3fn, torch.float32)
    assert torch.equal(aimdo.offload(model, device=device)(x), reference(x))
    assert {weight.dtype for weight in offloaded_weights(model)} == {torch.float8_e4m3fn}


def test_inputs_go_to_the_device_and_outputs_come_back():
    class Probe(nn.Module):
        _skip_keys = ("cache",)

        def forward(self, x, more, cache):
            self.saw = [each.device.type for each in (x, more[0], cache)]
            return torch.ones(1)

    for returns in False, True:
        model, x = Probe(), torch.ones(1)
        inputs.move_inputs(model, "meta", returns)
        model(x, more=[x], cache=x)
        assert model.saw == ["meta", "meta", "cpu"]
    for returns, place in (False, "cpu"), (True, "meta"):
        model = Probe()
        inputs.move_inputs(model, "cpu", returns)
        assert model(cache=torch.ones(1, device="meta"), x=x, more=[x]).device.type == place


def test_other_models_are_theirs_and_restore_ends_the_detours(host, monkeypatch):
    install._guards._detours.stop()
    monkeypatch.setattr(install._guards, "_modules", type(install._guards._modules)())  # other tests' models
    before = cpu_offload.__code__, inspect.signature(dispatch_model), list(sys.meta_path)
    first, second = aimdo.offload(Net(), device="cpu"), aimdo.offload(Net(), device="cpu")
    assert cpu_offload(Net()).matrix.is_meta and inspect.signature(dispatch_model) == before[1]
    aimdo.restore(first)
    assert cpu_offload(first).matrix.is_meta and not accelerate.cpu_offload(second).matrix.is_meta
    aimdo.restore(second)
    assert (cpu_offload.__code__, inspect.signature(dispatch_model), sys.meta_path) == before


def test_a_library_that_is_imported_later_is_detoured_too(tmp_path, monkeypatch):
    (tmp_path / "late_library.py").write_text("def double(x, y=2, *, z=0):\n    return x * y + z\n")
    monkeypatch.syspath_prepend(tmp_path)
    negated = lambda original, *args, **kwargs: -original(*args, **kwargs)  # noqa: E731
    detours = Detours({"late_library": lambda detours, module: detours.add(module, "double", negated)})
    detours.start()
    try:
        from late_library import double

        assert (double(3), double(3, z=1)) == (-6, -7)
    finally:
        detours.stop()
        del sys.modules["late_library"]
    assert double(3) == 6 and not vars(double)


def test_a_wrapper_around_an_offloaded_model_is_offloaded_too(host):
    model, x, _ = example("cpu")
    wrapper = nn.Sequential(model, nn.Linear(WIDTH, WIDTH))
    expected = wrapper(x)
    aimdo.offload(model, device="cpu")
    cpu_offload(model.layers[0])
    assert torch.equal(cpu_offload(wrapper)(x), expected) and len(offloaded_weights(wrapper)) == 5


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, tie_word_embeddings=True, **sizes)
    folder = tmp_path_factory.mktemp("llama")
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def generator(model, **options):
    vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1} | {f"{chr(95 + n)}</w>": n for n in range(2, 128)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[])
    return transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, **options)


def generated(pipeline):
    return pipeline("a b", max_new_tokens=3, do_sample=False, return_tensors=True)


@pytest.mark.parametrize("head", ["cpu", "disk"])
def test_a_device_map_of_transformers(device, llama, tmp_path, head):
    places = dict.fromkeys(["model.embed_tokens", "lm_head", "model.norm", "model.rotary_emb"], head)
    places |= {"model.layers.0": device if device == "cpu" else 0, "model.layers.1": "disk"}
    load = functools.partial(transformers.LlamaForCausalLM.from_pretrained, llama, dtype=torch.bfloat16)
    model = aimdo.offload(load(device_map=places, offload_folder=tmp_path), device=device)
    assert model.lm_head.weight is model.model.embed_tokens.weight and not hasattr(model, "hf_device_map")
    assert model.model.layers[1].mlp.up_proj.weight.stored_in_files()
    tokens, reference = torch.arange(5)[None], load().to(device)
    assert torch.equal(model(tokens).logits, reference(tokens.to(device)).logits.cpu())
    assert generated(generator(model)) == generated(generator(reference, device=device))


@pytest.mark.parametrize("kind", ["load_in_4bit", "load_in_8bit", "torchao"])
def test_quantized_weights_come_back_from_the_meta_device(device, llama, kind):
    def load():
        if kind == "torchao":
            quantization = pytest.importorskip("torchao.quantization")
            model = transformers.LlamaForCausalLM.from_pretrained(llama).to(device)
            quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
            return model
        pytest.importorskip("bitsandbytes")
        config = transformers.BitsAndBytesConfig(**{kind: True}, bnb_4bit_use_double_quant=True)
        return transformers.LlamaForCausalLM.from_pretrained(llama, quantization_config=config, device_map=device)

    tokens, model = torch.arange(5, device=device)[None], cpu_offload(load(), device)
    assert model.model.layers[0].mlp.up_proj.weight.device.type == "meta"
    assert torch.equal(aimdo.offload(model, device=device)(tokens).logits, load()(tokens).logits)


def test_a_pipeline_of_transformers(device, llama):
    pipeline = generator(str(llama), device="cpu")
    expected = generated(generator(str(llama), device=device))
    assert aimdo.offload(pipeline, device=device) is pipeline and pipeline.device == torch.device(device)
    assert generated(pipeline) == expected and aimdo.init(device).stats().resident_bytes
    aimdo.release(pipeline)
    assert not aimdo.init(device).stats().resident_bytes
    assert aimdo.restore(pipeline).device == torch.device("cpu") and not offloaded_weights(pipeline.model)
    assert generated(pipeline)


def test_a_new_pipeline_of_transformers_takes_the_device_of_its_model(llama, monkeypatch):
    model = aimdo.offload(transformers.LlamaForCausalLM.from_pretrained(llama), device="cpu")
    monkeypatch.setattr(transformers.pipelines.base, "is_torch_cuda_available", lambda: True)
    assert generator(model).device == torch.device("cpu")


@pytest.mark.parametrize("name", ["cpu_offload", "with a hook", "leaves"])
def test_the_other_library_keeps_no_weight_in_ram(host, name):
    model, x, expected = example("cpu")
    CALLS[name](model, "cpu", None)
    aimdo.offload(model, device="cpu", host_budget=1)
    assert torch.equal(model(x), expected)
    aimdo.release(model)
    assert host.stats().host_bytes == 0
