"""Notice the paged buffers and attributes that a model keeps writing to, and make them ordinary tensors again.

Each edit of a paged tensor waits for the device and goes through the host, which a cache cannot afford.
"""

import inspect
import threading
import weakref
from contextlib import suppress

import torch
from torch import Tensor

from aimdo.backends.dynamo import never_compiled
from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.backends.tensors import outside_inference_mode
from aimdo.models import access
from aimdo.models.exchange import become
from aimdo.models.internals import MODULE_CALL, without_torch_function
from aimdo.models.observation import observed
from aimdo.models.spans import copy_flags, tensor_in
from aimdo.models.view import WeightView, views_of
from aimdo.models.weight import TensorWeight

_edited: weakref.WeakSet[TensorWeight] = weakref.WeakSet()  # once, which may only have initialized them
pending: list[weakref.ref[TensorWeight]] = []


def is_in_call(weight: TensorWeight) -> bool:
    if threading.get_ident() in weight.model.callers:
        return True
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) and frame.f_code is not MODULE_CALL:
        pass
    return frame is not None


def note_edit(weight: TensorWeight, is_cache: bool = False) -> None:
    """Count an edit. The second one that a model's own code makes shows that the tensor is a cache."""
    if observation := observed.get():
        observation.has_edits = True
    if weight.is_inner and (is_cache or is_in_call(weight)):
        if (is_cache or weight in _edited) and weakref.ref(weight) not in pending:
            pending.append(weakref.ref(weight))
        _edited.add(weight)


@never_compiled
def stop_paging() -> None:
    """Give the pending caches memory of their own. No operation on them may be under way in this thread."""
    with suppress(IndexError, torch.OutOfMemoryError), without_torch_function():  # without room, it stays paged
        while True:
            if weight := pending.pop()():
                with weight.model.streamer.lock:
                    _make_ordinary(weight, views_of(weight))


def _make_ordinary(weight: TensorWeight, views: list[WeightView]) -> None:
    if weight.model.closed or not views or any(view.requires_grad for view in views):
        return
    memory = access.copy_of(weight)
    with outside_inference_mode(), Uninterrupted():
        for view in views:
            start = int(memory.storage_offset()) + view.aimdo_use.start
            plain: Tensor = copy_flags(view, tensor_in(memory.untyped_storage(), start, view))
            become(view, torch.nn.Parameter(plain, False) if isinstance(view, torch.nn.Parameter) else plain)
        weight.model.forget_plan()
