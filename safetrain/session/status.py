"""What a loop can read of a run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..incidents.incident import Incident, from_record
from ..incidents.log import IncidentLog
from ..monitors.episode import DivergenceEpisode
from ..precision.loss_scale import LossScale
from ..precision.promotion import PrecisionPlan
from .counters import Counters
from .endings import Ending, ending_of, share_left_out
from .engine import Engine
from .evaluation.whole_model import WholeModel
from .recorded.run import RecordedRun
from .run_folder import SUMMARY_FORMAT


class Status:
    """A view of the optimizer `name`, or else of all. Counts are sums, and include states that await an optimizer."""

    def __init__(
        self,
        whole: WholeModel,
        engines: Mapping[str, Engine],
        saved: Mapping[str, Mapping[str, Any]],
        recorded: RecordedRun,
        log: IncidentLog,
        name: str | None,
    ) -> None:
        self._whole = whole
        self._all_engines = engines
        self._all_saved = saved
        self._recorded = recorded
        self._log = log
        self._name = name

    @property
    def _engines(self) -> list[Engine]:
        return [engine for name, engine in self._all_engines.items() if self._name in (None, name)]

    @property
    def _saved(self) -> list[Mapping[str, Any]]:
        return [state for name, state in self._all_saved.items() if self._name in (None, name)]

    @property
    def _counters(self) -> list[Counters]:
        saved = [Counters(None, **state["counters"]) for state in self._saved]
        return [engine.counters for engine in self._engines] + saved + self._recorded.counters

    @property
    def names(self) -> list[str]:
        """Those of the optimizers, and of the states that await one."""
        return [*self._all_engines, *self._all_saved]

    @property
    def precision(self) -> str:
        return self._whole.precision

    @property
    def precision_in_full(self) -> str:
        return self._whole.precision_in_full

    @property
    def device(self) -> torch.device:
        return self._whole.device

    @property
    def world_size(self) -> int:
        return self._whole.ranks.size

    @property
    def is_main(self) -> bool:
        return self._whole.ranks.rank == 0 and self._recorded.log.is_main

    @property
    def folder(self) -> Path | None:
        return self._recorded.log.folder or self._log.folder

    @property
    def steps(self) -> int:
        return sum(each.steps for each in self._counters) + self.overflows

    @property
    def overflows(self) -> int:
        """The steps that a script's own GradScaler left out while it looked for its scale."""
        return self._recorded.overflows

    @property
    def skipped(self) -> int:
        return sum(each.skipped for each in self._counters)

    @property
    def redone(self) -> int:
        return sum(each.redone for each in self._counters)

    @property
    def is_skipping(self) -> bool:
        """Whether an optimizer's latest step was skipped."""
        return any(each.skipped_in_a_row for each in self._counters)

    @property
    def loss_scale(self) -> LossScale:
        """That of the first optimizer in view."""
        return self._engines[0].scaler.scale

    @property
    def precision_plan(self) -> PrecisionPlan:
        """That of the first optimizer in view."""
        return self._engines[0].precision_plan

    @property
    def learning_rate(self) -> float:
        """The highest in the latest step, or 0 before the first."""
        return max(engine.monitors.divergence.history.lr for engine in self._engines)

    @property
    def highest_learning_rate(self) -> float:
        """Of all steps so far."""
        return max(engine.monitors.divergence.history.highest_lr for engine in self._engines)

    @property
    def is_torn(self) -> bool:
        """Whether an update was cut short, so that nothing may be trained or saved until a state is loaded."""
        return any(engine.torn is not None for engine in self._engines)

    @property
    def incidents(self) -> list[Incident]:
        """Oldest first."""
        logs = [self._log.incidents, self._recorded.log.incidents] if self._name is None else []
        logs += [[from_record(record) for record in state["incidents"]] for state in self._saved]
        logs += [engine.log.incidents for engine in self._engines]
        filled = [log for log in logs if log]
        if len(filled) == 1:
            return list(filled[0])
        return sorted((incident for log in filled for incident in log), key=lambda incident: incident.step or 0)

    @property
    def promoted(self) -> list[str]:
        """The parts that train in fp32."""
        promotions = [each for state in self._saved for each in self._whole.saved_promotions(state)]
        promotions += [each for engine in self._engines for each in engine.precision_plan.promotions]
        return list(dict.fromkeys(each.name for each in [*promotions, *self._recorded.cures.promotions]))

    @property
    def has_cures(self) -> bool:
        """Whether the calls of a recorded loop must run inside its cures."""
        return self._recorded.has_cures

    @property
    def episodes(self) -> dict[str, DivergenceEpisode]:
        """By name, for each optimizer whose loss is not as it was. They are for reading."""
        episodes = {name: engine.monitors.divergence.episode for name, engine in self._all_engines.items()}
        return {name: each for name, each in episodes.items() if each is not None and self._name in (None, name)}

    @property
    def diverged_at(self) -> int | None:
        """The step from which the weights are wrecked, if they are."""
        monitors = [engine.monitors.divergence for engine in self._engines] + self._recorded.monitors
        return min((each.diverged_at for each in monitors if each.diverged_at is not None), default=None)

    def ending(self, remarks: Iterable[str] = ()) -> Ending:
        """How the run ends, if it has taken all its steps. `remarks` are further sentences for its reason."""
        return ending_of(self._counters, self.diverged_at, remarks)

    def summary(self, ending: Ending, *, steps: int, seconds: float) -> dict[str, Any]:
        """What summary.json holds by every way in, after the loop's own count of `steps`."""
        return {
            "format": SUMMARY_FORMAT,
            "status": ending.status,
            "reason": ending.reason,
            "precision": self.precision_in_full,
            "device": str(self.device),
            "world_size": self.world_size,
            **self._recorded.setup,
            "steps": steps,
            "skipped": self.skipped,
            "share_left_out": share_left_out(self._counters),
            "diverged_at": self.diverged_at,
            "seconds": round(seconds, 3),
            "promoted": self.promoted,
            "incidents": len(self.incidents),
        }
