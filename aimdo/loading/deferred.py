"""Let a library load a checkpoint without reading it, and keep track of where in the files each tensor is.

The library gets plain CPU tensors, so that it can make any subclass of them. A large one is a private mapping of
its file. When the library casts or joins such tensors, the result is *blank*: it has addresses that were never
touched, and so take no RAM, and a `Stored` that says how to read its values. An operation that needs those gets
them in a temporary copy. A write, or code that bypasses torch's dispatcher, has the tensor filled first.

What the library really computes, such as a permuted or newly quantized weight, takes RAM up to an allowance, and
goes to scratch files after that. The modes that do all this belong to the calling thread.
"""

import inspect
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from aimdo.backends.mappings import Mapping, can_map_more_files
from aimdo.backends.platforms.base import bytes_at
from aimdo.backends.tensors import tensor_at
from aimdo.loading.modes import LocalDispatchMode
from aimdo.models.internals import can_assign_data, schema_of, to_copy, without_torch_dispatch
from aimdo.models.pageable import worth_paging
from aimdo.models.spans import CPU_ALIGNMENT, copy_flags, extent, tensor_in
from aimdo.models.writes import written_arguments
from aimdo.storage import scratch
from aimdo.storage.formats.base import Unreadable
from aimdo.storage.stored import Stored
from aimdo.util.sizes import KiB, MiB

aten = torch.ops.aten

_FEW_PIECES, _SMALLEST_PIECE = 64, 64 * KiB  # a weight in many short pieces would be slow to read
_SMALLEST_SPILLED = 64 * KiB
_COMPARED_AT_ONCE = 1 * MiB
_ON_SHAPES_ONLY = {can_assign_data, aten.empty_like.default, aten.new_empty.default, aten.is_pinned.default}
_HIDDEN_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}  # their schemas do not say so
_EXPOSING = {Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__dlpack__, Tensor.share_memory_}
# These ask for an address only to see which tensors are tied.
_COMPARING_ADDRESSES = {"aimdo", "torch", "transformers", "diffusers", "accelerate", "peft", "safetensors"}


@dataclass
class _Origin:
    """Where the bytes of a storage come from."""

    stored: Stored
    is_blank: bool = False
    is_mapped: bool = False
    may_differ: bool = False  # it was written to, or its memory was handed out


class Deferred:
    """The tensors of one load."""

    def __init__(self, allowance: int) -> None:
        """`allowance` is how much RAM the tensors that the library computes may take."""
        self._origins: weakref.WeakKeyDictionary[torch.UntypedStorage, _Origin] = weakref.WeakKeyDictionary()
        self._room = allowance
        self.candidates: list[Stored] | None = None  # while this is set, `adopt` gets the tensors of numpy arrays

    @contextmanager
    def tracking(self) -> Iterator[None]:
        with _Exposures(self), _Operations(self):
            yield

    def tensor(self, stored: Stored, *, as_mapped: bool = False) -> Tensor:
        """Return a tensor that has the values of `stored` for as long as `tracking` lasts. A small one is read.

        Some CPUs' kernels round by a weight's address. So it is aligned as a new tensor is, or with `as_mapped`,
        as it is in its file.
        """
        origin, place, is_unreadable = _Origin(stored), stored.verbatim, isinstance(stored, Unreadable)
        skew = place.offset % CPU_ALIGNMENT if place else 0
        if skew and not as_mapped and stored.dtype.itemsize > 1:
            place, skew = None, 0
        # An unreadable tensor gets a dtype that no model has, so that it is cast, which raises, if it is needed.
        like = torch.empty(stored.shape, dtype=torch.float64 if is_unreadable else stored.dtype, device="meta")
        with without_torch_dispatch():
            if worth_paging(like) or (is_unreadable and like.nbytes):
                if place and can_map_more_files():
                    memory = place.file.map(place.key, place.offset, place.nbytes, writable=True)
                    origin.is_mapped = True
                else:
                    memory, origin.is_blank = Mapping(like.nbytes), True
                tensor = tensor_at("cpu", memory.address, like.nbytes, like.dtype, like.shape, owner=memory)
            else:
                tensor = read(stored, skew)
        self._origins[tensor.untyped_storage()] = origin
        return tensor

    def locate(self, tensor: Tensor) -> Stored | None:
        """Return where in files the values of a tensor are, in the order of its indices, if they are in any."""
        origin = self._origin(tensor)
        if origin is None or not tensor.numel() or tensor.is_conj() or tensor.is_neg():
            return None
        whole = origin.stored
        if isinstance(whole, Unreadable):
            whole.to(tensor.dtype)  # which says what it is
        if tensor.dtype != whole.dtype:
            is_raw = type(whole) is Stored and len(whole.dtypes) == 1
            if not is_raw or any(each.nbytes % tensor.itemsize for each in whole.extents):
                return None
            whole = replace(whole, dtypes=(tensor.dtype,))
        starts, length = _runs(tensor)
        if not starts or (origin.may_differ and not _still_equal(tensor.untyped_storage(), origin.stored)):
            return None
        return _gathered([(whole, start, length) for start in starts], tensor.shape)

    def is_blank(self, tensor: Tensor) -> bool:
        origin = self._origin(tensor)
        return bool(origin and origin.is_blank)

    def blanks(self, besides: Iterable[Tensor] = ()) -> list[torch.UntypedStorage]:
        """Return the blank storages that are still alive, without those of the given tensors."""
        kept = {each.untyped_storage() for each in besides}
        return [storage for storage, origin in self._origins.items() if origin.is_blank and storage not in kept]

    def fill(self, storage: torch.UntypedStorage) -> None:
        origin = self._origins[storage]
        if origin.is_blank:
            with without_torch_dispatch():
                origin.stored.read(0, bytes_at(storage.data_ptr(), origin.stored.nbytes))
            origin.is_blank = False

    def unmap(self, tensor: Tensor) -> None:
        """Give a tensor that maps its file memory of its own, so that no write to the file can change it."""
        origin = self._origin(tensor)
        if origin and origin.is_mapped and tensor.is_contiguous() and (stored := self.locate(tensor)):
            tensor.data = read(stored, tensor.data_ptr() % CPU_ALIGNMENT)

    def expose(self, tensor: Tensor) -> None:
        """Prepare a tensor for code that may read and write its memory."""
        if origin := self._origin(tensor):
            self.fill(tensor.untyped_storage())
            origin.may_differ = True

    def with_values(self, tensor: Tensor) -> Tensor:
        """Return `tensor`, or if it is blank, a copy that has its values and strides."""
        origin = self._origin(tensor)
        if not (origin and origin.is_blank and tensor.numel()):
            return tensor
        values = torch.empty(extent(tensor), dtype=torch.uint8, device="cpu")
        origin.stored.read(int(tensor.storage_offset()) * tensor.itemsize, values.numpy().data)
        return copy_flags(tensor, tensor_in(values.untyped_storage(), 0, tensor))

    def keep(self, result: Tensor) -> Tensor:
        """Count a tensor that the library has computed, or return its copy in a scratch file."""
        if not (_has_memory(result) and result.nbytes >= _SMALLEST_SPILLED and extent(result) == result.nbytes):
            return result
        if result.nbytes > self._room:
            memory = scratch.empty([result.numel()], result.dtype).untyped_storage()
            return tensor_in(memory, 0, result).copy_(result)
        self._count(result.nbytes)
        weakref.finalize(result.untyped_storage(), self._count, -result.nbytes).atexit = False
        return result

    def adopt(self, tensor: Tensor) -> Tensor:
        """Return a tensor in place of one that the library has computed with numpy. It may be a candidate."""
        is_whole = tensor.is_contiguous() and not tensor.storage_offset()
        for number, stored in enumerate(self.candidates or () if is_whole else ()):
            is_alike = (stored.shape, stored.dtype) == (tensor.shape, tensor.dtype)
            if is_alike and _still_equal(tensor.untyped_storage(), stored):
                del self.candidates[number]  # type: ignore[union-attr]
                return self.tensor(stored)
        return self.keep(tensor)

    def _count(self, nbytes: int) -> None:
        self._room -= nbytes

    def _origin(self, tensor: Tensor) -> _Origin | None:
        return self._origins.get(tensor.untyped_storage()) if _has_memory(tensor) else None


def read(stored: Stored, skew: int = 0) -> Tensor:
    """Return the values of `stored` in new memory, which begins `skew` bytes past an aligned address."""
    if skew and stored.nbytes:
        memory = torch.empty(skew + stored.nbytes, dtype=torch.uint8, device="cpu")
        values = tensor_at(
            "cpu", memory.data_ptr() + skew, stored.nbytes, stored.dtype, stored.shape, owner=memory
        )
    else:
        values = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
    if stored.nbytes:
        stored.read(0, bytes_at(values.data_ptr(), stored.nbytes))
    return values


def _dispatches(kind: type) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def _has_memory(tensor: Tensor) -> bool:
    is_plain = not (_dispatches(type(tensor)) or tensor.is_nested or tensor.is_quantized)
    return is_plain and tensor.is_cpu and tensor.layout is torch.strided


def _most_pieces(nbytes: int) -> int:
    return max(_FEW_PIECES, nbytes // _SMALLEST_PIECE)


def _runs(tensor: Tensor) -> tuple[list[int], int]:
    """Return where each run of adjacent elements starts, unless there are too many, and the length of one."""
    steps, length = [each for each in zip(tensor.shape, tensor.stride(), strict=True) if each[0] > 1], 1
    while steps and steps[-1][1] == length:
        length *= steps.pop()[0]
    starts = [int(tensor.storage_offset())] if tensor.numel() // length <= _most_pieces(tensor.nbytes) else []
    for size, stride in steps:
        starts = [start + index * stride for start in starts for index in range(size)]
    return starts, length


def _gathered(pieces: Sequence[tuple[Stored, int, int]], shape: Sequence[int]) -> Stored | None:
    """Return one tensor of `pieces`, each a tensor with a start and a length, unless they cannot be joined."""
    try:
        parts = [stored.part(start, [length]) for stored, start, length in pieces]
        if len(parts) == 1:
            return replace(parts[0], shape=tuple(shape))
        return Stored.join(parts, shape)
    except ValueError:  # they differ in dtype, or cut through what is quantized together
        return None


def _still_equal(storage: torch.UntypedStorage, stored: Stored) -> bool:
    for start in range(0, stored.nbytes, _COMPARED_AT_ONCE):
        expected = bytearray(min(_COMPARED_AT_ONCE, stored.nbytes - start))
        stored.read(start, memoryview(expected))
        if expected != bytes_at(storage.data_ptr() + start, len(expected)).tobytes():
            return False
    return True


class _Operations(LocalDispatchMode):
    """Puts off casts and joins of stored tensors, and gives every other operation real values."""

    def __init__(self, deferred: Deferred) -> None:
        super().__init__()
        self._deferred = deferred

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(_dispatches, types)):
            return NotImplemented  # the subclass goes first, and its operations on inner tensors come back here
        deferred, kwargs = self._deferred, kwargs or {}
        if func is aten.lift_fresh.default and deferred.candidates is not None:
            return deferred.adopt(args[0])
        is_view = (
            func.is_view or torch.Tag.inplace_view in func.tags or func.overloadpacket.__name__ in _HIDDEN_VIEWS
        )
        if is_view or func in _ON_SHAPES_ONLY:
            return func(*args, **kwargs)
        if stored := self._put_off(func, args, kwargs):
            return deferred.tensor(stored)
        if func is aten.equal.default and self._have_equal_bytes(*args):  # as tied weights do
            return True
        for tensor in tree_leaves(written_arguments(func, args, kwargs)):
            if isinstance(tensor, Tensor):
                deferred.expose(tensor)
        args, kwargs = tree_map_only(Tensor, deferred.with_values, (args, kwargs))
        result = func(*args, **kwargs)
        is_new = not any(each.alias_info for each in schema_of(func).returns)
        return tree_map_only(Tensor, deferred.keep, result) if is_new else result

    def _have_equal_bytes(self, one: Tensor, other: Tensor) -> bool:
        first, second = self._deferred.locate(one), self._deferred.locate(other)
        return bool(first and second and first.equals(second))

    def _put_off(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Stored | None:
        """Return the result of an operation, if it can be read from the files later."""
        if func in (aten.clone.default, to_copy.default):
            return self._copied(args[0], **kwargs)
        if func in (aten.cat.default, aten.stack.default):
            return self._joined(*args, **kwargs, is_stack=func is aten.stack.default)
        return None

    def _copied(
        self, tensor: Tensor, dtype: Any = None, device: Any = None, memory_format: Any = None, **options: Any
    ) -> Stored | None:
        keeps_strides = memory_format in (None, torch.preserve_format)
        is_contiguous = tensor.is_contiguous() if keeps_strides else memory_format is torch.contiguous_format
        if not is_contiguous or options.get("pin_memory") or (device and device.type != "cpu"):
            return None
        dtype = dtype or tensor.dtype
        is_plain_cast = dtype == tensor.dtype or (dtype.is_floating_point and tensor.is_floating_point())
        stored = self._deferred.locate(tensor) if is_plain_cast else None
        return stored.to(dtype) if stored and dtype != stored.dtype else stored

    def _joined(self, tensors: Sequence[Tensor], dim: int = 0, *, is_stack: bool) -> Stored | None:
        parts = [stored for tensor in tensors if (stored := self._deferred.locate(tensor))]
        rank = tensors[0].ndim + is_stack if tensors else 0
        if len(parts) < len(tensors) or not -rank <= dim < rank:
            return None
        if rank > 3 and not all(tensor.is_contiguous() for tensor in tensors):
            return None  # the result may have its channels last
        dim %= rank
        shapes = [(*part.shape[:dim], 1, *part.shape[dim:]) if is_stack else part.shape for part in parts]
        if len({(len(shape), shape[:dim], shape[dim + 1 :]) for shape in shapes}) > 1:
            return None
        rows = math.prod(shapes[0][:dim])
        if rows > _most_pieces(sum(part.nbytes for part in parts) // len(parts)):
            return None
        lengths = [math.prod(shape[dim:]) for shape in shapes]
        pieces = [(x, row * n, n) for row in range(rows) for x, n in zip(parts, lengths, strict=True)]
        return _gathered(pieces, (*shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :]))


class _Exposures(TorchFunctionMode):
    """Fills a tensor before its memory is handed to code that torch does not see."""

    def __init__(self, deferred: Deferred) -> None:
        super().__init__()
        self._deferred = deferred

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXPOSING or (func is Tensor.data_ptr and _calling_package() not in _COMPARING_ADDRESSES):
            self._deferred.expose(args[0])
        return func(*args, **kwargs or {})


def _calling_package() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name in ("_calling_package", "__torch_function__"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", "")).partition(".")[0] if frame else ""
