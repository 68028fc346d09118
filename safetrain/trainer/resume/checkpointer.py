"""What a checkpoint holds. start.py takes it back."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...checkpoint import checkpoints, manifests, shard_files, weight_files
from ...checkpoint.disk_space import DiskFull
from ...errors import CheckpointError
from ...state.random_state import RandomState
from ...state.storage import require_storable, save_tree
from ..context import RunContext
from ..data.position import TrainingBatches
from ..models import model_state, sharded_checkpoints
from ..models.model_state import State
from ..run_log import RunLog
from .retention import Retention

logger = logging.getLogger("safetrain")


class Checkpointer:
    """Writes and prunes checkpoints, and knows which is the best. Every rank calls each method."""

    def __init__(self, context: RunContext, feed: TrainingBatches, log: RunLog) -> None:
        self._context = context
        self._feed = feed
        self._log = log
        self._unit = context.unit
        self._guarded = context.guarded
        self._processes = context.processes
        folder = (self._unit.output_dir or Path()) / checkpoints.FOLDER
        self.store = None if self._unit.output_dir is None else checkpoints.Checkpoints(folder)
        self._weights = weight_files.CheckpointWeights(folder)
        self.retention = Retention(self.store, self._guarded.session.status())
        self._saved_at: tuple[Any, ...] | None = None
        self._epoch_starts: list[dict[str, Any]] = []
        self._gave_way_in_vain = False
        self._best_on_disk: str | None = None
        """The totals name a new best while it is still being written."""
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
        self._best_on_disk = self._log.totals.best_checkpoint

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

    @property
    def _knows_epoch_starts(self) -> bool:
        return bool(self._epoch_starts) and self._epoch_starts[0]["epoch"] == self._feed.epoch

    def share_epoch_start(self) -> None:
        """Once an epoch, tell rank 0 how each rank began it. It can then find their places, should one be killed."""
        if self._processes.size > 1 and not self._knows_epoch_starts:
            state = self._feed.state_dict()
            start = {key: state[key] for key in ("epoch", "epoch_start", "batches_per_epoch")}
            self._epoch_starts = self._processes.gather(start)

    def require_savable(self) -> None:
        """State that cannot be stored should be refused now, not after hours."""
        if self.store is not None:
            require_storable(shard_files.with_references(self._state([self._own_state()], []), "state", {}))

    def _own_state(self) -> dict[str, Any]:
        random = vars(RandomState.capture(self._unit.device))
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
            "parameter_names": model_state.parameter_names(self._guarded),
            "totals": dict(vars(self._log.totals)),
            "callbacks": [entry for entry in callbacks if entry[1]],
            "ranks": ranks,
            "settings": self._context.settings.stored(),
            "declared": self._context.declared.state_dict(),
        }

    def save(self) -> None:
        """Write a checkpoint of the present state, and prune the old ones."""
        store = self.store
        before = self._log.totals
        step = self._unit.step
        name = None if store is None else self._processes.on_main(lambda: store.next_name(step))
        score = self.new_best
        if score is not None:
            self.new_best = None
            self._log.totals = dataclasses.replace(before, best_score=score, best_step=step, best_checkpoint=name)
        if store is None or name is None:
            if score is not None:
                self._context.weights.keep_as_best()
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

    def save_alone(self) -> Path | None:
        """Rank 0 saves for ranks that do not answer. Return the path if it is kept beside an exact checkpoint."""
        store = self.store
        if store is None:
            return None
        name = store.next_name(self._unit.step)
        ranks = self._places_of_all_ranks()
        self._log.save_point()
        newest = store.newest_whole()
        if newest is None or not manifests.read(newest).get("exact", True):
            self._write(store, name, ranks, [], is_exact=False)
            return None
        aside = store.folder / f"{checkpoints.RESCUED}{name}"
        store.remove([aside] if aside.exists() else [])
        self._write(store, name, ranks, [], is_exact=False, beside=newest)
        store.remove([path for step, path in store.rescued() if step < self._unit.step])
        return aside

    def _places_of_all_ranks(self) -> list[dict[str, Any]]:
        """The ranks take their batches in step, so each is as far into its epoch as rank 0."""
        own = self._own_state()
        if not self._knows_epoch_starts:
            return [own]  # The epoch has only just begun, so starting it again costs nothing.
        # All must find their places in the same way: by the number of batches, whose sizes may differ.
        feeds = [own["feed"] | start | {"loader": None, "first_batch_size": 0} for start in self._epoch_starts]
        others = [{"random": feed["epoch_start"]["random"], "feed": feed, "lost": True} for feed in feeds[1:]]
        return [own | {"feed": feeds[0]}, *others]

    def _write(
        self,
        store: checkpoints.Checkpoints,
        name: str,
        ranks: list[Any],
        shares: list[Any],
        *,
        is_exact: bool = True,
        beside: Path | None = None,
    ) -> None:
        """With `beside`, that checkpoint stays the one to resume from."""
        guarded = self._guarded
        best = self._log.totals.best_checkpoint
        left_out = self._context.weights.left_out
        entries = {"step": self._unit.step, "name": name, "best": best, "exact": is_exact}
        sound = self.retention.before_divergence()
        if sound is not None:
            entries["before_divergence"] = sound.name
        weights = model_state.weights_of(guarded)
        state = self._state(ranks, shares)
        exact = [] if beside is None else [beside.name]

        def write_whole() -> None:
            with store.draft(name if beside is None else f"{checkpoints.RESCUED}{name}") as draft:
                written = self._weights.write(draft, weights, model_state.frozen_names(guarded), left_out())
                save_tree(state, draft / checkpoints.STATE_FILE)
                store.publish(draft, entries | written | {"layout": manifests.REPLICATED})

        def write() -> None:
            if guarded.sharded_units:
                sharded_checkpoints.write(store, entries | {"left_out": left_out()}, weights, state, self._processes)
            else:
                self._processes.on_main(write_whole)

        def prune() -> None:
            store.prune(self._context.settings.keep_checkpoints, spared=[best, *self.retention.names()])

        self._with_room(f"the checkpoint {name}", write, lambda: [*self.retention.names(), *exact])
        self._processes.on_main(prune)

    def with_room_for_the_export(self, write: Callable[[], None]) -> None:
        """The run is over, so an earlier checkpoint matters only if the loss has diverged since."""

        def sound_names() -> list[str]:
            sound = self.retention.before_divergence()
            return [] if sound is None else [sound.name]

        self._with_room("the exported model", write, sound_names)

    def _with_room(self, what: str, write: Callable[[], None], needed: Callable[[], list[str]]) -> None:
        """Call `write` again and again while the disk is full and a checkpoint can give way. The best never does."""

        def give_way() -> str | None:
            if self.store is None:
                return None
            # If one has gone and the write still fails, something else takes the space, and the newest would be lost.
            kept = [self._best_on_disk, *needed()]
            name = self.store.give_up_one(kept, even_the_newest=not self._gave_way_in_vain)
            if name is not None:
                logger.warning("The disk is full, so the checkpoint %s was deleted to make room for %s.", name, what)
            return name

        while True:
            try:
                write()
            except DiskFull:
                if self._processes.on_main(give_way) is None:
                    raise
                self._gave_way_in_vain = True
            else:
                self._gave_way_in_vain = False
                return

    def last_state(self, up_to: float) -> State | None:
        """The newest checkpoint of step `up_to` or before, for a rollback."""
        store = self.store
        path = None if store is None else self._processes.on_main(lambda: store.newest_whole(up_to))
        if path is None:
            return None
        try:
            saved = sharded_checkpoints.read(path, self._guarded, self._processes)
        except CheckpointError:  # Weights that it left out as frozen have changed since.
            saved = None
        if self._processes.highest(saved is None) or saved is None:
            return None
        weights, state = saved
        return state["step"], weights, state["ensemble"]
