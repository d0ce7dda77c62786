"""Run any of torch's operations on `WeightTensor`s.

A view is worked out on the outline, and needs no memory. Anything else runs on real tensors, and
what it writes to a weight is copied back to the host. No real tensor leaves this file.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch

from aimdo.backends.tensors import outside_inference_mode
from aimdo.models.picks import PICKERS
from aimdo.models.plan import Use
from aimdo.models.slices import cut_if_sliced
from aimdo.models.weight import Weight

if TYPE_CHECKING:
    from aimdo.models.tensor import WeightTensor

aten = torch.ops.aten
_Key = torch._C.DispatchKey
_PRODUCTS = {
    **dict.fromkeys([aten.mm, aten.addmm, aten.bmm, aten.matmul, aten.linear], -1),
    **dict.fromkeys([aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d], 1),
}


class _Traits(NamedTuple):
    is_view: bool
    is_composite: bool
    reshapes_in_place: bool
    writes: tuple[tuple[int, str], ...]  # the position and the name of each argument that is written to
    channels: int | None  # for a product, the dimension of the output that the weight's rows make


@functools.cache
def _traits(func: Any) -> _Traits:
    arguments = enumerate(func._schema.arguments)
    return _Traits(
        is_view=func.is_view and func.namespace == "aten",
        is_composite=func.has_kernel_for_dispatch_key(_Key.CompositeImplicitAutograd),
        reshapes_in_place=torch.Tag.inplace_view in func.tags,
        writes=tuple((i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write),
        channels=_PRODUCTS.get(func.overloadpacket),
    )


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_map(function, item) for item in value])
    return function(value)


class Operation:
    """One call that has reached `kind.__torch_dispatch__`."""

    def __init__(self, kind: type[WeightTensor], func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._kind, self._func, self._args, self._kwargs = kind, func, args, kwargs
        self._tensors = self._weights_in([args, list(kwargs.values())])

    def _is_weight(self, value: object) -> TypeGuard[WeightTensor]:
        return type(value) is self._kind

    def _weights_in(self, value: Any) -> list[WeightTensor]:
        if type(value) in (list, tuple):
            return [tensor for item in value for tensor in self._weights_in(item)]
        return [value] if self._is_weight(value) else []

    def run(self) -> Any:
        func, args, kwargs, traits = self._func, self._args, self._kwargs, _traits(self._func)
        if self._tensors[0]._traced:
            from aimdo.models.tracing import trace

            return trace(func, args, kwargs, self._tensors)
        if traits.is_view:
            if traits.is_composite:  # such as `reshape` or `to`, which may view or copy: let torch decide
                return func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
            if self._is_weight(args[0]):
                return _map(lambda view: self._view(args[0], view), func(args[0]._view, *args[1:], **kwargs))
        if func is aten.record_stream.default:
            return None  # eviction waits for every stream
        if func is aten.set_.source_Tensor and self._is_weight(args[0]) and args[0]._is_same_view(args[1]):
            return args[0]  # registering a parametrization does this
        if traits.reshapes_in_place:
            raise RuntimeError(
                f"{func} would change the shape or the memory of a tensor in place, and "
                f"{self._tensors[0]._use.weight.name!r} is offloaded. Assign to its .data instead."
            )
        if func is aten.copy_.default and self._is_weight(args[0]):
            return self._copy_into(args[0], args[1])
        if func is aten._to_copy.default and str(kwargs.get("device")) == "cpu" and not args[0].is_cpu:
            return func(args[0]._read(), **kwargs)
        if func in PICKERS and (picked := PICKERS[func](*args, **kwargs)) is not None:
            return picked
        return self._run_on_device(traits)

    def _view(self, base: WeightTensor, view: torch.Tensor) -> torch.Tensor:
        weight = base._use.weight
        if view.is_conj() or view.is_neg():  # flags that a stand-in does not carry
            with outside_inference_mode():
                values = weight.read(view).conj() if view.is_conj() else weight.read(view)
                return (-values if view.is_neg() else values).resolve_conj().to(base.device)
        return self._kind(weight, view)

    def _copy_into(self, target: WeightTensor, source: Any) -> WeightTensor:
        """`load_state_dict` comes this way, and needs no device memory."""
        weight = target._use.weight
        with weight.model.streamer.lock:
            weight.model.check_open()
            weight.model.streamer.before_edit(weight)
            host = weight.alias(target._view) if weight.copy.loan else target._read()
            host.copy_(source._read() if self._is_weight(source) else source)
        return target

    def _run_on_device(self, traits: _Traits) -> Any:
        args, kwargs, tensors = self._args, self._kwargs, self._tensors
        streamer = tensors[0]._use.weight.model.streamer
        uses: dict[Weight, Use] = {}  # one for each weight, which covers all of its views here
        for tensor in tensors:
            weight, start, stop = tensor._use
            if weight.model.streamer is not streamer:
                for each in tensors:
                    each._use.weight.model.check_open()
                raise RuntimeError(f"{self._func} got offloaded weights from two devices. Move one with .to().")
            _, first, last = uses.get(weight, tensor._use)
            uses[weight] = Use(weight, min(start, first), max(stop, last))
        for tensor in tensors:
            if tensor.ndim > 1 and (traits.channels is not None or tensor._use.weight.model.callers):
                cut_if_sliced(uses[tensor._use.weight])
        targets = [args[index] if index < len(args) else kwargs.get(name) for index, name in traits.writes]
        written = {tensor._use.weight for tensor in self._weights_in(targets)}

        def work(addresses: list[int]) -> Any:
            origins = {
                use.weight: address - use.start for use, address in zip(uses.values(), addresses, strict=True)
            }
            reals = {id(each): each._at(origins[each._use.weight] + each._use.start) for each in tensors}

            def real(value: Any) -> Any:
                return reals.get(id(value), value)

            # As in ordinary code, a view of a weight must inherit `requires_grad`: matmul looks at it.
            with torch._C._SetExcludeDispatchKeyGuard(_Key.ADInplaceOrView, not traits.is_composite):
                result = self._func(*_map(real, args), **{name: _map(real, v) for name, v in kwargs.items()})
            return _map(lambda output: self._without_aliases(output, tensors, reals), result)

        is_backward = torch._C._current_graph_task_id() >= 0  # no new call, but the tail of the one before
        result = streamer.run(list(uses.values()), work, written, traits.channels is not None and not is_backward)
        for weight in uses:
            if weight.model.is_learning and traits.channels is not None:
                weight.note_product(result, traits.channels)
        return result

    def _without_aliases(self, output: Any, tensors: list[WeightTensor], reals: dict[int, torch.Tensor]) -> Any:
        """Some operations return their argument, or a view of it, though their schema does not say so."""
        if not isinstance(output, torch.Tensor):
            return output
        if type(output) is not torch.Tensor or output.layout is not torch.strided:
            return output.clone()  # such as a sparse tensor, whose values may be the weight
        for tensor in tensors:
            real, view = reals[id(tensor)], tensor._view
            if output is real:
                return tensor
            if torch._C._is_alias_of(output, real):  # type: ignore[attr-defined]
                if output.dtype != real.dtype or output.is_conj() or output.is_neg() or output.is_nested:
                    return output.clone()
                offset = view.storage_offset() + output.storage_offset()
                return self._view(tensor, view.as_strided(output.shape, output.stride(), offset))
        return output
