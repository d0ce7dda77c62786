"""Exchange the tensors in a module's slots: large ones for paged ones, and their companions for the device's."""

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.backends.tensors import outside_inference_mode
from aimdo.models import pageable
from aimdo.models.conversion import Placement
from aimdo.models.exchange import become
from aimdo.models.internals import as_parameter, without_torch_function
from aimdo.models.kinds import kind_of
from aimdo.models.pageable import Choice, Group, may_change_on_arrival
from aimdo.models.slots import Role, Slot, slots_of
from aimdo.models.subclasses import inner_tensors, map_leaves, weights_in
from aimdo.models.tensor import WeightTensor
from aimdo.models.view import has_users_attributes
from aimdo.models.weight import Locate, adopt_group
from aimdo.streaming.model import PagedModel


def page_tensors(model: PagedModel, find: Callable[[], list[Slot]], locate: Locate | None = None) -> None:
    """Make weights of the large tensors in the slots that `find` returns. Call this with the streamer's lock."""
    runs_on_cpu = model.device.name == "cpu"
    with outside_inference_mode(), torch.no_grad():
        with without_torch_function():
            slots = find()
            arriving = [x for x in slots if x.role is Role.PARAMETER and may_change_on_arrival(x.tensor)]
        for slot in pageable.distinct(arriving):
            _bring_to_device(model, slot, locate)
        with without_torch_function():
            choice = Choice(find() if arriving else slots, runs_on_cpu, model.device.settings.budget)
            groups, wrappers = choice.groups()[::-1], choice.wrappers()
            del choice, slots  # so that each tensor that is on the device is freed once it is paged
            while groups:
                _page_last(model, groups, locate)
        for group in wrappers:
            _page_inner_tensors(model, group, locate)
        with without_torch_function():
            choice = Choice(slots := find(), runs_on_cpu)
            move_companions([x for x in slots if not choice.is_on_host_by_choice(x)], Placement(model.device))


def _bring_to_device(model: PagedModel, slot: Slot, locate: Locate | None) -> None:
    """Move a parameter as `Module.to` does, and page it before the next one comes, for all may not fit."""
    parameter, path = slot.tensor, slot.name.removesuffix(slot.key)
    parameter.data = parameter.to(model.device.name)
    own = slots_of(slot.module, recurse=False, prefix=path)
    with without_torch_function():
        for group in Choice(own, runs_on_cpu=False).groups() if not parameter.is_cpu else ():
            if any(f"{each.name}.".startswith(f"{slot.name}.") for each in group):
                _page_group(model, group, locate)


def _page_last(model: PagedModel, groups: list[Group], locate: Locate | None) -> None:
    """Page the last group and drop it. Put back a tensor that `Module.to` would keep, if another holds it too.

    Paging that one would free no memory, and the model would miss what the program writes to it.
    """
    places = [(slot.holder, slot.key) for slot in groups[-1]] if _may_be_shared(groups[-1]) else []
    original = weakref.ref(groups[-1][0].tensor)
    _page_group(model, groups.pop(), locate)
    if places and (tensor := original()) is not None:
        with Uninterrupted():
            pageable.held_elsewhere[tensor] = True
            for holder, key in places:
                holder[key] = tensor


def _may_be_shared(group: Group) -> bool:
    tensor = group[0].tensor
    roles = [Role.ATTRIBUTE] if tensor.is_cpu else [Role.ATTRIBUTE, Role.BUFFER]
    return not _keeps_identity(tensor) and all(slot.tensor is tensor and slot.role in roles for slot in group)


def _page_group(model: PagedModel, group: Group, locate: Locate | None) -> None:
    tensors = [slot.tensor for slot in pageable.distinct(group)]
    weight, metas = adopt_group(model, group[0].name, tensors, locate)
    weight.is_inner = all(slot.role is not Role.PARAMETER for slot in group)
    put(group, {id(tensor): WeightTensor(weight, meta) for tensor, meta in zip(tensors, metas, strict=True)})


def _page_inner_tensors(model: PagedModel, group: Group, locate: Locate | None) -> None:
    numbers, wrapper = itertools.count(), group[0].tensor

    def page_leaf(part: Tensor) -> Tensor:
        if kind_of(part) or not pageable.worth_paging(part):
            return Placement(model.device)(part)
        weight, (meta,) = adopt_group(model, f"{group[0].name}.{next(numbers)}", [part], locate)
        weight.is_inner = True
        return WeightTensor(weight, meta)

    put(group, {id(wrapper): map_leaves(wrapper, page_leaf)})


def _keeps_identity(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or bool(kind_of(tensor)) or has_users_attributes(tensor)


def put(slots: Sequence[Slot], values: Mapping[int, Tensor]) -> None:
    """Exchange the tensors that have new `values`, by their ids.

    As in `Module.to`, a parameter changes in place. A buffer is replaced, for the program may use it elsewhere.
    """
    with Uninterrupted():
        changing = [slot for slot in slots if id(slot.tensor) in values]
        in_place = {id(slot.tensor): slot.tensor for slot in changing if _keeps_identity(slot.tensor)}
        for slot in changing:
            if id(slot.tensor) not in in_place:
                slot.holder[slot.key] = values[id(slot.tensor)]
        for key, tensor in in_place.items():
            become(tensor, as_parameter(values[key]) if isinstance(tensor, nn.Parameter) else values[key])


def move_companions(slots: Sequence[Slot], move: Callable[[Tensor], Tensor]) -> None:
    """Move the small tensors that go with paged ones, and that `Module.to` would leave behind.

    Those are the side tensors of a paged tensor, and the attributes of a module that has a paged one of its own.
    A tensor without dimensions works on any device, and stays unless it is a side tensor.
    """
    registered = {id(slot.tensor) for slot in slots if slot.role in (Role.PARAMETER, Role.BUFFER)}
    paged = [slot for slot in slots if weights_in(slot.tensor)]
    owners = {id(x.module) for x in paged if x.role is not Role.PARAMETER and id(x.tensor) not in registered}
    owners |= {id(slot.module) for slot in slots if kind_of(slot.tensor)}
    values: dict[int, Tensor] = {}
    with without_torch_function():
        for slot in slots:
            tensor = slot.tensor
            is_companion = id(slot.module) in owners and (slot.role is Role.SIDE or tensor.ndim > 0)
            is_ordinary = not (weights_in(tensor) or inner_tensors(tensor) or tensor.is_meta or tensor.grad_fn)
            if is_companion and is_ordinary and id(tensor) not in registered and id(tensor) not in values:
                plain = tensor.detach().as_subclass(Tensor) if kind_of(tensor) else tensor.detach()
                if (moved := move(plain)) is not plain:
                    values[id(tensor)] = moved.requires_grad_(tensor.requires_grad)
    put(slots, values)
