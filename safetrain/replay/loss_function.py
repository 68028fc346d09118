"""Makes a step of a loss function, its micro-batches and their weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ConfigurationError
from ..state.losses import outputs_of, split_loss
from .passes import Pass
from .step import Step

LossFunction = Callable[[Any, Any], Any]
Weights = Sequence[float | Tensor] | Tensor


def add_batches(step: Step, loss_fn: LossFunction, batches: Sequence[Any], weights: Weights | None = None) -> None:
    """Make `step` the mean of `loss_fn(model, batch)` over the batches and ranks, weighted by `weights`."""
    mean = _WeightedMean(step, loss_fn, len(batches), weights)
    for index, batch in enumerate(batches):
        step.add(batch, functools.partial(mean.run, index))
    step.leave_out_empty = mean.leave_out_empty
    step.reweigh = mean.reweigh
    step.shares = mean.shares


class _WeightedMean:
    """Runs each micro-batch, and gives its loss its share of the mean."""

    def __init__(self, step: Step, loss_fn: LossFunction, count: int, weights: Weights | None) -> None:
        self._strategy = step.trained.strategy
        self._loss_fn = loss_fn
        self._count = count
        self._differentiate = functools.partial(step.trained.backward.run, getattr(loss_fn, "__code__", type(loss_fn)))
        self._shares = _shares(weights, count, step)
        self._metric_gain = 1.0
        # A micro-batch with no targets has the weight 0, the loss 0/0, and 0 times Inf as its gradient.
        self._empty: set[int] = set()
        if weights is not None and not isinstance(weights, Tensor):
            self._empty = {at for at, weight in enumerate(weights) if not isinstance(weight, Tensor) and weight == 0}

    def run(self, index: int, pass_: Pass, batch: Any) -> None:
        strategy = self._strategy
        metrics = None
        outputs = None

        def compute(model: nn.Module) -> Tensor:
            nonlocal metrics, outputs
            result = self._loss_fn(model, batch)
            loss, metrics = split_loss(result)
            outputs = outputs_of(result)
            return loss

        with pass_.forward():
            loss = strategy.loss_of(compute)
        if self._count > 1 or self._shares is not None:
            loss = self._share_of(loss if loss.element_size() >= 4 else loss.float(), index)
            metrics = {name: self._share_of(value, index) for name, value in (metrics or {}).items()}
        if metrics and self._metric_gain != 1:
            metrics = {name: value * self._metric_gain for name, value in metrics.items()}
        if index in self._empty:
            loss = strategy.weightless(loss)
        pass_.backward(loss, self._differentiate, metrics)
        pass_.outputs.append(outputs)

    def shares(self) -> list[float] | None:
        """None for a plain mean. It reads the device, so it is asked only once the step has failed."""
        return None if self._shares is None else self._shares.tolist()

    def leave_out_empty(self) -> bool:
        shares = self.shares() or []
        before = self._empty
        self._empty = self._empty | {at for at, share in enumerate(shares) if share == 0}
        return self._empty != before

    def reweigh(self, kept: Sequence[Sequence[int]]) -> float | None:
        """The loss is a mean over all ranks, and the metrics over this one."""
        ranks = self._strategy.ranks
        shares = self.shares() or [1 / self._count] * self._count
        own = sum(shares[position] for position in kept[ranks.rank])
        total = sum(ranks.gather(own))
        if not total > 0:
            return None
        self._metric_gain = sum(shares) / own if own else 1.0
        return ranks.size / total

    def _share_of(self, value: Any, index: int) -> Any:
        if self._shares is None:
            return value / self._count
        share = self._shares[index]
        return torch.where(share == 0, 0.0, value * share)


def _shares(weights: Weights | None, count: int, step: Step) -> Tensor | None:
    """Each micro-batch's part in the weighted mean over all ranks, or None for a plain mean."""
    if not count:
        raise ConfigurationError("There is no batch. Call step(loss_fn, batch), with None if the loss needs none.")
    if weights is None:
        return None
    if len(weights) != count:
        raise ConfigurationError(f"There are {len(weights)} weights for {count} micro-batches. Give one for each.")
    numbers = [weight for weight in weights if not isinstance(weight, Tensor)]
    if not all(0 <= number < math.inf for number in numbers):
        raise ConfigurationError(f"The weights are {numbers}. Use finite numbers that are not negative.")
    if step.ranks.size == 1 and len(numbers) == count and min(numbers) == max(numbers) > 0:
        return None
    shares = torch.stack([_on_device(weight, step.model_index.device) for weight in weights])
    # DDP divides by the number of ranks, hence the mean.
    return shares / step.ranks.gather_on_device(shares.sum()[None]).mean()


def _on_device(weight: float | Tensor, device: torch.device) -> Tensor:
    if isinstance(weight, Tensor):
        return weight.detach().reshape(()).to(device, torch.float32, non_blocking=device.type != "cpu")
    return torch.full((), float(weight), device=device)
