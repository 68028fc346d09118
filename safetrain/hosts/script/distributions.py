"""Lets a step go on to its backward when torch.distributions refuses a bad value.

The hooks are plain functions, since torch.compile cannot trace a bound method that it reaches through `super()`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributions import Distribution, constraints

from ...wrapping import wrap

Validator = Callable[[ValueError, Tensor, Any], Tensor]
"""From an error, a value and its constraint: the value if it is valid, or else a stand-in. It may raise the error."""

_VALIDATE_SAMPLE = "_validate_sample"
_validators: list[Validator] = []


def install(validator: Validator, undo: contextlib.ExitStack) -> None:
    _validators[:] = [validator]
    undo.callback(wrap(Distribution, "__init__", _new_distribution))
    if hasattr(Distribution, _VALIDATE_SAMPLE):
        undo.callback(wrap(Distribution, _VALIDATE_SAMPLE, _validate_sample))


def _new_distribution(stock: Callable[..., None], distribution: Any, *args: Any, **kwargs: Any) -> None:
    try:
        stock(distribution, *args, **kwargs)
    except ValueError as error:
        parameters = vars(distribution)
        for name, constraint in distribution.arg_constraints.items():
            if name in parameters and not constraints.is_dependent(constraint):
                parameters[name] = _validators[0](error, parameters[name], constraint)
        stock(distribution, *args, **kwargs)


def _validate_sample(stock: Callable[..., None], distribution: Any, value: Any) -> None:
    try:
        stock(distribution, value)
    except ValueError as error:
        # A NaN only spoils the loss, unless it is used as an index.
        if not isinstance(value, Tensor) or not value.isnan().any() or distribution.support.is_discrete:
            raise
        _validators[0](error, value, constraints.real)
