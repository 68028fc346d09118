"""What a checkpoint holds, and how a run takes it back."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
from typing import TYPE_CHECKING, Any

from ..errors import CheckpointError
from ..runs import checkpoints
from ..state.random_state import RandomState, seed_all
from ..state.storage import require_storable
from .feed import Feed
from .journal import Journal, Totals
from .rollback import State

if TYPE_CHECKING:
    from .trainer import Trainer

logger = logging.getLogger("safetrain")


class Saver:
    """Every rank calls each method. Rank 0 writes, and all ranks read."""

    def __init__(self, trainer: Trainer, feed: Feed, journal: Journal) -> None:
        self._trainer, self._feed, self._journal = trainer, feed, journal
        self._processes, self._ensemble = trainer._processes, trainer._ensemble
        folder, keep = trainer.output_dir, trainer._schedule.keep_checkpoints
        self._store = None if folder is None else checkpoints.Checkpoints(folder / "checkpoints", keep)
        self._saved_at: tuple[Any, ...] | None = None
        self.new_best: tuple[float, int] | None = None
        """A score and step that become the best once their checkpoint is written."""

    @property
    def has_checkpoint(self) -> bool:
        return self._saved_at is not None

    def _moment(self) -> tuple[Any, ...]:
        return self._trainer.step, self._journal.totals.validated_at

    def is_current(self) -> bool:
        return self._saved_at == self._moment()

    def require_savable(self) -> None:
        """State that cannot be stored should be refused now, not after hours."""
        if self._store is not None:
            require_storable(self._state([self._own_state()]))

    def _own_state(self) -> dict[str, Any]:
        random = dataclasses.asdict(RandomState.capture(self._trainer.device))
        return {"random": random, "feed": self._feed.state_dict()}

    def _state(self, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        trainer = self._trainer
        callbacks = [(type(callback).__name__, callback.state_dict()) for callback in trainer.callbacks]
        return {
            "step": trainer.step,
            "epoch": trainer.epoch,
            "device": trainer.device.type,
            "ensemble": self._ensemble.state_dict(),
            "totals": dataclasses.asdict(self._journal.totals),
            "callbacks": [entry for entry in callbacks if entry[1]],
            "ranks": ranks,
        }

    def save(self) -> None:
        totals, step = self._journal.totals, self._trainer.step
        old_best = totals.best_score, totals.best_step
        (totals.best_score, totals.best_step), self.new_best = self.new_best or old_best, None
        if (store := self._store) is None:
            return
        ranks = self._processes.gather(self._own_state())
        self._journal.save_point()
        try:
            self._processes.on_main(
                lambda: store.save(step, self._ensemble.weights(), self._state(ranks), best_step=totals.best_step)
            )
        except CheckpointError:
            totals.best_score, totals.best_step = old_best  # The best that exists must not be pruned.
            raise
        self._saved_at = self._moment()

    def export_model(self) -> None:
        def write() -> None:
            if self._journal.folder is not None:
                with contextlib.ExitStack() as stack:
                    for guard in self._trainer.guards.values():
                        stack.enter_context(guard.ema_weights())
                    self._journal.folder.write_model(self._ensemble.weights())

        self._processes.on_main(write)

    def _newest(self, up_to: float = math.inf) -> tuple[Any, Any] | None:
        store = self._store
        path = None if store is None else self._processes.on_main(lambda: store.newest_whole(up_to))
        return None if path is None else checkpoints.load(path)

    def last_state(self, up_to: float) -> State | None:
        newest = self._newest(up_to)
        return newest and (newest[1]["step"], newest[0], newest[1]["ensemble"])

    def resume(self) -> bool:
        trainer = self._trainer
        if (newest := self._newest()) is None:
            if trainer.output_dir and self._processes.highest((trainer.output_dir / "model.safetensors").exists()):
                raise CheckpointError(
                    f"{trainer.output_dir} holds a finished model but no checkpoint to resume. Choose a new output_dir."
                )
            self._say(logging.INFO, f"{trainer.output_dir} holds no checkpoint, so the run starts from step 0.")
            return False
        weights, state = newest
        self._ensemble.load(weights, state["ensemble"])
        if changes := self._ensemble.changed_settings(state["ensemble"]):
            advice = "To change them, set the optimizer's param_groups in a callback's on_fit_start."
            self._say(logging.WARNING, f"The checkpoint's optimizer settings are kept: {changes}. {advice}")
        trainer.step, trainer.epoch, self._journal.totals = state["step"], state["epoch"], Totals(**state["totals"])
        self._load_callbacks(state["callbacks"])
        self._load_place(state["ranks"])
        if state["device"] != trainer.device.type:
            self._say(logging.WARNING, f"The checkpoint was made on {state['device']}, so the resume is not exact.")
        self._saved_at = self._moment()
        self._say(logging.INFO, f"Resumed {trainer.output_dir} at step {trainer.step}.")
        return True

    def _load_callbacks(self, saved: list[tuple[str, Any]]) -> None:
        waiting = list(self._trainer.callbacks)
        for name, state in saved:
            callback = next((each for each in waiting if type(each).__name__ == name), None)
            if callback is None:
                self._say(logging.WARNING, f"The checkpoint holds state for a callback {name}, which this run lacks.")
            else:
                waiting.remove(callback)
                callback.load_state_dict(state)

    def _load_place(self, ranks: list[dict[str, Any]]) -> None:
        trainer, processes = self._trainer, self._processes
        if len(ranks) == processes.size:
            self._feed.load_state_dict(ranks[processes.rank]["feed"])
            RandomState(**ranks[processes.rank]["random"]).restore(trainer.device)
            return
        change = f"The checkpoint was made by {len(ranks)} process(es) and this run has {processes.size}"
        self._say(logging.WARNING, f"{change}, so the epoch starts again and the resume is not exact.")
        seed_all((trainer._schedule.seed or 0) + trainer.step * processes.size + processes.rank)
        self._feed.begin(trainer.epoch)

    def _say(self, level: int, message: str) -> None:
        if self._processes.is_main:
            logger.log(level, "%s", message)
