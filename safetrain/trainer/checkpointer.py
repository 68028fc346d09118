"""What a checkpoint holds, and how a run takes it back."""

from __future__ import annotations

import contextlib
import logging
import math
from typing import Any

from ..errors import CheckpointError
from ..runs import checkpoints
from ..state.random_state import RandomState, seed_all
from ..state.storage import require_storable
from . import model_state
from .feed import TrainingBatches
from .guarded_models import GuardedModels
from .model_state import State
from .processes import Processes
from .run_log import RunLog, Totals
from .settings import RunSettings
from .stored_keys import RANDOM_STATE, TOTALS, attributes, stored
from .unit import TrainingUnit

logger = logging.getLogger("safetrain")


class Checkpointer:
    """Owns what goes into a checkpoint and comes out of it. Every rank calls each method; only rank 0 writes."""

    def __init__(
        self,
        unit: TrainingUnit,
        guarded: GuardedModels,
        processes: Processes,
        settings: RunSettings,
        feed: TrainingBatches,
        log: RunLog,
    ) -> None:
        self._unit, self._guarded, self._processes = unit, guarded, processes
        self._settings, self._feed, self._log = settings, feed, log
        folder, keep = unit.output_dir, settings.keep_checkpoints
        self._store = None if folder is None else checkpoints.Checkpoints(folder / "checkpoints", keep)
        self._saved_at: tuple[Any, ...] | None = None
        self.new_best: tuple[float, int] | None = None
        """A score and step that become the best once their checkpoint is written."""

    @property
    def has_checkpoint(self) -> bool:
        return self._saved_at is not None

    def _moment(self) -> tuple[Any, ...]:
        return self._unit.step, self._log.totals.validated_at

    def is_current(self) -> bool:
        return self._saved_at == self._moment()

    def require_savable(self) -> None:
        """State that cannot be stored should be refused now, not after hours."""
        if self._store is not None:
            require_storable(self._state([self._own_state()]))

    def _own_state(self) -> dict[str, Any]:
        random = stored(RandomState.capture(self._unit.device), RANDOM_STATE)
        return {"random": random, "feed": self._feed.state_dict()}

    def _state(self, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        unit = self._unit
        callbacks = [(type(callback).__name__, callback.state_dict()) for callback in unit.callbacks]
        return {
            "step": unit.step,
            "epoch": unit.epoch,
            "device": unit.device.type,
            "ensemble": model_state.state_dict(self._guarded),
            "totals": stored(self._log.totals, TOTALS),
            "callbacks": [entry for entry in callbacks if entry[1]],
            "ranks": ranks,
        }

    def save(self) -> None:
        totals, step = self._log.totals, self._unit.step
        old_best = totals.best_score, totals.best_step
        (totals.best_score, totals.best_step), self.new_best = self.new_best or old_best, None
        if (store := self._store) is None:
            return
        ranks = self._processes.gather(self._own_state())
        self._log.save_point()
        try:
            self._processes.on_main(
                lambda: store.save(
                    step, model_state.weights_of(self._guarded), self._state(ranks), best_step=totals.best_step
                )
            )
        except CheckpointError:
            totals.best_score, totals.best_step = old_best  # The best that exists must not be pruned.
            raise
        self._saved_at = self._moment()

    def export_model(self) -> None:
        def write() -> None:
            if self._log.folder is not None:
                with contextlib.ExitStack() as stack:
                    for guard in self._unit.guards.values():
                        stack.enter_context(guard.ema_weights())
                    self._log.folder.write_model(model_state.weights_of(self._guarded))

        self._processes.on_main(write)

    def _newest(self, up_to: float = math.inf) -> tuple[Any, Any] | None:
        store = self._store
        path = None if store is None else self._processes.on_main(lambda: store.newest_whole(up_to))
        return None if path is None else checkpoints.load(path)

    def last_state(self, up_to: float) -> State | None:
        newest = self._newest(up_to)
        return newest and (newest[1]["step"], newest[0], newest[1]["ensemble"])

    def resume(self) -> bool:
        unit = self._unit
        if (newest := self._newest()) is None:
            if unit.output_dir and self._processes.highest((unit.output_dir / "model.safetensors").exists()):
                raise CheckpointError(
                    f"{unit.output_dir} holds a finished model but no checkpoint to resume. Choose a new output_dir."
                )
            self._say(logging.INFO, f"{unit.output_dir} holds no checkpoint, so the run starts from step 0.")
            return False
        weights, state = newest
        model_state.load(self._guarded, weights, state["ensemble"])
        if changes := model_state.changed_settings(self._guarded, state["ensemble"]):
            advice = "To change them, set the optimizer's param_groups in a callback's on_fit_start."
            self._say(logging.WARNING, f"The checkpoint's optimizer settings are kept: {changes}. {advice}")
        unit.step, unit.epoch = state["step"], state["epoch"]
        self._log.totals = Totals(**attributes(state["totals"], TOTALS))
        self._load_callbacks(state["callbacks"])
        self._load_place(state["ranks"])
        if state["device"] != unit.device.type:
            self._say(logging.WARNING, f"The checkpoint was made on {state['device']}, so the resume is not exact.")
        self._saved_at = self._moment()
        self._say(logging.INFO, f"Resumed {unit.output_dir} at step {unit.step}.")
        return True

    def _load_callbacks(self, saved: list[tuple[str, Any]]) -> None:
        waiting = list(self._unit.callbacks)
        for name, state in saved:
            callback = next((each for each in waiting if type(each).__name__ == name), None)
            if callback is None:
                self._say(logging.WARNING, f"The checkpoint holds state for a callback {name}, which this run lacks.")
            else:
                waiting.remove(callback)
                callback.load_state_dict(state)

    def _load_place(self, ranks: list[dict[str, Any]]) -> None:
        unit, processes = self._unit, self._processes
        if len(ranks) == processes.size:
            self._feed.load_state_dict(ranks[processes.rank]["feed"])
            RandomState(**attributes(ranks[processes.rank]["random"], RANDOM_STATE)).restore(unit.device)
            return
        change = f"The checkpoint was made by {len(ranks)} process(es) and this run has {processes.size}"
        self._say(logging.WARNING, f"{change}, so the epoch starts again and the resume is not exact.")
        seed_all((self._settings.seed or 0) + unit.step * processes.size + processes.rank)
        self._feed.begin(unit.epoch)

    def _say(self, level: int, message: str) -> None:
        if self._processes.is_main:
            logger.log(level, "%s", message)
