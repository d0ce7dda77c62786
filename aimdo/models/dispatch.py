"""Run any of torch's operations on `WeightTensor`s.

A view is worked out on the outline, and needs no memory. Anything else runs on real tensors, and
what it writes to a weight is copied back to the host. No real tensor leaves this file.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch

from aimdo.backends.tensors import copy_flags, tensor_at
from aimdo.models import access, collectives, kernel_state
from aimdo.models.experts import PICKERS
from aimdo.models.weight import TensorUse, TensorWeight
from aimdo.models.writes import written_arguments
from aimdo.streaming.weight import Use

if TYPE_CHECKING:
    from aimdo.models.tensor import WeightTensor

aten = torch.ops.aten
_Key = torch._C.DispatchKey
_storage_address = torch._C._storage_address  # type: ignore[attr-defined]
_OWN_KERNELS = (_Key.CPU, _Key.CUDA, _Key.CompositeExplicitAutograd, _Key.ADInplaceOrView)
_SPECIAL = {
    *(*PICKERS, aten.record_stream.default, aten.is_set_to.default, aten.copy_.default, aten._to_copy.default),
    *(aten.as_strided_copy.default, aten.as_strided_copy.out, aten.as_strided_scatter.default),
}

PRODUCTS = {
    **dict.fromkeys([aten.mm, aten.addmm, aten.bmm, aten.matmul, aten.linear], -1),
    **dict.fromkeys([aten.convolution, aten.conv1d, aten.conv2d, aten.conv3d], 1),
}
"""With the dimension of the output that the weight's rows make."""


class _Traits(NamedTuple):
    is_view: bool
    is_composite: bool
    is_only_composite: bool  # it has no kernel of its own for dense tensors
    is_foreign: bool  # it is not one of torch's core, so its schema may leave things out
    reshapes_in_place: bool
    is_collective: bool
    is_special: bool  # `_run_specially` may have a way for it
    channels: int | None  # as in `PRODUCTS`


@functools.cache
def _traits(func: Any) -> _Traits:
    has_kernel, is_foreign = func.has_kernel_for_dispatch_key, func.namespace != "aten"
    is_composite = has_kernel(_Key.CompositeImplicitAutograd)
    reshapes_in_place, is_collective = torch.Tag.inplace_view in func.tags, func.namespace == "c10d"
    return _Traits(
        is_view=func.is_view and not is_foreign,
        is_composite=is_composite,
        is_only_composite=is_composite and not (is_foreign or any(map(has_kernel, _OWN_KERNELS))),
        is_foreign=is_foreign,
        reshapes_in_place=reshapes_in_place,
        is_collective=is_collective,
        is_special=func.is_view or reshapes_in_place or is_collective or func in _SPECIAL,
        channels=PRODUCTS.get(func.overloadpacket),
    )


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(
            [_map(function, item) if type(item) in (list, tuple) else function(item) for item in value]
        )
    return function(value)


def map_arguments(function: Callable[[Any], Any], args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    return _map(function, args), {name: _map(function, value) for name, value in kwargs.items()} if kwargs else {}


def _tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif type(value) in (list, tuple):
            tensors += _tensors_in(value)
    return tensors


class _Resized(Exception):
    """The operation has changed how the real tensor of this weight is read, or has tried to resize it.

    Nothing is written back.
    """


def _reading(tensor: torch.Tensor) -> object:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.shape, strides, tensor.is_conj(), tensor.is_neg()


def _check_shapes(targets: list[WeightTensor], reals: dict[int, torch.Tensor], has_tried: bool = False) -> None:
    resized = [tensor for tensor in targets if _reading(reals[id(tensor)]) != _reading(tensor)]
    for tensor in targets:
        if resized or reals[id(tensor)].stride() != tensor.stride():
            tensor._reals = {}
    if resized or (has_tried and targets):
        raise _Resized(resized or targets)


class Operation:
    """One call of `func`, some of whose arguments are of the class `kind`."""

    def __init__(self, kind: type[WeightTensor], func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._kind, self._func, self._args, self._kwargs = kind, func, args, kwargs
        self._traits = _traits(func)
        self.tensors = _tensors_in([*args, *kwargs.values()] if kwargs else args)
        self._weights = [tensor for tensor in self.tensors if type(tensor) is kind]
        self._is_kernel = False
        # torch learns of such an operator's edits only from the operators that its kernel calls.
        self._edits_inside = self._traits.is_foreign or type(kwargs.get("out")) is list

    def _is_weight(self, value: object) -> TypeGuard[WeightTensor]:
        return type(value) is self._kind

    def written(self) -> list[WeightTensor]:
        targets = written_arguments(self._func, self._args, self._kwargs)
        return targets and [tensor for tensor in _tensors_in(targets) if self._is_weight(tensor)]

    def run_as_kernel(self) -> Any:
        """For a call that has come through autocast and autograd, to `__torch_dispatch__`."""
        weights = self._weights
        if weights and getattr(weights[0], "_traced", None):
            from aimdo.models.compile import trace

            return trace(self._func, self._args, self._kwargs, weights)
        if self._traits.is_only_composite and self._can_decompose():
            return kernel_state.decompose(self._func, (weights or self.tensors)[0], self._args, self._kwargs)
        self._is_kernel = True
        return self.run()

    def _can_decompose(self) -> bool:
        kinds = self._kind, torch.Tensor, torch.nn.Parameter
        are_dense = all(type(x) in kinds and x.layout is torch.strided and not x.is_nested for x in self.tensors)
        return are_dense and torch.is_inference_mode_enabled() and not kernel_state.is_nested()

    def _dispatch_state(self) -> AbstractContextManager[object]:
        if not self._is_kernel:
            return nullcontext()
        # With that, a view of a weight inherits `requires_grad`, which matmul looks at.
        tracks_views = self._edits_inside or (self._traits.is_composite and not self.written())
        return kernel_state.for_kernel(self._func, self._weights[0], tracks_views=tracks_views)

    def run(self) -> Any:
        """Another thread may convert or restore the model. It does so under the streamer's lock."""
        for tensor in self._weights:
            if use := getattr(tensor, "_use", None):
                with use.weight.model.streamer.lock:
                    self._weights = [each for each in self.tensors if type(each) is self._kind]
                    if self._weights:
                        return self._run_specially() if self._traits.is_special else self._run_plainly()
        return self._func(*self._args, **self._kwargs)

    def _run_specially(self) -> Any:
        func, args, kwargs, traits = self._func, self._args, self._kwargs, self._traits
        if traits.is_view:
            if traits.is_composite:  # such as `reshape` or `to`, which may view or copy: let torch decide
                return func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
            if self._is_weight(args[0]):
                return _map(args[0]._with_view, func(args[0]._view, *args[1:], **kwargs))
        if func is aten.record_stream.default:
            return access.use_on_any_stream(self._weights[0]._use)
        if func is aten.is_set_to.default:
            return self._is_weight(args[0]) and args[0]._is_same_view(args[1])
        if func is aten.set_.source_Tensor and self._is_weight(args[0]) and args[0]._is_same_view(args[1]):
            return args[0]  # registering a parametrization does this
        if traits.reshapes_in_place:
            raise self._cannot_reshape(self._weights[0])
        if func is aten.copy_.default and self._is_weight(args[0]):
            return self._copy_into(args[0], args[1])
        if func is aten._to_copy.default and str(kwargs.get("device")) == "cpu" and not args[0].is_cpu:
            return func(args[0]._read(), **kwargs)
        # These two count from the start of the storage, and a real tensor's begins at its first element.
        if func.overloadpacket is aten.as_strided_copy and self._is_weight(args[0]):
            return aten.alias_copy(aten.as_strided(*args).clone(memory_format=torch.contiguous_format), **kwargs)
        if func is aten.as_strided_scatter.default and self._is_weight(args[0]) and len(args) > 4:
            self._args = (*args[:4], args[4] - args[0].storage_offset())
        if func in PICKERS and (picked := PICKERS[func](*args, **kwargs)) is not None:
            return picked
        if traits.is_collective and collectives.is_point_to_point(func):
            return collectives.point_to_point(func, args, kwargs, self._weights[0]._use.weight.name)
        return self._run_plainly()

    def _run_plainly(self) -> Any:
        try:
            return self._run_on_device()
        except _Resized as resized:
            (targets,) = resized.args
        return self._run_resizing(targets)

    def _cannot_reshape(self, tensor: WeightTensor) -> RuntimeError:
        return RuntimeError(
            f"{self._func} would change the shape or the memory of a tensor in place, and "
            f"{tensor._use.weight.name!r} is offloaded. Assign to its .data instead."
        )

    def _run_resizing(self, resized: list[WeightTensor]) -> Any:
        """`addbmm_` and `out=` may give an output another shape, strides or flags. It gets new memory."""
        for tensor in resized:
            if not isinstance(tensor, torch.nn.Parameter):  # a view, whose base would miss the edit
                raise self._cannot_reshape(tensor)
        copies = {id(tensor): tensor.clone() for tensor in resized}
        args, kwargs = map_arguments(lambda value: copies.get(id(value), value), self._args, self._kwargs)
        rest = Operation(self._kind, self._func, args, kwargs)  # it may have other weights to read or write
        rest._is_kernel = self._is_kernel
        with nullcontext() if rest._weights else self._dispatch_state():
            result = rest.run()
        for tensor in resized:
            if not copies[id(tensor)].numel():
                raise self._cannot_reshape(tensor)
            tensor._resize_to(copies[id(tensor)])
        originals = {id(copies[id(tensor)]): tensor for tensor in resized}
        return _map(lambda output: originals.get(id(output), output), result)

    def _copy_into(self, target: WeightTensor, source: Any) -> WeightTensor:
        """`load_state_dict` comes this way, and needs no device memory."""
        weight = target._use.weight
        with weight.model.streamer.lock:
            weight.model.check_open()
            weight.before_edit()
            host = target._alias() if weight.copy.loan else target._read()
            host.copy_(source._read() if self._is_weight(source) else source)
        return target

    def _uses(self) -> list[TensorUse]:
        """One for each weight, which covers all of its views here."""
        first, *others = self._weights
        if not others:
            return [first._use]
        uses = {first._use.weight: first._use}
        for tensor in others:
            weight, start, stop = tensor._use
            if weight.model.streamer is not first._use.weight.model.streamer:
                for each in self._weights:
                    each._use.weight.model.check_open()
                raise RuntimeError(f"{self._func} got offloaded weights from two devices. Move one with .to().")
            _, lowest, highest = uses.get(weight, tensor._use)
            uses[weight] = Use(weight, min(start, lowest), max(stop, highest))
        return list(uses.values())

    def _run_on_device(self) -> Any:
        tensors, uses, targets, channels = self._weights, self._uses(), self.written(), self._traits.channels
        written = {tensor._use.weight for tensor in targets}
        for use in uses:
            weight, start, stop = use
            may_be_slice = stop - start < weight.stop and (channels is not None or weight.model.callers)
            if may_be_slice and any(tensor._use.weight is weight and tensor.ndim > 1 for tensor in tensors):
                weight.model.cut_if_sliced(use)

        def work(addresses: list[int]) -> Any:
            for use in uses if self._traits.is_foreign else ():  # its kernel may have streams of its own
                access.use_on_any_stream(use)
            reals = self._reals(uses, addresses, written)
            owners = {_storage_address(reals[id(tensor)]): tensor for tensor in tensors}
            owners |= {id(reals[id(tensor)]): tensor for tensor in tensors}
            return _map(lambda out: _without_aliases(out, reals, owners), self._call(reals, targets, written))

        is_backward = torch._C._current_graph_task_id() >= 0  # no new call, but the tail of the one before
        result = access.run(uses, work, written, channels is not None and not is_backward)
        for weight, _, _ in uses:
            if channels is not None and weight.model.is_learning:
                weight.note_matmul(result, channels)
        return result

    def _reals(
        self, uses: list[TensorUse], addresses: list[int], written: set[TensorWeight]
    ) -> dict[int, torch.Tensor]:
        """By the id of each stand-in. torch sees that an edit overlaps its source only within one storage."""
        origins = {use.weight: address - use.start for use, address in zip(uses, addresses, strict=True)}
        reals = {id(each): each._at(origins[each._use.weight] + each._use.start) for each in self._weights}
        for each in self._weights:  # C++ can change this flag, and autograd must never keep a real tensor
            reals[id(each)].requires_grad = each.requires_grad
        if written and len(reals) > len(uses):
            device, storages = self._weights[0].device, {}
            for weight, start, stop in uses:
                start -= start % 16  # aligned for every dtype
                whole = tensor_at(device, origins[weight] + start, stop - start, torch.uint8, [0])
                storages[weight] = whole.untyped_storage(), start
            return {id(each): each._within(*storages[each._use.weight]) for each in self._weights}
        return reals

    def _call(
        self, reals: dict[int, torch.Tensor], targets: list[WeightTensor], written: set[TensorWeight]
    ) -> Any:
        """The operation itself, on real tensors. Edits that it has not declared join `written`."""
        args, kwargs = map_arguments(lambda value: reals.get(id(value), value), self._args, self._kwargs)
        versions = [(each, reals[id(each)]._version) for each in self._weights] if self._edits_inside else ()
        try:
            with self._dispatch_state():
                result = self._func(*args, **kwargs)
        except RuntimeError as error:
            _check_shapes(targets, reals, "not resizable" in str(error))
            raise
        if targets:
            _check_shapes(targets, reals)
        if self._traits.is_collective:
            collectives.complete(result)
        for tensor, version in versions:
            if reals[id(tensor)]._version != version:
                torch.autograd.graph.increment_version(tensor)
                tensor._use.weight.before_edit()
                written.add(tensor._use.weight)
        return result


def _without_aliases(output: Any, reals: dict[int, torch.Tensor], owners: dict[int, WeightTensor]) -> Any:
    """Some operations return their argument, or a view of it, though their schema does not say so.

    `owners` has the stand-in of each real tensor, by that tensor's id and by the address of its storage.
    """
    if not isinstance(output, torch.Tensor):
        return output
    if type(output) is not torch.Tensor or output.layout is not torch.strided:
        return output.clone()  # such as a sparse tensor, whose values may be the weight
    if id(output) in owners:
        return owners[id(output)]
    tensor = owners.get(_storage_address(output)) if torch._C._has_storage(output) else None  # type: ignore
    if tensor is None:
        return output
    real, view = reals[id(tensor)], tensor._view
    if output.dtype != real.dtype or output.is_nested:
        return output.clone()
    offset = view.storage_offset() + output.storage_offset() - real.storage_offset()
    return tensor._with_view(copy_flags(output, view.as_strided(output.shape, output.stride(), offset)))
