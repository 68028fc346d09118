"""An optimizer that may call its closure several times, and move the weights in between, as LBFGS does."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .stepping import ScriptOptimizer


def calls_its_closure_once(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.") and type(optimizer) is not torch.optim.LBFGS


def snapshot_of(stepper: ScriptOptimizer) -> Callable[[], None]:
    """What puts the weights and the optimizer's state back as they are now."""
    state = stepper.optimizer.state
    weights = stepper.weights
    values = [weight.detach().clone() for weight in weights]
    # The tensors in LBFGS's long lists are replaced and never written to.
    entries = {
        key: {name: each.clone() if isinstance(each, Tensor) else copy.copy(each) for name, each in entry.items()}
        for key, entry in state.items()
        if isinstance(entry, dict)
    }
    others = {key: entry for key, entry in state.items() if key not in entries}

    @torch.no_grad()
    def put_back() -> None:
        for weight, value in zip(weights, values, strict=True):
            weight.copy_(value)
        state.clear()
        state.update(entries | others)

    return put_back
