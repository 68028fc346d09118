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
from ...precision.promotion import EVERYTHING, LOSS_FUNCTION, PrecisionPlan, Promotion
from ...state import nests
from ...state.graph import graph_nodes
from ...state.modules import unwrap
from ...state.tensors import HALF, is_finite, values_of
from .calls import ModelCall
from .replays import NeedsOtherRanks, ReplayedCall, Replayer, are_sound
from .tape import TapeEntry
from .watched import ScriptModels

_MOST_TRIALS = 50  # A fault in each block of a deep model is better cured by promoting all of it.
_NO_CULPRIT = ("not_reproduced", "unexplained")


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
    """The replays about one failure. It owns nothing that outlasts them."""

    def __init__(
        self, watched: ScriptModels, calls: Sequence[ModelCall], precision_plan: PrecisionPlan | None, scale: float
    ) -> None:
        self._watched = watched
        self._precision_plan = precision_plan
        self._scale = scale
        self._calls = calls
        self._replayer = Replayer(watched, scale)
        self._reached = [call for call in calls if call.gradients]
        self._obstacle: Exception | None = None
        self.may_promote = False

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
        if verdict is not None:
            return verdict
        if (
            tape is not None
            and (outcome := self._replayer.tape(*tape, self._precision_plan, traced=False)).error is None
        ):
            if not (outcome.bad_outputs or outcome.bad_gradients):
                if may_be_the_scale:
                    return BackwardVerdict()
            elif _has_a_culprit(finding := self._replayer.tape(*tape, self._precision_plan, traced=True).finding):
                return BackwardVerdict(finding, wants_tape=True)
        spoiled = [each for call in self._reached for each in call.gradients.values() if not is_finite(each)]
        if may_be_the_scale and not self._scale_is_innocent(roots):
            return BackwardVerdict(wants_tape=bool(spoiled) or not self._reached)
        return BackwardVerdict(
            self._placed(loss, bad_buffers),
            wants_tape=self._obstacle is None,
            is_own=bad_loss or bad_buffers or bool(spoiled),
        )

    def in_forward(self, *, bad_loss: bool, bad_buffers: bool) -> BackwardVerdict | None:
        """The first call whose forward spoils what the script uses."""
        given: BackwardVerdict | None = None
        # A call that backward did not reach may have made another's input, or spoiled a buffer.
        for call in [*self._reached, *(call for call in self._calls if not call.gradients)]:
            if given is not None and call.gradients:
                continue
            if self._reached and not call.gradients and given is None and not bad_buffers:
                break
            if call.gradients and not (bad_loss or bad_buffers or not all(map(is_finite, call.gradients.values()))):
                continue
            outcome = self._run(call, backward=False)
            if not (outcome.bad_buffers or (outcome.bad_outputs and (bad_loss or given or call.gradients))):
                continue
            finding = self._run(call, backward=False, traced=True).finding
            if finding is None or not _has_a_culprit(finding):
                continue
            # A scale's overflow makes gradients bad too, and a mask's -Inf is no fault.
            if not outcome.bad_buffers and _only_masks(outcome.outputs) and finding.incident.kind != "forward_overflow":
                continue
            if not (bad_loss or outcome.bad_buffers) and self._scale > 1 and self._run(call, backward=True).gradients:
                continue
            if finding.incident.kind != "bad_input":
                return self._with_cure(call, finding, backward=False)
            tensors = nests.tensors_in(call.arguments)
            if (
                any(not is_finite(tensor) and id(tensor) not in call.computed for tensor in tensors)
                or not call.computed
            ):
                given = given or BackwardVerdict(finding)
        return given or self._bad_argument()

    def of_error(self, call: ModelCall) -> BackwardVerdict | None:
        """The cause of an error in a model's call, if it is a bad value or half precision."""
        finding = self._run(call, backward=False, traced=True).finding
        if finding is None or not finding.raised:
            return None
        if finding.is_guess:
            model_index = self._watched.model_index
            roots = [Promotion(path) for path, module in model_index.paths.items() if module is unwrap(call.module)]
            in_fp32 = PrecisionPlan(torch.float32, model_index.device, model_index.paths, roots)
            if call.setting.autocast is None or self._replayer.call(call, in_fp32, backward=False).error is not None:
                return None
        return BackwardVerdict(finding)

    def _in_backward(self) -> BackwardVerdict | None:
        for call in reversed(self._reached):
            outcome = self._run(call, backward=True)
            if outcome.bad_gradients and _has_a_culprit(finding := self._run(call, backward=True, traced=True).finding):
                assert finding is not None
                return self._with_cure(call, finding, backward=True)
            if not are_sound(outcome.outer_gradients, self._scale):
                break
        return None

    def _bad_argument(self) -> BackwardVerdict | None:
        """Even a model that cannot be replayed can be seen to have been given NaN."""
        for call in self._reached if self._obstacle else ():
            if any(tensor.isnan().any() for tensor in nests.tensors_in(call.arguments) if not is_finite(tensor)):
                where = {"file": call.setting.file, "line": call.setting.line}
                detail = "An argument of this call arrived with NaN."
                return BackwardVerdict(Finding(Incident(kind="bad_input", phase="input", detail=detail, **where)))  # type: ignore[arg-type]
        return None

    def _run(self, call: ModelCall, *, backward: bool, traced: bool = False) -> ReplayedCall:
        outcome = self._replayer.call(call, self._precision_plan, backward=backward, traced=traced)
        self._obstacle = self._obstacle or outcome.error
        return outcome

    def _with_cure(self, call: ModelCall, finding: Finding, *, backward: bool) -> BackwardVerdict:
        """Add the least promotion with which the call is sound. Half weights could not take its fp32 output."""
        model_index = self._watched.model_index
        half = call.setting.autocast or finding.dtype
        stored = {weight.dtype for module in model_index.modules for weight in module.parameters(recurse=False)}
        if not self.may_promote or half is None or half not in HALF or not stored.isdisjoint(HALF):
            return BackwardVerdict(finding)
        precision_plan = self._precision_plan or PrecisionPlan(half, model_index.device, model_index.paths)

        def is_cured(trial: PrecisionPlan) -> bool:
            outcome = self._replayer.call(call, trial, backward=backward)
            is_bad = outcome.bad_gradients if backward else not _only_masks(outcome.outputs)
            return outcome.error is None and not is_bad and not outcome.bad_buffers

        whole = next((cure for cure in reversed(finding.cures) if cure != (EVERYTHING,)), None)
        if (
            whole is None
            or whole[0].path == LOSS_FUNCTION
            or not is_cured(all_fp32 := precision_plan.promoting(*whole))
        ):
            return BackwardVerdict(finding)
        seen = {finding.place}
        cures = list(finding.cures)
        for _ in range(_MOST_TRIALS):
            cures = [cure for cure in cures if all(each.path != LOSS_FUNCTION for each in cure)]
            if not cures:
                break
            if is_cured(trial := precision_plan.promoting(*cures.pop(0))):
                return BackwardVerdict(finding, trial.promotions, half)
            following = self._replayer.call(call, trial, backward=backward, traced=True).finding
            if following is not None and _has_a_culprit(following) and following.place not in seen:
                seen.add(following.place)
                precision_plan = trial
                cures = list(following.cures)
        return BackwardVerdict(finding, all_fp32.promotions, half)

    def _scale_is_innocent(self, roots: Sequence[Tensor]) -> bool:
        """A loss scale overflows only fp16. So a loss in fp32 makes no NaN by it, nor an Inf that is still in fp32."""
        if not self._reached or self._obstacle is not None:
            return False
        for node in (node for root in roots for node in graph_nodes(root) if not hasattr(node, "variable")):
            number, dtypes = torch_private.node_facts(node)
            if torch.float16 in dtypes and not any(number in call.nodes for call in self._reached):
                return False
        last = self._run(self._reached[-1], backward=False).outer_gradients
        return any(bool(each.isnan().any()) or (each.dtype != torch.float16 and not is_finite(each)) for each in last)

    def _placed(self, loss: float, bad_buffers: bool) -> Finding:
        """The finding for a fault that no call of the model has."""
        frame = users_frame()
        phase = "backward" if is_finite(loss) and not bad_buffers else "forward"
        what = "A buffer is not finite" if bad_buffers else "The gradients are not finite, or too large to square"
        what = what if is_finite(loss) else f"The loss is {loss}"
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
            first = self._reached[0].setting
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


def _has_a_culprit(finding: Finding | None) -> bool:
    return finding is not None and finding.incident.kind not in _NO_CULPRIT and not finding.raised


def _only_masks(outputs: Sequence[Tensor]) -> bool:
    """Whether they hold nothing worse than -Inf."""
    values = (found for found in map(values_of, outputs) if found is not None)
    return not any(bool((each.isnan() | each.isposinf()).any()) for each in values)
