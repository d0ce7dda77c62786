"""A weight: bytes that wait on the host, and have a region on the device."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from aimdo.backends.tensors import outside_inference_mode, tensor_at
from aimdo.models.plan import Use
from aimdo.storage.ram import HostCopy
from aimdo.vbar import ALIGNMENT, Region

if TYPE_CHECKING:
    from aimdo.models.model import PagedModel

_CPU_ALIGNMENT = 64


def span(tensor: torch.Tensor) -> range:
    """The addresses from a tensor's first byte to its last."""
    if not tensor.numel():
        return range(tensor.data_ptr(), tensor.data_ptr())
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def joint_span(tensors: Iterable[torch.Tensor]) -> range:
    spans = [span(tensor) for tensor in tensors]
    return range(min(each.start for each in spans), max(each.stop for each in spans))


def skew_of(tensors: Sequence[torch.Tensor]) -> int:
    """How far they begin past the boundary that torch allocates on. Kernels are chosen by that."""
    return joint_span(tensors).start % (_CPU_ALIGNMENT if tensors[0].is_cpu else ALIGNMENT)


def on_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """CPU tensors that overlap as `tensors` do, with the same strides. CPU memory is shared, not copied."""
    first = tensors[0]
    with outside_inference_mode():
        if first.is_cpu and not any(tensor.is_inference() for tensor in tensors):
            return [tensor.detach() for tensor in tensors]
        storage, whole = first.untyped_storage(), joint_span(tensors)
        start = storage.data_ptr()
        if not first.is_cpu:
            offset = (whole.start - start) // 16 * 16  # aligned for every dtype
            storage, start = storage[offset : whole.stop - start].cpu(), start + offset  # type: ignore
        return [
            torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
                storage, (tensor.data_ptr() - start) // tensor.itemsize, tensor.shape, tensor.stride()
            )
            for tensor in tensors
        ]


class Weight:
    """The bytes under one parameter, or under several that overlap. The host copy is the authoritative one."""

    def __init__(self, model: PagedModel, name: str, hosts: Sequence[torch.Tensor], skew: int) -> None:
        whole = joint_span(hosts)
        self.model = model
        self.name = name
        self.identity = object()
        self.host = hosts[0]  # its version counter shows edits through aliases, such as a state dict
        self.copy = HostCopy(whole.start, len(whole), hosts[0].untyped_storage())
        self._host_address = self.host.data_ptr()
        self._public: torch.UntypedStorage | None = None
        self.skew = skew  # where it begins in its region
        self.nbytes = self.skew + len(whole)
        self.region: Region | None = None
        self.first_use: int | None = None  # these two are as in `WeightInfo`
        self.reuse = 0.0
        self.streamed = False  # at its latest use
        # What the region holds: it is right while the signature and the version are these.
        self.signature: int | None = None
        self.version = 0
        self.stream: int | None = None  # the stream that has waited for the upload

    def use_by(self, host: torch.Tensor) -> Use:
        """The use of the bytes under `host`, which is a view of the host copy."""
        addresses = span(host)
        if not addresses:
            return Use(self, 0, 0)
        start, stop = addresses.start - self.copy.address, addresses.stop - self.copy.address
        if start < 0 or stop > self.copy.nbytes:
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

    def alias(self, host: torch.Tensor) -> torch.Tensor:
        """`host` for a user, on a storage that only borrows the bytes, so that it cannot move or free them."""
        copy = self.host_copy()
        if self._public is None or self._public.data_ptr() != copy.address:
            whole = tensor_at("cpu", copy.address, copy.nbytes, torch.uint8, [copy.nbytes], owner=copy.memory)
            self._public = whole.untyped_storage()
        offset = (host.data_ptr() - copy.address) // host.itemsize if host.numel() else 0
        with outside_inference_mode():
            alias = self.host.detach()  # shares its version counter
            alias.data = host.new_empty(0).set_(self._public, offset, host.shape, host.stride())
        return alias

    def note_product(self, output: torch.Tensor, channels: int) -> None:
        """It has been multiplied into `output`, which has its channels along that dimension."""
        if output.ndim and not output.is_nested:
            self.reuse += output.numel() / max(output.shape[channels], 1)

    def will_be_streamed(self) -> bool:
        region = self.region
        return region is not None and not region._resident and (self.streamed or region._above_watermark())
