"""What becomes of a step whose loss and gradients are finite, but may be far too large."""

from __future__ import annotations

from ..incidents import advice
from ..incidents.incident import Incident
from ..incidents.log import UNTOUCHED, Note
from ..monitors.divergence import DivergenceMonitor
from ..monitors.silence import layer_norms
from ..monitors.spikes import Spike
from ..replay.stats import StepStats
from ..settings import Settings
from ..state.model_index import ModelIndex
from .decision import Decision

_FEW_SAMPLES = 4  # The loss of fewer says nothing about the next until there is some history.


def spike_in(stats: StepStats, monitor: DivergenceMonitor, max_grad_norm: float | None) -> Spike | None:
    """Whether a healthy pass is a spike."""
    nonstationary = _has_no_level(stats, monitor)
    return monitor.spike_in(stats.loss, stats.grad_norm, nonstationary=nonstationary, max_grad_norm=max_grad_norm)


def observe(monitor: DivergenceMonitor, step: int, decision: Decision) -> Note | None:
    """Show the monitor what became of a step. Return what the user is told of harm that earlier updates have done."""
    stats = decision.stats
    skipped_for = None
    if not decision.applies:
        kinds = [note.incident.kind for note in decision.notes if note.action in ("skipped", "halted")]
        skipped_for = kinds[-1] if kinds else "unexplained"
    alarm = monitor.observe(
        step,
        stats.loss,
        stats.grad_norm,
        stats.learning_rate,
        nonstationary=_has_no_level(stats, monitor),
        spike=decision.spike,
        skipped_for=skipped_for,
    )
    if alarm is None:
        return None
    fix = advice.CHECK_THE_FIRST_BATCH if alarm.is_first_batch else advice.LOWER_THE_RATE_OR_CLIP
    incident = Incident(kind="divergence", detail=alarm.detail, fix=fix)
    return Note(incident, outcome="Training goes on. To undo the damage, resume from an earlier checkpoint.")


def _has_no_level(stats: StepStats, monitor: DivergenceMonitor) -> bool:
    return stats.nonstationary or (monitor.has_little_history and stats.samples < _FEW_SAMPLES)


def is_skipped(spike: Spike, policy: Settings) -> bool:
    """Whether the batch is left out. One that keeps coming may be a rare task, which must still be learnt."""
    if not policy.may_mend:
        return True
    return policy.skip_spikes and not spike.recurs


def spike_note(spike: Spike, stats: StepStats, model_index: ModelIndex, *, skipped: bool) -> Note:
    """What the user is told of a spike."""
    layer, norm = _source(spike, stats, model_index)
    detail = spike.detail
    if norm > spike.cap:
        detail += f" The last layer with such a gradient is {layer or '<model>'!r}, with a norm of {norm:.4g}."
    fix = advice.CHECK_THE_BATCH if spike.in_loss else advice.FIND_THE_STEEP_OP
    incident = Incident(
        kind="divergence",
        phase=None if spike.in_loss else "backward",
        module=layer if layer and layer in model_index.paths else None,
        detail=detail,
        fix=fix,
        rank=stats.outlying_rank,
    )
    if skipped:
        return Note(incident, "skipped", f"The batch was skipped. {UNTOUCHED}")
    if stats.grad_norm <= spike.cap:
        return Note(incident, outcome="The gradient was of an ordinary size, so the update was applied.")
    return Note(incident, "capped", f"The gradient was scaled down to a norm of at most {spike.cap:.4g}, and applied.")


def _source(spike: Spike, stats: StepStats, model_index: ModelIndex) -> tuple[str, float]:
    """Backward carries a spike to the earlier layers, so it began at the last one that has it."""
    norms = layer_norms(stats, model_index)
    spiking = [path for path in model_index.paths if norms.get(path, 0.0) > spike.cap]
    layer = spiking[-1] if spiking else max(norms, key=norms.__getitem__)
    return layer, norms[layer]
