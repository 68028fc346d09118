"""The loss scale as users set and store it, and how it follows the gradients."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..errors import ConfigurationError, require_positive

FP16_MAX = 65504.0
FIRST_TRIAL = 2.0**16
_SMALLEST_FP16 = 2.0**-24  # A peak of 0 may be anything below it.
_STEEPEST_FALL = 256  # One wild batch may have needed a scale at which ordinary ones would underflow.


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


class LossScaler:
    """Adjusts one run's copy of a `LossScale`. Nothing else changes its value."""

    def __init__(self, settings: LossScale | None = None) -> None:
        self.scale = copy.deepcopy(settings) or LossScale()

    @property
    def found(self) -> bool:
        """False until a batch has been measured."""
        return self.scale._history.found

    @property
    def floor(self) -> float:
        """The lowest scale that may be tried."""
        return self.scale.value if self.scale.fixed else min(self.scale.minimum, self.scale.value)

    def fitted(self, used: float, peak: float) -> float:
        """The scale that leaves the headroom, given that the largest fp16 gradient at the scale `used` was `peak`."""
        exact = used * FP16_MAX / self.scale.headroom / max(peak, _SMALLEST_FP16)
        return self.scale._within_limits(2.0 ** math.floor(math.log2(exact)))

    def record(self, used: float) -> None:
        """Adapt to an update that was applied at the scale `used`."""
        scale = self.scale
        history = scale._history
        if scale.fixed:
            return
        if not history.found or used > scale.value:
            scale.maximum = max(scale.maximum, used)
            self._move_to(used)
        elif used < scale.value:
            history.calm_updates = 0
            history.overflows += 1
            if history.overflows >= scale.hysteresis:
                self._move_to(max(used, scale.value / _STEEPEST_FALL))
        else:
            history.calm_updates += 1
            if history.calm_updates >= scale.growth_interval:
                self._move_to(max(scale.value, scale._within_limits(2 * scale.value)))

    def _move_to(self, value: float) -> None:
        self.scale.value = value
        self.scale._history = ScaleHistory(found=True)
