"""Make `.to()`, `.half()` and the other conversions work on an offloaded module.

A new dtype or memory format is applied on the host, a weight at a time. A weight in a file is only marked to
be converted as it is read. Another device is refused before anything has changed.
"""

# ruff: noqa: SLF001  (they all end in `nn.Module._apply`, which has no public hook)

from __future__ import annotations

import copy
import threading
from collections import UserDict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from aimdo.backends.dynamo import never_compiled
from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.backends.tensors import outside_inference_mode, version_of
from aimdo.device import Device
from aimdo.models.exchange import become
from aimdo.models.internals import as_parameter, without_torch_function
from aimdo.models.subclasses import tensors_of, weights_in, while_idle
from aimdo.models.tensor import WeightTensor
from aimdo.models.weight import replace
from aimdo.storage.encoded import Encoded
from aimdo.storage.stored import is_lossless

Conversion = Callable[[Tensor], Tensor]
_REGISTRIES = "_parameters", "_buffers"

# The conversion of an enclosing module, which has checked it for all the weights within.
_under_way: ContextVar[Conversion | None] = ContextVar("conversion", default=None)


@dataclass
class Placement:
    """The move of a model to the device that its weights are paged on. It needs no check."""

    device: Device

    def __call__(self, tensor: Tensor) -> Tensor:
        if not self.device.backend.copies_files and type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu:
            tensor = tensor.clone()  # it may lie in a mapped file. It is small, so this is quicker than asking
        return tensor.to(self.device.name)


class _Effect(NamedTuple):
    dtype: torch.dtype
    memory_format: torch.memory_format
    changes_values: bool  # neither of those changes, and yet the result is a new tensor


def _effect(convert: Conversion, like: Tensor, name: str) -> _Effect | None:
    """Find what `convert` would do to `like`, by trying it on a tiny tensor with the same memory format."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    last = formats.get(like.ndim, torch.contiguous_format)
    was_last = not like.is_contiguous() and like.is_contiguous(memory_format=last)
    given = last if was_last else torch.contiguous_format
    probe = torch.empty([2] * min(like.ndim, 6), dtype=like.dtype, device=like.device, memory_format=given)
    result = convert(probe)
    if result.is_cpu and result.is_shared():
        raise RuntimeError("an offloaded model cannot be put in shared memory. aimdo.restore() it.")
    if result.device != probe.device:
        raise RuntimeError(
            f"cannot move the offloaded {name} to {result.device}. Call aimdo.release() to free its memory, or "
            "aimdo.restore() to make it an ordinary model."
        )
    if result is probe:
        return None
    if result.stride() != probe.stride():
        return _Effect(result.dtype, torch.contiguous_format if was_last else last, changes_values=False)
    return _Effect(result.dtype, torch.preserve_format, changes_values=result.dtype == probe.dtype)


class _PartlyHidden(UserDict[str, Any]):
    """A module's tensors, less some that torch's `_apply` would swap for new ones. Other threads see all."""

    def __init__(self, parameters: dict[str, Any], hidden: set[str]) -> None:
        self.data, self._hidden, self._thread = parameters, hidden, threading.get_ident()

    def __iter__(self) -> Iterator[str]:
        hidden = self._hidden if threading.get_ident() == self._thread else ()
        return iter([name for name in self.data if name not in hidden])

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(self.data, memo)


class GuardedApply:
    """Replaces a module's `_apply`. It converts the offloaded weights itself, and leaves the rest to torch."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._widened: dict[str, tuple[Tensor, int]] = {}  # each original, and the wide tensor's version

    def __deepcopy__(self, memo: dict[int, Any]) -> GuardedApply:
        return GuardedApply(copy.deepcopy(self._module, memo))

    def __reduce__(self) -> NoReturn:
        raise TypeError("an offloaded layer cannot be pickled. Save its state_dict(), or aimdo.restore() it.")

    @never_compiled
    def __call__(self, fn: Conversion, *args: Any, **kwargs: Any) -> Any:
        enclosing = _under_way.get()
        try:
            _under_way.set(fn)
            convert = partial(self._convert_all, fn, args, kwargs, is_outermost=fn is not enclosing)
            return while_idle(self._module, convert, recurse=False)
        finally:
            _under_way.set(enclosing)

    def _convert_all(self, fn: Conversion, args: Any, kwargs: dict[str, Any], is_outermost: bool) -> Any:
        module = self._module
        # Another thread may be here too.
        registries = {key: getattr(vars(module)[key], "data", vars(module)[key]) for key in _REGISTRIES}
        with without_torch_function():
            effects = {} if isinstance(fn, Placement) else self._check(fn, recurse=is_outermost)
            done = {key: self._convert_own(tensors, effects, fn) for key, tensors in registries.items()}
        hidden = {key: _PartlyHidden(registries[key], names) for key, names in done.items() if names}
        try:
            vars(module).update(hidden)
            return type(module)._apply(module, fn, *args, **kwargs)
        finally:
            vars(module).update({key: registries[key] for key in hidden})

    def _convert_own(
        self, tensors: dict[str, Any], effects: dict[object, _Effect | None], fn: Conversion
    ) -> set[str]:
        """Convert the paged ones of `tensors`, and return the names of those that torch must leave alone."""
        done = set()
        for name, parameter in list(tensors.items()):
            if isinstance(parameter, WeightTensor):
                if effect := effects.get(_form(parameter)):
                    self._convert(name, parameter, effect, fn)
                done.add(name)
            elif parameter is not None:
                is_wrapper = bool(weights_in(parameter))  # if it needs a change, its own class makes that
                if self._narrow(name, parameter, fn) or (is_wrapper and not effects.get(_form(parameter))):
                    done.add(name)
        return done

    def _check(self, fn: Conversion, recurse: bool) -> dict[object, _Effect | None]:
        """Return the effect of `fn` on each form of weight. Raise if it is not allowed, or one would not fit."""
        effects: dict[object, _Effect | None] = {}
        largest: dict[Any, int] = {}
        for parameter in filter(weights_in, tensors_of(self._module, recurse)):
            if _form(parameter) not in effects:
                effects[_form(parameter)] = _effect(fn, parameter, type(self._module).__name__)
            if (effect := effects[_form(parameter)]) and isinstance(parameter, WeightTensor):
                device = parameter.aimdo_use.weight.model.device
                stays_small = isinstance(parameter.stored_in_files(), Encoded) and _is_only_a_cast(effect)
                nbytes = 0 if stays_small else parameter.numel() * effect.dtype.itemsize
                largest[device] = max(largest.get(device, 0), nbytes)
        for device, nbytes in largest.items():
            device.validate(device.settings, nbytes)
        return effects

    def _convert(self, name: str, parameter: WeightTensor, effect: _Effect, fn: Conversion) -> None:
        weight, grad = parameter.aimdo_use.weight, parameter.grad
        dtype, order, changes_values = effect
        only_dtype = order is torch.preserve_format
        in_call = threading.get_ident() in weight.model.callers
        with torch.no_grad():
            if changes_values:
                parameter.data = fn(parameter)
            elif in_call and only_dtype and is_lossless(parameter.dtype, dtype):
                self._widen(name, parameter, dtype)
            else:
                stored = parameter.stored_in_files() if only_dtype else None
                with outside_inference_mode(), torch.no_grad():
                    value = stored.to(dtype) if stored else parameter.host_values().to(dtype, memory_format=order)
                with Uninterrupted():
                    become(parameter, _like(parameter, WeightTensor(*replace(weight, value))))
            if grad is not None:
                parameter.grad = fn(grad)

    def _widen(self, name: str, parameter: WeightTensor, dtype: torch.dtype) -> None:
        """Cast a weight on the device, and keep the original. A layer in fp8 does this within a call, and back."""
        original = _like(parameter, parameter.view_of_weight(parameter.aimdo_meta))
        with outside_inference_mode(), torch.no_grad():
            wide = _like(parameter, original.to(dtype))
        with Uninterrupted():
            become(parameter, wide)
            self._widened[name] = original, version_of(parameter)

    def _narrow(self, name: str, parameter: Tensor, fn: Conversion) -> bool:
        """Undo `_widen` if `fn` does just that, and return whether it does."""
        if name not in self._widened or not (effect := _effect(fn, parameter, name)):
            return False
        with Uninterrupted():
            original, version = self._widened.pop(name)
            is_back = effect == (original.dtype, torch.preserve_format, False) and version == version_of(parameter)
            if is_back:
                become(parameter, original)
            return is_back


def _is_only_a_cast(effect: _Effect) -> bool:
    return effect.memory_format is torch.preserve_format and not effect.changes_values


def _like(tensor: Tensor, other: Tensor) -> Tensor:
    return as_parameter(other) if isinstance(tensor, nn.Parameter) else other


def _form(tensor: Tensor) -> object:
    return tensor.dtype, tensor.device, tensor.ndim, tensor.is_contiguous()
