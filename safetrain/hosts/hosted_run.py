"""What every host does with the core between the call of `protect` and the end of training."""

from __future__ import annotations

import dataclasses
import logging
import os
import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn

from ..incidents.incident import Incident
from ..incidents.log import UNTOUCHED
from ..recovery.decision import Decision
from ..session.endings import Ending, ending_by, ending_of
from ..session.engine import Engine
from ..session.loss_trend import LossTrend
from ..state.nests import as_list
from .host_logs import HostLogs
from .options import Options
from .refusals import refuse_foreign_updates

logger = logging.getLogger("safetrain")

# Bad batches do not come this many in a row by chance. Fewer only hold the host's rotation of checkpoints back.
_A_RUN_OF_SKIPS = 5
# By engine, since Lightning's fit lends the engine of its first optimizer's run.
_TRENDS: weakref.WeakKeyDictionary[Engine, LossTrend] = weakref.WeakKeyDictionary()


class HostedRun:
    """Owns the options, engine and logs of one protected loop. There is no engine until training starts.

    A host calls `start`, loads any saved state, calls `open_logs`, then `log_step` for each decision and
    `before_checkpoint` for each checkpoint, and at last `end`. All ranks do.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.engine: Engine | None = None
        self._logs: HostLogs | None = None
        self._saved_after = -1
        self._saves_of_these_weights = 0
        self._saves_since_the_rise = 0
        self._has_a_sound_checkpoint = False
        self._has_news = False

    @property
    def incidents(self) -> list[Incident]:
        return [] if self.engine is None else list(self.engine.log.incidents)

    @property
    def promoted(self) -> list[str]:
        return [] if self.engine is None else [promotion.name for promotion in self.engine.precision_plan.promotions]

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
        options = self.options
        self._logs = None
        self._saved_after = -1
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
        self._has_a_sound_checkpoint |= step > 0  # The one that it resumes from.
        if (engine := self.engine) is not None and engine.log.folder is not None and engine.trained.ranks.rank == 0:
            self._logs = HostLogs(engine, engine.log.folder, step)

    def log_step(self, step: int, decision: Decision) -> None:
        if self.engine is not None:
            trend = _trend_of(self.engine)
            trend.observe(step, decision.stats.loss, is_unsteady=self.engine.monitors.divergence.nonstationary)
            trend.heed_alarm(step, self.engine)
            self._has_news = True
        if self._logs is not None:
            self._logs.add(step, decision)

    def end(self, error: BaseException | None = None) -> None:
        """Training is over, because of `error` if there is one."""
        ending = self.ending() if error is None else ending_by(error)
        logs = self._logs
        self._logs = None
        if logs is not None:
            logs.end(ending)
        if self._has_news and ending.last_line and self.engine is not None and self.engine.trained.ranks.rank == 0:
            logger.warning("%s", ending.last_line)
        self._has_news = False

    def ending(self) -> Ending:
        """How the run ends, if it has taken all its steps."""
        if self.engine is None:
            return ending_of([], None)
        return ending_of([self.engine.counters], _trend_of(self.engine).diverged_at)

    def before_checkpoint(self, keeps: int | None) -> bool:
        """Halt if the state is not fit to save. Say whether the host may delete all but its last `keeps` checkpoints.

        While steps are skipped, each checkpoint holds the same weights, which may be why they are. The last one that
        training went on from must outlast them.
        """
        if (engine := self.engine) is None:
            return True
        if (incident := engine.unhealthy()) is not None:
            engine.halt(incident, "Training halted before the checkpoint, so the earlier ones are kept.")
        self._keep_a_checkpoint_from_before_a_divergence(engine, keeps)
        if self._logs is not None:
            self._logs.save_point()
        counters = engine.counters
        latest = engine.log.latest
        self._saves_of_these_weights = self._saves_of_these_weights + 1 if counters.updates == self._saved_after else 1
        self._saved_after = counters.updates
        skips = counters.skipped_in_a_row
        if not skips or not keeps or self._saves_of_these_weights < keeps or latest is None:
            return True
        if skips >= _A_RUN_OF_SKIPS and engine.policy.max_skips is not None:
            outcome = (
                f"Training halted, since the last {skips} steps were skipped, and the next checkpoint would replace "
                f"the last one that training went on from. {UNTOUCHED}"
            )
            engine.halt(dataclasses.replace(latest, count=1), outcome)
        return skips >= _A_RUN_OF_SKIPS

    def _keep_a_checkpoint_from_before_a_divergence(self, engine: Engine, keeps: int | None) -> None:
        """Halt where this checkpoint of a wreck would replace the last sound one."""
        trend = _trend_of(engine)
        self._saves_since_the_rise = 0 if trend.since is None else self._saves_since_the_rise + 1
        if trend.since is None:
            self._has_a_sound_checkpoint = True
        is_the_last = self._has_a_sound_checkpoint and self._saves_since_the_rise == keeps
        if is_the_last and trend.is_far_off and engine.policy.max_skips is not None:
            detail = f"The loss was near {trend.usual:.4g} until step {trend.since}, and has reached {trend.peak:.4g}."
            fix = f"lower the learning rate, and resume from a checkpoint from before step {trend.since}."
            outcome = "Training halted, since the next checkpoint would replace the last one from before that."
            engine.halt(Incident(kind="divergence", detail=detail, fix=fix), outcome)


def _trend_of(engine: Engine) -> LossTrend:
    if engine not in _TRENDS:
        _TRENDS[engine] = LossTrend.going_on_from(engine)
    return _TRENDS[engine]
