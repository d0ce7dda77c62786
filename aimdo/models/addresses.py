"""How long the address of a weight stays valid, once `data_ptr()` or an extension has it.

It lasts until the innermost module that was being called returns. If the program still has the number then, it
lasts until that is dropped or the model's call ends. In a backward pass it lasts for the node that took it.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar

import torch

from aimdo.backends.dynamo import never_compiled
from aimdo.backends.tensors import tensor_at
from aimdo.models import access, caches
from aimdo.models.internals import MODULE_CALL, after_backward_pass, backward_node
from aimdo.models.observation import observed
from aimdo.models.view import views_of
from aimdo.models.weight import TensorWeight
from aimdo.streaming.model import PagedModel
from aimdo.streaming.weight import Use

F = TypeVar("F", bound=Callable[..., Any])

_CHECKS = 2  # how often a buffer is compared with its host copy, after code that might write to it had its address
_layer_calls: set[CodeType] = set()
_checked: weakref.WeakKeyDictionary[TensorWeight, int] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class OffloadedAddress:
    """What `data_ptr()` gives outside a call. It can be compared, as libraries do to find ties, but not used."""

    weight: object
    start: int
    name: str = field(compare=False)

    def __index__(self, *other: object) -> NoReturn:
        raise RuntimeError(
            f"{self.name!r} is offloaded, and has an address only during a call of its model. "
            "Use torch operations on it, clone it, or aimdo.restore() the model."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mod__ = __and__ = __index__


class _Token:
    """Lives as long as an `Address` does. An int itself cannot have a weak reference."""


class Address(int):
    """An address that shows whether the program still has it, or one that it has computed from it."""

    token: _Token

    def _at(self, value: Any) -> Any:
        if value is NotImplemented:
            return value
        address = Address(value)
        address.token = self.token
        return address

    def __add__(self, offset: int) -> Any:
        return self._at(int.__add__(self, offset))

    def __sub__(self, offset: int) -> Any:
        return self._at(int.__sub__(self, offset))

    def __reduce__(self) -> Any:
        return int, (int(self),)

    __radd__ = __add__


@dataclass(eq=False)
class _Claim:
    weight: TensorWeight
    address: int
    scope: object  # a frame or a node of the backward pass. With `None`, it lasts until the model's call ends
    copy: torch.Tensor | None  # outside a call of the model nothing stays pinned, so the address is a copy's
    token: Callable[[], _Token | None] = lambda: None


claims: dict[int, list[_Claim]] = {}  # by thread


def calls_a_layer(function: F) -> F:
    """Mark a function whose frame bounds addresses, as a module's call does. It must end with `release`."""
    _layer_calls.add(function.__code__)
    return function


def _calls() -> list[FrameType]:
    """Return the frames of the calls of modules in this thread, the innermost first."""
    frame, frames = inspect.currentframe(), []
    while frame := frame and frame.f_back:
        if frame.f_code is MODULE_CALL or frame.f_code in _layer_calls:
            frames.append(frame)
    return frames


def take(weight: TensorWeight, call: FrameType | None = None) -> Address | None:
    """Return the address of a weight for that `call`, or for the innermost. Outside any call there is none."""
    thread, calls, node = threading.get_ident(), _calls(), backward_node()
    in_call = thread in weight.model.callers
    scopes = [frame for frame in calls if in_call or frame.f_code in _layer_calls]
    scope = call or (scopes[0] if scopes else None if in_call else node)
    if not in_call and scope is None:
        return None
    release()
    if observation := observed.get():
        observation.takes_addresses = True
        observation.note_uses([Use(weight, 0, weight.stop)])
    with weight.model.streamer.lock:
        earlier = [claim for claim in claims.get(thread, ()) if claim.weight is weight]
        claim = next((claim for claim in earlier if claim.scope is scope), None)
        if claim is None:
            copy = None if in_call else earlier[0].copy if earlier else access.copy_of(weight)
            claim = _Claim(weight, access.hold(weight) if copy is None else copy.data_ptr(), scope, copy)
            claims.setdefault(thread, []).append(claim)
            if scope is node and node is not None:
                after_backward_pass(lambda: _drop(thread, lambda each: each.scope is node))
        elif claim.copy is None:
            claim.address = access.hold(weight)
    address = Address(claim.address)
    address.token = claim.token() or _Token()
    claim.token = weakref.ref(address.token)
    return address


@never_compiled
def release(leaving: FrameType | None = None) -> bool:
    """End this thread's claims whose time is over. Return whether the program has kept one from `leaving`."""
    thread = threading.get_ident()
    if thread not in claims:
        return False
    running = {id(None), id(backward_node()), *(id(frame) for frame in _calls() if frame is not leaving)}
    is_kept = any(claim.scope is leaving and claim.token() for claim in claims.get(thread, ()))
    _drop(thread, lambda claim: id(claim.scope) not in running and not (claim.copy is None and claim.token()))
    return is_kept


@never_compiled
def end_call(model: PagedModel) -> None:
    """End this thread's claims on a model's weights."""
    _drop(threading.get_ident(), lambda claim: claim.weight.model is model and claim.copy is None)


def _drop(thread: int, is_over: Callable[[_Claim], bool]) -> None:
    for claim in [claim for claim in claims.get(thread, ()) if is_over(claim)]:
        weight = claim.weight
        with weight.model.streamer.lock:
            claims[thread].remove(claim)
            if not claims[thread]:
                del claims[thread]
            others = [other for each in list(claims.values()) for other in each if other.weight is weight]
            if all(other.address != claim.address for other in others):
                _keep_writes(claim)
                if claim.copy is None:
                    weight.model.let_go(weight)


def _keep_writes(claim: _Claim) -> None:
    """Find out whether a kernel has written to a buffer. If so it is a cache, and must not lose what it got."""
    weight, nbytes = claim.weight, claim.weight.stop
    is_mapped = not weight.model.closed and (claim.copy is not None or weight in weight.model.held)
    if weight.is_inner and is_mapped and _checked.get(weight, 0) < _CHECKS and (views := views_of(weight)):
        on_device = tensor_at(weight.model.device.name, claim.address, nbytes, torch.uint8, [nbytes])
        if torch.equal(on_device.cpu(), views[0].host_bytes()):
            _checked[weight] = _checked.get(weight, 0) + 1
        else:
            weight.before_edit()
            weight.store.access.download(weight.host_copy(), 0, nbytes, claim.address)
            caches.note_edit(weight, is_cache=True)
