"""The order of things in a loop that is not ours: record the calls, check each backward, allow or refuse each step."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from ... import torch_private
from ...diagnosis.blame import Finding, unexplained
from ...diagnosis.sites import users_frame
from ...incidents.incident import Incident
from ...incidents.log import UNTOUCHED, Note
from ...parallel.ranks import ALONE
from ...precision.promotion import PrecisionPlan
from ...replay.errors import may_be_numerical, never_failing
from ...replay.stats import LocalStats, StepStats, read
from ...search.faults import describe_promotion, lateness
from ...settings import Settings
from ...state.devices import is_lost
from ...state.graph import graph_nodes
from ...state.modules import unwrap
from ...state.nests import as_list
from .calls import Calls, ModelCall
from .ddp_sync import DdpSyncState
from .inquiry import BackwardVerdict, Inquiry
from .replays import are_sound
from .script_log import ScriptLog
from .stepping import ScriptOptimizer
from .tape import Tape
from .watched import ScriptModels

logger = logging.getLogger("safetrain")

_SKIPPED = f"The update was skipped. {UNTOUCHED}"
# An overflow that only the script's own lines can tell from a fault. A healthy run's next one is 2000 steps away.
_PASSES_TO_CLEAR_A_DOUBT = 200


class ScriptLoop:
    """Owns what is known of the present step. It has no engine, since it runs no step: it only lets one happen."""

    def __init__(self, settings: Settings, *, finds_models: bool = False) -> None:
        self.settings = settings
        self.watched = ScriptModels(as_list(settings.also_restore), finds_models=finds_models)
        self.script_log = ScriptLog(settings)
        self._calls = Calls()
        self._tape = Tape()
        self._ddp_sync = DdpSyncState()
        self._precision_plan: PrecisionPlan | None = None
        self._next_precision_plan: PrecisionPlan | None = None
        """A promotion waits for the end of the step: a graph that is recomputed must find its dtypes unchanged."""
        self._in_call = contextlib.ExitStack()
        self._has_begun = self._tape_is_on = False
        self._untold: BackwardVerdict | None = None
        self._error: BaseException | None = None

    def status(self) -> ScriptLoop:
        return self

    @property
    def incidents(self) -> list[Incident]:
        return list(self.script_log.log.incidents)

    @property
    def promoted(self) -> list[str]:
        return list(self.script_log.promoted)

    @property
    def skipped(self) -> int:
        return self.script_log.skipped

    def before_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelCall | None:
        if self._tape_is_on:
            self._tape.suspend()
        if self._precision_plan is not None:
            self._in_call.enter_context(self._precision_plan.installed())
        is_training = torch.is_grad_enabled() or module.training
        if not is_training or torch.is_inference_mode_enabled() or torch_private.running_node() is not None:
            return None
        if not self._has_begun:
            self.watched.capture()
            self._has_begun = module.training  # After an evaluation, the script may still load other weights.
        self._ddp_sync.note_call(module)
        call = self._calls.begin(module, args, kwargs, self.watched.model_index.device)
        if self._tape_is_on and call.with_grad:
            call.taped = self._tape.begin(unwrap(module), args, kwargs, call.random_state)
        return call

    def after_call(self, call: ModelCall | None, output: Any) -> None:
        if call is not None:
            self._calls.finish(call, output)
            if call.taped is not None:
                self._tape.finish(call.taped, (), output)
        if self._precision_plan is not None:
            self._in_call.close()
        if self._tape_is_on:
            self._tape.resume()

    def call_raised(self, call: ModelCall | None, error: BaseException) -> None:
        """Explain an error that a bad value caused. It must still go on its way, since the script expects a result."""
        self._in_call.close()
        if call is not None and may_be_numerical(error) and not is_lost(self.watched.model_index.device):
            with never_failing():
                with self._inquiry([call]) as inquiry:
                    verdict = inquiry.of_error(call)
                self._tell_of_the_end(verdict, error)
        self.after_call(None, None)

    @contextlib.contextmanager
    def backward(
        self, roots: Sequence[Tensor], losses: Sequence[Tensor], scaler: GradScaler | None, *, keeps_graph: bool
    ) -> Iterator[None]:
        """Spans a backward from `roots`, which are the `losses` times any loss scale, and checks what it leaves."""
        steppers = self.watched.steppers
        for stepper in steppers:
            stepper.notice_clearing()
        self._calls.in_backward = True
        was_recording = self._tape.is_recording
        self._tape.is_recording = False
        try:
            with self._precision_plan.installed() if self._precision_plan else contextlib.nullcontext():
                yield
            self._calls.in_backward = False
            # Where calls are seen and none is waiting, this backward is another model's. The step is checked anyway.
            if steppers and (self._calls.live() or self._calls.count == 0):
                self._has_begun = self.watched.is_captured
                self._check(roots, losses, scaler, [each for each in steppers if not each.is_spoiled])
        finally:
            self._calls.in_backward = False
            self._tape.is_recording = was_recording
            self._calls.release(graph_is_kept=keeps_graph)
            self._tape.passes_left -= 1

    def _check(
        self,
        roots: Sequence[Tensor],
        losses: Sequence[Tensor],
        scaler: GradScaler | None,
        unspoiled: list[ScriptOptimizer],
    ) -> None:
        watched = self.watched
        (ranks, may_differ) = self._ddp_sync.after_backward(self.watched.model_index.device)
        verdict = self._untold
        self._untold = None
        stats = None
        if unspoiled:
            stats = self._read(unspoiled, [loss for loss in losses if loss.numel() == 1], with_buffers=True)
            if not stats.buffers_finite and watched.snapshot.excuse_masks():
                stats = self._read(unspoiled, [loss for loss in losses if loss.numel() == 1], with_buffers=True)
        if stats is not None and len(watched.steppers) == 1:
            self.script_log.trend.observe(self.script_log.steps, stats.loss)
        is_bad = stats is not None and not stats.healthy
        if not ranks.highest(is_bad or verdict is not None):
            return
        scale = scaler.get_scale() if scaler else 1.0
        leaves = {id(node.variable) for root in roots for node in graph_nodes(root) if hasattr(node, "variable")}
        unsound = [each for each in unspoiled if not are_sound([w.grad for w in each.weights], scale or 1.0)]
        reached = [each for each in watched.steppers if each in unsound or not leaves.isdisjoint(map(id, each.weights))]
        if verdict is None and stats is not None and reached and (unsound or not stats.forward_healthy):
            verdict = self._inquire(roots, losses, stats.loss, scale)
        rank, verdict = _earliest(ranks.gather(verdict))
        if verdict is not None and verdict.finding is None:
            self._want_tape(_PASSES_TO_CLEAR_A_DOUBT if verdict.wants_tape else 0)
            for stepper in unsound:
                stepper.note_overflow()
        elif verdict is not None and verdict.finding is not None:
            watched.restore()
            watched.excuse_bad_buffers()
            if not (unsound or may_differ):
                return  # Gradients are all that the ranks are known to share, and those are fit to apply.
            for stepper in reached:
                stepper.poison_gradients()
            if self._ddp_sync.is_accumulating:
                self._untold = verdict  # The NaN that was left reaches the other ranks with the last micro-batch.
                return
            verdict.finding.incident.rank = rank if ranks.size > 1 else None
            self._tell(verdict, verdict.finding, min((each.taken for each in reached), default=0), ranks.size > 1)

    def _read(self, steppers: Sequence[ScriptOptimizer], losses: Sequence[Tensor], *, with_buffers: bool) -> StepStats:
        device = self.watched.model_index.device
        first, *others = [loss.detach().to(device).real.reshape(()) for loss in losses] or [_zero(device)]
        return read(
            scale=1.0,
            loss=sum(others, first.float() if first.element_size() < 4 else first),
            gradients=[weight.grad for stepper in steppers for weight in stepper.weights],
            buffers=self.watched.snapshot.checked_buffers() if with_buffers else [],
            metrics={},
            local_stats=LocalStats(),
            ranks=ALONE,
            device=device,
        )

    def _inquiry(self, calls: Sequence[ModelCall], scale: float = 1.0, *, may_promote: bool = False) -> Inquiry:
        return Inquiry(self.watched, calls, self._precision_plan, scale or 1.0, may_promote=may_promote)

    def _inquire(self, roots: Sequence[Tensor], losses: Sequence[Tensor], loss: float, scale: float) -> BackwardVerdict:
        try:
            with self._inquiry(self._calls.live(), scale, may_promote=self.settings.may_mend) as inquiry:
                return inquiry.of_backward(roots, loss, self._tape.leading_to(losses[0]) if len(losses) == 1 else None)
        except Exception as error:  # The update must be held back whatever happens here, and other ranks are waiting.
            logger.debug("The inquiry failed.", exc_info=True)
            return BackwardVerdict(None if scale > 1 and math.isfinite(loss) else unexplained(error))

    def _tell(self, verdict: BackwardVerdict, finding: Finding, step: int, shared: bool) -> None:
        incident = finding.incident
        model_index = self.watched.model_index
        if verdict.wants_tape:
            self._want_tape(math.inf)
        if incident.kind == "bad_parameter":
            outcome = "Training halted, since no step can be trusted with it. Go back to a checkpoint."
            self.script_log.halt(incident, outcome, step, shared)
        if not verdict.promotions:
            self.script_log.tell(Note(incident, "skipped", _SKIPPED), step, shared=shared)
            return
        before = self._next_precision_plan or PrecisionPlan(verdict.half, model_index.device, model_index.paths)
        after = before.promoting(*verdict.promotions)
        note = Note(incident, "skipped", _SKIPPED)
        if after.promotions != before.promotions:
            note = Note(incident, "promoted", describe_promotion(before, after, batch="skipped"))
        self.script_log.tell(note, step, shared=shared)
        self._next_precision_plan = after
        self.script_log.promoted = [promotion.name for promotion in after.promotions]

    def _want_tape(self, passes: float) -> None:
        """Once a fault is known to be in the script's own lines, the tape stays, to tell its repeats from others."""
        if self._tape.passes_left != math.inf:
            self._tape.passes_left = passes
        self._tape.device_type = self.watched.model_index.device.type
        self._tape_is_on |= passes > 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def may_step(self, stepper: ScriptOptimizer) -> bool:
        """Whether the gradients are fit to apply. The script has had its hands on them since backward."""
        if stepper.failed:
            if self._untold is not None and self._untold.finding is not None:
                self._tell(self._untold, self._untold.finding, stepper.taken, False)
            self._untold = None
            return False
        if self._read([stepper], [], with_buffers=False).healthy:
            return True
        # A fused optimizer gets its gradients still scaled, with the scaler's flag, and skips an overflow by itself.
        scale, flag = (getattr(stepper.optimizer, name, None) for name in ("grad_scale", "found_inf"))
        if stepper.scaler is not None and flag is not None and bool(flag):
            self.script_log.overflows += 1
            return True
        if are_sound([weight.grad for weight in stepper.weights], 1.0 if scale is None else float(scale) or 1.0):
            return True
        frame = users_frame()
        detail = (
            "The gradients were not fit to apply at this step, though no backward() left them so. They were changed "
            "after it, set by hand, or averaged with those of a rank that failed."
        )
        where: dict[str, Any] = {"file": frame.f_code.co_filename, "line": frame.f_lineno}
        incident = Incident(kind="unexplained", phase="optimizer", detail=detail, **where)
        self.script_log.tell(Note(incident, "skipped", _SKIPPED), stepper.taken, shared=False)
        return False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def scaler_skipped(self, stepper: ScriptOptimizer) -> None:
        self.script_log.overflows += not stepper.failed
        self.after_step(stepper, applied=not (stepper.failed and not self.may_step(stepper)))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_step(self, stepper: ScriptOptimizer, *, applied: bool) -> None:
        """The step is over. `applied` is true of a loss scale's overflow too, which is none of our business."""
        script_log = self.script_log
        number = stepper.taken
        if not script_log.steps:
            script_log.note_rank()
        stepper.taken = number + 1
        script_log.steps = script_log.steps + 1
        script_log.skipped = script_log.skipped + (not applied)
        stepper.counters.count(applied=applied)
        if not applied:
            self.watched.restore()
            stepper.zero_gradients()
            torch_private.mark_as_stepped(stepper.optimizer)
        if not applied or not stepper.is_spoiled:
            stepper.forget()
        self._calls.forget_recent()
        self._has_begun = self.watched.is_captured = False
        if self._calls.count == 0:  # The calls are hidden, as inside a compiled function.
            self.watched.capture()
        self._precision_plan = self._next_precision_plan
        if self._tape_is_on:
            self._tape.suspend()
            self._tape.resume()
            self._tape_is_on = self._tape.passes_left > 0
        if not applied and (reason := stepper.counters.why_stuck()) and (latest := script_log.log.latest):
            script_log.halt(latest, f"Training halted, since {reason}. {UNTOUCHED}", number, True)

    def end(self, error: BaseException | None = None) -> None:
        """Explain the last calls, if the script stopped at what they gave and never called backward."""
        self._error = error
        self._tape.passes_left = 0
        self._tape.suspend()
        calls = self._calls.live() if self._has_begun and self.watched.steppers else []
        if calls and isinstance(error, Exception | SystemExit | None) and not is_lost(self.watched.model_index.device):
            with never_failing():
                with self._inquiry(calls) as inquiry:
                    verdict = inquiry.in_forward(bad_loss=True, bad_buffers=True)
                self._tell_of_the_end(verdict, None)

    def _tell_of_the_end(self, verdict: BackwardVerdict | None, error: BaseException | None) -> None:
        if verdict is None or verdict.finding is None:
            return
        self.watched.restore()
        ending = "The script ended before its backward." if error is None else "The error goes on to the script."
        note = Note(verdict.finding.incident, "reported", f"{ending} {UNTOUCHED}")
        self.script_log.tell(note, min(each.taken for each in self.watched.steppers), shared=False, may_halt=False)

    def close(self, *, quietly: bool) -> None:
        self._tape.passes_left = 0
        self._tape.suspend()
        self._calls.forget_recent()
        self._precision_plan = self._next_precision_plan = None
        self.watched.let_go()
        if not quietly:
            self.script_log.conclude(self._error)


def _zero(device: torch.device) -> Tensor:
    return torch.zeros((), device=device)


def _earliest(verdicts: Sequence[BackwardVerdict | None]) -> tuple[int, BackwardVerdict | None]:
    """The rank where the fault was born. The others only got its gradients."""

    def order(rank: int) -> tuple[Any, ...]:
        verdict = verdicts[rank]
        if verdict is None or verdict.finding is None:
            return 2, verdict is None, verdict is None or not verdict.wants_tape
        return verdict.finding.incident.kind == "unexplained", not verdict.is_own, lateness(verdict.finding)

    rank = min(range(len(verdicts)), key=order)
    return rank, verdicts[rank]
