"""From a failed backward to its cause: in a call of the model, in the script's own lines, or only in the loss scale."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import torch_private
from ...diagnosis.blame import Finding
from ...diagnosis.sites import users_frame
from ...incidents.incident import Incident
from ...precision.promotion import PrecisionPlan, Promotion
from ...replay.calls import is_sound
from ...replay.stats import StepStats
from ...search.faults import FaultSearch
from ...state import nests
from ...state.graph import graph_nodes
from ...state.tensors import HALF, is_finite
from .calls import ModelCall
from .replays import ModelCallReplay, NeedsOtherRanks, RecordedReplay, TapeReplay, are_sound
from .tape import TapeEntry
from .watched import ScriptModels


@dataclass
class BackwardVerdict:
    """What one rank made of a failure. With no finding, it was the loss scale's overflow."""

    finding: Finding | None = None
    promotions: tuple[Promotion, ...] = ()
    """All that must run in fp32 from now on, if that cures it."""
    half: torch.dtype = torch.float16
    wants_tape: bool = False
    """Only the script's own lines can tell more."""
    is_own: bool = True
    """Whether this rank saw more of it than bad gradients, which averaging brings to all."""


class Inquiry:
    """Chooses the recorded calls to search for one failure's cause. Use it as a context, which puts the models back."""

    def __init__(
        self,
        watched: ScriptModels,
        calls: Sequence[ModelCall],
        precision_plan: PrecisionPlan | None,
        scale: float,
        *,
        may_promote: bool = False,
    ) -> None:
        self._watched = watched
        self._scale = scale
        self._may_promote = may_promote
        self._calls = calls
        self._reached = [call for call in calls if call.gradients]
        self._present = watched.another_snapshot()
        self._precision_plan = precision_plan or self._plan_in(torch.float32)
        self._obstacle: Exception | None = None
        """The first error that kept a call from being run again."""

    def __enter__(self) -> Inquiry:
        return self

    def __exit__(self, *_: object) -> None:
        self._present.restore()

    def of_backward(
        self, roots: Sequence[Tensor], loss: float, tape: tuple[list[TapeEntry], int] | None
    ) -> BackwardVerdict:
        """The cause of a backward from `roots` that left bad gradients or buffers, or began at a bad `loss`."""
        bad_loss = not is_finite(loss)
        bad_buffers = not all(map(is_finite, self._watched.snapshot.checked_buffers()))
        may_be_the_scale = self._scale > 1 and not bad_loss and not bad_buffers
        verdict = self.in_forward(bad_loss=bad_loss, bad_buffers=bad_buffers)
        if verdict is None and not bad_loss:
            verdict = self._in_backward()
        if verdict is None and tape is not None:
            verdict = self._on_tape(TapeReplay(self._watched, self._present, *tape), may_be_the_scale)
        if verdict is not None:
            return verdict
        spoiled = any(not is_finite(each) for call in self._reached for each in call.gradients.values())
        if may_be_the_scale and not self._scale_is_innocent(roots):
            return BackwardVerdict(wants_tape=spoiled or not self._reached)
        return BackwardVerdict(
            self._outside_the_model(loss, bad_buffers),
            wants_tape=self._obstacle is None,
            is_own=bad_loss or bad_buffers or spoiled,
        )

    def in_forward(self, *, bad_loss: bool, bad_buffers: bool) -> BackwardVerdict | None:
        """The first call whose forward spoils what the script uses."""
        bad_input: BackwardVerdict | None = None
        # A call that backward did not reach may have made another's input, or spoiled a buffer.
        for call in [*self._reached, *(call for call in self._calls if not call.gradients)]:
            if bad_input is not None and call.gradients:
                continue
            if self._reached and not call.gradients and bad_input is None and not bad_buffers:
                break
            if call.gradients and not (bad_loss or bad_buffers or not all(map(is_finite, call.gradients.values()))):
                continue
            replay = self._replay(call, backward=False)
            stats = self._trial(replay)
            outputs_count = bad_loss or bad_input is not None or bool(call.gradients)
            if stats.buffers_finite and (not outputs_count or is_sound(replay.values().outputs)):
                continue
            finding = self._culprit_in(replay)
            # A scale's overflow makes gradients bad too, and a mask's -Inf is no fault.
            if finding is None or (stats.healthy and finding.incident.kind != "forward_overflow"):
                continue
            may_be_the_scale = self._scale > 1 and not bad_loss and stats.buffers_finite
            if may_be_the_scale and self._trial(self._replay(call, backward=True)).measured:
                continue
            if finding.incident.kind != "bad_input":
                return self._with_cure(replay, finding)
            given = (tensor for tensor in nests.tensors_in(call.arguments) if id(tensor) not in call.computed)
            if not call.computed or not all(map(is_finite, given)):
                bad_input = bad_input or BackwardVerdict(finding)
        return bad_input or self._bad_argument()

    def of_error(self, call: ModelCall) -> BackwardVerdict | None:
        """The cause of an error in a model's call, if it is a bad value or half precision."""
        search = FaultSearch(self._replay(call, backward=False))
        finding = search.why_failed(self._precision_plan, 1.0)
        if finding.is_guess and call.site.autocast is None:
            return None
        fault = search.behind_error(finding, self._precision_plan, will_cure=False)
        return None if fault is None else BackwardVerdict(fault)

    def _in_backward(self) -> BackwardVerdict | None:
        for call in reversed(self._reached):
            replay = self._replay(call, backward=True)
            stats = self._trial(replay)
            finding = None if stats.healthy or stats.raised else self._culprit_in(replay)
            if finding is not None:
                return self._with_cure(replay, finding)
            if not are_sound(replay.outer_gradients, self._scale):
                break
        return None

    def _on_tape(self, replay: TapeReplay, may_be_the_scale: bool) -> BackwardVerdict | None:
        stats = replay.trial(self._precision_plan, 1.0)
        if stats.healthy:
            return BackwardVerdict() if may_be_the_scale else None
        finding = None if stats.raised else self._culprit_in(replay)
        return None if finding is None else BackwardVerdict(finding, wants_tape=True)

    def _bad_argument(self) -> BackwardVerdict | None:
        """Even a model that cannot be replayed can be seen to have been given NaN."""
        for call in self._reached if self._obstacle else ():
            if any(tensor.isnan().any() for tensor in nests.tensors_in(call.arguments) if not is_finite(tensor)):
                site = call.site
                detail = "An argument of this call arrived with NaN."
                incident = Incident(kind="bad_input", phase="input", detail=detail, file=site.file, line=site.line)
                return BackwardVerdict(Finding(incident))
        return None

    def _plan_in(self, dtype: torch.dtype) -> PrecisionPlan:
        model_index = self._watched.model_index
        return PrecisionPlan(dtype, model_index.device, model_index.paths)

    def _replay(self, call: ModelCall, *, backward: bool) -> ModelCallReplay:
        return ModelCallReplay(self._watched, self._present, call, self._scale, backward=backward)

    def _trial(self, replay: ModelCallReplay) -> StepStats:
        stats = replay.trial(self._precision_plan, 1.0)
        self._obstacle = self._obstacle or stats.error
        return stats

    def _culprit_in(self, replay: RecordedReplay) -> Finding | None:
        finding = FaultSearch(replay).why_failed(self._precision_plan, 1.0)
        return finding if finding.has_culprit and not finding.raised else None

    def _with_cure(self, replay: ModelCallReplay, finding: Finding) -> BackwardVerdict:
        """Add the least promotion with which the call is sound. Half weights could not take its fp32 output."""
        half = replay.call.site.autocast or finding.dtype
        stored = {weight.dtype for module in replay.model_index.modules for weight in module.parameters(recurse=False)}
        if not self._may_promote or half is None or half not in HALF or not stored.isdisjoint(HALF):
            return BackwardVerdict(finding)
        search = FaultSearch(replay)
        before = self._precision_plan if self._precision_plan.promotions else self._plan_in(half)
        cured = search.cure(before, finding, search.failure_in)
        return BackwardVerdict(finding, () if cured is None else cured.promotions, half)

    def _scale_is_innocent(self, roots: Sequence[Tensor]) -> bool:
        """A loss scale overflows only fp16. So a loss in fp32 makes no NaN by it, nor an Inf that is still in fp32."""
        if not self._reached or self._obstacle is not None:
            return False
        for node in (node for root in roots for node in graph_nodes(root) if not hasattr(node, "variable")):
            number, dtypes = torch_private.node_facts(node)
            if torch.float16 in dtypes and not any(number in call.nodes for call in self._reached):
                return False
        replay = self._replay(self._reached[-1], backward=False)
        self._trial(replay)
        last = replay.outer_gradients
        return any(bool(each.isnan().any()) or (each.dtype != torch.float16 and not is_finite(each)) for each in last)

    def _outside_the_model(self, loss: float, bad_buffers: bool) -> Finding:
        """The finding for a fault that no call of the model has."""
        frame = users_frame()
        phase = "backward" if is_finite(loss) and not bad_buffers else "forward"
        if not is_finite(loss):
            what = f"The loss is {loss}"
        elif bad_buffers:
            what = "A buffer is not finite"
        else:
            what = "The gradients are not finite, or too large to square"
        if self._obstacle is not None:
            why = (
                "talks to other ranks" if isinstance(self._obstacle, NeedsOtherRanks) else f"raised {self._obstacle!r}"
            )
            detail = f"{what}. The model's call could not be run again, since it {why}."
            fix = "give the step to a safetrain.Guard, which replays all of it on all ranks."
        elif not self._reached:
            detail = f"{what}, and backward reached no call of the model that could be run again."
            fix = None
        else:
            first = self._reached[0].site
            detail = (
                f"{what}, but the model is sound when it is run again. So the fault is in the script's own loss code, "
                f"between the model's call at {os.path.basename(first.file)}:{first.line} and this backward."
            )
            fix = None
        if self._obstacle is None:
            detail += " The script's own lines are recorded from now on, to name the line if it happens again."
        file = frame.f_code.co_filename
        line = frame.f_lineno
        return Finding(Incident(kind="unexplained", phase=phase, file=file, line=line, detail=detail, fix=fix))
