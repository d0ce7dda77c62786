"""Simulate the default policy on real routing, and compare its uploads with those of an ideal LRU cache."""

from pathlib import Path

import numpy
import result_files
import routes
import torch
import transformers

import aimdo
from aimdo.lab.conformance import Script

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = "Explain how a hash table works.", "Write a short poem about the sea.", "Was ist die Hauptstadt Perus?"
SHARES, EXPERT, TOKENS = (0.1, 0.25, 0.5), 6 << 20, 64


def of_granite():
    """Return the routing of the tokens that it answers with."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    model, picks = transformers.AutoModelForCausalLM.from_pretrained(GRANITE), []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(
                lambda module, args: picks.extend(args[1].tolist() * (len(args[1]) == 1))
            )
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        model.generate(**prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)
    return numpy.array(picks).reshape(-1, model.config.num_hidden_layers, model.config.num_experts_per_tok)


def rows(name, steps):
    """The first half of the tokens warms both caches up."""
    script, count, half = Script(), 1 << int(steps.max()).bit_length(), len(steps) // 2
    stacks = script.model(name, [count * EXPERT] * steps.shape[1], slices=count)
    for step in steps.tolist():
        script.add("begin")
        for stack, experts in zip(stacks, step, strict=True):
            for expert in experts:
                script.use(stack, expert)
        script.add("end")
    for share in SHARES:
        capacity = int(share * count * len(stacks))
        result = aimdo.simulate(script.trace, "auto", capacity * EXPERT)
        ours = numpy.mean([step.uploaded_bytes for step in result.steps[half:]]) / EXPERT
        lru = numpy.mean(routes.lru_misses(steps, capacity)[half:])
        yield {
            "routing": name,
            "share": share,
            "uses": steps[0].size,
            "auto": ours,
            "lru": lru,
            "ratio": ours / lru,
        }


@torch.no_grad()
def main():
    parser = result_files.parser(__doc__)
    parser.add_argument("traces", nargs="*", type=Path, help="route traces of BigMoeOnEdge")
    options = parser.parse_args()
    routings = {"granite": of_granite()} | {path.name.split(".")[0]: routes.read(path) for path in options.traces}
    figures = {"rows": [row for name, steps in routings.items() for row in rows(name, steps)]}
    result_files.save(options.out, "routing", "routing.py TRACES", figures)


if __name__ == "__main__":
    main()
