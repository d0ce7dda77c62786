"""Give a layer's weights real memory when it calls a C++ extension, which reads them without telling anyone.

torch has no hook for that read. But Python tells a profiler of each call of a C function, just before it. So the
first calls of a layer are watched, and a layer that was seen to call an extension gets the memory from the start.
"""

import functools
import inspect
import sys
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any

from torch import Tensor

from aimdo.backends.tensors import tensor_at
from aimdo.models import addresses
from aimdo.models.internals import MODULE_CALL, set_storage, without_torch_dispatch, without_torch_function
from aimdo.models.observation import Observation, observed
from aimdo.models.spans import tensor_in
from aimdo.models.view import WeightView
from aimdo.models.weight import TensorWeight

_NO_EXTENSIONS = frozenset({*sys.stdlib_module_names, "torch", "numpy", "optree", ""})


class Memory:
    """The memory of some weights during one call of a layer. They stay `WeightTensor`s all the while."""

    def __init__(self, tensors: Sequence[WeightView], observation: Observation, call: FrameType | None) -> None:
        self.is_given = False
        self._enclosing: Any = None  # the watch of the layer that has called this one
        self._tensors, self._observation, self._call = tensors, observation, call
        self._addresses: dict[TensorWeight, int] = {}
        self._holders: list[weakref.ref[WeightView]] = []

    def give(self) -> None:
        """Give it to the tensors, and to their views, present and to come."""
        self.is_given = True
        for tensor in self._tensors:
            if use := getattr(tensor, "aimdo_use", None):
                self._addresses[use.weight] = int(addresses.take(use.weight, self._call) or 0)
        for view in *self._tensors, *self._observation.living_views():
            self._give_to(view)
        self._observation.on_view = self._give_to

    def give_on_demand(self) -> bool:
        """Give it when an extension is called. Return false if a profiler of the program's prevents that."""
        profiler = sys.getprofile()
        if profiler is None or isinstance(getattr(profiler, "__self__", None), Memory):
            self._enclosing = profiler
            sys.setprofile(self._watch)
        return sys.getprofile() == self._watch

    def take_back(self) -> None:
        if sys.getprofile() == self._watch:
            sys.setprofile(self._enclosing)
        self._observation.on_view = self._call = None
        while self._holders:
            if isinstance(view := self._holders[-1](), WeightView):
                _take_storage(view, view.view_of_weight(view.aimdo_meta))
            self._holders.pop()

    def _give_to(self, view: WeightView) -> None:
        if isinstance(view, WeightView) and (address := self._addresses.get(view.aimdo_use.weight)):
            self._holders.append(weakref.ref(view))
            _point_at(view, address + view.aimdo_use.start)

    def _watch(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or self.is_given or (function.__module__ or "").partition(".")[0] in _NO_EXTENSIONS:
            return
        caller: FrameType | None = frame
        while caller and not (caller.f_code is MODULE_CALL or _is_aimdos(caller)):
            caller = caller.f_back
        if caller is self._call:  # and neither a child nor an operator's kernel, which has device tensors
            sys.setprofile(self._enclosing)
            self.give()


def _point_at(view: WeightView, address: int) -> None:
    """Give a view a storage in which it begins at `address`."""
    (_, start, stop), meta = view.aimdo_use, view.aimdo_meta
    lead = int(meta.storage_offset()) * meta.itemsize
    with without_torch_function():
        whole = tensor_at(view.device, address - lead, lead + stop - start, meta.dtype, [0])
        holder = view.aimdo_class.aimdo_blank(meta, view.device)
        set_storage(holder, tensor_in(whole.untyped_storage(), lead, meta))
    _take_storage(view, holder)


def _take_storage(view: WeightView, other: Tensor) -> None:
    """`set_storage` would look at the view's old pointer, which raises."""
    with without_torch_function(), without_torch_dispatch():
        Tensor.data.__set__(view, other)  # type: ignore[attr-defined]


def _is_aimdos(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("aimdo.")


def give_in_backward(node: Any, tensors: Sequence[WeightView]) -> None:
    """Have the `backward` of a `Function` that has called an extension find memory in `tensors` too."""
    node.apply = functools.partial(_backward, weakref.ref(node), tensors)


@addresses.calls_a_layer
def _backward(node: weakref.ref[Any], tensors: Sequence[WeightView], *gradients: Any) -> Any:
    observation, enclosing = Observation(), observed.get()
    memory = Memory(tensors, observation, inspect.currentframe())
    try:
        observed.set(observation)
        memory.give()
        return type(node()).apply(node(), *gradients)  # type: ignore[union-attr]
    finally:
        memory.take_back()
        observed.set(enclosing)
        addresses.release(inspect.currentframe())
