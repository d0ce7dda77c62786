"""Exchange the large tensors of one module for paged weights, and back."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from aimdo.backends.platforms.interrupts import Uninterrupted
from aimdo.backends.tensors import outside_inference_mode
from aimdo.core.lock import setting_up
from aimdo.loading.weights import Load
from aimdo.models import pageable, patches
from aimdo.models.conversion import Placement
from aimdo.models.internals import as_parameter, convert_tensors
from aimdo.models.spans import extent, skew_of, span
from aimdo.models.subclasses import leaves, map_leaves, models_of, offloaded_weights, weights_in, while_locked
from aimdo.models.tensor import WeightTensor, become
from aimdo.models.weight import Locate, adopt_group
from aimdo.registry import OpenDevice
from aimdo.storage.progress import Progress
from aimdo.storage.store import Store
from aimdo.streaming.model import PagedModel


def weight_sizes(module: nn.Module) -> Iterator[int]:
    """Yield the size of each weight that a module has, or will have."""
    yield from (weight.aimdo_use.weight.encoding.region_bytes for weight in offloaded_weights(module))
    for group in pageable.plain_groups(module):
        yield skew_of(list(group.values())) + len(span(group.values()))
    for parameter in pageable.wrapper_parameters(module).values():
        yield sum(map(extent, leaves(parameter)))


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
        module.forward = patches.StepForward(module, model)

    with models.streamer.lock:
        model.forget_plan()
        if load:
            load.apply(model)
        for group in pageable.plain_groups(module):
            weight, metas = adopt_group(model, next(iter(group)), list(group.values()), locate)
            with Uninterrupted():
                for parameter, meta in zip(group.values(), metas, strict=True):
                    become(parameter, as_parameter(WeightTensor(weight, meta)))
        for path, parameter in pageable.wrapper_parameters(module).items():
            _page_inner_tensors(model, path, parameter, locate)
        model.lay_out()
    for each in module.modules():
        patches.patch(each)
    with outside_inference_mode():
        convert_tensors(module, Placement(device))  # the small parameters, and the buffers


def _page_inner_tensors(model: PagedModel, name: str, parameter: Tensor, locate: Locate | None) -> None:
    numbers = itertools.count()

    def page_leaf(part: Tensor) -> Tensor:
        if not pageable.worth_paging(part):
            return Placement(model.device)(part)
        weight, (meta,) = adopt_group(model, f"{name}.{next(numbers)}", [part], locate)
        weight.is_inner = True
        return WeightTensor(weight, meta)

    with outside_inference_mode(), torch.no_grad():
        paged = as_parameter(map_leaves(parameter, page_leaf))
    with Uninterrupted():
        become(parameter, paged)


def models_in(module: nn.Module) -> set[PagedModel]:
    """Return the offloaded models that a module is a part of, and those within it."""
    return {*_models_within(module), *models_of(offloaded_weights(module))}


def _models_within(module: nn.Module) -> list[PagedModel]:
    return [step.model for each in module.modules() if (step := patches.step_forward(each))]


def unpage(module: nn.Module, moving: Load | None = None) -> None:
    """Make a module ordinary. Weights in files go to `moving`, or are read first, since that may fail."""
    with setting_up:
        if models_in(module):
            while_locked(offloaded_weights(module), lambda: _make_ordinary(module, moving))


def _make_ordinary(module: nn.Module, moving: Load | None) -> None:
    paged = {name: parameter for name, parameter in module.named_parameters() if weights_in(parameter)}
    for name, parameter in paged.items():
        if moving and isinstance(parameter, WeightTensor) and (stored := parameter.stored_in_files()):
            moving.stored[name] = parameter, stored
    values = _values(module, {name: p for name, p in paged.items() if not (moving and name in moving.stored)})
    closing = _models_within(module)
    with Uninterrupted(), outside_inference_mode():
        for weight in [part.aimdo_use.weight for parameter in paged.values() for part in weights_in(parameter)]:
            weight.model.invalidate(weight, is_edit=weight.model not in closing)  # nothing after this can fail
        for model in closing:
            model.close()
        for each in module.modules():
            patches.unpatch(each)
        for name, parameter in paged.items():
            become(parameter, as_parameter(values.get(name, torch.empty(0, device="meta"))))
        convert_tensors(module, lambda tensor: tensor if tensor.is_meta else tensor.cpu())


def _values(module: nn.Module, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the values of offloaded parameters on the CPU, reading those that are in files."""
    weights = [tensor.aimdo_use.weight for parameter in parameters.values() for tensor in weights_in(parameter)]
    stored = [weight for weight in weights if weight.copy.stored]
    for model in {weight.model for weight in stored}:
        model.release()  # so that the cache and the values are not both in RAM
    for weight in [weight for weight, count in Counter(stored).items() if count > 1]:
        with weight.model.streamer.lock:
            weight.store.own(weight.copy)  # so that its tensors go on sharing memory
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
