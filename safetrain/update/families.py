"""One adapter for each family of optimizers: all that safetrain knows about what is inside them."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..errors import ConfigurationError
from ..optim import GuardedAdam
from ..optim.adam import probe_state, step_checked


class Adapter:
    """Any optimizer that follows `torch.optim`'s interface. Subclasses know more about theirs."""

    keeps_own_masters = False
    """Whether small updates to half-precision weights add up without our help."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    @property
    def weights(self) -> list[Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    @property
    def unscales_in_kernel(self) -> bool:
        """Whether `step` takes a divisor, which saves a pass over the gradients."""
        return False

    def step(self, divisor: Tensor | None = None) -> None:
        self.optimizer.step()

    def state_flag(self) -> Tensor | None:
        """A scalar on the device that is not 0 if the state is damaged, if that is cheap to know."""
        return None


class TorchAdam(Adapter):
    """torch's own Adam and AdamW."""

    @property
    def unscales_in_kernel(self) -> bool:
        return all(group["fused"] for group in self.optimizer.param_groups)

    def step(self, divisor: Tensor | None = None) -> None:
        if divisor is None:
            return super().step()
        self.optimizer.grad_scale = divisor  # As a GradScaler hands it over.
        try:
            return super().step()
        finally:
            del self.optimizer.grad_scale


class Guarded(Adapter):
    """GuardedAdam, which can leave out the checks that the step has made already."""

    keeps_own_masters = True

    def step(self, divisor: Tensor | None = None) -> None:
        step_checked(self.optimizer)

    def state_flag(self) -> Tensor | None:
        return probe_state(self.optimizer)


def adapt(optimizers: Sequence[Any]) -> list[Adapter]:
    """The adapter of each optimizer. Those whose step cannot be guarded are refused."""
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise ConfigurationError("Pass a torch.optim optimizer, or a list of them, after the model.")
    adapters = [_adapter_of(optimizer) for optimizer in optimizers]
    weights = [weight for adapter in adapters for weight in adapter.weights]
    if len(set(map(id, weights))) < len(weights):
        raise ConfigurationError("A parameter is listed twice, and would be updated twice. Give each one optimizer.")
    if not any(weight.requires_grad for weight in weights):
        raise ConfigurationError("No parameter of the optimizer requires a gradient. Unfreeze some of them.")
    return adapters


def _adapter_of(optimizer: Optimizer) -> Adapter:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise ConfigurationError(
            f"{type(optimizer).__name__} needs a closure and changes the weights between its calls, so its step "
            "cannot be checked beforehand. Use an optimizer such as AdamW or SGD."
        )
    if getattr(optimizer, "scaler", None) is not None:
        raise ConfigurationError(
            "This optimizer was prepared by accelerate with its own loss scaler. Use mixed_precision='no' there."
        )
    if isinstance(optimizer, GuardedAdam):
        return Guarded(optimizer)
    return (TorchAdam if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) else Adapter)(optimizer)
