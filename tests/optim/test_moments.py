import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

from safetrain.optim import GuardedAdam, repair_moments
from safetrain.optim.moments import may_need_repair

from .helpers import Calls, assert_identical, make_params, moves, params_of, snapshot, train

BETAS = [(0.9, 0.999), (0.0, 0.9), (0.5, 0.9), (0.0, 0.999), (0.95, 0.95), (0.99, 0.9), (0.0, 0.0), (0.9, 0.9999)]


def findings(optimizer, **options):
    return [(found.parameter.shape, found.problem, found.count) for found in repair_moments(optimizer, **options)]


@pytest.mark.parametrize("cls", [optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, GuardedAdam])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_finds_and_repairs_each_problem(cls, dtype, device):
    optimizer = train(cls(make_params(dtype, device)), 5)
    first, second = (optimizer.state[p] for p in params_of(optimizer)[:2])
    first["exp_avg_sq"][0, :3] = torch.tensor([-1, math.nan, math.inf])
    second["exp_avg"][:3] = torch.tensor([math.inf, 1, 1])
    second["exp_avg_sq"][1:3] = 1e-9
    expected = [
        ((4, 5), "negative second moments", 1),
        ((4, 5), "non-finite second moments", 2),
        ((7,), "impossibly small second moments", 2),
        ((7,), "non-finite first moments", 1),
    ]
    sound = first["exp_avg_sq"][1:].clone()
    assert findings(optimizer, repair=False) == findings(optimizer) == expected
    assert findings(optimizer) == []
    assert_identical(first["exp_avg_sq"][1:], sound)


def test_sparse_adam():
    table = nn.Embedding(5, 2, sparse=True)
    optimizer = optim.SparseAdam(table.parameters())
    table(torch.tensor([1, 3])).sum().backward()
    optimizer.step()
    assert findings(optimizer) == []
    optimizer.state[table.weight]["exp_avg_sq"][1] = -1
    assert findings(optimizer) == [((5, 2), "negative second moments", 2)]
    assert findings(optimizer) == []


@pytest.mark.parametrize("cls", [optim.SGD, optim.RMSprop, optim.Adamax])
def test_other_optimizers_have_nothing_to_repair(cls):
    assert repair_moments(train(cls(make_params()), 2)) == []


def test_looking_changes_nothing_and_reads_once():
    optimizer = optim.Adam(make_params(), amsgrad=True)
    assert repair_moments(optimizer) == []
    assert not optimizer.state
    train(optimizer, 2).state[params_of(optimizer)[0]]["max_exp_avg_sq"].neg_()
    before = snapshot(optimizer)
    with Calls() as calls:
        (found,) = repair_moments(optimizer, repair=False)
    assert found.parameter is params_of(optimizer)[0]
    assert calls.reads == 1
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("key", ["exp_avg", "max_exp_avg_sq"])
def test_the_quick_look_agrees_with_the_full_one(key, dtype, device):
    weight = nn.Parameter(torch.zeros(2, dtype=dtype, device=device))
    optimizer = optim.Adam([weight], amsgrad=True)
    values = [0.0, 1e-20, -1e-20, 1.0, 1e30, math.inf, math.nan]
    for second, other in itertools.product(values, values):
        state = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")}
        state["exp_avg_sq"][1] = second
        state[key][1] = other
        optimizer.state[weight] = state
        assert may_need_repair(optimizer) == bool(repair_moments(optimizer, repair=False))


def test_zero_is_the_wrong_floor():
    def jump(cure):
        weight = nn.Parameter(torch.ones(1))
        optimizer = optim.Adam([weight])
        moves(optimizer, 10)
        optimizer.state[weight]["exp_avg_sq"].fill_(-1)
        cure(optimizer, optimizer.state[weight]["exp_avg_sq"])
        weight.grad.zero_()
        optimizer.step()
        return abs(weight.item() - 0.99)

    assert jump(lambda _, second: second.clamp_(min=0)) > 1000
    assert 0.5e-3 < jump(lambda optimizer, _: repair_moments(optimizer)) < 1e-3


def test_a_weight_that_plain_adam_froze_moves_again():
    weight = nn.Parameter(torch.ones(2))
    optimizer = optim.Adam([weight])
    weight.grad = torch.tensor([1e21, 1.0])
    optimizer.step()
    assert moves(optimizer, 10)[:, 0].max() == 0
    repair_moments(optimizer)
    assert moves(optimizer, 10)[-1, 0] > 0.3


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    betas=st.sampled_from(BETAS),
    later_betas=st.sampled_from(BETAS),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.float64]),
    seed=st.integers(0, 2**16),
)
def test_no_false_alarms(betas, later_betas, dtype, seed):
    torch.manual_seed(seed)
    info = torch.finfo(dtype)
    sizes = torch.logspace(math.log10(info.tiny) - 2, math.log10(info.max) / 2 - 1, 300, dtype=torch.float64)
    weight = nn.Parameter(torch.zeros(4, 300, dtype=dtype))
    optimizer = optim.Adam([weight], betas=betas, amsgrad=True)
    for step in range(12):
        if step == 6:
            optimizer.param_groups[0]["betas"] = later_betas
            assert repair_moments(optimizer) == []
        # Steady, a single spike, noise, and the growth that makes the floor tight.
        growth = max(betas[0] / max(betas[1], 0.99), 0.1) ** (11 - step)
        pattern = torch.tensor([1.0, step == 0, torch.randn(()).item(), growth], dtype=torch.float64)
        weight.grad = (pattern[:, None] * sizes).to(dtype)
        optimizer.step()
    assert repair_moments(optimizer) == []
