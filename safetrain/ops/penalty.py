"""The gradient penalty of WGAN-GP, with a scale of its own for the inner backward pass."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from ._dtypes import autocasting, widen
from ._loss_reduction import reduce_loss
from ._reductions import binary_scale
from .penalty_scales import kept_or
from .vectors import norm

# The outer backward pass through the inner one runs at (outer scale / inner scale). So the inner scale is
# the least that lifts the critic's gradient well clear of fp16's subnormals, not the most that would fit.
_WANTED_RMS = 2.0**-10
_USUAL_SCALE = 8.0
_HIGHEST_SCALE = 2.0**12
_LOWEST_SCALE = 2.0**-10
_HEADROOM = 2.0


def gradient_penalty(
    critic: Callable[[Tensor], Tensor],
    real: Tensor,
    fake: Tensor,
    *,
    mix: Tensor | float | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """`mean((|gradient of critic| - 1) ** 2)` at points between `real` and `fake`, in fp32 or wider.

    Multiply it by your own weight and add it to the loss; nothing else needs scaling. In fp16, two trial
    backward passes choose the inner pass's scale on the device, and a Guard keeps it for the next steps. Where
    the critic's gradient is 0, the penalty is 1 and its derivative 0. No gradient reaches `real` or `fake`.

    Args:
        critic: Maps a batch to scores. It is called once. Several scores for a sample are summed.
        real: A batch, with samples along the first dimension.
        fake: A batch of the same shape.
        mix: The share of `real` in each point: one number, or one for each sample. Uniform in [0, 1) by default.
        generator: Draws `mix`, in place of the global random state.

    >>> gradient_penalty(lambda x: 3 * x[:, 0], torch.randn(8, 2), torch.randn(8, 2))
    tensor(4.)
    """
    # A compiled critic has no second derivative.
    run = torch.compiler.disable(_penalty) if torch.compiler.is_compiling() else _penalty
    penalty: Tensor = run(critic, _interpolate(real, fake, mix, generator))
    return penalty


def _interpolate(real: Tensor, fake: Tensor, mix: Tensor | float | None, generator: torch.Generator | None) -> Tensor:
    if real.shape != fake.shape or real.ndim == 0:
        raise ValueError(
            f"gradient_penalty got real of shape {tuple(real.shape)} and fake of shape {tuple(fake.shape)}. "
            "Pass two batches of one shape; the last batch of a loader is often smaller."
        )
    dtype = torch.promote_types(real.dtype, fake.dtype)
    if not dtype.is_floating_point:
        raise TypeError(f"gradient_penalty needs floating-point batches, got {dtype}. Convert them with .float().")
    if mix is None:
        mix = torch.rand(len(real), device=real.device, generator=generator)
    real = widen(real.detach())
    fake = widen(fake.detach())
    if isinstance(mix, Tensor):
        if mix.numel() not in (1, len(real)):
            raise ValueError(f"gradient_penalty got {mix.numel()} values of mix. Pass 1 or {len(real)}.")
        mix = mix.detach().to(real.dtype).reshape(mix.numel(), *[1] * (real.ndim - 1))
    return (mix * real + (1 - mix) * fake).to(dtype)


def _penalty(critic: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    training = torch.is_grad_enabled()
    with torch.enable_grad():
        scores = critic(points.requires_grad_())
    if not isinstance(scores, Tensor) or not scores.requires_grad:
        raise ValueError(
            "gradient_penalty needs a critic that returns one tensor, differentiable in its input. "
            "Remove any detach(), no_grad or inference_mode, or wrap the critic so that it returns only the scores."
        )
    in_fp16 = _runs_in_fp16(scores, points)
    # A backward op must run in the dtype of its forward op, which autocast would override.
    with torch.autocast(points.device.type, enabled=False) if autocasting(points) else nullcontext():
        scale = kept_or(lambda: _choose_scale(scores, points), points.device) if in_fp16 else scores.new_ones(())
        gradient = _gradient(scores, points, scale, create_graph=training)
        lengths = norm(gradient.unsqueeze(-1).flatten(1), dim=1)
        return reduce_loss((lengths - 1).square(), "mean")


def _runs_in_fp16(scores: Tensor, points: Tensor) -> bool:
    cast = autocasting(points) and torch.get_autocast_dtype(points.device.type) == torch.float16
    return cast or torch.float16 in (scores.dtype, points.dtype)


def _gradient(scores: Tensor, points: Tensor, scale: Tensor, *, create_graph: bool = False) -> Tensor:
    seed = scale.to(scores.dtype).expand_as(scores)
    (scaled,) = torch.autograd.grad(scores, points, seed, retain_graph=True, create_graph=create_graph)
    return widen(scaled) / scale


def _choose_scale(scores: Tensor, points: Tensor) -> Tensor:
    """Measure the gradient at the usual scale, then try the scale that it asks for.

    The second trial is needed because a small gradient at the input says nothing of those inside the critic,
    and no outer loss scale can cure an overflow in there.
    """
    usual = torch.full((), _USUAL_SCALE, device=points.device)
    gradient = _gradient(scores, points, usual * _HEADROOM).float()
    usual_fits = gradient.isfinite().all()
    rms = gradient.square().mean().sqrt().clamp(_WANTED_RMS / _HIGHEST_SCALE, _WANTED_RMS / _USUAL_SCALE)
    wanted = torch.where(usual_fits, binary_scale(_WANTED_RMS / rms), 1.0)
    wanted_fits = _gradient(scores, points, wanted * _HEADROOM).isfinite().all()
    return torch.where(wanted_fits, wanted, torch.where(usual_fits, usual, _LOWEST_SCALE))
