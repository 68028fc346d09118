"""The loss scale as users set and store it. `LossScaler` moves it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..errors import ConfigurationError, require_positive

FP16_MAX = 65504.0
FIRST_TRIAL = 2.0**16


@dataclass
class ScaleHistory:
    """What has happened since the scale last changed."""

    found: bool
    """Whether the first batch has been measured, or needs not be."""
    calm_updates: int = 0
    overflows: int = 0


@dataclass
class LossScale:
    """How the loss is scaled in fp16. Each Guard takes its own copy, as `guard.loss_scale`.

    The scale is found on the first batch. A batch that overflows is redone at a lower scale, never lost.

    Args:
        initial: Start here, and do not search.
        fixed: Never change the scale. It needs `initial`.
        headroom: The search leaves the largest fp16 gradient this factor below overflow.
        growth_interval: The scale doubles after this many updates without an overflow.
        hysteresis: The scale falls for good at this many overflows since it last changed, so that one odd batch
            does not lower it.
        minimum: The floor. Gradients that overflow even here are an incident.
        maximum: The ceiling. Only a `gradient_underflow` incident lifts it.

    >>> LossScale(initial=1024, fixed=True).value
    1024.0
    """

    _: KW_ONLY
    initial: float | None = None
    fixed: bool = False
    headroom: float = 16.0
    growth_interval: int = 1000
    hysteresis: int = 2
    minimum: float = 2.0**-8
    maximum: float = 2.0**24

    value: float = field(init=False)
    """The scale of the next step."""
    _history: ScaleHistory = field(init=False, repr=False)

    def __post_init__(self) -> None:
        settings = ("initial", "headroom", "growth_interval", "hysteresis", "minimum", "maximum")
        require_positive(**{name: getattr(self, name) for name in settings})
        if self.fixed and self.initial is None:
            raise ConfigurationError("A fixed loss scale needs a value. Use LossScale(initial=1024, fixed=True).")
        if not self.minimum <= self.maximum < math.inf or self.initial == math.inf:
            raise ConfigurationError("Make the loss scale and its limits finite, with minimum at most maximum.")
        self._history = ScaleHistory(found=self.initial is not None)
        self.value = self._within_limits(FIRST_TRIAL) if self.initial is None else float(self.initial)

    def _within_limits(self, scale: float) -> float:
        return float(min(max(scale, self.minimum), self.maximum))

    def state_dict(self) -> dict[str, Any]:
        """The scale and its counters."""
        return {
            "scale": self.value,
            "found": self._history.found,
            "calm_updates": self._history.calm_updates,
            "overflows": self._history.overflows,
            "maximum": self.maximum,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load our own state or a `torch.amp.GradScaler`'s. A fixed scale keeps its value."""
        if not state or self.fixed:  # A disabled GradScaler saves nothing.
            return
        if "scale" not in state:
            raise ConfigurationError("This state has no 'scale'. Pass the state dict of a LossScale or a GradScaler.")
        scale = float(state["scale"])
        # A GradScaler has no floor, and a lasting fault sinks it to 0: search afresh then.
        usable = self.minimum <= scale < math.inf
        self.value = scale if usable else self._within_limits(FIRST_TRIAL)
        self.maximum = max(self.maximum, state.get("maximum", 0.0))
        self._history.found = usable and bool(state.get("found", True))
        self._history.calm_updates = int(state.get("calm_updates", state.get("_growth_tracker", 0)))
        self._history.overflows = int(state.get("overflows", 0))
