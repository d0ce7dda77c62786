"""The two models, with random weights, and how a step of each is timed."""

import functools
import gc
import statistics
import time

import torch
import transformers
from diffusers import FluxTransformer2DModel
from safetensors.torch import load_file, save_file

GiB = 1 << 30
FLUX_INPUTS = {
    "hidden_states": (1, 4096, 64),
    "encoder_hidden_states": (1, 512, 4096),
    "pooled_projections": (1, 768),
    "timestep": (1,),
    "img_ids": (4096, 3),
    "txt_ids": (512, 3),
}


def on_gpu(make, seed=0):
    torch.manual_seed(seed)
    with torch.device("meta"):
        model = make().bfloat16()
    model.to_empty(device="cuda").eval()
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.normal_(0, 0.02)
    return model


def to_host(model):
    """Do as `model.cpu()`, but let all cores take the new memory's page faults, which is most of the time."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = torch.zeros_like(tensor, device="cpu").copy_(tensor)
    return model


def timed(work):
    """Milliseconds until the result is ready. Copies for the next step may go on, as they do in real use."""
    stream = torch.cuda.current_stream()
    stream.synchronize()
    start = time.perf_counter()
    result = work()
    stream.synchronize()
    return (time.perf_counter() - start) * 1e3, result


class Flux:
    """Half of FLUX's blocks: 12.3 GB of bfloat16, on 4,096 image and 512 text tokens."""

    def __init__(self, double=10, single=19, seed=0):
        self.model = on_gpu(lambda: FluxTransformer2DModel(num_layers=double, num_single_layers=single), seed)
        self.nbytes = sum(parameter.nbytes for parameter in self.model.parameters())
        self.inputs = {name: torch.randn(shape, device="cuda").bfloat16() for name, shape in FLUX_INPUTS.items()}
        self.expected = self.step().cpu()
        assert self.expected.isfinite().all()

    def save(self, folder, dtype=torch.bfloat16):
        self.model.to(dtype).save_pretrained(folder, max_shard_size="20GB")
        example = self.inputs | {"expected": self.expected.contiguous(), "nbytes": torch.tensor(self.nbytes)}
        save_file(example, folder.with_suffix(".example"))

    def step(self):
        return self.model(**self.inputs, return_dict=False)[0]

    def turn(self):
        return min(timed(self.step)[0] for _ in range(2))

    def steady(self, warm_up=4, steps=8):
        times, outputs = zip(*(timed(self.step) for _ in range(warm_up + steps)), strict=True)
        return {
            "ms": statistics.median(times[warm_up:]),
            "same": all(torch.equal(output.cpu(), self.expected) for output in outputs),
        }


class SavedFlux(Flux):
    """What `Flux.save` wrote. It is for the contender to set `model`."""

    def __init__(self, folder):
        self.folder, self.model = folder, None
        self.inputs = load_file(folder.with_suffix(".example"), device="cuda")
        self.expected, self.nbytes = self.inputs.pop("expected").cpu(), int(self.inputs.pop("nbytes"))


def llama():
    """The shape of Llama 3.2 1B."""
    sizes = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config = transformers.LlamaConfig(num_attention_heads=32, num_key_value_heads=8, **sizes)
    return transformers.LlamaForCausalLM(config)


class Decoder:
    """It makes one token at a time, so it is bound by kernel launches."""

    TOKENS = 2

    def __init__(self, make=llama):
        self.model = on_gpu(make)
        self.model.lm_head.weight = self.model.model.embed_tokens.weight
        self._token, self._cache = torch.ones(1, 1, dtype=torch.long, device="cuda"), None
        self.steps = 0

    def step(self):
        """The next token, of a text that never ends."""
        self.steps += 1
        output = self.model(self._token, past_key_values=self._cache, use_cache=True)
        self._token, self._cache = output.logits.argmax(-1), output.past_key_values
        if self._cache.get_seq_length() == 4:  # attention plans anew for each length that it has not seen
            self._cache = None

    def turn(self):
        """The best time of a token. The first is left out: it finds the processor's caches cold."""
        token, cache, times = torch.ones(1, 1, dtype=torch.long, device="cuda"), None, []
        for _ in range(1 + self.TOKENS):
            ms, output = timed(functools.partial(self.model, token, past_key_values=cache, use_cache=True))
            token, cache = output.logits.argmax(-1), output.past_key_values
            times.append(ms)
        return min(times[1:])


class Token(Flux):
    """One token through the shape of Llama 3 8B: 16.1 GB of bfloat16."""

    def __init__(self):
        config = transformers.LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
        self.model = on_gpu(lambda: transformers.LlamaForCausalLM(config))
        self.nbytes = sum(parameter.nbytes for parameter in self.model.parameters())
        self.inputs = {"input_ids": torch.full([1, 1], 5, device="cuda"), "use_cache": False}
        self.expected = self.step().cpu()
        assert self.expected.isfinite().all()


def empty_caches():
    gc.collect()
    torch.cuda.empty_cache()


def machine():
    return {"gpu": torch.cuda.get_device_name(), "link": link_speed()}


def link_speed():
    """Bytes a second from page-locked memory to the GPU."""
    source = torch.empty(GiB // 4, dtype=torch.uint8, pin_memory=True).fill_(1)
    target = source.cuda()
    times = [timed(lambda: [target.copy_(source, non_blocking=True) for _ in range(4)])[0] for _ in range(7)]
    return GiB / statistics.median(times) * 1e3
