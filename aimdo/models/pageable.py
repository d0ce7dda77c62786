"""Which of a model's tensors are paged, and why the others are not."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from aimdo.models.internals import without_torch_function
from aimdo.models.kinds import PLAIN_TYPES, kind_of
from aimdo.models.slots import Role, Slot, slots_of
from aimdo.models.spans import extent, span
from aimdo.models.subclasses import inner_tensors, leaves, weights_in
from aimdo.models.view import WeightView
from aimdo.util.sizes import KiB, MiB, format_size

Group = list[Slot]

_SMALL_MATRIX, _SMALL_VECTOR = 16 * KiB, 256 * KiB
LARGEST_TABLE = MiB
SMALLEST_LOOKED_UP = 512 * KiB  # a smaller embedding is an ordinary weight
_HIGHEST_RANK = 256
_NEGLIGIBLE = 256 * KiB  # no device is short of this, however large a share of a tiny model it is

held_elsewhere = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]  # as a set of tensors


def _has_plain_bytes(tensor: Tensor) -> bool:
    return (
        (type(tensor) in PLAIN_TYPES or (kind_of(tensor) is not None and not isinstance(tensor, WeightView)))
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def worth_paging(tensor: Tensor) -> bool:
    """Return whether a tensor is dense and large. Paging biases and norms would double the faults, for no room."""
    return _has_plain_bytes(tensor) and tensor.nbytes >= (_SMALL_MATRIX if tensor.ndim > 1 else _SMALL_VECTOR)


def recurrent_parameters(module: nn.Module) -> set[int]:
    """Return the ids of recurrent layers' parameters. They stay, for cuDNN lays them out in one buffer."""
    return {id(p) for each in module.modules() if isinstance(each, nn.RNNBase) for p in each.parameters()}


def embedding_tables(module: nn.Module) -> dict[int, Tensor]:
    """Return the large parameters that only embedding layers have, by id. Lookups fetch their rows alone."""
    if not any(isinstance(each, nn.Embedding) for each in module.modules()):
        return {}
    tables, others = {}, set()
    with without_torch_function():
        for each in module.modules():
            for name, tensor in each.named_parameters(recurse=False):
                is_table = isinstance(each, nn.Embedding) and name == "weight" and each.max_norm is None
                is_plain = type(tensor) in PLAIN_TYPES or (isinstance(tensor, WeightView) and not kind_of(tensor))
                if is_table and is_plain and tensor.is_contiguous() and tensor.nbytes >= SMALLEST_LOOKED_UP:
                    tables[id(tensor)] = tensor
                else:
                    others.add(id(tensor))
    return {key: tensor for key, tensor in tables.items() if key not in others}


def is_pageable(tensor: torch.Tensor, recurrent: set[int]) -> bool:
    return type(tensor) is nn.Parameter and id(tensor) not in recurrent and worth_paging(tensor)


def may_change_on_arrival(tensor: Tensor) -> bool:
    """Return whether a parameter's own `to` has to see the move to the device, because it may quantize then."""
    kind = kind_of(tensor)
    return (
        kind is not None
        and kind.to is not Tensor.to
        and worth_paging(tensor)
        and tensor.is_floating_point()
        and tensor.ndim > 1
        and min(tensor.shape) > 1  # bytes that are packed into floats lie in one column
    )


def plain_groups(module: nn.Module) -> list[dict[str, Tensor]]:
    """Return the parameters that will be paged as they are, by name, with those that share bytes grouped."""
    with without_torch_function():
        return [
            {slot.name: slot.tensor for slot in distinct(group)}
            for group in Choice(slots_of(module)).groups()
            if all(slot.role is Role.PARAMETER and not may_change_on_arrival(slot.tensor) for slot in group)
        ]


def distinct(slots: Sequence[Slot]) -> list[Slot]:
    """Return the first slot of each tensor."""
    first: dict[int, Slot] = {}
    for slot in slots:
        first.setdefault(id(slot.tensor), slot)
    return list(first.values())


class Choice:
    """What to page among some slots. Use it with `__torch_function__` switched off."""

    def __init__(self, slots: Sequence[Slot], runs_on_cpu: bool = True, budget: int | None = None) -> None:
        self._slots, self._runs_on_cpu, self._budget = slots, runs_on_cpu, budget
        self._with_kinds = {slot.module for slot in slots if kind_of(slot.tensor)}
        self._registered = {id(slot.tensor) for slot in slots if slot.role in (Role.PARAMETER, Role.BUFFER)}

    @cached_property
    def _adapters(self) -> set[int]:
        return _adapters(self._slots)

    def reason_to_stay(self, slot: Slot) -> str | None:
        """Say what a tensor is that is not paged, whatever its size."""
        tensor = slot.tensor
        if isinstance(slot.module, nn.RNNBase):
            return "weights of recurrent layers, which cuDNN keeps in one buffer"
        if id(tensor) in self._adapters:
            return "small trainable parameters beside frozen ones, which an optimizer needs at once"
        if tensor in held_elsewhere:
            return "tensors that the program also holds outside the model"
        if tensor.is_nested or not all(_has_plain_bytes(leaf) for leaf in leaves(tensor)):
            return "sparse, nested or qint tensors, or of a class that aimdo cannot stand in for with this torch"
        if slot.role is Role.PARAMETER or isinstance(tensor, nn.Parameter):
            return None
        if self._budget and slot.role is not Role.SIDE and _nbytes(tensor) > self._budget:
            return "buffers and attributes that are larger than the budget"
        if tensor.requires_grad:
            return "tensors that autograd tracks"
        if hasattr(tensor, "_dynamo_static_input_type") or _is_blank(slot):
            return "caches: buffers that are all zero, or marked to keep their address"
        return None

    def is_on_host_by_choice(self, slot: Slot) -> bool:
        """Return whether it is an attribute that `Module.to` would leave on the CPU, where it takes no room."""
        tensor = slot.tensor
        if id(tensor) in self._registered or not tensor.is_cpu or not _has_plain_bytes(tensor):
            return False
        return slot.module not in self._with_kinds and not self._runs_on_cpu

    def _candidates(self) -> list[Slot]:
        slots = [slot for slot in self._slots if not (weights_in(slot.tensor) or slot.tensor.is_meta)]
        staying = {id(x.tensor) for x in slots if self.reason_to_stay(x) or self.is_on_host_by_choice(x)}
        return [slot for slot in slots if id(slot.tensor) not in staying]

    def groups(self) -> list[Group]:
        """Return the slots of dense tensors to page, in declaration order, with those that share bytes grouped."""
        slots = [slot for slot in self._candidates() if _has_plain_bytes(slot.tensor) and slot.tensor.numel()]
        group_of: dict[int, Group] = {}
        group: Group = []
        storage, stop = None, 0
        for tensor in sorted((slot.tensor for slot in slots), key=lambda x: (_storage(x), x.data_ptr())):
            if _storage(tensor) != storage or tensor.data_ptr() >= stop:
                group, storage, stop = [], _storage(tensor), 0
            group_of[id(tensor)], stop = group, max(stop, span([tensor]).stop)
        for slot in slots:
            group_of[id(slot.tensor)].append(slot)
        groups = {id(group_of[id(slot.tensor)]): group_of[id(slot.tensor)] for slot in slots}
        largest = Counter[nn.Module]()
        for slot in slots:
            largest[slot.module] = max(largest[slot.module], slot.tensor.nbytes)

        def is_large(slot: Slot) -> bool:
            """Scales are worth a fault of their own if they are a good share of their layer."""
            limit = max(_SMALL_MATRIX, largest[slot.module] / 16)
            return slot.tensor.nbytes >= limit if slot.role is Role.SIDE else worth_paging(slot.tensor)

        return self._without_tables([group for group in groups.values() if any(map(is_large, group))])

    def _without_tables(self, groups: list[Group]) -> list[Group]:
        """Leave out lesser buffers and attributes, such as tables of positions, if together they free no room."""
        loose = [group for group in groups if all(x.role in (Role.BUFFER, Role.ATTRIBUTE) for x in group)]
        sizes = {id(group): len(span(slot.tensor for slot in group)) for group in loose}
        if not (tables := {key: size for key, size in sizes.items() if size < LARGEST_TABLE}):
            return groups
        total = sum(_nbytes(leaf) for slot in distinct(self._slots) for leaf in leaves(slot.tensor))
        return groups if 50 * sum(tables.values()) > total else [x for x in groups if id(x) not in tables]

    def wrappers(self) -> list[Group]:
        """Return the slots of each tensor of a wrapper subclass that has inner tensors to page."""
        groups: dict[int, Group] = {}
        for slot in self._slots:
            tensor = slot.tensor
            is_new = inner_tensors(tensor) and not weights_in(tensor) and id(tensor) not in self._adapters
            if (
                is_new
                and not tensor.is_nested
                and any(worth_paging(leaf) and not leaf.is_meta for leaf in leaves(tensor))
            ):
                groups.setdefault(id(tensor), []).append(slot)
        return list(groups.values())

    def complaint(self, device: str) -> str | None:
        """Say which tensors on the device are not paged and why, if they are over a tenth of the model."""
        sizes, names, seen = Counter[str](), dict[str, list[str]](), set[object]()
        paged = {part.aimdo_use.weight for slot in self._slots for part in weights_in(slot.tensor)}
        for slot in self._slots:
            for leaf in leaves(slot.tensor):
                if isinstance(leaf, WeightView) or str(leaf.device) != device:
                    continue
                key = (leaf.data_ptr(), extent(leaf)) if _has_plain_bytes(leaf) else id(leaf)
                if key not in seen:
                    seen.add(key)
                    is_small = _has_plain_bytes(leaf) and not worth_paging(leaf)
                    reason = (not is_small and self.reason_to_stay(slot)) or "tensors too small to page"
                    sizes[reason] += _nbytes(leaf)
                    names.setdefault(reason, []).append(slot.name)
        total = sizes.total() + sum(weight.encoding.uncompressed.stored_bytes for weight in paged)
        if sizes.total() <= max(total / 10, _NEGLIGIBLE):
            return None
        parts = [f"{format_size(size)} of {why} ({_some(names[why])})" for why, size in sizes.most_common()]
        return f"{format_size(sizes.total())} of {format_size(total)} stay on {device}: {'; '.join(parts)}"


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:2])) + (f" and {len(names) - 2} more" if len(names) > 2 else "")


def _nbytes(tensor: Tensor) -> int:
    if isinstance(tensor, WeightView) or _has_plain_bytes(tensor):
        return min(extent(tensor), tensor.nbytes)
    if tensor.layout is torch.sparse_coo:
        tensor = tensor.detach().coalesce()
        return tensor.values().nbytes + tensor.indices().nbytes
    if tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        return tensor.detach().values().nbytes
    return tensor.numel() * tensor.element_size()


def _is_blank(slot: Slot) -> bool:
    """Return whether a large tensor is all zero. Packed integers that await `load_state_dict` do not count."""
    tensor = slot.tensor
    if (
        slot.role is Role.SIDE
        or not worth_paging(tensor)
        or not (tensor.is_floating_point() and tensor.itemsize > 1)
    ):
        return False
    return not (tensor[(0,) * (tensor.ndim - 1)][:64].any() or tensor.any())


def _adapters(slots: Sequence[Slot]) -> set[int]:
    """Return the ids of the small trainable parameters of a model that is mostly frozen, such as a LoRA's."""
    parameters = {id(slot.tensor): slot.tensor for slot in slots if slot.role is Role.PARAMETER}
    sizes = {key: sum(map(_nbytes, leaves(tensor))) for key, tensor in parameters.items()}
    frozen = [size for key, size in sizes.items() if not parameters[key].requires_grad]
    limit = max(frozen, default=0) / 2
    # A quantized model has trainable weights of its own too, but those are tables, or are not of low rank.
    tables = {id(slot.tensor) for slot in slots if isinstance(slot.module, nn.Embedding)}
    thin = {key for key, tensor in parameters.items() if tensor.ndim < 2 or min(tensor.shape[:2]) <= _HIGHEST_RANK}
    small = {key for key in thin - tables if parameters[key].requires_grad and sizes[key] <= limit}
    is_mostly_frozen = 2 * sum(frozen) > sum(sizes.values())
    return small if is_mostly_frozen and 4 * sum(sizes[key] for key in small) <= sum(frozen) else set()


def _storage(tensor: torch.Tensor) -> tuple[str, int]:
    return str(tensor.device), tensor.untyped_storage().data_ptr()
