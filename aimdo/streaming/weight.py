"""A weight: bytes that wait on the host, and have a region on the device."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from aimdo.backends.tensors import outside_inference_mode, tensor_at
from aimdo.region import Region
from aimdo.streaming.plan import Use

if TYPE_CHECKING:
    import torch

    from aimdo.models.tensor import WeightTensor
    from aimdo.storage.copies import HostCopy
    from aimdo.streaming.model import PagedModel


def extent(tensor: torch.Tensor) -> int:
    """The number of bytes from a tensor's first to its last."""
    if not tensor.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _over(storage: object, offset: int, view: torch.Tensor) -> torch.Tensor:
    """A CPU tensor like `view`, which begins at that byte of `storage`."""
    import torch

    with outside_inference_mode():
        empty = torch.empty(0, dtype=view.dtype, device="cpu")
        return empty.set_(storage, offset // view.itemsize, view.shape, view.stride())  # type: ignore


class Place:
    """A region for some bytes of a weight, and what it holds."""

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop = start, stop
        self.region: Region | None = None
        # Its contents are right while the region's signature and the weight's version are these.
        self.signature: int | None = None
        self.version = 0
        self.stream: int | None = None  # the stream that has waited for the upload


class Weight(Place):
    """The bytes under one parameter, or under several that overlap. The host copy is the authoritative one.

    A view of it is described by an `outline`, which has no memory: the bytes may be in a file.
    """

    def __init__(self, model: PagedModel, name: str, copy: HostCopy, host: torch.Tensor, skew: int = 0) -> None:
        """`host` is a tensor on the host copy, or an empty one if that is stored."""
        super().__init__(0, copy.nbytes)
        self.model = model
        self.name = name
        self.identity = object()
        self.copy = copy
        self.host = host  # its version counter shows edits through aliases, such as a state dict
        self._host_address = host.data_ptr()
        self._origin = copy.address - host.untyped_storage().data_ptr()  # where it begins in its storage
        self._public: Callable[[], torch.UntypedStorage | None] = lambda: None
        self.skew = skew  # where it begins in its region
        self.nbytes = skew + copy.nbytes
        self.slices: list[Place] = []  # these have the regions instead, if it is used a slice at a time
        self.first_use: int | None = None  # these two are as in `WeightInfo`
        self.reuse = 0.0
        self.streamed = False  # at its latest use
        self.traced: dict[object, WeightTensor] = {}  # the views that compiled graphs use
        self.is_packed = False  # it lies inside a parameter of a tensor subclass

    @property
    def places(self) -> Sequence[Place]:
        return self.slices or [self]

    def settle_in(self, place: Place, region: Region) -> None:
        place.region, region._weight = region, weakref.ref(self)

    def use_by(self, view: torch.Tensor) -> Use:
        if not view.numel():
            return Use(self, 0, 0)
        start = int(view.storage_offset()) * view.itemsize - self._origin
        stop = start + extent(view)
        if start < 0 or stop > self.stop:
            raise RuntimeError(f"this view reaches outside the offloaded weight {self.name!r}. Clone it first.")
        return Use(self, start, stop)

    def host_copy(self) -> HostCopy:
        """The host copy, for a transfer."""
        if self.host.data_ptr() != self._host_address:
            raise RuntimeError(
                f"the memory of {self.name!r} was moved through a tensor from before aimdo.offload(), by "
                "share_memory_() perhaps. Call aimdo.restore() and aimdo.offload() on the model."
            )
        return self.copy

    def read(self, view: torch.Tensor) -> torch.Tensor:
        """The values of `view` on the CPU. They may be the host copy itself, or a copy of it."""
        with self.model.streamer.lock:
            _, start, stop = self.use_by(view)
            if self.copy.stored:
                return _over(self.model.streamer.store.read(self.copy, start, stop - start), 0, view)
            return _over(self.copy.memory, self._origin + start, view)

    def alias(self, view: torch.Tensor) -> torch.Tensor:
        """`view` on the CPU for a user, on a storage that borrows the bytes, and so cannot move or free them."""
        import torch

        with self.model.streamer.lock:
            copy = self.host_copy()
            storage = self.model.streamer.store.lend(copy) if copy.stored else self._public()
            if storage is None or storage.data_ptr() != copy.address:
                whole = tensor_at("cpu", copy.address, copy.nbytes, torch.uint8, [copy.nbytes], owner=copy.memory)
                storage = whole.untyped_storage()
                self._public = weakref.ref(storage)
        with outside_inference_mode():
            alias = self.host.detach()  # shares its version counter
            alias.data = _over(storage, self.use_by(view).start, view)
        return alias

    def note_product(self, output: torch.Tensor, channels: int) -> None:
        """It has been multiplied into `output`, which has its channels along that dimension."""
        if output.ndim and not output.is_nested:
            self.reuse += output.numel() / max(output.shape[channels], 1) / (len(self.slices) or 1)

    def will_be_streamed(self, use: Use) -> bool:
        if self.slices:  # which of them is next is up to a router
            return self.streamed and use.stop - use.start == self.stop
        region = self.region
        return region is not None and not region._resident and (self.streamed or region._above_watermark())
