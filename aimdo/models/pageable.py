"""Which of a model's parameters are paged."""

import torch
from torch import nn

from aimdo.models.spans import span
from aimdo.models.subclasses import inner_tensors, leaves, weights_in
from aimdo.util.sizes import KiB

Group = dict[str, nn.Parameter]

_SMALL_MATRIX, _SMALL_VECTOR = 16 * KiB, 256 * KiB


def worth_paging(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is plain and large. Paging biases and norms would double the faults, for no room."""
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and tensor.nbytes >= (_SMALL_MATRIX if tensor.ndim > 1 else _SMALL_VECTOR)
    )


def recurrent_parameters(module: nn.Module) -> set[int]:
    """Return the ids of recurrent layers' parameters. They stay, for cuDNN lays them out in one buffer."""
    return {id(p) for each in module.modules() if isinstance(each, nn.RNNBase) for p in each.parameters()}


def is_pageable(tensor: torch.Tensor, recurrent: set[int]) -> bool:
    return type(tensor) is nn.Parameter and id(tensor) not in recurrent and worth_paging(tensor)


def plain_groups(module: nn.Module) -> list[Group]:
    """Return the ordinary parameters to page, in declaration order, with those that share bytes grouped."""
    recurrent = recurrent_parameters(module)
    plain = {
        name: parameter
        for name, parameter in module.named_parameters()
        if type(parameter) is nn.Parameter
        and parameter.layout is torch.strided
        and parameter.numel()
        and not parameter.is_meta
        and id(parameter) not in recurrent
    }
    group_of: dict[str, Group] = {}
    group: Group = {}
    storage, stop = None, 0
    for name, parameter in sorted(plain.items(), key=lambda item: (_storage(item[1]), item[1].data_ptr())):
        if _storage(parameter) != storage or parameter.data_ptr() >= stop:
            group, storage, stop = {}, _storage(parameter), 0
        group[name], group_of[name], stop = parameter, group, max(stop, span([parameter]).stop)
    groups = {id(group_of[name]): group_of[name] for name in plain}
    return [group for group in groups.values() if any(map(worth_paging, group.values()))]


def wrapper_parameters(module: nn.Module) -> Group:
    """Return the parameters of a wrapper subclass that have inner tensors to page."""
    return {
        name: parameter
        for name, parameter in module.named_parameters()
        if inner_tensors(parameter) and not weights_in(parameter) and any(map(worth_paging, leaves(parameter)))
    }


def _storage(tensor: torch.Tensor) -> tuple[str, int]:
    return str(tensor.device), tensor.untyped_storage().data_ptr()
