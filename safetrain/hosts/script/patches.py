"""The places where a plain loop passes through us: a module's call, backward, GradScaler and an optimizer."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.utils.weak import WeakIdKeyDictionary

from ... import torch_private
from ...precision.autocasting import NOTHING
from ...replay.errors import may_be_numerical
from ...replay.recording import Entry
from ...replay.tape import Tape
from ...session import RecordedModels
from ...state import nests
from ...state.devices import is_lost
from ...wrapping import wrap
from ..refusals import steps_in_backward
from .closures import calls_its_closure_once, snapshot_of
from .loop import ScriptLoop
from .models import Role
from .stepping import ScriptOptimizer

_CALLS_WITH_A_LOOK_INSIDE = 2  # accelerate and Fabric put their autocast inside the model's call.


class _SkipStep(BaseException):
    """Ends a step from inside its closure. It is no Exception, so that the optimizer cannot catch it."""


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.tape = Tape()
        self.loop: ScriptLoop | None = None
        """The one that this thread last worked for."""
        self.is_inside = False
        """Whether a call, a backward or our own work is running, so that further calls pass straight through."""
        self.looks_inside: RecordedModels | None = None
        self.in_step = False
        self.scaled: Any = WeakIdKeyDictionary()
        """The loss behind each tensor that a GradScaler has made."""
        self.scaler: GradScaler | None = None
        """The one that has scaled a loss since the last step."""


class _OwnWork:
    """Spans what we do between the script's lines: it is not recorded, and its failure is not the script's."""

    def __init__(self, state: _ThreadState, loop: ScriptLoop) -> None:
        self._state = state
        self._loop = loop

    def __enter__(self) -> None:
        self._was_inside = self._state.is_inside
        self._state.is_inside = True

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        self._state.is_inside = self._was_inside
        if not isinstance(error, Exception):
            return False
        self._state.tape.stop()
        self._loop.turn_off(error)
        return True


class Patches:
    """Changes torch while any loop is protected, and puts it back after the last."""

    def __init__(self) -> None:
        self.loops: list[ScriptLoop] = []
        self.paused = False
        """While set, everything passes straight through."""
        self._state: Any = None
        self._lock = threading.RLock()
        self._undo = contextlib.ExitStack()
        self._wanted_scales: weakref.WeakKeyDictionary[GradScaler, float] = weakref.WeakKeyDictionary()

    def add(self, loop: ScriptLoop) -> None:
        with self._lock:
            if not self.loops:
                self._install()
            if loop not in self.loops:
                self.loops = [*self.loops, loop]
        self._state.loop = loop

    def remove(self, loop: ScriptLoop, *, quietly: bool = False) -> None:
        """End a loop's protection, with its summary."""
        if loop in self.loops:
            loop.end(quietly=quietly)

    def forget(self, loop: ScriptLoop) -> None:
        with self._lock:
            self.loops = [each for each in self.loops if each is not loop]
            if self._state.loop is loop:
                self._state.loop = None
                self._state.tape.end_step(others_may_follow=False)
            if not self.loops:
                self._undo.close()

    def end(self, error: BaseException | None = None) -> None:
        """The program is over. It may have ended at the sight of a NaN, before any backward."""
        for loop in self.loops:
            state = self._state
            state.tape.stop()
            if loop is state.loop and loop.is_on and isinstance(error, Exception | SystemExit | None):
                with _OwnWork(state, loop):
                    loop.explain_unused_calls(state.tape.of_unused_calls(), "The script ended before its backward.")
            loop.conclude(error)
            loop.end()

    def _install(self) -> None:
        self._state = self._state or _ThreadState()
        this = Patches
        for function in (this._call, this._step, this._update, this._step_with_closure, this._scaler_step):
            torch_private.never_compile(function, nor_its_callees=False)
        for bookkeeping in (this._before_call, this._after_call, this._call_raised, this._may_step, this._after_step):
            torch_private.never_compile(bookkeeping, nor_its_callees=True)
        torch_private.route_module_calls(self._route)
        self._undo.callback(torch_private.route_module_calls, None)
        self._undo.callback(wrap(torch.autograd, "backward", torch.compiler.disable(self._backward)))
        self._undo.callback(wrap(GradScaler, "scale", self._scale))
        self._undo.callback(wrap(GradScaler, "step", torch.compiler.disable(self._scaler_step, recursive=False)))
        self._undo.callback(wrap(GradScaler, "update", self._scaler_update))
        self._undo.callback(wrap(torch.optim.Optimizer, "__init__", self._new_optimizer))
        self._undo.callback(wrap(nn.Module, "load_state_dict", self._load_state_dict))
        atexit.register(self.end)
        self._undo.callback(atexit.unregister, self.end)

    # A module's call

    def _route(self, module: nn.Module) -> Callable[..., Any] | None:
        """Only the outermost call of a module comes through us. Every module's call asks, so be quick."""
        state = self._state
        if state.is_inside or self.paused:
            if state.looks_inside is not None and state.loop is not None:
                state.loop.note_autocast(state.looks_inside.device)
            return None
        if torch_private.is_transforming() or torch_private.running_node() is not None:
            return None
        for loop in reversed(self.loops):
            if loop.is_on and loop.role_of(module) is Role.MODEL:
                state.loop = loop
                return functools.partial(self._call, loop, module, Role.MODEL)
        last = state.loop
        if last is not None and last.is_on and last.role_of(module) is Role.HELPER:
            return functools.partial(self._call, last, module, Role.HELPER)
        return None

    def _call(self, loop: ScriptLoop, module: nn.Module, role: Role, /, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        state.is_inside = True
        try:
            entry, cured, resumes = self._before_call(loop, module, role, args, kwargs)
            try:
                with cured:
                    output = torch_private.module_call(module)(*args, **kwargs)
            except Exception as error:
                output = self._call_raised(loop, module, entry, error, args, kwargs)
            self._after_call(loop, entry, resumes, args, output)
            return output
        finally:
            state.is_inside = False
            state.looks_inside = None

    def _before_call(
        self, loop: ScriptLoop, module: nn.Module, role: Role, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Entry | None, Any, bool]:
        """The call's entry, the cures to run it in, and whether the lines after it are to be recorded."""
        state = self._state
        tape = state.tape
        resumes = tape.stop()
        entry = None
        cured: Any = NOTHING
        with _OwnWork(state, loop):
            models = loop.before_call(module, role)
            if models is not None:
                tape.use(models)
                entry = tape.begin_call(module, args, kwargs)
                if role is Role.HELPER and not resumes and loop.is_first_helper_call():
                    tape.start(early=True)  # What a teacher gives may reach the model through further lines.
                    resumes = tape.stop()
                resumes |= torch.is_grad_enabled() and role is Role.MODEL
                state.looks_inside = models if loop.calls <= _CALLS_WITH_A_LOOK_INSIDE and resumes else None
            if loop.run.has_cures:
                cured = (models or loop.models).around_call()
        return entry, cured, resumes

    def _after_call(self, loop: ScriptLoop, entry: Entry | None, resumes: bool, args: Any, output: Any) -> None:
        state = self._state
        with _OwnWork(state, loop):
            if entry is not None:
                state.tape.finish_call(entry, args, output)
            if resumes and loop.is_on:
                state.tape.start(again=entry is None or not entry.carries_gradient)

    def _call_raised(
        self, loop: ScriptLoop, module: nn.Module, entry: Entry | None, error: Exception, args: Any, kwargs: Any
    ) -> Any:
        """A result after all, if a bad value or half precision caused the error. Otherwise it goes on, explained."""
        tape = self._state.tape
        if entry is None or not (entry.with_grad and may_be_numerical(error)) or is_lost(loop.models.device):
            raise error
        # A second call would repeat the collectives of the first.
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            with contextlib.suppress(Exception):
                return tape.despite(error, entry, torch_private.module_call(module), args, kwargs)
        loop.explain_unused_calls(tape.of_unused_calls(entry), "The error goes on to the script.")
        raise error

    def _load_state_dict(self, stock: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = stock(module, *args, **kwargs)
        state = self._state
        for loop in self.loops if not state.is_inside else ():
            if loop.is_on and loop.known.role_of(module) is Role.MODEL:
                with _OwnWork(state, loop):
                    loop.state_was_loaded()
        return result

    # Backward

    def _backward(self, stock: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        loops = [loop for loop in self.loops if loop.is_on]
        roots = nests.tensors_in(tensors)
        if state.is_inside or self.paused or not loops or not roots or torch_private.running_node() is not None:
            return stock(tensors, *args, **kwargs)
        options = (
            dict(zip(("grad_tensors", "retain_graph", "create_graph", "_", "inputs"), args, strict=False)) | kwargs
        )
        root = roots[0]
        loss = state.scaled.get(root, root)
        scaler = state.scaler
        is_plain = len(roots) == root.numel() == 1 and not (scaler is not None and loss is root)
        is_plain &= all(options.get(name) is None for name in ("grad_tensors", "inputs")) and not options.get(
            "create_graph"
        )
        keeps_graph = bool(options.get("retain_graph") or options.get("create_graph"))
        steppers = {}
        recording = None
        state.is_inside = True
        try:
            with state.tape.paused():
                with _OwnWork(state, loops[-1]):
                    recording = state.tape.before_backward(loss, is_plain=is_plain)
                with contextlib.ExitStack() as cures:
                    for loop in loops:
                        with _OwnWork(state, loop):
                            steppers[loop] = loop.before_backward()
                            if loop.run.has_cures and steppers[loop]:
                                cures.enter_context(loop.models.cured())
                    result = stock(tensors, *args, **kwargs)
                if recording is None:
                    return result
                with _OwnWork(state, loops[-1]):
                    state.tape.after_backward(recording, keeps_graph=keeps_graph)
                for loop in [each for each in steppers if each.is_on]:
                    with _OwnWork(state, loop):
                        scale = None if scaler is None else torch_private.scale_on_device(scaler)
                        loop.after_backward(steppers[loop], recording, loss, scale, state.tape)
                return result
        finally:
            state.is_inside = False

    # GradScaler

    def _scale(self, stock: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        scaled = stock(scaler, outputs)
        if scaler.is_enabled() and not self.paused and not torch.compiler.is_compiling():
            self._state.scaler = scaler
            if isinstance(scaled, Tensor):
                self._state.scaled[scaled] = outputs
        return scaled

    def _scaler_step(self, stock: Any, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A scaler that skips never calls the optimizer, and accelerate calls a `step` that it kept from earlier."""
        inner = _innermost(optimizer)
        found = [(loop, each) for loop in self.loops if loop.is_on for each in loop.steppers if each.optimizer is inner]
        if self.paused or not found or not scaler.is_enabled():
            return stock(scaler, optimizer, *args, **kwargs)
        loop, stepper = found[0]
        self._state.tape.stop()
        own = vars(inner).get("step")
        steps = stepper.steps
        stepper.scaler = scaler
        inner.step = self._guarded(loop, stepper)
        try:
            result = stock(scaler, optimizer, *args, **kwargs)
        finally:
            inner.step = own
            stepper.scaler = None
        if stepper.steps == steps and loop.is_on:
            self._after_step(loop, stepper, applied=None)
        if stepper.recorded is not None and stepper.recorded.wanted_scale is not None:
            self._wanted_scales[scaler] = stepper.recorded.wanted_scale
            stepper.recorded.wanted_scale = None
        return result

    def _scaler_update(self, stock: Callable[..., Any], scaler: GradScaler, new_scale: Any = None) -> Any:
        self._state.scaler = None
        return stock(scaler, self._wanted_scales.pop(scaler, None) if new_scale is None else new_scale)

    # An optimizer

    def _new_optimizer(self, stock: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """Protection follows a model to its next optimizer."""
        stock(optimizer, *args, **kwargs)
        for loop in self.loops if not (self.paused or self._state.is_inside) else ():
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            if loop.finds_models or loop.known.holds_any(weights):
                self.guard_step(loop, optimizer)
                return

    def guard_step(self, loop: ScriptLoop, optimizer: Any) -> None:
        """Put `loop` in front of the optimizer's `step`."""
        optimizer = _innermost(optimizer)
        is_ours = self._state.is_inside
        if not is_ours and all(each.optimizer is not optimizer for each in loop.steppers):
            self._state.loop = loop
            optimizer.step = self._guarded(loop, loop.add_optimizer(optimizer))

    def _guarded(self, loop: ScriptLoop, stepper: ScriptOptimizer) -> Callable[..., Any]:
        own = vars(stepper.optimizer).get("step")
        kind = type(stepper.optimizer)

        @functools.wraps(own or kind.step)  # A scheduler looks for the mark that it left on its own wrapper.
        def step(*args: Any, **kwargs: Any) -> Any:
            stock = own or functools.partial(kind.step, stepper.optimizer)
            return _uncompiled_step(self, loop, stepper, stock, args, kwargs)

        def unbound(_: Any, *args: Any, **kwargs: Any) -> Any:
            return step(*args, **kwargs)

        # A scheduler takes `step` for a method, and binds its function again.
        step.__func__ = unbound  # type: ignore[attr-defined]
        _uncompiled_step = torch.compiler.disable(Patches._step, recursive=False)
        return step

    def _step(self, loop: ScriptLoop, stepper: ScriptOptimizer, stock: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        state = self._state
        if state.in_step or self.paused or not loop.is_on:
            return stock(*args, **kwargs)
        if torch_private.running_node() is not None:
            refusal = steps_in_backward(f"This script's {type(stepper.optimizer).__name__}")
            if not loop.finds_models:
                raise refusal
            loop.turn_off(refusal)
            return stock(*args, **kwargs)
        state.in_step = True  # An optimizer may step another, and the two are one update.
        try:
            closure = kwargs.get("closure", args[0] if args else None)
            if not callable(closure):
                return self._update(loop, stepper, functools.partial(stock, *args, **kwargs))

            def step_with(other: Callable[[], Any]) -> Any:
                return (
                    stock(*args, **kwargs | {"closure": other})
                    if "closure" in kwargs
                    else stock(other, *args[1:], **kwargs)
                )

            if not calls_its_closure_once(stepper.optimizer):
                return self._step_with_closure(loop, stepper, step_with, closure)
            with torch.enable_grad():
                loss = closure()
            self._update(loop, stepper, functools.partial(step_with, lambda: loss))
            return loss
        finally:
            state.in_step = False

    def _update(self, loop: ScriptLoop, stepper: ScriptOptimizer, stock: Callable[[], Any]) -> Any:
        applied = self._may_step(loop, stepper, is_last_call=True)
        try:
            result = None if applied is False else stock()
        finally:
            if stepper.recorded is not None:
                stepper.recorded.finish_update()
        self._after_step(loop, stepper, applied=applied)
        return result

    def _step_with_closure(self, loop: ScriptLoop, stepper: ScriptOptimizer, step_with: Any, closure: Any) -> Any:
        """Check after each call of the closure. LBFGS has moved the weights by its second, so they are put back."""
        losses = []
        put_back = snapshot_of(stepper)

        def checked() -> Any:
            losses.append(closure())
            if self._may_step(loop, stepper, is_last_call=False) is False:
                raise _SkipStep
            return losses[-1]

        try:
            result = step_with(checked)
        except BaseException as error:
            put_back()
            if not isinstance(error, _SkipStep):
                raise
            self._after_step(loop, stepper, applied=False)
            return losses[0]
        self._after_step(loop, stepper, applied=True)
        return result

    def _may_step(self, loop: ScriptLoop, stepper: ScriptOptimizer, *, is_last_call: bool) -> bool | None:
        """Whether to step. None lets a fused optimizer see its GradScaler's overflow, and leave the step out."""
        self._state.tape.stop()
        if loop.is_on:
            with _OwnWork(self._state, loop):
                return loop.may_step(stepper, is_last_call=is_last_call)
        return True

    def _after_step(self, loop: ScriptLoop, stepper: ScriptOptimizer, *, applied: bool | None) -> None:
        if loop.is_on:
            with _OwnWork(self._state, loop):
                loop.after_step(stepper, self._state.tape, applied=applied)


def _innermost(optimizer: Any) -> Any:
    """accelerate's wrapper steps only at the end of an accumulation, so it is the optimizer inside that counts."""
    while any(base.__name__ in ("AcceleratedOptimizer", "LightningOptimizer") for base in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer


PATCHES = Patches()
