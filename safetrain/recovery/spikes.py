"""What becomes of a step whose loss and gradients are finite, but may be far too large."""

from __future__ import annotations

from ..diagnosis.incident import Incident
from ..diagnosis.log import UNTOUCHED, Note
from ..health.divergence import Alarm, DivergenceWatch, Sign
from ..health.reading import Reading
from .decision import Policy

_FEW_SAMPLES = 4  # The loss of fewer says nothing about the next until there is some history.
_IF_IT_RECURS = "If such steps keep coming, they are taken for a part of the data, and applied with no further note."


def alarm_for(reading: Reading, watch: DivergenceWatch) -> Alarm | None:
    """Show a healthy reading to the watch. It holds only what all ranks share, so all get the same alarm."""
    restless = reading.restless or (watch.has_little_history and reading.samples < _FEW_SAMPLES)
    return watch.observe(reading.loss, reading.grad_norm, reading.learning_rate, restless=restless)


def keeps_out(alarm: Alarm, policy: Policy, *, needed_promotion: bool) -> bool:
    """Whether the step is skipped. A huge gradient that half precision stopped is not let through in fp32."""
    return alarm.sudden and (policy.skip_spikes or (needed_promotion and alarm.sign is Sign.GRADIENT_SPIKE))


def is_told(alarm: Alarm, policy: Policy) -> bool:
    """`audit_every=None` asks for no reports, but nothing else would ever show a huge gradient."""
    return policy.audit_every is not None or policy.skip_spikes or alarm.sign is Sign.GRADIENT_SPIKE


def note_for(alarm: Alarm, reading: Reading, policy: Policy, *, skipped: bool) -> Note:
    """What the user is told of an alarm."""
    if alarm.sign is Sign.GRADIENT_SPIKE:
        fix = "set max_grad_norm, and look for a root, a log or a division near 0 in the loss."
    else:
        batch = "that" if alarm.age else "this"
        fix = f"lower the learning rate or set max_grad_norm, and check {batch} batch's targets."
    incident = Incident(
        kind="divergence",
        phase="backward" if alarm.sign is Sign.GRADIENT_SPIKE else None,
        detail=alarm.detail,
        fix=fix,
        rank=reading.outlying_rank if alarm.sudden else None,
    )
    if skipped:
        return Note(incident, "skipped", f"The batch was skipped. {UNTOUCHED} {_IF_IT_RECURS}")
    options = " Trainer(rollback=True) undoes such damage; Guard(skip_spikes=True) skips spikes."
    return Note(incident, outcome=f"The update was applied.{'' if policy.skip_spikes else options}")
