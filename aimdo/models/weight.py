"""A weight whose bytes lie under torch tensors on the host."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import cast

import torch

from aimdo.backends.tensors import outside_inference_mode, tensor_at
from aimdo.models.spans import extent
from aimdo.storage.copies import HostCopy
from aimdo.storage.store import Store
from aimdo.streaming.encoding import Plain
from aimdo.streaming.model import PagedModel
from aimdo.streaming.weight import Use, Weight


def _over(storage: object, offset: int, view: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor like `view`, which begins at that byte of `storage`."""
    with outside_inference_mode():
        empty = torch.empty(0, dtype=view.dtype, device="cpu")
        return empty.set_(storage, offset // view.itemsize, view.shape, view.stride())  # type: ignore


class TensorWeight(Weight):
    """The bytes under one parameter, or under several that overlap.

    A view of it is described by an `outline`, which has no memory: the bytes may be in a file.
    """

    model: PagedModel
    copy: HostCopy

    def __init__(self, model: PagedModel, name: str, copy: HostCopy, host: torch.Tensor, skew: int = 0) -> None:
        """`host` is a tensor on the host copy, or an empty one if that is stored."""
        super().__init__(model, name, Plain(copy.nbytes, skew), copy)
        self.store = cast(Store, model.streamer.source)
        self.traced: dict[object, torch.Tensor] = {}  # the views that compiled graphs use
        self.is_packed = False  # it lies inside a parameter of a tensor subclass
        self._host = host  # its version counter shows edits through aliases, such as a state dict
        self._host_address = host.data_ptr()
        self._origin = copy.address - host.untyped_storage().data_ptr()  # where it begins in its storage
        self._public: Callable[[], torch.UntypedStorage | None] = lambda: None

    def edits(self) -> int:
        return self._host._version

    def host_copy(self) -> HostCopy:
        if self._host.data_ptr() != self._host_address:
            raise RuntimeError(
                f"the memory of {self.name!r} was moved through a tensor from before aimdo.offload(), by "
                "share_memory_() perhaps. Call aimdo.restore() and aimdo.offload() on the model."
            )
        return self.copy

    def before_edit(self) -> None:
        """Make the host copy writable, and stop trusting the copies on the device."""
        self.model.invalidate(self)
        if not self.copy.loan:  # a loan takes the edit itself, so that the borrower sees it
            self.store.own(self.copy)
        torch.autograd.graph.increment_version(self._host)  # another model may share these bytes

    def use_by(self, view: torch.Tensor) -> TensorUse:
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
                return _over(self.store.read(self.copy, start, stop - start), 0, view)
            return _over(self.copy.memory, self._origin + start, view)

    def alias(self, view: torch.Tensor) -> torch.Tensor:
        """Return `view` on the CPU for a user. Its storage borrows the bytes, and so cannot move or free them."""
        with self.model.streamer.lock:
            copy = self.host_copy()
            storage = self.store.lend(copy) if copy.stored else self._public()
            if storage is None or storage.data_ptr() != copy.address:
                whole = tensor_at("cpu", copy.address, copy.nbytes, torch.uint8, [copy.nbytes], owner=copy.memory)
                storage = whole.untyped_storage()
                self._public = weakref.ref(storage)
        with outside_inference_mode():
            alias = self._host.detach()  # shares its version counter
            alias.data = _over(storage, self.use_by(view).start, view)
        return alias

    def note_matmul(self, output: torch.Tensor, channels: int) -> None:
        """Count a matmul of this weight into `output`, which has its channels along that dimension."""
        if output.ndim and not output.is_nested:
            self.reuse += output.numel() / max(output.shape[channels], 1) / (len(self.slices) or 1)


TensorUse = Use[TensorWeight]
