"""`WeightTensor`, which takes the place of an offloaded parameter in its module.

It has a shape, strides and a device, and no memory. Every operation on it arrives at `__torch_dispatch__`,
below autograd, where it gets device memory for just that long. So it is safe to touch at any time, from any
code, and what autograd saves for the backward pass is the `WeightTensor`, not memory that will be reused.
"""

import copy
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NoReturn

import torch
from torch._C import _disabled_torch_function_impl
from torch._guards import TracingContext

from aimdo.backends.dynamo import never_compiled
from aimdo.models import access, compile, dispatch_key
from aimdo.models.dispatch import Operation
from aimdo.models.internals import as_parameter, swap_tensor_impl
from aimdo.models.pageable import worth_paging
from aimdo.models.spans import Geometry
from aimdo.models.view import WeightView, users_attributes
from aimdo.models.weight import adopt, replace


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
        partial(swap_tensor_impl, parameter, other),
        partial(setattr, parameter, "__class__", type(other)),
        partial(setattr, other, "__class__", type(parameter)),
        partial(setattr, parameter, "__dict__", users_attributes(parameter) | vars(other)),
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


@dataclass(frozen=True)
class OffloadedAddress:
    """What `data_ptr()` gives outside a call. It can be compared, as libraries do to find ties, but not used."""

    weight: object
    start: int
    name: str = field(compare=False)

    def __index__(self, *other: object) -> NoReturn:
        raise RuntimeError(
            f"{self.name!r} is offloaded, and has an address only during a call of its model. "
            "Use torch operations on it, clone it, or aimdo.restore() the model."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mod__ = __and__ = __index__


class WeightTensor(WeightView):
    # With a `__torch_function__`, torch's own modules would leave their fused paths and give other bits.
    __torch_function__ = _disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return Operation(func, args, kwargs or {}, is_kernel=True).dispatch()

    # `torch.compile` takes it apart, and puts it together again, through these three.

    aimdo_key = cached_property(compile.make_key)  # type: ignore[assignment]

    @never_compiled
    def __tensor_flatten__(self) -> tuple[list[str], object]:
        return ["aimdo_key"], self.aimdo_traced or Geometry.of(self.aimdo_meta, self.device)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], geometry: Geometry, *outer: object) -> torch.Tensor:
        return compile.unflatten(WeightTensor, inner["aimdo_key"], geometry)

    # What follows does not pass through the dispatcher.

    @property
    def requires_grad(self) -> bool:
        return torch.Tensor.requires_grad.__get__(self)  # type: ignore[attr-defined,no-any-return]

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, requires_grad: bool = True) -> torch.Tensor:  # type: ignore[override]
        self.drop_device_tensors()
        return super().requires_grad_(requires_grad)

    def detach_(self) -> torch.Tensor:
        self.drop_device_tensors()
        return super().detach_()

    @property
    def data(self) -> torch.Tensor:
        return torch.Tensor.data.__get__(self)  # type: ignore[attr-defined,no-any-return]

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        with self.aimdo_use.weight.model.streamer.lock:
            if isinstance(self, WeightTensor):
                self._assign(value)
            else:  # another thread has restored the model
                self.data = value

    def _assign(self, value: torch.Tensor) -> None:
        if isinstance(value, WeightTensor):
            other: torch.Tensor = value.view_of_weight(value.aimdo_meta)
        elif value.device == self.device and worth_paging(value):
            other = WeightTensor(*replace(self.aimdo_use.weight, value))
        else:
            other = value.detach()
        if isinstance(other, WeightTensor) and Geometry.of(other, other.device) == Geometry.of(self, self.device):
            self.rebind_to(other)  # autograd's records stay good
        else:
            is_parameter = isinstance(self, torch.nn.Parameter)
            become(self, torch.nn.Parameter(other, requires_grad=False) if is_parameter else other)

    @never_compiled
    def data_ptr(self) -> Any:
        """Return an address that holds until the model's call ends, or outside a call an `OffloadedAddress`."""
        weight, start, _ = self.aimdo_use
        if threading.get_ident() not in weight.model.callers:
            return OffloadedAddress(weight.identity, start, weight.name)
        return access.hold(weight) + start

    const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        if self.aimdo_traced or TracingContext.try_get():  # the compiler only asks which tensors share one
            return super().untyped_storage()
        raise RuntimeError(
            f"{self.aimdo_use.weight.name!r} is offloaded, and has no storage to share or to look at. Use the "
            "model's state_dict(), or aimdo.restore() it."
        )

    def is_shared(self) -> bool:
        return self.is_cuda  # as for any tensor on a GPU

    # torch's own versions of these two take the device from the highest dispatch key, which here is aimdo's.

    def new(self, *args: Any, **kwargs: Any) -> torch.Tensor:  # type: ignore[override]
        return torch.empty(0, dtype=self.dtype, device=self.device).new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.new().new_tensor(*args, **kwargs)

    def __format__(self, spec: str) -> str:
        return format(self.host_values(), spec) if spec else repr(self)

    def tolist(self) -> Any:
        return self.host_values().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Return a read-only array, because an edit through it would go unnoticed."""
        if not force and (self.requires_grad or not self.is_cpu):
            raise TypeError("call .detach().cpu() on an offloaded weight before .numpy()")
        array = self.host_values().numpy()
        array.flags.writeable = False
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        return f"offloaded to {self.device}: {self.aimdo_traced or self.host_values()!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        weight, is_parameter = self.aimdo_use.weight, isinstance(self, torch.nn.Parameter)
        if not (is_parameter or weight.is_inner):
            return self.detach().clone()
        model = copy.deepcopy(weight.model, memo)
        with model.streamer.lock:
            weight.model.check_open()  # another thread may have restored it
            new, meta = adopt(model, weight.name, self.stored_in_files() or self.host_values().clone())
        new.is_inner = weight.is_inner
        tensor = WeightTensor(new, meta)
        return (as_parameter(tensor) if is_parameter else tensor).requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle it as an ordinary CPU tensor."""
        plain = self.host_values().requires_grad_(self.requires_grad)
        plain = torch.nn.Parameter(plain, self.requires_grad) if isinstance(self, torch.nn.Parameter) else plain
        vars(plain).update(users_attributes(self))
        return plain.__reduce_ex__(protocol)


dispatch_key.register()
compile.register(WeightTensor)
