"""The model that a run leaves in its folder: which weights it holds, and when an earlier one stays."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import torch

from ...checkpoint import checkpoints, manifests, weight_files
from ...checkpoint.disk_space import DiskFull, is_for_want_of_space
from ...errors import CheckpointError
from ...precision import exported
from ...session import Export
from ..models import layouts, model_state
from ..run import TrainerRun

logger = logging.getLogger("safetrain")


def export(run: TrainerRun) -> str:
    """Export the best weights, with every rank. Return what the run's reason should say about that, if anything."""
    folder = run.unit.output_dir
    processes = run.processes
    if folder is None:
        return ""
    if processes.on_main(lambda: _is_exported_already(run, folder)):
        processes.announce(f"This resume took no step, so the model in {folder} stays as it is.")
        return ""
    best = processes.on_main(lambda: _best_checkpoint(run, folder))
    if run.status.diverged_at is not None:
        source, has_export = processes.on_main(lambda: _from_before_the_divergence(run, folder, best))
        if source is not None:
            return f"The exported weights are from before it, of step {_write(run, folder, source)}."
        return "The model that was exported earlier stays as it is." if has_export else "No model was exported."
    step = _write(run, folder, best)
    if best is not None:
        processes.announce(f"Exported the best weights, of step {step}, and not the last, of step {run.unit.step}.")
    elif _last_scores_best(run):
        processes.announce(f"Exported the best weights, which are the last, of step {step}.")
    return ""


def _is_exported_already(run: TrainerRun, folder: Path) -> bool:
    """The user may have put better weights there since, and a run that took no step has nothing to add."""
    earlier = run.export
    if earlier is None or run.unit.step != run.start_step or earlier.at < run.unit.step:
        return False
    return all((folder / name).exists() for name in (*earlier.files, exported.FILE))


def _best_checkpoint(run: TrainerRun, folder: Path) -> Path | None:
    """None if the present weights are at least as good, or nothing better is known."""
    totals = run.totals
    if totals.best_checkpoint is None or totals.best_score is None or _last_scores_best(run):
        return None
    if run.settings.best is None and run.unit.step != run.start_step:
        return None  # An earlier call chose it, and the steps since were not scored.
    path = folder / checkpoints.FOLDER / totals.best_checkpoint
    damage = manifests.damage(path)
    if damage is not None:
        logger.warning("The best checkpoint, %s, is damaged: %s. It cannot be exported.", path, damage)
        return None
    return path


def _last_scores_best(run: TrainerRun) -> bool:
    """A tie goes to the last weights, since a coarse metric may not show what they have learnt."""
    totals = run.totals
    score = run.settings.score(totals.metrics) if totals.validated_at == run.unit.step else None
    return score is not None and totals.best_score is not None and score <= totals.best_score


def _from_before_the_divergence(run: TrainerRun, folder: Path, best: Path | None) -> tuple[Path | None, bool]:
    """The checkpoint to export, if any, and whether the folder has a model already."""
    has_export = any((folder / name).exists() for name in (weight_files.FILE, exported.FILE))
    best_step = run.totals.best_step
    if best is not None and best_step is not None and best_step <= run.retention.sound_until():
        return best, has_export
    sound = None if has_export else run.retention.before_divergence()
    return (sound if sound is not None and manifests.damage(sound) is None else None), has_export


def _write(run: TrainerRun, folder: Path, source: Path | None) -> int:
    """Export the weights of the checkpoint `source`, or else the present ones. Return their step."""
    step = run.unit.step if source is None else run.processes.on_main(lambda: manifests.read(source)["step"])
    before = _modification_times(folder)
    # The run is over, so an earlier checkpoint matters only if it is the best, or the loss has diverged since.
    sound = run.retention.before_divergence()
    spared = [run.totals.best_checkpoint, None if sound is None else sound.name]
    run.retention.with_room("the exported model", lambda: _attempt(run, folder, source), spared)
    written = {name for name, time in _modification_times(folder).items() if before.get(name) != time}
    run.export = Export(step=step, at=run.unit.step, files=sorted(written - {checkpoints.FOLDER}))
    return step


def _attempt(run: TrainerRun, folder: Path, source: Path | None) -> None:
    """A full disk is a `DiskFull` on all ranks, so that they try again together."""

    def write() -> str | None:
        try:
            run.weights.write_promotions(folder)
            with run.guarded.session.averaged() if source is None else _holding(run, source):
                run.unit.export_model(folder)
        except Exception as error:
            if not is_for_want_of_space(error, folder):
                raise
            return str(error.__cause__ or error)
        return None

    own = write() if run.guarded.sharded_units else run.processes.on_main(write)  # Gathering takes every rank.
    complaint = next(filter(None, run.processes.gather(own)), None)
    if complaint:
        raise DiskFull(f"The model could not be written to {folder} ({complaint}). Free space, and run it again.")


@contextlib.contextmanager
def _holding(run: TrainerRun, checkpoint: Path) -> Iterator[None]:
    """Inside, the model holds the weights that were validated at `checkpoint`: the averaged ones, under EMA."""
    guarded = run.guarded
    weights, state = layouts.read(checkpoint, guarded)
    present = model_state.on_host((model_state.weights_of(guarded), model_state.outside_the_weights(guarded)))
    try:
        model_state.load_weights(guarded, weights, state["ensemble"])
        with contextlib.ExitStack() as stack:
            for name in guarded.guards:
                stack.enter_context(guarded.session.averaged(name, saved=state["ensemble"]["guards"][name]))
            del weights, state
            torch.clear_autocast_cache()
            yield
    finally:
        # An export may rebuild the model, as merging adapters does. It then stays as the export left it.
        with contextlib.suppress(CheckpointError):
            model_state.load_weights(guarded, *present)
        torch.clear_autocast_cache()


def _modification_times(folder: Path) -> dict[str, int]:
    """Hidden files are drafts and locks. A rank that does not see the folder finds nothing."""
    times = {}
    for path in folder.glob("[!.]*"):
        with contextlib.suppress(OSError):
            times[path.name] = path.stat().st_mtime_ns
    return times
