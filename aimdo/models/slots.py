"""Find the tensors that a module keeps: registered or not, in containers, in helper objects, and on each other."""

from __future__ import annotations

import enum
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import filterfalse
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aimdo.models.view import WeightView, has_users_attributes, users_attributes

_DEEPEST = 5  # containers and helper objects within each other
_MODULES_OWN = frozenset(vars(nn.Module()))
_LEAVES = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_LEAVES |= set(weakref.ProxyTypes)  # what they refer to is another's, and may be gone
_NOT_HELPERS = (
    nn.Module,
    type,
    ModuleType,
    FunctionType,
    MethodType,
    torch.optim.Optimizer,
    torch.utils.data.Dataset,
)


class Role(enum.Enum):
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    SIDE = enum.auto()  # it is reached through another tensor, as the scales of a quantized parameter are
    ATTRIBUTE = enum.auto()


class Slot(NamedTuple):
    """A place where a module keeps a tensor: `holder[key]`."""

    module: nn.Module
    name: str
    role: Role
    holder: Any
    key: Any
    tensor: Tensor


class Attributes(NamedTuple):
    """An object's attributes as a holder. It passes by the object's own `__setattr__`, which may refuse."""

    owner: Any

    def __getitem__(self, name: Any) -> Any:
        attributes = getattr(self.owner, "__dict__", ())
        return attributes[name] if name in attributes else getattr(self.owner, name)  # type: ignore[index]

    def __setitem__(self, name: str, value: object) -> None:
        if isinstance(getattr(type(self.owner), name, None), MemberDescriptorType):
            object.__setattr__(self.owner, name, value)
        else:
            vars(self.owner)[name] = value


class _InTuple:
    """The tuple at `holder[key]` as a holder. To set an item, it builds the tuple again."""

    def __init__(self, holder: Any, key: Any) -> None:
        self._holder, self._key = holder, key

    def __getitem__(self, index: int) -> Any:
        return self._holder[self._key][index]

    def __setitem__(self, index: int, value: object) -> None:
        old = self._holder[self._key]
        self._holder[self._key] = tuple.__new__(type(old), (*old[:index], value, *old[index + 1 :]))


def slots_of(module: nn.Module, recurse: bool = True, prefix: str = "") -> list[Slot]:
    """Return a module's slots in declaration order. A tensor or a helper that is shared comes up each time."""
    slots: list[Slot] = []
    for path, each in module.named_modules() if recurse else [("", module)]:
        _Search(each, slots).run(prefix + (path and path + "."))
    return slots


class _Search:
    def __init__(self, module: nn.Module, found: list[Slot]) -> None:
        self._module, self._found = module, found
        self._seen: set[int] = set()

    def run(self, prefix: str) -> None:
        attributes = vars(self._module)
        for role, registry in (Role.PARAMETER, "_parameters"), (Role.BUFFER, "_buffers"):
            holder = _plain_dict(attributes[registry])
            for name, tensor in list(holder.items()):
                if type(tensor) not in _LEAVES:
                    self._visit(tensor, prefix + name, role, holder, name, 0)
        for name in [*filterfalse(_MODULES_OWN.__contains__, attributes)]:
            # Other libraries' hooks keep tensors for their own offloading and caching.
            if type(value := attributes.get(name)) not in _LEAVES and not name.endswith(("_hook", "_hooks")):
                self._visit(value, prefix + name, Role.ATTRIBUTE, attributes, name, 0)

    def _visit(self, value: Any, name: str, role: Role, holder: Any, key: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            if role is not Role.PARAMETER and _belongs_elsewhere(value):
                return
            self._found.append(Slot(self._module, name, role, holder, key, value))
            if not has_users_attributes(value):
                return
            role = Role.SIDE
        if depth < _DEEPEST and (isinstance(value, tuple) or id(value) not in self._seen):
            self._seen.add(id(value))
            for part_key, part in _parts(value):
                if type(part) not in _LEAVES:
                    inner = _as_holder(value, holder, key)
                    self._visit(part, f"{name}.{part_key}", role, inner, part_key, depth + 1)


def _as_holder(value: Any, holder: Any, key: Any) -> Any:
    """Return the holder of the parts of `value`, which is at `holder[key]`."""
    if isinstance(value, tuple):
        return _InTuple(holder, key)
    return value if isinstance(value, list | deque | dict) else Attributes(value)


def _plain_dict(registry: Any) -> Any:
    """Return the dict under a mapping that stands for a module's own. An assignment to that may copy values."""
    if isinstance(registry, dict):
        return registry
    inner = [each for each in getattr(registry, "__dict__", {}).values() if isinstance(each, dict)]
    return next((each for each in inner if each and each.keys() >= set(registry)), registry)


def _belongs_elsewhere(tensor: Tensor) -> bool:
    """Return whether it is a paged parameter that some module has registered, and this one only refers to."""
    use = getattr(tensor, "aimdo_use", None)
    return use is not None and isinstance(tensor, nn.Parameter) and not use.weight.is_inner


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    if isinstance(value, Tensor):
        if isinstance(value, WeightView) or kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
            yield from users_attributes(value).items()  # a wrapper subclass answers for its own parts
    elif isinstance(value, tuple):
        if kind is tuple or hasattr(kind, "_make"):
            yield from enumerate(value)
    elif isinstance(value, list | deque | dict):
        if not isinstance(kind.__setitem__, FunctionType):  # which might refuse, or do more
            yield from list(value.items() if isinstance(value, dict) else enumerate(value))
    elif not (isinstance(value, _NOT_HELPERS) or str(kind.__module__).startswith(("aimdo.", "logging"))):
        if kind.__dictoffset__:
            yield from list(vars(value).items())
        for base in kind.__mro__:
            for name, member in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(member, MemberDescriptorType):
                    with suppress(AttributeError):  # it is unset
                        yield name, member.__get__(value)
