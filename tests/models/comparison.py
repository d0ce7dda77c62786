"""What "the same model" and "the same process" mean, for the tests of the loader and for the sweep."""

import random
from contextlib import contextmanager

import numpy
import torch
from torch import nn
from torch.utils import _device, _python_dispatch
from torch.utils._pytree import keystr, tree_leaves_with_path


def tensors(model):
    """Every parameter, buffer and plain tensor attribute, by name."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        own = {
            name: value
            for name, value in vars(module).items()
            if isinstance(value, torch.Tensor | dict | list | tuple)
        }
        for keys, value in tree_leaves_with_path(own):
            if isinstance(value, torch.Tensor):
                found[path + keystr(keys)] = value
    return found


def bits(tensor):
    dense = tensor.detach().to_dense().cpu()
    return torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).flatten().view(torch.uint8)


def differences(found, expected):
    """How two dicts of tensors differ. A tensor that is expected on the meta device may have any values."""
    result = [f"{name} is in only one" for name in found.keys() ^ expected.keys()]
    for name in [name for name in expected if name in found]:
        one, other = found[name], expected[name]
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            result.append(f"{name} is {one.dtype} {list(one.shape)}, not {other.dtype} {list(other.shape)}")
        elif not other.is_meta and (one.is_meta or not torch.equal(bits(one), bits(other))):
            result.append(f"{name} has other values")
    return result


def process_state():
    """What the libraries' own loaders change under other threads, apart from the random generators."""
    hooks = {name: dict(value) for name, value in vars(nn.modules.module).items() if "registration_hooks" in name}
    return hooks | {
        "default dtype": torch.get_default_dtype(),
        "default device": _device.CURRENT_DEVICE,
        "dispatch flag": _python_dispatch.is_in_torch_dispatch_mode(),
        "torch.nn.init": (nn.init.normal_, nn.init.kaiming_uniform_, nn.init.zeros_),
        "nn.Module": (nn.Module.register_parameter, nn.Module.register_buffer),
        "torch": (torch.linspace, torch.get_default_dtype, torch.set_default_dtype),
    }


def generator_state():
    _, words, position, *_ = numpy.random.get_state()
    return {
        "torch's generator": torch.get_rng_state().numpy().tobytes(),
        "numpy's generator": (words.tobytes(), position),
        "Python's generator": random.getstate(),
    }


@contextmanager
def watching_the_process():
    """Yields a set, which gets the name of all that has changed whenever a layer is added, or at the end."""
    changed = set()

    def look(state):
        changed.update(name for name, value in state.items() if value != before[name])

    with nn.modules.module.register_module_module_registration_hook(lambda *_: look(process_state())):
        before = process_state() | generator_state()
        yield changed
        look(process_state() | generator_state())
