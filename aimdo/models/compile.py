"""Weights under `torch.compile`.

To the compiler a `WeightTensor` is a wrapper around its *key*: a tiny CPU tensor that says which weight it
is. The key is an input of the graph, so one graph serves every block, and no eviction can outdate it.

While the graph is traced, it has only a key and an outline. Views change the outline. A product or a
lookup becomes the opaque operation `aimdo::apply`, which faults the weight when the graph runs. Anything else
works on a copy, from `aimdo::fetch`. Autograd is traced above all this, so what it saves is the key.
"""

from __future__ import annotations

import ast
import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from aimdo.models.tensor import WeightTensor
from aimdo.models.weight import TensorWeight
from aimdo.models.writes import written_arguments

aten = torch.ops.aten
_OPAQUE = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.embedding.default)
_TENSOR, _WEIGHT = "tensor", "weight"
_keyed: weakref.WeakValueDictionary[int, TensorWeight] = weakref.WeakValueDictionary()


class Outline(NamedTuple):
    """A view of a weight, in values that `repr` and `ast.literal_eval` keep."""

    device: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, view: torch.Tensor, device: object) -> Outline:
        dtype, offset = str(view.dtype).removeprefix("torch."), int(view.storage_offset())
        shape, strides = tuple(map(int, view.shape)), tuple(map(int, view.stride()))
        return cls(str(device), dtype, shape, strides, offset, view.is_conj(), view.is_neg())

    def meta(self) -> torch.Tensor:
        whole = torch.empty(1 << 56, dtype=getattr(torch, self.dtype), device="meta")
        torch._C._set_conj(whole, self.is_conj)
        torch._C._set_neg(whole, self.is_neg)
        return whole.as_strided(self.shape, self.strides, self.offset)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=getattr(torch, self.dtype), device=self.device)


def make_key(tensor: WeightTensor) -> torch.Tensor:
    weight = tensor._use.weight
    _keyed[id(weight)] = weight
    with _disable_current_modes(), torch.inference_mode(False):
        return torch.tensor([id(weight)], device="cpu")


def _find(key: torch.Tensor, outline: Outline) -> WeightTensor:
    (number,) = key.tolist()
    if (weight := _keyed.get(number)) is None:
        raise RuntimeError("a compiled graph uses a weight that is no longer offloaded. Call the model again.")
    if outline not in weight.traced:
        weight.traced[outline] = WeightTensor(weight, outline.meta())
    return cast(WeightTensor, weight.traced[outline])


def unflatten(inner: dict[str, torch.Tensor], outline: Outline, *outer: object) -> torch.Tensor:
    key = inner["_key"]
    if type(key) is torch.Tensor and not (key.is_meta or is_fake(key)):  # a graph returns a view of a weight
        found = _find(key, outline)
        return WeightTensor(found._use.weight, found._view)
    return _traced(key, outline)


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    return ast.literal_eval(text)


def _call(text: str, tensors: Sequence[torch.Tensor], weight: torch.Tensor) -> torch.Tensor:
    name, _, args, kwargs = _parse(text)
    rest = iter(tensors)
    args = [weight if arg == _WEIGHT else next(rest) if arg == _TENSOR else arg for arg in args]
    output: torch.Tensor = getattr(aten, name).default(*args, **kwargs)
    return output.contiguous()


def _apply(key: torch.Tensor, tensors: Sequence[torch.Tensor], text: str) -> torch.Tensor:
    return _call(text, tensors, _find(key, Outline(*_parse(text)[1])))


def _apply_fake(key: torch.Tensor, tensors: Sequence[torch.Tensor], text: str) -> torch.Tensor:
    return _call(text, tensors, Outline(*_parse(text)[1]).empty())


def _dense(outline: Outline) -> torch.Tensor:
    """With the same strides, unless elements share memory or leave gaps."""
    return torch.empty_like(outline.meta(), device=outline.device)


def _fetch(key: torch.Tensor, text: str) -> torch.Tensor:
    outline = Outline(*_parse(text))
    return _dense(outline).copy_(_find(key, outline))


def _fetch_fake(key: torch.Tensor, text: str) -> torch.Tensor:
    return _dense(Outline(*_parse(text)))


_library = torch.library.Library("aimdo", "DEF")
for _schema, _real, _fake in (
    ("apply(Tensor key, Tensor[] tensors, str text) -> Tensor", _apply, _apply_fake),
    ("fetch(Tensor key, str text) -> Tensor", _fetch, _fetch_fake),
):
    _name = _library.define(_schema, tags=[torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides])
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"aimdo::{_name}", _fake, lib=_library)


def _traced(key: torch.Tensor, outline: Outline) -> WeightTensor:
    """The compiler insists on the type that the graph's input will have."""
    device, dtype, shape, strides, offset, is_conj, is_neg = outline
    tensor: WeightTensor = torch.Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
        WeightTensor,
        shape,
        strides=strides,
        storage_offset=offset,
        dtype=getattr(torch, dtype),
        device=torch.device(device),
    )
    torch._C._set_conj(tensor, is_conj)
    torch._C._set_neg(tensor, is_neg)
    tensor._key, tensor._traced = key, outline
    return tensor


def _outline(tensor: WeightTensor) -> Outline:
    assert tensor._traced is not None
    return tensor._traced


def _fetched(tensor: WeightTensor) -> Any:
    return torch.ops.aimdo.fetch(tensor._key, repr(tuple(_outline(tensor))))


def _viewed(tensor: WeightTensor, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with _disable_current_modes():
        views = func(_outline(tensor).meta(), *args, **kwargs)
    return tree_map(lambda view: _traced(aten.alias(tensor._key), Outline.of(view, tensor.device)), views)


def trace(func: Any, args: Sequence[Any], kwargs: dict[str, Any], weights: list[WeightTensor]) -> Any:
    """An operation on traced `weights`."""
    symbols = torch.SymInt | torch.SymFloat | torch.SymBool
    is_static = not any(isinstance(leaf, symbols) for leaf in tree_leaves((args, kwargs)))
    if func.is_view and func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    if func.is_view and func.namespace == "aten" and args[0] is weights[0] and is_static:
        return _viewed(args[0], func, args[1:], kwargs)
    if (decomposed := func.decompose(*args, **kwargs)) is not NotImplemented:
        return decomposed
    if any(isinstance(value, WeightTensor) for value in tree_leaves(written_arguments(func, args, kwargs))):
        raise RuntimeError(f"{func} edits an offloaded weight. Do that outside torch.compile.")
    if func in _OPAQUE and len(weights) == 1 and is_static:
        marks = [_WEIGHT if x is weights[0] else _TENSOR if isinstance(x, torch.Tensor) else x for x in args]
        tensors = [x for x in args if isinstance(x, torch.Tensor) and x is not weights[0]]
        text = repr((func.overloadpacket.__name__, tuple(_outline(weights[0])), marks, kwargs))
        return torch.ops.aimdo.apply(weights[0]._key, tensors, text)
    args, kwargs = tree_map_only(WeightTensor, _fetched, (args, kwargs))
    return func(*args, **kwargs)
