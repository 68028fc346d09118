"""What a checkpoint holds. start.py takes it back."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import Any

from ...checkpoint import checkpoints, manifests, shard_files, weight_files
from ...state.snapshots.random_state import RandomState
from ...state.storage import require_storable
from ..models import layouts, model_state
from ..run import TrainerRun
from ..run_log import RunLog


class Checkpointer:
    """Writes a run's checkpoints, and knows whether the newest is up to date. Every rank calls each method."""

    def __init__(self, run: TrainerRun, log: RunLog) -> None:
        self._run = run
        self._log = log
        self.weights = weight_files.CheckpointWeights()
        self._saved_at: tuple[Any, ...] | None = None
        self._new_best: float | None = None
        """The score of the present weights, which become the best once their checkpoint is written."""
        self.is_owed = False
        """Whether the weights are the best so far, or the newest checkpoint holds some that were undone."""

    @property
    def has_checkpoint(self) -> bool:
        return self._saved_at is not None

    def _moment(self) -> tuple[Any, ...]:
        totals = self._run.totals
        return self._run.unit.step, totals.validated_at, totals.best_checkpoint

    def is_current(self) -> bool:
        return self._saved_at == self._moment()

    def note_saved(self) -> None:
        """The run's newest checkpoint holds the present state."""
        self._saved_at = self._moment()

    def note_score(self, score: float | None) -> None:
        """The present weights have been validated."""
        best = self._run.totals.best_score
        if score is not None and math.isfinite(score) and (best is None or score < best):
            self._new_best = score
            self.is_owed = True

    def note_gone_back(self, to_step: int) -> None:
        """The weights are earlier ones again, and no longer those that were scored."""
        self._new_best = None
        self.is_owed = self._saved_at is not None and self._saved_at[0] > to_step
        self._saved_at = self._saved_at and self._saved_at[:1]  # Never the present moment.

    def require_savable(self) -> None:
        """State that cannot be stored should be refused now, not after hours."""
        if self._run.store is not None:
            require_storable(shard_files.with_references(self._state([self._own_state()], []), "state", {}))

    def save(self) -> None:
        """Write a checkpoint of the present state, and prune the old ones."""
        run = self._run
        store = run.store
        before = run.totals
        step = run.unit.step
        score = self._new_best
        self._new_best = None
        self.is_owed = False
        if store is None:
            if score is not None:
                run.totals = dataclasses.replace(before, best_score=score, best_step=step, best_checkpoint=None)
                run.weights.keep_as_best()
            return
        name = run.processes.on_main(lambda: store.next_name(step))
        ranks = run.processes.gather(self._own_state())
        shares = run.processes.gather(model_state.own_share(run.guarded)) if model_state.is_divided(run.guarded) else []
        if score is not None:
            run.totals = dataclasses.replace(before, best_score=score, best_step=step, best_checkpoint=name)
        try:
            self._write(store, name, self._state(ranks, shares), spared=[before.best_checkpoint])
        except BaseException:
            run.totals = before  # The best that exists must not be pruned.
            raise
        self.note_saved()

    def save_alone(self, store: checkpoints.Checkpoints) -> Path | None:
        """Rank 0 saves for ranks that do not answer. Return the path if it is kept beside an exact checkpoint."""
        run = self._run
        name = store.next_name(run.unit.step)
        own, *others = run.feed.states_of_all_ranks()
        lost = [{"random": feed["epoch_start"]["random"], "feed": feed, "lost": True} for feed in others]
        state = self._state([self._own_state() | {"feed": own}, *lost], [])
        best = run.totals.best_checkpoint
        newest = store.newest_whole()
        if newest is None or not manifests.read(newest).get("exact", True):
            self._write(store, name, state, spared=[best], is_exact=False)
            return None
        aside = store.folder / f"{checkpoints.RESCUED}{name}"
        store.remove([aside] if aside.exists() else [])
        self._write(store, aside.name, state, spared=[best, newest.name], is_exact=False)
        store.remove([path for path, step in store.listed(checkpoints.RESCUED).items() if step < run.unit.step])
        return aside

    def _own_state(self) -> dict[str, Any]:
        run = self._run
        own = {"random": vars(RandomState.capture(run.unit.device)), "feed": run.feed.state_dict()}
        if run.guarded.sharded_units:
            own["buffers"] = layouts.own_buffers(run.guarded)
        return own

    def _state(self, ranks: list[dict[str, Any]], shares: list[dict[str, Any]]) -> dict[str, Any]:
        run = self._run
        callbacks = [(type(callback).__name__, callback.state_dict()) for callback in run.unit.callbacks]
        return {
            "step": run.unit.step,
            "epoch": run.unit.epoch,
            "device": run.unit.device.type,
            "ensemble": model_state.with_shares(model_state.state_dict(run.guarded), shares),
            "parameter_names": model_state.parameter_names(run.guarded),
            "totals": dict(vars(run.totals)),
            "callbacks": [entry for entry in callbacks if entry[1]],
            "ranks": ranks,
            "settings": run.settings.stored(),
            "declared": run.declared.state_dict(),
        }

    def _write(
        self,
        store: checkpoints.Checkpoints,
        name: str,
        state: dict[str, Any],
        *,
        spared: list[str | None],
        is_exact: bool = True,
    ) -> None:
        """The `spared` checkpoints do not give way to this one if the disk is full."""
        run = self._run
        self._log.save_point()
        best = run.totals.best_checkpoint
        own_name = name.removeprefix(checkpoints.RESCUED)
        entries = {"step": run.unit.step, "name": own_name, "best": best, "exact": is_exact}
        entries["left_out"] = run.weights.left_out()
        sound = run.retention.before_divergence()
        if sound is not None:
            entries["before_divergence"] = sound.name

        def write() -> None:
            if run.guarded.sharded_units:
                layouts.write_sharded(store, name, entries, state, run.guarded)
            else:
                run.processes.on_main(
                    lambda: layouts.write_whole(store, name, entries, state, run.guarded, self.weights)
                )

        run.retention.with_room(f"the checkpoint {own_name}", write, [*spared, *run.retention.names()])
        run.processes.on_main(lambda: store.prune(run.settings.keep_checkpoints, [best, *run.retention.names()]))
