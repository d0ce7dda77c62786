"""Weights under `torch.compile`.

To the compiler a `WeightTensor` is a wrapper around its *key*: a tiny CPU tensor that says which weight it
is. The key is an input of the graph, so one graph serves every block, and no eviction can outdate it.

While the graph is traced, a weight has only its key and a geometry. Views change the geometry. A matmul or a
lookup becomes the opaque operator `aimdo::apply`, which faults the weight when the graph runs. Anything else
works on a copy, from `aimdo::fetch`. Autograd is traced above all this, so what it saves is the key.
"""

import ast
import functools
import weakref
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from aimdo.models.internals import make_wrapper_subclass, run_composite, set_flags
from aimdo.models.spans import Geometry
from aimdo.models.view import WeightView
from aimdo.models.weight import TensorWeight
from aimdo.models.writes import written_arguments

aten = torch.ops.aten
_OPAQUE = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.embedding.default)
_TENSOR, _WEIGHT = "tensor", "weight"
_by_key: weakref.WeakValueDictionary[int, TensorWeight] = weakref.WeakValueDictionary()
_parse = functools.lru_cache(maxsize=4096)(ast.literal_eval)
_library = torch.library.Library("aimdo", "DEF")


def make_key(tensor: WeightView) -> torch.Tensor:
    weight = tensor.aimdo_use.weight
    _by_key[id(weight)] = weight
    with _disable_current_modes(), torch.inference_mode(False):
        return torch.tensor([id(weight)], device="cpu")


def _find(kind: type[WeightView], key: torch.Tensor, geometry: Geometry) -> WeightView:
    (number,) = key.tolist()
    if (weight := _by_key.get(number)) is None:
        raise RuntimeError("a compiled graph uses a weight that is no longer offloaded. Call the model again.")
    if geometry not in weight.compiled_views:
        weight.compiled_views[geometry] = kind(weight, geometry.meta())
    return cast(WeightView, weight.compiled_views[geometry])


def unflatten(kind: type[WeightView], key: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    if type(key) is torch.Tensor and not (key.is_meta or is_fake(key)):  # a graph returns a view of a weight
        found = _find(kind, key, geometry)
        return found.view_of_weight(found.aimdo_meta)
    return _traced(kind, key, geometry)


def register(kind: type[WeightView]) -> None:
    """Define the two operators, for weights of the class `kind`. Their `text` is a `repr` of Python values."""

    def apply(key: torch.Tensor, tensors: Sequence[torch.Tensor], text: str) -> torch.Tensor:
        return _call(text, tensors, _find(kind, key, Geometry(*_parse(text)[1])))

    def fetch(key: torch.Tensor, text: str) -> torch.Tensor:
        return _fetch_fake(key, text).copy_(_find(kind, key, Geometry(*_parse(text))))

    for schema, kernel, fake in (
        ("apply(Tensor key, Tensor[] tensors, str text) -> Tensor", apply, _apply_fake),
        ("fetch(Tensor key, str text) -> Tensor", fetch, _fetch_fake),
    ):
        name = _library.define(schema, tags=[torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides])
        _library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"aimdo::{name}", fake, lib=_library)


def _call(text: str, tensors: Sequence[torch.Tensor], weight: torch.Tensor) -> torch.Tensor:
    name, _, args, kwargs = _parse(text)
    rest = iter(tensors)
    args = [weight if arg == _WEIGHT else next(rest) if arg == _TENSOR else arg for arg in args]
    return cast(torch.Tensor, getattr(aten, name).default(*args, **kwargs).contiguous())


def _apply_fake(key: torch.Tensor, tensors: Sequence[torch.Tensor], text: str) -> torch.Tensor:
    device, dtype, shape, strides, *_ = _parse(text)[1]
    return _call(text, tensors, torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=device))


def _fetch_fake(key: torch.Tensor, text: str) -> torch.Tensor:
    """Return an empty tensor with the view's strides, unless its elements share memory or leave gaps."""
    geometry = Geometry(*_parse(text))
    return torch.empty_like(geometry.meta(), device=geometry.device)


def _traced(kind: type[WeightView], key: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Return a weight for the compiler to trace, which insists on the class that the graph's input will have."""
    device, dtype, shape, strides, offset, is_conj, is_neg = geometry
    tensor: Any = make_wrapper_subclass(kind, shape, strides, offset, dtype=getattr(torch, dtype), device=device)
    tensor.aimdo_key, tensor.aimdo_traced = key, geometry
    return set_flags(tensor, is_conj, is_neg)


def _trace_view(tensor: Any, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with _disable_current_modes():
        metas = func(tensor.aimdo_traced.meta(), *args, **kwargs)
    kind, key = tensor.aimdo_class, tensor.aimdo_key
    alias = aten.alias if _get_current_dispatch_mode() else lambda key: key  # `_make_subclass` puts modes aside
    return tree_map(lambda meta: _traced(kind, alias(key), Geometry.of(meta, tensor.device)), metas)


def _trace_fetch(tensor: Any) -> Any:
    return torch.ops.aimdo.fetch(tensor.aimdo_key, repr(tuple(tensor.aimdo_traced)))


def trace(func: Any, args: Sequence[Any], kwargs: dict[str, Any], weights: list[Any]) -> Any:
    """Record an operation on traced `weights` in the graph."""
    symbols = torch.SymInt | torch.SymFloat | torch.SymBool
    is_static = not any(isinstance(leaf, symbols) for leaf in tree_leaves((args, kwargs)))
    if func.is_view and func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return run_composite(func, *args, **kwargs)
    if func.is_view and func.namespace == "aten" and args[0] is weights[0] and is_static:
        return _trace_view(args[0], func, args[1:], kwargs)
    if (decomposed := func.decompose(*args, **kwargs)) is not NotImplemented:
        return decomposed
    if any(isinstance(value, WeightView) for value in tree_leaves(written_arguments(func, args, kwargs))):
        raise RuntimeError(
            f"{func} edits an offloaded weight. Do that outside torch.compile. If it is a buffer that each call "
            "writes, call the model twice before you compile it."
        )
    if func in _OPAQUE and len(weights) == 1 and is_static:
        marks = [_WEIGHT if x is weights[0] else _TENSOR if isinstance(x, torch.Tensor) else x for x in args]
        tensors = [x for x in args if isinstance(x, torch.Tensor) and x is not weights[0]]
        text = repr((func.overloadpacket.__name__, tuple(weights[0].aimdo_traced), marks, kwargs))
        return torch.ops.aimdo.apply(weights[0].aimdo_key, tensors, text)
    args, kwargs = tree_map_only(WeightView, _trace_fetch, (args, kwargs))
    return func(*args, **kwargs)
