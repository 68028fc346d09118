"""What becomes of a step whose loss and gradients are finite, but may be far too large."""

from __future__ import annotations

from ..diagnosis.incident import Incident
from ..diagnosis.log import UNTOUCHED, Note
from ..health.divergence import Alarm, DivergenceWatch
from ..health.reading import Reading
from ..health.silence import layer_norms
from ..health.spikes import Spike
from ..state.inventory import Inventory
from .decision import Policy

_FEW_SAMPLES = 4  # The loss of fewer says nothing about the next until there is some history.


def alarm_for(reading: Reading, watch: DivergenceWatch, max_grad_norm: float | None) -> Alarm | None:
    """Show a healthy reading to the watch. It holds only what all ranks share, so all get the same alarm."""
    restless = reading.restless or (watch.has_little_history and reading.samples < _FEW_SAMPLES)
    return watch.observe(
        reading.loss, reading.grad_norm, reading.learning_rate, restless=restless, max_grad_norm=max_grad_norm
    )


def is_skipped(spike: Spike, policy: Policy) -> bool:
    """Whether the batch is left out. One that keeps coming may be a rare task, which must still be learnt."""
    if not policy.may_mend:
        return True
    return policy.skip_spikes and not spike.recurs


def spike_note(spike: Spike, reading: Reading, inventory: Inventory, *, skipped: bool) -> Note:
    """What the user is told of a spike."""
    layer, norm = _source(spike, reading, inventory)
    detail = spike.detail
    if norm > spike.cap:
        detail += f" The last layer with such a gradient is {layer or '<model>'!r}, with a norm of {norm:.4g}."
    if spike.in_loss:
        fix = "check this batch's inputs and targets. If they are sound, lower the learning rate."
    else:
        fix = "look for a root, a log or a division near 0, in that layer or just after it."
    incident = Incident(
        kind="divergence",
        phase=None if spike.in_loss else "backward",
        module=layer if layer and layer in inventory.paths else None,
        detail=detail,
        fix=fix,
        rank=reading.outlying_rank,
    )
    if skipped:
        return Note(incident, "skipped", f"The batch was skipped. {UNTOUCHED}")
    if reading.grad_norm <= spike.cap:
        return Note(incident, outcome="The gradient was of an ordinary size, so the update was applied.")
    return Note(incident, "capped", f"The gradient was scaled down to a norm of at most {spike.cap:.4g}, and applied.")


def _source(spike: Spike, reading: Reading, inventory: Inventory) -> tuple[str, float]:
    """Backward carries a spike to the earlier layers, so it began at the last one that has it."""
    norms = layer_norms(reading, inventory)
    spiking = [path for path in inventory.paths if norms.get(path, 0.0) > spike.cap]
    layer = spiking[-1] if spiking else max(norms, key=norms.__getitem__)
    return layer, norms[layer]


def trend_note(alarm: Alarm) -> Note:
    """What the user is told of harm that earlier updates have done."""
    fix = "check that batch's targets." if alarm.age else "lower the learning rate or set max_grad_norm."
    incident = Incident(kind="divergence", detail=alarm.detail, fix=fix)
    return Note(incident, outcome="Training goes on. Trainer(rollback=True) undoes such damage.")
