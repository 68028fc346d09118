"""Where a run starts: afresh, from given weights, or from a checkpoint. The user is told which."""

from __future__ import annotations

import math
import shutil
from pathlib import Path
from typing import Any

from ...checkpoint import checkpoints, manifests, weight_files
from ...errors import CheckpointError
from ...session import METRICS_FILE
from ...state.snapshots.random_state import RandomState, seed_all
from ...state.storage import load_tree
from ..eval_mode import enter_training_mode
from ..models import layouts, model_state
from ..models.declared_settings import differences
from ..run import Totals, TrainerRun
from .changes import follow_changes, has_lower_rate
from .checkpointer import Checkpointer
from .schedule_forecast import require_learning_rate, warn_of_short_schedules


def start(run: TrainerRun, checkpointer: Checkpointer) -> None:
    """Fill the models, the totals, the callbacks and the data's place. Every rank must call it."""
    unit = run.unit
    if run.settings.seed is not None:
        seed_all(run.settings.seed + run.processes.rank)
    enter_training_mode(run.guarded)
    run.declared.note_start()
    checkpoint = run.processes.on_main(lambda: _find(run))
    if checkpoint is not None and not checkpoint.is_dir():
        raise CheckpointError(f"This rank cannot see {checkpoint}. Put it on a file system that all nodes share.")
    source = None
    # A job that is queued again comes with both. Its first weights then matter only as a base that was not saved.
    if run.init_from is not None and (checkpoint is None or manifests.read(checkpoint)["left_out"]):
        source, misfits = run.weights.init_from(run.init_from)
        if misfits and checkpoint is None:
            run.processes.warn(f"Not every weight of {source} fits this model. {misfits}")
    if (unit.is_main or run.guarded.sharded_units) and run.store is not None:
        run.weights.note_base()
    if checkpoint is not None:
        _resume(run, checkpointer, checkpoint)
        passed_over = "" if run.init_from is None else ", which takes the place of init_from"
        message = f"Resumed at step {unit.step} from {checkpoint}{passed_over}."
    else:
        run.feed.begin(unit.epoch)
        origin = "the model's own weights" if source is None else f"the weights of {source}"
        message = f"{unit.output_dir} holds no checkpoint, so the" if run.resume else "The"
        message += f" run starts at step {unit.step} from {origin}."
    run.start_step = unit.step
    run.started_from = checkpoint or source
    run.processes.announce(message, always=bool(run.resume or run.init_from or run.settings.progress))


def _find(run: TrainerRun) -> Path | None:
    resume = run.resume
    if isinstance(resume, Path):
        found = checkpoints.find(resume)
        if found is None:
            raise CheckpointError(
                f"resume: {resume} holds no checkpoint. Name a run folder or one of its checkpoints, or use "
                "init_from to load weights alone."
            )
        return found.resolve() if found.name in ("", "..") else found
    if not resume or run.store is None:
        return None
    newest = run.store.newest_whole()
    folder = run.store.folder.parent
    if newest is None and (folder / weight_files.FILE).exists():
        raise CheckpointError(f"{folder} holds a finished model but no checkpoint to resume. Choose a new output_dir.")
    return None if newest is None else _unless_wrecked(run, newest)


def _unless_wrecked(run: TrainerRun, newest: Path) -> Path:
    """After a divergence, changed settings start from before it. The same ones would only diverge again."""
    name: str | None = manifests.read(newest).get("before_divergence")
    if name is None or manifests.damage(newest.parent / name) is not None:
        return newest
    state = load_tree(newest / checkpoints.STATE_FILE)
    changed = _changed_settings(run, state).keys() - run.settings.BOOKKEEPING
    with run.as_at_step(state["step"]):
        if not changed and run.declared.matches(state["declared"]) and not has_lower_rate(run, state["ensemble"]):
            return newest
    run.processes.warn(f"{newest.name} is from after the loss diverged, so the changed settings start from {name}.")
    return newest.parent / name


def _changed_settings(run: TrainerRun, state: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each of the Trainer's arguments that differs from the checkpoint's."""
    return {key: (old, new) for key, old, new in differences(state.get("settings", {}), run.settings.stored())}


def _resume(run: TrainerRun, checkpointer: Checkpointer, checkpoint: Path) -> None:
    unit = run.unit
    processes = run.processes
    weights, state = layouts.read(checkpoint, run.guarded)
    model_state.require_fit(run.guarded, weights, state["ensemble"])
    changed = _changed_settings(run, state)
    follow_changes(run, state, changed)
    model_state.load(run.guarded, weights, state["ensemble"])
    unit.step = state["step"]
    unit.epoch = state["epoch"]
    run.totals = Totals(**state["totals"])
    _load_callbacks(run, state["callbacks"])
    position = state["ranks"][0]["feed"]["position"]
    is_extended = "max_steps" in changed or "max_epochs" in changed
    processes.on_main(lambda: require_learning_rate(run, position, is_extended=is_extended))
    _load_place(run, state["ranks"])
    if state["device"] != unit.device.type:
        processes.warn(f"The checkpoint was made on {state['device']}, so the resume is not exact.")
    keeps_best = "best" not in changed or run.settings.best is None
    name, best = processes.on_main(lambda: _adopt(run, checkpointer, checkpoint, keeps_best=keeps_best))
    run.totals.best_checkpoint = best
    if best is None and (run.totals.best_step is not None or not keeps_best):
        _start_best_again(run, name, metric_changed=not keeps_best)
    if run.store is not None:
        checkpointer.note_saved()
    warn_of_short_schedules(run)
    step = run.status.diverged_at
    if step is not None:
        processes.warn(f"This checkpoint is from after the loss diverged at step {step}. {run.retention.way_back()}")


def _load_callbacks(run: TrainerRun, saved: list[tuple[str, Any]]) -> None:
    waiting = list(run.unit.callbacks)
    for name, state in saved:
        callback = next((each for each in waiting if type(each).__name__ == name), None)
        if callback is None:
            run.processes.warn(f"The checkpoint holds state for a callback {name}, which this run lacks.")
        else:
            waiting.remove(callback)
            callback.load_state_dict(state)


def _load_place(run: TrainerRun, ranks: list[dict[str, Any]]) -> None:
    processes = run.processes
    new_seed = (run.settings.seed or 0) + run.unit.step * processes.size + processes.rank
    if len(ranks) != processes.size:
        change = f"The checkpoint was made by {len(ranks)} process(es) and this run has {processes.size}"
        processes.warn(f"{change}, so the epoch starts again and the resume is not exact.")
        seed_all(new_seed)
        run.feed.begin(run.unit.epoch)
        return
    own = ranks[processes.rank]
    run.feed.load_state_dict(own["feed"], fast_forward=run.fast_forward)
    RandomState(**own["random"]).restore(processes.device)
    if own.get("lost"):
        seed_all(new_seed)
    if any(rank.get("lost") for rank in ranks):
        processes.warn(
            "Rank 0 wrote this checkpoint alone. The data goes on from where it was, but the other ranks draw "
            "new random numbers, so the resume is not exact."
        )


def _adopt(
    run: TrainerRun, checkpointer: Checkpointer, checkpoint: Path, *, keeps_best: bool
) -> tuple[str | None, ...]:
    """Make `checkpoint` the newest of this run's folder. Return its name there, and the best one's if it exists."""
    store = run.store
    if store is None or run.folder is None:
        return None, None
    name = checkpoints.name_of(checkpoint)
    best = checkpoints.best_named_by(checkpoint) if keeps_best else None
    if run.continues_its_folder():
        _set_later_ones_aside(run, store, checkpoint)
    else:
        run.folder.take_over_log(checkpoint.resolve().parent.parent)
        if best not in (None, name) and manifests.damage(checkpoint.parent / best) is None:
            store.copy_in(checkpoint.parent / best)
    checkpointer.weights.go_on_from(store.copy_in(checkpoint))
    return name, best if best is not None and (store.folder / best).is_dir() else None


def _set_later_ones_aside(run: TrainerRun, store: checkpoints.Checkpoints, checkpoint: Path) -> None:
    later = store.later_than(checkpoint)
    if later:
        kept = store.folder / store.set_aside(later, "superseded")
        metrics = store.folder.parent / METRICS_FILE
        if metrics.is_file():
            shutil.copyfile(metrics, f"{kept}{METRICS_FILE}")
        run.processes.warn(f"This run had gone further. Its later checkpoints and its log are kept as {kept}*.")


def _start_best_again(run: TrainerRun, resumed: str | None, *, metric_changed: bool) -> None:
    totals = run.totals
    best = run.settings.best
    if totals.best_step is not None and best is not None:
        why = "was chosen by another metric" if metric_changed else "is not in this run's folder"
        run.processes.warn(f"The best so far, of step {totals.best_step}, {why}. The search for the best starts again.")
    totals.best_score = None
    totals.best_step = None
    was_scored = totals.validated_at == run.unit.step and best and best[4:] in totals.metrics
    score = run.settings.score(totals.metrics) if was_scored else None
    if resumed is not None and score is not None and math.isfinite(score):
        totals.best_score = score
        totals.best_step = run.unit.step
        totals.best_checkpoint = resumed
