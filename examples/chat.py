"""Chat with a mixture of experts in half the memory that its weights take.

Needs `pip install transformers`, and downloads ibm-granite/granite-3.1-1b-a400m-instruct (2.7 GB).
"""

import argparse
import contextlib

from transformers import AutoModelForCausalLM, AutoTokenizer

import aimdo

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"


def questions():
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while question := input("> "):
            yield question


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", help="default: ask on the terminal, until an empty line")
    parser.add_argument("--tokens", type=int, default=200, help="the most in an answer")
    parser.add_argument("--device", help="cuda or cpu (default: the GPU, if there is one)")
    options = parser.parse_args()

    pager, tokenizer = aimdo.init(options.device), AutoTokenizer.from_pretrained(NAME)
    model = aimdo.from_pretrained(AutoModelForCausalLM, NAME, device=pager.device)
    size = sum(parameter.nbytes for parameter in model.parameters())
    pager.budget = size // 2

    messages = []
    for question in options.questions or questions():
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        ).to(pager.device)
        tokens = model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)
        answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})
        print(answer)

    used = pager.stats().used_bytes
    print(f"\nweights {size >> 20} MiB, budget {pager.budget >> 20} MiB, in use {used >> 20} MiB")


if __name__ == "__main__":
    main()
