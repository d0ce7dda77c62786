"""`WeightTensor`: what stands in a module for an offloaded parameter.

It has a shape, strides and a device, and no memory. Every operation on it arrives at `__torch_dispatch__`,
below autograd, where it gets real memory for just that long. So it is safe to touch at any time, from any
code, and what autograd saves for the backward pass is the stand-in, not memory that will be reused.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from aimdo.backends.dynamo import never_compiled
from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.backends.tensors import copy_flags, outside_inference_mode, tensor_at
from aimdo.models import access, entry
from aimdo.models.adoption import adopt, adopt_stored, replace
from aimdo.models.dispatch import Operation
from aimdo.models.pointers import OffloadedAddress, refuse_as_data, refuse_pointer
from aimdo.models.weight import TensorUse, TensorWeight
from aimdo.storage.stored import Stored
from aimdo.util.sizes import KiB

if TYPE_CHECKING:
    from aimdo.models.compile import Outline

_SMALL_MATRIX, _SMALL_VECTOR = 16 * KiB, 256 * KiB
_MOST_REALS = 6  # in a steady loop, a streamed weight comes back to the same few places in the ring


def worth_paging(tensor: torch.Tensor) -> bool:
    """Biases and norms take next to no room, and paging them would double the number of faults."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and tensor.nbytes >= (_SMALL_MATRIX if tensor.ndim > 1 else _SMALL_VECTOR)
    )


def _users_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in WeightTensor._ATTRIBUTES}


def become(parameter: torch.Tensor, other: torch.Tensor) -> None:
    """Turn `parameter` into `other`, in place, so that ties and references to it survive.

    `torch.utils.swap_tensors` does this too, but refuses while any view, graph or weak reference to the
    parameter exists. Those are common, and go on using the old tensor.
    """
    grad, grad_dtype = parameter.grad, getattr(parameter, "grad_dtype", parameter.dtype)  # from torch 2.10 on
    has_own_grad_dtype = grad_dtype != parameter.dtype
    hooks = {name: getattr(parameter, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    if other.is_floating_point() or other.is_complex():
        other.requires_grad_(parameter.requires_grad)
    steps = [
        partial(torch._C._swap_tensor_impl, parameter, other),  # type: ignore[attr-defined]
        partial(setattr, parameter, "__class__", type(other)),
        partial(setattr, other, "__class__", type(parameter)),
        partial(setattr, parameter, "__dict__", _users_attributes(parameter) | vars(other)),
        partial(setattr, other, "__dict__", vars(parameter)),
    ]
    list(map(partial.__call__, steps))  # with no bytecode between them, no thread or signal sees half of it
    if has_own_grad_dtype:
        parameter.grad_dtype = grad_dtype
    if (
        grad is not None
        and grad.shape == parameter.shape
        and (has_own_grad_dtype or grad.dtype == parameter.dtype)
    ):
        parameter.grad = grad.to(parameter.device)
    for name, registered in hooks.items():
        if registered:
            setattr(parameter, name, registered)  # which registers them with the new tensor


class WeightTensor(torch.Tensor):
    _ATTRIBUTES = ("_use", "_view", "_reals", "_key", "_is_param")

    _use: TensorUse
    _view: torch.Tensor  # its outline
    _reals: dict[int, torch.Tensor]  # its recent views of device memory, by address
    _traced: Outline | None = None  # the compiler's likeness of a weight has this and `_key`, and nothing else

    # With a `__torch_function__`, torch's own modules would leave their fused paths and give other bits.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[WeightTensor], weight: TensorWeight, view: torch.Tensor) -> WeightTensor:
        use = weight.use_by(view)
        with outside_inference_mode():
            tensor: WeightTensor = torch.Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
                cls,
                view.shape,
                strides=view.stride(),
                storage_offset=view.storage_offset(),
                dtype=view.dtype,
                device=torch.device(weight.model.device.name),
                _extra_dispatch_keys=entry.KEYS,
            )
        copy_flags(view, tensor)
        refuse_pointer(tensor, weight.name)
        tensor._use, tensor._view, tensor._reals = use, view, {}
        return tensor

    @classmethod
    def _parameter(cls, weight: TensorWeight, view: torch.Tensor) -> WeightTensor:
        tensor = cls(weight, view)
        tensor._is_param = True  # type: ignore[attr-defined]  # how `isinstance(x, nn.Parameter)` decides
        return tensor

    def _with_view(self, view: torch.Tensor) -> WeightTensor:
        return WeightTensor(self._use.weight, view)

    def _at(self, address: int) -> torch.Tensor:
        """The real tensor, if the bytes of this one are at `address`."""
        real = self._reals.get(address)
        if real is None:
            nbytes = self._use.stop - self._use.start
            real = copy_flags(self, tensor_at(self.device, address, nbytes, self.dtype, self.shape, self.stride()))
            real.requires_grad = self.requires_grad  # matmul chooses its kernels by this, even under no_grad
            if len(self._reals) == _MOST_REALS:
                self._reals.clear()
            self._reals[address] = real
        return real

    def _within(self, storage: torch.UntypedStorage, start: int) -> torch.Tensor:
        """The real tensor, if `storage` has the bytes of its weight from `start` on."""
        offset = max(self._use.start - start, 0) // self.itemsize
        with outside_inference_mode():
            real = torch.empty(0, dtype=self.dtype, device=self.device)
            real.set_(storage, offset, self.shape, self.stride())  # type: ignore[call-overload]
        return copy_flags(self, real).requires_grad_(self.requires_grad)

    def _read(self) -> torch.Tensor:
        return copy_flags(self, self._use.weight.read(self._view))

    def _alias(self) -> torch.Tensor:
        return copy_flags(self, self._use.weight.alias(self._view))

    def _stored(self) -> Stored | None:
        """Where it lies in files, if it is all of a weight that has not been edited."""
        copy = self._use.weight.copy
        stored = None if copy.loan else copy.stored
        is_whole = stored and (stored.shape, stored.dtype) == (self.shape, self.dtype) and self.is_contiguous()
        return stored if is_whole and not (self.is_conj() or self.is_neg()) else None

    def _exported(self) -> torch.Tensor:
        """The host copy, for a user to read or edit."""
        weight = self._use.weight
        weight.model.invalidate(weight)  # an edit through `.data` or numpy moves no version counter
        return self._alias()

    def _is_same_view(self, other: object) -> bool:
        return isinstance(other, WeightTensor) and (other._use, _geometry(other._view)) == (
            self._use,
            _geometry(self._view),
        )

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return Operation(cls, func, args, kwargs or {}).run_as_kernel()

    # How `torch.compile` takes it apart. That module is imported only when it is needed.

    @cached_property
    def _key(self) -> torch.Tensor:
        from aimdo.models.compile import make_key

        return make_key(self)

    @never_compiled
    def __tensor_flatten__(self) -> tuple[list[str], object]:
        from aimdo.models.compile import Outline

        return ["_key"], self._traced or Outline.of(self._view, self.device)

    @staticmethod
    def __tensor_unflatten__(*parts: Any) -> torch.Tensor:
        from aimdo.models.compile import unflatten

        return unflatten(*parts)

    # What follows does not pass through the dispatcher.

    @property
    def requires_grad(self) -> bool:
        return bool(torch.Tensor.requires_grad.__get__(self))  # type: ignore[attr-defined]

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> torch.Tensor:  # type: ignore[override]
        self._reals = {}
        return super().requires_grad_(requires_grad)

    def detach_(self) -> torch.Tensor:
        self._reals = {}
        return super().detach_()

    @property
    def data(self) -> torch.Tensor:
        data: torch.Tensor = torch.Tensor.data.__get__(self)  # type: ignore[attr-defined]
        return data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        with self._use.weight.model.streamer.lock:
            if isinstance(self, WeightTensor):
                self._assign(value)
            else:  # another thread has restored the model
                self.data = value

    def _assign(self, value: torch.Tensor) -> None:
        if isinstance(value, WeightTensor):
            other: torch.Tensor = WeightTensor(value._use.weight, value._view)
        elif value.device == self.device and worth_paging(value):
            other = WeightTensor(*replace(self._use.weight, value))
        else:
            other = value.detach()
        if isinstance(other, WeightTensor) and (other.device, _geometry(other)) == (self.device, _geometry(self)):
            self._stand_for(other)  # autograd's records stay good
        else:
            is_parameter = isinstance(self, torch.nn.Parameter)
            become(self, torch.nn.Parameter(other, requires_grad=False) if is_parameter else other)

    def _resize_to(self, value: torch.Tensor) -> None:
        """Like `.data = value`, within an operation: torch is about to return this very tensor."""
        other = WeightTensor(*replace(self._use.weight, value))
        with Uninterrupted(), torch._C._DisableTorchDispatch():
            torch.Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
            self._stand_for(other)

    def _stand_for(self, other: WeightTensor) -> None:
        vars(self).pop("_key", None)
        self._use, self._view, self._reals = other._use, other._view, {}

    @never_compiled
    def data_ptr(self) -> Any:
        """An address to read the weight at, until the model's call ends."""
        weight, start, _ = self._use
        if threading.get_ident() not in weight.model.callers:
            return OffloadedAddress(weight.identity, start, weight.name)
        return access.hold(weight) + start

    const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        if (
            self._traced or torch._guards.TracingContext.try_get()
        ):  # the compiler only asks which tensors share one
            return super().untyped_storage()
        raise RuntimeError(
            f"{self._use.weight.name!r} is offloaded, and has no storage to share or to look at. Use the model's "
            "state_dict(), or aimdo.restore() it."
        )

    def is_shared(self) -> bool:
        return self.is_cuda  # as for any tensor on a GPU

    # These two take a tensor's highest dispatch key for its device, and that is the one of `entry.py`.

    def new(self, *args: Any, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        return torch.empty(0, dtype=self.dtype, device=self.device).new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.new().new_tensor(*args, **kwargs)

    def __format__(self, spec: str) -> str:
        return format(self._read(), spec) if spec else repr(self)

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A read-only array: an edit through it would go unnoticed."""
        if not force and (self.requires_grad or not self.is_cpu):
            raise TypeError("call .detach().cpu() on an offloaded weight before .numpy()")
        array = self._read().numpy()
        array.flags.writeable = False
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        return f"offloaded to {self.device}: {self._traced or self._read()!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        weight, is_parameter = self._use.weight, isinstance(self, torch.nn.Parameter)
        if not (is_parameter or weight.is_packed):
            return self.detach().clone()
        model = copy.deepcopy(weight.model, memo)
        with model.streamer.lock:
            weight.model.check_open()  # another thread may have restored it
            if stored := self._stored():
                new, view = adopt_stored(model, weight.name, stored)
            else:
                new, (view,) = adopt(model, weight.name, [self._read().clone()])
        new.is_packed = weight.is_packed
        return (WeightTensor._parameter if is_parameter else WeightTensor)(new, view).requires_grad_(
            self.requires_grad
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved, it is an ordinary CPU tensor."""
        plain = self._read().requires_grad_(self.requires_grad)
        plain = torch.nn.Parameter(plain, self.requires_grad) if isinstance(self, torch.nn.Parameter) else plain
        vars(plain).update(_users_attributes(self))
        return plain.__reduce_ex__(protocol)


refuse_as_data(WeightTensor)
entry.register(WeightTensor)


def _geometry(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()
