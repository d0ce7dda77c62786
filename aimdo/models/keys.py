"""The key of a weight: a tiny tensor that stands for it among the inputs of a compiled graph.

A key is known by its address, since reading it would wait for the device. torch.compile captures a CUDA graph
again when such an input has moved. So a model whose graphs are outdated gets new keys.
"""

import sys
import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from aimdo.backends.dynamo import never_compiled
from aimdo.kernels.gather import has_kernel
from aimdo.models import capture
from aimdo.models.internals import mark_static
from aimdo.models.spans import Geometry
from aimdo.models.view import WeightView
from aimdo.models.weight import TensorWeight
from aimdo.streaming.captures import can_be_direct
from aimdo.streaming.model import PagedModel

FORMAT = 3
"""Raise this with any change to what a graph looks like, or the compiler's cache would bring back old ones."""

_by_address: weakref.WeakValueDictionary[int, TensorWeight] = weakref.WeakValueDictionary()
_by_value: weakref.WeakValueDictionary[int, TensorWeight] = weakref.WeakValueDictionary()


class Signature(NamedTuple):
    """All that a compiled graph assumes of a weight."""

    geometry: Geometry
    can_capture: bool


class _Keys:
    """What the keys of one model have in common."""

    def __init__(self, generation: int) -> None:
        self.generation, self.checked_at = generation, -1
        self.can_capture: bool | None = None  # until it is asked
        self.owners: weakref.WeakValueDictionary[int, WeightView] = weakref.WeakValueDictionary()  # by id

    def renew(self, generation: int) -> None:
        while self.owners:
            vars(self.owners.popitem()[1]).pop("aimdo_key", None)
        self.generation, self.checked_at, self.can_capture = generation, -1, None


_keys: weakref.WeakKeyDictionary[PagedModel, _Keys] = weakref.WeakKeyDictionary()


def make_key(tensor: WeightView) -> Tensor:
    weight = _by_value[id(tensor.aimdo_use.weight)] = tensor.aimdo_use.weight
    with _disable_current_modes(), torch.inference_mode(False):
        key = torch.full([1], id(weight), dtype=torch.int64, device=tensor.device)
    if isinstance(tensor, torch.nn.Parameter):
        mark_static(key)
    _keys_of(weight.model).owners[id(tensor)] = tensor
    _by_address[key.data_ptr()] = weight
    weakref.finalize(key.untyped_storage(), _by_address.pop, key.data_ptr(), None).atexit = False
    return key


def weight_of(key: Tensor) -> TensorWeight:
    if (weight := _by_address.get(key.data_ptr())) is None:  # it may be a copy of a key
        if key.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a view of an offloaded weight is an input of this CUDA graph, and each call might bring another. "
                "Take the view within the compiled code, or compile without CUDA graphs."
            )
        if (weight := _by_value.get(int(key))) is None:
            raise RuntimeError("a compiled graph uses a weight that is no longer offloaded. Call the model again.")
    elif graph := capture.active and capture.current(weight.model):
        graph.keys.append(key)  # it knows the key by its address, which no other may get while it lives
    return weight


def geometry_of(tensor: WeightView) -> Geometry:
    return Geometry.of(tensor.aimdo_meta, tensor.device)


def text_of(tensor: WeightView) -> str:
    """Return the geometry as `aimdo::fetch` takes it."""
    return sys.intern(f"{tuple(geometry_of(tensor))!r}  # {FORMAT}")


def _keys_of(model: PagedModel) -> _Keys:
    return _keys.get(model) or _keys.setdefault(model, _Keys(model.captures.generation))


@never_compiled
def can_capture(tensor: WeightView) -> bool:
    """Return whether a CUDA graph can hold the tensor's model. Its graphs ask this before each of their runs.

    So this is also when the model gets new keys, if it needs them.
    """
    keys = _keys_of(model := tensor.aimdo_use.weight.model)
    if keys.checked_at != model.device.lock.changes or keys.generation != model.captures.generation:
        _check(model, keys)
    return bool(keys.can_capture)


def _check(model: PagedModel, keys: _Keys) -> None:
    is_capturing = bool(capture.active and capture.current(model))
    if is_capturing and keys.can_capture is not None:
        return
    with model.streamer.lock:
        if not (model.callers or model.closed or is_capturing):  # only a part of the model is called
            model.current_table()
        model.captures.renew_if_due(model)
        for other, theirs in list(_keys.items()):  # a graph that was traced on one model may run on several
            if other.streamer is model.streamer and theirs.generation != other.captures.generation:
                theirs.renew(other.captures.generation)
        if keys.can_capture is None:
            others = [weight for weight in model.weights if not can_be_direct(weight)]
            is_held = not others or (has_kernel(model.device.backend) and model.can_lock(others))
            keys.can_capture = model.device.name != "cpu" and is_held
        keys.checked_at = model.device.lock.changes
