"""Shows incidents in the experiment trackers that a Trainer already has, as text beside its curves."""

from __future__ import annotations

import contextlib
import importlib
import logging
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .incident import Incident

logger = logging.getLogger("safetrain")


class IncidentTrackers:
    """A listener for the log. `find` gives accelerate's trackers, transformers' callbacks or Lightning's loggers."""

    def __init__(self, find: Callable[[], Iterable[Any]]) -> None:
        self._find = find
        self._rows: list[list[Any]] = []
        self._names: Counter[str] = Counter()
        self._failed: set[tuple[int, str]] = set()

    def __call__(self, incident: Incident) -> None:
        # Each gets a name of its own, since TensorBoard keeps one text for a name and a step, and MLflow one file.
        name = f"incidents/step-{incident.step}-{incident.kind}"
        self._names[name] += 1
        if self._names[name] > 1:
            name += f"-{self._names[name]}"
        self._rows.append([incident.step, incident.kind, incident.action, str(incident)])
        for tracker in self._find():
            with self.trying(tracker, "take an incident"):
                self._send(tracker, name, str(incident), incident.step)

    @contextlib.contextmanager
    def trying(self, tracker: Any, what: str) -> Iterator[None]:
        """Each service has its own limits and outages, and none is worth the run."""
        try:
            yield
        except Exception as error:
            if (id(tracker), what) not in self._failed:
                logger.warning("The tracker %s did not %s: %r. Training goes on.", type(tracker).__name__, what, error)
            self._failed.add((id(tracker), what))

    def _send(self, tracker: Any, name: str, text: str, step: int | None) -> None:
        kinds = {kind.__name__ for kind in type(tracker).__mro__}  # By name, so that no library need be imported.
        if "TensorBoardTracker" in kinds:
            _to_tensorboard(tracker.tracker, name, text, step)
        elif "TensorBoardCallback" in kinds:
            _to_tensorboard(tracker.tb_writer, name, text, step)
        elif "TensorBoardLogger" in kinds:
            _to_tensorboard(tracker.experiment, name, text, step)
        elif "WandBTracker" in kinds:
            self._to_wandb(tracker.tracker)
        elif "WandbCallback" in kinds:
            self._to_wandb(importlib.import_module("wandb").run)
        elif "WandbLogger" in kinds:
            self._to_wandb(tracker.experiment)
        elif "MLFlowLogger" in kinds:
            tracker.experiment.log_text(tracker.run_id, text, f"{name}.txt")
        elif kinds & {"MLflowTracker", "MLflowCallback"}:
            mlflow = importlib.import_module("mlflow")
            if mlflow.active_run() is not None:  # Otherwise it would start one.
                mlflow.log_text(text, f"{name}.txt")
        elif "GeneralTracker" in kinds:
            tracker.log({name: text}, step=step)

    def _to_wandb(self, run: Any) -> None:
        if run is not None:
            rows = [list(row) for row in self._rows]
            table = importlib.import_module("wandb").Table(columns=["step", "kind", "action", "message"], data=rows)
            run.log({"incidents": table}, commit=False)  # A commit would move the step that the curves are at.


def _to_tensorboard(writer: Any, name: str, text: str, step: int | None) -> None:
    if writer is not None:
        writer.add_text(name, textwrap.indent(text, "    "), step)  # Markdown shows an indented block as it is.
        writer.flush()
