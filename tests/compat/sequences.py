"""Sequences of calls, in the form of `tests/data/watermark_calls.jsonl`, for whichever `comfy_aimdo` is at hand.

As a script, it prints the outcome of seeded ones on GPU 0.
"""

import json
import random
import sys

MiB = 1 << 20


class Calls:
    def __init__(self, model_vbar, vram_buffer):
        self.module, self.make_buffer = model_vbar, vram_buffer.VRAMBuffer
        self.vbars, self.regions, self.signatures, self.buffer = {}, {}, {}, None

    def make(self, call):
        """Its result, and then the state of each VBAR."""
        result = self._result(call["op"], call.get("vbar"), call)
        vbars = self.vbars.items()
        return result, {name: [v.get_watermark(), "".join(map(str, v.get_residency()))] for name, v in vbars}

    def _result(self, op, name, call):
        nbytes, key = call.get("mib", 0) * MiB, (name, call.get("region"), call.get("last", call.get("region")))
        if op == "create":
            self.vbars[name] = vbar = self.module.ModelVBAR(sum(call["regions"]) * MiB, 0)
            self.regions[name] = [vbar.alloc(size * MiB) for size in call["regions"]]
        elif op == "fault":
            if (signature := self.module.vbar_fault(self._range(*key))) is None:
                return "refused"
            earlier, self.signatures[key] = self.signatures.get(key), signature
            return "kept" if self.module.vbar_signature_compare(signature, earlier) else "fresh"
        elif op == "unpin":
            self.module.vbar_unpin(self._range(*key))
        elif op == "reset_limits":
            self.module.vbars_reset_watermark_limits()
        elif op == "grow":
            self.buffer = self.buffer or self.make_buffer(4096 * MiB, 0)
            self.buffer.get(nbytes)
        elif op == "drop_buffer":
            self.buffer = None
        elif op == "free_memory":
            return self.vbars[name].free_memory(nbytes) // MiB
        else:
            getattr(self.vbars[name], op)(*([nbytes] if "mib" in call else []))

    def _range(self, name, first, last):
        (vbar, start, _), (_, stop, nbytes) = self.regions[name][first], self.regions[name][last]
        return vbar, start, stop + nbytes - start


def seeded(seed, calls):
    """Make calls at random, with home-made ranges and unpins without a fault among them."""
    choose, held = random.Random(seed), []
    for name in "abc":
        call = {"op": "create", "vbar": name, "regions": [choose.randint(1, 90) for _ in range(12)]}
        yield call, calls.make(call)
    ops = {"fault": 50, "unpin": 2, "prioritize": 6, "deprioritize": 1, "free_memory": 2, "set_watermark": 2}
    ops |= {"set_watermark_limit": 1, "reset_limits": 1, "grow": 2, "drop_buffer": 1}
    for _ in range(600):
        (op,) = choose.choices(list(ops), ops.values())
        call = {"op": op, "vbar": choose.choice("abc")}
        if len(held) > choose.randint(0, 2):
            call = held.pop(0) | {"op": "unpin"}
        elif op in ("fault", "unpin"):
            first = choose.randrange(12)
            call |= {"region": first, "last": min(first + choose.choice([0, 0, 0, 2]), 11)}
        elif op in ("free_memory", "set_watermark", "set_watermark_limit", "grow"):
            call["mib"] = choose.randint(1, 400 if op == "set_watermark" else 130)
        outcome = calls.make(call)
        if outcome[0] in ("kept", "fresh"):
            held.append(call)
        yield call, outcome


if __name__ == "__main__":
    import comfy_aimdo.control as control

    control.init()
    import torch
    from comfy_aimdo import model_vbar, vram_buffer

    total = torch.cuda.mem_get_info()[1]
    assert control.init_device(0)
    print(json.dumps(control.lib._name))
    for seed in range(int(sys.argv[1])):
        control.set_simple_vram_headroom(total - control.get_total_vram_usage() - (512 + 128 * (seed % 5)) * MiB)
        for line in seeded(seed, Calls(model_vbar, vram_buffer)):
            print(json.dumps(line))
