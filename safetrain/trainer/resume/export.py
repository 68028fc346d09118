"""The model that a run leaves in its folder: which weights it holds, and when an earlier one stays."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ...checkpoint import checkpoints, manifests, weight_files
from ...checkpoint.disk_space import DiskFull, is_for_want_of_space
from ...errors import CheckpointError
from ...precision import exported
from ...session import Export
from ...state import nests
from ..context import RunContext
from ..logs.progress import announce
from ..models import model_state, sharded_checkpoints
from ..run_log import RunLog
from .checkpointer import Checkpointer

logger = logging.getLogger("safetrain")


class Exporter:
    """Exports the best weights of a run that has reached its end. Every rank calls it."""

    def __init__(self, context: RunContext, checkpointer: Checkpointer, log: RunLog) -> None:
        self._context = context
        self._unit = context.unit
        self._processes = context.processes
        self._checkpointer = checkpointer
        self._log = log

    def export(self) -> str:
        """Return what the run's reason should say about it, if anything."""
        folder = self._unit.output_dir
        if folder is None:
            return ""
        if self._processes.on_main(lambda: self._is_exported_already(folder)):
            self._say(f"This resume took no step, so the model in {folder} stays as it is.")
            return ""
        best = self._processes.on_main(lambda: self._best_checkpoint(folder))
        if self._context.guarded.session.status().diverged_at is not None:
            return self._export_from_before_the_divergence(folder, best)
        step = self._write(folder, best)
        if best is not None:
            self._say(f"Exported the best weights, of step {step}, and not the last, of step {self._unit.step}.")
        elif self._last_scores_best():
            self._say(f"Exported the best weights, which are the last, of step {step}.")
        return ""

    def _is_exported_already(self, folder: Path) -> bool:
        """The user may have put better weights there since, and a run that took no step has nothing to add."""
        earlier = self._log.export
        if earlier is None or self._unit.step != self._log.began[0] or earlier.at < self._unit.step:
            return False
        if not all((folder / name).exists() for name in earlier.files if name != exported.FILE):
            return False
        return (folder / exported.FILE).exists()

    def _best_checkpoint(self, folder: Path) -> Path | None:
        """None if the present weights are at least as good, or nothing better is known."""
        totals = self._log.totals
        settings = self._context.settings
        if totals.best_checkpoint is None or totals.best_score is None:
            return None
        if settings.best is None and self._unit.step != self._log.began[0]:
            return None  # An earlier call chose it, and the steps since were not scored.
        if self._last_scores_best():
            return None
        path = folder / checkpoints.FOLDER / totals.best_checkpoint
        damage = manifests.damage(path)
        if damage is not None:
            logger.warning("The best checkpoint, %s, is damaged: %s. It cannot be exported.", path, damage)
            return None
        return path

    def _last_scores_best(self) -> bool:
        """A tie goes to the last weights, since a coarse metric may not show what they have learnt."""
        totals = self._log.totals
        score = self._context.settings.score(totals.metrics) if totals.validated_at == self._unit.step else None
        return score is not None and totals.best_score is not None and score <= totals.best_score

    def _export_from_before_the_divergence(self, folder: Path, best: Path | None) -> str:
        retention = self._checkpointer.retention
        best_step = self._log.totals.best_step

        def choose() -> tuple[Path | None, bool]:
            has_export = any((folder / name).exists() for name in (weight_files.FILE, exported.FILE))
            if best is not None and best_step is not None and best_step <= retention.sound_until():
                return best, has_export
            sound = None if has_export else retention.before_divergence()
            return (sound if sound is not None and manifests.damage(sound) is None else None), has_export

        source, has_export = self._processes.on_main(choose)
        if source is not None:
            return f"The exported weights are from before it, of step {self._write(folder, source)}."
        return "The model that was exported earlier stays as it is." if has_export else "No model was exported."

    def _write(self, folder: Path, source: Path | None) -> int:
        """Export the weights of the checkpoint `source`, or else the present ones. Return their step."""
        step = self._unit.step if source is None else self._processes.on_main(lambda: manifests.read(source)["step"])
        before = _modification_times(folder)
        self._checkpointer.with_room_for_the_export(lambda: self._attempt(folder, source))
        written = {name for name, time in _modification_times(folder).items() if before.get(name) != time}
        self._log.export = Export(step=step, at=self._unit.step, files=sorted(written - {checkpoints.FOLDER}))
        return step

    def _attempt(self, folder: Path, source: Path | None) -> None:
        """A full disk is a `DiskFull` on all ranks, so that they try again together."""
        complaint = None

        def write() -> None:
            nonlocal complaint
            weights = self._context.weights
            try:
                weights.write_promotions(folder)
                with self._context.guarded.session.averaged() if source is None else self._holding(source):
                    self._unit.export_model(folder)
            except Exception as error:
                if not is_for_want_of_space(error, folder):
                    raise
                complaint = str(error.__cause__ or error)

        if self._context.guarded.sharded_units:  # Gathering takes every rank.
            write()
        else:
            self._processes.on_main(write)
        complaint = next(filter(None, self._processes.gather(complaint)), None)
        if complaint:
            raise DiskFull(f"The model could not be written to {folder} ({complaint}). Free space, and run it again.")

    @contextlib.contextmanager
    def _holding(self, checkpoint: Path) -> Iterator[None]:
        """Inside, the model holds the weights that were validated at `checkpoint`: the averaged ones, under EMA."""
        guarded = self._context.guarded
        weights, state = sharded_checkpoints.read(checkpoint, guarded, self._processes)
        present = model_state.weights_of(guarded), model_state.outside_the_weights(guarded)
        present = nests.map_tensors(model_state.on_host, present)
        with contextlib.ExitStack() as stack:
            stack.callback(self._put_back, *present)
            model_state.load_weights(guarded, weights, state["ensemble"])
            for name in guarded.guards:
                stack.enter_context(guarded.session.averaged(name, saved=state["ensemble"]["guards"][name]))
            del weights, state
            torch.clear_autocast_cache()
            yield

    def _put_back(self, weights: Mapping[str, Any], rest: Mapping[str, Any]) -> None:
        # An export may rebuild the model, as merging adapters does. It then stays as the export left it.
        with contextlib.suppress(CheckpointError):
            model_state.load_weights(self._context.guarded, weights, rest)
        torch.clear_autocast_cache()

    def _say(self, message: str) -> None:
        if self._unit.is_main:
            announce(message, always=True)


def _modification_times(folder: Path) -> dict[str, int]:
    """Hidden files are drafts and locks. A rank that does not see the folder finds nothing."""
    times = {}
    for path in folder.glob("[!.]*"):
        with contextlib.suppress(OSError):
            times[path.name] = path.stat().st_mtime_ns
    return times
