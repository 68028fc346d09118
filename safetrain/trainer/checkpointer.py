"""What a checkpoint holds. starting.py takes it back."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from ..runs import checkpoints, manifests, shard_files, weight_files
from ..state.random_state import RandomState
from ..state.storage import require_storable, save_tree
from . import model_state, sharded_checkpoints
from .feed import TrainingBatches
from .model_state import State
from .parts import Parts
from .run_log import RunLog
from .spared import SparedCheckpoints
from .stored_keys import RANDOM_STATE, TOTALS, stored
from .trouble import Troubles


class Checkpointer:
    """Owns what goes into a checkpoint, and which is the best. Every rank calls each method."""

    def __init__(self, parts: Parts, feed: TrainingBatches, log: RunLog) -> None:
        self._parts, self._feed, self._log = parts, feed, log
        self._unit, self._guarded, self._processes = parts.unit, parts.guarded, parts.processes
        folder = (self._unit.output_dir or Path()) / checkpoints.FOLDER
        self.store = None if self._unit.output_dir is None else checkpoints.Checkpoints(folder)
        self._weights = weight_files.CheckpointWeights(folder)
        self.troubles = Troubles()
        self.spared = SparedCheckpoints(self.store, self.troubles)
        self._saved_at: tuple[Any, ...] | None = None
        self.new_best: float | None = None
        """The score of the present weights, which become the best once their checkpoint is written."""

    @property
    def has_checkpoint(self) -> bool:
        return self._saved_at is not None

    def _moment(self) -> tuple[Any, ...]:
        totals = self._log.totals
        return self._unit.step, totals.validated_at, totals.best_checkpoint

    def is_current(self) -> bool:
        return self._saved_at == self._moment()

    def note_saved(self) -> None:
        """The run's newest checkpoint holds the present state."""
        self._saved_at = None if self.store is None else self._moment()

    def note_gone_back(self, to_step: int) -> bool:
        """The weights are earlier ones again. Return whether the newest checkpoint holds some that were undone."""
        self.new_best = None  # These are no longer the weights that were scored.
        if self._saved_at is None:
            return False
        self._saved_at = self._saved_at[:1]  # Never the present moment.
        return bool(self._saved_at[0] > to_step)

    def go_on_from(self, checkpoint: Path) -> None:
        """On rank 0, after a resume: do not store again the frozen weights that `checkpoint` shares."""
        self._weights.go_on_from(checkpoint)

    def require_savable(self) -> None:
        """State that cannot be stored should be refused now, not after hours."""
        if self.store is not None:
            require_storable(shard_files.taken_out(self._state([self._own_state()], []), "state", {}))

    def _own_state(self) -> dict[str, Any]:
        random = stored(RandomState.capture(self._unit.device), RANDOM_STATE)
        own = {"random": random, "feed": self._feed.state_dict()}
        if self._guarded.sharded_units:
            own["buffers"] = sharded_checkpoints.own_buffers(self._guarded, self._processes)
        return own

    def _state(self, ranks: list[dict[str, Any]], shares: list[dict[str, Any]]) -> dict[str, Any]:
        unit = self._unit
        callbacks = [(type(callback).__name__, callback.state_dict()) for callback in unit.callbacks]
        return {
            "step": unit.step,
            "epoch": unit.epoch,
            "device": unit.device.type,
            "ensemble": model_state.with_shares(model_state.state_dict(self._guarded), shares),
            "totals": stored(self._log.totals, TOTALS),
            "callbacks": [entry for entry in callbacks if entry[1]],
            "ranks": ranks,
            "settings": self._parts.settings.stored(),
            "troubles": self.troubles.state_dict(),
            "declared": self._parts.declared.state_dict(),
        }

    def save(self) -> None:
        """Write a checkpoint of the present state, and prune the old ones."""
        store, before, step = self.store, self._log.totals, self._unit.step
        name = None if store is None else self._processes.on_main(lambda: store.next_name(step))
        if (score := self.new_best) is not None:
            self.new_best = None
            self._log.totals = dataclasses.replace(before, best_score=score, best_step=step, best_checkpoint=name)
        if store is None or name is None:
            if score is not None:
                self._parts.weights.keep_as_best()
            return
        ranks = self._processes.gather(self._own_state())
        is_divided = model_state.is_divided(self._guarded)
        shares = self._processes.gather(model_state.own_share(self._guarded)) if is_divided else []
        self._log.save_point()
        try:
            self._write(store, name, ranks, shares)
        except BaseException:
            self._log.totals = before  # The best that exists must not be pruned.
            raise
        self.note_saved()

    def _write(self, store: checkpoints.Checkpoints, name: str, ranks: list[Any], shares: list[Any]) -> None:
        guarded, best, left_out = self._guarded, self._log.totals.best_checkpoint, self._parts.weights.left_out
        entries, weights = {"step": self._unit.step, "name": name, "best": best}, model_state.weights_of(guarded)

        def write_whole() -> None:
            with store.draft(name) as draft:
                written = self._weights.write(draft, weights, model_state.frozen_names(guarded), left_out())
                save_tree(self._state(ranks, shares), draft / checkpoints.STATE_FILE)
                store.publish(draft, entries | written | {"layout": manifests.REPLICATED})

        def prune() -> None:
            store.prune(self._parts.settings.keep_checkpoints, spared=[best, *self.spared.names()])

        if guarded.sharded_units:
            state = self._state(ranks, shares)
            sharded_checkpoints.write(store, entries | {"left_out": left_out()}, weights, state, self._processes)
        else:
            self._processes.on_main(write_whole)
        self._processes.on_main(prune)

    def export_model(self) -> None:
        """Let the unit export the finished model, with the averaged weights if there are any."""

        def write() -> None:
            if (folder := self._unit.output_dir) is not None:
                self._parts.weights.write_promotions(folder)
                with self._parts.weights.averaged():
                    self._unit.export_model(folder)

        if self._guarded.sharded_units:  # Gathering takes every rank.
            write()
        else:
            self._processes.on_main(write)

    def last_state(self, up_to: float) -> State | None:
        """The newest checkpoint of step `up_to` or before, for a rollback."""
        store = self.store
        if store is None or (path := self._processes.on_main(lambda: store.newest_whole(up_to))) is None:
            return None
        try:
            saved = sharded_checkpoints.read(path, self._guarded, self._processes)
        except CheckpointError:  # Weights that it left out as frozen have changed since.
            saved = None
        if self._processes.highest(saved is None) or saved is None:
            return None
        weights, state = saved
        return state["step"], weights, state["ensemble"]
