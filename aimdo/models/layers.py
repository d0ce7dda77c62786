"""The `forward` of a layer that does more with its weights than one operation of torch's.

Such are quantized layers, routers, and those that call a Triton kernel or an extension. The first call runs on
the paged tensors, and is observed. If it has only read weights, later calls without grad run on device tensors
(direct.py). Any other call goes through dispatch, and ends the addresses that the layer has taken.
"""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from aimdo.backends.dynamo import compile_callees_only, never_compiled
from aimdo.models import addresses, caches, capture, key_inputs
from aimdo.models.direct import DirectCall
from aimdo.models.extensions import Memory, give_in_backward
from aimdo.models.internals import (
    breaks_graph,
    can_keep_tensors,
    function_nodes,
    is_autocast_on,
    is_dynamo_active,
    must_be_one_graph,
    next_node_number,
    without_torch_function,
)
from aimdo.models.kernel_state import without_cast_cache
from aimdo.models.kinds import kind_of
from aimdo.models.observation import Observation, observed
from aimdo.models.slots import Attributes, Role, Slot, slots_of
from aimdo.models.subclasses import inner_tensors, weights_in
from aimdo.models.view import WeightView
from aimdo.models.weight import TensorWeight

STATE = "_aimdo_layer"
_WATCHED_CALLS = 3  # a layer may use its extension only for some inputs, such as single tokens
_MOST_SETBACKS = 3
_READERS = "Router", "Gate", "Experts", "Conv1D"  # the ends of the names of such layers in transformers
_SMALL_PART = 1 / 4
_NEARLY_ALL = 0.9  # a field of packed blocks lacks some bytes at either end of its weight


def is_packed(slot: Slot) -> bool:
    """Return whether a slot has a quantized tensor, or another that its layer has to take apart."""
    with without_torch_function():
        dtype = slot.tensor.dtype
    is_narrow = (
        dtype is not torch.bool and not dtype.is_complex and (dtype.itemsize == 1 or not dtype.is_floating_point)
    )
    return is_narrow or slot.role is Role.SIDE or bool(kind_of(slot.tensor) or inner_tensors(slot.tensor))


def _paged_slots(slots: list[Slot]) -> Iterator[Slot]:
    """Yield those that have paged tensors, and such slots within wrapper subclasses."""
    for slot in slots:
        if isinstance(slot.tensor, WeightView):
            yield slot
        else:
            holder = Attributes(slot.tensor)
            parts = [(key, part) for key, part in inner_tensors(slot.tensor).items() if key in vars(slot.tensor)]
            yield from _paged_slots(
                [slot._replace(role=Role.SIDE, holder=holder, key=k, tensor=x) for k, x in parts]
            )


def _reached(layer: nn.Module) -> list[Slot]:
    """Return a layer's own paged slots, and its children's that its `forward` names, as `self.up.weight`."""
    slots = list(_paged_slots(slots_of(layer, recurse=False)))
    code = getattr(inspect.unwrap(type(layer).forward), "__code__", None)
    names = code.co_names if code and not _is_torchs(layer) else ()
    for name, child in layer.named_children():
        if name in names:
            children = child.children() if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]
            is_list = isinstance(child, nn.ParameterList | nn.ParameterDict)
            for each in children:
                slots += _paged_slots([x for x in slots_of(each, recurse=False) if is_list or x.name in names])
    return slots


def _is_torchs(layer: nn.Module) -> bool:
    return str(getattr(type(layer).forward, "__module__", "")).startswith("torch.nn.")


def has_packed_weights(layer: nn.Module) -> bool:
    return any(map(is_packed, _paged_slots(slots_of(layer, recurse=False))))


def reaches_weights(layer: nn.Module) -> bool:
    """Return whether a `forward` that is not torch's own may read paged weights."""
    return not _is_torchs(layer) and bool(_reached(layer))


class Layer:
    """What is known of one layer. `replaced` is the `forward` that the instance had, if it had one."""

    def __init__(self, replaced: Callable[..., Any] | None, has_kinds: bool, takes_keys: bool = False) -> None:
        self.replaced, self.has_kinds, self.takes_keys = replaced, has_kinds, takes_keys
        self._direct: DirectCall | None = None
        self._setbacks = 0  # plans that could not be made, or that the layer did not keep to
        self._watched_calls = 0
        self._calls_extension = False
        self._stack: Callable[[], TensorWeight | None] = lambda: (
            None
        )  # its slices have kept a plan from being made

    def drop_direct_call(self) -> None:
        direct, self._direct = self._direct, None
        self._setbacks += bool(direct and direct.was_surprised)

    def __reduce__(self) -> Any:
        return Layer, (self.replaced, self.has_kinds, self.takes_keys)

    def _dropper(self) -> Callable[[object], None]:
        """Return a function that drops the direct call. It refers to this weakly, so that there is no cycle."""
        reference = weakref.ref(self)

        def drop(gone: object) -> None:
            if layer := reference():
                layer.drop_direct_call()

        return drop

    @never_compiled
    def call(self, layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if (direct := self._direct) and not can_keep_tensors() and direct.is_of_use():
            with direct.model.streamer.lock:
                callers = direct.model.callers  # another thread's call would find the stand-ins
                if len(callers) == (threading.get_ident() in callers):
                    if _alive := direct.current_tensors():
                        try:
                            if is_autocast_on():
                                return without_cast_cache(direct.run, forward, args, kwargs)
                            return direct.run(forward, args, kwargs)
                        except BaseException as error:
                            if direct.has_begun or not isinstance(error, torch.OutOfMemoryError):
                                self._direct = None
                                raise
                            self._setbacks += 1  # its weights may still fit one at a time
                    self.drop_direct_call()
        return self._call_paged(layer, forward, args, kwargs)

    @addresses.calls_a_layer
    def _call_paged(self, layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        may_plan = self._setbacks < _MOST_SETBACKS and not (self._direct or can_keep_tensors() or capture.active)
        may_plan = may_plan and not ((stack := self._stack()) and stack.slices)
        if not (may_plan or self._calls_extension or self._watched_calls < _WATCHED_CALLS):
            try:
                return forward(*args, **kwargs)
            finally:
                if addresses.claims or caches.pending:
                    _leave(inspect.currentframe())

        observation, enclosing, first_node = Observation(), observed.get(), next_node_number()
        tensors: list[Any] = [slot.tensor for slot in _reached(layer)]
        memory = Memory(tensors, observation, inspect.currentframe())
        try:
            observed.set(observation)
            if self._calls_extension:
                memory.give()
            elif self._watched_calls < _WATCHED_CALLS and memory.give_on_demand():
                self._watched_calls += _WATCHED_CALLS if any(True for _ in layer.children()) else 1
            output = forward(*args, **kwargs)
            memory.take_back()
        except BaseException:  # not `finally`, which would be cut short by a Ctrl-C in `take_back` itself
            memory.take_back()
            raise
        finally:
            observed.set(enclosing)
            self._calls_extension |= memory.is_given
            keeps_address = _leave(inspect.currentframe())
        for node in function_nodes(output, first_node) if memory.is_given else ():
            give_in_backward(node, tensors + observation.living_views())
        _note_reuse(observation, output)
        if may_plan:
            self._direct = None if keeps_address else _plan(layer, self.replaced, observation, self._dropper())
            if not self._direct:
                self._note_setback(tensors)
        return output

    def _note_setback(self, tensors: list[Any]) -> None:
        """Count a plan that could not be made, unless it may be once a stack is whole again."""
        weights = [use.weight for tensor in tensors if (use := getattr(tensor, "aimdo_use", None))]
        if stack := next((weight for weight in weights if weight.slices), None):
            self._stack = weakref.ref(stack)
        else:
            self._setbacks += 1


def _leave(call: FrameType | None) -> bool:
    """End the call of a layer. Return whether the program has kept an address that the layer took."""
    keeps_address = addresses.release(call)
    if caches.pending:
        caches.stop_paging()
    return keeps_address


def _note_reuse(observation: Observation, output: object) -> None:
    """Count the layer as a matmul of each weight that went into no matmul of torch's."""
    for weight in observation.widest:
        if weight.model.is_learning and not weight.reuse and type(output) is Tensor and not weight.slices:
            weight.note_matmul(output, -1)


def _only_reads(layer: nn.Module, replaced: object) -> bool:
    """Return whether a plain layer is known to do nothing with its weights that a stand-in would change."""
    kind = type(layer)
    is_theirs = all(str(each.__module__).startswith("transformers.") for each in (kind, kind.forward))
    return is_theirs and kind.__name__.endswith(_READERS) and replaced is None


def _is_a_small_part(weights: Collection[TensorWeight]) -> bool:
    """Return whether pinning them all for a whole call of their layer would still leave enough to evict."""
    table = next((weight.model.table for weight in weights), None)
    return table is not None and sum(weight.stop for weight in weights) <= _SMALL_PART * table.allocated


def _plan(
    layer: nn.Module, replaced: object, observation: Observation, on_change: Callable[[object], None]
) -> DirectCall | None:
    """Return how to run a layer on device tensors, if the observed call shows that to be safe and of use."""
    used = observation.widest
    if not used or observation.has_edits or observation.has_grad or len({weight.model for weight in used}) > 1:
        return None
    with next(iter(used)).model.streamer.lock, without_torch_function():
        slots = [slot for slot in _reached(layer) if slot.tensor.aimdo_use.weight in used]  # type: ignore
        tensors: list[Any] = [slot.tensor for slot in slots]
        weights = {tensor.aimdo_use.weight for tensor in tensors}
        within = [slot.tensor for child in layer.children() for slot in slots_of(child)]
        may_pick_experts = any(tensor.ndim == 3 for tensor in tensors)
        is_needed = observation.takes_addresses or (any(map(is_packed, slots)) and not may_pick_experts)
        is_needed = is_needed and all(used[weight] >= _NEARLY_ALL * weight.stop for weight in weights)
        is_simple = all(weight.region and weight.encoding.is_plain for weight in weights) and not any(
            map(weights_in, within)
        )
        is_simple = is_simple and _only_reads(layer, replaced) and _is_a_small_part(weights)
        is_good = (
            (is_needed or (is_simple and not observation.takes_addresses))
            and weights == used.keys()
            and all(part.aimdo_use.weight in weights for tensor in within for part in weights_in(tensor))
            and all(any(view is tensor for tensor in tensors) for view in observation.living_views())
            and not any(tensor.aimdo_use.start % tensor.itemsize for tensor in tensors)
        )
        return DirectCall(slots, on_change, is_shortcut=not is_needed) if is_good else None


@compile_callees_only
def _forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = layer.__dict__.get(STATE)
    if state is None:  # it was restored, and someone kept its `forward`
        return type(layer).forward(layer, *args, **kwargs)
    if is_dynamo_compiling():
        if state.has_kinds and not must_be_one_graph():  # dynamo cannot follow all that a kind's own code does
            return _between_graphs(state, layer, args, kwargs)
        if state.takes_keys and key_inputs.uses_whole_weights(layer):
            return type(layer).forward(key_inputs.WithKeys(layer), *args, **kwargs)
    elif state.has_kinds or not is_dynamo_active():
        return state.call(layer, state.replaced or MethodType(type(layer).forward, layer), args, kwargs)
    if state.replaced is None:
        return type(layer).forward(layer, *args, **kwargs)
    return state.replaced(*args, **kwargs)


@breaks_graph
@never_compiled
def _between_graphs(state: Layer, layer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return state.call(layer, state.replaced or MethodType(type(layer).forward, layer), args, kwargs)


@functools.cache
def _forward_like(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `_forward` with the signature of `function`, which transformers reads."""
    like: Any = FunctionType(_forward.__code__, globals())
    functools.update_wrapper(like, function, assigned=("__name__", "__doc__"), updated=())
    like.__name__ = "forward"  # by which `deepcopy` and `pickle` look a method up
    return like  # type: ignore[no-any-return]


def wrap(layer: nn.Module, replaced: Callable[..., Any] | None) -> Callable[..., Any]:
    """Return the `forward` for a layer, as a bound method: `deepcopy` rebinds it, and dynamo sees one function."""
    has_kinds = any(kind_of(slot.tensor) for slot in _reached(layer))
    takes_keys = _only_reads(layer, replaced) and not has_kinds and key_inputs.takes_any_self(type(layer).forward)
    vars(layer)[STATE] = Layer(replaced, has_kinds, takes_keys)
    return MethodType(_forward_like(type(layer).forward), layer)


def unwrap(layer: nn.Module, forward: Any) -> Any:
    """Undo `wrap`, and return the `forward` that the instance should have in the place of `forward`."""
    if (state := vars(layer).get(STATE)) is None:
        return forward
    vars(layer)[STATE] = Layer(state.replaced, has_kinds=False)  # a library that has wrapped it goes on calling it
    if getattr(getattr(forward, "__func__", None), "__code__", None) is _forward.__code__:
        return vars(layer).pop(STATE).replaced
    return forward
