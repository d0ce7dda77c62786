"""A weight whose bytes lie under torch tensors, and how a model adopts tensors as its weights."""

# ruff: noqa: SLF001  (every hit reads torch's version counter, which has no public getter)

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import cast

import torch

from aimdo.backends.tensors import outside_inference_mode, tensor_at
from aimdo.models.decoding import Decoding
from aimdo.models.spans import extent, meta_like, on_host, skew_of, span, tensor_in
from aimdo.storage.copies import HostCopy, bytes_in
from aimdo.storage.encoded import Encoded
from aimdo.storage.store import Store
from aimdo.storage.stored import Stored
from aimdo.streaming.encoding import plain
from aimdo.streaming.model import PagedModel
from aimdo.streaming.weight import Use, Weight


class TensorWeight(Weight):
    """The bytes under one parameter, or under several that overlap.

    A view of it is described by a meta tensor, because the bytes may be in a file.
    """

    model: PagedModel
    copy: HostCopy

    def __init__(
        self, model: PagedModel, name: str, copy: HostCopy, dtype: torch.dtype, origin: int = 0, skew: int = 0
    ) -> None:
        """`origin` is where it begins in the storage that its views count from."""
        super().__init__(model, name, plain(copy.nbytes, skew), copy)
        self.dtype = dtype
        self.store = cast(Store, model.streamer.source)
        self.compiled_views: dict[object, torch.Tensor] = {}  # the views that compiled graphs use
        self.is_inner = False  # it is an inner tensor of a wrapper subclass, such as a quantized parameter
        self._host = copy.host  # its version counter shows edits through aliases, such as a state dict
        self._origin = origin
        self._lent_storage: Callable[[], torch.UntypedStorage | None] = lambda: None

    def edits(self) -> int:
        return self._host._version

    def host_copy(self) -> HostCopy:
        if self.copy.was_moved:
            raise RuntimeError(
                f"the memory of {self.name!r} was moved through a tensor from before aimdo.offload(), by "
                "share_memory_() perhaps. Call aimdo.restore() and aimdo.offload() on the model."
            )
        return self.copy

    def before_edit(self) -> None:
        """Make the host copy writable, and stop trusting the copies on the device."""
        self.model.invalidate(self)
        self.store.access.prepare_edit(self.copy)
        torch.autograd.graph.increment_version(self._host)  # another model may share these bytes

    def use_by(self, view: torch.Tensor) -> TensorUse:
        """Return the bytes that a view covers."""
        if not view.numel():
            return Use(self, 0, 0)
        start = int(view.storage_offset()) * view.itemsize - self._origin
        stop = start + extent(view)
        if start < 0 or stop > self.stop:
            raise RuntimeError(f"this view reaches outside the offloaded weight {self.name!r}. Clone it first.")
        return Use(self, start, stop)

    def read(self, view: torch.Tensor) -> torch.Tensor:
        """Return the values of `view` on the CPU. They may be the host copy itself, or a copy of it."""
        with self.model.streamer.lock:
            _, start, stop = self.use_by(view)
            if self.copy.stored:
                return tensor_in(self.store.access.read(self.copy, start, stop - start), 0, view)
            host = self.copy.host
            return tensor_in(host.untyped_storage(), int(host.storage_offset()) + start, view)

    def alias(self, view: torch.Tensor) -> torch.Tensor:
        """Return `view` on the CPU for a user. Its storage borrows the bytes, and so cannot move or free them."""
        with self.model.streamer.lock:
            copy = self.host_copy()
            storage = self.store.access.loans.lend(copy) if copy.stored else self._lend_own(copy)
        with outside_inference_mode():
            alias = self._host.detach()  # shares its version counter
            alias.data = tensor_in(storage, self.use_by(view).start, view)
        return alias

    def _lend_own(self, copy: HostCopy) -> torch.UntypedStorage:
        self.store.spiller.forget_reads(copy)
        storage, address = self._lent_storage(), copy.host.data_ptr()
        if storage is None or storage.data_ptr() != address:
            with outside_inference_mode():
                owner = copy.host.detach()  # one more tensor on its storage, which keeps it from being spilled
            storage = tensor_at("cpu", address, copy.nbytes, torch.uint8, [0], owner=owner).untyped_storage()
            self._lent_storage = weakref.ref(storage)
        return storage

    def note_matmul(self, output: torch.Tensor, channels: int) -> None:
        """Count a matmul of this weight into `output`, which has its channels along that dimension."""
        if output.ndim and not output.is_nested:
            self.reuse += output.numel() / max(output.shape[channels], 1) / (len(self.slices) or 1)


TensorUse = Use[TensorWeight]
Locate = Callable[[torch.Tensor], Stored | None]
"""Finds where in files the values of a contiguous tensor are, if they are in any."""


def adopt_group(
    model: PagedModel, name: str, tensors: Sequence[torch.Tensor], locate: Locate | None = None
) -> tuple[TensorWeight, list[torch.Tensor]]:
    """Make one weight of overlapping `tensors`. Return it, and a meta tensor for each of them."""
    first = tensors[0]
    is_whole = first.is_contiguous() and all(span([x]) == span([first]) for x in tensors)
    if locate and is_whole and (stored := locate(first)):
        weight, meta = adopt(model, name, stored, skew=skew_of(tensors) if model.device.name == "cpu" else 0)
        with outside_inference_mode():
            return weight, [meta.view(-1).view(x.dtype).as_strided(x.shape, x.stride()) for x in tensors]
    weight, metas = _adopt_tensors(model, name, tensors)
    parameters = {id(tensor) for tensor in tensors if isinstance(tensor, torch.nn.Parameter)}
    weight.store.spiller.fit_offloaded(weight.copy, len(parameters), is_later=model.table is not None)
    return weight, metas


def _adopt_tensors(
    model: PagedModel, name: str, tensors: Sequence[torch.Tensor]
) -> tuple[TensorWeight, list[torch.Tensor]]:
    model.prepare_to_adopt()
    hosts = on_host(tensors)
    whole, storage, metas = span(hosts), hosts[0].untyped_storage(), [meta_like(host) for host in hosts]
    origin = whole.start - storage.data_ptr()
    with outside_inference_mode():
        host = hosts[0].detach()  # shares its version counter
        host.data = bytes_in(storage, origin, len(whole))
    copy = HostCopy(model.cache, len(whole), memory=storage, address=whole.start, host=host)
    # `.to(device)` aligns a tensor that it moves, and leaves one that is already there as it is.
    in_place = str(tensors[0].device) == model.device.name
    weight = TensorWeight(model, name, copy, tensors[0].dtype, origin, skew_of(tensors) if in_place else 0)
    return model.add(weight, [meta.untyped_storage() for meta in metas]), metas


def adopt(
    model: PagedModel, name: str, value: torch.Tensor | Stored, replaces: HostCopy | None = None, *, skew: int = 0
) -> tuple[TensorWeight, torch.Tensor]:
    """Make a weight of one tensor, in memory or in files. Return it, and its meta tensor."""
    if not isinstance(value, Stored):
        weight, (meta,) = _adopt_tensors(model, name, [value])
        weight.store.spiller.fit_new(weight.copy, replaces)
        return weight, meta
    model.prepare_to_adopt()
    with outside_inference_mode():
        meta = torch.empty(value.shape, dtype=value.dtype, device="meta")
    weight = TensorWeight(model, name, HostCopy(model.cache, value.nbytes, value), value.dtype, skew=skew)
    if isinstance(value, Encoded):
        weight.encoding = Decoding(model, value)
    return model.add(weight, [meta.untyped_storage()]), meta


def replace(old: TensorWeight, value: torch.Tensor | Stored) -> tuple[TensorWeight, torch.Tensor]:
    """Adopt `value` in the place of `old`."""
    new, meta = adopt(old.model, old.name, value, old.copy)
    old.compiled_views.clear()
    new.is_inner = old.is_inner
    old.model.hand_over(old, new)
    return new, meta
