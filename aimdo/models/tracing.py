"""Weights under `torch.compile`.

To the compiler a `WeightTensor` is a wrapper around its *key*: a tiny CPU tensor that says which weight it
is. The key is an input of the graph, so one graph serves every block, and no eviction can outdate it.

While the graph is traced, a `TracedWeight` stands for it. Views only change its outline. A product or a
lookup becomes the opaque operation `aimdo::apply`, which faults the weight when the graph runs. Anything else
works on a copy, from `aimdo::fetch`. Autograd is traced above all this, so what it saves is the key.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from aimdo import devices
from aimdo.models.tensor import WeightTensor

aten = torch.ops.aten
_OPAQUE = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.embedding.default)
_TENSOR, _WEIGHT = "tensor", "weight"


class Outline(NamedTuple):
    """A view of a weight. The offset counts from the view that the key was made for."""

    device: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: torch.Tensor, device: object, offset: int) -> Outline:
        dtype = str(view.dtype).removeprefix("torch.")
        return cls(str(device), dtype, tuple(map(int, view.shape)), tuple(map(int, view.stride())), offset)

    def meta(self, start: int = 0) -> torch.Tensor:
        """`start` is the byte at which the key's view begins."""
        dtype = getattr(torch, self.dtype)
        whole = torch.empty(1 << 56, dtype=dtype, device="meta")
        return whole.as_strided(self.shape, self.strides, start // dtype.itemsize + self.offset)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=getattr(torch, self.dtype), device=self.device)


def make_key(tensor: WeightTensor) -> torch.Tensor:
    weight = tensor._use.weight
    weight.model.streamer.keyed[id(weight)] = weight
    with _disable_current_modes(), torch.inference_mode(False):
        return torch.tensor([id(weight), tensor._view.storage_offset() * tensor.itemsize], device="cpu")


def _find(key: torch.Tensor, outline: Outline) -> WeightTensor:
    number, start = key.tolist()
    streamer = devices._pagers[outline.device]._streamer
    if streamer is None or number not in streamer.keyed:
        raise RuntimeError("a compiled graph uses a weight that is no longer offloaded. Call the model again.")
    weight = streamer.keyed[number]
    if (outline, start) not in weight.traced:
        weight.traced[outline, start] = WeightTensor(weight, outline.meta(start))
    return weight.traced[outline, start]


def unflatten(inner: dict[str, torch.Tensor], outline: Outline, *outer: object) -> torch.Tensor:
    key = inner["_key"]
    if type(key) is torch.Tensor and not (key.is_meta or is_fake(key)):  # a graph returns a view of a weight
        found = _find(key, outline)
        return WeightTensor(found._use.weight, found._view)
    return TracedWeight(key, outline)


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


class TracedWeight(torch.Tensor):
    _key: torch.Tensor
    _outline: Outline

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __tensor_unflatten__ = staticmethod(unflatten)

    @staticmethod
    def __new__(cls: type[TracedWeight], key: torch.Tensor, outline: Outline) -> TracedWeight:
        device, dtype, shape, strides, offset = outline
        tensor: TracedWeight = torch.Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
            cls,
            shape,
            strides=strides,
            storage_offset=offset,
            dtype=getattr(torch, dtype),
            device=torch.device(device),
        )
        tensor._key, tensor._outline = key, outline
        return tensor

    def __tensor_flatten__(self) -> tuple[list[str], Outline]:
        return ["_key"], self._outline

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedWeight{tuple(self._outline)}"

    def _fetched(self) -> torch.Tensor:
        fetched: torch.Tensor = torch.ops.aimdo.fetch(self._key, repr(tuple(self._outline)))
        return fetched

    def _viewed(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with _disable_current_modes():
            views = func(self._outline.meta(), *args, **kwargs)
        device = self._outline.device
        return tree_map(
            lambda view: TracedWeight(aten.alias(self._key), Outline.of(view, device, view.storage_offset())),
            views,
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        weights = [leaf for leaf in leaves if isinstance(leaf, cls)]
        is_static = not any(isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool) for leaf in leaves)
        if func.is_view and func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if func.is_view and func.namespace == "aten" and isinstance(args[0], cls) and is_static:
            return args[0]._viewed(func, args[1:], kwargs)
        if (decomposed := func.decompose(*args, **kwargs)) is not NotImplemented:
            return decomposed
        for index, each in enumerate(func._schema.arguments):
            value = args[index] if index < len(args) else kwargs.get(each.name)
            if (
                each.alias_info
                and each.alias_info.is_write
                and any(isinstance(x, cls) for x in tree_leaves(value))
            ):
                raise RuntimeError(f"{func} edits an offloaded weight. Do that outside torch.compile.")
        if func in _OPAQUE and len(weights) == 1 and is_static:
            marks = [_WEIGHT if x is weights[0] else _TENSOR if isinstance(x, torch.Tensor) else x for x in args]
            tensors = [x for x in args if isinstance(x, torch.Tensor) and x is not weights[0]]
            text = repr((func.overloadpacket.__name__, tuple(weights[0]._outline), marks, kwargs))
            return torch.ops.aimdo.apply(weights[0]._key, tensors, text)
        args, kwargs = tree_map_only(cls, cls._fetched, (args, kwargs))
        return func(*args, **kwargs)
