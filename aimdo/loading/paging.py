"""Exchange the large tensors of one module for paged weights, and back."""

import logging
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.backends.tensors import outside_inference_mode
from aimdo.core.lock import setting_up
from aimdo.loading.weights import Load
from aimdo.models import adoption, capture, pageable, patches
from aimdo.models.conversion import Placement
from aimdo.models.internals import convert_tensors, without_torch_function
from aimdo.models.slots import Role, slots_of
from aimdo.models.spans import extent, skew_of, span
from aimdo.models.subclasses import leaves, map_leaves, models_of, offloaded_weights, weights_in, while_idle
from aimdo.models.tensor import WeightTensor
from aimdo.models.weight import Locate
from aimdo.registry import OpenDevice
from aimdo.storage.progress import Progress
from aimdo.storage.store import Store
from aimdo.streaming.model import PagedModel

log = logging.getLogger("aimdo")


def weight_sizes(module: nn.Module) -> list[int]:
    """Return the size of each weight that a module has, or will have on any device. Tables need not fit."""
    tables, slots = pageable.embedding_tables(module), slots_of(module)
    sizes = [
        each.aimdo_use.weight.encoding.uncompressed.region_bytes
        for slot in pageable.distinct(slots)
        for each in weights_in(slot.tensor)
        if id(each) not in tables
    ]
    with without_torch_function():
        choice = pageable.Choice(slots, runs_on_cpu=False)
        for group in choice.groups():
            tensors = [slot.tensor for slot in group]
            is_optional = all(slot.role in (Role.BUFFER, Role.ATTRIBUTE) for slot in group)
            if not (
                is_optional
                or all(id(each) in tables for each in tensors)
                or any(map(pageable.may_change_on_arrival, tensors))
            ):
                sizes.append(skew_of(tensors) + len(span(tensors)))
        return sizes + [sum(map(extent, leaves(group[0].tensor))) for group in choice.wrappers()]


def page(module: nn.Module, name: str, opened: OpenDevice, load: Load | None, locate: Locate | None) -> None:
    device, models = opened.device, opened.models(Store)
    step = patches.step_forward(module)
    devices = {model.device for model in models_in(module)}
    model = step.model if step and devices == {device} and not step.model.closed else PagedModel(models, name)
    if devices - {device}:  # a closed pager, or another device
        moving = Load(module)
        unpage(module, moving)
        moving.apply(model)
        step = None
    if not step or step.model is not model:
        step = module.forward = patches.StepForward(module, model)

    with models.streamer.lock:
        model.forget_plan()
        if load:
            load.apply(model)
        adoption.page_tensors(model, lambda: slots_of(module), locate)
        for table in pageable.embedding_tables(module).values():
            if isinstance(table, WeightTensor) and table.aimdo_use.weight.model is model:
                model.note_table(table.aimdo_use.weight)
        model.arranger.lay_out()
        capture.watch(models)
    patches.patch(module, locate)
    with outside_inference_mode():
        convert_tensors(module, Placement(device))  # the small parameters and buffers
    with models.streamer.lock, without_torch_function():
        choice = None if step.has_warned else pageable.Choice(slots_of(module), budget=device.settings.budget)
        complaint = choice and choice.complaint(device.name)
    if complaint:
        step.has_warned = True
        log.warning("%s is partly not paged. %s.", name, complaint)


def models_in(module: nn.Module) -> set[PagedModel]:
    """Return the offloaded models that a module is a part of, and those within it."""
    return {*_models_within(module), *models_of(offloaded_weights(module))}


def _models_within(module: nn.Module) -> list[PagedModel]:
    return [step.model for each in module.modules() if (step := patches.step_forward(each))]


def unpage(module: nn.Module, moving: Load | None = None) -> None:
    """Make a module ordinary. Weights in files go to `moving`, or are read first, since that may fail."""
    with setting_up:
        if models_in(module):
            while_idle(module, lambda: _make_ordinary(module, moving))


def _make_ordinary(module: nn.Module, moving: Load | None) -> None:
    slots = slots_of(module)
    paged = [slot for slot in pageable.distinct(slots) if weights_in(slot.tensor)]
    in_files = set()
    for _, name, role, _, _, tensor in paged if moving else ():
        is_parameter = role is Role.PARAMETER and isinstance(tensor, WeightTensor)
        if moving and is_parameter and (stored := tensor.stored_in_files()):  # type: ignore[attr-defined]
            moving.stored[name] = tensor, stored
            in_files.add(id(tensor))
    with without_torch_function():
        values = _values(module, {id(x.tensor): x.tensor for x in paged if id(x.tensor) not in in_files})
    closing = _models_within(module)
    with Uninterrupted(), outside_inference_mode():
        for weight in [part.aimdo_use.weight for slot in paged for part in weights_in(slot.tensor)]:
            weight.model.invalidate(weight, is_edit=weight.model not in closing)  # nothing after this can fail
        for model in closing:
            model.close()
        for each in module.modules():
            patches.unpatch(each)
        adoption.move_companions(slots, Tensor.cpu)
        adoption.put(slots, values | {key: torch.empty(0, device="cpu") for key in in_files})
        convert_tensors(module, lambda tensor: tensor if _stays(tensor) else tensor.cpu())


def _stays(tensor: Tensor) -> bool:
    """Return whether a tensor needs no move to the CPU. A subclass's own `cpu()` may do more than move it."""
    return tensor.is_meta or tensor.is_cpu


def _values(module: nn.Module, parameters: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Return the values of offloaded tensors on the CPU, reading those that are in files."""
    weights = [tensor.aimdo_use.weight for parameter in parameters.values() for tensor in weights_in(parameter)]
    stored = [weight for weight in weights if weight.copy.stored]
    for model in {weight.model for weight in stored}:
        model.release()  # so that the cache and the values are not both in RAM
    for weight in [weight for weight, count in Counter(stored).items() if count > 1]:
        with weight.model.streamer.lock:
            weight.store.access.own(weight.copy)  # so that its tensors go on sharing memory
    stored = [weight for weight in stored if weight.copy.stored]
    progress = Progress(type(module).__name__, sum(weight.copy.nbytes for weight in stored))

    def value(part: Tensor) -> Tensor:
        if not isinstance(part, WeightTensor):
            return part.cpu()
        result = part.host_values()
        if part.aimdo_use.weight.copy.stored:
            progress.advance(result.nbytes)
        return result

    try:
        with outside_inference_mode(), torch.no_grad():
            return {name: map_leaves(parameter, value) for name, parameter in parameters.items()}
    finally:
        progress.stop()
