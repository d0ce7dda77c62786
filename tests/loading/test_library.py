"""What `from_pretrained` leaves to the library's own loader. Each model is compared with the library's."""

import json
import os
import shutil
import sys
import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import aimdo
from aimdo.storage.files import File
from tests.loading.support import assert_same, configure, in_ram, llama, logits, mixtral, said
from tests.support import ROOT, run_child
from tests.sweeps import small_transformers

CAUSAL = transformers.AutoModelForCausalLM
EAGER = {"attn_implementation": "eager"}


@pytest.fixture
def folder(tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size="300KB")
    return tmp_path


def both(kind, name, **keywords):
    """aimdo's model and the library's, each loaded after the same seed."""
    torch.manual_seed(1)
    reference = kind.from_pretrained(name, **keywords)
    torch.manual_seed(1)
    return aimdo.from_pretrained(kind, name, device="cpu", **keywords), reference


@pytest.mark.parametrize(
    "keywords",
    [
        EAGER | {"torch_dtype": torch.bfloat16},
        {"rms_norm_eps": 0.5, "use_safetensors": True, "low_cpu_mem_usage": True},
        {"key_mapping": {"gate_proj": "up_proj", "mlp.up_proj": "mlp.gate_proj"}},
        {"config": llama(hidden_act="relu").config, "dtype": "float16"},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_keywords_do_what_they_do_in_the_library(folder, keywords):
    model, reference = both(CAUSAL, folder, **keywords)
    assert_same(model, reference)
    assert model.config.to_dict() == reference.config.to_dict() and torch.equal(logits(model), logits(reference))
    assert model.config._attn_implementation == reference.config._attn_implementation


def test_casts_and_stacked_experts_are_not_read_until_they_are_used(pager, tmp_path, monkeypatch, caplog):
    mixtral().save_pretrained(tmp_path)
    fill, counts = File._fill, []
    monkeypatch.setattr(File, "_fill", lambda *args: counts.append(len(args[-1])) or fill(*args))
    model = aimdo.from_pretrained(CAUSAL, tmp_path, dtype=torch.bfloat16, device=pager.device, **EAGER)
    assert sum(counts) < (tmp_path / "model.safetensors").stat().st_size // 20
    assert not in_ram(model) and not said(caplog)
    reference = CAUSAL.from_pretrained(tmp_path, dtype=torch.bfloat16, **EAGER).to(pager.device)
    assert torch.equal(logits(model, pager.device), logits(reference, pager.device))


def test_on_the_cpu_weights_are_aligned_as_the_librarys_are(tmp_path):
    original, offsets = llama(), set()
    for length in 0, 8:  # of the header, which moves every tensor
        original.config.save_pretrained(folder := tmp_path / str(length))
        save_file(original.state_dict(), folder / "model.safetensors", {"format": "pt", "note": "x" * length})
        model, reference = both(CAUSAL, folder, **EAGER)
        offset, seen = reference.lm_head.weight.data_ptr() % 64, []
        model.lm_head.register_forward_pre_hook(lambda x, _, seen=seen: seen.append(x.weight.data_ptr() % 64))
        tokens = torch.tensor([[7]])
        assert torch.equal(model(tokens).logits, reference(tokens).logits) and not in_ram(model)
        assert seen == [offset] == [model.model.norm.weight.data_ptr() % 64]
        offsets.add(offset)
    assert len(offsets) > 1


def test_a_new_head_gets_the_values_that_the_seed_gives_it(folder, caplog):
    model, reference = both(transformers.AutoModelForSequenceClassification, folder, num_labels=64)
    assert_same(model, reference)
    assert in_ram(model) == ["score.weight"] and len(said(caplog)) == 1 and "'score.weight'" in said(caplog)[0]
    assert_same(*both(transformers.AutoModelForTokenClassification, folder))


def test_other_sizes_and_the_loading_info(folder):
    keywords = {"vocab_size": 99, "ignore_mismatched_sizes": True, "output_loading_info": True}
    (model, info), (reference, expected) = both(CAUSAL, folder, **keywords)
    assert_same(model, reference)
    assert info == expected and len(info["mismatched_keys"]) == 2


@pytest.mark.parametrize("more", [{}, EAGER])
def test_keywords_that_place_the_model_do_no_harm(folder, more):
    placing = {"device_map": {"": "disk"}, "max_memory": {"cpu": 1}, "offload_folder": folder / "offload"}
    model = aimdo.from_pretrained(CAUSAL, folder, device="cpu", **placing, **more)
    assert_same(model, CAUSAL.from_pretrained(folder))
    assert not in_ram(model) and not (folder / "offload").exists()


def test_keywords_that_are_refused(folder):
    for key in "budjet", "colour":
        with pytest.raises(TypeError, match=f"unknown keyword '{key}'.* budget, "):
            aimdo.from_pretrained(CAUSAL, folder, device="cpu", **{key: "1GiB"})
    with pytest.raises(ValueError, match="`weights_only=False` lets a checkpoint run code"):
        aimdo.from_pretrained(CAUSAL, folder, weights_only=False)


@pytest.mark.parametrize("name", ["nomic_bert", "sapiens2"])
def test_an_architecture_whose_weights_are_rearranged(tmp_path, name):
    original = next(small_transformers.builders(name))()
    original.save_pretrained(tmp_path)
    assert_same(*both(type(original), tmp_path))


def test_a_pickle_stays_on_disk(tmp_path):
    original = llama(tie_word_embeddings=True)
    original.config.save_pretrained(tmp_path)
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    llama().save_pretrained(tmp_path, variant="other")
    configure(tmp_path, tie_word_embeddings=True)
    model, reference = both(CAUSAL, tmp_path, dtype=torch.float16)
    assert_same(model, reference)
    assert not in_ram(model) and model.lm_head.weight is model.model.embed_tokens.weight


REMOTE = """
import transformers

class Config(transformers.LlamaConfig):
    model_type = "mine"

class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


def test_code_in_a_checkpoint_runs_when_it_is_trusted(folder, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules"))
    monkeypatch.syspath_prepend(folder / "modules")
    (folder / "modules").mkdir()
    (folder / "mine.py").write_text(REMOTE)
    configure(folder, model_type="mine", auto_map={"AutoConfig": "mine.Config", CAUSAL.__name__: "mine.Model"})
    model = aimdo.from_pretrained(CAUSAL, folder, trust_remote_code=True, device="cpu")
    assert type(model).__name__ == "Model" and not in_ram(model)
    assert torch.equal(logits(model), logits(CAUSAL.from_pretrained(folder, trust_remote_code=True)))


def test_pefts_classes_and_an_adapters_own_folder(folder):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(CAUSAL.from_pretrained(folder), config).save_pretrained(folder / "lora")
    for kind in peft.AutoPeftModelForCausalLM, CAUSAL:
        model, reference = both(kind, folder / "lora", dtype=torch.bfloat16)
        assert_same(model, reference)
        assert not in_ram(model) and torch.equal(logits(model), logits(reference))


@pytest.mark.parametrize("more", [{}, EAGER])
def test_an_index_that_misplaces_a_key_and_lists_a_tied_one(tmp_path, more):
    llama(tie_word_embeddings=True).save_pretrained(tmp_path, max_shard_size="300KB")
    index = json.loads((file := tmp_path / "model.safetensors.index.json").read_text())
    places = index["weight_map"]
    first, last = (choose(places, key=places.get) for choose in (min, max))
    places |= {first: places[last], last: places[first], "lm_head.weight": places[first]}
    file.write_text(json.dumps(index))
    model, reference = both(CAUSAL, tmp_path, **more)
    assert_same(model, reference)
    assert not in_ram(model)


def test_a_large_tensor_that_is_not_paged_does_not_follow_its_file(tmp_path):
    config = transformers.EncodecConfig(num_filters=32, upsampling_ratios=[2], codebook_size=8, hidden_size=8)
    transformers.EncodecModel(config).save_pretrained(tmp_path)
    model = aimdo.from_pretrained(transformers.EncodecModel, tmp_path, device="cpu", **EAGER)
    weight = next(each for each in model.modules() if isinstance(each, torch.nn.LSTM)).weight_hh_l0
    before, file = weight.clone(), tmp_path / "model.safetensors"
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert torch.equal(weight, before)


@pytest.mark.parametrize("more", [{}, EAGER])
def test_a_damaged_checkpoint_is_an_error_with_file_key_and_cause(folder, more):
    key = "model.layers.0.mlp.up_proj.weight"
    shard = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][key]
    state = load_file(shard)
    state = {name: value.clone() for name, value in state.items()}

    def fails(pattern):
        with pytest.raises((ValueError, FileNotFoundError), match=pattern):
            aimdo.from_pretrained(CAUSAL, folder, device="cpu", **more)

    os.truncate(shard, shard.stat().st_size - 1)
    fails(rf"{shard.name}' is truncated: .* 'model\.")
    save_file({name: value for name, value in state.items() if name != key}, shard)
    fails(f"'{key}' is missing from the shard '{shard.name}'")
    save_file(state | {f"{key}_absmax": torch.ones(1)}, shard)
    fails(f"'{key}_absmax' in .*{shard.name}' changes what")
    shard.unlink()
    fails(f"the shard '{shard.name}' is missing")


def test_a_file_that_is_overwritten_after_the_load_is_noticed(tmp_path):
    llama().save_pretrained(tmp_path)
    llama().save_pretrained(tmp_path / "other")
    model = aimdo.from_pretrained(CAUSAL, tmp_path, device="cpu", **EAGER)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "other/model.safetensors").read_bytes())
    with pytest.raises(OSError, match="changed after it was opened"):
        logits(model)


def test_shards_from_the_hub_are_those_that_the_index_names(folder, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    index, cache, calls = folder / "model.safetensors.index.json", folder / "cache", []
    for shard in folder.glob("model-*"):
        shard.rename(folder / shard.name.replace("model-", "part[a]-"))
    index.write_text(index.read_text().replace('"model-', '"part[a]-'))
    (folder / "consolidated.safetensors").write_text("not wanted")
    files = {each.name for each in folder.iterdir()}

    def download(name, allow_patterns, **options):
        calls.append(options)
        cache.mkdir(exist_ok=True)
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            shutil.copy(folder / file, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    model = aimdo.from_pretrained(CAUSAL, "some/model", revision="v2", token="t", device="cpu")
    assert_same(model, CAUSAL.from_pretrained(folder))
    assert files - {each.name for each in cache.iterdir()} == {"consolidated.safetensors"}
    assert all(options == {"revision": "v2", "token": "t"} for options in calls)


def test_other_threads_get_the_librarys_own_reader_and_all_is_put_back(folder):
    found, before = [], (transformers.modeling_utils.safe_open, dict(os.environ))
    shard, kept = next(folder.glob("model-*")), []

    class Looking(transformers.LlamaForCausalLM):
        def __init__(self, config):
            kept.append(transformers.modeling_utils.safe_open)  # as a module does that is imported now
            thread = threading.Thread(
                target=lambda: found.append(transformers.modeling_utils.safe_open(shard, "pt"))
            )
            thread.start()
            thread.join()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        aimdo.from_pretrained(Looking, folder, device="cpu", **EAGER)
    assert isinstance(found[0], before[0]) and isinstance(kept[0](shard, "pt"), before[0])
    assert (transformers.modeling_utils.safe_open, dict(os.environ)) == before


OLDEST = """
    import sys
    sys.path.insert(0, sys.argv[1])
    sys.modules["torchao"] = None  # transformers would take seconds to import it
    import torch, transformers, aimdo
    from tests.loading.support import assert_same, in_ram, llama, logits, mixtral

    kind, folder = transformers.AutoModelForCausalLM, sys.argv[2]
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=128, n_layer=1, n_head=4, vocab_size=128))
    for number, original in enumerate([gpt2, llama(), mixtral()]):
        original.save_pretrained(path := f"{folder}/{number}", max_shard_size="500KB")
        for keywords in {}, {"dtype": torch.bfloat16, "device_map": "cpu"}:
            model = aimdo.from_pretrained(kind, path, device="cpu", **keywords)
            reference = kind.from_pretrained(path, **keywords)
            assert_same(model, reference)
            assert not [name for name in in_ram(model) if name.endswith("weight")]  # GPT-2's mask is in no file
            assert torch.equal(logits(model), logits(reference))
        assert torch.equal(logits(aimdo.offload(reference, device="cpu")), logits(model))
        with torch.device("meta"):
            model = kind.from_config(original.config)
        assert_same(aimdo.offload(model, weights=path, device="cpu"), kind.from_pretrained(path))
    print(transformers.__version__)
"""


def test_the_oldest_transformers(tmp_path):
    packages = ROOT / "build/transformers-4.57"
    if not packages.is_dir():
        pytest.skip(".ci/run installs transformers 4.57")
    child = run_child(OLDEST, packages, tmp_path)
    assert child.returncode == 0 and child.stdout.startswith("4.57."), child.stdout + child.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux")
def test_a_class_that_reads_its_own_file_keeps_to_the_host_budget(tmp_path):
    child = run_child(
        """
        import re, sys, torch._dynamo, aimdo
        from tests.support import Chain, MiB

        def anonymous():
            return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])

        class Own(Chain):
            @classmethod
            def from_pretrained(cls, path):
                before = anonymous()
                model, state = cls(30), torch.load(path + "/m.pt", weights_only=True)
                model.load_state_dict(state)
                print(anonymous() - before < 32 * MiB)
                return model

        reference, x = Chain(30), torch.ones(1, 1024)
        torch.save(reference.state_dict(), sys.argv[1] + "/m.pt")
        model = aimdo.from_pretrained(Own, sys.argv[1], device="cpu", host_budget="32MiB")
        print(torch.equal(model(x), reference(x)), torch.load is torch.serialization.load)
        """,
        tmp_path,
        MALLOC_MMAP_THRESHOLD_="65536",
    )
    assert child.stdout.split() == ["True"] * 3, child.stderr
