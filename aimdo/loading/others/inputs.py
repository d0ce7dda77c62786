"""Go on moving a model's inputs to the device, as the other libraries' hooks do. Scripts rely on that."""

import threading
from typing import Any

import torch
from torch import nn


class _Mover:
    """A pair of forward hooks. With `returns`, outputs go to the device of the first input."""

    def __init__(self, device: str, returns: bool) -> None:
        from accelerate.utils import find_device, send_to_device

        self.device, self.returns = torch.device(device), returns
        self._find, self._send = find_device, send_to_device
        self._origins: dict[int, torch.device | None] = {}  # by thread

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if self.returns and not torch.compiler.is_compiling():
            self._origins[threading.get_ident()] = self._find([args, kwargs])
        return self._send(args, self.device), self._send(kwargs, self.device, skip_keys=_skipped(module))

    def after(self, module: nn.Module, args: object, output: object) -> object:
        origin = None if torch.compiler.is_compiling() else self._origins.pop(threading.get_ident(), None)
        return output if origin in (None, self.device) else self._send(output, origin, skip_keys=_skipped(module))


def _skipped(module: nn.Module) -> Any:
    """Return the keywords that transformers or diffusers want passed on as they are, such as a cache."""
    return getattr(module, "_skip_keys_device_placement", None) or getattr(module, "_skip_keys", None)


def _movers(module: nn.Module) -> list[tuple[str, int, _Mover]]:
    """Return a module's hooks of ours, each with its table and its key. torch has no public list of hooks."""
    return [
        (table, key, hook.__self__)
        for table in ("_forward_pre_hooks", "_forward_hooks")
        for key, hook in vars(module)[table].items()
        if isinstance(getattr(hook, "__self__", None), _Mover)
    ]


def move_inputs(module: Any, device: str, returns: bool) -> None:
    entries = [module]
    if getattr(getattr(module, "config", None), "is_encoder_decoder", False) and hasattr(module, "get_encoder"):
        entries.append(module.get_encoder())  # `generate` calls it directly
    for entry in entries:
        if not _movers(entry):
            mover = _Mover(device, returns)
            entry.register_forward_pre_hook(mover.before, with_kwargs=True)
            entry.register_forward_hook(mover.after)
        _movers(entry)[0][2].returns |= returns


def follow(module: nn.Module, device: str) -> None:
    """Send the inputs to `device` from now on, if they are moved at all."""
    for each in module.modules():
        for _, _, mover in _movers(each):
            mover.device = torch.device(device)


def stop_moving(module: nn.Module) -> None:
    for each in module.modules():
        for table, key, _ in _movers(each):
            del vars(each)[table][key]
            vars(each)["_forward_pre_hooks_with_kwargs"].pop(key, None)
