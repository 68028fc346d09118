"""Applies checked gradients: unscale, clip, optimizers, schedulers, EMA."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .. import torch_private
from ..errors import ConfigurationError, require_positive
from ..optimizer_families import Adapter
from ..replay.stats import StepStats
from ..state.model_index import ModelIndex
from ..state.modules import module_paths, named_state
from ..state.shards import local
from ..state.tensors import by_kind
from .ema import Ema
from .masters import MasterWeights

_CLIP_EPS = 1e-6  # As in torch's clip_grad_norm_, so that fp32 runs match it bit for bit.
_NEARLY = 0.999  # The norm on the host may differ from the device's in its last bits.


class Updater:
    """Applies an update: it steps the optimizers, and then the master weights, schedulers and the EMA follow.

    An update is `clip`, `move_weights` and `follow`. Only the last two cannot be undone.
    """

    def __init__(
        self,
        model_index: ModelIndex,
        adapters: Sequence[Adapter],
        schedulers: Sequence[Any] = (),
        max_grad_norm: float | None = None,
        ema: Ema | None = None,
    ) -> None:
        require_positive(max_grad_norm=max_grad_norm)
        for scheduler in schedulers:
            if isinstance(scheduler, ReduceLROnPlateau) or not hasattr(scheduler, "step"):
                raise ConfigurationError(
                    f"A {type(scheduler).__name__} cannot advance once per update. Step a plateau or per-epoch "
                    "scheduler yourself, or pass it to a Trainer as epoch_scheduler."
                )
        self.model_index = model_index
        self.adapters = adapters
        self.schedulers = list(schedulers)
        self.ema = ema
        self.optimizers = [adapter.optimizer for adapter in adapters]
        self.masters = MasterWeights(adapters)
        self.max_grad_norm = max_grad_norm
        self._divisor: tuple[Any, Tensor | None] = None, None

    def learning_rates(self) -> list[Tensor | float]:
        return [
            rate for each in self.optimizers for group in each.param_groups if (rate := group.get("lr")) is not None
        ]

    def track_weights(self) -> None:
        """Follow changes to the model index and the masters."""
        model_index = self.model_index
        self.masters.restore_state_dtypes()
        if self.ema is not None:
            # Averaged weights need BatchNorm statistics that are averaged too.
            own = named_state(module_paths(model_index.models[:1]))
            statistics = [(name, each) for _, name, each in own if name.endswith(("running_mean", "running_var"))]
            named = [*zip(model_index.names, model_index.weights, strict=True), *statistics]
            self.ema.track({name: w for name, w in named if not torch.nn.parameter.is_lazy(w)}, self.masters)

    def gradients(self) -> list[Tensor | None]:
        """Each weight's gradient. After `clip`, that of a weight with a master still lacks `masters.factor`."""
        return [self.masters.gradient_holder(weight).grad for weight in self.model_index.weights]

    def multiply_gradients(self, factor: float | Tensor) -> None:
        """Those of fp16 weights with masters become fp32 first, since they would underflow without the loss scale."""
        self.masters.widen_fp16_gradients()
        if _is_needed(factor):
            _multiply_gradients(list(map(self.masters.gradient_holder, self.model_index.weights)), factor)

    def clip(self, stats: StepStats, *, scale: float, limit: float | None = None) -> Tensor | None:
        """Clip the gradients and rid them of their `scale`, or return what the kernels must divide them by.

        Their norm is held to the smaller of `limit` and `max_grad_norm`.
        """
        factor: float | Tensor = 1 / scale
        if self.max_grad_norm is not None:
            limit = self.max_grad_norm if limit is None else min(limit, self.max_grad_norm)
        if limit is not None and stats.grad_norm + _CLIP_EPS > _NEARLY * limit:
            norm = stats.scaled_norm_on_device() / stats.scale
            factor = torch.clamp(limit / (norm + _CLIP_EPS), max=1.0) / scale
        if scale != 1 and all(adapter.unscales_in_kernel for adapter in self.adapters):
            return self._inverse_of(factor)
        if not _is_needed(factor):
            return None
        if not self.masters.of:
            _multiply_gradients(self.model_index.weights, factor)
        elif self.masters.hooks_see_gradients:
            self.multiply_gradients(factor)
        else:
            _multiply_gradients(
                [weight for weight in self.model_index.weights if weight not in self.masters.of], factor
            )
            self.masters.factor = factor
        return None

    def _inverse_of(self, factor: float | Tensor) -> Tensor | None:
        # The scale seldom changes, and the device is idle until the update, so a number's inverse is kept.
        key = None if isinstance(factor, Tensor) else (factor, self.model_index.device)
        if key is None or key != self._divisor[0]:
            self._divisor = key, torch.ones((), dtype=torch.float32, device=self.model_index.device).div_(factor)
        return self._divisor[1]

    def move_weights(self, divisor: Tensor | None = None, step: Callable[[], Any] | None = None) -> None:
        """Step the optimizers, or call `step` to do so. If this raises, the state is torn."""
        if self.masters.of:
            with self.masters.updating():
                self._step(divisor, step)
        else:
            self._step(divisor, step)
        torch.clear_autocast_cache()  # An autocast block of the user's around the loop would keep the old weights.

    def _step(self, divisor: Tensor | None, step: Callable[[], Any] | None) -> None:
        if step is not None:
            step()
            return
        for adapter in self.adapters:
            adapter.step(divisor)

    def follow(self) -> None:
        """Advance the schedulers and the EMA. If one of them raises, the others still advance."""
        if self.ema is None and len(self.schedulers) <= 1:
            for scheduler in self.schedulers:
                scheduler.step()
            return
        with contextlib.ExitStack() as remaining:
            if self.ema is not None:
                remaining.callback(self.ema.update)
            for scheduler in reversed(self.schedulers):
                remaining.callback(scheduler.step)


def _is_needed(factor: float | Tensor) -> bool:
    return isinstance(factor, Tensor) or factor != 1


@torch.no_grad()
def _multiply_gradients(holders: Sequence[Tensor], factor: float | Tensor) -> None:
    dense = []
    for holder in holders:
        gradient = holder.grad
        if gradient is not None and gradient.layout == torch.strided:
            dense.append(local(gradient))
        elif gradient is not None:
            holder.grad = gradient * factor
    for group in by_kind(dense):
        members = [dense[index] for index in group]
        torch_private.foreach_mul_(members, factor.to(members[0].device) if isinstance(factor, Tensor) else factor)
