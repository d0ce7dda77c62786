"""Drive comfy-aimdo, which has VBARs but no model layer, with prefetch.

Each large Linear gets one allocation and a page-locked host copy. Layers that were refused in the last step
are copied ahead on a side stream, across the end of the step, as far as a ring of `ring_bytes` allows.
"""

from collections import deque

import comfy_aimdo.torch as comfy_torch
import torch
from comfy_aimdo.model_vbar import ModelVBAR, vbar_fault, vbar_signature_compare, vbar_unpin


class Layer:
    def __init__(self, module, runs_own_forward):
        self.module, self.host = module, torch.empty(module.weight.shape, dtype=module.weight.dtype)
        self.host.copy_(module.weight.data)
        torch.cuda.cudart().cudaHostRegister(self.host.data_ptr(), self.host.nbytes, 0)
        self.runs_own_forward, self.nothing = (
            runs_own_forward,
            torch.empty(0, dtype=self.host.dtype, device="cuda"),
        )
        module.weight.data = self.nothing
        self.allocation = self.signature = self.resident = None

    def view(self, memory):
        return memory.view(self.host.dtype).view(self.host.shape)

    def run(self, x, weight):
        if not self.runs_own_forward:
            return torch.nn.functional.linear(x, weight, self.module.bias)
        self.module.weight.data = weight
        output = type(self.module).forward(self.module, x)
        self.module.weight.data = self.nothing
        return output


def take_layers(workload, runs_own_forward=False):
    """Move the large weights to the host, and return their layers in call order."""
    called, kinds = [], (torch.nn.Linear | torch.nn.Embedding) if runs_own_forward else torch.nn.Linear
    large = [m for m in workload.model.modules() if isinstance(m, kinds) and m.weight.nbytes > 1 << 20]
    hooks = [module.register_forward_pre_hook(lambda module, _: called.append(module)) for module in large]
    workload.step()
    for hook in hooks:
        hook.remove()
    return [Layer(module, runs_own_forward) for module in called]


class Driver:
    def __init__(self, layers, layout, ring_bytes):
        """`layout` is `layers` in the order of their addresses."""
        self.layers, self.refused = layers, set()
        self.ring = torch.empty(ring_bytes, dtype=torch.uint8, device="cuda")
        self.ahead, self.end, self.side = deque(), 0, torch.cuda.Stream()
        self.vbar = ModelVBAR(2 * sum(layer.host.nbytes for layer in layers), 0)
        for layer in layout:
            layer.allocation, layer.signature = self.vbar.alloc(layer.host.nbytes), None
            layer.resident = None
        for index, layer in enumerate(layers):
            layer.module.forward = lambda x, index=index: self.forward(index, x)

    def forward(self, index, x):
        layer = self.layers[index]
        signature = vbar_fault(layer.allocation)
        if signature is None:
            return self.streamed(index, x)
        if not vbar_signature_compare(signature, layer.signature):
            layer.resident = layer.view(comfy_torch.aimdo_to_tensor(layer.allocation, x.device))
            layer.resident.copy_(layer.host, non_blocking=True)
            layer.signature = signature
            self.refused.discard(index)
        output = layer.run(x, layer.resident)
        vbar_unpin(layer.allocation)
        return output

    def streamed(self, index, x):
        main = torch.cuda.current_stream()
        self.refused.add(index)
        if not self.ahead or self.ahead[0][0] != index:
            self.ahead.clear()
            self.fetch(index)
        _, _, weight, copied = self.ahead.popleft()
        main.wait_event(copied)
        output = self.layers[index].run(x, weight)
        self.side.wait_stream(main)
        last = self.ahead[-1][0] if self.ahead else index
        for later in sorted(self.refused, key=lambda other: (other - last - 1) % len(self.layers)):
            if not self.fetch(later):
                break
        return output

    def fetch(self, index):
        layer = self.layers[index]
        start = self.end if self.end + layer.host.nbytes <= len(self.ring) else 0
        stop = start + layer.host.nbytes
        if any(start < taken.stop and taken.start < stop for _, taken, _, _ in self.ahead):
            return False
        weight = layer.view(self.ring[start:stop])
        with torch.cuda.stream(self.side):
            weight.copy_(layer.host, non_blocking=True)
        self.ahead.append((index, range(start, stop), weight, self.side.record_event()))
        self.end = stop
        return True

    def close(self):
        torch.cuda.synchronize()
        self.vbar.close()
        self.ahead.clear()
        self.ring = None
