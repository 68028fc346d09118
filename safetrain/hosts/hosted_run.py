"""What every host does with the core between the call of `protect` and the end of training."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from torch import nn

from ..diagnosis.incident import Incident
from ..diagnosis.log import UNTOUCHED
from ..guard.engine import Engine
from ..recovery.decision import Decision
from ..state.nests import as_list
from .host_logs import HostLogs
from .options import Options
from .refusals import refuse_foreign_updates

# Bad batches do not come this many in a row by chance. Fewer only hold the host's rotation of checkpoints back.
_A_RUN_OF_SKIPS = 5


class HostedRun:
    """Owns the options, engine and logs of one protected loop. There is no engine until training starts.

    A host calls `start`, loads any saved state, calls `open_logs`, then `log_step` for each decision and
    `before_checkpoint` for each checkpoint, and at last `end`. All ranks do.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.engine: Engine | None = None
        self._logs: HostLogs | None = None
        self._saved_after, self._saves_of_these_weights = -1, 0

    @property
    def incidents(self) -> list[Incident]:
        return [] if self.engine is None else list(self.engine.log.incidents)

    @property
    def promoted(self) -> list[str]:
        return [] if self.engine is None else [promotion.name for promotion in self.engine.arithmetic.promotions]

    @property
    def skipped(self) -> int:
        return 0 if self.engine is None else self.engine.counters.skipped

    def start(
        self,
        model: nn.Module,
        optimizer: Any,
        *,
        precision: str,
        output_dir: str | os.PathLike[str] | None,
        also_restore: Sequence[Any] = (),
    ) -> Engine:
        """Build a fresh engine. `precision` and `output_dir` are the host's, and yield to the user's."""
        options, self._logs, self._saved_after = self.options, None, -1
        refuse_foreign_updates(model, as_list(optimizer))
        self.engine = Engine(
            model,
            optimizer,
            precision=options.precision or precision,
            policy=options.policy,
            loss_scale=options.loss_scale,
            also_restore=[*as_list(options.also_restore), *also_restore],
            output_dir=output_dir if options.output_dir is None else options.output_dir,
            save_incidents=options.save_incidents,
            max_saved_bytes=options.max_saved_bytes,
        )
        return self.engine

    def open_logs(self, step: int) -> None:
        """Begin the logs that the report draws. Training is about to take `step`, so later lines are dropped."""
        if (engine := self.engine) is not None and engine.log.folder is not None and engine.subject.ranks.rank == 0:
            self._logs = HostLogs(engine, engine.log.folder, step)

    def log_step(self, step: int, decision: Decision) -> None:
        if self._logs is not None:
            self._logs.add(step, decision)

    def end(self, error: BaseException | None = None) -> None:
        """Training is over, because of `error` if there is one."""
        logs, self._logs = self._logs, None
        if logs is not None:
            logs.end(error)

    def before_checkpoint(self, keeps: int | None) -> bool:
        """Halt if the state is not fit to save. Say whether the host may delete all but its last `keeps` checkpoints.

        While steps are skipped, each checkpoint holds the same weights, which may be why they are. The last one that
        training went on from must outlast them.
        """
        if (engine := self.engine) is None:
            return True
        if (incident := engine.unhealthy()) is not None:
            engine.halt(incident, "Training halted before the checkpoint, so the earlier ones are kept.")
        if self._logs is not None:
            self._logs.save_point()
        counters, latest = engine.counters, engine.log.latest
        self._saves_of_these_weights = self._saves_of_these_weights + 1 if counters.updates == self._saved_after else 1
        self._saved_after, skips = counters.updates, counters.skipped_in_a_row
        if not skips or not keeps or self._saves_of_these_weights < keeps or latest is None:
            return True
        if skips >= _A_RUN_OF_SKIPS and engine.policy.max_skips is not None:
            outcome = (
                f"Training halted, since the last {skips} steps were skipped, and the next checkpoint would replace "
                f"the last one that training went on from. {UNTOUCHED}"
            )
            engine.halt(dataclasses.replace(latest, count=1), outcome)
        return skips >= _A_RUN_OF_SKIPS
