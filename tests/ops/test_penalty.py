import copy
import math

import pytest
import torch
from torch import nn

from safetrain import ops

from .cases import all_finite

MIX = torch.linspace(0.1, 0.9, 8)


def make_critic(*gains):
    """A smooth critic with a layer for each gain, which multiplies that layer's weights."""
    layers = [nn.Linear(16, 16, bias=False) for _ in gains[1:]] + [nn.Linear(16, 1, bias=False)]
    for layer, gain in zip(layers, gains, strict=True):
        layer.weight.data = (layer.weight.data * gain).half().float()
    return nn.Sequential(*[module for layer in layers for module in (layer, nn.ELU())][:-1])


def plain_penalty(critic, real, fake, mix):
    points = torch.lerp(fake, real, mix.to(real)[:, None]).requires_grad_()
    (gradient,) = torch.autograd.grad(critic(points).sum(), points, create_graph=True)
    return (gradient.square().sum(1).sqrt() - 1).square().mean()


def run(penalty, critic, dtype, loss_scale=1.0):
    """The penalty and its unscaled gradient in the critic's weights."""
    torch.manual_seed(1)
    device = next(critic.parameters()).device
    real, fake = torch.randn(2, 8, 16).to(device)
    if dtype == torch.float64:
        critic, real, fake = copy.deepcopy(critic).double(), real.double(), fake.double()
    with torch.autocast(device.type, dtype, enabled=dtype.itemsize == 2):
        value = penalty(critic, real, fake, mix=MIX.to(device))
    gradients = torch.autograd.grad(value * loss_scale, list(critic.parameters()))
    return value, torch.cat([g.flatten() for g in gradients]).double() / loss_scale


def error(actual, exact):
    return ((actual - exact).norm() / exact.norm()).nan_to_num(math.inf)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-12), (torch.float32, 1e-5), (torch.float16, 5e-3), (torch.bfloat16, 5e-2)],
    ids=str,
)
@pytest.mark.parametrize("loss_scale", [1.0, 4096.0])
def test_agrees_with_the_plain_formula(dtype, tolerance, loss_scale, device):
    critic = make_critic(1, 1, 1).to(device)
    ours, exact = run(ops.gradient_penalty, critic, dtype, loss_scale), run(plain_penalty, critic, torch.float64)
    assert ours[0].dtype == torch.promote_types(dtype, torch.float32)
    assert max(map(error, ours, exact)) < tolerance


def test_gradcheck_in_the_critics_weights():
    real, fake = torch.randn(2, 8, 3, dtype=torch.float64)
    weight = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)

    def penalty(weight):
        return ops.gradient_penalty(lambda x: (x @ weight).tanh(), real, fake, mix=MIX)

    assert torch.autograd.gradcheck(penalty, weight)
    assert torch.autograd.gradgradcheck(penalty, weight)


def test_a_small_gradient_is_not_flushed(device):
    critic = make_critic(1e-2, 1e-2, 1e-2).to(device)
    _, exact = run(plain_penalty, critic, torch.float64)
    assert error(run(plain_penalty, critic, torch.float16, 2.0**20)[1], exact) > 0.2
    assert error(run(ops.gradient_penalty, critic, torch.float16, 2.0**20)[1], exact) < 0.02


@pytest.mark.parametrize("gains", [(10, 10, 10), (1, 300, 300), (1e-3, 3000, 3000), (1e-5, 1, 300)], ids=str)
def test_a_large_gradient_does_not_overflow(gains, device):
    critic = make_critic(*gains).to(device)
    exact, _ = run(plain_penalty, critic, torch.float64)
    assert error(run(ops.gradient_penalty, critic, torch.float16)[0], exact) < 0.02


def test_a_gradient_that_overflows_fp16_unscaled():
    critic = make_critic(1e-3, 3000, 3000)
    assert not run(plain_penalty, critic, torch.float16)[0].isfinite()
    assert run(ops.gradient_penalty, critic, torch.float16)[0].isfinite()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_zero_gradient_with_large_ones_inside_the_critic(dtype):
    critic = make_critic(0, 100, 100)
    assert not all_finite(run(plain_penalty, critic, dtype))
    value, gradient = run(ops.gradient_penalty, critic, dtype)
    assert value == 1
    assert not gradient.any()


def test_an_outer_scale_that_is_too_large_shows():
    assert not all_finite(run(ops.gradient_penalty, make_critic(1, 1), torch.float16, 2.0**30))


def test_a_nan_goes_out():
    critic = make_critic(1, 1)
    critic[0].weight.data[0, 0] = math.nan
    assert run(ops.gradient_penalty, critic, torch.float16)[0].isnan()


def test_half_precision_critic_and_no_gradient_in_the_batches():
    real, fake = (torch.randn(8, 16).half().requires_grad_() for _ in range(2))
    critic = make_critic(1, 1).half()
    penalty = ops.gradient_penalty(critic, real, fake)
    assert all(p.grad is None for p in critic.parameters())
    penalty.backward()
    assert (penalty.dtype, real.grad, fake.grad) == (torch.float32, None, None)


def test_nothing_is_read_from_the_device():
    # A meta tensor has no values, so any read raises.
    batch = torch.ones(8, 16, dtype=torch.float16, device="meta")
    assert ops.gradient_penalty(make_critic(1, 1).half().to("meta"), batch, batch).shape == ()


def test_works_without_grad_and_with_its_own_generator():
    critic, (real, fake) = make_critic(1, 1), torch.randn(2, 8, 16)
    state = torch.get_rng_state()
    expected = ops.gradient_penalty(critic, real, fake, generator=torch.Generator().manual_seed(3))
    with torch.no_grad():
        assert ops.gradient_penalty(critic, real, fake, generator=torch.Generator().manual_seed(3)) == expected
    assert torch.equal(torch.get_rng_state(), state)


def test_runs_eagerly_inside_a_compiled_function():
    critic = make_critic(1, 1)
    compiled = torch.compile(ops.gradient_penalty, backend="aot_eager")
    torch.testing.assert_close(run(compiled, critic, torch.float32), run(ops.gradient_penalty, critic, torch.float32))


def test_bad_arguments():
    batch = torch.ones(8, 16)
    with pytest.raises(ValueError, match="one shape"):
        ops.gradient_penalty(torch.sum, batch, batch[:4])
    with pytest.raises(ValueError, match="Pass 1 or 8"):
        ops.gradient_penalty(torch.sum, batch, batch, mix=torch.ones(3))
    with pytest.raises(ValueError, match="detach"):
        ops.gradient_penalty(torch.detach, batch, batch)
    with pytest.raises(TypeError, match="floating-point"):
        ops.gradient_penalty(torch.sum, batch.byte(), batch.byte())
