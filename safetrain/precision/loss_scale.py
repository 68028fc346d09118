"""The loss scale: its settings, its state, and the arithmetic of choosing it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..errors import ConfigurationError, require_positive

FP16_MAX = 65504.0
FIRST_TRIAL = 2.0**16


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
    _found: bool = field(init=False, repr=False)
    _calm_updates: int = field(init=False, default=0, repr=False)
    _overflows: int = field(init=False, default=0, repr=False)

    def __post_init__(self) -> None:
        settings = ("initial", "headroom", "growth_interval", "hysteresis", "minimum", "maximum")
        require_positive(**{name: getattr(self, name) for name in settings})
        if self.fixed and self.initial is None:
            raise ConfigurationError("A fixed loss scale needs a value. Use LossScale(initial=1024, fixed=True).")
        if not self.minimum <= self.maximum < math.inf or self.initial == math.inf:
            raise ConfigurationError("Make the loss scale and its limits finite, with minimum at most maximum.")
        self._found = self.initial is not None
        self.value = self._within_limits(FIRST_TRIAL) if self.initial is None else float(self.initial)

    @property
    def _floor(self) -> float:
        """The lowest scale that may be tried."""
        return self.value if self.fixed else min(self.minimum, self.value)

    def _within_limits(self, scale: float) -> float:
        return float(min(max(scale, self.minimum), self.maximum))

    def _fitted(self, scale: float, peak: float) -> float:
        """The scale that leaves the headroom, given that the largest fp16 gradient at `scale` was `peak`."""
        smallest = 2.0**-24  # A peak of 0 may be anything below fp16's smallest number.
        return self._within_limits(2.0 ** math.floor(math.log2(scale * FP16_MAX / self.headroom / max(peak, smallest))))

    def _record(self, used: float) -> None:
        """Adapt to an update that was applied at the scale `used`."""
        if self.fixed:
            return
        if not self._found or used > self.value:
            self._found, self.maximum = True, max(self.maximum, used)
            self._move_to(used)
        elif used < self.value:
            self._calm_updates = 0
            self._overflows += 1
            if self._overflows >= self.hysteresis:
                # One wild batch may have needed a scale at which ordinary ones would underflow.
                self._move_to(max(used, self.value / 256))
        else:
            self._calm_updates += 1
            if self._calm_updates >= self.growth_interval:
                self._move_to(max(self.value, self._within_limits(2 * self.value)))

    def _move_to(self, scale: float) -> None:
        self.value, self._calm_updates, self._overflows = scale, 0, 0

    def state_dict(self) -> dict[str, Any]:
        """The scale and its counters."""
        return {
            "scale": self.value,
            "found": self._found,
            "calm_updates": self._calm_updates,
            "overflows": self._overflows,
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
        self._found = usable and bool(state.get("found", True))
        self._calm_updates = int(state.get("calm_updates", state.get("_growth_tracker", 0)))
        self._overflows = int(state.get("overflows", 0))
