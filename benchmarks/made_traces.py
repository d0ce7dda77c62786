"""Make the traces of real routing, and that of several models being served: `made_traces.py FOLDER`. No GPU."""

import json
import sys
from pathlib import Path

import torch
import transformers

import aimdo
from aimdo.lab.gathers import without_kernel
from aimdo.lab.records import Event
from aimdo.util.names import layer_and_expert

GRANITE, TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 32
REQUESTS = {
    "prose": [
        "Write a short story about a lighthouse keeper.",
        "Why did the Roman Empire split in two?",
        "Describe a walk through a forest in autumn.",
        "Give me advice on my first week in a new job.",
    ],
    "code": [
        "Write a Python function that merges two sorted lists. Answer with code only.",
        "Write a C function that reverses a linked list. Answer with code only.",
        "Write an SQL query for the three best customers of each month. Answer with code only.",
        "Write a JavaScript function that debounces another. Answer with code only.",
    ],
    "languages": [
        "Erkläre auf Deutsch, warum der Himmel blau ist.",
        "Raconte en français l'histoire de la tour Eiffel.",
        "Explica en español cómo se hace el pan.",
        "日本の四季について日本語で説明してください。",
    ],
}
SERVED = {  # width, layers and popularity
    "a": (2048, 16, 6),
    "b": (1536, 20, 12),
    "c": (2560, 16, 2),
    "d": (1024, 24, 4),
    "e": (2048, 20, 3),
    "f": (3072, 12, 1),
}


def observe(model, tokenizer, questions):
    """Return the picks of each token and layer, and the scores that its input gets from the next router."""
    blocks, picks, scores = [layer.block_sparse_moe for layer in model.model.layers], [], []

    def note(experts, arguments, following):
        if len(arguments[0]) == 1:  # not a prompt
            picks.append(arguments[1][0].tolist())
            scores.append(
                (following.router.weight @ arguments[0][0]).float().softmax(0).mul(100).round().int().tolist()
            )

    hooks = [
        block.experts.register_forward_pre_hook(lambda *given, following=following: note(*given, following))
        for block, following in zip(blocks, blocks[1:] + blocks[:1], strict=True)
    ]
    for question in questions:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        model.generate(**prompt, min_new_tokens=TOKENS + 1, max_new_tokens=TOKENS + 1, do_sample=False)
    for hook in hooks:
        hook.remove()
    return (torch.tensor(each).unflatten(0, [-1, len(blocks)]) for each in (picks, scores))


def routed(kind, picks, scores):
    """A hint begins each request. Another follows each layer's experts, with the scores for the next layer.

    The host waits for the routing, so that every policy is asked at each miss, as the papers have it.
    """
    trace, events, step = aimdo.estimate_trace(GRANITE, routing=picks), [], -1

    def hint(**values):
        events.append(Event("hint", hint=json.dumps(values, separators=(",", ":"))))

    layer = None  # whose experts are in use
    for event in without_kernel(trace, [], trace.events)[1]:
        is_expert = event.kind == "use" and trace.weights[event.subject].slice_bytes
        if layer is not None and not is_expert and layer + 1 < picks.size(1):
            hint(layer=layer + 1, scores=scores[step, layer].tolist())
        layer = layer_and_expert(trace.weights[event.subject].name)[0] if is_expert else None
        if event.kind == "begin" and (step := step + 1) % TOKENS == 0:
            hint(request=step // TOKENS)
        events.append(event)
    trace.events = events
    trace.note = f"The routing of {GRANITE} as it writes {kind}. The times are estimated."
    return trace


def serving(requests=200):
    traces = []
    for name, (width, layers, _) in SERVED.items():
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
        with torch.device("meta"):
            model = transformers.LlamaModel(transformers.LlamaConfig(num_attention_heads=width // 128, **sizes))
        inputs = {"input_ids": torch.zeros(2, 512, dtype=torch.long), "use_cache": False}
        traces.append(trace := aimdo.estimate_trace(model.bfloat16(), "RTX 4090", inputs=inputs, steps=1))
        trace.models[0] = trace.models[0]._replace(name=f"model {name}")
    trace = aimdo.interleave(traces, weights=[each[2] for each in SERVED.values()], turns=requests)
    trace.note = "Six Llama-shaped models, each request drawn by lot. The times are estimated."
    return trace


@torch.no_grad()
def main(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)
    for kind, questions in REQUESTS.items():
        routed(kind, *observe(model, tokenizer, questions)).save(folder / f"routing-{kind}.jsonl.gz")
    serving().save(folder / "serving.jsonl.gz")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
