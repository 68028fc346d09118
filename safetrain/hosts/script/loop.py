"""Tells the engine what a script does: its calls of modules, each backward, and each step of an optimizer."""

from __future__ import annotations

import contextlib
import gc
import logging
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_private
from ...errors import ConfigurationError, TrainingHalted
from ...replay.recording import Recording
from ...replay.tape import Tape
from ...session import Gradients, RecordedModels, RecordedOptimizer, Session, Status
from ...settings import Settings
from ...state.nests import as_list
from ..fallback import why_unprotected
from ..refusals import refuse_foreign_updates
from .models import Role, ScriptModels, is_in_an_optimizer, modules_that_hold
from .stepping import ScriptOptimizer
from .summary import summary_of_run

logger = logging.getLogger("safetrain")

_CLOSE_LOOK = 3  # For so many steps after a skip, the lines before the model's call are recorded too.


class ScriptLoop:
    """One protected loop. With `finds_models`, it is given optimizers only, and looks for their models."""

    def __init__(
        self, session: Session, settings: Settings, on_end: Callable[[ScriptLoop], None], *, finds_models: bool = False
    ) -> None:
        session.begin_recording(settings)
        self.settings = settings
        self._session = session
        self._status = session.status()
        self.finds_models = finds_models
        self.known = ScriptModels()
        self.is_on = True
        self.calls = 0
        self._on_end = on_end
        self._objects = [each for each in as_list(settings.also_restore) if not isinstance(each, nn.Module)]
        self._steppers: list[weakref.ref[ScriptOptimizer]] = []
        self._models: Callable[[], RecordedModels | None] = lambda: None
        self._must_search = False
        self._has_begun = False
        self._has_spoken = False
        self._saw_a_call = False
        self._saw_a_helper = False
        self._close_looks = 0
        self._averaging: dict[Any, bool] = {}
        """For each DDP that was called since the last backward, whether that backward will average."""
        self._why_off: str | None = None

    def status(self) -> Status:
        return self._status

    def end(self, *, quietly: bool = True) -> None:
        """End the protection. Unless `quietly`, print its summary."""
        if not quietly:
            self.conclude(None)
        self.is_on = False
        for stepper in self.steppers:
            stepper.models = None
            stepper.recorded = None
        self._on_end(self)

    def conclude(self, error: BaseException | None) -> None:
        status = self._status
        ending = self._session.close(error)
        if status.is_main:
            lines = [summary_of_run(status, ending)] if status.steps or not self._why_off else []
            print("\n".join(filter(None, [*lines, self._why_off])), file=sys.stderr)

    def turn_off(self, error: Exception) -> None:
        """The script is not to suffer for a set-up that we cannot follow, or for a failure of our own."""
        if isinstance(error, TrainingHalted) or not self.is_on:
            raise error
        why = why_unprotected(error)
        self._why_off = f"safetrain: from step {self._status.steps} on, this training is NOT protected. {why}"
        logger.warning("%s", self._why_off, exc_info=None if isinstance(error, ConfigurationError) else error)
        self.is_on = False
        for stepper in self.steppers:
            if stepper.recorded is not None:
                with contextlib.suppress(Exception):
                    stepper.recorded.drop_masters()

    # Its optimizers and models

    @property
    def steppers(self) -> list[ScriptOptimizer]:
        return [each for reference in self._steppers if (each := reference()) and each.optimizer is not None]

    def add_optimizer(self, optimizer: Any) -> ScriptOptimizer:
        stepper = ScriptOptimizer(optimizer)
        self._steppers = list(map(weakref.ref, [*self.steppers, stepper]))
        if self.finds_models:
            known = {id(weight) for model in self.known.models for weight in model.parameters()}
            self._must_search |= any(isinstance(w, nn.Parameter) and id(w) not in known for w in stepper.weights)
        self.add_models([])
        return stepper

    def add_models(self, models: Sequence[nn.Module]) -> None:
        self.known.add(models)
        recorded = self._models()
        if recorded is not None:
            recorded.follow(self.known.models)
            for stepper in self.steppers:
                stepper.models = recorded

    @property
    def models(self) -> RecordedModels:
        """The optimizers keep it alive. Once they are gone, it is made anew for each call that needs its cures."""
        if self._must_search:
            self._search()
        models = self._models()
        if models is None:
            models = self._session.follow(self.known.models, self._objects)
            self._models = weakref.ref(models)
            for stepper in self.steppers:
                stepper.models = models
        return models

    def _search(self) -> None:
        self._must_search = False
        gc.collect()  # An optimizer that the script has dropped is in a cycle with its engine.
        roots = modules_that_hold([weight for stepper in self.steppers for weight in stepper.weights])
        for root in roots:
            refuse_foreign_updates(root, [stepper.optimizer for stepper in self.steppers])
        self.known = ScriptModels()
        self.add_models(roots)

    def role_of(self, module: nn.Module) -> Role:
        try:
            if self._must_search:
                self._search()
            return self.known.role_of(module)
        except Exception as error:
            self.turn_off(error)
            return Role.NONE

    def state_was_loaded(self) -> None:
        """What was copied at the start of the step is not to come back."""
        self._has_begun = False
        models = self._models()
        if models is not None and models.is_captured:
            models.capture()

    # Calls

    def before_call(self, module: nn.Module, role: Role) -> RecordedModels | None:
        """The models to record this call for, or None if it is no part of a step."""
        if torch.is_inference_mode_enabled() or not self._steppers:
            return None
        models = self._models()
        if models is None or self._must_search:
            if not self.steppers:
                return None
            models = self.models
        if torch.is_grad_enabled() or module.training:
            if role is Role.HELPER and module.training and next(module.buffers(), None) is not None:
                self._adopt(module)
            if not self._has_begun:
                models.capture()
                self._has_begun = module.training  # After an evaluation, the script may still change the buffers.
        if torch.is_grad_enabled():
            self.calls += 1
            self._saw_a_call = True
            models.before_training_call(module)
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                self._averaging.update((ddp, ddp.require_backward_grad_sync) for ddp in self.known.ddps_in(module))
        elif role is Role.MODEL and module.training:
            models.note_rollout()
        return models

    def is_first_helper_call(self) -> bool:
        """True once for each batch, so that an evaluation is not recorded throughout."""
        is_first = not self._saw_a_helper
        self._saw_a_helper = True
        return is_first

    def _adopt(self, helper: nn.Module) -> None:
        """Its buffers are put back with those of the models, unless a loop that we do not see trains it."""
        if not self.finds_models and is_in_an_optimizer(helper):
            self.known.disown(helper)
        else:
            self.add_models([helper])

    # Backward

    def before_backward(self) -> list[ScriptOptimizer]:
        """The optimizers whose gradients it may add to, the newest first."""
        thread = threading.get_ident()
        steppers = [each for each in reversed(self.steppers) if each.thread == thread and not each.is_superseded]
        for stepper in steppers:
            stepper.before_backward()
        return steppers

    def after_backward(
        self, steppers: Sequence[ScriptOptimizer], recording: Recording, loss: Tensor, scale: Tensor | None, tape: Tape
    ) -> None:
        averaging = self._averaging
        self._averaging = {}
        self._saw_a_helper = False
        due = []
        for stepper in steppers:
            if averaging:
                self._find_ddps(stepper, averaging)
            is_reached = stepper.gradients_changed()
            averages = averaging.get(stepper.sole_ddp)
            is_sharded = stepper.recorded is not None and stepper.recorded.is_sharded
            if is_reached or averages is not None or is_sharded:
                stepper.passes.add(recording, scale)
            # Under no_sync the ranks need not be at the same backward, so the check waits for the one that averages.
            if is_reached if averages is None else averages:
                due.append(stepper)
        # A GAN's critic also gets gradients from the generator's loss, on top of old ones, and never applies them.
        if len(due) > 1:
            due.sort(key=lambda stepper: not stepper.passes.is_all_recorded)
            for stepper in due:
                self._recorded(stepper)
        for at, stepper in enumerate(due):
            self._check(stepper, due[:at] + due[at + 1 :], loss, tape)
        for stepper in due:
            stepper.gradients_changed()

    def _check(self, stepper: ScriptOptimizer, others: list[ScriptOptimizer], loss: Tensor, tape: Tape) -> None:
        passes = stepper.passes
        recorded = self._recorded(stepper)
        if passes.state is Gradients.FAILED:
            recorded.discard_gradients(with_buffers=False)
            return
        alike = [each for each in others if each.passes.is_all_recorded and each.passes.recordings == passes.recordings]
        was_sound = passes.state is not Gradients.OVERFLOWED
        state = recorded.check(
            passes, loss, [weight for each in alike for weight in each.weights], tape.of_unused_calls
        )
        is_mended = state is Gradients.REDONE and recorded.has_failed
        if state is not Gradients.SOUND:
            passes.state = state
        if is_mended or state is Gradients.FAILED:
            tape.clear_spoiled_results()
            for other in others if state is Gradients.FAILED else [each for each in others if each not in alike]:
                other.passes.state = Gradients.FAILED
                other.passes.starts_over = passes.starts_over and other in alike
                self._recorded(other).discard_gradients(with_buffers=not is_mended)
        elif state is Gradients.OVERFLOWED and was_sound:
            for other in others:
                if other.passes.state is not Gradients.FAILED:
                    other.passes.state = Gradients.OVERFLOWED

    def _find_ddps(self, stepper: ScriptOptimizer, called: dict[Any, bool]) -> None:
        for ddp in called:
            if ddp not in stepper.ddps and not set(map(id, ddp.parameters())).isdisjoint(map(id, stepper.weights)):
                stepper.ddps.append(ddp)
                trained = {id(weight) for weight in stepper.weights if weight.requires_grad}
                is_sole = trained <= set(map(id, ddp.parameters())) and not ddp.static_graph
                stepper.sole_ddp = ddp if is_sole else None

    def _recorded(self, stepper: ScriptOptimizer) -> RecordedOptimizer:
        models = self.models
        if stepper.recorded is None:
            stepper.recorded = self._session.add_recorded(models, stepper.optimizer, stepper.loaded)
        ddp = None if stepper.is_joining else stepper.sole_ddp
        stepper.recorded.set_up(models, ddp, is_averaged_unseen=ddp is None and bool(stepper.ddps))
        return stepper.recorded

    def _checked(self, stepper: ScriptOptimizer) -> RecordedOptimizer:
        """As `_recorded`, which the check of a backward has called already in most steps."""
        return stepper.recorded if stepper.recorded and stepper.passes.recordings else self._recorded(stepper)

    # The step

    def may_step(self, stepper: ScriptOptimizer, *, is_last_call: bool) -> bool | None:
        """None if a fused optimizer is about to leave out an overflow. Its closure may be called again, if not last."""
        if stepper.recorded is None and not any(weight.requires_grad for weight in stepper.weights):
            return True
        recorded = self._checked(stepper)
        scale = None
        if stepper.scaler is not None:  # A fused optimizer gets its gradients still scaled.
            scale = getattr(stepper.optimizer, "grad_scale", None)
            overflow = getattr(stepper.optimizer, "found_inf", None)
            if stepper.passes.state is Gradients.OVERFLOWED and overflow is not None and bool(overflow):
                return None
        if not recorded.is_fit_to_apply(stepper.passes, scale=scale, together=not stepper.is_joining):
            return False
        return not is_last_call or recorded.begin_update()

    def after_step(self, stepper: ScriptOptimizer, tape: Tape, *, applied: bool | None) -> None:
        """`applied` is None if the script's GradScaler left the step out."""
        models = self.models
        if stepper.recorded is None and applied:
            return
        recorded = self._checked(stepper)
        if applied is None and not stepper.passes.recordings:  # Its gradients came from `torch.autograd.grad`.
            self.explain_unused_calls(tape.of_unused_calls(), "The script's GradScaler left the step out.")
        if applied is None:  # The other ranks may be at their optimizer's step.
            is_fit = stepper.passes.state is not Gradients.FAILED
            applied = None if recorded.agree(is_fit, together=not stepper.is_joining) else False
        if not self._has_spoken:
            self._say_what_is_protected(models)
        self._supersede_others(stepper)
        if applied is False:
            tape.clear_spoiled_results()
            torch_private.mark_as_stepped(stepper.optimizer)
        try:
            recorded.end_step(stepper.passes, applied=applied)
        finally:
            stepper.after_step(applied=applied)
            tape.end_step(others_may_follow=len(self._steppers) > 1)
            self._has_begun = False
            self._saw_a_helper = False
            if self._saw_a_call:
                models.is_captured = False
            else:  # The calls are hidden, as inside a compiled function.
                models.capture()
        self._close_looks = _CLOSE_LOOK if applied is False else max(self._close_looks - 1, 0)
        self._saw_a_call = False
        if self.calls and (self._close_looks or models.has_cured_own_lines):
            tape.use(models)
            tape.start(early=True)

    def _supersede_others(self, stepper: ScriptOptimizer) -> None:
        stepper.thread = threading.get_ident()
        stepper.has_returned |= stepper.is_superseded
        stepper.is_superseded = False
        if stepper.steps == 0:
            own = set(map(id, stepper.weights))
            for other in self.steppers:
                if other is not stepper and not other.has_returned and own.issuperset(map(id, other.weights)):
                    other.is_superseded = True

    def _say_what_is_protected(self, models: RecordedModels) -> None:
        self._has_spoken = True
        if self._status.is_main:
            names = ", ".join(type(model).__name__ for model in self.known.models) or "tensors of no module"
            optimizers = ", ".join(dict.fromkeys(type(each.optimizer).__name__ for each in self.steppers))
            how = f"in {models.precision}"
            if not self.calls:
                how = "whose calls are not seen, as inside a compiled function: faults are skipped, and not traced"
            print(f"safetrain: protecting {names} with {optimizers}, {how}.", file=sys.stderr)

    def explain_unused_calls(self, recording: Recording, outcome: str) -> None:
        """For a call that raised, or at whose result the script stopped."""
        steppers = self.steppers
        if recording.entries and steppers:
            with contextlib.suppress(Exception):
                self._recorded(steppers[-1]).explain(recording, outcome)
