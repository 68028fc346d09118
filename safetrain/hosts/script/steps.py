"""The hooks around a script's update: its GradScaler and its optimizers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from ... import torch_private
from ...weak_table import WeakTable
from ...wrapping import wrap
from ..refusals import steps_in_backward
from .closures import calls_its_closure_once, snapshot_of
from .loop import ScriptLoop
from .stepping import ScriptOptimizer
from .threads import OwnWork, ThreadState, Watched


class _SkipStep(BaseException):
    """Ends a step from inside its closure. It is no Exception, so that the optimizer cannot catch it."""


class StepHooks:
    def __init__(self, watched: Watched, state: ThreadState) -> None:
        self._watched = watched
        self._state = state
        self._wanted_scales: WeakTable[float] = WeakTable()

    def install(self, undo: contextlib.ExitStack) -> None:
        for function in (StepHooks._step, StepHooks._update, StepHooks._step_with_closure, StepHooks._scaler_step):
            torch_private.never_compile(function, nor_its_callees=False)
        for bookkeeping in (StepHooks._may_step, StepHooks._after_step):
            torch_private.never_compile(bookkeeping, nor_its_callees=True)
        undo.callback(wrap(GradScaler, "scale", self._scale))
        undo.callback(wrap(GradScaler, "step", torch.compiler.disable(self._scaler_step, recursive=False)))
        undo.callback(wrap(GradScaler, "update", self._scaler_update))
        for maker in ("__init__", "__setstate__"):  # A script may load its whole optimizer from a pickle.
            undo.callback(wrap(torch.optim.Optimizer, maker, self._new_optimizer))

    # GradScaler

    def _scale(self, stock: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        scaled = stock(scaler, outputs)
        if scaler.is_enabled() and not self._watched.paused and not torch.compiler.is_compiling():
            self._state.scaler = scaler
            if isinstance(scaled, Tensor):
                self._state.scaled[scaled] = outputs
        return scaled

    def _scaler_step(self, stock: Any, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A scaler that skips never calls the optimizer, and accelerate calls a `step` that it kept from earlier."""
        inner = _innermost(optimizer)
        loops = self._watched.loops
        found = [(loop, each) for loop in loops if loop.is_on for each in loop.steppers if each.optimizer is inner]
        if self._watched.paused or not found or not scaler.is_enabled():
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
        mender = None if stepper.recorded is None else stepper.recorded.mender
        if mender is not None and mender.wanted_scale is not None:
            self._wanted_scales[scaler] = mender.wanted_scale
            mender.wanted_scale = None
        return result

    def _scaler_update(self, stock: Callable[..., Any], scaler: GradScaler, new_scale: Any = None) -> Any:
        self._state.scaler = None
        return stock(scaler, self._wanted_scales.pop(scaler) if new_scale is None else new_scale)

    # An optimizer

    def _new_optimizer(self, stock: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """Protection follows a model to its next optimizer."""
        stock(optimizer, *args, **kwargs)
        for loop in self._watched.loops if not (self._watched.paused or self._state.is_inside) else ():
            weights = (weight for group in getattr(optimizer, "param_groups", ()) for weight in group["params"])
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
        optimizer = stepper.optimizer  # Like a bound method, `step` must hold it: `SGD(...).step()` has no other owner.
        own = vars(optimizer).get("step")
        kind = type(optimizer)

        @functools.wraps(own or kind.step)  # A scheduler looks for the mark that it left on its own wrapper.
        def step(*args: Any, **kwargs: Any) -> Any:
            stock = own or functools.partial(kind.step, optimizer)
            return _uncompiled_step(self, loop, stepper, stock, args, kwargs)

        def unbound(_: Any, *args: Any, **kwargs: Any) -> Any:
            return step(*args, **kwargs)

        # A scheduler takes `step` for a method, and binds its function again.
        step.__func__ = unbound  # type: ignore[attr-defined]
        _uncompiled_step = torch.compiler.disable(StepHooks._step, recursive=False)
        return step

    def _step(self, loop: ScriptLoop, stepper: ScriptOptimizer, stock: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        state = self._state
        if state.in_step or self._watched.paused or not loop.is_on:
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
            with OwnWork(self._state, loop):
                return loop.may_step(stepper, is_last_call=is_last_call)
        return True

    def _after_step(self, loop: ScriptLoop, stepper: ScriptOptimizer, *, applied: bool | None) -> None:
        if loop.is_on:
            with OwnWork(self._state, loop):
                loop.after_step(stepper, self._state.tape, applied=applied)


def _innermost(optimizer: Any) -> Any:
    """accelerate's wrapper steps only at the end of an accumulation, so it is the optimizer inside that counts."""
    while any(base.__name__ in ("AcceleratedOptimizer", "LightningOptimizer") for base in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer
