import copy

import pytest
import torch
from torch import nn
from torch.optim import Adam, AdamW

from safetrain.optim import GuardedAdam, GuardedAdamW

from .helpers import assert_identical, make_params, moves, params_of, snapshot, train

halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def test_a_zero_gradient_in_fp16():
    assert params_of(train(Adam(make_params(torch.float16)), 1, scale=0))[0].isnan().all()
    optimizer = train(GuardedAdam(make_params(torch.float16)), 1, scale=0)
    assert_identical(params_of(optimizer), make_params(torch.float16))


def test_small_updates_add_up_in_bf16():
    def distance(cls):
        weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
        moves(cls([weight]), 50)
        return 1 - weight.item()

    assert distance(Adam) == 0
    assert distance(GuardedAdam) == pytest.approx(0.05, abs=0.002)


@halves
def test_half_weights_are_the_rounded_fp32_ones(dtype, device):
    wide = [nn.Parameter(p.detach().float()) for p in make_params(dtype, device)]
    optimizer = train(GuardedAdamW(make_params(dtype, device), amsgrad=True), 20)
    train(AdamW(wide, amsgrad=True), 20)
    masters = [optimizer.state[p]["master"] for p in params_of(optimizer)]
    torch.testing.assert_close(masters, wide)
    assert_identical(params_of(optimizer), [master.to(dtype) for master in masters])


@halves
def test_masters_and_moments_survive_save_and_load(dtype, device):
    optimizer = train(GuardedAdamW(make_params(dtype, device)), 5)
    resumed = GuardedAdamW(make_params(dtype, device))
    resumed.load_state_dict(optimizer.state_dict())
    for new, old in zip(params_of(resumed), params_of(optimizer), strict=True):
        new.data.copy_(old)
    assert_identical(snapshot(train(resumed, 5, start=5)), snapshot(train(optimizer, 5, start=5)))


def test_load_hooks_see_the_state_in_fp32():
    saved = train(GuardedAdam(make_params(torch.float16)), 2).state_dict()
    optimizer, seen = GuardedAdam(make_params(torch.float16)), []
    optimizer.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(snapshot(loaded)[1]))
    optimizer.load_state_dict({"inner": saved})
    assert_identical(seen, [saved["state"]])


def test_state_dicts_of_half_weights_load_in_both_directions():
    optimizer = train(GuardedAdam(make_params(torch.bfloat16)), 3)
    plain = Adam(params_of(optimizer))
    plain.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.load_state_dict(train(plain, 3, start=3).state_dict())
    expected = train(GuardedAdam(make_params(torch.bfloat16)), 9)
    torch.testing.assert_close(params_of(train(optimizer, 3, start=6)), params_of(expected), rtol=0.02, atol=0.005)


@halves
def test_a_weight_set_from_outside_wins_over_its_master(dtype):
    weight = nn.Parameter(torch.tensor([1.0, 0.25], dtype=dtype))
    optimizer = GuardedAdam([weight], lr=1e-5)
    moves(optimizer, 2)
    weight.data.clamp_(max=0.5)
    moves(optimizer, 1)
    torch.testing.assert_close(optimizer.state[weight]["master"], torch.tensor([0.49999, 0.24997]), rtol=0, atol=1e-6)


def test_a_grad_scaler_with_fp16_weights():
    def run(cls):
        weight = nn.Parameter(torch.ones(2, dtype=torch.float16))
        optimizer, scaler = cls([weight]), torch.amp.GradScaler("cpu")
        scaler.scale(weight.float().sum() * 1e-6).backward()
        scaler.step(optimizer)
        return optimizer.state[weight]["exp_avg"]

    with pytest.raises(ValueError, match="unscale FP16 gradients"):
        run(Adam)
    torch.testing.assert_close(run(GuardedAdam), torch.full((2,), 1e-7), rtol=1e-3, atol=0)
