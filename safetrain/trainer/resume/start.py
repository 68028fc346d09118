"""Where a run starts: afresh, from given weights, or from a checkpoint. The user is told which."""

from __future__ import annotations

import logging
import math
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...checkpoint import checkpoints, manifests, weight_files
from ...errors import CheckpointError, ConfigurationError, missing_folder
from ...session import METRICS_FILE
from ...state.random_state import RandomState, seed_all
from ...state.storage import load_tree
from ..context import RunContext
from ..data.position import TrainingBatches
from ..early_stopping import has_stopped
from ..logs.progress import announce
from ..models import model_state, sharded_checkpoints
from ..models.declared_settings import differences
from ..models.weight_store import best_named_by
from ..run_log import RunLog, Totals
from .changes import Changes, has_lower_rate
from .checkpointer import Checkpointer
from .schedule_forecast import StepsAhead, require_learning_rate

logger = logging.getLogger("safetrain")


@dataclass(frozen=True, kw_only=True)
class FitRequest:
    """The arguments of one call of `fit`, which documents them."""

    train_loader: Iterable[Any]
    val_loader: Any
    evaluates: bool
    shard: bool
    resume: bool | Path
    init_from: Path | None
    fast_forward: bool

    def continues(self, output_dir: Path | None) -> bool:
        """Whether the run in `output_dir` is the one to go on with, so that the folder need not be new."""
        if not isinstance(self.resume, Path):
            if self.resume and output_dir is None:
                raise ConfigurationError("resume=True needs the run's folder. Set output_dir.")
            return self.resume
        if not self.resume.exists() and not _is_same(self.resume, output_dir):
            raise missing_folder("resume", self.resume)
        own = None if output_dir is None else output_dir / checkpoints.FOLDER
        return self.names_the_run_in(output_dir) or _is_same(self.resume.resolve().parent, own)

    def names_the_run_in(self, output_dir: Path | None) -> bool:
        """Whether `resume` means the newest checkpoint of `output_dir`."""
        if not isinstance(self.resume, Path) or output_dir is None:
            return self.resume is True
        return _is_same(self.resume, output_dir) or _is_same(self.resume, output_dir / checkpoints.FOLDER)


def as_path(value: Any, setting: str) -> Path:
    """A path argument of `fit`."""
    if not isinstance(value, (str, os.PathLike)):
        raise ConfigurationError(f"{setting} is {value!r}. Set it to the path of a run folder or a checkpoint.")
    return Path(value).expanduser()


class Starter:
    """Begins one run: it fills the models, the log, the callbacks and the data's place."""

    def __init__(self, context: RunContext, feed: TrainingBatches, log: RunLog, checkpointer: Checkpointer) -> None:
        self._context = context
        self._feed = feed
        self._log = log
        self._checkpointer = checkpointer
        self._unit = context.unit
        self._processes = context.processes

    def start(self, request: FitRequest) -> None:
        """Every rank must call it."""
        unit = self._unit
        weights = self._context.weights
        self._context.declared.note_start()
        checkpoint = self._processes.on_main(lambda: self._find(request))
        if checkpoint is not None and not checkpoint.is_dir():
            raise CheckpointError(f"This rank cannot see {checkpoint}. Put it on a file system that all nodes share.")
        source = None
        # A job that is queued again comes with both. Its first weights then matter only as a base that was not saved.
        if request.init_from is not None and (checkpoint is None or manifests.read(checkpoint)["left_out"]):
            source, misfits = weights.init_from(request.init_from)
            if misfits and checkpoint is None:
                self._warn(f"Not every weight of {source} fits this model. {misfits}")
        if (unit.is_main or self._context.guarded.sharded_units) and unit.output_dir is not None:
            weights.note_base()
        if checkpoint is not None:
            self._resume(checkpoint, request)
            passed_over = "" if request.init_from is None else ", which takes the place of init_from"
            message = f"Resumed at step {unit.step} from {checkpoint}{passed_over}."
        else:
            self._feed.begin(unit.epoch)
            origin = "the model's own weights" if source is None else f"the weights of {source}"
            message = f"{unit.output_dir} holds no checkpoint, so the" if request.resume else "The"
            message += f" run starts at step {unit.step} from {origin}."
        self._log.began = unit.step, checkpoint or source
        if unit.is_main:
            announce(message, always=bool(request.resume or request.init_from or self._context.settings.progress))

    def _find(self, request: FitRequest) -> Path | None:
        folder = self._unit.output_dir
        store = self._checkpointer.store
        if folder is not None and store is not None and request.names_the_run_in(folder):
            newest = store.newest_whole()
            if newest is None and (folder / weight_files.FILE).exists():
                raise CheckpointError(
                    f"{folder} holds a finished model but no checkpoint to resume. Choose a new output_dir."
                )
            return None if newest is None else self._unless_wrecked(newest)
        if not isinstance(request.resume, Path):
            return None
        found = checkpoints.find(request.resume)
        if found is None:
            raise CheckpointError(
                f"resume: {request.resume} holds no checkpoint. Name a run folder or one of its checkpoints, or use "
                "init_from to load weights alone."
            )
        return found.resolve() if found.name in ("", "..") else found

    def _unless_wrecked(self, newest: Path) -> Path:
        """After a divergence, changed settings start from before it. The same ones would only diverge again."""
        name: str | None = manifests.read(newest).get("before_divergence")
        if name is None or manifests.damage(newest.parent / name) is not None:
            return newest
        state = load_tree(newest / checkpoints.STATE_FILE)
        settings = self._context.settings
        changed = {key for key, *_ in differences(state["settings"], settings.stored())} - {*settings.BOOKKEEPING}
        if not changed and self._context.declared.matches(state["declared"]) and not self._has_lower_rate(state):
            return newest
        self._warn(f"{newest.name} is from after the loss diverged, so the changed settings start from {name}.")
        return newest.parent / name

    def _has_lower_rate(self, state: dict[str, Any]) -> bool:
        present = self._unit.step
        self._unit.step = state["step"]  # A schedule's function may read it.
        try:
            return has_lower_rate(self._context.guarded, state["ensemble"])
        finally:
            self._unit.step = present

    def _resume(self, checkpoint: Path, request: FitRequest) -> None:
        unit = self._unit
        guarded = self._context.guarded
        weights, state = sharded_checkpoints.read(checkpoint, guarded, self._processes)
        model_state.require_fit(guarded, weights, state["ensemble"])
        changed = {key: pair for key, *pair in differences(state.get("settings", {}), self._context.settings.stored())}
        self._follow_changes(state, changed)
        model_state.load(guarded, weights, state["ensemble"])
        unit.step = state["step"]
        unit.epoch = state["epoch"]
        self._log.totals = Totals(**state["totals"])
        self._load_callbacks(state["callbacks"])
        self._processes.on_main(lambda: self._require_learning_rate(state, changed))
        self._load_place(state["ranks"], fast_forward=request.fast_forward)
        if state["device"] != unit.device.type:
            self._warn(f"The checkpoint was made on {state['device']}, so the resume is not exact.")
        is_own = request.continues(unit.output_dir)
        keeps_best = "best" not in changed or self._context.settings.best is None
        name, best = self._processes.on_main(lambda: self._adopt(checkpoint, is_own, keeps_best=keeps_best))
        self._log.totals.best_checkpoint = best
        if best is None and (self._log.totals.best_step is not None or not keeps_best):
            self._start_best_again(name, metric_changed=not keeps_best)
        self._checkpointer.note_saved()
        self._warn_of_short_schedules()
        step = guarded.session.status().diverged_at
        if step is not None:
            way_back = self._checkpointer.retention.way_back()
            self._warn(f"This checkpoint is from after the loss diverged at step {step}. {way_back}")

    def _require_learning_rate(self, state: dict[str, Any], changed: dict[str, list[Any]]) -> None:
        unit = self._unit
        settings = self._context.settings
        if settings.is_over(unit.step, unit.epoch) or any(map(has_stopped, unit.callbacks)):
            return
        taken = math.ceil(state["ranks"][0]["feed"]["position"] / settings.accumulate)
        batches = self._feed.batches_per_epoch()
        if batches:
            per_epoch: int | None = math.ceil(batches / settings.accumulate)
        else:  # A stream's epochs are taken to be as long as they were.
            per_epoch = (unit.step - taken) // unit.epoch if unit.epoch else None
        counts = [settings.max_steps - unit.step] if settings.max_steps else []
        if settings.max_epochs and per_epoch:
            counts.append((settings.max_epochs - unit.epoch) * per_epoch - taken)
        is_extended = "max_steps" in changed or "max_epochs" in changed
        require_learning_rate(self._context, StepsAhead(min(counts, default=0), per_epoch, taken, is_extended))

    def _follow_changes(self, state: dict[str, Any], changed: dict[str, list[Any]]) -> None:
        if "declared" not in state:
            self._warn(
                "This checkpoint is of format 1, so the optimizers and schedulers go on with the settings stored in "
                "it, whatever the program now asks for. To change those, start a new run with init_from."
            )
            return
        changes = Changes(self._context.guarded, self._context.declared, state["ensemble"])
        changes.apply(
            state["declared"], metric_changed="best" in changed and not self._context.settings.best_is_implied
        )
        refused = changes.refused
        plain: list[str] = []
        for key, (old, new) in changed.items():
            if key == "seed":
                refused.append(f"the random numbers go on from seed {old} and not {new}")
            else:
                kind = plain if key in self._context.settings.BOOKKEEPING else changes.applied
                kind.append(f"{key} from {old} to {new}")
        if plain and self._unit.is_main:
            announce(f"This resume changes {', '.join(plain)}.", always=True)
        if changes.applied:
            self._warn(" ".join([f"This resume changes {', '.join(changes.applied)}.", *changes.new_rates]))
        if refused:
            advice = "To change that, start a new run with init_from."
            self._warn(f"Some changes cannot take effect in a resume: {'; '.join(refused)}. {advice}")

    def _adopt(self, checkpoint: Path, is_own: bool, *, keeps_best: bool) -> tuple[str | None, str | None]:
        """Make `checkpoint` the newest of this run's folder. Return its name there, and the best one's if it exists."""
        store = self._checkpointer.store
        folder = self._log.folder
        if store is None or folder is None:
            return None, None
        name = checkpoints.name_of(checkpoint)
        best = best_named_by(checkpoint) if keeps_best else None
        if is_own:
            self._set_later_ones_aside(store, checkpoint)
        else:
            folder.take_over_log(checkpoint.resolve().parent.parent)
            if best not in (None, name) and manifests.damage(checkpoint.parent / best) is None:
                store.copy_in(checkpoint.parent / best)
        self._checkpointer.go_on_from(store.copy_in(checkpoint))
        return name, best if best is not None and (store.folder / best).is_dir() else None

    def _set_later_ones_aside(self, store: checkpoints.Checkpoints, checkpoint: Path) -> None:
        paths = [path for _, _, path in store.listed()]
        at = next((at for at, path in enumerate(paths) if path.name == checkpoint.name), None)
        step = manifests.read(checkpoint)["step"]
        later = [path for saved, _, path in store.listed() if saved >= step] if at is None else paths[at + 1 :]
        if later:
            prefix = store.set_aside(later, "superseded")
            metrics = store.folder.parent / METRICS_FILE
            if metrics.is_file():
                shutil.copyfile(metrics, store.folder / f"{prefix}{METRICS_FILE}")
            self._warn(
                f"This run had gone further. Its later checkpoints and its log are kept as {store.folder / prefix}*."
            )

    def _start_best_again(self, resumed: str | None, *, metric_changed: bool) -> None:
        totals = self._log.totals
        settings = self._context.settings
        if totals.best_step is not None and settings.best is not None:
            why = "was chosen by another metric" if metric_changed else "is not in this run's folder"
            self._warn(f"The best so far, of step {totals.best_step}, {why}. The search for the best starts again.")
        totals.best_score = None
        totals.best_step = None
        was_scored = totals.validated_at == self._unit.step and settings.best and settings.best[4:] in totals.metrics
        score = settings.score(totals.metrics) if was_scored else None
        if resumed is not None and score is not None and math.isfinite(score):
            totals.best_score = score
            totals.best_step = self._unit.step
            totals.best_checkpoint = resumed

    def _warn_of_short_schedules(self) -> None:
        unit = self._unit
        total = self._context.settings.total_steps(self._feed.batches_per_epoch())
        for scheduler in self._context.guarded.all_schedulers():
            length = getattr(scheduler, "T_max", None) or getattr(scheduler, "total_steps", None)
            is_per_step = getattr(scheduler, "last_epoch", -1) >= unit.step - self._log.totals.skipped > 0
            if is_per_step and length and total and length < total - self._log.totals.skipped:
                self._warn(
                    f"{type(scheduler).__name__} ends after {length} updates, but this run goes on to step {total}. "
                    "Give the scheduler the new length too."
                )

    def _load_callbacks(self, saved: list[tuple[str, Any]]) -> None:
        waiting = list(self._unit.callbacks)
        for name, state in saved:
            callback = next((each for each in waiting if type(each).__name__ == name), None)
            if callback is None:
                self._warn(f"The checkpoint holds state for a callback {name}, which this run lacks.")
            else:
                waiting.remove(callback)
                callback.load_state_dict(state)

    def _load_place(self, ranks: list[dict[str, Any]], *, fast_forward: bool) -> None:
        unit = self._unit
        processes = self._processes
        if len(ranks) == processes.size:
            self._feed.load_state_dict(ranks[processes.rank]["feed"], fast_forward=fast_forward)
            RandomState(**ranks[processes.rank]["random"]).restore(unit.device)
            if ranks[processes.rank].get("lost"):
                self._seed_anew()
            if any(rank.get("lost") for rank in ranks):
                self._warn(
                    "Rank 0 wrote this checkpoint alone. The data goes on from where it was, but the other ranks draw "
                    "new random numbers, so the resume is not exact."
                )
            return
        change = f"The checkpoint was made by {len(ranks)} process(es) and this run has {processes.size}"
        self._warn(f"{change}, so the epoch starts again and the resume is not exact.")
        self._seed_anew()
        self._feed.begin(unit.epoch)

    def _seed_anew(self) -> None:
        seed_all((self._context.settings.seed or 0) + self._unit.step * self._processes.size + self._processes.rank)

    def _warn(self, message: str) -> None:
        if self._processes.is_main:
            logger.warning("%s", message)


def _is_same(path: Path, other: Path | None) -> bool:
    return other is not None and path.resolve() == other.resolve()
