"""Run a layer on device tensors, with one fault for each of its weights, however many operations it has.

For the length of the call, each of the layer's paged tensors is replaced in its slot by a *stand-in*: a tensor
of the same kind, with the same attributes, at the weight's present address. This is only for a layer that was
seen to read its weights and to keep nothing of them. If it does otherwise after all, that is noticed and put
right before the weights are unpinned.
"""

# ruff: noqa: SLF001  (every call reads torch's version counter, which has no public getter, and a view's cache)

import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from sys import getrefcount
from typing import Any, cast

import torch
from torch import Tensor, nn

from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.backends.tensors import outside_inference_mode, tensor_at, version_of
from aimdo.core.last_users import ANY_STREAM
from aimdo.models import access, caches, capture
from aimdo.models.exchange import become
from aimdo.models.hits import Hit, hit_for
from aimdo.models.internals import has_storage, make_subclass, storage_id, storage_users, without_torch_function
from aimdo.models.kinds import derive, kind_of
from aimdo.models.slots import Attributes, Slot
from aimdo.models.spans import copy_flags, tensor_in
from aimdo.models.view import WeightView
from aimdo.models.weight import TensorWeight
from aimdo.streaming.weight import Use

_MOST_ADDRESSES = 16  # in a steady loop, a streamed weight comes back to the same few places in the ring
_assigned: set[int] = set()  # the ids of the stand-ins whose `.data` has been set


@functools.cache
def _stand_in_class(kind: type[Tensor]) -> type[Tensor]:
    """Return a class like `kind`, but whose `.data` hides no edit."""

    def assign(tensor: Tensor, value: Tensor) -> None:
        _assigned.add(id(tensor))
        Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]

    return derive(kind, (kind,), {"data": property(Tensor.detach, assign)})


class _Entry:
    """A slot, and what it had when the layer was observed. `on_change` is called once that has gone."""

    def __init__(self, slot: Slot, on_change: Callable[[object], None]) -> None:
        holder = slot.holder
        is_in_dict = isinstance(holder, Attributes) and slot.key in getattr(holder.owner, "__dict__", ())
        self.holder, self.key = vars(holder.owner) if is_in_dict else holder, slot.key
        tensor = cast(WeightView, slot.tensor)
        self.meta, self.weight, self.start = tensor.aimdo_meta, tensor.aimdo_use.weight, tensor.aimdo_use.start
        self.reference = weakref.ref(tensor, on_change)
        self.mark = weakref.ref(tensor._device_tensors, on_change)  # it goes when device tensors are outdated

    @property
    def tensor(self) -> WeightView:
        """Return the paged tensor, which whoever runs the layer keeps alive."""
        return self.reference()  # type: ignore[return-value]


class _StandIns:
    """Those of one weight, at one address. They share a storage and a count of edits."""

    def __init__(self, entries: Sequence[_Entry], address: int) -> None:
        self._entries, self.weight, self.address = entries, entries[0].weight, address
        nbytes = self.weight.stop
        self._whole = tensor_at(self.weight.model.device.name, address, nbytes, torch.uint8, [nbytes])
        self._storage = storage_id(self._whole)
        with outside_inference_mode(), without_torch_function():
            made = {id(entry.tensor): self._make(entry) for entry in entries}
        self._tensors = list(made.values())
        self._pairs = [(entry, made[id(entry.tensor)]) for entry in entries]
        del made
        self._at_rest = self._state()

    def _make(self, entry: _Entry) -> Tensor:
        paged, plain = entry.tensor, self._whole.detach()
        plain.data = copy_flags(entry.meta, tensor_in(self._whole.untyped_storage(), entry.start, entry.meta))
        kind = kind_of(paged) or (nn.Parameter if isinstance(paged, nn.Parameter) else Tensor)
        stand_in: Tensor = make_subclass(_stand_in_class(kind), plain, paged.requires_grad)
        stand_in.__dict__ = vars(paged)  # the same dict, so that what the layer sets there stays
        return stand_in

    def _state(self) -> tuple[int, int, int]:
        return self._whole._version, storage_users(self._storage), sum(map(getrefcount, self._tensors))

    def put_in(self) -> None:
        for entry, stand_in in self._pairs:
            entry.holder[entry.key] = stand_in

    def _take_out(self) -> bool:
        """Put the paged tensors back. Return whether each slot still had its stand-in, on the same bytes."""
        is_as_before = True
        for entry, stand_in in self._pairs:
            try:
                if entry.holder[entry.key] is stand_in:
                    entry.holder[entry.key] = entry.reference()
                else:
                    is_as_before = False
            except (LookupError, AttributeError):
                is_as_before = False
            if _assigned and id(stand_in) in _assigned:
                if self._has_moved(entry, stand_in):
                    is_as_before = False
                else:
                    _assigned.discard(id(stand_in))
        return is_as_before

    def _has_moved(self, entry: _Entry, stand_in: Tensor) -> bool:
        meta = entry.meta
        with without_torch_function():
            return (
                storage_id(stand_in) != self._storage
                or stand_in.storage_offset() * meta.itemsize != entry.start
                or (stand_in.dtype, stand_in.shape, stand_in.stride()) != (meta.dtype, meta.shape, meta.stride())
            )

    def take_out(self) -> bool:
        """Put the paged tensors back. Return whether the layer has only read the stand-ins, and kept nothing."""
        return self._take_out() and self._state() == self._at_rest

    def has_views(self) -> bool:
        return storage_users(self._storage) != self._at_rest[1] or bool(_assigned)

    def is_edited(self) -> bool:
        return version_of(self._whole) != self._at_rest[0]

    def put_right(self, everything: Sequence[Tensor]) -> None:
        """Make views of the weight of all that is left of the stand-ins, and repeat assignments to `.data`."""
        moved = [(entry, each) for entry, each in self._pairs if self._has_moved(entry, each)]
        _assigned.difference_update(map(id, self._tensors))
        first = self._entries[0].tensor
        for tensor in {id(each): each for each in [*self._tensors, *everything]}.values():
            if has_storage(tensor) and storage_id(tensor) == self._storage and tensor is not self._whole:
                view = first.view_at(int(tensor.storage_offset()) * tensor.itemsize, tensor)
                become(tensor, nn.Parameter(view, False) if isinstance(tensor, nn.Parameter) else view)
        for entry, stand_in in moved:
            entry.tensor.data = stand_in.detach()


class DirectCall:
    """The slots of one layer. Its callers hold the streamer's lock."""

    def __init__(self, slots: Sequence[Slot], on_change: Callable[[object], None], *, is_shortcut: bool) -> None:
        """It keeps the weights alive, so drop it when `on_change` says that a slot's tensor is no longer on one.

        If it `is_shortcut`, dispatch serves the layer as well, and this is for speed while all is resident.
        """
        self._is_shortcut = is_shortcut
        self._entries = [_Entry(slot, on_change) for slot in slots]
        by_weight: dict[TensorWeight, list[_Entry]] = {}
        for entry in self._entries:
            by_weight.setdefault(entry.weight, []).append(entry)
        self._uses = [Use(weight, 0, weight.stop) for weight in by_weight]
        self._groups = [(entries, dict[int, _StandIns]()) for entries in by_weight.values()]
        self.model = self._uses[0].weight.model
        self._hits: list[Hit] = []  # if the last call found all of its weights resident, with these stand-ins
        self._resident: list[_StandIns] = []
        self.has_begun = False  # the latest call got as far as the layer
        self.was_surprised = False

    def is_of_use(self) -> bool:
        if not self._is_shortcut:
            return True
        is_resident = all([(region := use.weight.region) and region.resident for use in self._uses])  # noqa: C419
        return is_resident and self.model.device.has_silent_hits and not capture.active

    def current_tensors(self) -> list[Tensor]:
        """Return the slots' tensors if they are the same, on the same weights. Keep them alive through `run`."""
        tensors: list[Any] = []
        try:
            for entry in self._entries:
                tensors.append(tensor := entry.holder[entry.key])
                if entry.reference() is not tensor or tensors[-1]._device_tensors is not entry.mark():
                    return []
        except (LookupError, AttributeError):
            return []
        return [] if self.was_surprised else tensors

    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.has_begun, uses = False, self._uses
        if self._hits and not capture.active:
            try:
                for hit in self._hits:
                    if not hit.pin():
                        break
                else:
                    result = self._call(self._resident, forward, args, kwargs)
                    for hit in self._hits:
                        hit.region.unpin()
                    return result
            except BaseException:
                self.model.streamer.recover(uses)
                raise
            self.model.streamer.recover(uses)

        def work(addresses: list[int]) -> Any:
            return self._call(self._stand_ins_at(addresses), forward, args, kwargs)

        return access.read(uses[0], work) if len(uses) == 1 else access.run(uses, work, as_layer=True)

    def _stand_ins_at(self, addresses: list[int]) -> list[_StandIns]:
        lent = []
        for (entries, known), address in zip(self._groups, addresses, strict=True):
            if (stand_ins := known.get(address)) is None:
                if len(known) == _MOST_ADDRESSES:
                    known.clear()
                stand_ins = known[int(address)] = _StandIns(entries, int(address))
            lent.append(stand_ins)
        for use in self._uses:  # the layer's kernels are not aimdo's to see
            region = use.weight.region
            if region is None or (region.signature and ANY_STREAM not in (region.streams or ())):
                access.use_on_any_stream(use)
        hits = [hit for use, at in zip(self._uses, addresses, strict=True) if (hit := hit_for(use, at))]
        self._hits, self._resident = (hits, lent) if len(hits) == len(lent) else ([], [])
        return lent

    def _call(self, lent: list[_StandIns], forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.has_begun = True
        try:
            for stand_ins in lent:
                stand_ins.put_in()
            result = forward(*args, **kwargs)
            if not all([stand_ins.take_out() for stand_ins in lent]):  # noqa: C419  (each must be called)
                self._put_right(lent)
            return result
        except BaseException:
            self._put_right(lent)
            raise

    def _put_right(self, lent: list[_StandIns]) -> None:
        with Uninterrupted(), outside_inference_mode(), without_torch_function(), torch.no_grad():
            self.was_surprised = True
            for _, known in self._groups:
                known.clear()
            for stand_ins in lent:
                stand_ins.take_out()
            # Only the collector can tell where the views are that the layer has made.
            objects = gc.get_objects() if any(stand_ins.has_views() for stand_ins in lent) else []
            tensors = [x for x in objects if issubclass(type(x), Tensor)]
            tensors = [x for x in tensors if type(x).__torch_dispatch__ is Tensor.__torch_dispatch__]
            while lent:
                stand_ins = lent.pop()
                weight, is_edited = stand_ins.weight, stand_ins.is_edited()
                try:
                    if is_edited:
                        weight.before_edit()
                        weight.store.access.download(weight.host_copy(), 0, weight.stop, stand_ins.address)
                        caches.note_edit(weight)
                finally:
                    stand_ins.put_right([x for x in tensors if not isinstance(x, WeightView)])
