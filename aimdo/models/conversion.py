"""`.to()`, `.half()` and their kin, on an offloaded module.

A new dtype or memory format is applied on the host, a weight at a time. A weight in a file is only marked to
be converted as it is read. Another device is refused before anything has changed.
"""

from __future__ import annotations

import copy
import threading
from collections import UserDict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from aimdo.backends.dynamo import never_compiled
from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.backends.tensors import outside_inference_mode
from aimdo.device import Device
from aimdo.models.adoption import replace
from aimdo.models.subclasses import as_parameter, offloaded_weights, weights_in, while_locked
from aimdo.models.tensor import WeightTensor, become
from aimdo.storage.stored import is_lossless

Conversion = Callable[[Tensor], Tensor]

_under_way: ContextVar[Conversion | None] = ContextVar("conversion", default=None)
"""The conversion of an enclosing module, which has checked it for all the weights within."""


class Placement(NamedTuple):
    """The move of a model to the device that its weights are paged on. It needs no check."""

    device: Device

    def __call__(self, tensor: Tensor) -> Tensor:
        if not self.device.backend.copies_files and type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu:
            tensor = tensor.clone()  # it may lie in a mapped file. It is small, so this is quicker than asking
        return tensor.to(self.device.name)


class _Effect(NamedTuple):
    dtype: torch.dtype
    memory_format: torch.memory_format
    is_other: bool  # neither of those changes, and yet it makes a new tensor


def _effect(convert: Conversion, like: Tensor, name: str) -> _Effect | None:
    """What `convert` would do to `like`, found on a tiny tensor with the same order of dimensions."""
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
        return _Effect(result.dtype, torch.contiguous_format if was_last else last, is_other=False)
    return _Effect(result.dtype, torch.preserve_format, is_other=result.dtype == probe.dtype)


class _Hiding(UserDict[str, Any]):
    """A module's parameters, less some that torch's `_apply` would swap for new tensors. Other threads see all."""

    def __init__(self, parameters: dict[str, Any], hidden: set[str]) -> None:
        self.data, self._hidden, self._thread = parameters, hidden, threading.get_ident()

    def __iter__(self) -> Iterator[str]:
        hidden = self._hidden if threading.get_ident() == self._thread else ()
        return iter([name for name in self.data if name not in hidden])

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(self.data, memo)


class GuardedApply:
    """A module's `_apply`, which is what those methods call."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._widened: dict[str, tuple[WeightTensor, int]] = {}  # each original, and the wide tensor's version

    def __deepcopy__(self, memo: dict[int, Any]) -> GuardedApply:
        return GuardedApply(copy.deepcopy(self._module, memo))

    def __reduce__(self) -> NoReturn:
        raise TypeError("an offloaded layer cannot be pickled. Save its state_dict(), or aimdo.restore() it.")

    @never_compiled
    def __call__(self, fn: Conversion, *args: Any, **kwargs: Any) -> Any:
        enclosing = _under_way.get()
        try:
            _under_way.set(fn)
            own = offloaded_weights(self._module, recurse=False)
            return while_locked(own, lambda: self._apply(fn, args, kwargs, is_outermost=fn is not enclosing))
        finally:
            _under_way.set(enclosing)

    def _apply(self, fn: Conversion, args: tuple[Any, ...], kwargs: dict[str, Any], is_outermost: bool) -> Any:
        module = self._module
        parameters = getattr(module._parameters, "data", module._parameters)  # another thread may be here too
        effects = {} if isinstance(fn, Placement) else self._check(fn, recurse=is_outermost)
        done = set()
        for name, parameter in list(parameters.items()):
            if isinstance(parameter, WeightTensor):
                if effect := effects.get(_kind(parameter)):
                    self._convert(name, parameter, effect, fn)
                done.add(name)
            elif parameter is not None and (self._narrow(name, parameter, fn) or _is_left(parameter, effects)):
                done.add(name)
        if not done:
            return type(module)._apply(module, fn, *args, **kwargs)
        try:
            module.__dict__["_parameters"] = _Hiding(parameters, done)
            return type(module)._apply(module, fn, *args, **kwargs)
        finally:
            module.__dict__["_parameters"] = parameters

    def _check(self, fn: Conversion, recurse: bool) -> dict[object, _Effect | None]:
        effects: dict[object, _Effect | None] = {}
        largest: dict[Any, int] = {}
        for parameter in self._module.parameters(recurse):
            for weight in weights_in(parameter):
                if _kind(parameter) not in effects:
                    effects[_kind(parameter)] = _effect(fn, parameter, type(self._module).__name__)
                if (effect := effects[_kind(parameter)]) and isinstance(parameter, WeightTensor):
                    device = weight._use.weight.model.device
                    largest[device] = max(largest.get(device, 0), weight.numel() * effect.dtype.itemsize)
        for device, nbytes in largest.items():
            device.validate(device.settings, nbytes)
        return effects

    def _convert(self, name: str, parameter: WeightTensor, effect: _Effect, fn: Conversion) -> None:
        weight, grad = parameter._use.weight, parameter.grad
        only_dtype = effect.memory_format is torch.preserve_format
        in_call = threading.get_ident() in weight.model.callers
        with torch.no_grad():
            if effect.is_other:
                parameter.data = fn(parameter)
            elif in_call and only_dtype and is_lossless(parameter.dtype, effect.dtype):
                self._widen(name, parameter, effect.dtype)
            else:
                stored = parameter._stored() if only_dtype else None
                with outside_inference_mode(), torch.no_grad():
                    value = (
                        stored.to(effect.dtype)
                        if stored
                        else parameter._read().to(effect.dtype, memory_format=effect.memory_format)
                    )
                with Uninterrupted():
                    become(parameter, WeightTensor._parameter(*replace(weight, value)))
            if grad is not None:
                parameter.grad = fn(grad)

    def _widen(self, name: str, parameter: WeightTensor, dtype: torch.dtype) -> None:
        """In the middle of a call, this is a layer that is kept in fp8 and cast for each use. It will be back."""
        original = WeightTensor._parameter(parameter._use.weight, parameter._view)
        with outside_inference_mode(), torch.no_grad():
            wide = as_parameter(original.to(dtype))
        with Uninterrupted():
            become(parameter, wide)
            self._widened[name] = original, parameter._version

    def _narrow(self, name: str, parameter: Tensor, fn: Conversion) -> bool:
        """Undo `_widen`, if `fn` does just that."""
        if name not in self._widened or not (effect := _effect(fn, parameter, name)):
            return False
        with Uninterrupted():
            original, version = self._widened.pop(name)
            is_back = effect == (original.dtype, torch.preserve_format, False) and version == parameter._version
            if is_back:
                become(parameter, original)
            return is_back


def _kind(tensor: Tensor) -> object:
    return tensor.dtype, tensor.device, tensor.ndim, tensor.is_contiguous()


def _is_left(parameter: Tensor, effects: dict[object, _Effect | None]) -> bool:
    """Whether this is a packed parameter that needs no change. Otherwise its own class decides."""
    return bool(weights_in(parameter)) and not effects.get(_kind(parameter))
