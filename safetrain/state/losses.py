"""What a loss function may return."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..errors import ConfigurationError
from . import nests


def split_loss(result: Any) -> tuple[Tensor, dict[str, Tensor | float]]:
    """The scalar loss, and the other scalars to log."""
    others: dict[str, Tensor | float] = {}
    if isinstance(result, Tensor):
        loss: Any = result
    elif isinstance(result, Mapping):
        loss = result.get("loss")
        others = scalars_in(result)
        others.pop("loss", None)
        if "outputs" in others and getattr(result["outputs"], "shape", None):  # The predictions for a batch of one.
            del others["outputs"]
    else:
        loss = getattr(result, "loss", None)
    if not isinstance(loss, Tensor) or not loss.is_floating_point():
        raise ConfigurationError(
            f"The loss function returned a {type(result).__name__} with no floating-point loss tensor. Return a "
            "scalar tensor, a mapping with 'loss', or an object with .loss (a transformers model needs labels)."
        )
    if not loss.dim():
        return loss, others
    if loss.numel() != 1:
        raise ConfigurationError(f"The loss has shape {tuple(loss.shape)}. Reduce it to a scalar, as .mean() does.")
    return loss.reshape(()), others


def outputs_of(result: Any) -> Any:
    """What the loss function returned under "outputs", detached, or None."""
    if isinstance(result, Tensor) or not isinstance(result, Mapping):
        return None
    return nests.map_tensors(Tensor.detach, result.get("outputs"))


def scalars_in(entries: Mapping[Any, Any]) -> dict[str, Tensor | float]:
    scalars: dict[str, Tensor | float] = {}
    for name, value in entries.items():
        if isinstance(value, Tensor) and value.numel() == 1:
            scalars[str(name)] = value.detach().reshape(()).float()
        elif isinstance(value, numbers.Real):
            scalars[str(name)] = float(value)
    return scalars
