"""Bad gradients and bad state. Each test first shows what torch's Adam does with them."""

import math

import pytest
import torch
from torch import nn
from torch.optim import Adam

from safetrain.optim import GuardedAdam
from safetrain.optim._slab import AUDIT_EVERY

from .helpers import assert_identical, give_gradients, make_params, moves, params_of, snapshot, train

DAMAGE = [
    ("exp_avg_sq", -1e-3),
    ("exp_avg_sq", math.nan),
    ("exp_avg_sq", math.inf),
    ("exp_avg_sq", 0.0),
    ("exp_avg", math.nan),
    ("exp_avg", 1e12),
    ("max_exp_avg_sq", math.inf),
]


def warmed_up(cls, device="cpu", **options):
    """An optimizer with steady moments, whose next gradients would be small beside them."""
    weight = nn.Parameter(torch.ones(4, device=device))
    optimizer = cls([("weight", weight)], **options)
    moves(optimizer, 20)
    weight.grad = torch.full_like(weight, 1e-6)
    return optimizer, weight


def behaves(optimizer, weight):
    """Whether the weight neither jumps at the next step nor fails to follow later gradients."""
    before = weight.detach().clone()
    optimizer.step()
    later = moves(optimizer, 30)
    return bool((weight - before).abs().max() < 0.1 and later.max() < 3 and later[-1].min() > 0.3)


@pytest.mark.parametrize(("key", "value"), DAMAGE)
@pytest.mark.parametrize("how", ["write", "replace", "load"])
def test_damaged_moments_are_repaired(key, value, how, device):
    def damaged(cls):
        optimizer, weight = warmed_up(cls, device, amsgrad=key == "max_exp_avg_sq")
        saved = optimizer.state_dict()
        state = saved["state"][0] = dict(saved["state"][0]) if how == "load" else optimizer.state[weight]
        if how != "write":
            state[key] = state[key].clone()
        state[key][1] = value
        if how == "load":
            optimizer.load_state_dict(saved)
        return optimizer, weight

    assert not behaves(*damaged(Adam))
    optimizer, weight = damaged(GuardedAdam)
    assert bool(optimizer.repairs) == (how == "load")
    assert behaves(optimizer, weight)
    assert optimizer.repairs == {"weight": 1}
    assert weight[0] == weight[2] == weight[3]


@pytest.mark.parametrize("value", [-1e-3, math.nan, math.inf])
@pytest.mark.parametrize("key", ["exp_avg_sq", "max_exp_avg_sq"])
def test_the_sign_is_checked_even_if_no_write_was_seen(key, value):
    optimizer, weight = warmed_up(GuardedAdam, amsgrad=True)
    optimizer.state[weight][key].data[1] = value
    assert behaves(optimizer, weight)
    assert optimizer.repairs == {"weight": 1}


def test_the_floor_is_checked_in_time_even_if_no_write_was_seen():
    idle, busy = make_params(shapes=[(2,), (2,)])
    optimizer = train(GuardedAdam([idle, busy]), 1)
    optimizer.state[idle]["exp_avg_sq"].data.zero_()
    idle.grad = None
    for _ in range(AUDIT_EVERY):
        optimizer.step()
    assert optimizer.repairs == {"param_groups[0]['params'][0]": 2}


def test_a_repair_is_logged_once_and_counted_after_that(caplog):
    optimizer, weight = warmed_up(GuardedAdam)
    for _ in range(3):
        optimizer.state[weight]["exp_avg_sq"][:2] = -1
        optimizer.step()
    assert [record.message for record in caplog.records] == [
        "GuardedAdam: Repaired negative second moments of weight. See repairs."
    ]
    assert optimizer.repairs == {"weight": 6}


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("earlier_steps", [0, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_non_finite_gradient_changes_nothing(value, earlier_steps, dtype, device):
    def poisoned(cls):
        params = make_params(dtype, device)
        optimizer = train(cls([{"params": params[:2]}, {"params": params[2:]}], weight_decay=0.1), earlier_steps)
        before = snapshot(optimizer)
        give_gradients(optimizer, 9)
        params[-1].grad.view(-1)[5] = value
        optimizer.step()
        return optimizer, before

    assert params_of(poisoned(Adam)[0])[-1].isnan().any()
    optimizer, before = poisoned(GuardedAdam)
    assert_identical(snapshot(optimizer), before)
    assert optimizer.skipped_steps == 1
    untroubled = train(GuardedAdam(make_params(dtype, device), weight_decay=0.1), earlier_steps)
    assert_identical(snapshot(train(optimizer, 2)), snapshot(train(untroubled, 2)))


@pytest.mark.parametrize("size", [1e25, -3e38])
@pytest.mark.parametrize("earlier_steps", [0, 20])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_a_huge_gradient_neither_freezes_nor_wrecks_its_weight(size, earlier_steps, amsgrad, device):
    def struck(cls):
        weight = nn.Parameter(torch.ones(4, device=device))
        optimizer = cls([("weight", weight)], amsgrad=amsgrad)
        for _ in range(earlier_steps):
            moves(optimizer, 1)
        weight.grad = torch.tensor([1, size, 1, 1], device=device)
        optimizer.step()
        assert weight.grad[1] == size
        return optimizer, weight

    plain, plain_weight = struck(Adam)
    assert not behaves(plain, plain_weight)
    optimizer, weight = struck(GuardedAdam)
    assert (optimizer.clipped, optimizer.skipped_steps) == ({"weight": 1}, 0)
    torch.testing.assert_close(weight[0], torch.tensor(1 - 1e-3 * (earlier_steps + 1), device=device))
    assert (weight[1] - weight[0]).abs() < 2.1e-3
    later = moves(optimizer, 30)
    assert later.max() < 2
    assert later[-1].min() > 0.5


def test_a_large_norm_alone_clips_nothing():
    optimizers = [train(cls(make_params()), 3, scale=4e18) for cls in (GuardedAdam, Adam)]
    torch.testing.assert_close(*map(params_of, optimizers))
    assert not optimizers[0].clipped
