"""What a step returns."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from ..replay.stats import StepStats


class StepResult:
    """What became of one `Guard.step`."""

    __slots__ = ("_applied", "_stats")

    def __init__(self, applied: bool, stats: StepStats) -> None:
        self._applied = applied
        self._stats = stats

    @property
    def applied(self) -> bool:
        """Whether the update was made. If not, nothing changed."""
        return self._applied

    @property
    def loss(self) -> float:
        """The unscaled loss, averaged over micro-batches and ranks. It may be NaN or Inf on a skipped step."""
        return self._stats.loss

    @property
    def grad_norm(self) -> float:
        """The 2-norm of the unscaled gradients, before clipping."""
        return self._stats.grad_norm

    @property
    def scale(self) -> float:
        """The loss scale of this step: 1 unless fp16 is involved."""
        return self._stats.scale

    @property
    def metrics(self) -> Mapping[str, float]:
        """The other scalars that the loss function returned on this rank, averaged over micro-batches."""
        return MappingProxyType(self._stats.metrics)

    @property
    def outputs(self) -> tuple[Any, ...]:
        """What the loss function returned under "outputs" for each micro-batch, detached.

        It is empty if the step was skipped, or one of its micro-batches was dropped.
        """
        outputs = self._stats.outputs
        return tuple(outputs) if self._applied and any(each is not None for each in outputs) else ()

    def __repr__(self) -> str:
        numbers = f"loss={self.loss:.6g}, grad_norm={self.grad_norm:.6g}, scale={self.scale:g}"
        return f"StepResult(applied={self.applied}, {numbers})"
