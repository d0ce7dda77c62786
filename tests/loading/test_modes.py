"""The modes under which models are built."""

import pytest
import torch
from torch import nn

from aimdo.loading.modes import DefaultDevice, MetaParameters, OwnGenerators

DRAWS = {
    "rand": lambda: torch.rand(9),
    "randn": lambda: torch.randn(3, 9),
    "randint": lambda: torch.randint(3, 99, (9,)),
    "randperm": lambda: torch.randperm(9),
    "normal": lambda: torch.normal(torch.zeros(9), 2.0),
    "rand_like": lambda: torch.rand_like(torch.empty(9)),
    "randn_like": lambda: torch.randn_like(torch.empty(9), dtype=torch.float64),
    "bernoulli": lambda: torch.bernoulli(torch.full((99,), 0.5)),
    "multinomial": lambda: torch.multinomial(torch.ones(99), 9),
    "dropout": lambda: nn.functional.dropout(torch.ones(99)),
    "trunc_normal_": lambda: nn.init.trunc_normal_(torch.empty(9)),
    "orthogonal_": lambda: nn.init.orthogonal_(torch.empty(9, 9)),
    "a layer": lambda: nn.Linear(9, 9).weight,
    "a distribution": lambda: torch.distributions.Beta(2.0, 3.0).sample((9,)),
    "a given generator": lambda: torch.rand(9, generator=torch.Generator().manual_seed(7)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_own_generators_give_the_same_numbers_and_use_none_up(name):
    with OwnGenerators():
        found = DRAWS[name](), DRAWS[name]()
    assert torch.equal(found[0], DRAWS[name]()) and torch.equal(found[1], DRAWS[name]())


@pytest.mark.gpu
def test_a_gpus_generator_is_copied_too():
    with OwnGenerators():
        found = torch.rand(9, device="cuda"), torch.empty(9, device="cuda").normal_()
    assert torch.equal(found[0], torch.rand(9, device="cuda"))
    assert torch.equal(found[1], torch.empty(9, device="cuda").normal_())


def test_parameters_are_on_the_meta_device_and_buffers_are_not():
    with torch.device("meta"), DefaultDevice("cpu"), MetaParameters():
        norm = nn.BatchNorm1d(3)
        norm.frozen = nn.Parameter(torch.Tensor(3), requires_grad=False)
    assert [(each.is_meta, each.requires_grad) for each in norm.parameters()] == [(1, 1), (1, 1), (1, 0)]
    assert torch.equal(norm.running_var, torch.ones(3))
