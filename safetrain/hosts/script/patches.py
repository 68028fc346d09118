"""The four places where a plain loop passes through us: a module's call, backward, GradScaler and optimizer.step."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler

from ... import torch_private
from ...state import nests
from ...wrapping import wrap
from ..refusals import steps_in_backward
from .closures import step_with_closure
from .loop import ScriptLoop
from .stepping import ScriptOptimizer


class Patches:
    """Owns what is changed in torch while any loop is protected, and puts it back after the last."""

    def __init__(self) -> None:
        self.loops: list[ScriptLoop] = []
        self.paused = False
        """While set, everything passes straight through."""
        self._inside = self._in_backward = self._in_step = False
        self._thread = 0
        self._scaled: tuple[GradScaler, Any] | None = None
        self._undo = contextlib.ExitStack()

    def add(self, loop: ScriptLoop) -> None:
        if not self.loops:
            self._install()
        if loop not in self.loops:
            self.loops = [*self.loops, loop]

    def remove(self, loop: ScriptLoop, *, quietly: bool = False) -> None:
        """End a loop's protection, with its summary."""
        if loop in self.loops:
            self.loops = [each for each in self.loops if each is not loop]
            if not self.loops:
                self._undo.close()
            loop.close(quietly=quietly)

    def end(self, error: BaseException | None = None) -> None:
        """The program is over. It may have ended at the sight of a NaN, before any backward."""
        for loop in self.loops:
            self._inside = True
            try:
                loop.end(error)
            finally:
                self._inside = False
            self.remove(loop)

    def _install(self) -> None:
        self._thread = threading.get_ident()
        this = Patches
        for function in (this._call, this._step, this._scaler_step, step_with_closure):
            torch_private.never_compile(function, nor_its_callees=False)
        for bookkeeping in (ScriptLoop.before_call, ScriptLoop.after_call, ScriptLoop.call_raised):
            torch_private.never_compile(bookkeeping, nor_its_callees=True)
        torch_private.route_module_calls(self._route)
        self._undo.callback(torch_private.route_module_calls, None)
        self._undo.callback(wrap(torch.autograd, "backward", torch.compiler.disable(self._backward)))
        self._undo.callback(wrap(GradScaler, "scale", self._scale))
        self._undo.callback(wrap(GradScaler, "step", torch.compiler.disable(self._scaler_step, recursive=False)))
        atexit.register(self.end)
        self._undo.callback(atexit.unregister, self.end)

    def _route(self, module: nn.Module) -> Callable[..., Any] | None:
        """Only the outermost call of a protected module comes through us. Every module's call asks, so be quick."""
        if not (self._inside or self.paused) and threading.get_ident() == self._thread:
            for loop in self.loops:
                if loop.watched.has(module) and not torch_private.is_transforming():
                    return functools.partial(self._call, loop, module)
        return None

    def _call(self, loop: ScriptLoop, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._inside = True
        try:
            call = loop.before_call(module, args, kwargs)
            try:
                output = torch_private.module_call(module)(*args, **kwargs)
            except BaseException as error:
                loop.call_raised(call, error)
                raise
            loop.after_call(call, output)
            return output
        finally:
            self._inside = False

    def _backward(self, stock: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._inside or self.paused or threading.get_ident() != self._thread:
            return stock(tensors, *args, **kwargs)
        (scaler, loss) = self._scaled or (None, tensors)
        self._scaled = None
        roots = nests.tensors_in(tensors)
        self._inside = True
        keeps_graph = any([*args[1:3], kwargs.get("retain_graph"), kwargs.get("create_graph")])
        try:
            with contextlib.ExitStack() as stack:
                for loop in self.loops:
                    stack.enter_context(loop.backward(roots, nests.tensors_in(loss), scaler, keeps_graph=keeps_graph))
                self._in_backward = True
                return stock(tensors, *args, **kwargs)
        finally:
            self._inside = self._in_backward = False

    def _scale(self, stock: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled() and not self.paused:
            self._scaled = scaler, outputs
        return stock(scaler, outputs)

    def _scaler_step(self, stock: Any, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A scaler that skips never calls the optimizer, and accelerate calls a `step` that it kept from earlier."""
        inner = _innermost(optimizer)
        found = [(loop, each) for loop in self.loops for each in loop.watched.steppers if each.optimizer is inner]
        if self.paused or not found or not scaler.is_enabled():
            return stock(scaler, optimizer, *args, **kwargs)
        (loop, stepper) = found[0]
        own = vars(inner).get("step")
        taken = stepper.taken
        stepper.scaler = scaler
        inner.step = self._guarded(loop, stepper)
        try:
            result = stock(scaler, optimizer, *args, **kwargs)
        finally:
            inner.step = own
            stepper.scaler = None
        if stepper.taken == taken:
            loop.scaler_skipped(stepper)
        return result

    def guard_step(self, loop: ScriptLoop, optimizer: Any) -> None:
        """Put `loop` in front of the optimizer's `step`, without keeping the optimizer alive."""
        optimizer = _innermost(optimizer)
        if all(each.optimizer is not optimizer for each in loop.watched.steppers):
            stepper = loop.watched.add_optimizer(optimizer, loop.settings.max_skips)
            optimizer.step = self._guarded(loop, stepper)
            weakref.finalize(optimizer, self._forget, loop, stepper).atexit = False

    def _forget(self, loop: ScriptLoop, stepper: ScriptOptimizer) -> None:
        loop.watched.drop_optimizer(stepper)
        if not loop.watched.steppers and not loop.watched.finds_models:
            self.remove(loop)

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
        if self._in_step or self.paused or loop not in self.loops:
            return stock(*args, **kwargs)
        if self._in_backward:
            raise steps_in_backward(f"This script's {type(stepper.optimizer).__name__}")
        self._in_step = True  # An optimizer may step another, and the two are one update.
        try:
            if callable(kwargs.get("closure", args[0] if args else None)):
                return step_with_closure(loop, stepper, stock, args, kwargs)
            applies = loop.may_step(stepper)
            result = stock(*args, **kwargs) if applies else None
            loop.after_step(stepper, applied=applies)
            return result
        finally:
            self._in_step = False


def _innermost(optimizer: Any) -> Any:
    """accelerate's wrapper steps only at the end of an accumulation, so it is the optimizer inside that counts."""
    while any(base.__name__ == "AcceleratedOptimizer" for base in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer


PATCHES = Patches()
