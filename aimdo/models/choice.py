"""Which of a model's parameters are paged."""

from __future__ import annotations

import torch
from torch import nn

from aimdo.models.spans import span
from aimdo.models.subclasses import is_packed, leaves, weights_in
from aimdo.models.tensor import worth_paging

Group = dict[str, nn.Parameter]


def recurrent_parameters(module: nn.Module) -> set[int]:
    """cuDNN wants a recurrent layer's weights in one buffer that it lays out itself."""
    return {id(p) for each in module.modules() if isinstance(each, nn.RNNBase) for p in each.parameters()}


def is_pageable(tensor: torch.Tensor, recurrent: set[int]) -> bool:
    return type(tensor) is nn.Parameter and id(tensor) not in recurrent and worth_paging(tensor)


def plain_groups(module: nn.Module) -> list[Group]:
    """The ordinary parameters to page, in declaration order, with those that share bytes grouped."""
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
        group[name], group_of[name], stop = parameter, group, max(stop, span(parameter).stop)
    groups = {id(group_of[name]): group_of[name] for name in plain}
    return [group for group in groups.values() if any(map(worth_paging, group.values()))]


def packed_parameters(module: nn.Module) -> Group:
    return {
        name: parameter
        for name, parameter in module.named_parameters()
        if is_packed(parameter) and not weights_in(parameter) and any(map(worth_paging, leaves(parameter)))
    }


def _storage(tensor: torch.Tensor) -> tuple[str, int]:
    return str(tensor.device), tensor.untyped_storage().data_ptr()
