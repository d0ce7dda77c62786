"""Record the traces that come with aimdo, on GPU 0: `traces.py FOLDER`."""

import sys
from pathlib import Path

import torch
import transformers
from diffusers import AutoencoderKL
from workloads import Decoder, Flux, empty_caches, on_gpu

import aimdo


def diffusion():
    flux = Flux()
    return [flux.model], flux.step, 8, "Half of FLUX.1's blocks, on 4,608 tokens."


def llm():
    decoder = Decoder()
    return [decoder.model], decoder.step, 32, "The shape of Llama 3.2 1B, one token a step."


def moe(layers=12, experts=32, chosen=4, width=2048, implementation="eager"):
    sizes = {"hidden_size": width, "intermediate_size": width // 2, "num_hidden_layers": layers}
    routing = {"num_experts": experts, "num_experts_per_tok": chosen, "experts_implementation": implementation}
    decoder = Decoder(lambda: transformers.OlmoeForCausalLM(transformers.OlmoeConfig(**sizes, **routing)))
    for layer in decoder.model.model.layers:
        popularity = 1 / (1 + torch.randperm(experts, device=decoder.model.device))
        draws = list(torch.multinomial(popularity.expand(1000, -1), chosen)[:, None])
        layer.mlp.gate.register_forward_hook(lambda gate, x, out, of=draws: (*out[:2], of[decoder.steps % 1000]))
    aimdo.init(page_size="4MiB")
    note = (
        f"OLMoE with {layers} layers of {experts} experts, {chosen} for each token, run by the {implementation} "
        "implementation. The routing is synthetic: independent draws by Zipf's law, in each layer's own order."
    )
    return [decoder.model], decoder.step, 96, note


def pipeline(steps=4):
    sizes = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
    encoder = on_gpu(lambda: transformers.T5EncoderModel(transformers.T5Config(**sizes)))
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    sizes = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "latent_channels": 16}
    decoder, flux = on_gpu(lambda: AutoencoderKL(**blocks, **sizes).decoder), Flux()
    prompt = torch.ones(1, 512, dtype=torch.long, device="cuda")
    latents = torch.randn(1, 16, 128, 128, dtype=torch.bfloat16, device="cuda")

    def image():
        encoder(prompt)
        for _ in range(steps):
            flux.step()
            torch.cuda.current_stream().synchronize()
        decoder(latents)

    note = f"Each image takes T5-XXL's encoder, {steps} steps of half of FLUX.1's blocks, and a VAE's decoder."
    return [encoder, flux.model, decoder], image, 4, note


def run(step, times):
    for _ in range(times):
        step()
        torch.cuda.current_stream().synchronize()


def offload(models, step):
    """Return the size of the weights, and of what torch needs beside them."""
    for model in models:
        aimdo.offload(model, compress=False)
    empty_caches()
    run(step, 2)
    return sum(vbar.size for vbar in aimdo.init().vbars), aimdo.init().stats().torch_bytes


def record(workload, share=0.6):
    models, step, times, note = workload()
    weights, others = offload(models, step)
    with aimdo.init(budget=others + int(share * weights)):
        run(step, 5)
        with aimdo.record(note=f"{note} The weights are random, in bfloat16.") as trace:
            run(step, times)
    return trace


if __name__ == "__main__":
    with torch.no_grad():
        for each in diffusion, llm, moe, pipeline:
            record(each).save(Path(sys.argv[1]) / f"{each.__name__}.jsonl.gz")
