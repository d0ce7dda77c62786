"""The state of a `WeightTensor`: which bytes of which weight it views. The operations on it build on this."""

from __future__ import annotations

import weakref
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.backends.tensors import outside_inference_mode, tensor_at
from aimdo.models.hits import Hit
from aimdo.models.internals import forbid_data_pointer, make_wrapper_subclass, without_torch_dispatch
from aimdo.models.kernel_state import WEIGHT_KEYS
from aimdo.models.observation import observed
from aimdo.models.spans import Geometry, copy_flags, tensor_in
from aimdo.models.weight import TensorUse, TensorWeight, replace
from aimdo.storage.stored import Stored

_MOST_DEVICE_TENSORS = 6  # in a steady loop, a streamed weight comes back to the same few places in the ring
_OWN_ATTRIBUTES = {"aimdo_use", "aimdo_meta", "aimdo_key", "aimdo_geometry", "aimdo_hit", "aimdo_stack"}
_OWN_ATTRIBUTES |= {"aimdo_text", "_device_tensors", "_is_param"}
# The views of each weight that is no parameter, by id. See caches.py.
_views: weakref.WeakKeyDictionary[TensorWeight, weakref.WeakValueDictionary[int, WeightView]]
_views = weakref.WeakKeyDictionary()


class DeviceTensors(dict[int, Tensor]):
    """By address. Unlike a dict, it can have a weak reference, which tells when they are dropped."""


class WeightView(Tensor):
    """The base of `WeightTensor`. Its names must not collide with those that programs put on parameters.

    A restore on another thread can make it a plain tensor at any moment, unless the streamer's lock is held.
    """

    aimdo_kind: ClassVar[type[Tensor]] = Tensor  # see kinds.py
    aimdo_class: ClassVar[Any]  # `WeightTensor`, which views have, whatever the kind
    aimdo_use: TensorUse
    aimdo_meta: Tensor  # a meta tensor with the same shape, strides and offset, on which views are worked out
    aimdo_key: Tensor  # see keys.py
    aimdo_traced: Any = None  # while the compiler traces it, it has only the key and this `Signature`
    aimdo_hit: Hit | None
    aimdo_stack: Any = None  # a `gathering.Stack`
    _device_tensors: DeviceTensors  # the recent results of `device_tensor_at`

    @staticmethod
    def __new__(cls: type[WeightView], weight: TensorWeight, meta: Tensor) -> WeightView:
        use, view = weight.use_by(meta), cls.aimdo_blank(meta, torch.device(weight.model.device.name))
        forbid_data_pointer(view, weight.name)
        view.aimdo_use, view.aimdo_meta = use, meta
        view.drop_device_tensors()
        if weight.is_inner:
            note_view(view)
        if observation := observed.get():
            observation.note_view(view)
        return view

    @classmethod
    def aimdo_blank(cls, meta: Tensor, device: torch.device) -> WeightView:
        """Return a tensor that lies as `meta` does, and that is no view of a weight yet."""
        geometry = meta.shape, meta.stride(), meta.storage_offset()
        with outside_inference_mode():
            view = make_wrapper_subclass(
                cls, *geometry, dtype=meta.dtype, device=device, _extra_dispatch_keys=WEIGHT_KEYS
            )
        return cast(WeightView, copy_flags(meta, view))

    def view_of_weight(self, meta: Tensor) -> WeightView:
        """Return the view of the same weight that `meta` describes."""
        view: WeightView = self.aimdo_class(self.aimdo_use.weight, meta)
        return view

    def view_at(self, start: int, like: Tensor) -> WeightView:
        """Return a view of the same weight that begins at its byte `start`, and is otherwise like `like`."""
        meta = self.aimdo_meta
        origin = int(meta.storage_offset()) * meta.itemsize - self.aimdo_use.start
        return self.view_of_weight(copy_flags(like, tensor_in(meta.untyped_storage(), origin + start, like)))

    def is_same_view(self, other: object) -> bool:
        if not isinstance(other, WeightView) or other.aimdo_use != self.aimdo_use:
            return False
        return Geometry.of(other.aimdo_meta, other.device) == Geometry.of(self.aimdo_meta, self.device)

    def rebind_to(self, other: WeightView) -> None:
        """View the bytes that `other` views. The two must have the same geometry by now."""
        for name in "aimdo_key", "aimdo_geometry", "aimdo_text":
            vars(self).pop(name, None)
        self.drop_device_tensors()
        self.aimdo_use, self.aimdo_meta = other.aimdo_use, other.aimdo_meta
        note_view(self)

    def replace_weight(self, value: Tensor) -> None:
        """Do `.data = value` within an operation, where torch is about to return this very tensor."""
        other = self.aimdo_class(*replace(self.aimdo_use.weight, value))
        with Uninterrupted(), without_torch_dispatch():
            Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
            self.rebind_to(other)

    def device_tensor_at(self, address: int) -> Tensor:
        """Return a plain tensor like this one, given that its bytes are at that address on the device."""
        plain = self._device_tensors.get(address)
        if plain is None:
            nbytes = self.aimdo_use.stop - self.aimdo_use.start
            plain = tensor_at(self.device, address, nbytes, self.dtype, self.shape, self.stride())
            copy_flags(self, plain).requires_grad = self.requires_grad  # even without grad, matmul reads this
            if len(self._device_tensors) == _MOST_DEVICE_TENSORS:
                self._device_tensors.clear()
            self._device_tensors[int(address)] = plain  # the address itself may own memory
        return plain

    def device_tensor_in(self, storage: torch.UntypedStorage, start: int) -> Tensor:
        """Return a plain tensor like this one, given that `storage` has its weight's bytes from `start` on."""
        plain = tensor_in(storage, max(self.aimdo_use.start - start, 0), self)
        return copy_flags(self, plain).requires_grad_(self.requires_grad)

    def drop_device_tensors(self) -> None:
        self._device_tensors, self.aimdo_hit, self.aimdo_stack = DeviceTensors(), None, None

    def host_values(self) -> Tensor:
        """Return the values on the CPU. They may be the host copy itself, or a copy of it."""
        return copy_flags(self, self.aimdo_use.weight.read(self.aimdo_meta))

    def host_bytes(self) -> Tensor:
        """Return all the bytes of its weight on the CPU."""
        return self.view_at(
            0, torch.empty(self.aimdo_use.weight.stop, dtype=torch.uint8, device="meta")
        ).host_values()

    def host_alias(self) -> Tensor:
        """Return the host copy itself, for a user to read or edit."""
        return copy_flags(self, self.aimdo_use.weight.alias(self.aimdo_meta))

    def stored_in_files(self) -> Stored | None:
        """Return where it lies in files, if it is all of a weight that has not been edited."""
        copy = self.aimdo_use.weight.copy
        stored = None if copy.loan else copy.stored
        is_whole = stored and (stored.shape, stored.dtype) == (self.shape, self.dtype) and self.is_contiguous()
        return stored if is_whole and not (self.is_conj() or self.is_neg()) else None


def note_view(view: WeightView) -> None:
    if (weight := view.aimdo_use.weight).is_inner:
        _views.setdefault(weight, weakref.WeakValueDictionary())[id(view)] = view


def views_of(weight: TensorWeight) -> list[WeightView]:
    """Return all the tensors on a weight that is no parameter."""
    known = list(_views[weight].values()) if weight in _views else []
    return [view for view in known if isinstance(view, WeightView) and view.aimdo_use.weight is weight]


def users_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


def has_users_attributes(tensor: Tensor) -> bool:
    return not _OWN_ATTRIBUTES.issuperset(vars(tensor))
