"""The hooks between a script's batch and its gradients: a module's call, a distribution's checks, and backward."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_private
from ...precision.autocasting import NOTHING
from ...replay.errors import may_be_numerical
from ...replay.recording import Entry
from ...state import nests
from ...state.devices import is_lost
from ...wrapping import wrap
from . import distributions
from .loop import ScriptLoop
from .models import Role
from .threads import OwnWork, ThreadState, Watched

_CALLS_WITH_A_LOOK_INSIDE = 4  # A call may write to weights, and accelerate and Fabric put their autocast there.
_GOES_ON = "The error goes on to the script."


class CallHooks:
    def __init__(self, watched: Watched, state: ThreadState) -> None:
        self._watched = watched
        self._state = state

    def install(self, undo: contextlib.ExitStack) -> None:
        torch_private.never_compile(CallHooks._call, nor_its_callees=False)
        for bookkeeping in (CallHooks._before_call, CallHooks._after_call, CallHooks._call_raised):
            torch_private.never_compile(bookkeeping, nor_its_callees=True)
        torch_private.route_module_calls(self._route)
        undo.callback(torch_private.route_module_calls, None)
        undo.callback(wrap(nn.Module, "load_state_dict", self._load_state_dict))
        distributions.install(self._validated, undo)
        undo.callback(wrap(torch.autograd, "backward", torch.compiler.disable(self._backward)))

    # A module's call

    def _route(self, module: nn.Module) -> Callable[..., Any] | None:
        """Only the outermost call of a module comes through us. Every module's call asks, so be quick."""
        state = self._state
        if state.is_inside or self._watched.paused:
            if state.looks_inside is not None:
                state.looks_inside.note_autocast()
            return None
        if torch_private.is_transforming() or torch_private.running_node() is not None:
            return None
        for loop in reversed(self._watched.loops):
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
        with OwnWork(state, loop):
            models = loop.before_call(module, role)
            if models is not None:
                tape.use(models)
                entry = tape.begin_call(module, args, kwargs)
                if role is Role.HELPER and not resumes and loop.is_first_helper_call():
                    tape.start(early=True)  # What a teacher gives may reach the model through further lines.
                    resumes = tape.stop()
                resumes |= torch.is_grad_enabled() and role is Role.MODEL
                if loop.calls <= _CALLS_WITH_A_LOOK_INSIDE and resumes and torch.is_grad_enabled():
                    state.looks_inside = models
                    models.watch_weights()
            if loop.status().has_cures:
                cured = (models or loop.models).around_call()
        return entry, cured, resumes

    def _after_call(self, loop: ScriptLoop, entry: Entry | None, resumes: bool, args: Any, output: Any) -> None:
        state = self._state
        with OwnWork(state, loop):
            if state.looks_inside is not None:
                state.looks_inside.note_written_weights()
            if entry is not None:
                state.tape.finish_call(entry, args, output)
            if resumes and loop.is_on:
                state.tape.start(again=entry is None or not entry.carries_gradient)

    def _call_raised(
        self, loop: ScriptLoop, module: nn.Module, entry: Entry | None, error: Exception, args: Any, kwargs: Any
    ) -> Any:
        """A result after all, if a bad value or half precision caused the error. Otherwise it goes on, explained."""
        tape = self._state.tape
        if entry is None or not may_be_numerical(error) or is_lost(loop.models.device):
            raise error
        # A second call would repeat the collectives of the first.
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            with contextlib.suppress(Exception):
                return tape.despite(error, entry, torch_private.module_call(module), args, kwargs)
        loop.explain_unused_calls(tape.of_unused_calls(entry), _GOES_ON)
        raise error

    def _load_state_dict(self, stock: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = stock(module, *args, **kwargs)
        state = self._state
        for loop in self._watched.loops if not state.is_inside else ():
            if loop.is_on and loop.known.role_of(module) is Role.MODEL:
                with OwnWork(state, loop):
                    loop.state_was_loaded()
        return result

    # torch.distributions

    def _validated(self, error: ValueError, value: Tensor, constraint: Any) -> Tensor:
        """`value` if it is valid, or else a stand-in. Where there can be none, the error goes on, explained."""
        state = self._state
        loop = state.loop
        if state.is_inside or self._watched.paused or loop is None or not loop.is_on:
            raise error
        stand_in = None
        ops_left = state.tape.pause()
        with OwnWork(state, loop):
            if constraint.check(value).all():
                stand_in = value
            elif ops_left > 0:
                stand_in = state.tape.despite_validation(error, value, constraint)
            if stand_in is None:
                loop.explain_unused_calls(state.tape.of_unused_calls(*state.tape.calls_without_gradient()), _GOES_ON)
        state.tape.resume(ops_left)
        if stand_in is None:
            raise error
        return stand_in

    # Backward

    def _backward(self, stock: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        loops = [loop for loop in self._watched.loops if loop.is_on]
        roots = nests.tensors_in(tensors)
        if state.is_inside or self._watched.paused or not loops or not roots or torch_private.running_node():
            return stock(tensors, *args, **kwargs)
        is_plain, keeps_graph = _options_of_backward(*args, **kwargs)
        root = roots[0]
        scaler = state.scaler
        loss = state.scaled.get(root, root)
        is_plain &= len(roots) == root.numel() == 1 and (scaler is None or loss is not root)
        steppers = {}
        recording = None
        state.is_inside = True
        ops_left = state.tape.pause()
        try:
            with contextlib.ExitStack() as cures:
                for loop in loops:
                    with OwnWork(state, loop):
                        recording = recording or state.tape.before_backward(loss, is_plain=is_plain)
                        steppers[loop] = loop.before_backward()
                        if loop.status().has_cures and steppers[loop]:
                            cures.enter_context(loop.models.cured())
                result = stock(tensors, *args, **kwargs)
            if recording is None:
                return result
            with OwnWork(state, loops[-1]):
                state.tape.after_backward(recording, keeps_graph=keeps_graph)
            for loop, reached in steppers.items():
                if loop.is_on:
                    with OwnWork(state, loop):
                        scale = None if scaler is None else torch_private.scale_on_device(scaler)
                        loop.after_backward(reached, recording, loss, scale, state.tape)
            return result
        finally:
            state.tape.resume(ops_left)
            state.is_inside = False


def _options_of_backward(
    grad_tensors: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    grad_variables: Any = None,
    inputs: Any = None,
    **_: Any,
) -> tuple[bool, bool]:
    """Whether they are those of `loss.backward()`, and whether they keep the graph."""
    return grad_tensors is None and inputs is None and not create_graph, bool(retain_graph or create_graph)
