"""Keeps a host's rotation of checkpoints from deleting the last good one."""

from __future__ import annotations

from ..incidents import advice
from ..incidents.incident import Incident
from .engine import Engine

# Bad batches do not come this many in a row by chance. Fewer only hold the rotation back.
_A_RUN_OF_SKIPS = 5


class CheckpointRotation:
    """Counts a host's checkpoints since one optimizer last made an update, and since its loss began to rise."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._saved_after = -1
        self._saves_of_these_weights = 0
        self._saves_since_the_rise = 0
        self.has_a_sound_checkpoint = False

    def may_rotate(self, keeps: int | None) -> bool:
        """Whether the host may delete all but its last `keeps` checkpoints. It halts where waiting would not help."""
        self._keep_one_from_before_a_divergence(keeps)
        return self._may_rotate_while_skipping(keeps)

    def _may_rotate_while_skipping(self, keeps: int | None) -> bool:
        """While steps are skipped, each checkpoint holds the same weights, which may be why they are."""
        engine = self._engine
        counters = engine.counters
        if counters.updates != self._saved_after:
            self._saves_of_these_weights = 0
        self._saves_of_these_weights += 1
        self._saved_after = counters.updates
        skips = counters.skipped_in_a_row
        if not skips or not keeps or self._saves_of_these_weights < keeps or engine.log.latest is None:
            return True
        if skips >= _A_RUN_OF_SKIPS and engine.settings.max_skips is not None:
            engine.halt_if_stuck(
                f"the last {skips} steps were skipped, and the next checkpoint would replace the last one that "
                "training went on from"
            )
        return skips >= _A_RUN_OF_SKIPS

    def _keep_one_from_before_a_divergence(self, keeps: int | None) -> None:
        """Halt where this checkpoint of a wreck would replace the last sound one."""
        engine = self._engine
        episode = engine.monitors.divergence.episode
        if episode is None or (episode.is_back and not episode.has_diverged):
            self._saves_since_the_rise = 0
            self.has_a_sound_checkpoint = True
            return
        self._saves_since_the_rise += 1
        is_the_last = self.has_a_sound_checkpoint and self._saves_since_the_rise == keeps
        if is_the_last and episode.is_blown_up and engine.settings.max_skips is not None:
            since = episode.since
            detail = f"The loss was near {episode.usual:.4g} until step {since}, and has reached {episode.peak:.4g}."
            fix = advice.RESUME_FROM_BEFORE.format(step=since)
            outcome = "Training halted, since the next checkpoint would replace the last one from before that."
            engine.halt(Incident(kind="divergence", detail=detail, fix=fix), outcome)
