"""Finds the failures that stay finite. An audit warns or mends; it never skips a batch."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

from ..diagnosis.blame import DeadEndTracer, Finding
from ..diagnosis.causes import listed
from ..diagnosis.incident import Incident
from ..diagnosis.sites import Site
from ..diagnosis.watch import RangeWatch
from ..guard.learner import Learner
from ..guard.ledger import ONLY_REPORTED, Ledger
from ..health.reading import Reading
from ..health.scaling import settle
from ..health.silence import Silence, layer_norms, silent_layers
from ..precision.autocasting import NAMES
from ..precision.promotion import EVERYTHING, Arithmetic, Promotion
from .replays import Replays, describe_promotion

# Step 1 is left out so that a compiled model compiles early. By step 2 zero-initialised layers have woken.
_FIRST_AUDITS = (0, 2, 3)
_FOLLOW_UP_AFTER = 8
_SMALLEST_NORMAL = 2.0**-14
_LOST_BELOW = 0.25
_HIGHEST_SCALE = 2.0**56  # Scaled gradients must still be small enough to square in fp32.


@dataclass
class Remedy:
    """How the step is to be redone, and from now on."""

    arithmetic: Arithmetic
    scale: float


class Audit:
    def __init__(self, learner: Learner, ledger: Ledger, every: int | None) -> None:
        self._learner, self._ledger, self._every = learner, ledger, every
        self.silence = Silence()
        self._follow_up: int | None = None
        self._fading: list[str] = []

    @property
    def enabled(self) -> bool:
        return self._every is not None

    def is_due(self, updates: int) -> bool:
        if self._every is None:
            return False
        return updates in _FIRST_AUDITS or updates % self._every == 0 or updates == self._follow_up

    def watch(self, due: bool, arithmetic: Arithmetic) -> RangeWatch | None:
        """What to observe in this step's own pass, so that a healthy audit needs no other."""
        any_silent = self.enabled and bool(self.silence.since)
        suspects = self.silence.suspects() if any_silent else []
        ranges = arithmetic.uses_fp16 and (due or bool(suspects) or (any_silent and self.silence.wants_a_probe()))
        if not ranges and not suspects:
            return None
        layers = [(path, self._learner.paths[path]) for path in suspects if path in self._learner.paths]
        return RangeWatch(gradients=ranges, outputs=ranges, layers=layers)

    def examine(
        self, replays: Replays, arithmetic: Arithmetic, reading: Reading, watch: RangeWatch, updates: int
    ) -> Remedy | None:
        peaks = watch.gradient_peaks()
        seen = (watch.saw_infinity(), min(peaks, default=1.0), max(peaks, default=0.0), watch.ran)
        infinities, lows, highs, ran = zip(*self._learner.ranks.gather(seen), strict=True)
        if any(infinities) and (remedy := self._swallowed_overflow(replays, arithmetic, reading)):
            return remedy
        silent = self._silent_though_they_ran(reading, set().union(*ran))
        if not silent and min(lows) >= _SMALLEST_NORMAL / 16:
            self._fading = []
            return None
        half = replays.passes.trial(arithmetic, reading.scale) if self._learner.ranks.size > 1 else reading
        wide = replays.trial(arithmetic.promoting(EVERYTHING)) if arithmetic.half_dtypes else half
        reference = layer_norms(wide if wide.healthy else half, self._learner)
        if dead := [layer for layer in silent if reference[layer] == 0]:
            self._report_no_gradient(replays, arithmetic, reading, dead)
        lost = _lost_layers(layer_norms(half, self._learner), reference)
        throughout = max(highs) < _SMALLEST_NORMAL
        # Gradients behind a zero-initialised layer are tiny for a few steps, so a part must be lost twice.
        confirmed = [layer for layer in lost if throughout or layer in silent or layer in self._fading]
        if lost and not confirmed and (self._follow_up is None or updates > self._follow_up):
            self._follow_up = updates + _FOLLOW_UP_AFTER
        self._fading = lost if updates not in _FIRST_AUDITS or updates == _FIRST_AUDITS[-1] else []
        return self._underflow(replays, arithmetic, half, reference, confirmed) if confirmed else None

    def _swallowed_overflow(self, replays: Replays, arithmetic: Arithmetic, reading: Reading) -> Remedy | None:
        finding = replays.swallowed_overflow(arithmetic, reading.scale)
        if finding is None:
            return None
        return self._promote(replays, arithmetic, reading, finding, replays.any_overflow_in)

    def _promote(
        self, replays: Replays, arithmetic: Arithmetic, reading: Reading, finding: Finding, remaining: Any
    ) -> Remedy | None:
        worth_trying = self._ledger.may_mend and self._ledger.find(finding.incident, "reported") is None
        cured = replays.cure(arithmetic, finding, remaining) if worth_trying else None
        if cured is None:
            self._ledger.record(finding.incident, "reported", ONLY_REPORTED)
            return None
        self._ledger.enter(finding.incident, "promoted", describe_promotion(arithmetic, cured), merge=False)
        return Remedy(cured, reading.scale)

    def _silent_though_they_ran(self, reading: Reading, ran: set[str]) -> list[str]:
        learner, suspects = self._learner, self.silence.suspects()
        if not suspects:
            return []
        self.silence.examined.update(suspects)
        # A zero gradient shows that a weight was used, even if its module was never called.
        used = ran | {
            learner.names[at] if learner.layers[at] is None else learner.layers[at] for at in reading.measured
        }
        # Strays in the optimizer, beside weights of the model that it lacks, show that a layer was replaced.
        optimized = set(learner.weights)
        if any(weight.requires_grad and weight not in optimized for weight in learner.model.parameters()):
            used |= {layer for layer in suspects if layer not in learner.paths}
        silent = silent_layers(reading, learner)
        return [layer for layer in suspects if layer in used and layer in silent]

    def _report_no_gradient(self, replays: Replays, arithmetic: Arithmetic, reading: Reading, dead: list[str]) -> None:
        learner = self._learner
        positions = [at for at in reading.measured if learner.layers[at] in dead or learner.names[at] in dead]
        tracer = DeadEndTracer(learner.paths, replays.inputs, weights=[learner.weights[at] for at in positions])
        if positions:
            replays.passes.trial(arithmetic, reading.scale, tracer)
        site = learner.ranks.first(tracer.dead_end)[1] or Site()
        who = "Every layer" if reading.grad_norm == 0 else listed([repr(layer or "<model>") for layer in dead])
        if positions:
            cause = f" The derivative of {site.op} is 0 for every element." if site.op else ""
            detail = f"{who} ran and got only zeros as its gradient, for several steps and in fp32 too.{cause}"
            fix = "look for a clamp, a dead ReLU, a saturated or rounding op, or a factor of 0 on the way to the loss."
        elif dead[0] not in learner.paths:
            detail = f"The optimizer holds {who}, which is not in the model, and lacks weights that are."
            fix = "create the optimizer after replacing layers."
        else:
            detail = f"{who} ran and got no gradient, for several steps: the loss is not connected to it."
            fix = "look for detach(), no_grad() or an unused output. If it is meant, call requires_grad_(False) on it."
        where: dict[str, Any] = {"op": site.op, "file": site.file, "line": site.line}
        incident = Incident(
            kind="no_gradient", phase="backward", module=dead[0] or None, detail=detail, fix=fix, **where
        )
        self._ledger.record(incident, "reported", ONLY_REPORTED)

    def _underflow(
        self, replays: Replays, arithmetic: Arithmetic, half: Reading, reference: dict[str, float], lost: list[str]
    ) -> Remedy | None:
        norms, exact = layer_norms(half, self._learner), sum(reference[layer] for layer in lost)
        kept = sum(norms[layer] for layer in lost) / exact
        incident = Incident(
            kind="gradient_underflow",
            phase="backward",
            module=lost[-1] or None,
            detail=f"In {NAMES[arithmetic.half_dtypes[0]]}, at loss scale {half.scale:g}, the gradients of "
            f"{listed([repr(layer or '<model>') for layer in lost])} flush to zero: {kept:.0%} is left of their "
            f"norm in fp32, {exact:.3g}.",
            fix="compute the loss in units that bring it near 1, or avoid the saturating op that shrinks the gradient.",
        )
        paths = [layer for layer in lost if layer in self._learner.paths]
        parts = paths[-1].split(".") if paths else []
        parents = [".".join(parts[:length]) for length in reversed(range(len(parts)))]
        wider = [tuple(map(Promotion, [*paths, parent])) for parent in parents if parent in self._learner.paths]
        finding = Finding(incident, [tuple(map(Promotion, paths)), *wider, (EVERYTHING,)])

        def still_lost(reading: Reading) -> bool:
            return not reading.healthy or bool(
                set(lost) & set(_lost_layers(layer_norms(reading, self._learner), reference))
            )

        if self._ledger.may_mend and arithmetic.uses_fp16 and not replays.loss_scale.fixed:
            lifted = dataclasses.replace(replays.loss_scale, maximum=_HIGHEST_SCALE)
            attempt = functools.partial(replays.passes.trial, arithmetic)
            raised = settle(attempt, lifted, self._learner.ranks, half.scale, search=True)
            if raised.scale > half.scale and not still_lost(raised):
                outcome = f"The loss scale was raised to {raised.scale:g}, and the batch was redone."
                self._ledger.record(incident, "raised_scale", outcome)
                return Remedy(arithmetic, raised.scale)
        return self._promote(
            replays, arithmetic, half, finding, lambda attempt: finding if still_lost(replays.trial(attempt)) else None
        )

    def state_dict(self) -> dict[str, Any]:
        return {"silence": self.silence.state_dict(), "follow_up": self._follow_up, "fading": list(self._fading)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.silence.load_state_dict(state["silence"])
        self._follow_up, self._fading = state["follow_up"], list(state["fading"])


def _lost_layers(norms: dict[str, float], reference: dict[str, float]) -> list[str]:
    return [layer for layer, norm in norms.items() if norm < _LOST_BELOW * reference[layer]]
