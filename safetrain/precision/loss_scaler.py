"""How the loss scale follows the gradients."""

from __future__ import annotations

import copy
import math

from .loss_scale import FP16_MAX, LossScale, ScaleHistory

_SMALLEST_FP16 = 2.0**-24  # A peak of 0 may be anything below it.
_STEEPEST_FALL = 256  # One wild batch may have needed a scale at which ordinary ones would underflow.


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
        history = self.scale._history
        if scale.fixed:
            return
        if not history.found or used > scale.value:
            scale.maximum = max(scale.maximum, used)
            self._move_to(used)
        elif used < scale.value:
            history.calm_updates = 0
            history.overflows = history.overflows + 1
            if history.overflows >= scale.hysteresis:
                self._move_to(max(used, scale.value / _STEEPEST_FALL))
        else:
            history.calm_updates += 1
            if history.calm_updates >= scale.growth_interval:
                self._move_to(max(scale.value, scale._within_limits(2 * scale.value)))

    def _move_to(self, value: float) -> None:
        self.scale.value = value
        self.scale._history = ScaleHistory(found=True)
