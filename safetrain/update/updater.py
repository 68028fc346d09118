"""Applies checked gradients: unscale, clip, optimizers, schedulers, EMA."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .. import torch_private
from ..errors import ConfigurationError, require_positive
from ..guard.learner import Learner
from ..health.reading import Reading
from ..optim import GuardedAdam
from ..state.modules import module_paths, named_state
from ..state.tensors import by_kind
from .ema import Ema

_CLIP_EPS = 1e-6  # As in torch's clip_grad_norm_, so that fp32 runs match it bit for bit.


class Updater:
    def __init__(self, learner: Learner, schedulers: list[Any], max_grad_norm: float | None, ema: Ema | None) -> None:
        require_positive(max_grad_norm=max_grad_norm)
        for scheduler in schedulers:
            if isinstance(scheduler, ReduceLROnPlateau) or not hasattr(scheduler, "step"):
                raise ConfigurationError(
                    f"A {type(scheduler).__name__} cannot advance once per update. Step a plateau or per-epoch "
                    "scheduler yourself, or pass it to a Trainer as epoch_scheduler."
                )
        self._learner, self.schedulers, self._max_grad_norm, self.ema = learner, schedulers, max_grad_norm, ema

    def track_weights(self) -> None:
        learner = self._learner
        if self.ema is not None:
            # Averaged weights need BatchNorm statistics that are averaged too.
            own = named_state(module_paths(learner.models[:1]))
            statistics = [(name, each) for _, name, each in own if name.endswith(("running_mean", "running_var"))]
            named = [*zip(learner.names, learner.weights, strict=True), *statistics]
            self.ema.track({name: w for name, w in named if not torch.nn.parameter.is_lazy(w)}, learner.masters.of)

    @torch.no_grad()
    def multiply_gradients(self, factor: float | Tensor) -> None:
        learner = self._learner
        gradients = learner.gradients()
        dense = [gradient for gradient in gradients if gradient is not None and gradient.layout == torch.strided]
        for group in by_kind(dense):
            members = [dense[index] for index in group]
            torch_private.foreach_mul_(members, factor.to(members[0].device) if isinstance(factor, Tensor) else factor)
        for weight, gradient in zip(learner.weights, gradients, strict=True):
            if gradient is not None and gradient.layout != torch.strided:
                learner.masters.of.get(weight, weight).grad = gradient * factor

    def apply(self, reading: Reading, *, scale: float) -> None:
        """`scale` is the factor that the gradients still carry."""
        learner, limit = self._learner, self._max_grad_norm
        factor: float | Tensor = 1 / scale
        if limit is not None and reading.grad_norm + _CLIP_EPS > 0.999 * limit:
            norm = torch.linalg.vector_norm(torch.stack(list(reading.scaled_norms_on_device))) / reading.scale
            factor = torch.clamp(limit / (norm + _CLIP_EPS), max=1.0) / scale
        # A fused kernel divides as it goes, which saves a pass over the gradients.
        in_kernel = scale != 1 and all(map(_is_fused_adam, learner.optimizers))
        if not in_kernel and (isinstance(factor, Tensor) or factor != 1):
            self.multiply_gradients(factor)
        with learner.masters.standing_in(learner.optimizers):
            for optimizer in learner.optimizers:
                if in_kernel:
                    _step_dividing(optimizer, torch.ones((), dtype=torch.float32, device=learner.device).div_(factor))
                elif isinstance(optimizer, GuardedAdam):
                    optimizer._step_checked()
                else:
                    optimizer.step()
        learner.masters.write_back()
        torch.clear_autocast_cache()  # An autocast block of the user's around the loop would keep the old weights.
        for scheduler in self.schedulers:
            scheduler.step()
        if self.ema is not None:
            self.ema.update()


def _is_fused_adam(optimizer: torch.optim.Optimizer) -> bool:
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return is_adam and all(group["fused"] for group in optimizer.param_groups)


def _step_dividing(optimizer: Any, divisor: Tensor) -> None:
    optimizer.grad_scale = divisor  # As a GradScaler hands it over.
    try:
        optimizer.step()
    finally:
        del optimizer.grad_scale
