"""`optimizer.step(closure)`, where the gradients come into being inside the step."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .loop import ScriptLoop
from .stepping import ScriptOptimizer


class _SkipStep(BaseException):
    """Ends the step from inside. It is no Exception, so that the optimizer cannot catch it."""


def step_with_closure(
    loop: ScriptLoop, stepper: ScriptOptimizer, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Check after each call of the closure. LBFGS has moved the weights by its second, so they are put back."""
    closure = kwargs.get("closure") or args[0]
    optimizer = stepper.optimizer
    losses = []
    calls_it_once = type(optimizer).__module__.startswith("torch.optim.") and type(optimizer) is not torch.optim.LBFGS
    put_back = None if calls_it_once else _snapshot_of(stepper)

    def checked() -> Any:
        losses.append(closure())
        if not loop.may_step(stepper):
            raise _SkipStep
        return losses[-1]

    try:
        result = (
            stock(*args, **kwargs | {"closure": checked})
            if "closure" in kwargs
            else stock(checked, *args[1:], **kwargs)
        )
    except BaseException as error:
        if put_back is not None:
            put_back()
        if not isinstance(error, _SkipStep):
            raise
        loop.after_step(stepper, applied=False)
        return losses[0]
    loop.after_step(stepper, applied=True)
    return result


def _snapshot_of(stepper: ScriptOptimizer) -> Callable[[], None]:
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
